//! The PROXY header, against the specification's examples and the standard library's addresses.

use std::net::{Ipv6Addr, SocketAddr};

use lb_common::TCP;
use lb_common::address::Tuple;
use lb_common::proxy_header::HeaderVersion::{self, V1, V2};
use lb_common::proxy_header::ProxyHeader;

fn tuple(client: &str, vip: &str) -> Tuple {
    Tuple::new(TCP, client.parse::<SocketAddr>().unwrap(), vip.parse().unwrap())
}

fn header(version: HeaderVersion, client: &str, vip: &str) -> Vec<u8> {
    ProxyHeader::new(version, &tuple(client, vip)).as_bytes().to_vec()
}

#[test]
fn text_has_no_leading_zero_and_loses_no_other() {
    assert_eq!(
        header(V1, "198.18.0.100:10", "10.0.9.255:65535"),
        b"PROXY TCP4 198.18.0.100 10.0.9.255 10 65535\r\n"
    );
}

#[test]
fn ipv6_text_is_canonical_for_every_pattern_of_zeros() {
    for pattern in 1..256_u32 {
        let groups = [0x2001, 0xdb8, 0xa, 0x10, 0x100, 0xf00f, 0x9, 0xabcd];
        let groups = std::array::from_fn(|index| groups[index] * (pattern >> index & 1) as u16);
        let client = Ipv6Addr::from_segments(groups);
        let text = header(V1, &format!("[{client}]:4000"), "[2001:db8::100]:443");
        let expected = format!("PROXY TCP6 {client} 2001:db8::100 4000 443\r\n");
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }
}

#[test]
fn longest_header_is_as_long_as_stated() {
    let end = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535";
    assert_eq!(header(V1, end, end).len(), ProxyHeader::LONGEST);
}

#[test]
fn binary_header_has_both_ends_in_network_order() {
    let signature = b"\r\n\r\n\0\r\nQUIT\n".as_slice();
    let v4 = [0x21, 0x11, 0, 12, 198, 18, 1, 20, 198, 18, 0, 100, 0x9c, 0x40, 1, 0xbb];
    assert_eq!(header(V2, "198.18.1.20:40000", "198.18.0.100:443"), [signature, &v4].concat());

    let ends = ["2001:db8::20", "2001:db8::100"].map(|it| it.parse::<Ipv6Addr>().unwrap().octets());
    let v6 = [signature, &[0x21, 0x21, 0, 36], &ends[0], &ends[1], &[0x9c, 0x40, 1, 0xbb]];
    assert_eq!(header(V2, "[2001:db8::20]:40000", "[2001:db8::100]:443"), v6.concat());

    let check = ProxyHeader::for_check(V2, &tuple("198.18.0.2:40000", "198.18.0.11:443"));
    assert_eq!(check.as_bytes(), [signature, &[0x20, 0, 0, 0]].concat());
}
