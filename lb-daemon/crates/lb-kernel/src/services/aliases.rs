//! Backend aliases. The fast path reads one entry for all the ids that forward alike, so that many
//! services in front of the same servers keep few entries in the cache.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use lb_common::backend::{ALIASES_A_BLOCK, AliasBlock, BACKEND_IDS};
use lb_core::backends::Destination;

use crate::maps::{CountedMaps, MapWrite};

pub struct Aliases {
    /// The id whose entry is read, and all the ids of the group.
    groups: HashMap<Destination, (u16, BTreeSet<u16>)>,
    table: Table,
}

struct Table {
    aliases: Vec<u32>,
    unwritten: BTreeSet<u32>,
}

impl Table {
    fn set(&mut self, id: u16, alias: u16) {
        if std::mem::replace(&mut self.aliases[usize::from(id)], alias.into()) != u32::from(alias) {
            self.unwritten.insert(u32::from(id) / ALIASES_A_BLOCK);
        }
    }
}

impl Aliases {
    pub fn new() -> Self {
        let table = Table { aliases: (0..BACKEND_IDS).collect(), unwritten: BTreeSet::new() };
        Self { groups: HashMap::new(), table }
    }

    pub fn join(&mut self, id: u16, destination: Destination) {
        let (alias, ids) = self.groups.entry(destination).or_insert((id, BTreeSet::new()));
        ids.insert(id);
        self.table.set(id, *alias);
    }

    pub fn leave(&mut self, id: u16, destination: Destination) {
        let Some((alias, ids)) = self.groups.get_mut(&destination) else { return };
        ids.remove(&id);
        self.table.set(id, id);
        match ids.last() {
            None => drop(self.groups.remove(&destination)),
            // Services leave in the order of their ids, so the last is the least likely to go next.
            Some(&last) if *alias == id => {
                *alias = last;
                ids.iter().for_each(|&other| self.table.set(other, last));
            }
            Some(_) => {}
        }
    }

    pub fn flush(&mut self, maps: &mut CountedMaps) -> Result<()> {
        let blocks: &[AliasBlock] = bytemuck::cast_slice(&self.table.aliases);
        while let Some(&block) = self.table.unwritten.first() {
            maps.write(MapWrite::Aliases { block, aliases: &blocks[block as usize] })?;
            self.table.unwritten.remove(&block);
        }
        Ok(())
    }
}
