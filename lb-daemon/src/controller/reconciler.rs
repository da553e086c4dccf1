//! Carries the service table to the maps. It never waits, and needs no kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use lb_core::desired::ServiceId;
use lb_core::model::Config;
use lb_core::table::{ServicePlan, ServiceTable};
use lb_kernel::SharedServiceMaps;

use crate::sources::overrides::Overrides;

/// The most failures of services that [`Reconciler::problems`] spells out.
const MAX_PROBLEMS: usize = 8;

pub struct Reconciler {
    pub table: ServiceTable,
    pub overrides: Overrides,
    pub maps: SharedServiceMaps,
    /// Why the kernel cannot be asked for routes.
    pub network_fault: Option<String>,

    unwritten_addresses: BTreeSet<IpAddr>,
    /// These stay in the maps until no address leads to them.
    removed: Vec<ServiceId>,
    /// The retired backends may not be as they should.
    has_leftovers: bool,
    /// The file whose NAT sources are in the maps.
    nat_sources_of: Option<Arc<Config>>,
    held: BTreeSet<IpAddr>,
    /// Until then the last daemon's programs run, and their pools may name any backend.
    has_taken_over: bool,

    failed_services: BTreeMap<ServiceId, String>,
    failed_addresses: BTreeMap<IpAddr, String>,
    failures: BTreeMap<Chore, String>,
}

/// Work that is no one service's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Chore {
    NatSources,
    HeldVips,
    RetiredBackends,
    CleanUp,
}

fn note<K: Ord>(failures: &mut BTreeMap<K, String>, key: K, outcome: Result<()>) {
    match outcome {
        Ok(()) => failures.remove(&key),
        Err(error) => failures.insert(key, format!("{error:#}")),
    };
}

impl Reconciler {
    pub fn new(table: ServiceTable, overrides: Overrides, maps: SharedServiceMaps) -> Self {
        Self {
            table,
            overrides,
            maps,
            network_fault: None,
            unwritten_addresses: BTreeSet::new(),
            removed: Vec::new(),
            has_leftovers: true,
            nat_sources_of: None,
            held: BTreeSet::new(),
            has_taken_over: false,
            failed_services: BTreeMap::new(),
            failed_addresses: BTreeMap::new(),
            failures: BTreeMap::new(),
        }
    }

    /// This daemon's programs now run.
    pub fn take_over(&mut self) {
        self.has_taken_over = true;
    }

    pub fn has_taken_over(&self) -> bool {
        self.has_taken_over
    }

    /// Tells the maps which VIPs are on this host.
    pub fn set_held(&mut self, held: BTreeSet<IpAddr>) {
        note(&mut self.failures, Chore::HeldVips, self.maps.lock().set_held(&held));
        self.held = held;
    }

    /// Whether every change of the file and of commands has reached the maps, or has failed to.
    pub fn is_settled(&self) -> bool {
        self.table.is_settled() && self.unwritten_addresses.is_empty()
    }

    /// When [`Self::work`] has something to do.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.may_write_addresses() { Some(now) } else { self.table.next_due(now) }
    }

    /// They wait for the backends' routes too. The datapath knows by the backends' MACs what a peer
    /// has balanced to this host, and would reset those connections.
    fn may_write_addresses(&self) -> bool {
        !self.unwritten_addresses.is_empty()
            && self.table.is_settled()
            && (self.network_fault.is_some() || self.table.knows_routes())
    }

    /// Works until nothing is dirty or it is `out_of_time`, and returns what it planned. A changed
    /// service is written before any port leads to it, and a removed one goes after its ports.
    pub fn work(&mut self, now: Instant, out_of_time: impl Fn() -> bool) -> Vec<ServicePlan> {
        self.unwritten_addresses.extend(self.table.take_dirty_addresses());
        let (mut plans, mut may_write) = (Vec::new(), false);
        loop {
            may_write = may_write || self.may_write_addresses();
            if may_write && let Some(address) = self.unwritten_addresses.pop_first() {
                let outcome =
                    self.maps.lock().set_address(address, self.table.desired_address(address));
                note(&mut self.failed_addresses, address, outcome);
            } else if let Some(plan) = self.table.plan_next(&self.overrides, now) {
                let outcome = self.maps.set_service(plan.id, &plan.desired.without_proxy());
                note(&mut self.failed_services, plan.id, outcome);
                plans.push(plan);
            } else {
                break;
            }
            if out_of_time() {
                break;
            }
        }
        if self.is_settled() {
            self.finish(now);
        }
        plans
    }

    fn finish(&mut self, now: Instant) {
        let mut maps = self.maps.lock();
        self.removed.extend(self.table.take_removed());
        if self.failed_addresses.is_empty() {
            for id in self.removed.drain(..) {
                maps.remove_service(id, now);
                self.failed_services.remove(&id);
            }
        }
        if let Some(retired) = maps.take_retired() {
            self.table.watch_retired(retired);
            self.has_leftovers = true;
        }
        self.has_leftovers |= self.table.take_retired_rerouted();
        let config = self.table.config();
        if self.nat_sources_of.as_ref().is_none_or(|written| !Arc::ptr_eq(written, config)) {
            self.nat_sources_of = Some(config.clone());
            note(&mut self.failures, Chore::NatSources, maps.set_nat_sources(&config.nat_sources));
        }
        if self.has_taken_over && std::mem::take(&mut self.has_leftovers) {
            let outcome = maps.update_retired(|address| self.table.route_to(address));
            note(&mut self.failures, Chore::RetiredBackends, outcome);
        }
    }

    /// Each second: has whatever failed tried again, and frees what is no longer used.
    pub fn tick(&mut self, now: Instant) {
        self.failed_services.keys().for_each(|&id| self.table.retry(id));
        self.unwritten_addresses.extend(self.failed_addresses.keys());
        self.has_leftovers |= self.failures.contains_key(&Chore::RetiredBackends);
        self.nat_sources_of.take_if(|_| self.failures.contains_key(&Chore::NatSources));
        if self.failures.contains_key(&Chore::HeldVips) {
            self.set_held(self.held.clone());
        }
        // Half of a change may have let go of what its other half takes up.
        if self.has_taken_over && self.table.is_settled() {
            let outcome = self.maps.lock().clean_up(self.table.host(), now);
            note(&mut self.failures, Chore::CleanUp, outcome);
        }
    }

    /// Returns whether the VIPs to withdraw may have changed.
    pub fn gate_vips(&mut self) -> bool {
        let (services, addresses) = (&self.failed_services, &self.failed_addresses);
        self.table.gate_vips(|id, vip| services.get(&id).or(addresses.get(&vip)))
    }

    /// Why the maps do not hold this service as they should.
    pub fn error_of(&self, id: ServiceId) -> Option<&String> {
        let mut vips = self.table.get(id)?.service.vips.iter();
        self.failed_services
            .get(&id)
            .or_else(|| vips.find_map(|vip| self.failed_addresses.get(vip)))
    }

    /// Whether only a cluster's services and addresses have any problem.
    pub fn file_is_in_effect(&self, file: &Config) -> bool {
        let is_of_cluster = |&id| self.table.get(id).is_none_or(|it| it.service.cluster.is_some());
        let addresses = [file.vips(), file.nat_sources.clone()].concat();
        self.failures.is_empty()
            && self.failed_services.keys().all(is_of_cluster)
            && !addresses.iter().any(|address| self.failed_addresses.contains_key(address))
    }

    pub fn problems(&self) -> Vec<String> {
        let services = self.failed_services.iter().filter_map(|(&id, error)| {
            Some(format!("service \"{}\": {error}", self.table.get(id)?.service.name))
        });
        let addresses = self
            .failed_addresses
            .iter()
            .map(|(address, error)| format!("address {address}: {error}"));
        let unnamed =
            (self.failed_services.len() + self.failed_addresses.len()).saturating_sub(MAX_PROBLEMS);
        let unnamed =
            (unnamed > 0).then(|| format!("{unnamed} more services or addresses have an error"));
        services
            .chain(addresses)
            .take(MAX_PROBLEMS)
            .chain(unnamed)
            .chain(self.failures.values().cloned())
            .collect()
    }
}
