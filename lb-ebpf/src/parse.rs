//! Reads any frame's headers into a [`Packet`].

use core::mem::offset_of;

use bytemuck::Zeroable;
use lb_common::address::{Ports, Tuple};
use lb_common::conntrack::{Segment, TcpFlags};
use network_types::eth::{EthHdr, EtherType};
use network_types::ip::{IpProto, Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;
use network_types::vlan::VlanHdr;

use crate::frame::{Frame, Skb};
use crate::wire::{
    IPV4_DONT_FRAGMENT, IPV4_FRAGMENT_OFFSET, IPV4_MORE_FRAGMENTS, IPV4_NO_OPTIONS,
    IPV6_FRAGMENT_OFFSET, IPV6_MORE_FRAGMENTS, IcmpHdr, IcmpKind, TCP_DATA_OFFSET, TCP_FLAGS,
    icmp_protocol, ip_header_len,
};

const MAX_EXTENSION_HEADERS: u32 = 6;

/// What is wrong with a packet whose addresses and ports could be read.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq, Zeroable)]
pub enum Flaw {
    None = 0,
    Truncated,
    Malformed,
    Fragment,
}

/// One IP header: the packet's own, or the one that an ICMP error quotes.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Layer {
    /// Offsets in the frame of the IP header and of what it carries.
    pub ip: u32,
    pub transport: u32,
    /// The length that the IP header claims, itself included.
    pub length: u32,
    pub protocol: u8,
    pub flaw: Flaw,
    pub may_fragment: bool,
    pub dscp: u8,
    pub hop_limit: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Packet {
    /// For an ICMP error, the quoted packet's tuple reversed: the error then travels like any
    /// packet in its direction.
    pub tuple: Tuple,
    pub outer: Layer,
    /// Its `ip` is 0 unless this is an ICMP error.
    pub quote: Layer,
    /// In host byte order. An ICMP message has its second word in `sequence`.
    pub sequence: u32,
    pub acknowledged: u32,
    pub tcp_flags: TcpFlags,
    pub tcp_header_len: u8,
    pub icmp_kind: IcmpKind,
    /// The id in the first VLAN tag.
    pub vlan: u16,
    pub vlan_tags: u16,
}

impl Packet {
    #[inline(always)]
    pub fn is_icmp_error(&self) -> bool {
        self.quote.ip != 0
    }

    /// Whether it has any of `flags`.
    #[inline(always)]
    pub fn has_flag(&self, flags: TcpFlags) -> bool {
        self.tcp_flags.intersects(flags)
    }

    /// Whether it opens a connection.
    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.tcp_flags.is_exactly(TcpFlags::SYN)
    }

    /// Whether it is a SYN or a UDP datagram.
    #[inline(always)]
    pub fn may_open_flow(&self) -> bool {
        self.is_syn() || !self.tuple.is_tcp()
    }

    #[inline(always)]
    pub fn segment(&self) -> Segment {
        Segment {
            is_tcp: self.tuple.is_tcp(),
            flags: self.tcp_flags,
            sequence: self.sequence,
            acknowledged: self.acknowledged,
        }
    }

    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.outer.ip + self.outer.length
    }

    /// The bytes of a TCP or UDP packet's headers, from the IP header on.
    #[inline(always)]
    pub fn headers_len(&self) -> u32 {
        let own = if self.tuple.is_tcp() { self.tcp_header_len.into() } else { UdpHdr::LEN as u32 };
        self.outer.transport.wrapping_sub(self.outer.ip).wrapping_add(own)
    }

    /// The bytes of data in a TCP segment.
    #[inline(always)]
    pub fn data_len(&self) -> u32 {
        self.end().wrapping_sub(self.outer.transport).wrapping_sub(self.tcp_header_len.into())
    }

    /// The number that acknowledges all of a TCP segment.
    #[inline(always)]
    pub fn sequence_end(&self) -> u32 {
        let flags =
            u32::from(self.has_flag(TcpFlags::SYN)) + u32::from(self.has_flag(TcpFlags::FIN));
        self.sequence.wrapping_add(self.data_len()).wrapping_add(flags)
    }

    /// Follows the headers after `bytes` have been put in front of the frame.
    #[inline(always)]
    pub fn shift(&mut self, bytes: u32) {
        self.outer.ip += bytes;
        self.outer.transport += bytes;
        if self.is_icmp_error() {
            self.quote.ip += bytes;
            self.quote.transport += bytes;
        }
    }
}

/// Returns whether the frame is IP and its ports, if it has any, could be read.
#[inline(never)]
pub fn parse<F: Frame>(frame: F, packet: &mut Packet) -> bool {
    let Some((offset, v4)) = link(frame, packet) else { return false };
    parse_ip(frame, packet, offset, v4)
}

/// Parses, pulling the headers in only where some may be missing without.
#[inline(always)]
pub fn parse_pulling(frame: Skb, packet: &mut Packet) -> bool {
    let is_parsed = parse(frame, packet);
    let is_plain = packet.outer.flaw != Flaw::Truncated
        && !packet.has_flag(TcpFlags::SYN)
        && !packet.is_icmp_error();
    if is_parsed && is_plain || !frame.hides_headers() {
        return is_parsed;
    }
    frame.pull_headers();
    parse(frame, packet)
}

/// Reads the packet whose IP header is at `offset`.
#[inline(always)]
pub fn parse_ip<F: Frame>(frame: F, packet: &mut Packet, offset: u32, v4: bool) -> bool {
    packet.quote.ip = 0;
    packet.tcp_flags = TcpFlags::empty();
    packet.icmp_kind = IcmpKind(0);
    network(frame, &mut packet.outer, &mut packet.tuple, offset, v4) && transport(frame, packet)
}

#[inline(always)]
fn link<F: Frame>(frame: F, packet: &mut Packet) -> Option<(u32, bool)> {
    const TAGGED: usize = EthHdr::LEN + 2 * VlanHdr::LEN;
    let head = frame.head::<TAGGED>()?;
    let is_tag = |kind| kind == EtherType::Ieee8021q as u16 || kind == EtherType::Ieee8021ad as u16;
    let mut kind: u16 = head.get(offset_of!(EthHdr, ether_type));
    let (mut tags, mut vlan) = (0, 0);
    if is_tag(kind) {
        (tags, vlan) = (1, u16::from_be(head.get(EthHdr::LEN + offset_of!(VlanHdr, tci))) & 0xfff);
        kind = head.get(EthHdr::LEN + offset_of!(VlanHdr, ether_type));
        if is_tag(kind) {
            tags = 2;
            kind = head.get(EthHdr::LEN + VlanHdr::LEN + offset_of!(VlanHdr, ether_type));
        }
    }
    (packet.vlan_tags, packet.vlan) = (tags, vlan);
    let offset = EthHdr::LEN as u32 + u32::from(tags) * VlanHdr::LEN as u32;
    let v4 = kind == EtherType::Ipv4 as u16;
    (v4 || kind == EtherType::Ipv6 as u16).then_some((offset, v4))
}

/// Fails for a fragment other than the first, whose data must never be read as ports.
#[inline(never)]
fn network<F: Frame>(
    frame: F,
    layer: &mut Layer,
    tuple: &mut Tuple,
    offset: u32,
    v4: bool,
) -> bool {
    layer.ip = offset;
    layer.flaw = Flaw::None;
    let read = if v4 { network_v4(frame, layer, tuple) } else { network_v6(frame, layer, tuple) };
    tuple.protocol = layer.protocol.into();
    tuple.ports = Ports(0);
    read.is_some()
}

#[inline(always)]
fn network_v4<F: Frame>(frame: F, layer: &mut Layer, tuple: &mut Tuple) -> Option<()> {
    let header = frame.window::<{ Ipv4Hdr::LEN }>(layer.ip)?;
    let first: u8 = header.get(offset_of!(Ipv4Hdr, vihl));
    let fragment: u16 = header.get(offset_of!(Ipv4Hdr, frags));
    if !(IPV4_NO_OPTIONS..=0x4f).contains(&first) || fragment & IPV4_FRAGMENT_OFFSET != 0 {
        return None;
    }
    if fragment & IPV4_MORE_FRAGMENTS != 0 {
        layer.flaw = Flaw::Fragment;
    }
    layer.transport = layer.ip + u32::from(first & 0xf) * 4;
    layer.length = u16::from_be(header.get(offset_of!(Ipv4Hdr, tot_len))).into();
    layer.protocol = header.get(offset_of!(Ipv4Hdr, proto));
    layer.may_fragment = fragment & IPV4_DONT_FRAGMENT == 0;
    layer.dscp = header.get::<u8>(offset_of!(Ipv4Hdr, tos)) & 0xfc;
    layer.hop_limit = header.get(offset_of!(Ipv4Hdr, ttl));
    tuple.source = header.address(offset_of!(Ipv4Hdr, src_addr), true);
    tuple.destination = header.address(offset_of!(Ipv4Hdr, dst_addr), true);
    Some(())
}

#[inline(always)]
fn network_v6<F: Frame>(frame: F, layer: &mut Layer, tuple: &mut Tuple) -> Option<()> {
    let header = frame.window::<{ Ipv6Hdr::LEN }>(layer.ip)?;
    let first = u16::from_be(header.get(offset_of!(Ipv6Hdr, vcf)));
    tuple.source = header.address(offset_of!(Ipv6Hdr, src_addr), false);
    tuple.destination = header.address(offset_of!(Ipv6Hdr, dst_addr), false);
    // A mapped address would pass for an IPv4 VIP.
    if first >> 12 != 6 || tuple.destination.is_v4() {
        return None;
    }
    if tuple.source.is_v4() {
        layer.flaw = Flaw::Malformed;
    }
    layer.transport = layer.ip + Ipv6Hdr::LEN as u32;
    layer.length =
        u32::from(u16::from_be(header.get(offset_of!(Ipv6Hdr, payload_len)))) + Ipv6Hdr::LEN as u32;
    layer.protocol = header.get(offset_of!(Ipv6Hdr, next_hdr));
    layer.may_fragment = false;
    layer.dscp = (first >> 4) as u8 & 0xfc;
    layer.hop_limit = header.get(offset_of!(Ipv6Hdr, hop_limit));
    for _ in 0..MAX_EXTENSION_HEADERS {
        let kind = layer.protocol;
        let is = |protocol: IpProto| kind == protocol as u8;
        let skippable = is(IpProto::HopOpt)
            || is(IpProto::Ipv6Route)
            || is(IpProto::Ipv6Frag)
            || is(IpProto::Ipv6Opts);
        if !skippable {
            break;
        }
        let extension = frame.window::<4>(layer.transport)?;
        let mut length = (u32::from(extension.get::<u8>(1)) + 1) * 8;
        if is(IpProto::Ipv6Frag) {
            let fragment: u16 = extension.get(2);
            if fragment & IPV6_FRAGMENT_OFFSET != 0 {
                return None;
            }
            if fragment & IPV6_MORE_FRAGMENTS != 0 {
                layer.flaw = Flaw::Fragment;
            }
            length = 8;
        } else if is(IpProto::Ipv6Route) && extension.get::<u8>(3) != 0 {
            // With segments left, the destination field is only a waypoint.
            return None;
        }
        layer.protocol = extension.get(0);
        layer.transport += length;
    }
    Some(())
}

#[inline(never)]
fn transport<F: Frame>(frame: F, packet: &mut Packet) -> bool {
    let v4 = packet.tuple.is_v4();
    if packet.tuple.has_ports() {
        return ports_and_flags(frame, packet).is_some();
    }
    if packet.outer.protocol == icmp_protocol(v4) as u8 {
        return packet.outer.flaw == Flaw::None && icmp_message(frame, packet, v4).is_some();
    }
    true
}

#[inline(always)]
fn ports_and_flags<F: Frame>(frame: F, packet: &mut Packet) -> Option<()> {
    let start = packet.outer.transport;
    packet.tuple.ports = Ports(frame.window::<4>(start)?.get(0));
    let frame_length = frame.length();
    // A locally made packet of over 64 KiB has 0 in its length field.
    if frame_length > 0xffff + packet.outer.ip {
        packet.outer.length = frame_length - packet.outer.ip;
    }
    let mut header_len = UdpHdr::LEN as u32;
    let mut flaw = Flaw::None;
    if packet.tuple.is_tcp() {
        header_len = TcpHdr::LEN as u32;
        if let Some(header) = frame.window::<{ TcpHdr::LEN }>(start) {
            packet.sequence = u32::from_be(header.get(offset_of!(TcpHdr, seq)));
            packet.acknowledged = u32::from_be(header.get(offset_of!(TcpHdr, ack_seq)));
            packet.tcp_flags = TcpFlags::from_bits_retain(header.get(TCP_FLAGS));
            packet.tcp_header_len = header.get::<u8>(TCP_DATA_OFFSET) >> 4 << 2;
            if u32::from(packet.tcp_header_len) < header_len {
                flaw = Flaw::Malformed;
            }
            header_len = header_len.max(packet.tcp_header_len.into());
        } else {
            flaw = Flaw::Truncated;
        }
    }
    if packet.end() > frame_length || start + header_len > packet.end() {
        flaw = Flaw::Truncated;
    }
    if packet.outer.flaw == Flaw::None
        || packet.outer.flaw == Flaw::Fragment && packet.end() > frame_length
    {
        packet.outer.flaw = flaw;
    }
    Some(())
}

#[inline(always)]
fn icmp_message<F: Frame>(frame: F, packet: &mut Packet, v4: bool) -> Option<()> {
    let header = frame.window::<{ IcmpHdr::LEN }>(packet.outer.transport)?;
    packet.icmp_kind = IcmpKind(header.get(offset_of!(IcmpHdr, type_)));
    packet.sequence = u32::from_be(header.get(offset_of!(IcmpHdr, data)));
    if !packet.icmp_kind.is_error(v4) {
        return Some(());
    }
    let recipient = packet.tuple.destination;
    let offset = packet.outer.transport + IcmpHdr::LEN as u32;
    if !network(frame, &mut packet.quote, &mut packet.tuple, offset, v4) {
        return None;
    }
    if packet.tuple.source != recipient || packet.end() > frame.length() {
        return None;
    }
    if packet.tuple.has_ports() {
        // RFC 792 promises eight bytes of the transport header, and no more.
        if packet.quote.transport + 8 > packet.end() {
            return None;
        }
        packet.tuple.ports = Ports(frame.window::<4>(packet.quote.transport)?.get(0));
    } else if offset + ip_header_len(v4) > packet.end() {
        return None;
    }
    packet.tuple = packet.tuple.reversed();
    Some(())
}
