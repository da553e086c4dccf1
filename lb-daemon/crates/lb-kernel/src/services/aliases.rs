//! Backend aliases. The fast path reads one entry for all the ids that forward alike, so that many
//! services in front of the same servers keep few entries in the cache.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use lb_common::service::BackendAliases;
use lb_core::backends::Destination;

use crate::maps::{CountedMaps, MapWrite};

pub struct Aliases {
    /// The id whose entry is read, and all the ids of the group.
    groups: HashMap<Destination, (u16, BTreeSet<u16>)>,
    table: Table,
}

struct Table {
    aliases: Box<BackendAliases>,
    is_unwritten: bool,
}

impl Table {
    fn set(&mut self, id: u16, alias: u16) {
        let old = std::mem::replace(&mut self.aliases[usize::from(id)], alias.into());
        self.is_unwritten |= old != u32::from(alias);
    }
}

impl Aliases {
    pub fn new() -> Self {
        let mut table = Table { aliases: bytemuck::zeroed_box(), is_unwritten: false };
        (0..).zip(table.aliases.iter_mut()).for_each(|(id, alias)| *alias = id);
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
        if self.table.is_unwritten {
            maps.write(MapWrite::Aliases(&self.table.aliases))?;
            self.table.is_unwritten = false;
        }
        Ok(())
    }
}
