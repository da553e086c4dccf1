//! The tc filters on the listed interfaces, which see the host's own traffic.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::generated::bpf_skb_vlan_pop;
use lb_common::address::Addr;
use lb_common::conntrack::{ReverseNatEntry, TcpFlags};
use lb_common::event::EventKind;
use lb_common::service::RoleFlags;
use lb_common::{PROBE_PORT, PROBE_PORTS};
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::parse::{Packet, parse, parse_pulling};
use lb_ebpf::tunnel;
use lb_ebpf::wire::{IcmpKind, icmp_protocol};
use network_types::eth::EthHdr;

use crate::conntrack::reverse_nat::{self, Pair};
use crate::context::PacketContext;
use crate::maps::{BACKEND_HOSTS, settings};
use crate::output::link::{FORWARDED_MARK, to_host};
use crate::select::frontend;
use crate::stats;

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
        .head::<{ EthHdr::LEN }>()
        .is_some_and(|link| link.source_mac() == settings().handover_mac)
    {
        // SAFETY: the pointer is the program's context. The NIC may have kept a tag aside.
        unsafe { bpf_skb_vlan_pop(frame.0) };
        return to_host();
    }
    let Some(ctx) = PacketContext::for_packet() else { return TC_ACT_UNSPEC };
    if !parse_pulling(frame, &mut ctx.packet) {
        return TC_ACT_UNSPEC;
    }
    let packet = &ctx.packet;
    let source = &packet.tuple.source;
    if let Some(mtu) = tunnel_too_big(packet)
        && is_backend(source)
    {
        stats::notify(EventKind::PathMtu, source, mtu);
    } else if let Some(sequence) = probe_reply(packet)
        && frontend::slot_of(source)
            .and_then(frontend::role)
            .is_some_and(|role| role.flags.contains(RoleFlags::VIP))
    {
        stats::notify(EventKind::ProbeAnswered, source, sequence);
        return TC_ACT_SHOT;
    }
    TC_ACT_UNSPEC
}

#[inline(always)]
fn tunnel_too_big(packet: &Packet) -> Option<u32> {
    let v4 = packet.tuple.is_v4();
    if !packet.is_icmp_error() || packet.icmp_kind != IcmpKind::too_big(v4) {
        return None;
    }
    tunnel::recognize(packet.quote.protocol, packet.tuple.ports.source(), settings().gue_port)?;
    Some(if v4 { packet.sequence & 0xffff } else { packet.sequence })
}

#[inline(always)]
fn probe_reply(packet: &Packet) -> Option<u32> {
    if packet.has_flag(TcpFlags::ACK) && packet.has_flag(TcpFlags::SYN | TcpFlags::RST) {
        let port = u16::from_be(packet.tuple.ports.destination());
        return (PROBE_PORT.wrapping_sub(port) < PROBE_PORTS)
            .then(|| packet.acknowledged.wrapping_sub(1));
    }
    let v4 = packet.tuple.is_v4();
    let pong = packet.outer.protocol == icmp_protocol(v4) as u8
        && packet.icmp_kind == IcmpKind::echo_reply(v4);
    (pong && packet.sequence >> 16 == PROBE_PORT.into()).then_some(packet.sequence)
}

/// NAT avoids the host's ephemeral ports, but a bound socket or a masquerade rule can take any
/// other. This keeps each side off the tuples that the other has in use.
#[inline(always)]
pub fn egress(frame: Skb) -> i32 {
    let Some(ctx) = PacketContext::for_packet().filter(|_| frame.mark() != FORWARDED_MARK) else {
        return TC_ACT_UNSPEC;
    };
    if !parse(frame, &mut ctx.packet) || !ctx.packet.tuple.has_ports() || ctx.packet.is_icmp_error()
    {
        return TC_ACT_UNSPEC;
    }
    let port = u16::from_be(ctx.packet.tuple.ports.source());
    if port < 1024 || (settings().ephemeral_first..=settings().ephemeral_last).contains(&port) {
        return TC_ACT_UNSPEC;
    }
    ctx.packet.tuple = ctx.packet.tuple.reversed();
    if !frontend::find_frontend(ctx) || !is_backend(&ctx.packet.tuple.source) {
        return TC_ACT_UNSPEC;
    }
    let opens = ctx.packet.may_open_flow();
    if opens && reverse_nat::find_flow_by_reply(ctx) {
        return TC_ACT_SHOT;
    }
    let (tuple, now) = (&ctx.packet.tuple, reverse_nat::host_clock());
    let Some(pair) = Pair::at(reverse_nat::index_of(tuple, tuple.is_v4())) else {
        return TC_ACT_UNSPEC;
    };
    let reserved_until = pair.own().reserved_until();
    let in_use = reserved_until.is_some_and(|end| end > now + HOST_LINGER);
    if in_use || opens && pair.own().slot().is_none() {
        let brief = ctx.packet.has_flag(TcpFlags::FIN | TcpFlags::RST) || !tuple.is_tcp();
        pair.set(ReverseNatEntry::for_host(now + if brief { HOST_LINGER } else { HOST_LEASE }));
    }
    TC_ACT_UNSPEC
}
