//! Classifies a packet from a backend to a NAT source.

use lb_common::conntrack::{ConnectionState, Progress, TcpFlags};
use lb_common::counters::Reason;
use lb_common::service::RoleFlags;
use lb_ebpf::machine::{Entries, copy, non_null};
use lb_ebpf::parse::Flaw;
use lb_ebpf::wire::IcmpKind;

use super::to_backend::route_to_backend;
use super::verdict::{Verdict, check_egress, check_headers};
use crate::conntrack::lifecycle::{self, Sender};
use crate::conntrack::{index, reverse_nat, table};
use crate::context::PacketContext;
use crate::maps::ADDRESSES;
use crate::output::link;
use crate::select::backend::select_backend;
use crate::select::frontend::find_frontend;
use crate::stats;

/// As HAProxy's `retries`.
const RETRIES: u8 = 3;

#[inline(always)]
pub fn classify(ctx: &mut PacketContext) -> Verdict {
    if !reverse_nat::find_flow_by_reply(ctx) {
        // The host resets strays itself, unless its firewall eats them.
        let stray =
            ctx.role_flags.contains(RoleFlags::DEDICATED) && ctx.packet.has_flag(TcpFlags::ACK);
        return if stray && ctx.packet.outer.flaw == Flaw::None {
            Verdict::Reject.because(ctx, Reason::UnknownFlow)
        } else {
            Verdict::Pass
        };
    }
    if let Some(verdict) = check_headers(ctx) {
        return verdict;
    }
    if ctx.index_entry.state() == ConnectionState::HalfOpen && ctx.packet.tuple.is_tcp() {
        let verdict = retry_refused_syn(ctx);
        if verdict != Verdict::Pass {
            return verdict;
        }
    }
    route_to_client(ctx)
}

/// Hides a backend's refusal of a SYN from the client, or returns `Pass`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn retry_refused_syn(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Pass };
    let Some(entry) = index::entry_at(ctx.slot) else { return Verdict::Pass };
    let (packet, v4) = (&ctx.packet, ctx.packet.tuple.is_v4());
    let reset =
        packet.has_flag(TcpFlags::RST) && packet.acknowledged == entry.sequence.wrapping_add(1);
    let unreachable = packet.is_icmp_error() && packet.icmp_kind != IcmpKind::too_big(v4);
    if !entry.is(Progress::Unanswered) || entry.tries >= RETRIES || !reset && !unreachable {
        return Verdict::Pass;
    }
    let Some(vip) = ADDRESSES.entry(entry.vip.into()) else { return Verdict::Pass };
    // From here the context stands for the client's SYN.
    ctx.out = ctx.packet.tuple;
    ctx.packet.tuple = entry.tuple_to_client(vip).reversed();
    copy(&mut ctx.entry, entry);
    (ctx.avoid, ctx.entry.tries) = (ctx.index_entry.backend(), entry.tries + 1);
    if !find_frontend(ctx) || !select_backend(ctx) || !table::find_flow(ctx) {
        ctx.packet.tuple = ctx.out;
        return Verdict::Pass;
    }
    let packet = &mut ctx.packet;
    (packet.tcp_flags, packet.sequence) = (TcpFlags::SYN, ctx.entry.sequence);
    (packet.quote.ip, packet.vlan_tags) = (0, 0);
    if lifecycle::redispatch(ctx) && route_to_backend(ctx) == Verdict::Translate {
        return Verdict::ResendSyn;
    }
    Verdict::Drop.because(ctx, Reason::SwallowedRefusal)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn route_to_client(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Pass };
    let Some(entry) = index::entry_at(ctx.slot) else {
        return Verdict::Drop.because(ctx, Reason::Internal);
    };
    let Some(vip) = ADDRESSES.entry(entry.vip.into()) else {
        return Verdict::Drop.because(ctx, Reason::Internal);
    };
    ctx.out = entry.tuple_to_client(vip);
    (ctx.next_hop, ctx.inner_mtu) = link::next_hop_to_client(entry);
    ctx.vlan = (entry.last_hop >> 48) as u32;
    if !ctx.packet.is_icmp_error() {
        lifecycle::advance_flow(ctx, Sender::Backend);
        let packet = &ctx.packet;
        if ctx.index_entry.state() == ConnectionState::HalfOpen
            && (packet.has_flag(TcpFlags::SYN) || !packet.tuple.is_tcp())
        {
            entry.set_received(packet.acknowledged);
            entry.set_progress(Progress::Answered, packet.sequence);
        } else if !entry.is(Progress::Unanswered) && packet.has_flag(TcpFlags::ACK) {
            entry.follow_received(packet.acknowledged);
        }
    }
    if let Some(verdict) = check_egress(ctx) {
        return verdict;
    }
    if let Some(traffic) = stats::traffic_out(ctx.index_entry.backend()) {
        traffic.add_packet(ctx.packet.outer.length);
    }
    Verdict::Translate
}
