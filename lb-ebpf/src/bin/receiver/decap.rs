//! Takes a packet for one of our services out of its tunnel.

use core::mem::offset_of;

use aya_ebpf::bindings::BPF_F_ADJ_ROOM_FIXED_GSO;
use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::helpers::generated::{bpf_skb_adjust_room, bpf_skb_change_proto};
use lb_common::mode::Modes;
use lb_ebpf::frame::{Frame, Skb, succeeded};
use lb_ebpf::parse::{Flaw, Packet, parse_ip};
use lb_ebpf::tunnel::recognize;
use lb_ebpf::wire::{ether_type, ip_header_len};
use network_types::eth::EthHdr;

use crate::maps::{is_own, service_of, settings};

/// If `packet` is a tunnel packet for this node, its kind and where the inner packet starts.
#[inline(always)]
pub fn tunnel(packet: &Packet) -> Option<(Modes, u32)> {
    let port = packet.tuple.ports.destination();
    let (modes, header) = recognize(packet.outer.protocol, port, settings().gue_port)?;
    let tunnel = (modes, packet.outer.transport + header);
    (packet.outer.flaw == Flaw::None && is_own(&packet.tuple.destination)).then_some(tunnel)
}

/// Removes the outer headers and returns their size, or returns 0 and leaves the frame as it is.
#[inline(never)]
pub fn decapsulate(frame: Skb, packet: &mut Packet, kind: Modes, inner: u32) -> u32 {
    remove_headers(frame, packet, kind, inner).unwrap_or(0)
}

#[inline(always)]
fn remove_headers(frame: Skb, packet: &mut Packet, kind: Modes, inner: u32) -> Option<u32> {
    let (outer_v4, overhead) = (packet.tuple.is_v4(), inner.wrapping_sub(packet.outer.ip));
    frame.pull_headers();
    let v4 = frame.window::<1>(inner)?.get::<u8>(0) >> 4 == 4;
    if packet.vlan_tags != 0
        || !parse_ip(frame, packet, inner, v4)
        || !service_of(packet)?.tunnels.intersects(kind)
    {
        return None;
    }
    let mut surplus = overhead as i32;
    if v4 != outer_v4 {
        // This also resizes the first header to the other family's. Before Linux 6.3 there is no
        // other way to tell the kernel the new family.
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { bpf_skb_change_proto(frame.0, ether_type(v4) as u16, 0) })?;
        surplus += ip_header_len(v4) as i32 - ip_header_len(outer_v4) as i32;
    }
    // SAFETY: the pointer is the program's context.
    succeeded(unsafe {
        bpf_skb_adjust_room(frame.0, -surplus, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO.into())
    })?;
    frame.head::<{ EthHdr::LEN }>()?.set(offset_of!(EthHdr, ether_type), ether_type(v4) as u16);
    Some(overhead)
}
