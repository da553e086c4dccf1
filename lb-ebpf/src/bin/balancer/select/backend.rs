//! Which backend a new connection gets.

use core::ops::ControlFlow::{self, Break, Continue};

use lb_common::address::Tuple;
use lb_common::backend::{BackendEntry, BackendFlags};
use lb_common::conntrack::slot::{Atomic, past_handshake};
use lb_common::counters::Reason;
use lb_common::hash;
use lb_common::pool::{Algorithm, MAX_ENDPOINTS, Pool, PoolFlags, Ring};
use lb_ebpf::machine::{Entries, MapAtomic, entry_named_by, item, non_null, repeat};

use super::frontend::{pool, pool_has};
use super::maps::{CURSORS, MapHeap};
use crate::context::PacketContext;
use crate::maps::{BACKENDS, fast_path_tables};
use crate::stats;

/// An entry that says how to reach backend `id`. Its weight and limits may be another backend's.
#[inline(always)]
pub fn alias_of(id: u32) -> Option<&'static BackendEntry> {
    entry_named_by(&BACKENDS, item(&fast_path_tables().aliases, id)?)
}

/// The Maglev choice; 0 for none.
#[inline(always)]
pub fn maglev(ring: &Ring, tuple: &Tuple, v4: bool) -> u32 {
    ring.choose(&MapHeap, tuple, v4)
}

/// The backend that has this turn in the round robin of the pool at `line`.
#[inline(always)]
pub fn scheduled(pool: &Pool, line: u32, turn: u64) -> u32 {
    pool.scheduled(&MapHeap, line, turn)
}

/// A frontend's count of connections, for the algorithms that take turns.
#[inline(always)]
pub fn cursor_of(frontend: u32) -> Option<MapAtomic> {
    CURSORS.entry(frontend).map(MapAtomic::new)
}

/// Puts the Maglev choice in `ctx.backend`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn select_by_hash(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let tuple = &ctx.packet.tuple;
    ctx.backend =
        pool(ctx.pool).map_or(0, |pool| maglev(&pool.ring(ctx.pool), tuple, tuple.is_v4()));
    ctx.backend != 0 || ctx.fail(Reason::NoBackend)
}

/// Puts the backend for a new connection in `ctx.backend`. Handshakes count towards `maxconn` at
/// first, which spreads a burst over the places that there are.
#[inline(always)]
pub fn select_backend(ctx: &mut PacketContext) -> bool {
    select_with_room(ctx, false)
        || ctx.reason == Reason::BackendsFull
            && ctx.packet.tuple.is_tcp()
            && select_with_room(ctx, true)
}

/// Puts this host in `ctx.backend`, if it is in the pool.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn select_local(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let Some(pool) = pool(ctx.pool) else { return false };
    (ctx.search.start, ctx.search.found) = (0, false);
    repeat(pool.endpoint_count.min(MAX_ENDPOINTS as u32), |step| {
        let Some(id) = endpoint(ctx, step) else { return Break(()) };
        if BACKENDS.entry(id).is_none_or(|it| !it.flags.contains(BackendFlags::LOCAL)) {
            return Continue(());
        }
        (ctx.backend, ctx.search.found) = (id, true);
        Break(())
    });
    ctx.search.found
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn select_with_room(ctx: &mut PacketContext, ignores_handshakes: bool) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    ctx.search.ignores_handshakes = ignores_handshakes;
    let Some(pool) = pool(ctx.pool) else { return ctx.fail(Reason::Internal) };
    let endpoints = pool.endpoint_count.min(MAX_ENDPOINTS as u32);
    ctx.reason = Reason::NoBackend;
    ctx.search.found = false;
    let tuple = &ctx.packet.tuple;
    ctx.search.start = hash::balance(tuple, tuple.is_v4()) >> 1;
    if ctx.avoid != 0 {
        // Each try starts one further on, so that every backend is tried.
        ctx.search.start += u32::from(ctx.entry.tries.backends());
    } else if pool.uses(Algorithm::LeastConn) {
        ctx.search.start = advance_cursor(ctx) as u32 & 0x7fff_ffff;
        ctx.search.score = u64::MAX;
        repeat(endpoints, |step| keep_least_loaded(ctx, step));
        return ctx.search.found;
    } else {
        if pool.uses(Algorithm::RoundRobin) {
            let turn = advance_cursor(ctx);
            ctx.backend = scheduled(pool, ctx.pool, turn);
        } else {
            select_by_hash(ctx);
        }
        if backend_accepts(ctx, ctx.backend) {
            return true;
        }
    }
    repeat(endpoints, |step| take_first(ctx, step));
    ctx.search.found
}

/// A second look for room keeps the turn of the first.
#[inline(always)]
fn advance_cursor(ctx: &mut PacketContext) -> u64 {
    if !ctx.search.ignores_handshakes
        && let Some(cursor) = cursor_of(ctx.frontend_id)
    {
        ctx.turn = cursor.fetch_add((!ctx.dry_run).into());
    }
    ctx.turn
}

#[inline(always)]
fn endpoint(ctx: &PacketContext, step: u32) -> Option<u32> {
    let pool = pool(ctx.pool)?;
    let position = ctx.search.start.wrapping_add(step).checked_rem(pool.endpoint_count)?;
    Some(pool.endpoint(&MapHeap, ctx.pool, position))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn backend_accepts(ctx: &mut PacketContext, id: u32) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let (Some(backend), Some(load)) = (BACKENDS.entry(id), stats::load(id)) else { return false };
    // These flows use NAT whatever the mode, and NAT cannot change the family.
    let translated = !ctx.is_from_wire() || backend.flags.contains(BackendFlags::LOCAL);
    if backend.weight == 0
        || id == ctx.avoid
        || translated
            && backend.address.is_v4() != ctx.packet.tuple.is_v4()
            && !pool_has(ctx, PoolFlags::KEEPS_VIP)
    {
        return false;
    }
    if backend.maxconn == 0 || load.open() < backend.maxconn {
        return true;
    }
    let handshakes = stats::handshakes(id).filter(|_| ctx.search.ignores_handshakes);
    handshakes.is_some_and(|it| past_handshake(load.open(), it.load()) < backend.maxconn)
        || ctx.fail(Reason::BackendsFull)
}

#[inline(always)]
fn take_first(ctx: &mut PacketContext, step: u32) -> ControlFlow<()> {
    let Some(id) = endpoint(ctx, step) else { return Break(()) };
    if !backend_accepts(ctx, id) {
        return Continue(());
    }
    (ctx.backend, ctx.search.found) = (id, true);
    Break(())
}

/// As HAProxy: an idle backend first, then the least load for its weight with this one added.
#[inline(always)]
fn keep_least_loaded(ctx: &mut PacketContext, step: u32) -> ControlFlow<()> {
    let Some(id) = endpoint(ctx, step) else { return Break(()) };
    if !backend_accepts(ctx, id) {
        return Continue(());
    }
    let (Some(backend), Some(load)) = (BACKENDS.entry(id), stats::load(id)) else {
        return Break(());
    };
    let open = u64::from(load.open());
    let score = if open == 0 { 0 } else { ((open + 1) << 24) / u64::from(backend.weight.max(1)) };
    if score < ctx.search.score {
        (ctx.search.score, ctx.backend, ctx.search.found) = (score, id, true);
    }
    if score == 0 { Break(()) } else { Continue(()) }
}
