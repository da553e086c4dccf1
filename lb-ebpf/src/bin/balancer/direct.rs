//! The direct modes: new MACs, and for a tunnel a new outer header. Every byte of it is written,
//! as the headroom holds whatever was there before.

use lb_common::backend::{Backend, path};
use lb_common::checksum::{Sum, for_udp};
use lb_ebpf::frame::{Frame, Window, Xdp};
use lb_ebpf::wire::{ethernet, ipv4, ipv6, protocol, udp};

use crate::maps::settings;

const HOP_LIMIT: u8 = 64;
const IP: usize = ethernet::LEN;

/// What a tunnel needs to know of the packet inside.
pub struct Inner {
    pub v4: bool,
    pub length: u32,
    pub dscp: u8,
    /// The same for every packet of a flow.
    pub entropy: u64,
}

/// Readies an untagged frame for `backend`. Only GUE over IPv6 asks for the `sum` of the packet.
#[inline(always)]
pub fn forward(
    frame: Xdp,
    backend: &Backend,
    path: u8,
    inner: &Inner,
    sum: impl FnOnce() -> Sum,
) -> Option<()> {
    let carried = if inner.v4 { protocol::IPV4 } else { protocol::IPV6 };
    match path {
        path::IPIP4 => {
            outer_v4(grown::<{ IP + ipv4::LEN }>(frame)?, backend, inner, carried);
        }
        path::DSR => frame.head::<IP>()?.set_macs(&backend.hop),
        path::IPIP6 => {
            outer_v6(grown::<{ IP + ipv6::LEN }>(frame)?, backend, inner, carried);
        }
        path::GUE4 => {
            let header = grown::<{ IP + ipv4::LEN + udp::LEN }>(frame)?;
            outer_v4(header, backend, inner, protocol::UDP);
            header.set(IP + ipv4::LEN, gue(inner));
        }
        path::GUE6 => {
            let udp = gue(inner);
            let sum = sum().plus_wide(udp).plus(backend.address_sum);
            let checksum = sum
                .plus_protocol_and_length(protocol::UDP, inner.length + udp::LEN as u32)
                .checksum();
            let header = grown::<{ IP + ipv6::LEN + udp::LEN }>(frame)?;
            outer_v6(header, backend, inner, protocol::UDP);
            header.set(IP + ipv6::LEN, udp | u64::from(for_udp(checksum)) << 48);
        }
        _ => return None,
    }
    Some(())
}

/// Makes room for headers that end at `N`.
#[inline(always)]
fn grown<const N: usize>(frame: Xdp) -> Option<Window<N>> {
    frame.grow_front((N - IP) as u32)?;
    frame.head()
}

#[inline(always)]
fn outer_v4<const N: usize>(header: Window<N>, backend: &Backend, inner: &Inner, protocol: u8) {
    let length = ((inner.length + (N - IP) as u32) as u16).to_be();
    let first = u32::from(ipv4::PLAIN) | u32::from(inner.dscp) << 8;
    let last = u16::from_le_bytes([HOP_LIMIT, protocol]);
    // Each term is below 2^16, so two folds of a 32-bit sum suffice.
    let sum = backend.address_sum
        + first
        + u32::from(length)
        + u32::from(ipv4::DONT_FRAGMENT)
        + u32::from(last);
    let checksum = !(sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16;
    header.set_macs(&backend.hop);
    header.set(ethernet::TYPE, u32::from(ethernet::IPV4) | first << 16);
    header.set(IP + ipv4::LENGTH, u32::from(length));
    header.set(IP + ipv4::FRAGMENT, u32::from(ipv4::DONT_FRAGMENT) | u32::from(last) << 16);
    header.set(IP + ipv4::CHECKSUM, checksum);
    header.set_address(IP + ipv4::SOURCE, &backend.source, true);
    header.set_address(IP + ipv4::DESTINATION, &backend.address, true);
}

#[inline(always)]
fn outer_v6<const N: usize>(header: Window<N>, backend: &Backend, inner: &Inner, protocol: u8) {
    let length = (inner.length + (N - IP - ipv6::LEN) as u32) as u16;
    let label = (inner.entropy >> 44) as u32;
    header.set_macs(&backend.hop);
    header.set(ethernet::TYPE, ethernet::IPV6);
    header.set(IP, (6 << 28 | u32::from(inner.dscp) << 20 | label).to_be());
    header.set(IP + ipv6::LENGTH, length.to_be());
    header.set(IP + ipv6::PROTOCOL, u16::from_le_bytes([protocol, HOP_LIMIT]));
    header.set_address(IP + ipv6::SOURCE, &backend.source, false);
    header.set_address(IP + ipv6::DESTINATION, &backend.address, false);
}

/// The UDP header, with no checksum. GUE variant 1 has no header of its own.
#[inline(always)]
fn gue(inner: &Inner) -> u64 {
    let source = (0xc000 | (inner.entropy >> 50) as u16).to_be();
    let length = ((inner.length + udp::LEN as u32) as u16).to_be();
    u64::from(source) | u64::from(settings().gue_port) << 16 | u64::from(length) << 32
}
