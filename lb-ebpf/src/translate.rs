//! Gives a packet another tuple, keeping every checksum right.

use core::mem::offset_of;

use lb_common::address::{Addr, Tuple};
use lb_common::checksum::Sum;
use lb_common::conntrack::TcpFlags;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;

use crate::frame::Frame;
use crate::parse::Packet;
use crate::wire::{IcmpHdr, TCP_DATA_OFFSET};

/// What replacing the addresses of `old` by those of `new` adds to a sum.
#[inline(always)]
pub fn address_change(old: &Tuple, new: &Tuple, v4: bool) -> Sum {
    Sum::ZERO
        .minus_address(&old.source, v4)
        .minus_address(&old.destination, v4)
        .plus_address(&new.source, v4)
        .plus_address(&new.destination, v4)
}

#[inline(always)]
pub fn port_change(old: &Tuple, new: &Tuple) -> Sum {
    Sum::ZERO.minus(old.ports.0).plus(new.ports.0)
}

#[inline(always)]
pub fn checksum_offset(tuple: &Tuple) -> u32 {
    if tuple.is_tcp() { offset_of!(TcpHdr, check) as u32 } else { offset_of!(UdpHdr, check) as u32 }
}

/// Rewrites `packet`, and the packet that it quotes if it is an ICMP error, to travel as `new`.
#[inline(always)]
pub fn translate<F: Frame>(frame: F, packet: &Packet, new: &Tuple) -> bool {
    if packet.is_icmp_error() { error(frame, packet, new) } else { segment(frame, packet, new) }
}

#[inline(never)]
fn segment<F: Frame>(frame: F, packet: &Packet, new: &Tuple) -> bool {
    let addresses = readdress(frame, packet.outer.ip, &new.source, &new.destination);
    let Some(ports) = frame.window::<4>(packet.outer.transport) else { return false };
    ports.set(0, new.ports.0);
    let checksum = packet.outer.transport + checksum_offset(new);
    frame
        .patch_checksum(checksum, addresses, port_change(&packet.tuple, new), !new.is_tcp())
        .is_some()
}

#[inline(never)]
fn error<F: Frame>(frame: F, packet: &Packet, new: &Tuple) -> bool {
    let v4 = new.is_v4();
    let addresses = readdress(frame, packet.quote.ip, &new.destination, &new.source);
    let Some(ports) = frame.window::<4>(packet.quote.transport) else { return false };
    ports.set(0, new.ports.reversed().0);
    let ports = port_change(&packet.tuple, new);
    // An IPv4 header's own checksum cancels the change of its addresses.
    let mut data = if v4 { ports } else { ports.and(addresses) };
    let checksum = packet.quote.transport + checksum_offset(new);
    if checksum + 2 <= packet.end()
        && let Some(field) = frame.window::<2>(checksum)
    {
        let old: u16 = field.get(0);
        field.patch_checksum(0, addresses.and(ports), !new.is_tcp());
        data = data.minus(old.into()).plus(field.get::<u16>(0).into());
    }
    let outer = readdress(frame, packet.outer.ip, &new.source, &new.destination);
    let pseudo = if v4 { Sum::ZERO } else { outer };
    frame
        .patch_checksum(
            packet.outer.transport + offset_of!(IcmpHdr, check) as u32,
            pseudo,
            data,
            false,
        )
        .is_some()
}

/// Takes one from the packet's TTL or hop limit, which must not be 0.
#[inline(never)]
pub fn lower_hop_limit<F: Frame>(frame: F, packet: &Packet) {
    if let Some(header) = frame.window::<{ Ipv4Hdr::LEN }>(packet.outer.ip) {
        if packet.tuple.is_v4() {
            header.lower_hop_limit(0, true);
        } else {
            header.lower_hop_limit(0, false);
            frame.note_change(Sum::ZERO.minus(1_u16.to_be().into()));
        }
    }
}

/// Sets RST in a TCP segment. Its receiver accepts that, as the segment is in sequence.
#[inline(never)]
pub fn make_reset<F: Frame>(frame: F, packet: &Packet) {
    let Some(field) = frame.window::<2>(packet.outer.transport + TCP_DATA_OFFSET as u32) else {
        return;
    };
    let old: u16 = field.get(0);
    let new = u16::from_le_bytes([old as u8, (TcpFlags::RST | TcpFlags::ACK).bits()]);
    field.set(0, new);
    let checksum = packet.outer.transport + offset_of!(TcpHdr, check) as u32;
    frame.patch_checksum(checksum, Sum::ZERO, Sum::ZERO.minus(old.into()).plus(new.into()), false);
}

/// Lowers a TCP segment's sequence number, or else raises what it acknowledges. An ICMP error has
/// the number of its quote raised, which its receiver checks (RFC 5927, section 4.1).
#[inline(never)]
pub fn shift_numbers<F: Frame>(frame: F, packet: &Packet, lower: u8, raise: u8) {
    let (transport, sequence) = (packet.outer.transport, offset_of!(TcpHdr, seq) as u32);
    let (offset, checksum) = match packet.is_icmp_error() {
        true => (packet.quote.transport + sequence, offset_of!(IcmpHdr, check)),
        false if lower != 0 => (transport + sequence, offset_of!(TcpHdr, check)),
        false => (transport + offset_of!(TcpHdr, ack_seq) as u32, offset_of!(TcpHdr, check)),
    };
    let Some(field) = frame.window::<4>(offset) else { return };
    let old: u32 = field.get(0);
    let new = u32::from_be(old).wrapping_add(raise.into()).wrapping_sub(lower.into()).to_be();
    field.set(0, new);
    let change = Sum::ZERO.minus(old).plus(new);
    frame.patch_checksum(transport + checksum as u32, Sum::ZERO, change, false);
}

/// Sets the addresses of the IP header at `offset`, which parsing has seen, and returns the change.
#[inline(never)]
pub fn readdress<F: Frame>(frame: F, offset: u32, source: &Addr, destination: &Addr) -> Sum {
    let added = |v4| Sum::ZERO.plus_address(source, v4).plus_address(destination, v4);
    if destination.is_v4() {
        let Some(header) = frame.window::<{ Ipv4Hdr::LEN }>(offset) else { return Sum::ZERO };
        let change = added(true).plus_wide(!header.get::<u64>(offset_of!(Ipv4Hdr, src_addr)));
        header.readdress(0, source, destination, change, true);
        change
    } else {
        let Some(header) = frame.window::<{ Ipv6Hdr::LEN }>(offset) else { return Sum::ZERO };
        let change = added(false)
            .minus_address(&header.address(offset_of!(Ipv6Hdr, src_addr), false), false)
            .minus_address(&header.address(offset_of!(Ipv6Hdr, dst_addr), false), false);
        header.readdress(0, source, destination, change, false);
        change
    }
}
