//! Messages between the daemon and the programs.
//!
//! The daemon never writes the flow table. It runs the control program on a [`Command`], so the
//! same code, with the same atomic steps, makes every change.

use bytemuck::{Pod, Zeroable};

use crate::address::{Addr, Tuple};
use crate::flow::{Record, Word};

pub mod operation {
    /// Ages and expires the flows of `count` buckets from `first`.
    pub const SWEEP: u32 = 1;
    /// Says where `tuple` would go, and changes nothing.
    pub const TRACE: u32 = 2;
    /// Stores `tuple`, `word` and `record` as a copy of another balancer's flow.
    pub const UPSERT: u32 = 3;
    pub const REMOVE: u32 = 4;
    /// Fills in `word` and `record` for `tuple`.
    pub const GET: u32 = 5;
}

pub mod option {
    /// Sweep: a second has passed.
    pub const AGE: u32 = 1;
    /// Sweep: so has a slow step.
    pub const AGE_SLOWLY: u32 = 2;
    /// Sweep: remove the flows whose VIP, port or NAT source is no longer served.
    pub const ORPHANS: u32 = 4;
    /// Remove: not only a copy.
    pub const EVEN_IF_OURS: u32 = 8;
    /// Trace: the client is on the balancer.
    pub const LOCAL_CLIENT: u32 = 16;
}

/// What the control program returns.
pub mod outcome {
    pub const DONE: u32 = 0;
    /// Trace and get: the flow is in the table.
    pub const EXISTING: u32 = 1;
    pub const NOT_OURS: u32 = 2;
    /// A packet changed the flow meanwhile; try again.
    pub const RACED: u32 = 3;
    /// Plus the index of a `Reason`.
    pub const REFUSED: u32 = 16;
}

/// A command is passed as a frame, after room for a link header.
pub const COMMAND_OFFSET: u32 = 16;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Command {
    pub operation: u32,
    pub options: u32,
    pub first: u32,
    pub count: u32,
    pub tuple: Tuple,
    /// A trace answers with the backend here.
    pub word: Word,
    pub record: Record,
}

pub mod event {
    pub const FLOW: u8 = 1;
    /// A tunnel packet for `record.client` was too big; `value` is the MTU.
    pub const PATH_MTU: u8 = 2;
    /// A path probe was answered; `value` is its sequence number.
    pub const PROBE_ANSWERED: u8 = 3;
}

/// Why a flow changed state.
pub mod cause {
    pub const PACKET: u8 = 0;
    pub const CLIENT_RESET: u8 = 1;
    pub const BACKEND_RESET: u8 = 2;
    pub const EXPIRED: u8 = 3;
    pub const RECYCLED: u8 = 4;
    pub const CUT: u8 = 5;
    pub const REPLACED: u8 = 6;
    pub const REDISPATCHED: u8 = 7;
    pub const PEER: u8 = 8;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    pub kind: u8,
    pub cause: u8,
    /// The flow's new `State`; `Empty` when its entry is gone.
    pub state: u8,
    pub reserved: u8,
    pub value: u32,
    /// The flow's word before the change.
    pub word: Word,
    pub record: Record,
    /// The addresses that the record's slots named at the time.
    pub vip: Addr,
    pub nat_source: Addr,
}
