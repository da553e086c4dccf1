//! Makes the kernel hold the plan: maps, programs and their hooks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use lb_common::backend::BackendFlags;
use lb_common::service::PoolCounts;
use tokio::sync::mpsc;

use crate::conntrack::ack_probe::Nudger;
use crate::conntrack::gc::{Keeper, Notice};
use crate::conntrack::table::Table;
use crate::generation::{self, Generation};
use crate::hooks::{self, Hooks};
use crate::id_allocator::{Entry, Ledger};
use crate::pins::{self, Pins};
use crate::record::{self, Loopback};
use lb_core::backends::BackendKey;
use lb_core::desired::Plan;
use lb_core::desired::layout::Layout;
use lb_core::desired::terms::Health;
use lb_core::flow::FlowEvents;
use lb_core::model::Config;
use lb_core::topology::{Host, Reach, Way};
use rtnetlink::Handle;
pub struct Datapath {
    pins: Pins,
    pub table: Arc<Table>,
    hooks: Hooks,
    generation: Option<Generation>,
    keeper: Option<Keeper>,
    /// What the pools of earlier generations counted.
    earlier_counts: HashMap<String, PoolCounts>,
    hooks_are_right: bool,
    /// Some id or slot is waiting to be freed.
    pub has_leftovers: bool,
}

impl Datapath {
    /// Opens or makes the pinned maps. Whatever is attached goes on as it is until [`Self::apply`].
    pub fn open(pin_dir: &Path, max_flows: u32, host: &Host) -> Result<Self> {
        crate::features::require()?;
        let mut pins = Pins::open(pin_dir, max_flows)?;
        let opened = generation::create_maps(&pins)
            .and_then(|()| pins.hold_all())
            .and_then(|()| pins.maps())
            .and_then(|maps| Ok((Ledger::read(&maps)?, maps, Nudger::open()?)));
        let (ledger, maps, nudger) = opened.inspect_err(|_| {
            if !pins.adopted {
                let _ = pins.remove();
            }
        })?;
        Ok(Self {
            hooks: Hooks::adopt(&pins, host),
            pins,
            table: Arc::new(Table::new(maps, ledger, nudger)),
            generation: None,
            keeper: None,
            earlier_counts: HashMap::new(),
            hooks_are_right: false,
            has_leftovers: false,
        })
    }

    pub fn start_keeper(&mut self, feed: Box<dyn FlowEvents>) -> Result<mpsc::Receiver<Notice>> {
        let (keeper, notices) =
            Keeper::start(self.table.clone(), &self.pins.path(pins::EVENTS), feed)?;
        self.keeper = Some(keeper);
        Ok(notices)
    }

    /// Passes on the last events, and ages no more flows.
    pub fn stop_keeper(&mut self) {
        self.keeper = None;
    }

    pub fn was_adopted(&self) -> bool {
        self.pins.adopted
    }

    /// A warning if the table, whose size is fixed while it holds connections, has another one.
    pub fn size_warning(&self, max_flows: u32) -> Option<String> {
        let differs = pins::buckets_for(max_flows) != self.pins.meta.buckets;
        differs.then(|| {
            "max_flows has changed, and takes effect after the next full stop and start".into()
        })
    }

    /// Every backend that has an id, with its stored health and way.
    pub fn known_backends(&self) -> HashMap<BackendKey, (Health, Option<Way>)> {
        let inner = self.table.lock();
        let stored = |entry: &Entry| {
            (entry.key, (record::terms_of(&entry.record).health, record::way_of(&entry.record)))
        };
        inner.ledger.backends.values().map(stored).collect()
    }

    /// The backends whose flows the sweep removes.
    pub fn cut_backends(&self) -> HashSet<BackendKey> {
        let inner = self.table.lock();
        let entries = inner.ledger.backends.values();
        entries
            .filter(|entry| entry.record.flags.contains(BackendFlags::KILL_CONNECTIONS))
            .map(|entry| entry.key)
            .collect()
    }

    /// Fails unless every listed interface could be used.
    pub fn check_interfaces(&self, config: &Config, host: &Host) -> Result<()> {
        config.interfaces.iter().try_for_each(|name| self.hooks.usable(host, name).map(drop))
    }

    /// `native`, `generic` or `None`.
    pub fn xdp_mode(&self, ifindex: u32) -> Option<&'static str> {
        self.hooks.mode(ifindex).map(hooks::mode_name)
    }

    pub fn service_counts(&self) -> HashMap<String, PoolCounts> {
        let mut counts = self.earlier_counts.clone();
        if let Some(generation) = &self.generation {
            generation.add_counts(&mut counts);
        }
        counts
    }

    pub fn name_backends(&self, names: impl Iterator<Item = (BackendKey, (String, String))>) {
        let ledger = &mut self.table.lock().ledger;
        for (key, names) in names {
            if let Some(entry) = ledger.ids.get(&key).and_then(|id| ledger.backends.get_mut(id)) {
                entry.names = Some(names);
            }
        }
    }

    /// Writes what differs from the plan: backends, then pools, and last the switch to a new program.
    pub fn apply(
        &mut self,
        plan: &Plan,
        config: &Arc<Config>,
        host: &Host,
        reaches: &HashMap<IpAddr, Reach>,
    ) -> Result<()> {
        let table = self.table.clone();
        let (maps, writes) = (&table.maps, &table.writes);
        let sources: BTreeSet<_> =
            reaches.values().filter_map(|reach| Some(reach.way?.source)).collect();
        let layout = Layout::new(config, host, &sources);
        let loopback = Loopback {
            ifindex: layout.loopback,
            handover_mac: generation::handover_mac(&self.pins.meta),
        };

        let mut inner = table.lock();
        let ledger = &mut inner.ledger;
        layout.roles.keys().try_for_each(|&address| ledger.claim_slot(address, maps, writes))?;
        let unlisted =
            ledger.backends.values().filter(|entry| !plan.backends.contains_key(&entry.key));
        let retired: Vec<_> =
            unlisted.map(|entry| (entry.key, record::terms_of(&entry.record).retired())).collect();
        let mut records: Vec<_> = plan
            .backends
            .iter()
            .map(|(&key, &terms)| (key, terms))
            .chain(retired)
            .map(|(key, terms)| {
                let way = reaches.get(&key.address).and_then(|reach| reach.way);
                (
                    key,
                    record::encode(
                        &key,
                        &terms,
                        way,
                        way.map_or(0, |way| ledger.slots[&way.source]),
                        loopback,
                    ),
                )
            })
            .collect();
        let hosts: HashSet<IpAddr> = records.iter().map(|(key, _)| key.address).collect();
        records
            .retain(|(key, record)| ledger.entry(key).is_none_or(|entry| entry.record != *record));
        // A backend that is leaving goes on until its pools have others, so there is never none.
        let (leaving, staying): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|(key, record)| {
                record.weight == 0
                    && ledger.entry(key).is_some_and(|entry| entry.record.weight != 0)
            });
        let cuts = leaving
            .iter()
            .chain(&staying)
            .any(|(_, record)| record.flags.contains(BackendFlags::KILL_CONNECTIONS));
        staying
            .into_iter()
            .try_for_each(|(key, record)| ledger.write(key, record, maps, writes).map(drop))?;
        let ids: Vec<Vec<_>> = plan
            .pools
            .iter()
            .map(|pool| pool.members.iter().map(|(key, _)| ledger.ids[key]).collect())
            .collect();
        let stand_ins = plan
            .stand_ins
            .iter()
            .map(|(key, other)| (ledger.ids[key], ledger.ids[other]))
            .collect();
        let current = self.generation.as_mut().filter(|generation| generation.layout == layout);
        let slots = if current.is_some() { HashMap::new() } else { ledger.slots.clone() };
        drop(inner);

        let mut fresh = None;
        let generation = match current {
            Some(generation) => generation,
            None => fresh.insert(Generation::load(&mut self.pins, layout, &slots, writes)?),
        };
        for (position, (pool, ids)) in plan.pools.iter().zip(ids).enumerate() {
            generation.write_pool(position, pool, ids, writes)?;
        }
        generation.write_hosts(&hosts, writes)?;
        // Before `collect`, so that no id is freed while it stands in for another.
        generation.write_stand_ins(stand_ins, writes)?;
        let control = generation.programs.control.clone();
        if let Some(fresh) = fresh {
            self.switch_to(fresh, config)?;
        }

        let mut inner = table.lock();
        let replaced = inner
            .loaded
            .replace((control.clone(), config.clone()))
            .is_none_or(|(old, _)| !Arc::ptr_eq(&old, &control));
        if let Some(keeper) = self.keeper.as_ref().filter(|_| replaced) {
            keeper.remove_orphans();
        }
        leaving.into_iter().try_for_each(|(key, record)| {
            inner.ledger.write(key, record, maps, writes).map(drop)
        })?;
        // An old program that could not be replaced may still name any id.
        let is_current = |it: &Generation| self.hooks.all_run(it.programs.xdp.as_fd());
        self.has_leftovers = !self.generation.as_ref().is_some_and(is_current)
            || inner.ledger.collect(|key| plan.backends.contains_key(key), maps, writes)?;
        if let (Some(keeper), Some(generation)) = (&self.keeper, &self.generation) {
            if cuts {
                keeper.sweep_soon();
            }
            let kept = |address: &IpAddr| generation.layout.roles.contains_key(address);
            if keeper.orphans_are_gone() {
                inner.ledger.vacate_slots(kept, maps, writes)?;
            }
            self.has_leftovers |= !inner.ledger.slots.keys().all(kept);
        }
        Ok(())
    }

    fn switch_to(&mut self, fresh: Generation, config: &Config) -> Result<()> {
        self.pins
            .hold(pins::PROGRAM, fresh.programs.xdp.as_fd())
            .context("cannot pin the XDP program")?;
        self.hooks.switch(&fresh.programs);
        if let Some(old) = self.generation.replace(fresh) {
            old.add_counts(&mut self.earlier_counts);
            self.earlier_counts.retain(|name, _| config.service(name).is_some());
        }
        self.hooks_are_right = false;
        // The loader parses all of the kernel's BTF, some 25 MiB.
        crate::sys::release_free_memory();
        Ok(())
    }

    /// Looks for what the kernel announces to no one: a deleted pin, or a detached XDP link.
    /// Returns whether [`Self::attach`] has something to mend.
    pub fn audit(&mut self) -> bool {
        let Some(generation) = &self.generation else { return false };
        let intact = self.pins.are_intact() && self.hooks.all_run(generation.programs.xdp.as_fd());
        self.hooks_are_right &= intact;
        !intact
    }

    /// Makes sure that the next daemon finds everything.
    pub fn bequeath(&mut self) -> Result<()> {
        self.pins.restore()
    }

    /// Puts the current programs on every hook, pins them, and returns what could not be done.
    pub async fn attach(
        &mut self,
        config: &Config,
        host: &Host,
        handle: &Handle,
        tampered: bool,
    ) -> Vec<anyhow::Error> {
        let suspect = tampered || !self.hooks_are_right;
        let Some(generation) = self.generation.as_ref().filter(|_| suspect) else {
            return Vec::new();
        };
        let mut failures =
            self.hooks.ensure(&mut self.pins, &generation.programs, config, host, handle).await;
        failures.extend(self.pins.restore().err());
        self.hooks_are_right = failures.is_empty();
        failures
    }

    /// Detaches and removes everything.
    pub async fn remove(mut self, host: &Host, handle: &Handle) -> Result<()> {
        self.stop_keeper();
        let detached = self.hooks.remove_all(&mut self.pins, host, handle).await;
        detached.and(self.pins.remove().context("cannot remove the pins"))
    }
}
