//! VRRP adverts. An input's first byte picks the family, and whether to fix the checksum.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use crate::Target;
use lb_proto::checksum;
use lb_proto::ip::IpHeader;
use lb_proto::vrrp::packet::{Advertisement, PROTOCOL};

const IPV6: u8 = 1;
const FIX_CHECKSUM: u8 = 2;

pub const VRRP: Target = Target { name: "vrrp", run: advert, seeds };

fn host(choice: u8) -> IpAddr {
    match choice & IPV6 {
        0 => [198, 18, 0, 2].into(),
        _ => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2).into(),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let seed = |(version, choice)| {
        let (host, interval) = (host(choice), Duration::from_secs(1));
        let (addresses, password) = (vec![host; 2], (version == 2).then_some(*b"password"));
        let advert =
            Advertisement { version, id: 51, priority: 100, interval, addresses, password };
        [vec![choice], advert.encode(host, host)].concat()
    };
    [(2, FIX_CHECKSUM), (3, FIX_CHECKSUM), (3, FIX_CHECKSUM | IPV6), (3, 0)].map(seed).into()
}

fn advert(input: &[u8]) -> bool {
    let [choice, bytes @ ..] = input else { return false };
    let (host, mut bytes) = (host(*choice), bytes.to_vec());
    if choice & FIX_CHECKSUM != 0 && bytes.len() >= 8 {
        bytes[6..8].fill(0);
        let sum = match host {
            IpAddr::V4(_) => checksum::plain(&bytes),
            IpAddr::V6(_) => checksum::with_pseudo_header(host, host, PROTOCOL, &bytes),
        };
        bytes[6..8].copy_from_slice(&sum.to_be_bytes());
    }
    let ip_header = IpHeader { source: host, destination: host, ttl: 255 };
    let Ok(advert) = Advertisement::decode(&bytes, ip_header) else { return false };
    assert!(!advert.interval.is_zero());
    assert_eq!(Advertisement::decode(&advert.encode(host, host), ip_header), Ok(advert));
    true
}
