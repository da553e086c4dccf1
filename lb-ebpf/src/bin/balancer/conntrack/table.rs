//! Finding a flow, claiming a slot for a new one, and removing one.

use core::ops::ControlFlow::{self, Break, Continue};

use lb_common::conntrack::slot::{self, Atomic};
use lb_common::conntrack::{
    ConnectionState, IndexEntry, IndexFlags, MAX_DISTANCE, Slot, WAYS, preferred_way,
};
use lb_common::counters::{Counter, Reason};
use lb_common::event::Cause;
use lb_common::hash;
use lb_ebpf::machine::{MapAtomic, non_null, repeat};

use super::index::{self, MapSlot, bucket_at, bucket_from, entry_at, slot_at};
use super::{events, flood, reverse_nat};
use crate::context::{PacketContext, Search};
use crate::maps::settings;
use crate::stats;

/// Looks for the flow of `ctx.packet`. Fills in `hash`, and `slot` and `index_entry` if found.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_flow(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let tuple = &ctx.packet.tuple;
    ctx.hash = hash::table(tuple, tuple.is_v4(), &settings().secret);
    (ctx.tag_collision, ctx.search.found) = (0, false);
    repeat(MAX_DISTANCE, |distance| find_in_bucket(ctx, distance));
    ctx.search.found
}

#[inline(always)]
fn find_in_bucket(ctx: &mut PacketContext, distance: u32) -> ControlFlow<()> {
    let number = bucket_from(ctx.hash as u32, distance);
    let Some(bucket) = bucket_at(number) else { return Break(()) };
    for way in 0..WAYS {
        let seen = IndexEntry(MapAtomic::new(&mut bucket.entries[way as usize]).load());
        if seen.has_tag_of(ctx.hash) && match_flow(ctx, Slot::new(number, way).0, seen.0) {
            return Break(());
        }
    }
    if bucket.overflow == 0 { Break(()) } else { Continue(()) }
}

/// Whether a flow with the packet's tag has its tuple too.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn match_flow(ctx: &mut PacketContext, slot: u32, seen: u64) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let (tuple, slot, seen) = (&ctx.packet.tuple, Slot(slot), IndexEntry(seen));
    let Some(entry) = entry_at(slot).filter(|_| seen.holds_flow()) else { return false };
    if entry.client == tuple.source
        && entry.ports == tuple.ports
        && u32::from(entry.vip) == ctx.address
        && u32::from(entry.protocol) == tuple.protocol
    {
        (ctx.slot, ctx.index_entry, ctx.search.found) = (slot, seen, true);
        return true;
    }
    ctx.tag_collision = slot.0 + 1;
    false
}

/// Takes a slot for the flow that `find_flow` did not find, and leaves it busy in `ctx.slot`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn claim_slot(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    (ctx.search.found, ctx.search.score) = (false, 0);
    ctx.search.flooded = flood::is_on();
    repeat(MAX_DISTANCE, |distance| claim_in_bucket(ctx, distance));
    if !ctx.search.found {
        let slot = ctx.search.victim_slot;
        if !recycle_victim(&ctx.search) || !slot_at(slot).is_some_and(MapSlot::claim) {
            return ctx.fail(Reason::TableFull);
        }
        ctx.slot = slot;
    }
    let home = bucket_from(ctx.hash as u32, 0);
    let distance = ctx.slot.bucket().wrapping_sub(home) & settings().bucket_mask;
    ctx.entry.distance = distance as u8;
    index::count_overflow(ctx.slot.0, distance, 1);
    if let Some(other) = ctx.tag_collision.checked_sub(1).and_then(|slot| slot_at(Slot(slot))) {
        other.mark_tag_collision();
    }
    true
}

#[inline(always)]
fn claim_in_bucket(ctx: &mut PacketContext, distance: u32) -> ControlFlow<()> {
    let number = bucket_from(ctx.hash as u32, distance);
    for step in 0..WAYS {
        let way = (preferred_way(ctx.hash) + step) % WAYS;
        if try_slot(ctx, Slot::new(number, way).0) {
            return Break(());
        }
    }
    // A flood that overflowed would make every search longer.
    if ctx.search.flooded && ctx.search.score != 0 { Break(()) } else { Continue(()) }
}

/// Claims the slot if it is empty, or else considers its flow for eviction.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn try_slot(ctx: &mut PacketContext, slot: u32) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let (search, slot) = (&mut ctx.search, Slot(slot));
    let Some(place) = slot_at(slot) else { return false };
    let seen = place.load();
    if seen == IndexEntry::EMPTY && place.claim() {
        (ctx.slot, search.found) = (slot, true);
        return true;
    }
    let score = seen.eviction_score();
    if score > search.score {
        (search.score, search.victim_slot, search.victim) = (score, slot, seen);
    }
    false
}

/// Removes the flow that a search found best to evict, if it found one.
#[inline(always)]
pub fn recycle_victim(search: &Search) -> bool {
    if search.score == 0 {
        return false;
    }
    stats::count(Counter::Recycled);
    remove_flow(search.victim_slot.0, search.victim.0, Cause::Recycled)
}

/// Removes the flow that was found, and says whether it is gone. The GC may have removed it first.
#[inline(always)]
pub fn evict(ctx: &PacketContext, cause: Cause) -> bool {
    let (slot, seen) = (ctx.slot, ctx.index_entry);
    remove_flow(slot.0, seen.0, cause)
        || slot_at(slot).is_some_and(|place| !place.load().has_tag_of(seen.0))
}

/// Removes the flow in `slot`, unless its index entry is no longer `seen`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn remove_flow(slot: u32, seen: u64, cause: Cause) -> bool {
    let (slot, seen) = (Slot(slot), IndexEntry(seen));
    let Some(entry) = entry_at(slot) else { return false };
    let Some(load) = stats::load(seen.backend()) else { return false };
    if !slot_at(slot).is_some_and(|place| place.retire(seen)) {
        return false;
    }
    if !seen.has(IndexFlags::REPLICA) {
        events::report_flow(slot.0, seen.0, ConnectionState::Empty, cause);
    }
    if seen.has(IndexFlags::NAT) {
        reverse_nat::release(entry.reverse_nat_index, slot);
    }
    slot::uncount(MapAtomic::new(&mut load.counts), seen);
    index::release(slot, entry.distance);
    true
}
