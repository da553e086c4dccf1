//! The maps of the receiver, which runs on a backend.

use bytemuck::{Pod, Zeroable};

use crate::address::Addr;
use crate::mode::Modes;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ReceiverSettings {
    pub mtu: u32,
    pub gue_port: u16,
    pub reserved: u16,
}

/// The data of a key of the services trie. The port comes last, so a prefix is a range of ports.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ServiceKey {
    pub address: [u32; 4],
    /// 0 for an entry that answers pings.
    pub protocol: u16,
    pub port: u16,
}

impl ServiceKey {
    #[inline(always)]
    pub const fn new(address: &Addr, protocol: u8, port: u16) -> Self {
        let Addr { high, low } = *address;
        let address = [high as u32, (high >> 32) as u32, low as u32, (low >> 32) as u32];
        Self { address, protocol: protocol as u16, port }
    }

    pub const fn address(&self) -> Addr {
        let [a, b, c, d] = self.address;
        Addr { high: a as u64 | (b as u64) << 32, low: c as u64 | (d as u64) << 32 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ReceiverService {
    /// The address at which the node's programs get the service's packets. `Addr::NONE` is for a
    /// cluster's addresses, whose packets keep the VIP for kube-proxy.
    pub node: Addr,
    /// The kinds of tunnel to decapsulate for it.
    pub tunnels: Modes,
    /// 1 for an address that only the cluster's API told of. A restart keeps it while the API is away.
    pub from_api: u32,
}

/// What a reply must be rewritten to. Its key is the tuple that the node's programs see.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Origin {
    pub client: Addr,
    pub vip: Addr,
    pub client_port: u16,
    /// The largest MSS to advertise, in host byte order; 0 for any.
    pub mss: u16,
    /// 1 if the packets keep the VIP as their destination, and so nothing is rewritten.
    pub keeps_vip: u32,
}
