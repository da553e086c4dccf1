//! The open-addressed table in which a packet's destination finds its slot.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use lb_common::address::{ADDRESS_INDEX_SIZE, Addr, AddressIndexEntry, VACATED};

use crate::maps::{CountedMaps, MapWrite};

/// The positions that are not empty.
#[derive(Default)]
pub struct AddressIndex(HashMap<u32, AddressIndexEntry>);

impl AddressIndex {
    fn position_of(&self, address: Addr) -> Option<u32> {
        let probed = address.probe_sequence().map_while(|at| Some((at, self.0.get(&at)?.address)));
        probed.into_iter().find(|&(_, found)| found == address).map(|(at, _)| at)
    }

    fn write(
        &mut self,
        position: u32,
        entry: AddressIndexEntry,
        maps: &mut CountedMaps,
    ) -> Result<()> {
        maps.write(MapWrite::AddressIndex { position, entry: &entry })?;
        if entry.address == Addr::NONE {
            self.0.remove(&position);
        } else {
            self.0.insert(position, entry);
        }
        Ok(())
    }

    pub fn insert(&mut self, address: IpAddr, slot: u16, maps: &mut CountedMaps) -> Result<()> {
        let entry =
            AddressIndexEntry { slot_plus_one: u64::from(slot) + 1, address: address.into() };
        if self.position_of(entry.address).is_some() {
            return Ok(());
        }
        let is_free = |at: &u32| self.0.get(at).is_none_or(|found| found.address == VACATED);
        let position = entry.address.probe_sequence().find(is_free);
        let position =
            position.with_context(|| format!("the address table has no room for {address}"))?;
        self.write(position, entry, maps)
    }

    pub fn remove(&mut self, address: IpAddr, maps: &mut CountedMaps) -> Result<()> {
        let Some(mut position) = self.position_of(address.into()) else { return Ok(()) };
        self.write(position, AddressIndexEntry { slot_plus_one: 0, address: VACATED }, maps)?;
        // No search needs to go past the end of a run.
        while !self.0.contains_key(&((position + 1) % ADDRESS_INDEX_SIZE))
            && self.0.get(&position).is_some_and(|entry| entry.address == VACATED)
        {
            self.write(position, AddressIndexEntry::default(), maps)?;
            position = position.wrapping_sub(1) % ADDRESS_INDEX_SIZE;
        }
        Ok(())
    }
}
