//! The header of the PROXY protocol, which tells a backend a TCP connection's true ends. HAProxy's
//! `proxy-protocol.txt` specifies it.

use bytemuck::{Contiguous, Zeroable};

use crate::address::{Addr, Ports, Tuple};

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
pub enum HeaderVersion {
    V1 = 1,
    V2 = 2,
}

const SIGNATURE: [u8; 12] = *b"\r\n\r\n\0\r\nQUIT\n";
/// Version 2, and each of its two commands.
const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;
const TCP_OVER_IPV4: u8 = 0x11;
const TCP_OVER_IPV6: u8 = 0x21;

/// A power of two, so that a mask shows the verifier that an index is in bounds.
const CAPACITY: usize = 128;

/// The bytes past its length are 0.
#[repr(C, align(8))]
#[derive(Clone, Copy, Zeroable)]
pub struct ProxyHeader {
    pub bytes: [u8; CAPACITY],
    pub length: u32,
}

impl ProxyHeader {
    /// Version 1, with two IPv6 addresses in full.
    pub const LONGEST: usize = 104;

    pub fn new(version: HeaderVersion, tuple: &Tuple) -> Self {
        let mut header = Self::zeroed();
        header.write(version, (&tuple.source, &tuple.destination), tuple.ports);
        header
    }

    /// For a connection that is the balancer's own. Only version 2 can say so.
    pub fn for_check(version: HeaderVersion, tuple: &Tuple) -> Self {
        if version == HeaderVersion::V1 {
            return Self::new(version, tuple);
        }
        let mut header = Self::zeroed();
        header.begin_binary([LOCAL, 0], 0);
        header
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length as usize]
    }

    #[inline(always)]
    pub fn write(&mut self, version: HeaderVersion, ends: (&Addr, &Addr), ports: Ports) {
        *self = Self::zeroed();
        match version {
            HeaderVersion::V1 => self.write_text(ends, ports),
            HeaderVersion::V2 => self.write_binary(ends, ports),
        }
    }

    #[inline(always)]
    fn begin_binary(&mut self, [command, family]: [u8; 2], length: u8) {
        self.bytes[..12].copy_from_slice(&SIGNATURE);
        self.bytes[12..16].copy_from_slice(&[command, family, 0, length]);
        self.length = 16 + u32::from(length);
    }

    #[inline(always)]
    fn write_binary(&mut self, (source, destination): (&Addr, &Addr), ports: Ports) {
        if source.is_v4() {
            self.begin_binary([PROXY, TCP_OVER_IPV4], 12);
            let words = [source.v4(), destination.v4(), ports.0];
            self.bytes[16..28].copy_from_slice(bytemuck::bytes_of(&words));
        } else {
            self.begin_binary([PROXY, TCP_OVER_IPV6], 36);
            self.bytes[16..32].copy_from_slice(bytemuck::bytes_of(source));
            self.bytes[32..48].copy_from_slice(bytemuck::bytes_of(destination));
            self.bytes[48..52].copy_from_slice(&ports.0.to_le_bytes());
        }
    }

    #[inline(always)]
    fn write_text(&mut self, (source, destination): (&Addr, &Addr), ports: Ports) {
        let v4 = source.is_v4();
        self.bytes[..9].copy_from_slice(b"PROXY TCP");
        (self.bytes[9], self.length) = (if v4 { b'4' } else { b'6' }, 10);
        for address in [source, destination] {
            self.push(b' ');
            if v4 { self.push_ipv4(address.v4()) } else { self.push_ipv6(address) }
        }
        for port in [ports.source(), ports.destination()] {
            self.push(b' ');
            self.push_number(u16::from_be(port).into(), 10);
        }
        self.push(b'\r');
        self.push(b'\n');
    }

    /// The length is hidden from the compiler. In a register, the verifier would follow each of its
    /// values through all the rest.
    #[inline(always)]
    fn push(&mut self, byte: u8) {
        let length = core::hint::black_box(&mut self.length);
        self.bytes[*length as usize % CAPACITY] = byte;
        *length += 1;
    }

    /// Up to five digits, with no leading zero.
    #[inline(never)]
    fn push_number(&mut self, number: u32, base: u32) {
        // With `pow`, the compiler makes a loop that the verifier of Linux 6.1 refuses.
        let square = base * base;
        for unit in [square * square, square * base, square, base, 1] {
            let leading = number.checked_div(unit).unwrap_or(0);
            if leading != 0 || unit == 1 {
                let digit = leading.checked_rem(base).unwrap_or(0) as u8;
                self.push(digit + if digit < 10 { b'0' } else { b'a' - 10 });
            }
        }
    }

    #[inline(always)]
    fn push_ipv4(&mut self, address: u32) {
        for (index, octet) in address.to_le_bytes().into_iter().enumerate() {
            if index > 0 {
                self.push(b'.');
            }
            self.push_number(octet.into(), 10);
        }
    }

    /// In the form of RFC 5952, as a backend may log the text or compare it.
    #[inline(never)]
    fn push_ipv6(&mut self, address: &Addr) {
        let groups: &[u16; 8] = bytemuck::cast_ref(address);
        let elided = longest_zeros(groups);
        for (index, &group) in groups.iter().enumerate() {
            let is_elided = elided >> index & 1 != 0;
            if index > 0 && (elided & elided << 1) >> index & 1 == 0 || index == 0 && is_elided {
                self.push(b':');
            }
            if !is_elided {
                self.push_number(u16::from_be(group).into(), 16);
            } else if index == 7 {
                self.push(b':');
            }
        }
    }
}

/// A bit for each group of the first of the longest runs of two or more zeros. It has no branch, as
/// the verifier would walk each combination.
#[inline(always)]
fn longest_zeros(groups: &[u16; 8]) -> u32 {
    let is_zero = |value: u32| core::hint::black_box(value.wrapping_sub(1)) >> 31;
    let zeros = groups.iter().rfold(0, |zeros, &group| zeros << 1 | is_zero(group.into()));
    let (mut starts, mut longest) = (zeros, 0);
    for length in 2..=8 {
        starts &= starts >> 1;
        let run = (starts & starts.wrapping_neg()) * ((1 << length) - 1);
        longest = run | (longest * is_zero(run));
    }
    longest
}
