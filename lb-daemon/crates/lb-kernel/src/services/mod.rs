//! Turns the desired state of one service or one address into map writes, in an order that never
//! shows a packet half of a change. Any write may fail, and the same call then finishes the job.

mod address_index;
mod addresses;
mod aliases;
mod allow;
pub(crate) mod backend_entry;
mod backends;
mod frontends;
mod heap;
mod ids;
mod pools;
mod ports;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use addresses::Addresses;
use allow::AllowLists;
use anyhow::Result;
pub use backend_entry::Loopback;
use backend_entry::{encode, options_of, route_of};
use backends::BackendIds;
pub use backends::{KillChanges, StoredBackend};
use frontends::StoredFrontend;
use heap::Heap;
use ids::{IdAllocator, QUARANTINE};
use lb_common::backend::BackendEntry;
use lb_common::service::{Frontend, SERVICE_SLOTS, frontend_id};
use lb_core::backends::{BackendKey, Destination, service_hash};
use lb_core::desired::{
    BackendOptions, DesiredAddress, DesiredService, ServiceId, may_kill_connections,
};
use lb_core::model::{Forward, Protocol, Service};
use lb_core::next_hop::BackendRoute;
use lb_core::table::{AdoptedState, Demand};
use lb_core::topology::Host;
use pools::{BuiltRings, Pools};

use crate::maps::{CountedMaps, MapWrite, Maps};

/// The controller writes, and the threads of conntrack and sync look up.
#[derive(Clone)]
pub struct SharedServiceMaps(Arc<Mutex<ServiceMaps>>);

impl SharedServiceMaps {
    pub fn lock(&self) -> MutexGuard<'_, ServiceMaps> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes backends, then pools, and last takes the weight from the backends that left them.
    pub fn set_service(&self, id: ServiceId, desired: &DesiredService) -> Result<()> {
        let missing = self.lock().pools.missing_rings(&desired.pools);
        // This is most of the time, so the other threads must not wait for it.
        let built = BuiltRings::new(missing);
        let mut maps = self.lock();
        maps.slot_of(id)?;
        let mut stored = maps.services.remove(&id).unwrap_or_default();
        (stored.service, stored.node_set) = (Some(desired.service.clone()), desired.node_set);
        let outcome = maps.write_service(id, &mut stored, desired, &built);
        maps.services.insert(id, stored);
        outcome
    }
}

/// What an earlier daemon left in the pinned maps, by id and by slot.
#[derive(Default)]
pub struct Adopted {
    pub backends: Vec<(u16, BackendEntry)>,
    pub addresses: Vec<(u16, IpAddr)>,
}

pub struct ServiceMaps {
    pub(crate) maps: CountedMaps,
    loopback: Loopback,
    services: HashMap<ServiceId, StoredService>,
    slots: IdAllocator,
    removed: VecDeque<(Instant, StoredService)>,
    pub(crate) backends: BackendIds,
    pub(crate) addresses: Addresses,
    pools: Pools,
    allow_lists: AllowLists,
    heap: Heap,
}

#[derive(Default)]
struct StoredService {
    slot: u16,
    service: Option<Arc<Service>>,
    ids: HashMap<Destination, u16>,
    /// For each family of VIP.
    frontends: [StoredFrontend; 2],
    /// The service whose pools its frontends lead to, if that is another.
    node_set: Option<ServiceId>,
}

impl ServiceMaps {
    pub fn open(
        maps: Box<dyn Maps>,
        adopted: Adopted,
        loopback: Loopback,
    ) -> Result<SharedServiceMaps> {
        let mut maps = CountedMaps::new(maps);
        let mut addresses = Addresses::new(adopted.addresses, &mut maps)?;
        Ok(SharedServiceMaps(Arc::new(Mutex::new(Self {
            loopback,
            services: HashMap::new(),
            // Slot 0 has the frontends of no service.
            slots: IdAllocator::new(1, SERVICE_SLOTS, |_| false),
            removed: VecDeque::new(),
            backends: BackendIds::new(adopted.backends, &mut addresses, &mut maps)?,
            addresses,
            pools: Pools::default(),
            allow_lists: AllowLists::default(),
            heap: Heap::new(),
            maps,
        }))))
    }

    /// The health and the routes that an earlier daemon stored.
    pub fn inheritance(&self) -> AdoptedState {
        let stored = || self.backends.by_id.values();
        let route = |it: &StoredBackend| Some((it.key.destination.address, route_of(&it.entry)?));
        AdoptedState {
            health: stored().map(|it| (it.key, options_of(&it.entry).health)).collect(),
            routes: stored().filter_map(route).collect(),
            ..AdoptedState::default()
        }
    }

    /// What the maps now lack for a change, in words for the operator.
    pub fn shortage(&self, demand: &Demand) -> Option<String> {
        let backends = demand.backends.iter().filter(|key| self.backends.id_of(key).is_none());
        let addresses = demand.addresses.iter().filter(|&&it| self.addresses.slot_of(it).is_none());
        let needs = [
            ("backends", backends.count(), self.backends.allocator.free()),
            ("addresses", addresses.count(), self.addresses.allocator.free()),
            ("services", demand.services, self.slots.free()),
        ];
        let (kind, needed, free) = needs.into_iter().find(|&(_, needed, free)| needed > free)?;
        Some(format!(
            "this adds {needed} {kind}, and there is room for {free} until the connections of \
             those removed earlier have ended"
        ))
    }

    fn slot_of(&mut self, id: ServiceId) -> Result<u16> {
        if let Some(stored) = self.services.get(&id) {
            return Ok(stored.slot);
        }
        let slot = self.slots.allocate("service slot", |_| Ok(()))?;
        self.services.insert(id, StoredService { slot, ..StoredService::default() });
        Ok(slot)
    }

    fn entry_for(
        &mut self,
        key: &BackendKey,
        options: &BackendOptions,
        route: Option<BackendRoute>,
    ) -> Result<BackendEntry> {
        let mut claim =
            |route: BackendRoute| self.addresses.claim_route_source(route.source, &mut self.maps);
        let route = route.map(|route| claim(route).map(|slot| (route, slot))).transpose()?;
        Ok(encode(key, options, route, self.loopback))
    }

    fn update_backend(&mut self, id: u16, key: BackendKey, entry: BackendEntry) -> Result<()> {
        self.backends.update(id, key, entry, &mut self.addresses, &mut self.maps)
    }

    fn write_service(
        &mut self,
        owner: ServiceId,
        stored: &mut StoredService,
        desired: &DesiredService,
        built: &BuiltRings,
    ) -> Result<()> {
        let (service, hash) = (&desired.service, service_hash(&desired.service));
        let (mut ids, mut leaving) = (HashMap::new(), Vec::new());
        // While this service's writes failed, another may have taken an id and let it be freed.
        stored.ids.retain(|_, &mut id| self.owns(owner, id));
        for backend in &desired.backends {
            let key = BackendKey { service: hash, destination: backend.destination };
            let entry = self.entry_for(&key, &backend.options, backend.route)?;
            let id = self.take_id(owner, stored, key, entry)?;
            ids.insert(backend.destination, id);
            // An entry that may come to kill its connections must be read itself.
            if may_kill_connections(service) {
                self.backends.aliases.leave(id, backend.destination);
            }
            if backend.options.kill_connections {
                self.backends.aliases.flush(&mut self.maps)?;
            }
            let Some(known) = self.backends.by_id.get_mut(&id) else { continue };
            if known.names.as_ref().is_none_or(|(a, b)| (a, b) != (&service.name, &backend.name)) {
                known.names = Some((service.name.clone(), backend.name.clone()));
            }
            if entry.weight == 0 && known.entry.weight != 0 {
                leaving.push((id, key, entry));
            } else {
                self.update_backend(id, key, entry)?;
            }
        }
        self.write_frontends(owner, stored, desired, &ids, built)?;
        leaving.into_iter().try_for_each(|(id, key, entry)| self.update_backend(id, key, entry))?;

        for (destination, id) in std::mem::replace(&mut stored.ids, ids) {
            if !stored.ids.contains_key(&destination) {
                self.retire(owner, id);
            } else if !may_kill_connections(service) {
                self.backends.aliases.join(id, destination);
            }
        }
        self.backends.aliases.flush(&mut self.maps)
    }

    /// The id that the backend had under this name, or under the service's last name, or a new one.
    fn take_id(
        &mut self,
        owner: ServiceId,
        stored: &mut StoredService,
        key: BackendKey,
        entry: BackendEntry,
    ) -> Result<u16> {
        let held = stored.ids.get(&key.destination).copied();
        let id = match self.backends.id_of(&key).or(held) {
            Some(id) => id,
            None => self.backends.insert(key, entry, &mut self.addresses, &mut self.maps)?,
        };
        if let Some(superseded) = held.filter(|&held| held != id) {
            self.retire(owner, superseded);
        }
        self.backends.set_owner(id, Some(owner));
        stored.ids.insert(key.destination, id);
        Ok(id)
    }

    fn owns(&self, owner: ServiceId, id: u16) -> bool {
        self.backends.by_id.get(&id).is_some_and(|stored| stored.owner == Some(owner))
    }

    /// A service that has taken the name of `owner` may have taken the backend too.
    fn retire(&mut self, owner: ServiceId, id: u16) {
        if self.owns(owner, id) {
            self.backends.set_owner(id, None);
        }
    }

    /// `None` takes the address out of use, once its connections allow.
    pub fn set_address(&mut self, address: IpAddr, desired: Option<&DesiredAddress>) -> Result<()> {
        let listeners = desired.into_iter().flat_map(|desired| &desired.listeners);
        let frontends =
            listeners.map(|it| Ok(frontend_id(self.slot_of(it.service)?, address.is_ipv4())));
        let frontends = frontends.collect::<Result<Vec<_>>>()?;
        self.addresses.set(address, desired, &frontends, &mut self.heap, &mut self.maps)
    }

    pub fn set_nat_sources(&mut self, sources: &[IpAddr]) -> Result<()> {
        self.addresses.set_nat_sources(sources, &mut self.maps)
    }

    /// Says which VIPs are on this host.
    pub fn set_held(&mut self, held: &BTreeSet<IpAddr>) -> Result<()> {
        self.addresses.set_held(held, &mut self.maps)
    }

    /// No address may lead to the service any more.
    pub fn remove_service(&mut self, id: ServiceId, now: Instant) {
        let Some(stored) = self.services.remove(&id) else { return };
        stored.ids.values().for_each(|&backend| self.retire(id, backend));
        self.removed.push_back((now + QUARANTINE, stored));
    }

    /// The addresses of the retired backends, if they have changed since the last call.
    pub fn take_retired(&mut self) -> Option<Vec<IpAddr>> {
        let address = |id| self.backends.by_id[id].key.destination.address;
        let changed = self.backends.retired_changed;
        let addresses = changed.then(|| self.backends.retired.iter().map(address).collect());
        self.backends.retired_changed = false;
        addresses
    }

    /// Takes the weight from retired backends, and keeps their routes true.
    pub fn update_retired(
        &mut self,
        route_to: impl Fn(IpAddr) -> Option<BackendRoute>,
    ) -> Result<()> {
        self.backends.aliases.flush(&mut self.maps)?;
        for id in self.backends.retired.clone() {
            let StoredBackend { key, entry, .. } = self.backends.by_id[&id];
            let route = route_to(key.destination.address).or(route_of(&entry));
            let entry = self.entry_for(&key, &options_of(&entry).retired(), route)?;
            self.update_backend(id, key, entry)?;
        }
        Ok(())
    }

    /// Frees what nothing has used for a while. A failure is tried again by the next call.
    pub fn clean_up(&mut self, host: &Host, now: Instant) -> Result<()> {
        while let Some((_, stored)) = self.removed.front().filter(|(until, _)| *until <= now) {
            for v4 in [false, true] {
                let id = frontend_id(stored.slot, v4);
                self.maps.write(MapWrite::Frontend { id, frontend: Frontend::default() })?;
            }
            self.maps.write(MapWrite::ResetCounts { service: stored.slot })?;
            self.slots.release(stored.slot);
            self.removed.pop_front();
        }
        self.backends.clean_up(&mut self.addresses, &mut self.maps, now)?;
        self.addresses.clean_up(host, &mut self.maps, now)?;
        self.allow_lists.clean_up(&mut self.maps, now)?;
        self.pools.clean_up();
        self.heap.clean_up(&mut self.maps, now)
    }

    pub fn take_kill_changes(&mut self) -> KillChanges {
        std::mem::take(&mut self.backends.kill_changes)
    }

    /// NAT sources that are no longer listed, and that the host must keep for their connections.
    pub fn draining_nat_sources(&self) -> Vec<IpAddr> {
        self.addresses.draining_sources()
    }

    pub fn writes(&self) -> u64 {
        self.maps.writes
    }

    pub(crate) fn service_at(&self, protocol: Protocol, vip: SocketAddr) -> Option<&Arc<Service>> {
        let id = self.addresses.service_at(vip.ip(), protocol, vip.port())?;
        self.services.get(&id)?.service.as_ref()
    }

    pub(crate) fn backend(&self, id: u32) -> Option<&StoredBackend> {
        self.backends.by_id.get(&(id as u16))
    }

    pub(crate) fn service_slots(&self) -> impl Iterator<Item = (ServiceId, u16)> {
        self.services.iter().map(|(&id, stored)| (id, stored.slot))
    }

    /// The id for a replica's backend, which may have any of `destinations`. One that is not listed
    /// here gets a retired id, and the flag then says that its route must be found.
    pub(crate) fn id_for_replica(
        &mut self,
        service: &Service,
        destinations: [Destination; 2],
    ) -> Result<(u16, bool)> {
        let keys = destinations
            .map(|destination| BackendKey { service: service_hash(service), destination });
        // A node on another segment has a tunnel, though its service has `dsr`.
        let destination = Destination { forward: Forward::Ipip, ..destinations[0] };
        let tunnelled = service.keeps_vip().then_some(BackendKey { destination, ..keys[0] });
        if let Some(id) = keys.iter().chain(&tunnelled).find_map(|key| self.backends.id_of(key)) {
            self.backends.keep(id);
            return Ok((id, false));
        }
        let entry = encode(&keys[0], &BackendOptions::idle(service), None, self.loopback);
        Ok((self.backends.insert(keys[0], entry, &mut self.addresses, &mut self.maps)?, true))
    }
}
