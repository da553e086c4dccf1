//! BFD control packets (RFC 5880, section 4.1), without authentication.

use std::time::Duration;

const VERSION: u8 = 1;
const LENGTH: usize = 24;
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BfdState {
    AdminDown = 0,
    Down = 1,
    Init = 2,
    Up = 3,
}

impl BfdState {
    pub fn as_str(self) -> &'static str {
        ["admin_down", "down", "init", "up"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControlPacket {
    pub diagnostic: u8,
    pub state: BfdState,
    pub poll: bool,
    pub is_final: bool,
    pub demand: bool,
    pub multiplier: u8,
    pub my_discriminator: u32,
    pub your_discriminator: u32,
    pub desired_tx: Duration,
    pub required_rx: Duration,
}

impl ControlPacket {
    pub fn encode(&self) -> Vec<u8> {
        let flag = |set, bit| if set { bit } else { 0 };
        let flags = flag(self.poll, POLL) | flag(self.is_final, FINAL) | flag(self.demand, DEMAND);
        let micros = |interval: Duration| u32::try_from(interval.as_micros()).unwrap_or(u32::MAX);
        let no_echo = 0;
        let words = [
            self.my_discriminator,
            self.your_discriminator,
            micros(self.desired_tx),
            micros(self.required_rx),
            no_echo,
        ];
        let head = [
            VERSION << 5 | self.diagnostic,
            (self.state as u8) << 6 | flags,
            self.multiplier,
            LENGTH as u8,
        ];
        head.into_iter().chain(words.into_iter().flat_map(u32::to_be_bytes)).collect()
    }

    /// `None` for what section 6.8.6 says to discard.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let &[[first, flags, multiplier, length], mine, yours, tx, rx, _, ..] =
            bytes.as_chunks::<4>().0
        else {
            return None;
        };
        let micros = |word| Duration::from_micros(u32::from_be_bytes(word).into());
        let control = Self {
            diagnostic: first & 0x1f,
            state: [BfdState::AdminDown, BfdState::Down, BfdState::Init, BfdState::Up]
                [usize::from(flags >> 6)],
            poll: flags & POLL != 0,
            is_final: flags & FINAL != 0,
            demand: flags & DEMAND != 0,
            multiplier,
            my_discriminator: u32::from_be_bytes(mine),
            your_discriminator: u32::from_be_bytes(yours),
            desired_tx: micros(tx),
            required_rx: micros(rx),
        };
        let valid = first >> 5 == VERSION
            && (LENGTH..=bytes.len()).contains(&length.into())
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && multiplier != 0
            && control.my_discriminator != 0
            && (control.your_discriminator != 0
                || matches!(control.state, BfdState::Down | BfdState::AdminDown));
        valid.then_some(control)
    }
}
