//! The slow path in tc. It takes what XDP has passed or does not see on the listed interfaces, the
//! packets of programs on the balancer, and those that come by an interface that is not listed, as a
//! container's do.

use core::mem::offset_of;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use lb_common::conntrack::{LOCAL_INTERFACE, LastHop, UNLISTED_INTERFACE};
use lb_common::{FORWARDED_MARK, UNBALANCED_MARK};
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::parse::{Packet, parse_ip, parse_pulling};
use network_types::eth::{EthHdr, EtherType};

use super::verdict::Verdict;
use super::{Action, classify, execute};
use crate::context::PacketContext;
use crate::maps::settings;
use crate::output::{direct, link};
use crate::tc;

#[inline(always)]
pub fn from_tc(frame: Skb) -> i32 {
    let interface = match frame.ifindex() {
        ifindex if ifindex == settings().loopback => LOCAL_INTERFACE,
        ifindex => link::slot_of(ifindex).unwrap_or(UNLISTED_INTERFACE),
    };
    let is_unlisted = interface == UNLISTED_INTERFACE;
    if interface < UNLISTED_INTERFACE
        && let Some(action) = link::take_over(frame)
    {
        return action;
    }
    // A tagged frame comes again by its VLAN's device.
    let is_ours = !is_unlisted || frame.is_for_this_host() && frame.vlan_present() == 0;
    let ctx = PacketContext::for_packet().filter(|_| is_ours && frame.mark() != FORWARDED_MARK);
    let Some(ctx) = ctx else { return TC_ACT_UNSPEC };
    let is_bare = is_unlisted && frame.lacks_link_header();
    if !read(frame, &mut ctx.packet, is_bare) {
        return TC_ACT_UNSPEC;
    }
    (ctx.entry.interface, ctx.gso_size) = (interface, frame.gso_size());
    let is_candidate = note_last_hop(frame, ctx, is_bare) && frame.mark() != UNBALANCED_MARK;
    match if is_candidate { classify(frame, ctx) } else { Verdict::Pass } {
        Verdict::Pass if frame.ifindex() == settings().loopback => tc::loopback(frame, ctx),
        Verdict::Pass => tc::ingress(frame, ctx, link::slot_of(frame.ifindex()).is_some()),
        verdict => send(frame, ctx, verdict, is_bare),
    }
}

/// Returns `false` for a frame that a listed interface has got for another MAC.
#[inline(never)]
fn note_last_hop(frame: Skb, ctx: &mut PacketContext, is_bare: bool) -> bool {
    if frame.vlan_present() != 0 {
        ctx.packet.vlan = frame.vlan_tci() as u16 & 0xfff;
        ctx.packet.vlan_tags += 1;
    }
    let link = frame.head::<{ EthHdr::LEN }>().filter(|_| !is_bare);
    let mac = link.map_or(link::routes_of(frame.ifindex()), |it| it.source_mac());
    ctx.entry.last_hop =
        if ctx.is_local() { LastHop::default() } else { LastHop::new(mac, ctx.packet.vlan) };
    link::mac_of(ctx.entry.interface)
        .is_none_or(|own| link.is_some_and(|link| link.destination_mac() == own))
}

#[inline(always)]
fn send(frame: Skb, ctx: &mut PacketContext, mut verdict: Verdict, is_bare: bool) -> i32 {
    if is_bare {
        if !add_link_header(frame, &mut ctx.packet) {
            return TC_ACT_SHOT;
        }
        // Such a device would send the quoted packet in place of an ICMP error.
        if verdict == Verdict::TooBig || verdict == Verdict::Reject && !ctx.packet.tuple.is_tcp() {
            verdict = Verdict::Drop;
        }
    } else if ctx.frontend_id != 0
        && frame.ifindex() != settings().loopback
        && link::slot_of(frame.ifindex()).is_none()
    {
        link::learn_unlisted_hop(frame);
    }
    match execute(frame, ctx, verdict, direct::forward_from_tc) {
        Action::Pass => TC_ACT_UNSPEC,
        Action::Drop => TC_ACT_SHOT,
        Action::ToSender if frame.ifindex() == settings().loopback => link::to_host(frame),
        Action::ToSender => frame.head::<{ EthHdr::LEN }>().map_or(TC_ACT_SHOT, |ethernet| {
            ethernet.swap_macs();
            frame.set_mark(FORWARDED_MARK);
            link::out_of(frame.ifindex())
        }),
        Action::ToNextHop => link::to_next_hop(frame, ctx).unwrap_or(TC_ACT_SHOT),
    }
}

#[inline(never)]
fn read(frame: Skb, packet: &mut Packet, is_bare: bool) -> bool {
    if !is_bare {
        return parse_pulling(frame, packet);
    }
    frame.pull_headers();
    (packet.vlan, packet.vlan_tags) = (0, 0);
    parse_ip(frame, packet, 0, frame.protocol() == u32::from(EtherType::Ipv4 as u16))
}

#[inline(never)]
fn add_link_header(frame: Skb, packet: &mut Packet) -> bool {
    packet.shift(EthHdr::LEN as u32);
    let header =
        frame.grow_front(EthHdr::LEN as u32).and_then(|()| frame.head::<{ EthHdr::LEN }>());
    header.inspect(|it| it.set(offset_of!(EthHdr, ether_type), frame.protocol() as u16)).is_some()
}
