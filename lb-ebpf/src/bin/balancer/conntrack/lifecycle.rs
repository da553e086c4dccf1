//! A flow's creation and its changes of state, with the counts that follow them.

use lb_common::backend::BackendFlags;
use lb_common::conntrack::ConnectionState::{Established, FinWait, HalfOpen};
use lb_common::conntrack::slot::{self, Atomic};
use lb_common::conntrack::{IndexEntry, IndexFlags, Progress, Slot, TICK_NANOS, TcpFlags};
use lb_common::counters::{Counter, Reason};
use lb_common::event::Cause;
use lb_common::mode::ForwardingMode;
use lb_ebpf::machine::{Entries, MapAtomic, copy, nanoseconds, non_null};

use super::events::report_flow;
use super::index::{self, entry_at, slot_at};
use super::{flood, snat, table};
use crate::context::PacketContext;
use crate::maps::{BACKENDS, settings};
use crate::stats;

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Sender {
    Backend,
    Client,
}

/// The clock of `ConntrackEntry::started`.
#[inline(always)]
pub fn now() -> u32 {
    (nanoseconds() / TICK_NANOS) as u32
}

/// Copies the packet's tuple into `ctx.entry`.
#[inline(always)]
pub fn set_key(ctx: &mut PacketContext) {
    let (tuple, entry) = (&ctx.packet.tuple, &mut ctx.entry);
    (entry.client, entry.ports) = (tuple.source, tuple.ports);
    (entry.vip, entry.protocol) = (ctx.address as u16, tuple.protocol as u8);
}

/// Makes a half-open flow from `ctx.packet` to `ctx.backend`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn open_flow(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let (Some(backend), Some(load)) = (BACKENDS.entry(ctx.backend), stats::load(ctx.backend))
    else {
        return ctx.fail(Reason::Internal);
    };
    let nat = backend.mode().is_some_and(ForwardingMode::translates)
        || backend.flags.contains(BackendFlags::LOCAL)
        || ctx.is_local();
    if nat && ctx.packet.vlan_tags > 1 {
        return ctx.fail(Reason::VlanDepth);
    }
    set_key(ctx);
    ctx.entry.started = now();
    ctx.entry.set_progress(Progress::Unanswered, ctx.packet.sequence);
    if !ctx.packet.may_open_flow() {
        ctx.entry.guess(ctx.packet.sequence, ctx.packet.acknowledged);
    }
    let flags = if nat { IndexFlags::NAT } else { IndexFlags::empty() };
    ctx.index_entry = IndexEntry::new(ctx.hash, ctx.backend, HalfOpen, flags);
    // A connection that is already under way cannot wait for a place.
    let limit = if ctx.packet.may_open_flow() { backend.maxconn } else { 0 };
    if !insert(ctx, limit) {
        return false;
    }
    MapAtomic::new(&mut load.connections).fetch_add(1);
    flood::handshake_began();
    true
}

/// Stores `ctx.index_entry` and `ctx.entry`, unless that takes the backend past a nonzero `limit`.
#[inline(always)]
pub fn insert(ctx: &mut PacketContext, limit: u32) -> bool {
    let Some(load) = stats::load(ctx.backend) else { return ctx.fail(Reason::Internal) };
    let (counts, flow) = (MapAtomic::new(&mut load.counts), ctx.index_entry);
    let stored =
        if slot::count(counts, flow, limit) { store(ctx) } else { ctx.fail(Reason::BackendsFull) };
    if !stored {
        slot::uncount(counts, flow);
    }
    stored
}

#[inline(always)]
fn store(ctx: &mut PacketContext) -> bool {
    if !table::claim_slot(ctx) {
        return false;
    }
    if ctx.index_entry.has(IndexFlags::NAT) {
        let is_replica = ctx.index_entry.has(IndexFlags::REPLICA);
        let has_port = if is_replica { snat::adopt_port(ctx) } else { snat::allocate_port(ctx) };
        if !has_port {
            index::release(ctx.slot, ctx.entry.distance);
            return false;
        }
    }
    if ctx.tag_collision != 0 {
        ctx.index_entry = ctx.index_entry.with(IndexFlags::TAG_COLLISION);
    }
    if let Some(entry) = entry_at(ctx.slot) {
        copy(entry, &ctx.entry);
    }
    slot_at(ctx.slot).is_some_and(|place| place.publish(ctx.index_entry))
}

/// Moves the flow that was found to `ctx.backend`. The packet is then a SYN of no flow, so on
/// failure it may be rejected.
#[inline(always)]
pub fn redispatch(ctx: &mut PacketContext) -> bool {
    if !table::remove_flow(ctx.slot.0, ctx.index_entry.0, Cause::Redispatched) {
        return ctx.fail(Reason::SwallowedRefusal);
    }
    if let Some(load) = stats::load(ctx.avoid) {
        MapAtomic::new(&mut load.redispatches).fetch_add(1);
    }
    stats::count(Counter::Redispatched);
    flood::handshake_finished();
    open_flow(ctx)
}

/// Applies the packet to the flow that was found.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn advance_flow(ctx: &mut PacketContext, sender: Sender) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    (0..slot::RETRIES).any(|_| try_advance_flow(ctx, sender))
}

/// Fails if another CPU changed the flow meanwhile.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn try_advance_flow(ctx: &mut PacketContext, sender: Sender) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let (Some(place), Some(entry)) = (slot_at(ctx.slot), entry_at(ctx.slot)) else { return true };
    let (seen, found, packet) = (place.load(), ctx.index_entry, &ctx.packet);
    if !seen.holds_flow() || !seen.has_tag_of(found.0) || seen.backend() != found.backend() {
        return true;
    }
    let (state, reset) = match sender {
        Sender::Client => (seen.state_after_client(packet.segment(), entry), Cause::ClientReset),
        Sender::Backend => (seen.state_after_backend(packet.segment(), entry), Cause::BackendReset),
    };
    let next = seen.without(IndexFlags::REPLICA).with_state(state).with_age(0);
    if next == seen {
        return true;
    }
    if !change_flow(ctx.slot.0, seen.0, next.0) {
        return false;
    }
    if state == FinWait && packet.has_flag(TcpFlags::FIN) {
        let past_fin = packet.sequence.wrapping_add(packet.outer.length);
        entry.set_progress(Progress::ClientFinished, past_fin);
    }
    if seen.state() == HalfOpen && state != HalfOpen {
        flood::handshake_finished();
    }
    if state != seen.state() || seen.has(IndexFlags::REPLICA) {
        let cause = if packet.has_flag(TcpFlags::RST) { reset } else { Cause::Packet };
        report_flow(ctx.slot.0, seen.0, state, cause);
    }
    true
}

/// Replaces a flow's index entry, unless it is no longer `seen`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn change_flow(slot: u32, seen: u64, next: u64) -> bool {
    let (seen, next) = (IndexEntry(seen), IndexEntry(next));
    let Some(load) = stats::load(seen.backend()) else { return false };
    let counts = MapAtomic::new(&mut load.counts);
    slot_at(Slot(slot)).is_some_and(|place| place.transition(seen, next, counts))
}

/// A short cut for the packet that ends a direct flow's handshake. Fails for any other flow.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn establish_direct_flow(slot: u32, seen: u64) -> bool {
    let (slot, seen) = (Slot(slot), IndexEntry(seen));
    if seen.state() != HalfOpen
        || seen.has(IndexFlags::NAT | IndexFlags::TAG_COLLISION)
        || entry_at(slot).is_none_or(|entry| entry.is(Progress::Guessed))
        || !slot_at(slot).is_some_and(|place| place.establish(seen))
    {
        return false;
    }
    flood::handshake_finished();
    if settings().sync != 0 {
        report_flow(slot.0, seen.0, Established, Cause::Packet);
    }
    true
}
