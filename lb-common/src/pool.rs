//! A pool in the heap: a header, the ids of its backends, and for round robin one cycle of ids.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::address::Tuple;
use crate::hash;
use crate::heap::{Heap, Line, WORDS_A_LINE};

/// How a pool selects the backend for a new connection.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Hash = 0,
    Source = 1,
    RoundRobin = 2,
    LeastConn = 3,
}

/// The slots of a Maglev table. A prime, as Maglev requires.
pub const RING_SIZE: u32 = 65537;
pub const MAX_ENDPOINTS: usize = 4096;
pub const MAX_SCHEDULE: usize = 16384;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct PoolFlags(u8);

bitflags! {
    impl PoolFlags: u8 {
        const NAT = 1;
        /// The hash alone says where a connection goes, so a SYN needs no entry.
        const STATELESS = 2;
        /// Only the MACs change, so nothing else shows that a packet has been balanced.
        const SWITCHED = 4;
        /// The backends are a cluster's nodes, whose rules match the VIP, so nothing gets NAT.
        const KEEPS_VIP = 8;
        /// This host is such a node too.
        const ON_NODE = 16;
        /// It is empty only until the first checks are in.
        const AWAITS_CHECKS = 32;
        /// It has no backend, as the daemon's proxy takes new connections.
        const PROXIED = 64;
    }
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Pool {
    /// An [`Algorithm`].
    pub algorithm: u8,
    pub flags: PoolFlags,
    /// The width of a slot of the Maglev table: a power of two up to 16, or 0 for no table.
    pub ring_bits: u16,
    /// The backends that take new connections.
    pub endpoint_count: u32,
    pub schedule_len: u32,
    /// The line of the Maglev table. Its slots hold positions and not ids, so pools can share it.
    pub ring: u32,
    /// The rest of the header's line, so that a small pool needs no other.
    pub first_words: [u16; 24],
}

pub const HEADER_WORDS: usize = core::mem::offset_of!(Pool, first_words) / size_of::<u16>();

/// In each method, `at` is the pool's own line. A backend id of 0 is none.
impl Pool {
    #[inline(always)]
    pub fn read(heap: &impl Heap, at: u32) -> Option<&Self> {
        heap.line(at).map(bytemuck::cast_ref::<Line, Self>)
    }

    #[inline(always)]
    pub const fn uses(&self, algorithm: Algorithm) -> bool {
        self.algorithm == algorithm as u8
    }

    #[inline(always)]
    pub fn endpoint(&self, heap: &impl Heap, at: u32, position: u32) -> u32 {
        let index = position.wrapping_add(HEADER_WORDS as u32);
        if index < WORDS_A_LINE {
            heap.word_in(bytemuck::cast_ref(self), index)
        } else {
            heap.word(at, index)
        }
    }

    /// The backend whose turn it is in weighted round robin.
    #[inline(always)]
    pub fn scheduled(&self, heap: &impl Heap, at: u32, turn: u64) -> u32 {
        let Some(place) = turn.checked_rem(self.schedule_len.into()) else { return 0 };
        self.endpoint(heap, at, self.endpoint_count.wrapping_add(place as u32))
    }

    #[inline(always)]
    pub const fn ring(&self, at: u32) -> Ring {
        Ring {
            table: self.ring,
            bits: self.ring_bits as u32,
            pool: at,
            by_source: self.uses(Algorithm::Source) as u32,
        }
    }
}

/// All that a pool's Maglev choice follows from.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Ring {
    table: u32,
    bits: u32,
    pub pool: u32,
    by_source: u32,
}

impl Ring {
    /// The id of the backend, which every balancer chooses alike.
    #[inline(always)]
    pub fn choose(&self, heap: &impl Heap, tuple: &Tuple, v4: bool) -> u32 {
        heap.word(self.pool, self.word_at(heap, self.hash(tuple, v4)))
    }

    #[inline(always)]
    pub fn hash(&self, tuple: &Tuple, v4: bool) -> u32 {
        if self.by_source != 0 { hash::source(&tuple.source) } else { hash::balance(tuple, v4) }
    }

    /// Which word of the pool has the id for `hash`.
    #[inline(always)]
    pub fn word_at(&self, heap: &impl Heap, hash: u32) -> u32 {
        let bit = hash::scale(hash, RING_SIZE).wrapping_mul(self.bits);
        let word = heap.word(self.table, bit / u16::BITS) >> (bit % u16::BITS);
        (word & !u32::MAX.wrapping_shl(self.bits)).wrapping_add(HEADER_WORDS as u32)
    }
}
