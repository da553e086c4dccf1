//! What the protocols need of the IP layer.

use std::net::IpAddr;

/// The parts of a received packet's IP header that VRRP and BFD check.
#[derive(Clone, Copy, Debug)]
pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub ttl: u8,
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
