//! The reverse-NAT table, which leads from a reply's tuple to its flow.

use super::index::Slot;

/// Names a flow's slot, or reserves a tuple for the host. Two make one 64-bit map value.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReverseNatEntry(pub u32);

impl ReverseNatEntry {
    pub const EMPTY: Self = Self(0);
    /// The host itself uses this tuple, and the value says until when.
    const HOST: u32 = 1 << 31;
    const SPILLED: u32 = 1 << 30;
    /// For a flow, one more than its slot.
    const VALUE: u32 = Self::SPILLED - 1;

    /// How many go with an index of `buckets`.
    pub const fn count(buckets: u32) -> u32 {
        if buckets < 1 << 15 { 1 << 18 } else { buckets * 8 }
    }

    #[inline(always)]
    pub const fn for_flow(slot: Slot) -> Self {
        Self(slot.0 + 1)
    }

    /// For a replica whose own place, the other of the pair, was taken.
    #[inline(always)]
    pub const fn for_spilled_flow(slot: Slot) -> Self {
        Self(Self::for_flow(slot).0 | Self::SPILLED)
    }

    #[inline(always)]
    pub const fn for_host(until: u32) -> Self {
        Self(Self::HOST | until)
    }

    #[inline(always)]
    pub fn slot(self) -> Option<Slot> {
        (self.0 != 0 && self.0 & Self::HOST == 0)
            .then(|| Slot((self.0 & Self::VALUE).wrapping_sub(1)))
    }

    #[inline(always)]
    pub const fn is_spilled(self) -> bool {
        self.0 & (Self::SPILLED | Self::HOST) == Self::SPILLED
    }

    /// When the host's reservation ends, if this is one.
    #[inline(always)]
    pub fn reserved_until(self) -> Option<u32> {
        (self.0 & Self::HOST != 0).then_some(self.0 & Self::VALUE)
    }
}
