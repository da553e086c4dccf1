//! All that is known about the packet in hand. It lives in a map, as the stack is only 512 bytes.

use bytemuck::{Pod, Zeroable};
use lb_common::address::Tuple;
use lb_common::backend::Hop;
use lb_common::control::Command;
use lb_common::counters::Reason;
use lb_common::flow::{LOCAL, Record, Slot, Word};
use lb_common::service::Role;
use lb_ebpf::machine::Entries;
use lb_ebpf::parse::Packet;

use crate::maps::WORK;

/// What is to be done with a packet.
pub mod verdict {
    pub const PASS: u32 = 0;
    /// For `Work::reason`.
    pub const DROP: u32 = 1;
    /// Answer with a reset or an ICMP error, for `Work::reason`.
    pub const REFUSE: u32 = 2;
    /// Answer that only `Work::room` bytes fit.
    pub const TOO_BIG: u32 = 3;
    /// Send it to `Work::backend` with its addresses as they are.
    pub const DIRECT: u32 = 4;
    /// Send it as `Work::out`.
    pub const TRANSLATE: u32 = 5;
    /// Send a new SYN as `Work::out` in its place.
    pub const RESEND_SYN: u32 = 6;
}

/// What a subprogram returns when it has no more to say than whether it worked.
pub const FAILED: u32 = 0;
pub const DONE: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Work {
    pub packet: Packet,
    /// The record that a new flow would get. Its last hop and interface are this packet's.
    pub record: Record,
    /// The slot of the packet's destination in the address table, and what it is for.
    pub address: u32,
    pub role: Role,
    pub pool: u32,
    pub reason: u32,

    pub hash: u64,
    pub word: Word,
    pub slot: Slot,
    /// One more than the slot of another flow with this one's tag.
    pub twin: u32,

    pub backend: u32,
    /// A backend that has just failed this connection.
    pub avoid: u32,
    pub dry_run: u32,
    /// The packet is several segments, which the kernel will cut to size.
    pub segmented: u32,
    pub search: Search,

    pub out: Tuple,
    pub hop: Hop,
    pub vlan: u32,
    pub room: u32,

    pub sum: u64,
    pub chunk: [u64; 8],
    pub command: Command,
}

/// The state of whichever loop is running.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Search {
    pub score: u64,
    pub best: u64,
    pub start: u32,
    pub candidate: u32,
    pub found: u32,
    pub flooded: u32,
}

impl Work {
    #[inline(always)]
    pub fn for_packet() -> Option<&'static mut Self> {
        WORK.entry(0).map(Self::reset)
    }

    #[inline(always)]
    pub fn for_control() -> Option<&'static mut Self> {
        WORK.entry(1).map(Self::reset)
    }

    #[inline(always)]
    fn reset(&mut self) -> &mut Self {
        (self.avoid, self.dry_run, self.segmented, self.pool) = (0, 0, 0, 0);
        self.record.tries = 0;
        self
    }

    #[inline(always)]
    pub fn is_local(&self) -> bool {
        self.record.interface == LOCAL
    }

    #[inline(always)]
    pub fn drop(&mut self, reason: Reason) -> u32 {
        self.reason = reason.index();
        verdict::DROP
    }

    #[inline(always)]
    pub fn refuse(&mut self, reason: Reason) -> u32 {
        self.reason = reason.index();
        verdict::REFUSE
    }

    #[inline(always)]
    pub fn fail(&mut self, reason: Reason) -> u32 {
        self.reason = reason.index();
        FAILED
    }

    #[inline(always)]
    pub fn failed_for(&self, reason: Reason) -> bool {
        self.reason == reason.index()
    }
}
