//! The slow path: parses a frame, classifies it without touching it, and executes the verdict.

mod to_backend;
mod to_client;
mod verdict;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use lb_common::UNBALANCED_MARK;
use lb_common::conntrack::{LOCAL_INTERFACE, TcpFlags};
use lb_common::counters::{Counter, Reason};
use lb_common::service::RoleFlags;
use lb_ebpf::frame::{Frame, Skb, Xdp};
use lb_ebpf::machine::non_null;
use lb_ebpf::parse::{parse, syn_options};
use lb_ebpf::translate::translate;
use lb_ebpf::wire::IcmpKind;
use network_types::eth::EthHdr;

use self::verdict::{Verdict, check_headers};
use crate::context::PacketContext;
use crate::maps::settings;
use crate::output::{direct, generate, link};
use crate::select::frontend;
use crate::stats;

/// Where a frame goes once its verdict has been executed.
#[derive(Clone, Copy)]
enum Action {
    Pass,
    Drop,
    ToSender,
    ToNextHop,
}

/// For XDP: what the fast path has left.
#[inline(never)]
pub fn from_wire(frame: Xdp) -> u32 {
    let Some(ctx) = PacketContext::for_packet() else { return XDP_PASS };
    let Some(ethernet) = frame.head::<{ EthHdr::LEN }>() else { return XDP_PASS };
    ctx.entry.last_hop = ethernet.source_mac();
    let Some(interface) = link::interface_for(frame, ethernet.destination_mac()) else {
        return XDP_PASS;
    };
    ctx.entry.interface = interface;
    let action = match classify(frame, ctx) {
        Verdict::Direct if direct::forward_parsed(frame, ctx) => Action::ToNextHop,
        Verdict::Direct => no_headroom(ctx),
        verdict => execute(frame, ctx, verdict),
    };
    match action {
        Action::Pass => XDP_PASS,
        Action::Drop => XDP_DROP,
        Action::ToSender => frame.head::<{ EthHdr::LEN }>().map_or(XDP_DROP, |ethernet| {
            ethernet.swap_macs();
            XDP_TX
        }),
        // `tc::ingress` knows those for the host by their MAC, and hands them to `lo`.
        Action::ToNextHop if link::untag(frame, ctx) && link::set_next_hop(frame, ctx) => {
            if ctx.next_hop.ifindex == settings().loopback {
                XDP_PASS
            } else {
                link::transmit(frame, ctx.next_hop.ifindex)
            }
        }
        Action::ToNextHop => {
            no_headroom(ctx);
            XDP_DROP
        }
    }
}

/// For tc on `lo`: the packets of clients and backends on the balancer itself.
#[inline(always)]
pub fn from_host(frame: Skb) -> i32 {
    let Some(ctx) = PacketContext::for_packet().filter(|_| frame.mark() != UNBALANCED_MARK) else {
        return TC_ACT_UNSPEC;
    };
    (ctx.entry.last_hop, ctx.entry.interface) = (0, LOCAL_INTERFACE);
    ctx.is_gso = frame.gso_size() != 0;
    let verdict = classify(frame, ctx);
    match execute(frame, ctx, verdict) {
        Action::Pass => TC_ACT_UNSPEC,
        Action::Drop => TC_ACT_SHOT,
        Action::ToSender => link::to_host(),
        Action::ToNextHop if ctx.next_hop.ifindex == settings().loopback => link::to_host(),
        Action::ToNextHop => link::to_wire(frame, ctx).unwrap_or(TC_ACT_SHOT),
    }
}

/// Anything that is not ours gets `Pass`.
#[inline(always)]
fn classify<F: Frame>(frame: F, ctx: &mut PacketContext) -> Verdict {
    if !parse(frame, &mut ctx.packet)
        || !ctx.packet.tuple.has_ports()
        || !frontend::find_frontend(ctx)
    {
        return Verdict::Pass;
    }
    ctx.entry.last_hop |= u64::from(ctx.packet.vlan) << 48;
    if ctx.packet.is_syn() {
        syn_options(frame, &ctx.packet, &mut ctx.entry.syn_options);
    }
    if ctx.frontend_id != 0 {
        check_headers(ctx).unwrap_or_else(|| to_backend::classify(ctx))
    } else if ctx.role_flags.contains(RoleFlags::NAT_SOURCE) {
        to_client::classify(ctx)
    } else {
        Verdict::Pass
    }
}

/// Does all that XDP and tc do alike. Only XDP can forward directly, and has done so before this.
#[inline(never)]
fn execute<F: Frame>(frame: F, ctx: &mut PacketContext, verdict: Verdict) -> Action {
    let built = match verdict {
        Verdict::Pass => return Action::Pass,
        Verdict::Translate => translate(frame, &ctx.packet, &ctx.out),
        Verdict::ResendSyn => generate::syn(frame, ctx),
        Verdict::Drop | Verdict::Reject | Verdict::TooBig | Verdict::Direct => {
            return reject(frame, ctx, verdict);
        }
    };
    if built { Action::ToNextHop } else { no_headroom(ctx) }
}

#[inline(always)]
fn reject<F: Frame>(frame: F, ctx: &mut PacketContext, verdict: Verdict) -> Action {
    let v4 = ctx.packet.tuple.is_v4();
    record_drop(ctx);
    // An error is never answered with another.
    if verdict == Verdict::Drop || ctx.packet.has_flag(TcpFlags::RST) || ctx.packet.is_icmp_error()
    {
        return Action::Drop;
    }
    let (sent, counter) = if verdict == Verdict::TooBig {
        (generate::icmp_error(frame, ctx, IcmpKind::too_big(v4), ctx.inner_mtu), Counter::IcmpSent)
    } else if ctx.packet.tuple.is_tcp() {
        (generate::reset(frame, ctx), Counter::ResetsSent)
    } else {
        (generate::icmp_error(frame, ctx, IcmpKind::port_unreachable(v4), 0), Counter::IcmpSent)
    };
    if !sent {
        return Action::Drop;
    }
    stats::count(counter);
    Action::ToSender
}

#[inline(always)]
fn no_headroom(ctx: &mut PacketContext) -> Action {
    ctx.reason = Reason::NoRoom;
    record_drop(ctx);
    Action::Drop
}

/// Counts and logs a packet that was not forwarded, under `ctx.reason`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn record_drop(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    stats::count_drop(ctx.reason);
    frontend::count_drop(ctx.frontend_id, ctx.reason);
    stats::log_drop(&ctx.packet.tuple, ctx.reason);
    true
}
