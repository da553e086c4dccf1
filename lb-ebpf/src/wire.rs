//! Sizes, offsets and numbers of the headers. Two-byte numbers are as they lie in memory.

use core::mem::offset_of;

use network_types::eth::EthHdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;
use network_types::vlan::VlanHdr;

pub mod ethernet {
    use super::*;

    pub const LEN: usize = EthHdr::LEN;
    pub const TAG_LEN: usize = VlanHdr::LEN;
    pub const SOURCE: usize = offset_of!(EthHdr, src_addr);
    pub const TYPE: usize = offset_of!(EthHdr, ether_type);

    pub const IPV4: u16 = 0x0800_u16.to_be();
    pub const IPV6: u16 = 0x86dd_u16.to_be();
    pub const VLAN: u16 = 0x8100_u16.to_be();
    pub const OUTER_VLAN: u16 = 0x88a8_u16.to_be();

    #[inline(always)]
    pub const fn type_of(v4: bool) -> u16 {
        if v4 { IPV4 } else { IPV6 }
    }
}

pub mod ipv4 {
    use super::*;

    pub const LEN: usize = Ipv4Hdr::LEN;
    pub const TOS: usize = offset_of!(Ipv4Hdr, tos);
    pub const LENGTH: usize = offset_of!(Ipv4Hdr, tot_len);
    pub const ID: usize = offset_of!(Ipv4Hdr, id);
    pub const FRAGMENT: usize = offset_of!(Ipv4Hdr, frags);
    pub const TTL: usize = offset_of!(Ipv4Hdr, ttl);
    pub const PROTOCOL: usize = offset_of!(Ipv4Hdr, proto);
    pub const CHECKSUM: usize = offset_of!(Ipv4Hdr, check);
    pub const SOURCE: usize = offset_of!(Ipv4Hdr, src_addr);
    pub const DESTINATION: usize = offset_of!(Ipv4Hdr, dst_addr);

    /// The first byte of a header with no options.
    pub const PLAIN: u8 = 0x45;
    pub const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();
    pub const MORE_FRAGMENTS: u16 = 0x2000_u16.to_be();
    pub const FRAGMENT_OFFSET: u16 = 0x1fff_u16.to_be();
}

pub mod ipv6 {
    use super::*;

    pub const LEN: usize = Ipv6Hdr::LEN;
    pub const LENGTH: usize = offset_of!(Ipv6Hdr, payload_len);
    pub const PROTOCOL: usize = offset_of!(Ipv6Hdr, next_hdr);
    pub const SOURCE: usize = offset_of!(Ipv6Hdr, src_addr);
    pub const DESTINATION: usize = offset_of!(Ipv6Hdr, dst_addr);

    pub const MORE_FRAGMENTS: u16 = 0x0001_u16.to_be();
    pub const FRAGMENT_OFFSET: u16 = 0xfff8_u16.to_be();
}

#[inline(always)]
pub const fn ip_header_len(v4: bool) -> u32 {
    if v4 { ipv4::LEN as u32 } else { ipv6::LEN as u32 }
}

pub mod protocol {
    pub use lb_common::{TCP, UDP};

    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const IPV4: u8 = 4;
    pub const IPV6: u8 = 41;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;

    #[inline(always)]
    pub const fn icmp(v4: bool) -> u8 {
        if v4 { ICMP } else { ICMPV6 }
    }
}

pub mod tcp {
    use super::*;

    pub const LEN: usize = TcpHdr::LEN;
    pub const SEQUENCE: usize = offset_of!(TcpHdr, seq);
    pub const ACKNOWLEDGED: usize = offset_of!(TcpHdr, ack_seq);
    pub const DATA_OFFSET: usize = offset_of!(TcpHdr, _bitfield_1);
    pub const FLAGS: usize = DATA_OFFSET + 1;
    pub const CHECKSUM: usize = offset_of!(TcpHdr, check);

    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    pub const OPTION_END: u8 = 0;
    pub const OPTION_PAD: u8 = 1;
    pub const OPTION_MSS: u8 = 2;
    pub const OPTION_WINDOW_SCALE: u8 = 3;
    pub const OPTION_SELECTIVE_ACK: u8 = 4;
}

pub mod udp {
    use super::*;

    pub const LEN: usize = UdpHdr::LEN;
    pub const LENGTH: usize = offset_of!(UdpHdr, len);
    pub const CHECKSUM: usize = offset_of!(UdpHdr, check);
}

pub mod icmp {
    pub const LEN: usize = 8;
    pub const CODE: usize = 1;
    pub const CHECKSUM: usize = 2;
    pub const REST: usize = 4;

    /// A type and a code, as the first two bytes.
    const fn kind(r#type: u8, code: u8) -> u16 {
        u16::from_le_bytes([r#type, code])
    }

    #[inline(always)]
    pub const fn too_big(v4: bool) -> u16 {
        if v4 { kind(3, 4) } else { kind(2, 0) }
    }

    #[inline(always)]
    pub const fn port_unreachable(v4: bool) -> u16 {
        if v4 { kind(3, 3) } else { kind(1, 4) }
    }

    #[inline(always)]
    pub const fn echo_request(v4: bool) -> u16 {
        if v4 { kind(8, 0) } else { kind(128, 0) }
    }

    #[inline(always)]
    pub const fn echo_reply(v4: bool) -> u16 {
        if v4 { kind(0, 0) } else { kind(129, 0) }
    }

    /// Unreachable, too big, time exceeded or parameter problem.
    #[inline(always)]
    pub const fn is_error(r#type: u8, v4: bool) -> bool {
        if v4 { matches!(r#type, 3 | 11 | 12) } else { matches!(r#type, 1..=4) }
    }
}
