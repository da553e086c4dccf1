//! The programs' global data. The loader clears it, so loads cannot share it as they do the maps.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use lb_common::service::FastPathTables;

use crate::sys::Map;

pub type GlobalsMap = Map<u32, FastPathTables>;

pub struct Globals(Mutex<Copies>);

struct Copies {
    tables: Box<FastPathTables>,
    loads: Vec<Weak<GlobalsMap>>,
}

impl Globals {
    pub fn new() -> Self {
        let mut tables: Box<FastPathTables> = bytemuck::zeroed_box();
        (0..).zip(&mut tables.aliases).for_each(|(id, alias)| *alias = id);
        Self(Mutex::new(Copies { tables, loads: Vec::new() }))
    }

    /// Fills the map of a new load, and keeps it true for as long as the result is held.
    pub fn add_load(&self, map: GlobalsMap) -> io::Result<Arc<GlobalsMap>> {
        let (mut copies, map) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), Arc::new(map));
        map.set(&0, &copies.tables)?;
        copies.loads.retain(|load| load.strong_count() > 0);
        copies.loads.push(Arc::downgrade(&map));
        Ok(map)
    }

    pub fn update(&self, change: impl FnOnce(&mut FastPathTables)) -> io::Result<()> {
        let mut copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut copies.tables);
        let mut loads = copies.loads.iter().filter_map(Weak::upgrade);
        loads.try_for_each(|map| map.set(&0, &copies.tables))
    }
}
