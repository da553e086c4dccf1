//! The nodes as backends.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use super::HostNetworks;
use super::objects::{ClusterState, LocalEndpoints};
use crate::backends::Family;
use crate::limits::{MAX_SERVICE_BACKENDS, MAX_WEIGHT};
use crate::model::{Backend, Forward, Location, Service};

/// Where kube-proxy answers `/healthz`.
pub const KUBE_PROXY_PORT: u16 = 10256;
/// Under `nat` no two Services share a backend, and any node leads to every endpoint.
const MAX_NAT_NODES: usize = 32;

struct Node<'a> {
    name: &'a String,
    addresses: Vec<IpAddr>,
    /// Its address on a segment of this host's.
    near: Option<IpAddr>,
    is_this_host: bool,
    is_excluded: bool,
}

pub struct Nodes<'a> {
    by_name: BTreeMap<&'a str, Node<'a>>,
    pub eligible: usize,
    pub include_this_host: bool,
    pub any_is_near: bool,
}

impl<'a> Nodes<'a> {
    /// An address that is `served` for a Service is no node's, whatever its kubelet reports.
    pub fn new(state: &'a ClusterState, host: &HostNetworks, served: &BTreeSet<IpAddr>) -> Self {
        let mut by_name = BTreeMap::new();
        for (name, node) in &state.nodes {
            let (mut addresses, is_excluded) = (node.addresses.clone(), node.is_excluded);
            addresses.retain(|address| !served.contains(address));
            if addresses.is_empty() {
                continue;
            }
            let own = addresses.iter().copied().find(|address| host.own.contains(address));
            let near = own.or(addresses.iter().copied().find(|&address| host.is_near(address)));
            let node = Node { name, addresses, near, is_this_host: own.is_some(), is_excluded };
            by_name.insert(name.as_str(), node);
        }
        let eligible = || by_name.values().filter(|node| !node.is_excluded);
        Self {
            eligible: eligible().count(),
            include_this_host: by_name.values().any(|node| node.is_this_host),
            any_is_near: eligible().any(|node| node.near.is_some()),
            by_name,
        }
    }

    /// How many nodes a Service with policy `Cluster` gets under `nat`.
    pub fn for_nat(&self) -> usize {
        self.eligible.saturating_sub(self.include_this_host.into()).min(MAX_NAT_NODES)
    }

    fn usable(&self) -> impl Iterator<Item = &Node<'a>> {
        self.by_name.values().filter(|node| !node.is_excluded)
    }

    /// For policy `Cluster`. `node_port` is for `nat`.
    pub fn all(&self, service: &Service, node_port: Option<u16>) -> Vec<Backend> {
        let mut nodes: Vec<_> = self.usable().collect();
        if !service.forward.is_direct() && nodes.len() > MAX_NAT_NODES {
            // By rendezvous hashing, so that a new node displaces at most one.
            nodes.sort_by_cached_key(|node| {
                let mut hasher = DefaultHasher::new();
                (&service.name, node.name).hash(&mut hasher);
                hasher.finish()
            });
            nodes.truncate(MAX_NAT_NODES);
        }
        let backends = nodes.into_iter().flat_map(|node| node.backends(service, node_port));
        backends.take(MAX_SERVICE_BACKENDS).collect()
    }

    /// The nodes that get no traffic. A node still knows by their MACs what they have balanced to it.
    pub fn excluded(&self, service: &Service) -> impl Iterator<Item = Backend> {
        let nodes = self.by_name.values().filter(|node| node.is_excluded && node.near.is_some());
        nodes.flat_map(|node| node.backends(service, None)).map(|it| Backend { weight: 0, ..it })
    }

    /// For policy `Local`.
    pub fn with_endpoints(
        &self,
        service: &Service,
        node_port: Option<u16>,
        endpoints: &LocalEndpoints,
    ) -> Vec<Backend> {
        let mut backends = Vec::new();
        for (name, counts) in endpoints {
            let Some(node) = self.by_name.get(name.as_str()).filter(|it| !it.is_excluded) else {
                continue;
            };
            let backup = counts.ready == 0;
            let count = if backup { counts.terminating } else { counts.ready };
            let weight = count.min(MAX_WEIGHT.into()) as u16;
            // kube-proxy forwards to a terminating endpoint, but fails the Service's check.
            let check_port = backup.then_some(KUBE_PROXY_PORT);
            // In nftables mode that check is only on the primary address of the Service's family.
            let primary = service.vips.first().and_then(|&vip| node.primary(Family::of(vip)));
            let check_fallback = primary.filter(|_| !backup);
            let weighted =
                |backend| Backend { weight, backup, check_port, check_fallback, ..backend };
            backends.extend(node.backends(service, node_port).into_iter().map(weighted));
        }
        backends.truncate(MAX_SERVICE_BACKENDS);
        backends
    }
}

impl Node<'_> {
    fn primary(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| Family::of(address) == family)
    }

    fn backends(&self, service: &Service, node_port: Option<u16>) -> Vec<Backend> {
        let backend = |name: String, address| Backend {
            name,
            location: Location::Address(address),
            port: node_port,
            weight: service.weight,
            maxconn: service.maxconn,
            backup: false,
            forward: None,
            check_port: None,
            check_fallback: None,
        };
        if service.forward.is_direct() {
            let is_beyond_reach = service.forward.needs_shared_segment() && self.near.is_none();
            let backend = backend(self.name.clone(), self.near.unwrap_or(self.addresses[0]));
            return vec![Backend { forward: is_beyond_reach.then_some(Forward::Ipip), ..backend }];
        }
        // A pod's reply to this host's own NAT would pass no program that could translate it.
        let families = Family::BOTH.into_iter().filter(|_| !self.is_this_host);
        let families = families.filter(|family| family.first_vip(service).is_some());
        let named = |(position, address)| match position {
            0 => backend(self.name.clone(), address),
            _ => backend(format!("{}:ipv6", self.name), address),
        };
        families.filter_map(|family| self.primary(family)).enumerate().map(named).collect()
    }
}
