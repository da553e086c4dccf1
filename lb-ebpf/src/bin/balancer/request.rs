//! Judges a packet on its way from a client to a service.

use lb_common::address::Addr;
use lb_common::backend::{flag, path};
use lb_common::control::cause;
use lb_common::counters::{Counter, Reason};
use lb_common::flow::{Record, State, TICK_NANOS, Word};
use lb_common::service::Pool;
use lb_ebpf::machine::{Entries, copy};
use lb_ebpf::subprogram;
use lb_ebpf::wire::tcp;

use crate::maps::{ADDRESSES, BACKENDS, POOLS, RECORDS};
use crate::work::{DONE, FAILED, Work, verdict};
use crate::{choose, flood, lifecycle, listener, ports, report, table};

/// A SYN repeated sooner than this is a duplicate, not a client that gave up waiting.
const IGNORED_AFTER: u32 = (500_000_000 / TICK_NANOS) as u32;

#[inline(always)]
pub fn judge(work: &mut Work) -> u32 {
    if table::find(work) == DONE {
        let verdict = known(work);
        if verdict != verdict::PASS {
            return verdict;
        }
    }
    unknown(work)
}

subprogram! {
    /// Returns `PASS` once it has removed a flow that the packet does not belong to.
    fn known as request_known(work: &mut Work) -> u32 {
        work.backend = work.word.backend();
        let (Some(record), Some(backend)) = (RECORDS.entry(work.slot.record()), BACKENDS.entry(work.backend)) else {
            return work.drop(Reason::Internal);
        };
        if work.packet.is_icmp_error() {
            return onward(work);
        }
        // The sweep would be too late for this packet, or cut the flow before its answer came.
        if backend.flags & flag::CUT != 0 && table::evict(work.slot, work.word, cause::CUT) {
            return verdict::PASS;
        }
        if work.packet.is_syn() {
            let state = work.word.state();
            let waiting = state == State::HalfOpen && record.answered == 0;
            if waiting && record.sequence == work.packet.sequence {
                if lifecycle::now().wrapping_sub(record.started) >= IGNORED_AFTER {
                    (work.avoid, work.record.tries) = (work.backend, record.tries.saturating_add(1));
                    if choose::backend(work) == DONE {
                        return if lifecycle::redispatch(work) == DONE { onward(work) } else { not_opened(work) };
                    }
                    work.backend = work.avoid;
                }
            // On an open flow the backend is asked: if the connection is stale, its answer makes
            // the client reset it. A forged SYN thus ends nothing.
            } else if waiting || !matches!(state, State::HalfOpen | State::Established | State::ClientClosed) || backend.weight == 0 {
                let gone = table::evict(work.slot, work.word, cause::REPLACED);
                if gone {
                    return verdict::PASS;
                }
            }
        } else if is_successor(work, record) && table::evict(work.slot, work.word, cause::REPLACED) {
            return verdict::PASS;
        }
        if work.word.has(Word::NAT) && work.packet.vlan_tags <= 1 {
            (record.last_hop, record.interface) = (work.record.last_hop, work.record.interface);
        }
        lifecycle::advance(work, 1);
        onward(work)
    }
}

/// How far behind its FIN a client may still be sending data again.
const UNACKNOWLEDGED: u32 = 1 << 25;

/// Whether the packet is of a later connection than the closed one found, whose SYN passed unseen
/// in a flood and went by hash.
#[inline(always)]
fn is_successor(work: &Work, record: &Record) -> bool {
    let ended = match work.word.state() {
        State::Closed => true,
        State::Leaving => {
            record.answered == Record::CLIENT_FINISHED
                && record.sequence.wrapping_sub(work.packet.sequence) > UNACKNOWLEDGED
        }
        _ => false,
    };
    ended
        && !work.word.has(Word::NAT)
        && !work.packet.has_flag(tcp::RST)
        && POOLS.entry(work.pool).is_some_and(|pool| pool.flags & Pool::STATELESS != 0)
}

#[inline(always)]
fn can_be_answered(client: &Addr) -> bool {
    if client.is_v4() {
        matches!(client.v4() as u8, 1..224)
    } else {
        client.high as u8 != 0xff && *client != Addr::NONE
    }
}

subprogram! {
    /// Says why a client may not use the pool, by failing.
    pub fn admit as request_admit(work: &mut Work) -> u32 {
        let Some(pool) = POOLS.entry(work.pool) else { return work.fail(Reason::Internal) };
        let client = &work.packet.tuple.source;
        if !can_be_answered(client) {
            return work.fail(Reason::Malformed);
        }
        if pool.flags & Pool::HAS_ALLOW != 0 && !work.is_local() && !listener::allows(work.pool, client) {
            return work.fail(Reason::Denied);
        }
        DONE
    }
}

subprogram! {
    fn unknown as request_unknown(work: &mut Work) -> u32 {
        if admit(work) == FAILED {
            return verdict::DROP;
        }
        let Some(pool) = POOLS.entry(work.pool) else { return work.drop(Reason::Internal) };
        let direct = pool.flags & Pool::NAT == 0 && !work.is_local();
        let packet = &work.packet;
        if !packet.is_icmp_error() && (packet.is_syn() || !packet.tuple.is_tcp()) {
            if direct && pool.flags & Pool::STATELESS != 0 && flood::is_on() {
                return untracked(work);
            }
            let opened = choose::backend(work) == DONE && lifecycle::open(work) == DONE;
            return if opened { onward(work) } else { not_opened(work) };
        }
        if !direct {
            return work.refuse(Reason::UnknownFlow);
        }
        if hashed_remote(work) == FAILED {
            return verdict::REFUSE;
        }
        let goes_on = work.packet.tcp_flags & (tcp::SYN | tcp::ACK | tcp::FIN | tcp::RST) == tcp::ACK;
        if goes_on {
            let counter = if lifecycle::open(work) == DONE { Counter::Adopted } else { Counter::Untracked };
            report::count(counter);
        }
        work.word = Word::EMPTY;
        onward(work)
    }
}

/// The Maglev choice, unless only NAT could reach it, which needs an entry from the start.
#[inline(always)]
fn hashed_remote(work: &mut Work) -> u32 {
    if choose::hashed(work) == FAILED {
        return FAILED;
    }
    let local = BACKENDS.entry(work.backend).is_none_or(|backend| backend.flags & flag::LOCAL != 0);
    if local { work.fail(Reason::UnknownFlow) } else { DONE }
}

subprogram! {
    fn untracked as request_untracked(work: &mut Work) -> u32 {
        if hashed_remote(work) == FAILED {
            return verdict::REFUSE;
        }
        report::count(Counter::Untracked);
        work.word = Word::EMPTY;
        onward(work)
    }
}

#[inline(always)]
fn not_opened(work: &mut Work) -> u32 {
    if work.failed_for(Reason::TableFull) && !work.word.has(Word::NAT) {
        return untracked(work);
    }
    // With no queue, the client's retries do the waiting.
    let silent = [Reason::BackendsFull, Reason::SwallowedRefusal, Reason::VlanDepth];
    if silent.into_iter().any(|reason| work.failed_for(reason)) {
        verdict::DROP
    } else {
        verdict::REFUSE
    }
}

subprogram! {
    /// Aims the packet at `work.backend`, by NAT if `work.word` says so.
    pub fn onward as request_onward(work: &mut Work) -> u32 {
        let Some(backend) = BACKENDS.entry(work.backend) else { return work.drop(Reason::Internal) };
        copy(&mut work.hop, &backend.hop);
        (work.vlan, work.room) = (backend.vlan.into(), backend.room.into());
        let verdict = if work.word.has(Word::NAT) {
            let Some(record) = RECORDS.entry(work.slot.record()) else { return work.drop(Reason::Internal) };
            let Some(source) = ADDRESSES.entry(record.nat_source.into()) else { return work.drop(Reason::Internal) };
            work.out = ports::outbound(record, backend, source);
            work.room = backend.mtu.into();
            verdict::TRANSLATE
        } else if backend.path == path::NAT || work.is_local() {
            return work.refuse(Reason::UnknownFlow);
        } else {
            verdict::DIRECT
        };
        if let Some(obstacle) = obstacle(work) {
            return obstacle;
        }
        report::to_backend(work.backend, work.packet.outer.length);
        verdict
    }
}

/// The verdict, if the packet cannot leave by `work.hop`.
#[inline(always)]
pub fn obstacle(work: &mut Work) -> Option<u32> {
    if work.hop.ifindex == 0 {
        return Some(work.drop(Reason::NoNextHop));
    }
    if work.packet.outer.length > work.room && work.segmented == 0 {
        work.reason = Reason::TooBig.index();
        let silent = work.packet.outer.may_fragment != 0 || work.packet.is_icmp_error();
        return Some(if silent { verdict::DROP } else { verdict::TOO_BIG });
    }
    if work.packet.is_icmp_error() {
        report::count(Counter::IcmpForwarded);
    }
    None
}
