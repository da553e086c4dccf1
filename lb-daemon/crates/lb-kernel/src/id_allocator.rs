//! Who has which backend id and address slot. It mirrors two pinned maps, is changed only after a
//! write has succeeded, and is read back from them by the next daemon.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lb_common::address::{ADDRESS_MAX_DISTANCE, ADDRESS_SLOTS, Addr, VACATED};
use lb_common::backend::{BACKEND_IDS, BackendEntry, BackendLoad};

use crate::pins::{StateMaps, random};
use crate::record;
use crate::writes::Writes;
use lb_core::backends::BackendKey;

/// An id waits this long after its last use, for packets and events that still hold it.
const QUARANTINE: Duration = Duration::from_secs(2);

pub struct Entry {
    pub key: BackendKey,
    pub record: BackendEntry,
    /// For the log and `flows`. An adopted backend that is no longer listed has none.
    pub names: Option<(String, String)>,
    unused_since: Option<Instant>,
}

#[derive(Default)]
pub struct Ledger {
    pub backends: BTreeMap<u16, Entry>,
    pub ids: HashMap<BackendKey, u16>,
    pub slots: HashMap<IpAddr, u16>,
    addresses: Vec<Addr>,
    /// No id below this is free.
    first_free: u16,
}

impl Ledger {
    pub fn read(maps: &StateMaps) -> Result<Self> {
        const BATCH: u32 = 1024;
        let mut ledger = Self {
            addresses: maps.addresses.range(0, ADDRESS_SLOTS)?,
            first_free: 1,
            ..Self::default()
        };
        let in_use = |&(_, address): &(u16, &Addr)| *address != Addr::NONE && *address != VACATED;
        ledger.slots = (0..)
            .zip(&ledger.addresses)
            .filter(in_use)
            .map(|(slot, &address)| (address.into(), slot))
            .collect();
        for first in (0..BACKEND_IDS).step_by(BATCH as usize) {
            for (id, record) in (first..).zip(maps.backends.range(first, BATCH)?) {
                if let Some(key) = record::key_of(&record) {
                    ledger.note(id as u16, key, record);
                }
            }
        }
        Ok(ledger)
    }

    fn note(&mut self, id: u16, key: BackendKey, record: BackendEntry) {
        self.ids.insert(key, id);
        self.backends
            .entry(id)
            .or_insert(Entry { key, record, names: None, unused_since: None })
            .record = record;
    }

    pub fn entry(&self, key: &BackendKey) -> Option<&Entry> {
        self.backends.get(self.ids.get(key)?)
    }

    pub fn address_at(&self, slot: u16) -> IpAddr {
        self.addresses.get(usize::from(slot)).copied().unwrap_or_default().into()
    }

    /// Writes a backend's record unless it is there, and returns its id.
    pub fn write(
        &mut self,
        key: BackendKey,
        record: BackendEntry,
        maps: &StateMaps,
        writes: &Writes,
    ) -> Result<u16> {
        let id = match self.ids.get(&key) {
            Some(id) if self.backends[id].record == record => return Ok(*id),
            Some(id) => *id,
            None => {
                let free = (self.first_free..BACKEND_IDS as u16)
                    .find(|id| !self.backends.contains_key(id));
                self.first_free = free
                    .with_context(|| format!("all {} backend ids are in use", BACKEND_IDS - 1))?;
                let id = u32::from(self.first_free);
                // A backend may remember the ports of an earlier balancer, so start anywhere.
                writes.set(
                    &maps.loads,
                    &id,
                    &BackendLoad { port_cursor: random::<u32>().into(), ..BackendLoad::default() },
                )?;
                self.first_free
            }
        };
        writes.set(&maps.backends, &id.into(), &record)?;
        self.note(id, key, record);
        Ok(id)
    }

    /// Frees the ids of backends that are not `listed` and that no flow has held for a while.
    /// Returns whether any is left to free later.
    pub fn collect(
        &mut self,
        listed: impl Fn(&BackendKey) -> bool,
        maps: &StateMaps,
        writes: &Writes,
    ) -> Result<bool> {
        let (now, mut free, mut waiting) = (Instant::now(), Vec::new(), false);
        for (&id, entry) in &mut self.backends {
            let retired = !listed(&entry.key);
            waiting |= retired;
            let load = || maps.loads.get(&id.into()).context("cannot read a BPF map");
            if !retired || load()?.entries() != 0 {
                entry.unused_since = None;
            } else if now >= *entry.unused_since.get_or_insert(now) + QUARANTINE {
                free.push(id);
            }
        }
        maps.traffic.write_off(&free, writes)?;
        for id in free {
            writes.set(&maps.backends, &id.into(), &BackendEntry::default())?;
            if let Some(entry) = self.backends.remove(&id) {
                self.ids.remove(&entry.key);
            }
            self.first_free = self.first_free.min(id);
        }
        Ok(waiting)
    }

    pub fn claim_slot(&mut self, address: IpAddr, maps: &StateMaps, writes: &Writes) -> Result<()> {
        if self.slots.contains_key(&address) {
            return Ok(());
        }
        let value = Addr::from(address);
        let mut near = (0..ADDRESS_MAX_DISTANCE).map(|step| (value.home() + step) % ADDRESS_SLOTS);
        let slot =
            near.find(|&slot| [Addr::NONE, VACATED].contains(&self.addresses[slot as usize]));
        let slot = slot.with_context(|| format!("the address table has no room for {address}"))?;
        writes.set(&maps.addresses, &slot, &value)?;
        self.addresses[slot as usize] = value;
        self.slots.insert(address, slot as u16);
        Ok(())
    }

    /// Frees the slots of addresses that are not `kept`, whose flows must be gone.
    pub fn vacate_slots(
        &mut self,
        kept: impl Fn(&IpAddr) -> bool,
        maps: &StateMaps,
        writes: &Writes,
    ) -> Result<()> {
        let gone: Vec<_> = self
            .slots
            .iter()
            .filter(|(address, _)| !kept(address))
            .map(|(&address, &slot)| (address, slot))
            .collect();
        for (address, slot) in gone {
            let ends_run =
                self.addresses[(usize::from(slot) + 1) % ADDRESS_SLOTS as usize] == Addr::NONE;
            let value = if ends_run { Addr::NONE } else { VACATED };
            writes.set(&maps.addresses, &slot.into(), &value)?;
            self.addresses[usize::from(slot)] = value;
            self.slots.remove(&address);
        }
        Ok(())
    }
}
