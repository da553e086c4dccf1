use super::task::next_hops;
use crate::ha::tests::{address, ip};

#[test]
fn next_hop_of_the_other_family_comes_from_the_same_interface() {
    let addresses =
        [(3, "2001:db8:1::2/64"), (2, "198.18.0.2/24"), (2, "fe80::2/64"), (2, "2001:db8::2/64")];
    let addresses = addresses.map(|(link, net)| address(link, net));
    let ipv6 = |peer| next_hops(ip("198.18.0.2"), ip(peer), &addresses).ipv6;
    assert_eq!(ipv6("198.18.0.1"), [ip("2001:db8::2"), ip("fe80::2")]);
    assert_eq!(ipv6("198.18.9.1"), [ip("2001:db8::2")]);
    assert_eq!(next_hops(ip("2001:db8:1::2"), ip("2001:db8:1::1"), &addresses).ipv4, None);
}
