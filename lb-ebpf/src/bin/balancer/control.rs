//! Carries out the daemon's commands on the flow table.

use aya_ebpf::helpers::generated::bpf_skb_store_bytes;
use lb_common::control::{COMMAND_OFFSET, cause, operation, option, outcome};
use lb_common::counters::Reason;
use lb_common::flow::{LOCAL, Word};
use lb_ebpf::frame::{Frame, Skb, succeeded};
use lb_ebpf::machine::Entries;
use lb_ebpf::subprogram;

use crate::maps::RECORDS;
use crate::work::{DONE, FAILED, Work};
use crate::{choose, lifecycle, listener, request, sweep, table};

#[inline(always)]
pub fn run(frame: Skb) -> Option<u32> {
    let work = Work::for_control()?;
    frame.copy(COMMAND_OFFSET, bytemuck::bytes_of_mut(&mut work.command))?;
    let command = &work.command;
    if command.operation == operation::SWEEP {
        sweep::buckets(command.first, command.count, command.options);
        return Some(outcome::DONE);
    }
    (work.packet.tuple, work.record) = (command.tuple, command.record);
    if listener::locate(work) == FAILED || work.pool == 0 {
        return Some(outcome::NOT_OURS);
    }
    let found = table::find(work);
    let outcome = match work.command.operation {
        operation::TRACE => trace(work, found),
        operation::UPSERT => upsert(work, found),
        operation::REMOVE if found == DONE => remove(work),
        operation::GET if found == DONE => {
            (work.command.word, work.command.record) =
                (work.word, *RECORDS.entry(work.slot.record())?);
            outcome::EXISTING
        }
        _ => outcome::DONE,
    };
    let answer = bytemuck::bytes_of(&work.command);
    // SAFETY: the pointer is the program's context, and the length is that of `answer`.
    succeeded(unsafe {
        bpf_skb_store_bytes(frame.0, COMMAND_OFFSET, answer.as_ptr().cast(), answer.len() as u32, 0)
    })?;
    Some(outcome)
}

subprogram! {
    fn trace as control_trace(work: &mut Work, found: u32) -> u32 {
        if found == DONE && work.word.state().is_open() {
            work.command.word = work.word;
            return outcome::EXISTING;
        }
        work.dry_run = 1;
        work.record.interface = if work.command.options & option::LOCAL_CLIENT != 0 { LOCAL } else { 0 };
        if request::admit(work) == FAILED || choose::backend(work) == FAILED {
            return outcome::REFUSED + work.reason;
        }
        work.command.word = Word(work.backend.into());
        outcome::DONE
    }
}

subprogram! {
    fn upsert as control_upsert(work: &mut Work, found: u32) -> u32 {
        let wanted = work.command.word;
        let flags = wanted.0 & Word::NAT | Word::COPY;
        let copy = Word::new(work.hash, wanted.backend(), wanted.state(), flags).with_age(wanted.age());
        if found == DONE {
            let (slot, old) = (work.slot, work.word);
            let Some(record) = RECORDS.entry(slot.record()) else { return outcome::REFUSED + Reason::Internal.index() };
            let same_port = record.nat_source == work.record.nat_source && record.nat_port == work.record.nat_port;
            let same = old.backend() == copy.backend() && old.has(Word::NAT) == copy.has(Word::NAT);
            if same && (same_port || !copy.has(Word::NAT)) {
                (record.last_hop, record.interface) = (work.record.last_hop, work.record.interface);
                // The connection has moved on at another balancer.
                record.set_received(0);
                let changed = lifecycle::change(slot.0, old.0, copy.0 | old.0 & Word::AMBIGUOUS);
                return if changed == DONE { outcome::DONE } else { outcome::RACED };
            }
            if table::remove(slot.0, old.0, cause::PEER.into()) == FAILED {
                return outcome::RACED;
            }
        }
        lifecycle::describe(work);
        (work.word, work.backend) = (copy, copy.backend());
        if lifecycle::insert(work, 0) == DONE { outcome::DONE } else { outcome::REFUSED + work.reason }
    }
}

#[inline(always)]
fn remove(work: &Work) -> u32 {
    let spared = !work.word.has(Word::COPY) && work.command.options & option::EVEN_IF_OURS == 0;
    if spared || table::remove(work.slot.0, work.word.0, cause::PEER.into()) == DONE {
        outcome::DONE
    } else {
        outcome::RACED
    }
}
