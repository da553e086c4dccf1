//! The Internet checksum (RFC 1071).

use std::net::IpAddr;

use crate::ip::octets;

/// Is 0 over data that holds its own correct checksum.
pub fn plain(data: &[u8]) -> u16 {
    fold(sum(data))
}

/// Also covers the pseudo-header, whose sum has the same form in both families.
pub fn with_pseudo_header(source: IpAddr, destination: IpAddr, protocol: u8, data: &[u8]) -> u16 {
    let addresses = sum(&octets(source)) + sum(&octets(destination));
    fold(addresses + u64::from(protocol) + data.len() as u64 + sum(data))
}

fn sum(data: &[u8]) -> u64 {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
    data.chunks(2).map(|pair| u64::from(word(pair))).sum()
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

#[test]
fn matches_the_example_in_rfc_1071() {
    assert_eq!(plain(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]), !0xddf2);
}
