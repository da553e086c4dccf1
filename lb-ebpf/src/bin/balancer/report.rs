//! Counters, events and the debug log.

use aya_ebpf::maps::PerCpuArray;
use aya_log_ebpf::debug;
use lb_common::address::Addr;
use lb_common::backend::{IDS_A_BLOCK, Traffic, TrafficBlock, flag};
use lb_common::control::{Event, cause, event};
use lb_common::counters::{Counter, Reason};
use lb_common::flow::{Slot, State, Word};
use lb_ebpf::machine::{Entries, item, opaque, prefetch};
use lb_ebpf::subprogram;

use crate::maps::{
    ADDRESSES, BACKENDS, COUNTERS, EVENTS, POOL_COUNTS, RECORDS, TRAFFIC_IN, TRAFFIC_OUT, settings,
};
use crate::work::{DONE, FAILED, Work};

#[inline(always)]
pub fn count(counter: Counter) {
    bump(counter.index());
}

#[inline(always)]
pub fn count_drop(reason: Reason) {
    bump(reason.index());
}

#[inline(always)]
fn bump(index: u32) {
    if let Some(count) = COUNTERS.entry(index) {
        *count += 1;
    }
}

/// A backend's counters in `TRAFFIC_IN` or `TRAFFIC_OUT`, on their way into the cache.
#[inline(always)]
pub fn traffic(map: &PerCpuArray<TrafficBlock>, backend: u32) -> Option<&'static mut Traffic> {
    let place = opaque(backend.into()) as u32 % IDS_A_BLOCK;
    let traffic = &mut map.entry(backend / IDS_A_BLOCK)?[place as usize];
    prefetch(&traffic.packets);
    Some(traffic)
}

#[inline(always)]
pub fn to_backend(backend: u32, bytes: u32) {
    if let Some(traffic) = traffic(&TRAFFIC_IN, backend) {
        traffic.add_packet(bytes);
    }
}

#[inline(always)]
pub fn from_backend(backend: u32, bytes: u32) {
    if let Some(traffic) = traffic(&TRAFFIC_OUT, backend) {
        traffic.add_packet(bytes);
    }
}

/// The verifier needs a text's length to be a constant, so each is padded to this.
const MEANING_LEN: usize = 48;

static MEANINGS: [[u8; MEANING_LEN]; Reason::ALL.len()] = {
    let mut all = [[b' '; MEANING_LEN]; Reason::ALL.len()];
    let mut index = 0;
    while index < all.len() {
        let meaning = Reason::ALL[index].meaning().as_bytes();
        all[index].split_at_mut(meaning.len()).0.copy_from_slice(meaning);
        index += 1;
    }
    all
};

subprogram! {
    /// Counts a packet that was not forwarded, under `work.reason`.
    pub fn dropped as report_dropped(work: &mut Work) -> u32 {
        bump(work.reason);
        if let Some(counts) = POOL_COUNTS.entry(work.pool) {
            let refused = [Reason::NoBackend, Reason::TableFull, Reason::NoPort];
            counts.denied += u64::from(work.failed_for(Reason::Denied));
            counts.refused += u64::from(refused.into_iter().any(|reason| work.failed_for(reason)));
        }
        explain(work);
        DONE
    }
}

#[inline(always)]
fn explain(work: &Work) {
    let tuple = &work.packet.tuple;
    let Some(meaning) = item(&MEANINGS, work.reason) else { return };
    debug!(
        (),
        "not forwarded: [{:i}]:{} to [{:i}]:{}: {}",
        bytemuck::cast::<Addr, [u8; 16]>(tuple.source),
        u16::from_be(tuple.ports.source()),
        bytemuck::cast::<Addr, [u8; 16]>(tuple.destination),
        u16::from_be(tuple.ports.destination()),
        // SAFETY: it is a `str` followed by spaces.
        unsafe { core::str::from_utf8_unchecked(meaning) },
    );
}

#[inline(always)]
fn send(kind: u8, fill: impl FnOnce(&mut Event)) {
    let Some(mut entry) = EVENTS.reserve::<Event>(0) else {
        return count(Counter::EventsLost);
    };
    // SAFETY: the ring's memory is initialised, and any bits are a valid `Event`.
    let event = unsafe { entry.assume_init_mut() };
    event.kind = kind;
    fill(event);
    entry.submit(0);
}

#[inline(always)]
pub fn notice(kind: u8, address: &Addr, value: u32) {
    send(kind, |event| (event.record.client, event.value) = (*address, value));
}

subprogram! {
    /// Tells the daemon of a flow's change from `before` to `state`, if sync or the log needs it.
    pub fn flow_changed as report_flow(slot: u32, before: u64, state: u32, cause: u32) -> u32 {
        let (word, after) = (Word(before), State::from_bits(state.into()));
        let was = word.state();
        let Some(backend) = BACKENDS.entry(word.backend()) else { return FAILED };
        let synced = settings().sync != 0 && (was.is_shared() || after.is_shared());
        let logged = backend.flags & flag::LOG_CONNECTIONS != 0 && was.is_open() && !after.is_open();
        // The daemon tells the client of a flow that was cut.
        if !synced && !logged && cause != cause::CUT.into() {
            return DONE;
        }
        let Some(record) = RECORDS.entry(Slot(slot).record()) else { return FAILED };
        let Some(vip) = ADDRESSES.entry(record.vip.into()) else { return FAILED };
        let Some(nat_source) = ADDRESSES.entry(record.nat_source.into()) else { return FAILED };
        send(event::FLOW, |event| {
            (event.cause, event.state, event.word) = (cause as u8, after as u8, word);
            (event.record, event.vip, event.nat_source) = (*record, *vip, *nat_source);
        });
        DONE
    }
}
