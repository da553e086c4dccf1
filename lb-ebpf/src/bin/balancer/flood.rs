//! Tells a SYN flood from a busy day: in a flood, handshakes begin and do not finish.

use bytemuck::{Pod, Zeroable};
use lb_ebpf::machine::{Entries, nanoseconds};

use crate::maps::PACE;

/// Unfinished handshakes on one CPU in about a second.
const LIMIT: u32 = 4096;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pace {
    second: u32,
    unfinished: u32,
    /// A bit for each backend, by its id's low bits, whose last search for a NAT port failed.
    pub out_of_ports: u64,
}

#[inline(always)]
fn second() -> u32 {
    (nanoseconds() >> 30) as u32
}

#[inline(always)]
pub fn is_on() -> bool {
    PACE.entry(0).is_some_and(|pace| pace.unfinished > LIMIT && pace.second == second())
}

#[inline(always)]
pub fn handshake_began() {
    let now = second();
    if let Some(pace) = PACE.entry(0) {
        let unfinished = if pace.second == now { pace.unfinished } else { 0 };
        (pace.second, pace.unfinished) = (now, unfinished + 1);
    }
}

#[inline(always)]
pub fn handshake_finished() {
    if let Some(pace) = PACE.entry(0) {
        pace.unfinished = pace.unfinished.saturating_sub(1);
    }
}
