//! Addresses that are not Services' to have.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use super::Inputs;
use crate::model::Location;

pub struct Reserved {
    /// The file's VIPs and NAT sources.
    pub of_file: HashSet<IpAddr>,
    /// With each node's name.
    of_nodes: HashMap<IpAddr, String>,
    /// As far as this balancer knows. A Service that has one already keeps it.
    pub in_use: HashSet<IpAddr>,
    /// In some Service's `externalIPs`. A Service gets one only by asking for it.
    external: HashSet<IpAddr>,
}

impl Reserved {
    pub fn new(Inputs { file, kubernetes, state, host, .. }: &Inputs<'_>) -> Self {
        let nodes = state.nodes.iter().flat_map(|(name, node)| {
            node.addresses.iter().map(move |&address| (address, name.clone()))
        });
        let class = kubernetes.class.as_ref();
        let others = state.services.values().filter(|it| !it.wants_balancer(class));
        let backends = file.services.iter().flat_map(|service| &service.backends);
        let backends = backends.filter_map(|backend| match backend.location {
            Location::Address(address) => Some(address),
            Location::Subnet(_) | Location::Host(_) => None,
        });
        let neighbors = file.bgp.iter().flat_map(|it| &it.speaker).flat_map(|it| &it.neighbors);
        let peers = (file.vrrp.iter().flat_map(|group| &group.peers))
            .chain(file.sync.iter().flat_map(|sync| &sync.peers))
            .chain(neighbors.map(|neighbor| &neighbor.address))
            .chain(&state.peers);
        let in_use = others.flat_map(|it| &it.ingress).chain(peers).chain(&host.own).copied();
        // Anyone can write these, so they count only in the pools that their writer could empty anyway.
        let external = state.services.values().flat_map(|service| {
            let pools = || kubernetes.pools.iter().filter(|pool| pool.admits(&service.namespace));
            service
                .external_ips
                .iter()
                .copied()
                .filter(move |&it| pools().any(|pool| pool.contains(it)))
        });
        Self {
            of_file: file.vips().into_iter().chain(file.nat_sources.iter().copied()).collect(),
            of_nodes: nodes.collect(),
            in_use: in_use.chain(backends).chain(host.unusable()).collect(),
            external: external.collect(),
        }
    }

    /// What the address is, if no Service may take it even by its status.
    pub fn owner(&self, address: IpAddr) -> Option<String> {
        if self.of_file.contains(&address) {
            Some("a VIP or NAT source of Fairlead's file".into())
        } else if !is_unicast(address) {
            Some("not an address that can be announced".into())
        } else {
            self.of_nodes.get(&address).map(|name| format!("the address of node {name}"))
        }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.owner(address).is_some()
            || self.in_use.contains(&address)
            || self.external.contains(&address)
    }
}

fn is_unicast(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || !(1..224).contains(&v4.octets()[0]),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4().is_some(),
    };
    !(is_special || address.is_loopback() || address.is_multicast())
}
