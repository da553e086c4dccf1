//! The balancer's programs.
//!
//! XDP tries `fast`, which handles an established flow's ordinary packets. All else is parsed into
//! a `Work`, judged by `request` or `reply` without touching the frame, and carried out by `act`.
#![no_std]
#![no_main]

mod act;
mod answer;
mod choose;
mod control;
mod direct;
mod fast;
mod flood;
mod host;
mod lifecycle;
mod listener;
mod maps;
mod ports;
mod reply;
mod report;
mod request;
mod sweep;
mod table;
mod work;

use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use lb_ebpf::frame::{Skb, Xdp};

// The macro wraps this in another function, and a call would cost a quarter of a packet's time.
#[xdp(frags)]
#[inline(always)]
pub fn fairlead(context: XdpContext) -> u32 {
    let frame = Xdp(context.ctx);
    fast::forward(frame).unwrap_or_else(|| act::from_wire(frame))
}

/// On the egress of `lo`: clients and backends on the balancer itself.
#[classifier]
pub fn fairlead_local(context: TcContext) -> i32 {
    act::from_host(Skb(context.skb.skb))
}

#[classifier]
pub fn fairlead_in(context: TcContext) -> i32 {
    host::ingress(Skb(context.skb.skb))
}

#[classifier]
pub fn fairlead_out(context: TcContext) -> i32 {
    host::egress(Skb(context.skb.skb))
}

/// Never attached: the daemon runs it on a command.
#[classifier]
pub fn fairlead_ctl(context: TcContext) -> i32 {
    control::run(Skb(context.skb.skb)).unwrap_or(u32::MAX) as i32
}
