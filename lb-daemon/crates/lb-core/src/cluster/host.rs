//! What a cluster's services depend on of this host.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, bail};
use ipnet::IpNet;

use crate::model::Config;
use crate::topology::Host;

/// The Downward API can give a pod its node's address in this variable.
pub const NODE_IP_VARIABLE: &str = "FAIRLEAD_NODE_IP";

/// It stays the same while pods' links come and go.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostNetworks {
    pub own: BTreeSet<IpAddr>,
    /// The host's addresses on the listed interfaces and their VLANs, in the order of the list.
    pub attached: Vec<IpNet>,
}

impl HostNetworks {
    pub fn new(config: &Config, host: &Host) -> Self {
        let own: BTreeSet<_> = host.links.keys().flat_map(|&it| host.addresses_on(it)).collect();
        let mut attached = Vec::new();
        for listed in config.interfaces.iter().filter_map(|name| host.link(name)) {
            let is_on = |index: &u32| {
                let parent = host.links.get(index).and_then(|link| link.vlan);
                *index == listed.index || parent.is_some_and(|(it, _)| it == listed.index)
            };
            let found = host.addresses.iter().filter(|(link, _)| is_on(link));
            attached.extend(found.map(|(_, net)| net).filter(|net| own.contains(&net.addr())));
        }
        Self { own, attached }
    }

    pub fn is_near(&self, address: IpAddr) -> bool {
        self.attached.iter().any(|net| net.contains(&address))
    }

    /// The network and broadcast addresses of its subnets.
    pub fn unusable(&self) -> impl Iterator<Item = IpAddr> {
        let subnets =
            self.attached.iter().filter(|net| net.prefix_len() + 1 < net.max_prefix_len());
        subnets.flat_map(|net| match net {
            IpNet::V4(_) => [net.network(), net.broadcast()],
            IpNet::V6(_) => [net.network(); 2],
        })
    }

    /// Where other balancers reach this one for sync.
    pub fn sync_address(&self) -> Option<IpAddr> {
        self.attached.iter().map(IpNet::addr).min_by_key(IpAddr::is_ipv6)
    }
}

/// Fills in an `interface` that a file with `kubernetes` has left out. `node_ip` is the value of
/// [`NODE_IP_VARIABLE`].
pub fn choose_interface(config: &mut Config, host: &Host, node_ip: Option<&str>) -> Result<()> {
    let Some(kubernetes) = config.kubernetes.as_ref().filter(|_| config.interfaces.is_empty())
    else {
        return Ok(());
    };
    let ranges = || kubernetes.pools.iter().flat_map(|pool| &pool.addresses);
    let node_ip = node_ip.filter(|text| !text.is_empty());
    let fits = |net: &IpNet| match node_ip {
        Some(text) => text.parse() == Ok(net.addr()),
        None => ranges().any(|range| net.contains(&range.first)),
    };
    let links = host.addresses.iter().filter(|(_, net)| fits(net));
    let mut links = links.filter_map(|(index, _)| host.links.get(index));
    let Some(link) = links.find(|link| link.mac.is_some() && !link.loopback) else {
        let sought = match node_ip {
            Some(text) => format!("the address {text:?} of {NODE_IP_VARIABLE}"),
            None => "a subnet with an address of a pool".into(),
        };
        bail!("the file has no `interface`, and no Ethernet interface has {sought}; name one");
    };
    config.interfaces.push(link.name.clone());
    for group in config.vrrp.iter_mut().filter(|group| group.interface.is_empty()) {
        group.interface.clone_from(&link.name);
    }
    Ok(())
}
