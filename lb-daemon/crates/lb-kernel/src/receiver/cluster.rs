//! The addresses of a cluster's Services, whose tunnels the receiver ends for kube-proxy.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::address::Addr;
use lb_common::mode::Modes;
use lb_common::receiver::{ReceiverService, ServiceKey};
use lb_core::model::{AddressRange, Choice, Config, Forward};

use super::program::{Entry, Services};
use crate::object::Prefix;

const ADDRESS_BITS: u32 = 128;

/// What a node knows of its cluster, beyond the file.
#[derive(Default)]
pub struct ClusterView {
    pub node_ip: Option<IpAddr>,
    /// The index of the link by which the host routes to the pools.
    pub link_to_pools: Option<u32>,
    /// Those that Services have. `None` until the API has answered, which keeps the kernel's.
    pub addresses: Option<BTreeSet<IpAddr>>,
}

/// It covers every protocol and port, so a service of the file has a longer prefix, and wins.
fn entry(net: IpNet, tunnels: Modes, from_api: bool) -> Entry {
    let bits = ADDRESS_BITS - u32::from(net.max_prefix_len() - net.prefix_len());
    let key = Prefix { bits, data: ServiceKey::new(&net.addr().into(), 0, 0) };
    (key, ReceiverService { node: Addr::NONE, tunnels, from_api: from_api.into() })
}

/// The entries of the services trie, and lines that describe them. `own` are the interface's addresses.
pub fn entries(
    config: &Config,
    served: &BTreeSet<IpAddr>,
    own: impl Iterator<Item = IpAddr>,
) -> (Vec<Entry>, Vec<String>) {
    let Some(kubernetes) = &config.kubernetes else { return Default::default() };
    let tunnels = Forward::ALL.iter().filter(|it| it.tunnel().is_some());
    let tunnels =
        tunnels.map(|it| Modes::of(it.datapath_modes())).fold(Modes::default(), Modes::union);
    let in_pool = |address: &IpAddr| kubernetes.pools.iter().any(|pool| pool.contains(*address));
    let reserved: BTreeSet<_> = config.vips().into_iter().chain(own).collect();

    let (mut entries, mut summary) = (Vec::new(), Vec::new());
    for pool in &kubernetes.pools {
        let networks = pool.addresses.iter().flat_map(AddressRange::networks);
        let networks = networks.filter(|net| {
            !reserved.contains(&net.addr()) || net.prefix_len() < net.max_prefix_len()
        });
        entries.extend(networks.map(|net| entry(net, tunnels, false)));
        let ranges: Vec<_> = pool.addresses.iter().map(ToString::to_string).collect();
        summary.push(format!("  pool {}: {}", pool.name, ranges.join(", ")));
    }
    // No Service gets these, so no tunnel may open their other ports.
    let holes = reserved.iter().filter(|it| in_pool(it));
    entries.extend(holes.map(|&address| entry(address.into(), Modes::default(), false)));
    let outside: Vec<_> = served.difference(&reserved).filter(|it| !in_pool(it)).collect();
    entries.extend(outside.iter().map(|&&address| entry(address.into(), tunnels, true)));
    if !outside.is_empty() {
        summary.push(format!("  Services' addresses outside the pools: {}", outside.len()));
    }
    (entries, summary)
}

/// What [`entries`] has put in the kernel.
#[derive(Default)]
pub struct ClusterAddresses {
    pub pools: Vec<AddressRange>,
    pub outside_pools: BTreeSet<IpAddr>,
}

impl ClusterAddresses {
    pub fn read(services: &Services) -> Self {
        let mut found = Self::default();
        for key in services.keys().filter(|key| key.bits <= ADDRESS_BITS) {
            let address = IpAddr::from({ key.data }.address());
            let length = u32::from(IpNet::from(address).max_prefix_len()) + key.bits;
            let net = IpNet::new(address, length.saturating_sub(ADDRESS_BITS) as u8);
            match services.get(&key) {
                Ok(service) if service.from_api != 0 => found.outside_pools.extend([address]),
                Ok(service) if service.tunnels != Modes::default() => {
                    found.pools.extend(net.map(AddressRange::from));
                }
                _ => {}
            }
        }
        found.pools.sort();
        found.pools.dedup_by(|next, range| {
            let goes_on = range.distance(next.first) == Some(1);
            if goes_on {
                range.last = next.last;
            }
            goes_on
        });
        found
    }
}
