//! The direct modes on the slow path.

use lb_common::checksum::Sum;
use lb_common::mode::ForwardingMode;
use lb_ebpf::frame::Xdp;
use lb_ebpf::machine::Entries;
use lb_ebpf::tunnel::{InnerPacket, encapsulate};

use super::generate::sum_of_packet;
use super::link::untag;
use crate::context::PacketContext;
use crate::maps::{BACKENDS, settings};

/// Readies the slow path's packet for `ctx.backend`.
#[inline(never)]
pub fn forward_parsed(frame: Xdp, ctx: &mut PacketContext) -> bool {
    let Some(backend) = BACKENDS.entry(ctx.backend) else { return false };
    let mode = backend.mode;
    if ForwardingMode::needs_sum(mode) && !sum_of_packet(frame, ctx, ctx.packet.outer.length)
        || !untag(frame, ctx)
    {
        return false;
    }
    let outer = &ctx.packet.outer;
    let inner = InnerPacket {
        v4: ctx.packet.tuple.is_v4(),
        length: outer.length,
        dscp: outer.dscp,
        entropy: ctx.hash,
    };
    encapsulate(frame, backend, mode, &inner, &settings().gue_port, || Sum(ctx.sum)).is_some()
}
