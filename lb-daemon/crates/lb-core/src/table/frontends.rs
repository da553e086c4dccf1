//! Which service each port of each VIP belongs to, and which VIPs must not be announced.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use super::entry::ServiceEntry;
use crate::backends::Family;
use crate::desired::{DesiredAddress, Listener, ServiceId};
use crate::model::{Config, Placement, PortRange, Service, VipGate};

/// The most services that the reason for withdrawing a VIP names.
const MAX_REASONS: usize = 8;

#[derive(Default)]
pub struct Frontends {
    addresses: HashMap<IpAddr, Frontend>,
    /// The services that have server names, by [`name_key`].
    named: HashMap<(IpAddr, PortRange, String), ServiceId>,
    pub dirty: BTreeSet<IpAddr>,
    /// VIPs whose `min_backends` must be counted again.
    pub ungated: BTreeSet<IpAddr>,
    pub withdrawn: BTreeMap<IpAddr, String>,
}

struct Frontend {
    /// It has one listener for a port that several services share.
    desired: DesiredAddress,
    placement: Placement,
    /// Those of the services with no server names, which never overlap.
    unnamed: Vec<Listener>,
    named: Vec<Listener>,
}

/// What a service with server names is known by, as others are by their ports.
fn name_key(service: &Service) -> Option<(IpAddr, PortRange, String)> {
    Some((*service.vips.first()?, service.ports, service.server_names.first()?.clone()))
}

impl Frontends {
    /// `ids` are those of the file's services, and `own` the host's addresses.
    pub fn replace(&mut self, config: &Config, ids: &[ServiceId], own: &BTreeSet<IpAddr>) {
        let (mut addresses, placements) = (HashMap::new(), config.placements());
        let services = || config.services.iter().zip(ids).filter(|(it, _)| !it.is_node_set());
        self.named = services().filter_map(|(it, &id)| Some((name_key(it)?, id))).collect();
        for (service, &id) in services() {
            let listener =
                Listener { protocol: service.protocol, ports: service.ports, service: id };
            for &vip in &service.vips {
                let frontend = addresses.entry(vip).or_insert_with(|| {
                    let placement = placements(vip);
                    let own_source = matches!(placement, Placement::Vrrp(_));
                    Frontend::new(DesiredAddress { own_source, ..Default::default() }, placement)
                });
                match service.server_names.is_empty() {
                    true => frontend.unnamed.push(listener),
                    false => frontend.named.push(listener),
                }
            }
        }
        for &source in &config.nat_sources {
            let desired =
                DesiredAddress { dedicated: !own.contains(&source), ..Default::default() };
            let placement = Some(placements(source)).filter(|it| matches!(it, Placement::Vrrp(_)));
            let placement = placement.unwrap_or(Placement::Interface);
            addresses.entry(source).or_insert(Frontend::new(desired, placement));
        }
        for (address, frontend) in &mut addresses {
            frontend.sort_listeners();
            let old = self.addresses.remove(address);
            if old.is_none() {
                // Withdrawn until it is counted, so that an undecided service does not announce it.
                self.withdrawn.insert(*address, String::new());
            }
            if old.is_none_or(|old| old.desired != frontend.desired) {
                self.dirty.insert(*address);
            }
        }
        for gone in std::mem::replace(&mut self.addresses, addresses).into_keys() {
            self.withdrawn.remove(&gone);
            self.dirty.insert(gone);
        }
        self.ungate_all();
    }

    pub fn ungate_all(&mut self) {
        self.ungated = self.addresses.keys().copied().collect();
    }

    pub fn desired(&self, address: IpAddr) -> Option<&DesiredAddress> {
        self.addresses.get(&address).map(|frontend| &frontend.desired)
    }

    pub fn follows_vrrp(&self, address: IpAddr) -> bool {
        self.addresses.get(&address).is_some_and(|it| matches!(it.placement, Placement::Vrrp(_)))
    }

    /// The services that now have any port that `service` asks for, or its server name there.
    pub fn overlapping(&self, service: &Service) -> impl Iterator<Item = ServiceId> {
        let (protocol, ports) = (service.protocol, service.ports);
        let vips = service.vips.iter().filter(|_| service.server_names.is_empty());
        let by_port = vips.filter_map(|vip| self.addresses.get(vip)).flat_map(move |address| {
            let before = |it: &Listener| (it.protocol, it.ports.last) < (protocol, ports.first);
            let from = &address.unnamed[address.unnamed.partition_point(before)..];
            let overlaps =
                move |it: &&Listener| it.protocol == protocol && it.ports.first <= ports.last;
            from.iter().take_while(overlaps).map(|listener| listener.service)
        });
        by_port.chain(name_key(service).and_then(|key| self.named.get(&key).copied()))
    }

    /// Brings `withdrawn` up to date, and returns whether it may have changed.
    pub fn gate<'a>(
        &mut self,
        gate: VipGate,
        entries: &HashMap<ServiceId, ServiceEntry>,
        error_of: impl Fn(ServiceId, IpAddr) -> Option<&'a String>,
    ) -> bool {
        let mut changed = false;
        for vip in std::mem::take(&mut self.ungated) {
            let Some(frontend) = self.addresses.get(&vip) else { continue };
            let before = self.withdrawn.remove(&vip);
            let mut reason = frontend.shortfall(Family::of(vip), before.is_none(), gate, entries);
            // A VIP waits for its services to be in the maps, unless that would hold back its group.
            let waits = reason.is_none() && before.is_some() && !frontend.desired.own_source;
            let mut listeners = frontend.listeners().filter(|_| waits);
            if let Some(error) = listeners.find_map(|listener| error_of(listener.service, vip)) {
                reason = Some(error.clone());
                self.ungated.insert(vip);
            }
            changed |= reason != before;
            self.withdrawn.extend(reason.map(|reason| (vip, reason)));
        }
        changed
    }
}

impl Frontend {
    fn new(desired: DesiredAddress, placement: Placement) -> Self {
        Self { desired, placement, unnamed: Vec::new(), named: Vec::new() }
    }

    fn listeners(&self) -> impl Iterator<Item = &Listener> {
        self.named.iter().chain(&self.unnamed)
    }

    /// A shared port leads to a service with names, since the datapath applies no `allow` for those.
    fn sort_listeners(&mut self) {
        let place = |it: &Listener| (it.protocol, it.ports);
        self.unnamed.sort_unstable_by_key(place);
        let mut all: Vec<_> = self.listeners().copied().collect();
        all.sort_by_key(place);
        all.dedup_by_key(|it| place(it));
        self.desired.listeners = all;
    }

    /// Why the VIP must be withdrawn. A service with no verdict yet leaves it as it is.
    fn shortfall(
        &self,
        family: Family,
        announced: bool,
        gate: VipGate,
        entries: &HashMap<ServiceId, ServiceEntry>,
    ) -> Option<String> {
        let (mut short, mut any_has_enough) = (Vec::new(), false);
        for entry in self.listeners().filter_map(|it| entries.get(&it.service)) {
            let needed = entry.service.min_backends_on(self.placement) as usize;
            let serving = entry.node_set.and_then(|id| entries.get(&id)).unwrap_or(entry);
            let up = serving.up[family as usize];
            if up < needed && !(announced && serving.is_undecided(family)) {
                short.push((&entry.service.name, up, needed));
            } else {
                any_has_enough |= needed != 0;
            }
        }
        let passes = match gate {
            VipGate::Any => short.is_empty() || any_has_enough,
            VipGate::All => short.is_empty(),
        };
        let reasons = short.iter().take(MAX_REASONS).map(|(name, up, needed)| {
            format!("service \"{name}\" has {up} up, and min_backends is {needed}")
        });
        let rest = short.len().saturating_sub(MAX_REASONS);
        let rest = (rest > 0).then(|| format!("{rest} more services have too few"));
        (!passes).then(|| reasons.chain(rest).collect::<Vec<_>>().join("; "))
    }
}
