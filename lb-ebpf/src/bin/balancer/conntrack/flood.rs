//! Tells a SYN flood from a busy day: in a flood, handshakes begin and do not finish.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use bytemuck::{Pod, Zeroable};
use lb_ebpf::machine::{Entries, jiffies};

use crate::maps::settings;

/// Unfinished handshakes on one CPU in about a second.
const LIMIT: u32 = 4096;

#[map(name = "pressure")]
static PRESSURE: PerCpuArray<Pressure> = PerCpuArray::with_max_entries(1, 0);

/// The strain that new connections put on one CPU.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pressure {
    second: u32,
    unfinished: u32,
    /// A bit for each backend, by its id's low bits, whose last search for a NAT port failed.
    pub out_of_ports: u64,
}

#[inline(always)]
pub fn pressure() -> Option<&'static mut Pressure> {
    PRESSURE.entry(0)
}

#[inline(always)]
fn second() -> u32 {
    (jiffies().wrapping_mul(settings().jiffy_nanos) >> 30) as u32
}

#[inline(always)]
pub fn is_on() -> bool {
    pressure().is_some_and(|pressure| pressure.unfinished > LIMIT && pressure.second == second())
}

#[inline(always)]
pub fn handshake_began() {
    let now = second();
    if let Some(pressure) = pressure() {
        let unfinished = if pressure.second == now { pressure.unfinished } else { 0 };
        (pressure.second, pressure.unfinished) = (now, unfinished + 1);
    }
}

#[inline(always)]
pub fn handshake_finished() {
    if let Some(pressure) = pressure() {
        pressure.unfinished = pressure.unfinished.saturating_sub(1);
    }
}
