//! The receiver: two tc filters on a backend of the direct modes.
//!
//! On the way in it decapsulates tunnels and rewrites the VIP to the node's address, and on the way out
//! it rewrites it back. The VIP is never local, so the node can still be its client.
#![no_std]
#![no_main]

mod decap;
mod inbound;
mod maps;
mod outbound;

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use lb_ebpf::frame::Skb;

#[classifier]
pub fn fairlead_rx_in(context: TcContext) -> i32 {
    inbound::run(Skb(context.skb.skb)).unwrap_or(TC_ACT_UNSPEC)
}

#[classifier]
pub fn fairlead_rx_out(context: TcContext) -> i32 {
    outbound::run(Skb(context.skb.skb)).unwrap_or(TC_ACT_UNSPEC)
}
