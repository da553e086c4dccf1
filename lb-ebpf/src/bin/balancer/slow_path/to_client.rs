//! Classifies a packet from a backend to a NAT source.

use lb_common::backend::BackendLoad;
use lb_common::conntrack::ConnectionState::{Closed, Established, HalfOpen};
use lb_common::conntrack::slot::Atomic;
use lb_common::conntrack::{
    ConntrackEntry, LOCAL_INTERFACE, Progress, QUIET_AGE, TcpFlags, UNLISTED_INTERFACE, ticks,
};
use lb_common::counters::{Counter, Reason};
use lb_common::event::{Cause, EventKind};
use lb_common::ports::NAT_PROBE_PORTS;
use lb_common::service::RoleFlags;
use lb_ebpf::machine::{Entries, MapAtomic, non_null};
use lb_ebpf::mss;
use lb_ebpf::parse::Flaw;

use super::retry::resend_rejected_syn;
use super::send_proxy::classify_reply_header;
use super::verdict::{Verdict, check_egress, check_headers, reset_if_expired};
use crate::conntrack::events::ask_daemon;
use crate::conntrack::lifecycle::{self, Sender};
use crate::conntrack::{index, reverse_nat};
use crate::context::PacketContext;
use crate::maps::{ADDRESSES, BACKENDS};
use crate::output::link;
use crate::stats;

#[inline(always)]
pub fn classify(ctx: &mut PacketContext) -> Verdict {
    if !ctx.role_flags.contains(RoleFlags::NAT_SOURCE) {
        return Verdict::Pass;
    }
    if !reverse_nat::find_flow_by_reply(ctx) {
        // The host resets strays itself, unless its firewall eats them.
        let stray = ctx.role_flags.contains(RoleFlags::DEDICATED)
            && ctx.packet.has_flag(TcpFlags::ACK)
            && !NAT_PROBE_PORTS.contains(&u16::from_be(ctx.packet.tuple.ports.destination()));
        return if stray && ctx.packet.outer.flaw == Flaw::None {
            Verdict::Reject.because(ctx, Reason::UnknownFlow)
        } else {
            Verdict::Pass
        };
    }
    if let Some(verdict) = check_headers(ctx) {
        return verdict;
    }
    // The SYN had overtaken the reset of an earlier connection. The client will send it again.
    if ctx.index_entry.state() == Closed && ctx.packet.has_flag(TcpFlags::SYN) {
        return Verdict::Reject.because(ctx, Reason::UnknownFlow);
    }
    if BACKENDS.entry(ctx.index_entry.backend()).is_some_and(|it| it.send_proxy != 0) {
        let verdict = classify_reply_header(ctx);
        if verdict != Verdict::Pass {
            return verdict;
        }
    }
    if ctx.index_entry.state() == HalfOpen && ctx.packet.tuple.is_tcp() {
        let verdict = resend_rejected_syn(ctx);
        if verdict != Verdict::Pass {
            return verdict;
        }
    }
    route_to_client(ctx)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn route_to_client(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Pass };
    let (Some(entry), Some(backend)) =
        (index::entry_at(ctx.slot), BACKENDS.entry(ctx.index_entry.backend()))
    else {
        return Verdict::Drop.because(ctx, Reason::Internal);
    };
    if !reset_if_expired(ctx, entry, Cause::BackendReset) && !ctx.packet.is_icmp_error() {
        lifecycle::advance_flow(ctx, Sender::Backend);
        note_reply(ctx);
    }
    let Some(vip) = ADDRESSES.entry(entry.vip.into()) else {
        return Verdict::Drop.because(ctx, Reason::Internal);
    };
    ctx.out = entry.tuple_to_client(vip);
    (ctx.next_hop, ctx.inner_mtu) = link::next_hop_to_client(entry);
    ctx.vlan = entry.last_hop.vlan().into();
    ctx.mss = mss::for_mtu(ctx.inner_mtu.min(backend.mtu.into()), ctx.out.is_v4());
    if let Some(verdict) = check_egress(ctx) {
        return verdict;
    }
    if entry.last_hop.is_routed() {
        stats::count(Counter::Routed);
    }
    if let Some(traffic) = stats::traffic_out(ctx.index_entry.backend()) {
        ctx.count_in(traffic);
    }
    Verdict::Translate
}

/// Keeps in the entry what the reply shows. `ctx.index_entry` is as it was before the reply.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn note_reply(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let entry = index::entry_at(ctx.slot).filter(|_| index::still_holds(ctx.slot, ctx.index_entry));
    let Some(entry) = entry else { return false };
    let packet = &ctx.packet;
    if !packet.tuple.is_tcp() {
        entry.count_reply();
        if let Some(load) = stats::load(ctx.index_entry.backend()) {
            let cursor = MapAtomic::new(&mut load.port_cursor);
            let seen = cursor.load();
            // If this loses, the next reply tries again.
            return seen & BackendLoad::HAS_REPLIED != 0
                || cursor.compare_and_swap(seen, seen | BackendLoad::HAS_REPLIED);
        }
    } else if ctx.index_entry.state() == HalfOpen && packet.has_flag(TcpFlags::SYN) {
        if !entry.is(Progress::Unanswered)
            && entry.interface < UNLISTED_INTERFACE
            && entry.last_hop.is_routed() != is_turn_of_routes(entry)
        {
            entry.last_hop = entry.last_hop.other_way();
        }
        entry.note_syn_ack(packet.sequence, packet.acknowledged, ctx.edits.raise_acknowledged != 0);
    } else if !entry.is(Progress::Unanswered)
        && !entry.awaits_header()
        && packet.has_flag(TcpFlags::ACK)
    {
        if ctx.index_entry.state().is_open()
            && !(entry.is(Progress::Closing) && packet.has_flag(TcpFlags::FIN))
        {
            match entry.last_hop.is_doubted() {
                true => entry.set_received(packet.acknowledged),
                false => entry.follow_received(packet.acknowledged),
            }
        }
        if entry.interface != LOCAL_INTERFACE && may_be_unheard(ctx, entry) {
            find_client(ctx, entry);
        }
    }
    true
}

/// A repeated SYN-ACK did not get through, perhaps because the last hop carries traffic only one
/// way. The ways take turns by the clock, as both ends' retransmissions prompt one each at once.
#[inline(always)]
fn is_turn_of_routes(entry: &ConntrackEntry) -> bool {
    let elapsed = lifecycle::now().wrapping_sub(entry.started);
    elapsed.checked_sub(ticks(500)).is_some_and(|it| (it / ticks(1750)).is_multiple_of(2))
}

/// Whether the backend repeats itself, or sends a keep-alive that nothing may prompt again.
#[inline(always)]
fn may_be_unheard(ctx: &PacketContext, entry: &mut ConntrackEntry) -> bool {
    let (packet, age) = (&ctx.packet, ctx.index_entry.age());
    if ctx.index_entry.state() == Established
        && entry.is(Progress::Answered)
        && packet.data_len() != 0
    {
        entry.is_retransmission(packet.sequence, age)
    } else {
        age >= QUIET_AGE && !packet.has_flag(TcpFlags::RST)
    }
}

/// The last hop may be a router that has failed. The daemon's ACK probe follows the host's routes,
/// and the client's answer shows its new last hop.
#[inline(always)]
fn find_client(ctx: &mut PacketContext, entry: &mut ConntrackEntry) {
    if entry.last_hop.is_doubted() && ctx.packet.data_len() != 0 {
        entry.last_hop = entry.last_hop.other_way();
    } else {
        ask_daemon(ctx, EventKind::ClientSilent, Cause::Packet);
    }
}
