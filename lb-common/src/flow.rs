//! The flow table: an index of one word a flow, and beside it a record of the rest.
//!
//! A direct-mode packet reads the index alone. Every change of state is one compare-and-swap on
//! the word, and only the winner adjusts the counts, so they stay true across CPUs.

use bytemuck::{Pod, Zeroable};

use crate::address::{Addr, Ports};

pub const WAYS: u32 = 7;
/// How many buckets past its home a flow may be.
pub const REACH: u32 = 16;
/// Flows a bucket is sized for. The spare ways make overflow rare.
pub const FLOWS_PER_BUCKET: u32 = 4;

/// One cache line.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Bucket {
    pub words: [u64; WAYS as usize],
    /// Flows that found this bucket full and lie further on. At 0 a search ends here.
    pub overflow: u64,
}

/// A place in the index: eight times the bucket, plus the way.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Slot(pub u32);

impl Slot {
    #[inline(always)]
    pub const fn new(bucket: u32, way: u32) -> Self {
        Self(bucket << 3 | way)
    }

    #[inline(always)]
    pub const fn bucket(self) -> u32 {
        self.0 >> 3
    }

    #[inline(always)]
    pub const fn way(self) -> u32 {
        self.0 & 7
    }

    #[inline(always)]
    pub const fn record(self) -> u32 {
        self.0 - self.bucket()
    }
}

/// The way that a flow takes if it is free, and so the first at which to look.
#[inline(always)]
pub const fn preferred_way(hash: u64) -> u32 {
    ((hash as u32 >> 24) * WAYS) >> 8
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    /// One CPU is filling or clearing the slot.
    Busy,
    HalfOpen,
    Established,
    ClientClosed,
    BackendClosed,
    /// The client has closed, and the backend's side cannot be seen.
    Leaving,
    Closed,
}

impl State {
    /// Whether the flow counts as an open connection.
    #[inline(always)]
    pub const fn is_open(self) -> bool {
        self as u8 >= Self::HalfOpen as u8 && self as u8 <= Self::BackendClosed as u8
    }

    /// Whether other balancers need the flow.
    #[inline(always)]
    pub const fn is_shared(self) -> bool {
        self as u8 >= Self::Established as u8 && self as u8 <= Self::Leaving as u8
    }

    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        match bits & 7 {
            0 => Self::Empty,
            1 => Self::Busy,
            2 => Self::HalfOpen,
            3 => Self::Established,
            4 => Self::ClientClosed,
            5 => Self::BackendClosed,
            6 => Self::Leaving,
            _ => Self::Closed,
        }
    }
}

/// From the low end: backend (16 bits), state (3), three flags, age (12), tag (30).
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Word(pub u64);

impl Word {
    pub const STATE_SHIFT: u32 = 16;
    pub const NAT: u64 = 1 << 19;
    /// Another flow nearby has this tag, so only the record can tell them apart.
    pub const AMBIGUOUS: u64 = 1 << 20;
    /// Learned from another balancer, with no packet seen here since.
    pub const COPY: u64 = 1 << 21;
    pub const AGE_SHIFT: u32 = 22;
    pub const TAG_SHIFT: u32 = 34;
    pub const EMPTY: Self = Self(0);
    pub const BUSY: Self = Self::EMPTY.with_state(State::Busy);

    #[inline(always)]
    pub const fn new(hash: u64, backend: u32, state: State, flags: u64) -> Self {
        Self(hash >> Self::TAG_SHIFT << Self::TAG_SHIFT | flags | backend as u16 as u64)
            .with_state(state)
    }

    #[inline(always)]
    pub const fn backend(self) -> u32 {
        self.0 as u16 as u32
    }

    #[inline(always)]
    pub const fn state(self) -> State {
        State::from_bits(self.0 >> Self::STATE_SHIFT)
    }

    #[inline(always)]
    pub const fn holds_flow(self) -> bool {
        self.0 & (6 << Self::STATE_SHIFT) != 0
    }

    #[inline(always)]
    pub const fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub const fn has_tag_of(self, hash: u64) -> bool {
        (self.0 ^ hash) >> Self::TAG_SHIFT == 0
    }

    #[inline(always)]
    pub const fn age(self) -> u32 {
        (self.0 >> Self::AGE_SHIFT) as u32 & MAX_AGE
    }

    #[inline(always)]
    pub const fn with_state(self, state: State) -> Self {
        Self(self.0 & !(7 << Self::STATE_SHIFT) | (state as u64) << Self::STATE_SHIFT)
    }

    #[inline(always)]
    pub const fn with_age(self, age: u32) -> Self {
        let cleared = self.0 & !((MAX_AGE as u64) << Self::AGE_SHIFT);
        Self(cleared | ((age & MAX_AGE) as u64) << Self::AGE_SHIFT)
    }
}

/// A flow's age counts the sweeps since its last packet: each one up to this, then one in
/// [`SLOW_STEP`]. A packet only clears it, so forwarding reads no clock.
pub const EXACT_AGE: u32 = 2048;
pub const SLOW_STEP: u32 = 256;
pub const MAX_AGE: u32 = 4095;

pub const HALF_OPEN_AGE: u32 = 15;
pub const LEAVING_AGE: u32 = 30;
pub const CLOSED_AGE: u32 = 5;

pub const fn age_of(seconds: u64) -> u32 {
    if seconds <= EXACT_AGE as u64 {
        return seconds as u32;
    }
    let age = EXACT_AGE as u64 + (seconds - EXACT_AGE as u64).div_ceil(SLOW_STEP as u64);
    if age < MAX_AGE as u64 { age as u32 } else { MAX_AGE - 1 }
}

pub const fn seconds_of(age: u32) -> u64 {
    if age <= EXACT_AGE { age as u64 } else { (EXACT_AGE + (age - EXACT_AGE) * SLOW_STEP) as u64 }
}

/// `Record::started` counts these, on the monotonic clock.
pub const TICK_NANOS: u64 = 10_000_000;

/// `Record::interface` for a client on the balancer itself.
pub const LOCAL: u8 = 0xff;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Record {
    pub client: Addr,
    /// The MAC that the client's packets come from, with the VLAN in the top two bytes.
    pub last_hop: u64,
    pub ports: Ports,
    /// Slots of the address table.
    pub vip: u16,
    pub nat_source: u16,
    pub nat_port: u16,
    /// A position in the list of interfaces.
    pub interface: u8,
    pub protocol: u8,
    pub cell: u32,
    pub started: u32,
    /// The client's initial sequence number, and once `answered` the backend's.
    pub sequence: u32,
    /// Once `answered` these are not needed, and hold [`Record::received`] instead.
    pub syn_options: SynOptions,
    pub answered: u8,
    /// How many backends were tried before this one.
    pub tries: u8,
    /// Buckets past its home.
    pub distance: u8,
    pub reserved: u8,
}

impl Record {
    /// In `answered`: `sequence` is just past the client's FIN.
    pub const CLIENT_FINISHED: u8 = 2;
    /// In `answered`: the flow was first seen after its SYN, so its backend is a guess.
    pub const GUESSED: u8 = 3;
    /// `received` may lag by this much, so that few replies write to the record.
    const RECEIVED_STEP: u32 = 1 << 14;
    /// How far past `received` a client's own reset may be.
    const RESET_WINDOW: u32 = 1 << 20;

    /// About how much of the client's stream a NAT flow's backend has acknowledged; 0 if unknown.
    #[inline(always)]
    fn received(&self) -> u32 {
        bytemuck::cast(self.syn_options)
    }

    #[inline(always)]
    pub fn set_received(&mut self, acknowledged: u32) {
        self.syn_options = bytemuck::cast(acknowledged);
    }

    #[inline(always)]
    pub fn follow_received(&mut self, acknowledged: u32) {
        if acknowledged.wrapping_sub(self.received()) >= Self::RECEIVED_STEP {
            self.set_received(acknowledged);
        }
    }

    /// Notes where both streams stood when the backend was guessed.
    #[inline(always)]
    pub fn guess(&mut self, sequence: u32, acknowledged: u32) {
        (self.sequence, self.answered) = (acknowledged, Self::GUESSED);
        self.set_received(sequence);
    }

    /// Whether the client has heard from its backend since the guess, or has sent more than it
    /// could without. A wrong guess ends with a reset that the direct modes never see.
    #[inline(always)]
    pub fn has_progressed(&self, sequence: u32, acknowledged: u32) -> bool {
        acknowledged != self.sequence
            || sequence.wrapping_sub(self.received()).cast_signed() > Self::RESET_WINDOW as i32
    }

    /// What a balancer acknowledges when it asks the client whether the connection lives, and so
    /// the sequence number of a reset in answer. Peers agree on it, and no outsider sees the port.
    #[inline(always)]
    pub fn question(&self) -> u32 {
        u32::from(self.nat_port) * 0x1_0001
    }

    /// Whether a reset with this sequence number can be from the client of a NAT flow.
    #[inline(always)]
    pub fn believes_reset(&self, sequence: u32) -> bool {
        if self.answered == 0 {
            // Any other answers a backend that has these ports in TIME_WAIT. That ends the wait, so
            // the client's next SYN must find the same port.
            return sequence == self.sequence.wrapping_add(1);
        }
        self.received() == 0
            || sequence == self.question()
            || sequence.wrapping_sub(self.received()) < Self::RESET_WINDOW
    }
}

/// Enough of a SYN to send it again to another backend.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SynOptions {
    pub mss: u16,
    /// One more than the shift, or 0 when the client offered none.
    pub window_scale: u8,
    pub selective_ack: u8,
}

/// A NAT cell leads from a reply's tuple to its flow. Cells come in pairs, one 64-bit map entry.
pub mod cell {
    /// The host itself uses this tuple; the rest of the cell says when it last did.
    pub const HOST: u32 = 1 << 31;
    /// A synced flow whose own cell, the other of the pair, was taken.
    pub const SPILLED: u32 = 1 << 30;
    /// Otherwise these bits hold one more than the flow's slot.
    pub const VALUE: u32 = SPILLED - 1;

    pub const fn count(buckets: u32) -> u32 {
        if buckets < 1 << 15 { 1 << 18 } else { buckets * 8 }
    }
}

const _: () = assert!(size_of::<Bucket>() == 64 && size_of::<Record>() == 56);
