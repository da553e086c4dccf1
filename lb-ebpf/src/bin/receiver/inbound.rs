//! Makes a packet for a VIP one for the node.

use core::mem::offset_of;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::generated::bpf_redirect;
use lb_common::address::{Addr, Ports, Tuple};
use lb_common::checksum::Sum;
use lb_common::probe;
use lb_common::receiver::{Origin, ServiceKey};
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::mss;
use lb_ebpf::options::syn_options;
use lb_ebpf::parse::{Flaw, parse, parse_pulling};
use lb_ebpf::socket::socket_for;
use lb_ebpf::translate::{readdress, translate};
use lb_ebpf::wire::{IcmpHdr, IcmpKind};
use network_types::eth::EthHdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use crate::decap;
use crate::maps::{KEPT_VIPS, ORIGINS, PacketContext, is_own, service_of, settings};

/// A client may use one port for two VIPs, or for a VIP and the node, and the node's programs
/// must still see two connections. The later one gets its port with this bit flipped.
const ALTERNATE_PORT: u16 = 0x8000_u16.to_be();

#[inline(always)]
pub fn run(frame: Skb) -> Option<i32> {
    let ctx = PacketContext::for_packet()?;
    if !frame.is_for_this_host() || !parse_pulling(frame, &mut ctx.packet) {
        return None;
    }
    let mut overhead = 0;
    if let Some((kind, inner)) = decap::tunnel(&ctx.packet) {
        overhead = decap::decapsulate(frame, &mut ctx.packet, kind, inner);
        if overhead == 0 || !parse(frame, &mut ctx.packet) {
            return None;
        }
    }
    let service = service_of(&ctx.packet).filter(|_| ctx.packet.outer.flaw == Flaw::None)?;
    let is_clusters = service.node == Addr::NONE;
    // kube-proxy needs no help with a packet that came in no tunnel.
    if is_clusters && overhead == 0 {
        return None;
    }
    let tuple = ctx.packet.tuple;
    if !tuple.has_ports() {
        return echo_reply(frame, ctx);
    }
    ctx.origin = Origin {
        client: tuple.source,
        vip: tuple.destination,
        client_port: tuple.ports.source(),
        mss: if ctx.packet.is_syn() { largest_mss(frame, ctx, overhead) } else { 0 },
        keeps_vip: is_clusters.into(),
    };
    if is_clusters {
        // Nothing is rewritten, so only the SYN-ACK needs the entry, for its MSS.
        if ctx.packet.is_syn() {
            let _ = ORIGINS.insert(&ctx.packet.tuple, &ctx.origin, 0);
        }
        return None;
    }
    ctx.out = Tuple { destination: service.node, ..tuple };
    if keeps_vip(ctx) {
        return None;
    }
    // The node would drop a packet from its own address, so it is shown the VIP instead.
    if is_own(&ctx.packet.tuple.source) {
        ctx.out.source = ctx.origin.vip;
    }
    if !record_origin(frame, ctx) {
        return None;
    }
    if !translate(frame, &ctx.packet, &ctx.out) {
        return Some(TC_ACT_SHOT);
    }
    Some(TC_ACT_UNSPEC)
}

/// The client's segments must fit the tunnel, and the balancer, which has clamped the SYN's offer.
#[inline(always)]
fn largest_mss(frame: Skb, ctx: &mut PacketContext, overhead: u32) -> u16 {
    syn_options(frame, &ctx.packet, &mut ctx.options);
    let own = mss::for_mtu(settings().mtu, ctx.packet.tuple.is_v4());
    let offered = if ctx.options.mss == 0 { own } else { u16::from_be(ctx.options.mss) };
    own.min(offered).saturating_sub(overhead as u16)
}

/// Whether the packet is left as it is. A connection stays as it began, whatever is learned later.
#[inline(never)]
fn keeps_vip(ctx: &mut PacketContext) -> bool {
    let (packet, tuple) = (&ctx.packet, &ctx.packet.tuple);
    let began_so = entry(tuple).is_some_and(|known| known.keeps_vip != 0);
    if !packet.is_syn() && (began_so || entry(&ctx.out).is_some()) {
        return began_so;
    }
    let port = tuple.ports.source();
    let service =
        ServiceKey::new(&tuple.destination, tuple.protocol as u8, tuple.ports.destination());
    let is_trial =
        probe::is_probe(probe::DIRECT_PORTS, port, packet.sequence) && probe::tries_other_way(port);
    let keeps = KEPT_VIPS.get_ptr(service).is_some() != is_trial;
    if keeps {
        ctx.origin.keeps_vip = 1;
        let _ = ORIGINS.insert(tuple, &ctx.origin, 0);
    } else if began_so {
        let _ = ORIGINS.remove(tuple);
    }
    keeps
}

#[inline(always)]
fn entry(key: &Tuple) -> Option<&'static mut Origin> {
    // SAFETY: an LRU map's entries are never freed while the program runs, and any bits are valid.
    ORIGINS.get_ptr_mut(key).map(|origin| unsafe { &mut *origin })
}

#[inline(always)]
fn flip_port(tuple: &mut Tuple) {
    tuple.ports = Ports::new(tuple.ports.source() ^ ALTERNATE_PORT, tuple.ports.destination());
}

/// Settles the port in `ctx.out` and records the origin. Returns whether to rewrite.
#[inline(never)]
fn record_origin(frame: Skb, ctx: &mut PacketContext) -> bool {
    let is_syn = ctx.packet.is_syn();
    for _ in 0..2 {
        if let Some(known) = entry(&ctx.out)
            && known.vip == ctx.origin.vip
            && known.client == ctx.origin.client
            && known.client_port == ctx.origin.client_port
        {
            if is_syn {
                known.mss = ctx.origin.mss;
            }
            return true;
        }
        flip_port(&mut ctx.out);
    }
    let direct = ctx.out.destination == ctx.origin.vip;
    if direct && entry(&ctx.out).is_none() {
        return false;
    }
    if ctx.packet.is_icmp_error() {
        return !direct;
    }
    if is_syn && socket_for(frame, &ctx.out).has_the_tuple() {
        flip_port(&mut ctx.out);
    } else if direct {
        let _ = ORIGINS.remove(ctx.out);
        return false;
    }
    ORIGINS.insert(&ctx.out, &ctx.origin, 0).is_ok()
}

/// Answers a ping for a VIP, which is how a balancer tests the path for a UDP service or a
/// cluster's Service.
#[inline(always)]
fn echo_reply(frame: Skb, ctx: &PacketContext) -> Option<i32> {
    let (packet, v4) = (&ctx.packet, ctx.packet.tuple.is_v4());
    readdress(frame, packet.outer.ip, &packet.tuple.destination, &packet.tuple.source);
    if v4 {
        let header = frame.window::<{ Ipv4Hdr::LEN }>(packet.outer.ip)?;
        let (old, at): (u16, _) =
            (header.get(offset_of!(Ipv4Hdr, ttl)), offset_of!(Ipv4Hdr, check));
        let new = old & 0xff00 | 64;
        header.set(offset_of!(Ipv4Hdr, ttl), new);
        header.patch_checksum(at, Sum::ZERO.minus(old.into()).plus(new.into()), false);
    } else {
        frame.window::<8>(packet.outer.ip)?.set(offset_of!(Ipv6Hdr, hop_limit), 64_u8);
    }
    let message = frame.window::<4>(packet.outer.transport)?;
    let (request, reply) = (IcmpKind::echo_request(v4).0, IcmpKind::echo_reply(v4).0);
    message.set(offset_of!(IcmpHdr, type_), reply);
    let change = Sum::ZERO.minus(request.into()).plus(reply.into());
    message.patch_checksum(offset_of!(IcmpHdr, check), change, false);
    frame.head::<{ EthHdr::LEN }>()?.swap_macs();
    // SAFETY: the helper takes two integers.
    Some(unsafe { bpf_redirect(frame.ifindex(), 0) as i32 })
}
