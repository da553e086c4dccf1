//! The tc programs, as far as they watch the host's own traffic.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use lb_common::conntrack::{IndexFlags, LOCAL_INTERFACE, LastHop, TcpFlags};
use lb_common::event::{Cause, EventKind};
use lb_common::ports::NAT_PROBE_PORTS;
use lb_common::service::RoleFlags;
use lb_common::{FORWARDED_MARK, UNBALANCED_MARK, probe};
use lb_ebpf::frame::{Frame, Skb};
use lb_ebpf::machine::{Entries, non_null};
use lb_ebpf::options::syn_options;
use lb_ebpf::parse::{Packet, parse};
use lb_ebpf::tunnel;
use lb_ebpf::wire::{IcmpKind, icmp_protocol};
use network_types::eth::EthHdr;

use crate::conntrack::host_ports::{self, Outcome};
use crate::conntrack::{index, table};
use crate::context::PacketContext;
use crate::maps::{BACKENDS, is_backend, settings};
use crate::output::link;
use crate::select::frontend;
use crate::stats;

/// For a packet that is of no flow.
#[inline(always)]
pub fn ingress(frame: Skb, ctx: &mut PacketContext, is_listed: bool) -> i32 {
    match inspect_incoming(frame, ctx) {
        TC_ACT_UNSPEC if is_listed && is_direct_reply_to_host(ctx) => {
            frame.pop_tags();
            link::to_host(frame)
        }
        action => action,
    }
}

/// Reports what concerns the daemon in a packet for the host, and gives it its socket's port.
#[inline(never)]
fn inspect_incoming(frame: Skb, ctx: &mut PacketContext) -> i32 {
    let packet = &ctx.packet;
    if let Some(mtu) = tunnel_too_big(packet) {
        report(ctx, EventKind::PathMtu, mtu);
    } else if let Some(sequence) = probe_reply(packet) {
        syn_options(frame, &ctx.packet, &mut ctx.entry.syn_options);
        let sender = frame.head::<{ EthHdr::LEN }>().map_or(0, |link| link.source_mac());
        ctx.entry.last_hop = LastHop::new(sender, 0);
        report(ctx, EventKind::ProbeAnswered, sequence);
        return TC_ACT_SHOT;
    } else {
        host_ports::inbound(frame, ctx);
    }
    TC_ACT_UNSPEC
}

#[inline(always)]
fn report(ctx: &PacketContext, kind: EventKind, value: u32) {
    let cause =
        if ctx.packet.has_flag(TcpFlags::RST) { Cause::BackendReset } else { Cause::Packet };
    stats::send_event(kind, |event| {
        (event.entry.client, event.value) = (ctx.packet.tuple.source, value);
        (event.cause, event.entry.syn_options) = (cause as u8, ctx.entry.syn_options);
        (event.entry.last_hop, event.entry.ports) = (ctx.entry.last_hop, ctx.packet.tuple.ports);
    });
}

#[inline(always)]
fn tunnel_too_big(packet: &Packet) -> Option<u32> {
    let v4 = packet.tuple.is_v4();
    if !packet.is_icmp_error() || packet.icmp_kind != IcmpKind::too_big(v4) {
        return None;
    }
    tunnel::recognize(packet.quote.protocol, packet.tuple.ports.source(), settings().gue_port)?;
    let mtu = if v4 { packet.sequence & 0xffff } else { packet.sequence };
    is_backend(&packet.tuple.source).then_some(mtu)
}

/// The sequence number of the probe that the packet answers.
#[inline(always)]
fn probe_reply(packet: &Packet) -> Option<u32> {
    let (source, v4) = (&packet.tuple.source, packet.tuple.is_v4());
    let is_from_vip = || {
        let role = frontend::slot_of(source).and_then(frontend::role);
        role.is_some_and(|role| role.flags.contains(RoleFlags::VIP))
    };
    if packet.has_flag(TcpFlags::ACK) && packet.has_flag(TcpFlags::SYN | TcpFlags::RST) {
        let (port, sequence) =
            (packet.tuple.ports.destination(), packet.acknowledged.wrapping_sub(1));
        let is_answer = probe::is_probe(NAT_PROBE_PORTS, port, sequence) && is_backend(source)
            || probe::is_probe(probe::DIRECT_PORTS, port, sequence) && is_from_vip();
        return is_answer.then_some(sequence);
    }
    let is_pong = packet.outer.protocol == icmp_protocol(v4) as u8
        && packet.icmp_kind == IcmpKind::echo_reply(v4)
        && packet.sequence >> 16 == probe::ECHO_ID.into();
    (is_pong && is_from_vip()).then_some(packet.sequence)
}

/// Whether a backend answers a client on this host, which has become the VIP's holder since it
/// connected. The kernel takes a packet from one of its own addresses only on `lo`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_direct_reply_to_host(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    if !ctx.packet.tuple.has_ports() || !frontend::may_serve(ctx.packet.tuple.ports.source()) {
        return false;
    }
    ctx.packet.tuple = ctx.packet.tuple.reversed();
    frontend::find_frontend(ctx)
        && ctx.role_flags.contains(RoleFlags::HELD)
        && table::find_flow(ctx)
        && !ctx.index_entry.has(IndexFlags::NAT)
}

/// On the listed interfaces.
#[inline(always)]
pub fn egress(frame: Skb) -> i32 {
    let Some(ctx) = PacketContext::for_packet().filter(|_| frame.mark() != FORWARDED_MARK) else {
        return TC_ACT_UNSPEC;
    };
    if !parse(frame, &mut ctx.packet) || !ctx.packet.tuple.has_ports() {
        return TC_ACT_UNSPEC;
    }
    if frame.mark() != UNBALANCED_MARK && is_balanced_here(ctx) {
        return link::out_of(settings().loopback);
    }
    match host_ports::outbound(frame, ctx) {
        Outcome::Unchanged | Outcome::Moved => TC_ACT_UNSPEC,
        Outcome::Refused => TC_ACT_SHOT,
    }
}

/// Whether it is of a connection that a client on this host opened while the VIP was here, and
/// that no peer can carry on because its NAT source is this host's address. A SYN ends such a flow.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_balanced_here(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    if !frontend::may_serve(ctx.packet.tuple.ports.destination())
        || !frontend::find_frontend(ctx)
        || ctx.frontend_id == 0
        || !table::find_flow(ctx)
    {
        return false;
    }
    let (entry, backend) = (index::entry_at(ctx.slot), BACKENDS.entry(ctx.index_entry.backend()));
    let is_ours = entry.zip(backend).is_some_and(|(entry, backend)| {
        ctx.index_entry.has(IndexFlags::NAT)
            && entry.interface == LOCAL_INTERFACE
            && entry.nat_source == backend.source_slot
    });
    if is_ours && ctx.packet.is_syn() {
        // The new connection is the master's, and this flow would take its later packets.
        table::evict(ctx, Cause::Replaced);
        return false;
    }
    is_ours
}

/// For a packet on `lo` that is of no flow. A backend on this host has the same clashes of ports.
#[inline(always)]
pub fn loopback(frame: Skb, ctx: &mut PacketContext) -> i32 {
    if host_ports::inbound(frame, ctx) {
        return link::to_host(frame);
    }
    match host_ports::outbound(frame, ctx) {
        Outcome::Unchanged => TC_ACT_UNSPEC,
        Outcome::Moved => link::to_host(frame),
        Outcome::Refused => TC_ACT_SHOT,
    }
}
