//! Makes the node's reply one from the VIP.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_INGRESS, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::generated::bpf_redirect;
use lb_common::address::{Ports, Tuple};
use lb_common::checksum::Sum;
use lb_common::conntrack::TcpFlags;
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::parse::{Packet, parse};
use lb_ebpf::translate::translate;
use lb_ebpf::wire::TcpOption;
use network_types::eth::EthHdr;
use network_types::tcp::TcpHdr;

use crate::maps::{ORIGINS, PacketContext};

#[inline(always)]
pub fn run(frame: Skb) -> Option<i32> {
    let ctx = PacketContext::for_packet()?;
    if !parse(frame, &mut ctx.packet) || !ctx.packet.tuple.has_ports() {
        return None;
    }
    ctx.out = ctx.packet.tuple.reversed();
    // SAFETY: an LRU map's entries are never freed while the program runs, and any bits are valid.
    ctx.origin = *unsafe { ORIGINS.get(&ctx.out) }?;
    let (packet, origin) = (&ctx.packet, &ctx.origin);
    let ports = Ports::new(packet.tuple.ports.source(), origin.client_port);
    ctx.out = Tuple { source: origin.vip, destination: origin.client, ports, ..packet.tuple };
    if !translate(frame, packet, &ctx.out) {
        return Some(TC_ACT_SHOT);
    }
    if packet.has_flag(TcpFlags::SYN) && origin.mss != 0 {
        clamp_mss(frame, packet, origin.mss);
    }
    if packet.tuple.destination == origin.client {
        return Some(TC_ACT_UNSPEC);
    }
    // The client is this node.
    frame.head::<{ EthHdr::LEN }>()?.swap_macs();
    // SAFETY: the helper takes two integers.
    Some(unsafe { bpf_redirect(frame.ifindex(), BPF_F_INGRESS.into()) as i32 })
}

/// Keeps the client's segments small enough to be encapsulated. Linux puts the MSS option first.
#[inline(always)]
fn clamp_mss(frame: Skb, packet: &Packet, limit: u16) -> Option<()> {
    let option = frame.window::<4>(packet.outer.transport + TcpHdr::LEN as u32)?;
    let (old, new): (u16, u16) = (option.get(2), limit.to_be());
    let is_mss = usize::from(packet.tcp_header_len) > TcpHdr::LEN
        && option.get::<u8>(0) == TcpOption::Mss as u8;
    if !is_mss || u16::from_be(old) <= limit {
        return None;
    }
    option.set(2, new);
    let change = Sum::ZERO.minus(old.into()).plus(new.into());
    frame.patch_checksum(
        packet.outer.transport + offset_of!(TcpHdr, check) as u32,
        Sum::ZERO,
        change,
        false,
    )
}
