//! The tc filters on the listed interfaces, which see the host's own traffic.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::generated::bpf_skb_vlan_pop;
use lb_common::PROBE_PORT;
use lb_common::address::Addr;
use lb_common::control::event;
use lb_common::flow::cell;
use lb_common::service::Role;
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::machine::Entries;
use lb_ebpf::parse::{Packet, parse};
use lb_ebpf::wire::{ethernet, icmp, protocol, tcp};

use crate::act::{FORWARDED_MARK, to_host};
use crate::maps::{BACKEND_HOSTS, ROLES, settings};
use crate::ports::{self, Pair};
use crate::work::{DONE, Work};
use crate::{listener, report};

/// How long the host keeps a port after its last packet, and after it closes, in `host_clock` steps.
const HOST_LEASE: u32 = 256;
const HOST_LINGER: u32 = 2;

#[inline(always)]
fn is_backend(address: &Addr) -> bool {
    BACKEND_HOSTS.get_ptr(address).is_some()
}

#[inline(always)]
pub fn ingress(frame: Skb) -> i32 {
    if frame
        .head::<{ ethernet::LEN }>()
        .is_some_and(|link| link.source_mac() == settings().handover_mac)
    {
        // SAFETY: the pointer is the program's context. The NIC may have kept a tag aside.
        unsafe { bpf_skb_vlan_pop(frame.0) };
        return to_host();
    }
    let Some(work) = Work::for_packet() else { return TC_ACT_UNSPEC };
    if !frame.parse_pulling(&mut work.packet) {
        return TC_ACT_UNSPEC;
    }
    let packet = &work.packet;
    let source = &packet.tuple.source;
    if let Some(mtu) = tunnel_too_big(packet)
        && is_backend(source)
    {
        report::notice(event::PATH_MTU, source, mtu);
    } else if let Some(sequence) = probe_answer(packet)
        && listener::slot_of(source)
            .and_then(|slot| ROLES.entry(slot))
            .is_some_and(|role| role.flags & Role::VIP != 0)
    {
        report::notice(event::PROBE_ANSWERED, source, sequence);
        return TC_ACT_SHOT;
    }
    TC_ACT_UNSPEC
}

#[inline(always)]
fn tunnel_too_big(packet: &Packet) -> Option<u32> {
    let v4 = packet.tuple.is_v4();
    if !packet.is_icmp_error() || packet.icmp_kind != icmp::too_big(v4) {
        return None;
    }
    let tunnelled = match packet.quote.protocol {
        protocol::IPV4 | protocol::IPV6 => true,
        protocol::UDP => packet.tuple.ports.source() == settings().gue_port,
        _ => false,
    };
    tunnelled.then_some(if v4 { packet.sequence & 0xffff } else { packet.sequence })
}

#[inline(always)]
fn probe_answer(packet: &Packet) -> Option<u32> {
    if packet.has_flag(tcp::ACK) && packet.has_flag(tcp::SYN | tcp::RST) {
        return (packet.tuple.ports.destination() == PROBE_PORT.to_be())
            .then(|| packet.acknowledged.wrapping_sub(1));
    }
    let v4 = packet.tuple.is_v4();
    let pong =
        packet.outer.protocol == protocol::icmp(v4) && packet.icmp_kind == icmp::echo_reply(v4);
    (pong && packet.sequence >> 16 == PROBE_PORT.into()).then_some(packet.sequence)
}

/// NAT avoids the host's ephemeral ports, but a bound socket or a masquerade rule can take any
/// other. This keeps each side off the tuples that the other has in use.
#[inline(always)]
pub fn egress(frame: Skb) -> i32 {
    let Some(work) = Work::for_packet().filter(|_| frame.mark() != FORWARDED_MARK) else {
        return TC_ACT_UNSPEC;
    };
    if !parse(frame, &mut work.packet)
        || !work.packet.tuple.has_ports()
        || work.packet.is_icmp_error()
    {
        return TC_ACT_UNSPEC;
    }
    let port = u16::from_be(work.packet.tuple.ports.source());
    if port < 1024 || (settings().ephemeral_first..=settings().ephemeral_last).contains(&port) {
        return TC_ACT_UNSPEC;
    }
    work.packet.tuple = work.packet.tuple.reversed();
    if listener::locate(work) != DONE || !is_backend(&work.packet.tuple.source) {
        return TC_ACT_UNSPEC;
    }
    let opens = work.packet.is_syn() || !work.packet.tuple.is_tcp();
    if opens && ports::find(work) == DONE {
        return TC_ACT_SHOT;
    }
    let (tuple, now) = (&work.packet.tuple, ports::host_clock());
    let Some(pair) = Pair::at(ports::cell_of(tuple, tuple.is_v4())) else { return TC_ACT_UNSPEC };
    let marked = pair.own() & cell::HOST != 0;
    let in_use = marked && pair.own() & cell::VALUE > now + HOST_LINGER;
    if in_use || opens && (marked || pair.own() == 0) {
        let brief = work.packet.has_flag(tcp::FIN | tcp::RST) || !tuple.is_tcp();
        pair.set(cell::HOST | (now + if brief { HOST_LINGER } else { HOST_LEASE }));
    }
    TC_ACT_UNSPEC
}
