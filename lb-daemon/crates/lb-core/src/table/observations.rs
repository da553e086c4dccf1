//! What is known of the world outside: health, host names and routes. It belongs to no service.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::watches::{WatchChange, Watches};
use crate::backends::{Destination, Endpoint, Family, HostName, Origin};
use crate::desired::ServiceId;
use crate::model::{Check, CheckKind, Service};
use crate::next_hop::{BackendRoute, Reachability};
use crate::probe::{CheckTarget, PathTarget, ProbeId};
use crate::topology::Host;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CheckVerdict {
    pub up: Option<bool>,
    /// The check that the same backend had before its settings changed.
    pub replaces: Option<ProbeId>,
}

#[derive(Default)]
pub struct Observations {
    pub checks: Watches<CheckTarget, CheckVerdict>,
    pub paths: Watches<Arc<PathTarget>, Option<bool>>,
    pub names: Watches<String, HostName>,
    /// `None` until the kernel has been asked.
    pub routes: Watches<IpAddr, Option<Reachability>>,
    /// Backends that packets may go to now. A subnet is mostly dead addresses, which get no ARP.
    pub neighbours: Watches<IpAddr, ()>,
    /// What an earlier daemon knew, until it is first needed.
    pub inherited_names: BTreeMap<String, Vec<IpAddr>>,
    pub inherited_routes: HashMap<IpAddr, BackendRoute>,
}

/// What the tasks that watch the world must start and stop.
#[derive(Debug)]
pub struct WatchChanges {
    pub checks: Vec<WatchChange<CheckTarget, CheckVerdict>>,
    pub paths: Vec<WatchChange<Arc<PathTarget>, Option<bool>>>,
    pub names: Vec<WatchChange<String, HostName>>,
    pub routes: Vec<WatchChange<IpAddr, Option<Reachability>>>,
    pub neighbours: Vec<WatchChange<IpAddr, ()>>,
}

impl Observations {
    pub fn take_changes(&mut self, stop_abandoned: bool) -> WatchChanges {
        WatchChanges {
            checks: self.checks.take_changes(stop_abandoned),
            paths: self.paths.take_changes(true),
            names: self.names.take_changes(stop_abandoned),
            routes: self.routes.take_changes(stop_abandoned),
            neighbours: self.neighbours.take_changes(true),
        }
    }

    pub fn release(&mut self, id: ServiceId) {
        self.checks.hold(id, BTreeSet::new());
        self.paths.hold(id, BTreeSet::new());
        self.names.hold(id, BTreeSet::new());
        self.watch_routes(id, []);
    }

    pub fn reachability(&self, address: IpAddr) -> Option<&Reachability> {
        self.routes.find(&address)?.1.as_ref()
    }

    /// Each address comes with whether packets may go to it now.
    pub fn watch_routes(
        &mut self,
        id: ServiceId,
        addresses: impl IntoIterator<Item = (IpAddr, bool)>,
    ) {
        let (mut routes, mut neighbours) = (BTreeSet::new(), BTreeSet::new());
        for (address, active) in addresses {
            let inherited = || {
                let route = self.inherited_routes.remove(&address)?;
                Some(Reachability { route: Some(route), fault: None })
            };
            routes.insert(self.routes.watch(address, inherited).0);
            neighbours.extend(active.then(|| self.neighbours.watch(address, || ()).0));
        }
        self.routes.hold(id, routes);
        self.neighbours.hold(id, neighbours);
    }

    /// Gives each endpoint its check. A new check starts from the endpoint's last verdict.
    /// Returns the other services that have thereby learned a verdict.
    pub fn watch_checks(
        &mut self,
        id: ServiceId,
        service: &Service,
        endpoints: &mut [Endpoint],
    ) -> Vec<ServiceId> {
        let mut sharers = Vec::new();
        // The port is part of the address, however the file gave it.
        let check = Arc::new(Check { port: None, ..service.check.clone() });
        for endpoint in endpoints.iter_mut() {
            let Some(to) = endpoint.destination.filter(|_| check.kind != CheckKind::None) else {
                endpoint.check = None;
                continue;
            };
            let port = service.check.port.or(to.port).unwrap_or(service.ports.first);
            let server_name = match &endpoint.origin {
                Origin::Host { name, .. } if check.kind != CheckKind::Tcp => Some(name.clone()),
                _ => None,
            };
            let address = SocketAddr::new(to.address, port);
            let target = CheckTarget { address, server_name, check: check.clone() };
            let known = CheckVerdict { up: endpoint.health.check, replaces: endpoint.check };
            let (probe, _) = self.checks.watch(target, || known);
            // A check that has begun with no verdict reports its first result, whatever it is.
            sharers.extend(self.checks.update(probe, |it| it.up = it.up.or(known.up)));
            endpoint.check = Some(probe);
        }
        self.checks.hold(id, endpoints.iter().filter_map(|endpoint| endpoint.check).collect());
        sharers
    }

    pub fn read_checks(&self, endpoints: &mut [Endpoint]) {
        for endpoint in endpoints {
            endpoint.health.check = endpoint.check.and_then(|id| self.checks.get(id)?.up);
        }
    }

    /// Probes the path to each endpoint of a direct mode that passes its check.
    pub fn watch_paths(
        &mut self,
        id: ServiceId,
        service: &Service,
        endpoints: &mut [Endpoint],
        host: &Host,
        gue_port: u16,
    ) {
        let mut held = BTreeSet::new();
        for endpoint in endpoints {
            let health = &mut endpoint.health;
            let probed = |to: &Destination| to.forward.is_direct() && health.check == Some(true);
            let Some(to) = endpoint.destination.filter(probed) else {
                // Whatever comes back up may have lost its receiver.
                health.paths = [None; 2];
                continue;
            };
            let Some(BackendRoute { source: tunnel_source, egress: Some(egress) }) =
                self.reachability(to.address).and_then(Reachability::working)
            else {
                continue;
            };
            for family in Family::BOTH.into_iter().filter(|_| egress.next_mac.is_some()) {
                let known = &mut health.paths[family as usize];
                let mut sources = [tunnel_source].into_iter().chain(host.addresses_on(egress.link));
                let source = sources.find(|&source| Family::of(source) == family);
                *known = match (family.first_vip(service), source) {
                    (None, _) => None,
                    // With no address of the family, this host could not get an answer.
                    (Some(_), None) => Some(true),
                    (Some(vip), Some(source)) => {
                        let target = PathTarget {
                            forward: to.forward,
                            backend: to.address,
                            tunnel_source,
                            gue_port,
                            egress,
                            protocol: service.protocol,
                            source,
                            vip,
                            port: service.ports.first,
                            interval: service.check.interval,
                            timeout: service.check.timeout,
                            fall: service.check.fall,
                        };
                        let (probe, verdict) = self.paths.watch(Arc::new(target), || *known);
                        held.insert(probe);
                        *verdict
                    }
                };
            }
        }
        self.paths.hold(id, held);
    }
}
