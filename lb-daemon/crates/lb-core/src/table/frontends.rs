//! Which service each port of each VIP belongs to, and which VIPs must not be announced.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use super::entry::ServiceEntry;
use crate::backends::Family;
use crate::desired::{DesiredAddress, Listener, ServiceId};
use crate::model::{Config, Placement, Service, VipGate};

/// The most services that the reason for withdrawing a VIP names.
const MAX_REASONS: usize = 8;

#[derive(Default)]
pub struct Frontends {
    addresses: HashMap<IpAddr, Frontend>,
    pub dirty: BTreeSet<IpAddr>,
    /// VIPs whose `min_backends` must be counted again.
    pub ungated: BTreeSet<IpAddr>,
    pub withdrawn: BTreeMap<IpAddr, String>,
}

#[derive(PartialEq)]
struct Frontend {
    desired: DesiredAddress,
    placement: Placement,
}

impl Frontends {
    /// `ids` are those of the file's services, and `own` the host's addresses.
    pub fn replace(&mut self, config: &Config, ids: &[ServiceId], own: &BTreeSet<IpAddr>) {
        let (mut addresses, placements) = (HashMap::new(), config.placements());
        for (service, &id) in config.services.iter().zip(ids).filter(|(it, _)| !it.is_node_set()) {
            let listener =
                Listener { protocol: service.protocol, ports: service.ports, service: id };
            for &vip in &service.vips {
                let frontend = addresses.entry(vip).or_insert_with(|| {
                    let placement = placements(vip);
                    let own_source = matches!(placement, Placement::Vrrp(_));
                    Frontend {
                        desired: DesiredAddress { own_source, ..Default::default() },
                        placement,
                    }
                });
                frontend.desired.listeners.push(listener);
            }
        }
        for &source in &config.nat_sources {
            let desired =
                DesiredAddress { dedicated: !own.contains(&source), ..Default::default() };
            let placement = Some(placements(source)).filter(|it| matches!(it, Placement::Vrrp(_)));
            let placement = placement.unwrap_or(Placement::Interface);
            addresses.entry(source).or_insert(Frontend { desired, placement });
        }
        for (address, frontend) in &mut addresses {
            frontend.desired.listeners.sort_unstable_by_key(|it| (it.protocol, it.ports));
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

    /// The services that now have any port that `service` asks for.
    pub fn overlapping(&self, service: &Service) -> impl Iterator<Item = ServiceId> {
        let (protocol, ports) = (service.protocol, service.ports);
        service.vips.iter().filter_map(|&vip| self.desired(vip)).flat_map(move |address| {
            let before = |it: &Listener| (it.protocol, it.ports.last) < (protocol, ports.first);
            let from = &address.listeners[address.listeners.partition_point(before)..];
            let overlaps =
                move |it: &&Listener| it.protocol == protocol && it.ports.first <= ports.last;
            from.iter().take_while(overlaps).map(|listener| listener.service)
        })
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
            let mut listeners = frontend.desired.listeners.iter().filter(|_| waits);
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
    /// Why the VIP must be withdrawn. A service with no verdict yet leaves it as it is.
    fn shortfall(
        &self,
        family: Family,
        announced: bool,
        gate: VipGate,
        entries: &HashMap<ServiceId, ServiceEntry>,
    ) -> Option<String> {
        let (mut short, mut any_has_enough) = (Vec::new(), false);
        for entry in self.desired.listeners.iter().filter_map(|it| entries.get(&it.service)) {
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
