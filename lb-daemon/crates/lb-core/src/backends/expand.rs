//! Turns addresses, host names and subnets into one endpoint for each address.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;

use super::{Endpoint, HostName, Origin, RuntimeChanges};
use crate::limits::MAX_SERVICE_BACKENDS;
use crate::model::{Location, Service};

/// The endpoints of a service, with no health. Subnets leave out the `own` addresses.
pub fn expand(
    service: &Service,
    changes: &dyn RuntimeChanges,
    own: &BTreeSet<IpAddr>,
    mut look_up: impl FnMut(&str) -> HostName,
    now: Instant,
) -> Vec<Endpoint> {
    let backends = changes.backends(service);
    let excluded = |address: &IpAddr| service.exclude.iter().any(|net| net.contains(address));
    // The more exactly an entry names an address, the sooner it claims it.
    let mut entries: Vec<_> = backends.iter().enumerate().collect();
    entries.sort_by_key(|(_, backend)| match &backend.location {
        Location::Address(_) => 0,
        Location::Host(_) => 1,
        Location::Subnet(net) => 256 - u32::from(net.prefix_len()),
    });
    let (mut sockets, mut addresses) = (HashSet::new(), HashSet::new());
    let mut endpoints = Vec::new();
    for (position, backend) in entries {
        let (origin, found): (_, Vec<_>) = match &backend.location {
            Location::Address(address) => (Origin::Address, vec![*address]),
            Location::Host(name) => {
                let mut known = look_up(name);
                if !service.forward.is_proxied() {
                    known.failure =
                        HostName::only_loopback(name, &known.addresses).or(known.failure);
                    known.addresses.retain(|address| !address.is_loopback());
                }
                let found =
                    known.addresses.into_iter().filter(|address| !excluded(address)).collect();
                (Origin::Host { name: name.clone(), failure: known.failure }, found)
            }
            Location::Subnet(net) => {
                let free = |address: &IpAddr| {
                    !excluded(address) && !own.contains(address) && !addresses.contains(address)
                };
                (Origin::Subnet, hosts(*net).filter(free).collect())
            }
        };
        let mut add = |address: Option<IpAddr>| {
            let name = match address {
                Some(address) if origin != Origin::Address => format!("{}@{address}", backend.name),
                _ => backend.name.clone(),
            };
            let adjustment = changes.adjustment(&service.name, &backend.name, &name);
            if !adjustment.removed {
                endpoints.push((
                    position,
                    Endpoint::new(service, backend, name, address, origin.clone(), adjustment, now),
                ));
            }
        };
        if found.is_empty() && origin != Origin::Subnet {
            add(None);
        }
        for address in found {
            addresses.insert(address);
            if sockets.insert((address, backend.port)) {
                add(Some(address));
            }
        }
    }
    endpoints.truncate(MAX_SERVICE_BACKENDS);
    endpoints.sort_by_key(|&(position, _)| position);
    endpoints.into_iter().map(|(_, endpoint)| endpoint).collect()
}

/// All but the network and broadcast addresses, or for IPv6 the routers' anycast address.
fn hosts(net: IpNet) -> impl Iterator<Item = IpAddr> {
    let anycast = matches!(net, IpNet::V6(_)) && net.prefix_len() < 127;
    net.hosts().skip(anycast.into()).take(MAX_SERVICE_BACKENDS)
}
