//! Each backend's packets and bytes.
//!
//! A block of counters cannot be written without losing what its other backends count meanwhile.
//! So counters are never cleared, and a freed id's totals are kept to be subtracted.

use std::io;

use anyhow::Result;
use lb_common::backend::{BLOCKS_A_BANK, IDS_A_BANK, IDS_A_BLOCK, Traffic, TrafficBlock};

use super::banked::Banked;
use crate::pins::Pins;
use crate::sys::MapShape;

/// To a backend, and from it.
pub type BothWays = [Traffic; 2];

pub struct TrafficMaps {
    counted: [Banked<TrafficBlock>; 2],
    spent: Banked<BothWays>,
}

impl TrafficMaps {
    pub fn open(pins: &mut Pins) -> Result<Self> {
        let blocks = MapShape::per_cpu_array(BLOCKS_A_BANK);
        let counted = [
            Banked::open(pins, ["traffic_in", "traffic_in_high"], blocks)?,
            Banked::open(pins, ["traffic_out", "traffic_out_high"], blocks)?,
        ];
        let names = ["traffic_spent", "traffic_spent_high"];
        Ok(Self { counted, spent: Banked::open(pins, names, MapShape::array(IDS_A_BANK))? })
    }

    /// For each id of a block, the traffic of the backend that has it now.
    pub fn read(&self, block: u32) -> io::Result<Vec<BothWays>> {
        let (mut totals, spent) =
            (self.totals(block)?, self.spent.range(block * IDS_A_BLOCK, IDS_A_BLOCK)?);
        for (total, spent) in totals.as_flattened_mut().iter_mut().zip(spent.as_flattened()) {
            total.packets = total.packets.saturating_sub(spent.packets);
            total.bytes = total.bytes.saturating_sub(spent.bytes);
        }
        Ok(totals)
    }

    /// `ids` are of one block, and no flow holds them.
    pub fn reset(&self, ids: &[u16]) -> io::Result<()> {
        let Some(&first) = ids.first() else { return Ok(()) };
        let totals = self.totals(u32::from(first) / IDS_A_BLOCK)?;
        let mut ids = ids.iter().copied().map(u32::from);
        ids.try_for_each(|id| self.spent.set(id, &totals[(id % IDS_A_BLOCK) as usize]))
    }

    /// One block at a time, since each comes with a copy for every CPU.
    fn totals(&self, block: u32) -> io::Result<Vec<BothWays>> {
        let mut totals = vec![BothWays::default(); IDS_A_BLOCK as usize];
        for (direction, map) in self.counted.iter().enumerate() {
            for copy in map.range(block, 1)? {
                for (total, counted) in totals.iter_mut().zip(copy) {
                    total[direction].packets += counted.packets;
                    total[direction].bytes += counted.bytes;
                }
            }
        }
        Ok(totals)
    }
}
