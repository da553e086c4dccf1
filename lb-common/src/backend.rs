//! What the datapath knows of each backend. Flows hold its id, so an id is not reused while any does.

use bytemuck::{Pod, Zeroable};

use crate::address::Addr;

/// Id 0 is no backend.
pub const BACKEND_IDS: u32 = 32768;

/// How packets reach a backend: the forwarding mode, and a tunnel's outer family.
pub mod path {
    pub const NAT: u8 = 1;
    pub const DSR: u8 = 2;
    pub const IPIP4: u8 = 3;
    pub const IPIP6: u8 = 4;
    pub const GUE4: u8 = 5;
    pub const GUE6: u8 = 6;

    /// The bytes that this path puts in front of a packet.
    #[inline(always)]
    pub const fn overhead(path: u8) -> u32 {
        match path {
            IPIP4 => 20,
            IPIP6 => 40,
            GUE4 => 28,
            GUE6 => 48,
            _ => 0,
        }
    }
}

pub mod flag {
    /// The balancer's own host.
    pub const LOCAL: u8 = 1;
    pub const UDP: u8 = 2;
    pub const LOG_CONNECTIONS: u8 = 4;
    /// Each of its flows goes with its next packet, or the next sweep.
    pub const CUT: u8 = 8;
}

/// The Ethernet side of a way out.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Hop {
    /// The destination and source MACs, as the first twelve bytes of a frame.
    pub macs_head: u64,
    pub macs_tail: u32,
    /// 0 when there is no way out.
    pub ifindex: u32,
}

impl Hop {
    #[inline(always)]
    pub const fn new(destination: u64, source: u64, ifindex: u32) -> Self {
        Self { macs_head: destination | source << 48, macs_tail: (source >> 16) as u32, ifindex }
    }
}

/// The first cache line is all that an established packet reads.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Backend {
    pub hop: Hop,
    /// The longest packet that fits through `path`.
    pub room: u16,
    pub path: u8,
    /// `path` when the hop is known, remote and untagged, and its flows may stay; otherwise 0.
    pub plain_path: u8,
    /// 0 keeps the client's.
    pub port: u16,
    /// 0 when it takes no new connection.
    pub weight: u16,
    /// The folded sum of `source` and `address`.
    pub address_sum: u32,
    pub vlan: u16,
    pub mtu: u16,
    /// The host's address on the way to it.
    pub source: Addr,
    pub address: Addr,

    /// 0 for no limit.
    pub maxconn: u32,
    /// The age past which its flows expire.
    pub idle_age: u16,
    /// The slot of `source` in the address table.
    pub source_slot: u16,
    pub flags: u8,
    /// From here on only the daemon reads, when it adopts these maps.
    pub health: u8,
    pub reserved: [u8; 6],
    /// A hash of its service's name; 0 marks a free id.
    pub service: u64,
    pub spare: [u64; 5],
}

/// For each id, the id of a record that forwards alike, or else its own. Services that list the
/// same server thus keep one record in the cache, however many they are.
pub type StandIns = [u32; BACKEND_IDS as usize];

/// Shared by all CPUs, and changed atomically.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Load {
    /// Open connections in the low half, table entries in the high.
    pub counts: u64,
    pub connections: u64,
    pub redispatches: u64,
    /// Where the search for a NAT port goes on.
    pub port_cursor: u64,
}

impl Load {
    pub const OPEN: u64 = 1;
    pub const ENTRY: u64 = 1 << 32;

    #[inline(always)]
    pub const fn open(&self) -> u32 {
        self.counts as u32
    }

    pub const fn entries(&self) -> u32 {
        (self.counts >> 32) as u32
    }
}

/// What has gone one way.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn add_packet(&mut self, bytes: u32) {
        self.packets += 1;
        self.bytes += u64::from(bytes);
    }
}

pub const IDS_A_BLOCK: u32 = 256;
pub const TRAFFIC_BLOCKS: u32 = BACKEND_IDS / IDS_A_BLOCK;

/// One for each CPU. The kernel reaches each entry of such a map through a pointer, and with one
/// for every backend the pointers would miss the cache too.
pub type TrafficBlock = [Traffic; IDS_A_BLOCK as usize];

const _: () = assert!(size_of::<Backend>() == 128 && size_of::<Load>() == 32);
