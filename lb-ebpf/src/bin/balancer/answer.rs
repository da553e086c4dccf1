//! Packets that the balancer makes itself, each in the frame of the one that caused it.

use lb_common::address::Tuple;
use lb_common::checksum::Sum;
use lb_ebpf::frame::Frame;
use lb_ebpf::machine::{GO_ON, STOP, opaque, repeat};
use lb_ebpf::wire::{ethernet, icmp, ip_header_len, ipv4, ipv6, protocol, tcp};

use crate::work::Work;

const HOP_LIMIT: u8 = 64;
const SYN_WINDOW: u16 = 64240;

/// Writes an IP header from `work.out` in place of the packet's own, for `length` bytes of `protocol`.
#[inline(never)]
fn ip_header<F: Frame>(frame: F, work: &Work, protocol: u8, length: u32) -> bool {
    let Tuple { source, destination, .. } = &work.out;
    if work.out.is_v4() {
        let Some(header) = frame.window::<{ ipv4::LEN }>(work.packet.outer.ip) else {
            return false;
        };
        let first =
            u32::from(ipv4::PLAIN) | u32::from((length as u16 + ipv4::LEN as u16).to_be()) << 16;
        let second = u32::from(ipv4::DONT_FRAGMENT) << 16;
        let third = u16::from_le_bytes([HOP_LIMIT, protocol]);
        let sum = Sum::ZERO.plus(first).plus(second).plus(third.into());
        header.set(0, first);
        header.set(ipv4::ID, second);
        header.set(ipv4::TTL, third);
        header.set(ipv4::CHECKSUM, sum.plus(source.v4()).plus(destination.v4()).checksum());
        header.set_address(ipv4::SOURCE, source, true);
        header.set_address(ipv4::DESTINATION, destination, true);
    } else {
        let Some(header) = frame.window::<{ ipv6::LEN }>(work.packet.outer.ip) else {
            return false;
        };
        header.set(0, (6_u32 << 28).to_be());
        header.set(ipv6::LENGTH, (length as u16).to_be());
        header.set(ipv6::PROTOCOL, u16::from_le_bytes([protocol, HOP_LIMIT]));
        header.set_address(ipv6::SOURCE, source, false);
        header.set_address(ipv6::DESTINATION, destination, false);
    }
    true
}

#[inline(always)]
fn pseudo_header(tuple: &Tuple, protocol: u8, length: u32) -> Sum {
    let v4 = tuple.is_v4();
    Sum::ZERO
        .plus_address(&tuple.source, v4)
        .plus_address(&tuple.destination, v4)
        .plus_protocol_and_length(protocol, length)
}

/// Makes the frame a TCP segment with no data, sent as `work.out`. `words` follow the ports.
#[inline(always)]
fn segment<F: Frame, const LENGTH: usize>(
    frame: F,
    work: &mut Work,
    words: impl FnOnce(&Work) -> [u32; 7],
) -> Option<()> {
    let start = work.packet.outer.ip + ip_header_len(work.out.is_v4());
    frame.set_length(start + LENGTH as u32)?;
    ip_header(frame, work, protocol::TCP, LENGTH as u32).then_some(())?;
    let header = frame.window::<LENGTH>(start)?;
    header.set(0, work.out.ports.0);
    let mut sum = Sum::ZERO.plus(work.out.ports.0);
    for (index, word) in words(work).into_iter().enumerate().take(LENGTH / 4 - 1) {
        header.set(4 + index * 4, word);
        sum = sum.plus(word);
    }
    let pseudo = pseudo_header(&work.out, protocol::TCP, LENGTH as u32);
    frame.patch_checksum(start + tcp::CHECKSUM as u32, pseudo, sum, false)
}

#[inline(always)]
fn flags_word(length: usize, flags: u8, window: u16) -> u32 {
    u32::from_le_bytes([(length as u8) << 2, flags, (window >> 8) as u8, window as u8])
}

/// Answers with a reset that the sender accepts (RFC 9293, section 3.10.7.1).
#[inline(never)]
pub fn reset<F: Frame>(frame: F, work: &mut Work) -> bool {
    work.out = work.packet.tuple.reversed();
    let words = |work: &Work| {
        let packet = &work.packet;
        if packet.has_flag(tcp::ACK) {
            return [packet.acknowledged.to_be(), 0, flags_word(tcp::LEN, tcp::RST, 0), 0, 0, 0, 0];
        }
        let data = packet.end() - packet.outer.transport - u32::from(packet.tcp_header_len);
        let taken =
            data + u32::from(packet.has_flag(tcp::SYN)) + u32::from(packet.has_flag(tcp::FIN));
        let acknowledged = packet.sequence.wrapping_add(taken).to_be();
        [0, acknowledged, flags_word(tcp::LEN, tcp::RST | tcp::ACK, 0), 0, 0, 0, 0]
    };
    segment::<F, { tcp::LEN }>(frame, work, words).is_some()
}

/// Makes the client's SYN again from `work.record`. It offers no timestamps, which a client allows.
#[inline(never)]
pub fn syn<F: Frame>(frame: F, work: &mut Work) -> bool {
    const LENGTH: usize = tcp::LEN + 12;
    const PAD: u8 = tcp::OPTION_PAD;
    let words = |work: &Work| {
        let options = work.record.syn_options;
        let option =
            |present: bool, bytes| u32::from_le_bytes(if present { bytes } else { [PAD; 4] });
        let [high, low] = options.mss.to_ne_bytes();
        let shift = options.window_scale.wrapping_sub(1);
        [
            work.packet.sequence.to_be(),
            0,
            flags_word(LENGTH, tcp::SYN, SYN_WINDOW),
            0,
            option(options.mss != 0, [tcp::OPTION_MSS, 4, high, low]),
            option(options.window_scale != 0, [PAD, tcp::OPTION_WINDOW_SCALE, 3, shift]),
            option(options.selective_ack != 0, [PAD, PAD, tcp::OPTION_SELECTIVE_ACK, 2]),
        ]
    };
    make_room(frame, work, LENGTH as u32)
        .and_then(|()| segment::<F, LENGTH>(frame, work, words))
        .is_some()
}

/// A reset is shorter than a SYN, and XDP promises room only in front of a frame.
#[inline(always)]
fn make_room<F: Frame>(frame: F, work: &Work, length: u32) -> Option<()> {
    let (ip, v4) = (work.packet.outer.ip, work.out.is_v4());
    if frame.set_length(ip + ip_header_len(v4) + length).is_none() {
        frame.grow_front(length - tcp::LEN as u32)?;
        frame.window::<2>(ip.wrapping_sub(2))?.set(0, ethernet::type_of(v4));
    }
    Some(())
}

/// Answers with an ICMP error of `kind`, whose second word is `rest`.
#[inline(never)]
pub fn icmp_error<F: Frame>(frame: F, work: &mut Work, kind: u16, rest: u32) -> bool {
    build_icmp_error(frame, work, kind, rest).is_some()
}

#[inline(always)]
fn build_icmp_error<F: Frame>(frame: F, work: &mut Work, kind: u16, rest: u32) -> Option<()> {
    work.out = work.packet.tuple.reversed();
    let v4 = work.out.is_v4();
    // The whole error fits the least MTU of its family (RFC 1812, RFC 4443).
    let quoted = work.packet.outer.length.min(if v4 { 548 } else { 1232 });
    frame.set_length(work.packet.outer.ip + quoted)?;
    sum_of_packet(frame, work, quoted).then_some(())?;

    // The link header with its tags, and a little that the IP header then overwrites.
    const LINK: usize = (ethernet::LEN + 2 * ethernet::TAG_LEN).next_multiple_of(8);
    let link = frame.head::<LINK>()?;
    work.chunk[..3].copy_from_slice(&[link.get(0), link.get(8), link.get(16)]);
    frame.grow_front(ip_header_len(v4) + icmp::LEN as u32)?;
    let link = frame.head::<LINK>()?;
    for index in 0..3 {
        link.set(index * 8, work.chunk[index]);
    }

    let length = icmp::LEN as u32 + quoted;
    ip_header(frame, work, protocol::icmp(v4), length).then_some(())?;
    let pseudo = if v4 { Sum::ZERO } else { pseudo_header(&work.out, protocol::ICMPV6, length) };
    let header = frame.window::<{ icmp::LEN }>(work.packet.outer.ip + ip_header_len(v4))?;
    header.set(0, kind);
    header.set(
        icmp::CHECKSUM,
        pseudo.and(Sum(work.sum)).plus(kind.into()).plus(rest.to_be()).checksum(),
    );
    header.set(icmp::REST, rest.to_be());
    Some(())
}

/// Leaves the sum of the packet's first `length` bytes in `work.sum`.
#[inline(never)]
pub fn sum_of_packet<F: Frame>(frame: F, work: &mut Work, length: u32) -> bool {
    const CHUNK: u32 = 64;
    (work.sum, work.search.start) = (0, length);
    repeat(length.div_ceil(CHUNK), |step| {
        let last = opaque(work.search.start.min(CHUNK).wrapping_sub(1).into());
        work.chunk = [0; 8];
        let bytes: &mut [u8] = bytemuck::bytes_of_mut(&mut work.chunk);
        let Some(part) = bytes.get_mut(..=last as usize) else { return STOP };
        if frame.copy(work.packet.outer.ip.wrapping_add(step.wrapping_mul(CHUNK)), part).is_none() {
            return STOP;
        }
        work.sum = work.chunk.into_iter().fold(Sum(work.sum), Sum::plus_wide).0;
        work.search.start = work.search.start.saturating_sub(CHUNK);
        GO_ON
    });
    work.search.start == 0
}
