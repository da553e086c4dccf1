//! A flow's birth and its changes of state, with the counts that follow them.

use lb_common::backend::{Load, flag, path};
use lb_common::control::cause;
use lb_common::counters::{Counter, Reason};
use lb_common::flow::{Record, Slot, State, TICK_NANOS, Word};
use lb_ebpf::machine::{Entries, Shared, copy, nanoseconds};
use lb_ebpf::parse::Packet;
use lb_ebpf::subprogram;
use lb_ebpf::wire::tcp;

use crate::maps::{BACKENDS, LOADS, RECORDS, settings};
use crate::work::{DONE, FAILED, Work};
use crate::{flood, ports, report, table};

#[inline(always)]
pub fn now() -> u32 {
    (nanoseconds() / TICK_NANOS) as u32
}

/// Fills in what the packet says of the record's key.
#[inline(always)]
pub fn describe(work: &mut Work) {
    let (tuple, record) = (&work.packet.tuple, &mut work.record);
    (record.client, record.ports) = (tuple.source, tuple.ports);
    (record.vip, record.protocol) = (work.address as u16, tuple.protocol as u8);
}

subprogram! {
    /// Makes a half-open flow from `work.packet` to `work.backend`.
    pub fn open as flow_open(work: &mut Work) -> u32 {
        let (Some(backend), Some(load)) = (BACKENDS.entry(work.backend), LOADS.entry(work.backend)) else {
            return work.fail(Reason::Internal);
        };
        let nat = backend.path == path::NAT || backend.flags & flag::LOCAL != 0 || work.is_local();
        if nat && work.packet.vlan_tags > 1 {
            return work.fail(Reason::VlanDepth);
        }
        describe(work);
        work.record.started = now();
        (work.record.sequence, work.record.answered) = (work.packet.sequence, 0);
        if work.packet.tuple.is_tcp() && !work.packet.is_syn() {
            work.record.guess(work.packet.sequence, work.packet.acknowledged);
        }
        work.word = Word::new(work.hash, work.backend, State::HalfOpen, if nat { Word::NAT } else { 0 });
        // A connection that is already under way cannot wait for a place.
        let is_new = work.packet.is_syn() || !work.packet.tuple.is_tcp();
        if insert(work, if is_new { backend.maxconn } else { 0 }) == FAILED {
            return FAILED;
        }
        Shared::new(&mut load.connections).fetch_add(1);
        flood::handshake_began();
        DONE
    }
}

/// Stores `work.word` and `work.record`, unless that takes the backend past a nonzero `limit`.
#[inline(always)]
pub fn insert(work: &mut Work, limit: u32) -> u32 {
    let Some(load) = LOADS.entry(work.backend) else { return work.fail(Reason::Internal) };
    let (counts, weight) = (Shared::new(&mut load.counts), table::weight_of(work.word.state()));
    // Counted first, so that two CPUs cannot both take the last place.
    let open = counts.fetch_add(weight) as u32;
    let stored =
        if limit != 0 && open >= limit { work.fail(Reason::BackendsFull) } else { store(work) };
    if stored == FAILED {
        counts.subtract(weight);
    }
    stored
}

#[inline(always)]
fn store(work: &mut Work) -> u32 {
    if table::claim(work) == FAILED {
        return FAILED;
    }
    if work.word.has(Word::NAT) {
        let placed =
            if work.word.has(Word::COPY) { ports::adopt(work) } else { ports::allocate(work) };
        if placed == FAILED {
            table::release(work.slot, work.record.distance);
            return FAILED;
        }
    }
    if work.twin != 0 {
        work.word.0 |= Word::AMBIGUOUS;
    }
    if let Some(record) = RECORDS.entry(work.slot.record()) {
        copy(record, &work.record);
    }
    table::word_at(work.slot).is_some_and(|word| word.replace(Word::BUSY.0, work.word.0)).into()
}

/// Moves the flow that was found to `work.backend`. The packet is then a SYN of no flow, so on
/// failure it may be refused.
#[inline(always)]
pub fn redispatch(work: &mut Work) -> u32 {
    if table::remove(work.slot.0, work.word.0, cause::REDISPATCHED.into()) == FAILED {
        return work.fail(Reason::SwallowedRefusal);
    }
    if let Some(load) = LOADS.entry(work.avoid) {
        Shared::new(&mut load.redispatches).fetch_add(1);
    }
    report::count(Counter::Redispatched);
    flood::handshake_finished();
    open(work)
}

/// How far past its SYN-ACK a backend may have sent before the client's first ACK arrives.
const FIRST_FLIGHT: u32 = 1 << 17;

#[inline(always)]
fn after_client(word: Word, packet: &Packet, record: &Record) -> State {
    let nat = word.has(Word::NAT);
    if !packet.tuple.is_tcp() {
        return State::Established;
    }
    if packet.has_flag(tcp::RST) {
        // A doubted reset still reaches the backend, which challenges it (RFC 5961, section 3).
        let doubted = nat && !record.believes_reset(packet.sequence);
        return if doubted { word.state() } else { State::Closed };
    }
    let mut state = word.state();
    // Under NAT only a client that saw the backend's answer can finish the handshake.
    let saw_answer =
        record.answered != 0 && packet.acknowledged.wrapping_sub(record.sequence) < FIRST_FLIGHT;
    let is_sure = record.answered != Record::GUESSED
        || record.has_progressed(packet.sequence, packet.acknowledged);
    if state == State::HalfOpen
        && packet.tcp_flags & (tcp::SYN | tcp::ACK) == tcp::ACK
        && if nat { saw_answer } else { is_sure }
    {
        state = State::Established;
    }
    match state {
        _ if !packet.has_flag(tcp::FIN) => state,
        State::HalfOpen | State::Established if !nat => State::Leaving,
        State::Established => State::ClientClosed,
        State::BackendClosed => State::Closed,
        _ => state,
    }
}

#[inline(always)]
fn after_backend(word: Word, packet: &Packet, record: &Record) -> State {
    match word.state() {
        // One question and one answer leave a UDP flow recyclable.
        _ if !packet.tuple.is_tcp() && record.answered != 0 => State::Established,
        _ if packet.has_flag(tcp::RST) => State::Closed,
        State::HalfOpen | State::Established if packet.has_flag(tcp::FIN) => State::BackendClosed,
        State::ClientClosed if packet.has_flag(tcp::FIN) => State::Closed,
        // The backend had forgotten the old connection, and takes a new one on its ports.
        State::ClientClosed if packet.has_flag(tcp::SYN) => State::Established,
        state => state,
    }
}

subprogram! {
    /// Applies the packet to the flow that was found.
    pub fn advance as flow_advance(work: &mut Work, from_client: u32) -> u32 {
        for _ in 0..table::RETRIES {
            if try_advance(work, from_client) == DONE {
                break;
            }
        }
        DONE
    }
}

subprogram! {
    fn try_advance as flow_try_advance(work: &mut Work, from_client: u32) -> u32 {
        let (Some(shared), Some(record)) = (table::word_at(work.slot), RECORDS.entry(work.slot.record())) else {
            return DONE;
        };
        let word = Word(shared.load());
        if !word.holds_flow() || !word.has_tag_of(work.word.0) || word.backend() != work.word.backend() {
            return DONE;
        }
        let (state, reset) = if from_client != 0 {
            (after_client(word, &work.packet, record), cause::CLIENT_RESET)
        } else {
            (after_backend(word, &work.packet, record), cause::BACKEND_RESET)
        };
        let next = Word(word.0 & !Word::COPY).with_state(state).with_age(0);
        if next == word {
            return DONE;
        }
        if change(work.slot.0, word.0, next.0) == FAILED {
            return FAILED;
        }
        if state == State::Leaving && work.packet.has_flag(tcp::FIN) {
            record.sequence = work.packet.sequence.wrapping_add(work.packet.outer.length);
            record.answered = Record::CLIENT_FINISHED;
        }
        if word.state() == State::HalfOpen && state != State::HalfOpen {
            flood::handshake_finished();
        }
        if state != word.state() || word.has(Word::COPY) {
            let cause = if work.packet.has_flag(tcp::RST) { reset } else { cause::PACKET };
            report::flow_changed(work.slot.0, word.0, state as u32, cause.into());
        }
        DONE
    }
}

subprogram! {
    /// Replaces a flow's word, and keeps its backend's count of open connections true.
    pub fn change as flow_change(slot: u32, before: u64, after: u64) -> u32 {
        let (before, after) = (Word(before), Word(after));
        let Some(load) = LOADS.entry(before.backend()) else { return FAILED };
        if !table::word_at(Slot(slot)).is_some_and(|word| word.replace(before.0, after.0)) {
            return FAILED;
        }
        match (before.state().is_open(), after.state().is_open()) {
            (true, false) => Shared::new(&mut load.counts).subtract(Load::OPEN),
            (false, true) => _ = Shared::new(&mut load.counts).fetch_add(Load::OPEN),
            _ => {}
        }
        DONE
    }
}

subprogram! {
    /// The short way for the packet that ends a direct flow's handshake. Fails for any other flow.
    pub fn establish_direct as flow_establish(slot: u32, word: u64) -> u32 {
        let word = Word(word);
        let next = word.with_state(State::Established).with_age(0);
        if word.state() != State::HalfOpen
            || word.has(Word::NAT | Word::AMBIGUOUS)
            || RECORDS.entry(Slot(slot).record()).is_none_or(|record| record.answered == Record::GUESSED)
            || !table::word_at(Slot(slot)).is_some_and(|shared| shared.replace(word.0, next.0))
        {
            return FAILED;
        }
        flood::handshake_finished();
        if settings().sync != 0 {
            report::flow_changed(slot, word.0, State::Established as u32, cause::PACKET.into());
        }
        DONE
    }
}
