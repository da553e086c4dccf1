//! Reads any frame's headers into a [`Packet`].

use bytemuck::{Pod, Zeroable};
use lb_common::address::{Ports, Tuple};
use lb_common::flow::SynOptions;

use crate::frame::Frame;
use crate::wire::{ethernet, icmp, ip_header_len, ipv4, ipv6, protocol, tcp, udp};

const MAX_EXTENSION_HEADERS: u32 = 6;

/// What is wrong with a packet whose addresses and ports could be read.
pub mod flaw {
    pub const NONE: u8 = 0;
    pub const TRUNCATED: u8 = 1;
    pub const MALFORMED: u8 = 2;
    pub const FRAGMENT: u8 = 3;
}

/// One IP header: the packet's own, or the one that an ICMP error quotes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Layer {
    /// Offsets in the frame of the IP header and of what it carries.
    pub ip: u32,
    pub transport: u32,
    /// The length that the IP header claims, itself included.
    pub length: u32,
    pub protocol: u8,
    pub flaw: u8,
    pub may_fragment: u8,
    pub dscp: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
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
    pub tcp_flags: u8,
    pub tcp_header_len: u8,
    /// The type and code.
    pub icmp_kind: u16,
    /// The id in the first VLAN tag.
    pub vlan: u16,
    pub vlan_tags: u16,
}

impl Packet {
    #[inline(always)]
    pub fn is_icmp_error(&self) -> bool {
        self.quote.ip != 0
    }

    #[inline(always)]
    pub fn has_flag(&self, flags: u8) -> bool {
        self.tcp_flags & flags != 0
    }

    /// Whether it opens a connection.
    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.tcp_flags & (tcp::SYN | tcp::ACK | tcp::RST | tcp::FIN) == tcp::SYN
    }

    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.outer.ip + self.outer.length
    }
}

/// Returns whether the frame is IP and its ports, if it has any, could be read.
#[inline(never)]
pub fn parse<F: Frame>(frame: F, packet: &mut Packet) -> bool {
    let Some((offset, v4)) = link(frame, packet) else { return false };
    parse_ip(frame, packet, offset, v4)
}

/// Reads the packet whose IP header is at `offset`.
#[inline(always)]
pub fn parse_ip<F: Frame>(frame: F, packet: &mut Packet, offset: u32, v4: bool) -> bool {
    packet.quote.ip = 0;
    packet.tcp_flags = 0;
    packet.icmp_kind = 0;
    network(frame, &mut packet.outer, &mut packet.tuple, offset, v4) && transport(frame, packet)
}

#[inline(always)]
fn link<F: Frame>(frame: F, packet: &mut Packet) -> Option<(u32, bool)> {
    const TAGGED: usize = ethernet::LEN + 2 * ethernet::TAG_LEN;
    let head = frame.head::<TAGGED>()?;
    let is_tag = |kind| kind == ethernet::VLAN || kind == ethernet::OUTER_VLAN;
    let mut kind: u16 = head.get(ethernet::TYPE);
    let (mut tags, mut vlan) = (0, 0);
    if is_tag(kind) {
        (tags, vlan) = (1, u16::from_be(head.get(ethernet::LEN)) & 0xfff);
        kind = head.get(ethernet::TYPE + ethernet::TAG_LEN);
        if is_tag(kind) {
            tags = 2;
            kind = head.get(ethernet::TYPE + 2 * ethernet::TAG_LEN);
        }
    }
    (packet.vlan_tags, packet.vlan) = (tags, vlan);
    let offset = ethernet::LEN as u32 + u32::from(tags) * ethernet::TAG_LEN as u32;
    (kind == ethernet::IPV4 || kind == ethernet::IPV6).then_some((offset, kind == ethernet::IPV4))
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
    layer.flaw = flaw::NONE;
    let read = if v4 { network_v4(frame, layer, tuple) } else { network_v6(frame, layer, tuple) };
    tuple.protocol = layer.protocol.into();
    tuple.ports = Ports(0);
    read.is_some()
}

#[inline(always)]
fn network_v4<F: Frame>(frame: F, layer: &mut Layer, tuple: &mut Tuple) -> Option<()> {
    let header = frame.window::<{ ipv4::LEN }>(layer.ip)?;
    let (first, fragment): (u8, u16) = (header.get(0), header.get(ipv4::FRAGMENT));
    if !(ipv4::PLAIN..=0x4f).contains(&first) || fragment & ipv4::FRAGMENT_OFFSET != 0 {
        return None;
    }
    if fragment & ipv4::MORE_FRAGMENTS != 0 {
        layer.flaw = flaw::FRAGMENT;
    }
    layer.transport = layer.ip + u32::from(first & 0xf) * 4;
    layer.length = u16::from_be(header.get(ipv4::LENGTH)).into();
    layer.protocol = header.get(ipv4::PROTOCOL);
    layer.may_fragment = u8::from(fragment & ipv4::DONT_FRAGMENT == 0);
    layer.dscp = header.get::<u8>(ipv4::TOS) & 0xfc;
    tuple.source = header.address(ipv4::SOURCE, true);
    tuple.destination = header.address(ipv4::DESTINATION, true);
    Some(())
}

#[inline(always)]
fn network_v6<F: Frame>(frame: F, layer: &mut Layer, tuple: &mut Tuple) -> Option<()> {
    let header = frame.window::<{ ipv6::LEN }>(layer.ip)?;
    let first = u16::from_be(header.get(0));
    tuple.source = header.address(ipv6::SOURCE, false);
    tuple.destination = header.address(ipv6::DESTINATION, false);
    // A mapped address would pass for an IPv4 VIP.
    if first >> 12 != 6 || tuple.destination.is_v4() {
        return None;
    }
    if tuple.source.is_v4() {
        layer.flaw = flaw::MALFORMED;
    }
    layer.transport = layer.ip + ipv6::LEN as u32;
    layer.length = u32::from(u16::from_be(header.get(ipv6::LENGTH))) + ipv6::LEN as u32;
    layer.protocol = header.get(ipv6::PROTOCOL);
    layer.may_fragment = 0;
    layer.dscp = (first >> 4) as u8 & 0xfc;
    for _ in 0..MAX_EXTENSION_HEADERS {
        let kind = layer.protocol;
        let skippable = matches!(
            kind,
            protocol::HOP_BY_HOP
                | protocol::ROUTING
                | protocol::FRAGMENT
                | protocol::DESTINATION_OPTIONS
        );
        if !skippable {
            break;
        }
        let extension = frame.window::<4>(layer.transport)?;
        let mut length = (u32::from(extension.get::<u8>(1)) + 1) * 8;
        if kind == protocol::FRAGMENT {
            let fragment: u16 = extension.get(2);
            if fragment & ipv6::FRAGMENT_OFFSET != 0 {
                return None;
            }
            if fragment & ipv6::MORE_FRAGMENTS != 0 {
                layer.flaw = flaw::FRAGMENT;
            }
            length = 8;
        } else if kind == protocol::ROUTING && extension.get::<u8>(3) != 0 {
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
    if packet.outer.protocol == protocol::icmp(v4) {
        return packet.outer.flaw == flaw::NONE && icmp_message(frame, packet, v4).is_some();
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
    let mut header_len = udp::LEN as u32;
    let mut flaw = flaw::NONE;
    if packet.tuple.is_tcp() {
        header_len = tcp::LEN as u32;
        if let Some(header) = frame.window::<{ tcp::LEN }>(start) {
            packet.sequence = u32::from_be(header.get(tcp::SEQUENCE));
            packet.acknowledged = u32::from_be(header.get(tcp::ACKNOWLEDGED));
            packet.tcp_flags = header.get(tcp::FLAGS);
            packet.tcp_header_len = header.get::<u8>(tcp::DATA_OFFSET) >> 4 << 2;
            if u32::from(packet.tcp_header_len) < header_len {
                flaw = flaw::MALFORMED;
            }
            header_len = header_len.max(packet.tcp_header_len.into());
        } else {
            flaw = flaw::TRUNCATED;
        }
    }
    if packet.end() > frame_length || start + header_len > packet.end() {
        flaw = flaw::TRUNCATED;
    }
    if packet.outer.flaw == flaw::NONE {
        packet.outer.flaw = flaw;
    }
    Some(())
}

#[inline(always)]
fn icmp_message<F: Frame>(frame: F, packet: &mut Packet, v4: bool) -> Option<()> {
    let header = frame.window::<{ icmp::LEN }>(packet.outer.transport)?;
    packet.icmp_kind = header.get(0);
    packet.sequence = u32::from_be(header.get(icmp::REST));
    if !icmp::is_error(packet.icmp_kind as u8, v4) {
        return Some(());
    }
    let recipient = packet.tuple.destination;
    let offset = packet.outer.transport + icmp::LEN as u32;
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

/// Enough for every option that a SYN carries, with its padding.
const MAX_SYN_OPTIONS: u32 = 10;

#[inline(never)]
pub fn syn_options<F: Frame>(frame: F, packet: &Packet, options: &mut SynOptions) {
    *options = SynOptions::default();
    let end = packet.outer.transport + u32::from(packet.tcp_header_len);
    let mut offset = packet.outer.transport + tcp::LEN as u32;
    for _ in 0..MAX_SYN_OPTIONS {
        let Some(option) = frame.window::<2>(offset).filter(|_| offset + 2 <= end) else { return };
        let (kind, mut length): (u8, u8) = (option.get(0), option.get(1));
        match kind {
            tcp::OPTION_END => return,
            tcp::OPTION_PAD => length = 1,
            tcp::OPTION_MSS => {
                let Some(value) = frame.window::<2>(offset + 2) else { return };
                options.mss = value.get(0);
            }
            tcp::OPTION_WINDOW_SCALE => {
                let Some(value) = frame.window::<1>(offset + 2) else { return };
                options.window_scale = value.get::<u8>(0).min(14) + 1;
            }
            tcp::OPTION_SELECTIVE_ACK => options.selective_ack = 1,
            _ => {}
        }
        offset += u32::from(length.max(1));
    }
}
