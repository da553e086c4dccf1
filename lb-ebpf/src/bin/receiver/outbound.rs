//! Makes the node's reply one from the VIP.

use aya_ebpf::bindings::{BPF_F_INGRESS, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::generated::bpf_redirect;
use lb_common::address::{Ports, Tuple};
use lb_common::checksum::Sum;
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::machine::Entries;
use lb_ebpf::parse::{Packet, parse};
use lb_ebpf::translate::translate;
use lb_ebpf::wire::{ethernet, tcp};

use crate::maps::{ORIGINS, WORK};

#[inline(always)]
pub fn run(frame: Skb) -> Option<i32> {
    let work = WORK.entry(0)?;
    if !parse(frame, &mut work.packet) || !work.packet.tuple.has_ports() {
        return None;
    }
    work.out = work.packet.tuple.reversed();
    // SAFETY: an LRU map's entries are never freed while the program runs, and any bits are valid.
    work.origin = *unsafe { ORIGINS.get(&work.out) }?;
    let (packet, origin) = (&work.packet, &work.origin);
    let ports = Ports::new(packet.tuple.ports.source(), origin.client_port);
    work.out = Tuple { source: origin.vip, destination: origin.client, ports, ..packet.tuple };
    if !translate(frame, packet, &work.out) {
        return Some(TC_ACT_SHOT);
    }
    if packet.has_flag(tcp::SYN) && origin.mss != 0 {
        clamp_mss(frame, packet, origin.mss);
    }
    if packet.tuple.destination == origin.client {
        return Some(TC_ACT_UNSPEC);
    }
    // The client is this node.
    frame.head::<{ ethernet::LEN }>()?.swap_macs();
    // SAFETY: the helper takes two integers.
    Some(unsafe { bpf_redirect(frame.ifindex(), BPF_F_INGRESS.into()) as i32 })
}

/// Keeps the client's segments small enough to be wrapped. Linux puts the MSS option first.
#[inline(always)]
fn clamp_mss(frame: Skb, packet: &Packet, limit: u16) -> Option<()> {
    let option = frame.window::<4>(packet.outer.transport + tcp::LEN as u32)?;
    let (old, new): (u16, u16) = (option.get(2), limit.to_be());
    let is_mss =
        usize::from(packet.tcp_header_len) > tcp::LEN && option.get::<u8>(0) == tcp::OPTION_MSS;
    if !is_mss || u16::from_be(old) <= limit {
        return None;
    }
    option.set(2, new);
    let change = Sum::ZERO.minus(old.into()).plus(new.into());
    frame.patch_checksum(packet.outer.transport + tcp::CHECKSUM as u32, Sum::ZERO, change, false)
}
