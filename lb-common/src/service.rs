//! What is made anew with each load of the program, and so is not part of the pinned layout.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::address::Addr;
use crate::hash::Secret;

pub const MAX_INTERFACES: usize = 8;
pub const MAX_NAT_SOURCES: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Interface {
    pub mac: u64,
    pub ifindex: u32,
    pub mtu: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct NatSources {
    pub count: u32,
    /// Slots of the address table.
    pub slots: [u16; MAX_NAT_SOURCES],
}

/// Read-only data, so the verifier removes the code that these settings make dead.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct BalancerSettings {
    pub secret: Secret,
    /// The source MAC with which XDP asks the tc filter to hand a packet to `lo`.
    pub handover_mac: u64,
    pub bucket_mask: u32,
    pub reverse_nat_mask: u32,
    pub loopback: u32,
    pub interface_count: u32,
    /// The host's own ephemeral ports, in host byte order.
    pub ephemeral_first: u16,
    pub ephemeral_last: u16,
    pub gue_port: u16,
    pub sync: u16,
    /// For IPv6, then IPv4.
    pub nat_sources: [NatSources; 2],
    pub interfaces: [Interface; MAX_INTERFACES],
    /// A bit for each port that any service has, in host byte order so that a range is dense.
    pub service_ports: [u64; 1024],
}

impl BalancerSettings {
    #[inline(always)]
    pub const fn may_serve(&self, port: u16) -> bool {
        let port = u16::from_be(port);
        self.service_ports[port as usize >> 6] >> (port & 63) & 1 != 0
    }
}

/// What an address is for, by its slot in the address table.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Role {
    /// Pages that map a port's high byte to a page of pools.
    pub tcp: u32,
    pub udp: u32,
    pub flags: RoleFlags,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct RoleFlags(u32);

bitflags! {
    impl RoleFlags: u32 {
        const VIP = 1;
        /// Replies of NAT flows may come to it.
        const NAT_SOURCE = 2;
        /// The host opens no connection from it, so every port is ours.
        const DEDICATED = 4;
        /// A VIP that is the NAT source of its own flows.
        const OWN_SOURCE = 8;
    }
}

/// Page 0 and pool 0 are empty.
pub type Page = [u32; 256];

/// How a pool selects the backend for a new connection.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Hash = 0,
    Source = 1,
    RoundRobin = 2,
    LeastConn = 3,
}

/// A prime, as Maglev requires.
pub const RING_SIZE: u32 = 65537;
pub const MAX_ENDPOINTS: usize = 4096;
pub const MAX_SCHEDULE: usize = 16384;

/// The backends of one service for one family of VIP. It is rewritten in place: each entry changes
/// whole, and both the old and the new one name a backend of the service.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pool {
    /// An [`Algorithm`].
    pub algorithm: u8,
    pub flags: PoolFlags,
    pub endpoint_count: u16,
    pub schedule_len: u32,
    /// The backends that take new connections.
    pub endpoints: [u16; MAX_ENDPOINTS],
    /// One cycle of weighted round robin.
    pub schedule: [u16; MAX_SCHEDULE],
    pub ring: [u16; RING_SIZE as usize + 3],
}

impl Pool {
    #[inline(always)]
    pub const fn uses(&self, algorithm: Algorithm) -> bool {
        self.algorithm == algorithm as u8
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct PoolFlags(u8);

bitflags! {
    impl PoolFlags: u8 {
        const NAT = 1;
        const HAS_ALLOW = 2;
        /// The hash alone says where a connection goes, so a SYN needs no entry.
        const STATELESS = 4;
    }
}

/// One for each CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PoolCounts {
    pub refused: u64,
    pub denied: u64,
}

/// The data of a key of the `allow` trie.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct AllowKey {
    pub pool: u32,
    pub client: [u32; 4],
}

impl AllowKey {
    #[inline(always)]
    pub const fn new(pool: u32, client: &Addr) -> Self {
        let Addr { high, low } = *client;
        Self { pool, client: [high as u32, (high >> 32) as u32, low as u32, (low >> 32) as u32] }
    }
}
