//! Each backend's packets and bytes.
//!
//! A block of counters cannot be written without losing what its other backends count meanwhile.
//! So counters are never cleared, and a freed id's totals are kept to be subtracted.

use std::io;

use anyhow::{Context, Result};
use lb_common::backend::{IDS_A_BLOCK, Traffic, TrafficBlock};

use crate::sys::Map;
use crate::writes::Writes;

/// To a backend, and from it.
pub type BothWays = [Traffic; 2];

pub const PINS: [&str; 3] = ["traffic_in", "traffic_out", "traffic_spent"];

pub struct TrafficMaps {
    pub counted: [Map<u32, TrafficBlock>; 2],
    pub spent: Map<u32, BothWays>,
}

impl TrafficMaps {
    /// For each id below `count`, the traffic of the backend that has it now.
    pub fn read(&self, count: u32) -> io::Result<Vec<BothWays>> {
        let (mut totals, spent) = (self.totals(count)?, self.spent.range(0, count)?);
        for (total, spent) in totals.as_flattened_mut().iter_mut().zip(spent.as_flattened()) {
            total.packets = total.packets.saturating_sub(spent.packets);
            total.bytes = total.bytes.saturating_sub(spent.bytes);
        }
        Ok(totals)
    }

    /// Lets the next backends with these ids, which no flow holds, count from 0.
    pub fn write_off(&self, ids: &[u16], writes: &Writes) -> Result<()> {
        let count = ids.iter().max().map_or(0, |&last| u32::from(last) + 1);
        let totals = self.totals(count).context("cannot read a BPF map")?;
        ids.iter().try_for_each(|&id| writes.set(&self.spent, &id.into(), &totals[usize::from(id)]))
    }

    /// A block at a time, since each comes with a copy for every CPU.
    fn totals(&self, count: u32) -> io::Result<Vec<BothWays>> {
        let mut totals = vec![BothWays::default(); count as usize];
        for (block, totals) in (0..).zip(totals.chunks_mut(IDS_A_BLOCK as usize)) {
            for (way, map) in self.counted.iter().enumerate() {
                for copy in map.range(block, 1)? {
                    for (total, counted) in totals.iter_mut().zip(copy) {
                        total[way].packets += counted.packets;
                        total[way].bytes += counted.bytes;
                    }
                }
            }
        }
        Ok(totals)
    }
}
