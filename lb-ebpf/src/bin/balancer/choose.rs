//! Which backend a new connection gets.

use lb_common::address::Tuple;
use lb_common::backend::flag;
use lb_common::counters::Reason;
use lb_common::hash;
use lb_common::service::{MAX_MEMBERS, Pool, RING_SIZE, balance};
use lb_ebpf::machine::{Entries, GO_ON, STOP, Shared, item, repeat};
use lb_ebpf::subprogram;

use crate::maps::{BACKENDS, CURSORS, LOADS, POOLS};
use crate::work::{DONE, FAILED, Work};

#[inline(always)]
fn hash_for(pool: &Pool, tuple: &Tuple, v4: bool) -> u32 {
    if pool.balance == balance::SOURCE {
        hash::source(&tuple.source)
    } else {
        hash::balance(tuple, v4)
    }
}

/// The Maglev choice, which every balancer makes alike; 0 for none.
#[inline(always)]
pub fn by_hash(pool: &Pool, tuple: &Tuple, v4: bool) -> u32 {
    item(&pool.ring, hash::scale(hash_for(pool, tuple, v4), RING_SIZE)).map_or(0, |&id| id.into())
}

subprogram! {
    /// Puts the Maglev choice in `work.backend`.
    pub fn hashed as choose_hashed(work: &mut Work) -> u32 {
        let tuple = &work.packet.tuple;
        work.backend = POOLS.entry(work.pool).map_or(0, |pool| by_hash(pool, tuple, tuple.is_v4()));
        if work.backend == 0 { work.fail(Reason::NoBackend) } else { DONE }
    }
}

subprogram! {
    /// Puts the backend for a new connection in `work.backend`.
    pub fn backend as choose_backend(work: &mut Work) -> u32 {
        let Some(pool) = POOLS.entry(work.pool) else { return work.fail(Reason::Internal) };
        let members = u32::from(pool.member_count).min(MAX_MEMBERS as u32);
        work.reason = Reason::NoBackend.index();
        work.search.found = FAILED;
        let tuple = &work.packet.tuple;
        work.search.start = hash::balance(tuple, tuple.is_v4()) >> 1;
        if work.avoid != 0 {
            // Each try starts one further on, so that all get a turn.
            work.search.start += u32::from(work.record.tries);
        } else if pool.balance == balance::LEAST_CONN {
            work.search.start = next_turn(work) as u32 & 0x7fff_ffff;
            work.search.score = u64::MAX;
            repeat(members, |step| weigh(work, step));
            return work.search.found;
        } else {
            if pool.balance == balance::ROUND_ROBIN {
                let turn = next_turn(work).checked_rem(pool.turn_count.into()).unwrap_or(0);
                work.backend = item(&pool.turns, turn as u32).map_or(0, |&id| id.into());
            } else {
                hashed(work);
            }
            if accepts(work, work.backend) == DONE {
                return DONE;
            }
        }
        repeat(members, |step| take_first(work, step));
        work.search.found
    }
}

#[inline(always)]
fn next_turn(work: &Work) -> u64 {
    CURSORS
        .entry(work.pool)
        .map_or(0, |cursor| Shared::new(cursor).fetch_add((work.dry_run == 0).into()))
}

#[inline(always)]
fn member(work: &Work, step: u32) -> Option<u32> {
    let pool = POOLS.entry(work.pool)?;
    let position = work.search.start.wrapping_add(step).checked_rem(pool.member_count.into())?;
    item(&pool.members, position).map(|&id| id.into())
}

subprogram! {
    fn accepts as choose_accepts(work: &mut Work, id: u32) -> u32 {
        let (Some(backend), Some(load)) = (BACKENDS.entry(id), LOADS.entry(id)) else { return FAILED };
        // These flows use NAT whatever the mode, and NAT cannot change the family.
        let translated = work.is_local() || backend.flags & flag::LOCAL != 0;
        if backend.weight == 0
            || id == work.avoid
            || translated && backend.address.is_v4() != work.packet.tuple.is_v4()
        {
            return FAILED;
        }
        if backend.maxconn != 0 && load.open() >= backend.maxconn {
            return work.fail(Reason::BackendsFull);
        }
        DONE
    }
}

#[inline(always)]
fn take_first(work: &mut Work, step: u32) -> u32 {
    let Some(id) = member(work, step) else { return STOP };
    if accepts(work, id) == FAILED {
        return GO_ON;
    }
    (work.backend, work.search.found) = (id, DONE);
    STOP
}

/// As HAProxy: an idle backend first, then the least load for its weight with this one added.
#[inline(always)]
fn weigh(work: &mut Work, step: u32) -> u32 {
    let Some(id) = member(work, step) else { return STOP };
    if accepts(work, id) == FAILED {
        return GO_ON;
    }
    let (Some(backend), Some(load)) = (BACKENDS.entry(id), LOADS.entry(id)) else { return STOP };
    let open = u64::from(load.open());
    let score = if open == 0 { 0 } else { ((open + 1) << 24) / u64::from(backend.weight.max(1)) };
    if score < work.search.score {
        (work.search.score, work.backend, work.search.found) = (score, id, DONE);
    }
    if score == 0 { STOP } else { GO_ON }
}
