//! What is to be done with a packet, and the checks that both directions share.

use lb_common::counters::{Counter, Reason};
use lb_ebpf::parse::Flaw;

use crate::context::PacketContext;
use crate::stats;

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// For `ctx.reason`.
    Drop,
    /// Reply with a reset or an ICMP error, for `ctx.reason`.
    Reject,
    /// Reply that only `ctx.inner_mtu` bytes fit.
    TooBig,
    /// Send it to `ctx.backend` with its addresses as they are.
    Direct,
    /// Send it as `ctx.out`.
    Translate,
    /// Send a new SYN as `ctx.out` in its place.
    ResendSyn,
}

impl Verdict {
    #[inline(always)]
    pub fn because(self, ctx: &mut PacketContext, reason: Reason) -> Self {
        ctx.reason = reason;
        self
    }
}

/// The verdict, if the packet is not well formed.
#[inline(always)]
pub fn check_headers(ctx: &mut PacketContext) -> Option<Verdict> {
    match ctx.packet.outer.flaw {
        Flaw::None => None,
        Flaw::Truncated => Some(Verdict::Drop.because(ctx, Reason::Truncated)),
        Flaw::Fragment => Some(Verdict::Drop.because(ctx, Reason::Fragment)),
        Flaw::Malformed => Some(Verdict::Drop.because(ctx, Reason::Malformed)),
    }
}

/// The verdict, if the packet cannot leave by `ctx.next_hop`.
#[inline(always)]
pub fn check_egress(ctx: &mut PacketContext) -> Option<Verdict> {
    if ctx.next_hop.ifindex == 0 {
        return Some(Verdict::Drop.because(ctx, Reason::NoNextHop));
    }
    if ctx.packet.outer.length > ctx.inner_mtu && !ctx.is_gso {
        ctx.reason = Reason::TooBig;
        let silent = ctx.packet.outer.may_fragment || ctx.packet.is_icmp_error();
        return Some(if silent { Verdict::Drop } else { Verdict::TooBig });
    }
    if ctx.packet.is_icmp_error() {
        stats::count(Counter::IcmpForwarded);
    }
    None
}
