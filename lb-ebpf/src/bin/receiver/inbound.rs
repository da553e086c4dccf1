//! Makes a packet for a VIP one for the node.

use core::mem::offset_of;

use aya_ebpf::bindings::{
    BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, TC_ACT_SHOT, TC_ACT_UNSPEC,
};
use aya_ebpf::helpers::generated::{
    bpf_csum_update, bpf_redirect, bpf_sk_release, bpf_skc_lookup_tcp,
};
use lb_common::address::{Ports, Tuple};
use lb_common::checksum::Sum;
use lb_common::receiver::Origin;
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::parse::{Flaw, parse, parse_pulling};
use lb_ebpf::translate::{address_change, readdress, translate};
use lb_ebpf::wire::{IcmpHdr, IcmpKind, ip_header_len};
use network_types::eth::EthHdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;

use crate::decap;
use crate::maps::{ORIGINS, PacketContext, is_own, service_of, settings};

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
    let tuple = ctx.packet.tuple;
    if !tuple.has_ports() {
        return echo_reply(frame, ctx);
    }
    let headers = overhead + ip_header_len(tuple.is_v4()) + TcpHdr::LEN as u32;
    let mss =
        if overhead == 0 { 0 } else { settings().mtu.saturating_sub(headers).min(0xffff) as u16 };
    ctx.origin = Origin {
        client: tuple.source,
        vip: tuple.destination,
        client_port: tuple.ports.source(),
        mss,
        reserved: 0,
    };
    ctx.out = Tuple { destination: service.node, ..tuple };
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
    if !ctx.out.is_v4() {
        let change = address_change(&ctx.packet.tuple, &ctx.out, false);
        // SAFETY: the pointer is the program's context. IPv6 has no header checksum to cancel the
        // new address in a sum that the NIC made.
        unsafe { bpf_csum_update(frame.0, change.fold().into()) };
    }
    Some(TC_ACT_UNSPEC)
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
    if is_syn && is_connected(frame, &ctx.out) {
        flip_port(&mut ctx.out);
    } else if direct {
        let _ = ORIGINS.remove(ctx.out);
        return false;
    }
    ORIGINS.insert(&ctx.out, &ctx.origin, 0).is_ok()
}

/// Whether a program on the node has a connection with this tuple.
#[inline(always)]
fn is_connected(frame: Skb, tuple: &Tuple) -> bool {
    let mut short = [tuple.source.v4(), tuple.destination.v4(), tuple.ports.0];
    // `Tuple` begins as the kernel's IPv6 socket tuple does.
    let mut long = *tuple;
    let netns = BPF_F_CURRENT_NETNS as u64;
    // SAFETY: the pointer is the program's context, each tuple has the size given, and the socket
    // is read only before it is released.
    unsafe {
        let socket = if tuple.is_v4() {
            bpf_skc_lookup_tcp(frame.0.cast(), (&raw mut short).cast(), 12, netns, 0)
        } else {
            bpf_skc_lookup_tcp(frame.0.cast(), (&raw mut long).cast(), 36, netns, 0)
        };
        if socket.is_null() {
            return false;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        state != BPF_TCP_LISTEN && state != BPF_TCP_TIME_WAIT
    }
}

/// Answers a ping for a VIP, which is how a balancer tests the path for a UDP service.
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
