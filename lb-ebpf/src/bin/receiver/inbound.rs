//! Makes a packet for a VIP one for the node.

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
use lb_ebpf::machine::Entries;
use lb_ebpf::parse::{flaw, parse};
use lb_ebpf::translate::{address_change, readdress, translate};
use lb_ebpf::wire::{ethernet, icmp, ip_header_len, ipv4, ipv6, tcp};

use crate::maps::{ORIGINS, WORK, Work, is_own, service_of, settings};
use crate::unwrap;

/// A client may use one port for two VIPs, or for a VIP and the node, and the node's programs
/// must still see two connections. The later one gets its port with this bit flipped.
const ALTERNATE_PORT: u16 = 0x8000_u16.to_be();

#[inline(always)]
pub fn run(frame: Skb) -> Option<i32> {
    let work = WORK.entry(0)?;
    if !frame.is_for_this_host() || !frame.parse_pulling(&mut work.packet) {
        return None;
    }
    let mut overhead = 0;
    if let Some((kind, inner)) = unwrap::tunnel(&work.packet) {
        overhead = unwrap::unwrap(frame, &mut work.packet, kind, inner);
        if overhead == 0 || !parse(frame, &mut work.packet) {
            return None;
        }
    }
    let service = service_of(&work.packet).filter(|_| work.packet.outer.flaw == flaw::NONE)?;
    let tuple = work.packet.tuple;
    if !tuple.has_ports() {
        return pong(frame, work);
    }
    let headers = overhead + ip_header_len(tuple.is_v4()) + tcp::LEN as u32;
    let mss =
        if overhead == 0 { 0 } else { settings().mtu.saturating_sub(headers).min(0xffff) as u16 };
    work.origin = Origin {
        client: tuple.source,
        vip: tuple.destination,
        client_port: tuple.ports.source(),
        mss,
        reserved: 0,
    };
    work.out = Tuple { destination: service.node, ..tuple };
    // The node would drop a packet from its own address, so it is shown the VIP instead.
    if is_own(&work.packet.tuple.source) {
        work.out.source = work.origin.vip;
    }
    if !remember(frame, work) {
        return None;
    }
    if !translate(frame, &work.packet, &work.out) {
        return Some(TC_ACT_SHOT);
    }
    if !work.out.is_v4() {
        let change = address_change(&work.packet.tuple, &work.out, false);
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

/// Settles the port in `work.out` and records the way back. Returns whether to rewrite.
#[inline(never)]
fn remember(frame: Skb, work: &mut Work) -> bool {
    let is_syn = work.packet.is_syn();
    for _ in 0..2 {
        if let Some(known) = entry(&work.out)
            && known.vip == work.origin.vip
            && known.client == work.origin.client
            && known.client_port == work.origin.client_port
        {
            if is_syn {
                known.mss = work.origin.mss;
            }
            return true;
        }
        flip_port(&mut work.out);
    }
    let direct = work.out.destination == work.origin.vip;
    if direct && entry(&work.out).is_none() {
        return false;
    }
    if work.packet.is_icmp_error() {
        return !direct;
    }
    if is_syn && is_connected(frame, &work.out) {
        flip_port(&mut work.out);
    } else if direct {
        let _ = ORIGINS.remove(work.out);
        return false;
    }
    ORIGINS.insert(&work.out, &work.origin, 0).is_ok()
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
fn pong(frame: Skb, work: &Work) -> Option<i32> {
    let (packet, v4) = (&work.packet, work.packet.tuple.is_v4());
    readdress(frame, packet.outer.ip, &packet.tuple.destination, &packet.tuple.source);
    if v4 {
        let header = frame.window::<{ ipv4::LEN }>(packet.outer.ip)?;
        let (old, at): (u16, _) = (header.get(ipv4::TTL), ipv4::CHECKSUM);
        let new = old & 0xff00 | 64;
        header.set(ipv4::TTL, new);
        header.patch_checksum(at, Sum::ZERO.minus(old.into()).plus(new.into()), false);
    } else {
        frame.window::<8>(packet.outer.ip)?.set(ipv6::PROTOCOL + 1, 64_u8);
    }
    let message = frame.window::<4>(packet.outer.transport)?;
    message.set(0, icmp::echo_reply(v4));
    let change = Sum::ZERO.minus(icmp::echo_request(v4).into()).plus(icmp::echo_reply(v4).into());
    message.patch_checksum(icmp::CHECKSUM, change, false);
    frame.head::<{ ethernet::LEN }>()?.swap_macs();
    // SAFETY: the helper takes two integers.
    Some(unsafe { bpf_redirect(frame.ifindex(), 0) as i32 })
}
