//! Interfaces, Ethernet headers and VLAN tags.

use core::mem::offset_of;

use aya_ebpf::bindings::BPF_F_INGRESS;
use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::helpers::generated::{bpf_redirect, bpf_redirect_neigh, bpf_skb_vlan_push};
use lb_common::FORWARDED_MARK;
use lb_common::backend::NextHop;
use lb_common::conntrack::{ConntrackEntry, LOCAL_INTERFACE, UNLISTED_INTERFACE};
use lb_ebpf::frame::{Frame, Skb, Xdp, succeeded};
use lb_ebpf::machine::item;
use network_types::eth::{EthHdr, EtherType};
use network_types::vlan::VlanHdr;

use crate::context::PacketContext;
use crate::maps::{UNLISTED_HOPS, fast_path_tables, settings};

/// The slot of the listed interface that a frame with this MAC is for.
#[inline(always)]
pub fn interface_for(frame: Xdp, mac: u64) -> Option<u8> {
    let settings = settings();
    // XDP is attached to the listed interfaces only.
    if settings.interface_count == 1 {
        return (settings.sole_mac == mac).then_some(settings.sole_interface as u8);
    }
    search_by_mac(frame.ifindex(), mac).checked_sub(1).map(|slot| slot as u8)
}

/// One more than the slot, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_by_mac(ifindex: u32, mac: u64) -> u32 {
    let settings = settings();
    let is_port = search_interfaces(ifindex) == 0;
    let mut slots = settings.interfaces.iter().enumerate();
    let found = slots.find(|(slot, it)| {
        it.mac == mac && (it.ifindex == ifindex || is_port && settings.bonds >> slot & 1 != 0)
    });
    found.map_or(0, |(slot, _)| slot as u32 + 1)
}

/// The slot of an interface, if it is listed.
#[inline(always)]
pub fn slot_of(ifindex: u32) -> Option<u8> {
    search_interfaces(ifindex).checked_sub(1).map(|slot| slot as u8)
}

/// One more than the slot, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_interfaces(ifindex: u32) -> u32 {
    let interfaces = &settings().interfaces;
    interfaces.iter().position(|it| it.ifindex == ifindex).map_or(0, |slot| slot as u32 + 1)
}

#[inline(always)]
pub fn mac_of(slot: u8) -> Option<u64> {
    item(&settings().interfaces, slot.into()).map(|it| it.mac)
}

/// The neighbour that the client's packets came from, and the MTU towards it.
#[inline(always)]
pub fn next_hop_to_client(entry: &ConntrackEntry) -> (NextHop, u32) {
    let settings = settings();
    match item(&settings.interfaces, entry.interface.into()) {
        Some(it) if entry.last_hop.is_routed() => (by_host(routes_of(it.ifindex)), it.mtu),
        Some(it) => (NextHop::new(entry.last_hop.mac(), it.mac, it.ifindex), it.mtu),
        None if entry.interface == LOCAL_INTERFACE => (by_host(0), u32::MAX),
        None if entry.interface == UNLISTED_INTERFACE => (by_host(entry.last_hop.mac()), u32::MAX),
        None => (NextHop::default(), 0),
    }
}

/// The next hop of a frame for [`hand_over`]. `mac` is 0 for the host itself, that of a neighbour
/// on an unlisted interface, or from [`routes_of`].
#[inline(always)]
fn by_host(mac: u64) -> NextHop {
    NextHop::new(mac, settings().handover_mac, settings().loopback)
}

/// Stands in a frame's destination MAC, which must stay unicast, for the routes of an interface.
#[inline(always)]
pub fn routes_of(ifindex: u32) -> u64 {
    u64::from(ifindex) << 8
}

/// Remembers the way back to the sender of a frame on an unlisted interface.
#[inline(never)]
pub fn learn_unlisted_hop(frame: Skb) {
    let Some(link) = frame.head::<{ EthHdr::LEN }>() else { return };
    let mac = link.source_mac();
    let back = NextHop::new(mac, link.destination_mac(), frame.ifindex());
    if unlisted_hop(mac) != Some(&back) {
        let _ = UNLISTED_HOPS.insert(mac, back, 0);
    }
}

#[inline(always)]
fn unlisted_hop(mac: u64) -> Option<&'static NextHop> {
    // SAFETY: an LRU map's entries are never freed while the program runs, and any bits are valid.
    UNLISTED_HOPS.get_ptr(mac).map(|hop| unsafe { &*hop })
}

/// The MTU of the interface in this slot, if that is a listed one.
#[inline(always)]
pub fn mtu_of(interface: u8) -> u32 {
    item(&settings().interfaces, interface.into()).map_or(u32::MAX, |it| it.mtu)
}

/// Removes the VLAN tags. The MACs are left for the caller to write.
#[inline(always)]
pub fn untag(frame: Xdp, ctx: &mut PacketContext) -> bool {
    let tags = ctx.packet.outer.ip.wrapping_sub(EthHdr::LEN as u32);
    ctx.packet.outer.ip = EthHdr::LEN as u32;
    tags == 0 || frame.move_front(tags as i32).is_some()
}

/// Gives an untagged frame the MACs of `ctx.next_hop`, and the tag of `ctx.vlan`.
#[inline(never)]
pub fn set_next_hop(frame: Xdp, ctx: &PacketContext) -> bool {
    if ctx.vlan != 0 && frame.grow_front(VlanHdr::LEN as u32).is_none() {
        return false;
    }
    let Some(link) = frame.head::<{ EthHdr::LEN + VlanHdr::LEN }>() else { return false };
    link.set_macs(&ctx.next_hop);
    if ctx.vlan != 0 {
        link.set(offset_of!(EthHdr, ether_type), EtherType::Ieee8021q as u16);
        link.set(EthHdr::LEN + offset_of!(VlanHdr, tci), (ctx.vlan as u16).to_be());
    }
    true
}

/// The XDP action that sends a frame, which came by the slot `from`, out of an interface.
#[inline(always)]
pub fn transmit(frame: Xdp, from: u8, ifindex: u32) -> u32 {
    if settings().interface_count == 1 { XDP_TX } else { redirect(frame, from, ifindex) }
}

/// A redirect that a driver cannot take is lost uncounted, so tc sends any frame that is in doubt.
#[inline(never)]
fn redirect(frame: Xdp, from: u8, ifindex: u32) -> u32 {
    let Some(to) = slot_of(ifindex) else { return XDP_DROP };
    if to == from {
        return XDP_TX;
    }
    let both = 1_u64.wrapping_shl(from.into()) | 1_u64.wrapping_shl(to.into());
    if fast_path_tables().redirects & both == both && frame.linear_length() == frame.length() {
        // SAFETY: the helper takes two integers.
        return unsafe { bpf_redirect(ifindex, 0) as u32 };
    }
    frame.head::<{ EthHdr::LEN }>().map_or(XDP_DROP, |link| {
        link.set_source_mac(handover_mac_for(to));
        XDP_PASS
    })
}

/// The source MAC of a frame that is to leave by the listed interface in this slot.
#[inline(always)]
fn handover_mac_for(slot: u8) -> u64 {
    settings().handover_mac ^ (u64::from(slot) + 1) << 40
}

/// If the frame has the MAC of [`handover_mac_for`], gives it its interface's own, and returns the
/// interface's index.
#[inline(always)]
pub fn restore_source_mac(frame: Skb) -> Option<u32> {
    let link = frame.head::<{ EthHdr::LEN }>()?;
    let slot = (link.source_mac() ^ settings().handover_mac).rotate_right(40).wrapping_sub(1);
    let interface = item(&settings().interfaces, u32::try_from(slot).ok()?)?;
    link.set_source_mac(interface.mac);
    frame.set_mark(FORWARDED_MARK);
    Some(interface.ifindex)
}

/// The tc action for a frame that XDP has readied, and could not send itself.
#[inline(always)]
pub fn take_over(frame: Skb) -> Option<i32> {
    let link = frame.head::<{ EthHdr::LEN }>()?;
    if link.source_mac() != settings().handover_mac {
        return restore_source_mac(frame).map(out_of);
    }
    let mac = link.destination_mac();
    // The NIC may have kept a tag aside.
    frame.pop_tags();
    Some(hand_over(frame, mac))
}

/// Redirecting, even from `lo` itself, makes the kernel route and track the packet afresh.
#[inline(always)]
pub fn to_host(frame: Skb) -> i32 {
    if let Some(link) = frame.head::<{ EthHdr::LEN }>() {
        link.set_macs(&by_host(0));
    }
    // SAFETY: the helper takes two integers.
    unsafe { bpf_redirect(settings().loopback, BPF_F_INGRESS.into()) as i32 }
}

/// The tc action for a frame whose next hop, with this destination MAC, is [`by_host`].
#[inline(always)]
fn hand_over(frame: Skb, mac: u64) -> i32 {
    if mac == 0 {
        return to_host(frame);
    }
    frame.set_mark(FORWARDED_MARK);
    if let Some((hop, link)) = unlisted_hop(mac).zip(frame.head::<{ EthHdr::LEN }>()) {
        link.set_macs(hop);
        return out_of(hop.ifindex);
    }
    // SAFETY: with no parameters, the helper takes only integers.
    unsafe { bpf_redirect_neigh((mac >> 8) as u32, core::ptr::null_mut(), 0, 0) as i32 }
}

/// The tc action that sends the frame, as it is, out of an interface.
#[inline(always)]
pub fn out_of(ifindex: u32) -> i32 {
    // SAFETY: the helper takes two integers.
    unsafe { bpf_redirect(ifindex, 0) as i32 }
}

/// The tc action that sends the frame to `ctx.next_hop`.
#[inline(always)]
pub fn to_next_hop(frame: Skb, ctx: &PacketContext) -> Option<i32> {
    frame.pop_tags();
    frame.head::<{ EthHdr::LEN }>()?.set_macs(&ctx.next_hop);
    if ctx.next_hop.ifindex == settings().loopback {
        return Some(hand_over(frame, ctx.next_hop.destination_mac()));
    }
    if ctx.vlan != 0 {
        let protocol = EtherType::Ieee8021q as u16;
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { bpf_skb_vlan_push(frame.0, protocol, ctx.vlan as u16) })?;
    }
    frame.set_mark(FORWARDED_MARK);
    if !ctx.edits.by_loopback {
        return Some(out_of(ctx.next_hop.ifindex));
    }
    let mac = handover_mac_for(slot_of(ctx.next_hop.ifindex)?);
    frame.head::<{ EthHdr::LEN }>()?.set_source_mac(mac);
    Some(out_of(settings().loopback))
}
