//! Knows a packet that another balancer has already balanced to this host, as when the nodes of a
//! cluster are each other's `dsr` backends.

use lb_common::backend::{mac_and_address_key, mac_key};
use lb_common::conntrack::{LOCAL_INTERFACE, LastHop, TcpFlags};
use lb_common::counters::Reason;
use lb_common::pool::PoolFlags;
use lb_common::probe;
use lb_ebpf::machine::non_null;
use lb_ebpf::parse::Packet;

use super::verdict::{Verdict, check_headers};
use crate::context::PacketContext;
use crate::maps::is_backend;
use crate::select::frontend;

#[inline(always)]
pub fn is_path_probe(packet: &Packet) -> bool {
    packet.is_syn()
        && packet.data_len() == 0
        && probe::is_probe(probe::DIRECT_PORTS, packet.tuple.ports.source(), packet.sequence)
}

/// Whether it is the reset with which a peer ends its probe of this host.
#[inline(always)]
pub fn ends_path_probe(packet: &Packet) -> bool {
    packet.has_flag(TcpFlags::RST)
        && packet.outer.hop_limit == probe::HOP_LIMIT
        && probe::is_probe(probe::DIRECT_PORTS, packet.tuple.ports.source(), packet.sequence)
}

/// Whether it comes from a probe's port, and is more than a probe ever sends.
#[inline(always)]
pub fn follows_path_probe(packet: &Packet) -> bool {
    probe::DIRECT_PORTS.contains(&u16::from_be(packet.tuple.ports.source()))
        && !is_path_probe(packet)
        && !packet.has_flag(TcpFlags::RST)
}

/// Sets `ctx.is_balanced`, and returns `Pass` unless the packet is to go no further.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_sender(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Pass };
    // kube-proxy's rules take a pod's packet straight to an endpoint, and so a peer's too.
    let is_forwarded = is_forwarded_by_backend(ctx);
    if (is_forwarded || !ctx.is_from_wire()) && frontend::pool_has(ctx, PoolFlags::ON_NODE) {
        return Verdict::Deliver;
    }
    if let Some(verdict) = check_headers(ctx) {
        return verdict;
    }
    if is_path_probe(&ctx.packet) {
        // Another backend's answer would pass for that of the one that routed it back.
        if ctx.packet.outer.hop_limit != probe::HOP_LIMIT {
            return Verdict::Drop.because(ctx, Reason::Looped);
        }
        ctx.is_balanced = true;
    } else if is_forwarded {
        ctx.is_balanced = true;
        // The peer would not pass replies on.
        if frontend::slot_of(&ctx.packet.tuple.source).is_some() {
            (ctx.entry.last_hop, ctx.entry.interface) = (LastHop::default(), LOCAL_INTERFACE);
        } else {
            ctx.entry.last_hop = ctx.entry.last_hop.other_way();
        }
    }
    Verdict::Pass
}

/// Whether the frame has a `dsr` backend's MAC, and another host's address.
#[inline(always)]
fn is_forwarded_by_backend(ctx: &PacketContext) -> bool {
    let mac = ctx.entry.last_hop.mac();
    ctx.is_from_wire()
        && frontend::pool_has(ctx, PoolFlags::SWITCHED)
        && is_backend(&mac_key(mac))
        && !is_backend(&mac_and_address_key(mac, &ctx.packet.tuple.source))
}
