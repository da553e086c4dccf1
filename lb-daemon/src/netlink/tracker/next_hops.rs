//! The route to each backend. A change costs only the backends that it can concern.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use lb_core::next_hop::{BackendRoute, Egress, Reachability};
use lb_core::topology::Host;

use super::neighbours::{Neighbours, NextHop};
use crate::netlink::query::KernelRoute;

/// As RFC 1191 suggests, and Linux does.
const PATH_MTU_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct BackendRoutes {
    backends: BTreeMap<IpAddr, Tracked>,
    /// Those that packets may be sent to now.
    active: HashSet<IpAddr>,
    pub neighbours: Neighbours,
    path_mtus: HashMap<IpAddr, (u32, Instant)>,
    /// The kernel must be asked for these routes.
    pub unasked: BTreeSet<IpAddr>,
    /// These must be worked out again from the kernel's last answer.
    dirty: BTreeSet<IpAddr>,
}

#[derive(Default)]
struct Tracked {
    /// The kernel's last answer, once it has given one.
    answer: Option<Option<KernelRoute>>,
    reachability: Reachability,
    hop: Option<NextHop>,
    reported: bool,
}

impl BackendRoutes {
    /// `last` is the route that an earlier daemon left in the maps.
    pub fn track(&mut self, address: IpAddr, last: Option<BackendRoute>) {
        let reachability = Reachability { route: last, fault: None };
        self.backends.insert(address, Tracked { reachability, ..Tracked::default() });
        self.unasked.insert(address);
    }

    pub fn forget(&mut self, address: IpAddr) {
        let hop = self.backends.remove(&address).and_then(|tracked| tracked.hop);
        self.neighbours.move_backend(address, hop, None);
        self.unasked.remove(&address);
        self.path_mtus.remove(&address);
    }

    pub fn set_active(&mut self, address: IpAddr, active: bool) {
        if !active {
            self.active.remove(&address);
        } else if self.active.insert(address) {
            self.neighbours.look_now();
        }
    }

    pub fn within(&self, net: IpNet) -> impl Iterator<Item = IpAddr> {
        self.backends.range(net.network()..=net.broadcast()).map(|(&address, _)| address)
    }

    pub fn all(&self) -> impl Iterator<Item = IpAddr> {
        self.backends.keys().copied()
    }

    pub fn has_route(&self, address: IpAddr) -> bool {
        self.backends.get(&address).is_some_and(|tracked| tracked.answer.flatten().is_some())
    }

    /// Whether any backend's route leaves by this link.
    pub fn uses(&self, link: u32) -> bool {
        let mut routes = self.backends.values().filter_map(|tracked| tracked.answer?);
        routes.any(|route| route.link == link)
    }

    pub fn answered(&mut self, address: IpAddr, route: Option<KernelRoute>) {
        if let Some(tracked) = self.backends.get_mut(&address) {
            tracked.answer = Some(route);
            self.dirty.insert(address);
        }
    }

    pub fn mark(&mut self, addresses: Vec<IpAddr>) {
        self.dirty.extend(addresses);
    }

    /// Believes a router that says a tunnel packet was too big, within reason.
    pub fn lower_mtu(&mut self, address: IpAddr, mtu: u32, now: Instant) {
        let least = if address.is_ipv4() { 576 } else { 1280 };
        let egress = self.backends.get(&address).and_then(|it| it.reachability.route?.egress);
        if (least..egress.map_or(0, |egress| egress.mtu)).contains(&mtu) {
            tracing::info!("the path to {address} has an MTU of {mtu}");
            self.path_mtus.insert(address, (mtu, now + PATH_MTU_LIFETIME));
            self.dirty.insert(address);
        }
    }

    pub fn expire_mtus(&mut self, now: Instant) {
        let expired = self.path_mtus.extract_if(|_, &mut (_, expiry)| expiry <= now);
        self.dirty.extend(expired.map(|(address, _)| address));
    }

    pub fn take_due_neighbours(&mut self, now: Instant) -> Vec<NextHop> {
        self.neighbours.take_due(|address| self.active.contains(address), now)
    }

    /// What has changed for routes that leave by the `listed` interfaces.
    pub fn take_changes(&mut self, host: &Host, listed: &[String]) -> Vec<(IpAddr, Reachability)> {
        let mut changes = Vec::new();
        for address in std::mem::take(&mut self.dirty) {
            let Some(tracked) = self.backends.get(&address) else { continue };
            let Some(answer) = tracked.answer else { continue };
            let last = tracked.reachability.route;
            let reachability = match self.route(host, listed, address, answer, last) {
                Ok(route) => Reachability { route: Some(route), fault: None },
                Err(fault) => Reachability { route: last, fault: Some(fault) },
            };
            let egress = reachability.working().and_then(|route| route.egress);
            let hop = egress.map(|egress| (egress.link, egress.gateway.unwrap_or(address)));
            if hop != tracked.hop {
                self.neighbours.move_backend(address, tracked.hop, hop);
            }
            if !tracked.reported || reachability != tracked.reachability {
                changes.push((address, reachability.clone()));
            }
            let tracked = Tracked { answer: Some(answer), reachability, hop, reported: true };
            self.backends.insert(address, tracked);
        }
        changes
    }

    fn route(
        &self,
        host: &Host,
        listed: &[String],
        address: IpAddr,
        route: Option<KernelRoute>,
        last: Option<BackendRoute>,
    ) -> Result<BackendRoute, String> {
        let route = route.ok_or("this host has no route to it")?;
        if route.local {
            return Ok(BackendRoute { source: address, egress: None });
        }
        let link = host.links.get(&route.link).ok_or("its route's interface is gone")?;
        let is_listed =
            |index| host.links.get(&index).is_some_and(|link| listed.contains(&link.name));
        let (ifindex, vlan) = match link.vlan {
            _ if is_listed(link.index) => (link.index, 0),
            Some((parent, id)) if is_listed(parent) => (parent, id),
            _ => {
                return Err(format!(
                    "its route leaves by {}, which is not listed under `interface`",
                    link.name
                ));
            }
        };
        if !link.up {
            return Err(format!("{} is down", link.name));
        }
        let source = route
            .source
            .ok_or_else(|| format!("{} has no address from which to reach it", link.name))?;
        let known = self.neighbours.mac((link.index, route.gateway.unwrap_or(address)));
        let remembered = last
            .and_then(|route| route.egress)
            .filter(|egress| (egress.ifindex, egress.vlan) == (ifindex, vlan));
        let learned = self.path_mtus.get(&address).map(|&(mtu, _)| mtu);
        let egress = Egress {
            ifindex,
            vlan,
            link: link.index,
            own_mac: link.mac.ok_or_else(|| format!("{} is not Ethernet", link.name))?,
            gateway: route.gateway,
            next_mac: known.or(remembered.and_then(|egress| egress.next_mac)),
            mtu: [route.mtu, learned].into_iter().flatten().fold(link.mtu, u32::min),
        };
        Ok(BackendRoute { source, egress: Some(egress) })
    }
}
