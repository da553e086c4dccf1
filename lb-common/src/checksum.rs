//! One's-complement arithmetic (RFC 1071, RFC 1624), on words as they lie in memory.

use crate::address::Addr;

/// A sum whose carries have not been folded in yet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(pub u64);

impl Sum {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub const fn plus(self, word: u32) -> Self {
        Self(self.0 + word as u64)
    }

    #[inline(always)]
    pub const fn minus(self, word: u32) -> Self {
        self.plus(!word)
    }

    #[inline(always)]
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    pub const fn plus_wide(self, words: u64) -> Self {
        self.plus(words as u32).plus((words >> 32) as u32)
    }

    #[inline(always)]
    pub const fn plus_address(self, address: &Addr, v4: bool) -> Self {
        if v4 {
            self.plus(address.v4())
        } else {
            self.plus_wide(address.high).plus_wide(address.low)
        }
    }

    #[inline(always)]
    pub const fn minus_address(self, address: &Addr, v4: bool) -> Self {
        self.plus_address(&Addr { high: !address.high, low: !address.low }, v4)
    }

    /// Adds what a pseudo-header holds beside its addresses.
    #[inline(always)]
    pub const fn plus_protocol_and_length(self, protocol: u8, length: u32) -> Self {
        self.plus((protocol as u32) << 8).plus((length as u16).to_be() as u32)
    }

    /// The sum in 16 bits. It must be below 2^47, which 32,768 words cannot pass.
    #[inline(always)]
    pub const fn fold(self) -> u16 {
        let short = (self.0 & 0xffff) as u32 + (self.0 >> 16) as u32;
        (short.wrapping_add(short.rotate_left(16)) >> 16) as u16
    }

    #[inline(always)]
    pub const fn checksum(self) -> u16 {
        !self.fold()
    }

    /// The checksum that follows `old` when the data changes by this sum.
    #[inline(always)]
    pub const fn update(self, old: u16) -> u16 {
        self.plus(!old as u32).checksum()
    }
}

/// UDP keeps 0 for "no checksum".
#[inline(always)]
pub const fn for_udp(checksum: u16) -> u16 {
    if checksum == 0 { 0xffff } else { checksum }
}
