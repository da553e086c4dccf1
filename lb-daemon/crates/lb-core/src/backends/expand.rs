//! Turns addresses, host names and subnets into one member for each address.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;
use lb_common::service::MAX_ENDPOINTS;

use super::Adjustment;
use super::{Listing, Member, Name, Origin};
use crate::model::{Backend, Location, Service};

pub fn members(
    listing: &Listing<'_>,
    names: &BTreeMap<String, Name>,
    own: &BTreeSet<IpAddr>,
    adjust: impl Fn(&Service, &Backend, &str) -> Adjustment,
    now: Instant,
) -> Vec<Member> {
    let service = listing.service;
    let excluded = |address: &IpAddr| service.exclude.iter().any(|net| net.contains(address));
    // The more exactly an entry names an address, the sooner it claims it.
    let mut entries: Vec<_> = listing.backends.iter().enumerate().collect();
    entries.sort_by_key(|(_, backend)| match &backend.location {
        Location::Address(_) => 0,
        Location::Host(_) => 1,
        Location::Subnet(net) => 256 - u32::from(net.prefix_len()),
    });
    let (mut endpoints, mut addresses) = (HashSet::new(), HashSet::new());
    let mut members = Vec::new();
    for (position, backend) in entries {
        let (origin, found): (_, Vec<_>) = match &backend.location {
            Location::Address(address) => (Origin::Address, vec![*address]),
            Location::Host(name) => {
                let known = names.get(name).cloned().unwrap_or_default();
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
            let adjustment = adjust(service, backend, &name);
            if !adjustment.removed {
                members.push((
                    position,
                    Member::new(service, backend, name, address, origin.clone(), adjustment, now),
                ));
            }
        };
        if found.is_empty() && origin != Origin::Subnet {
            add(None);
        }
        for address in found {
            addresses.insert(address);
            if endpoints.insert((address, backend.port)) {
                add(Some(address));
            }
        }
    }
    members.truncate(MAX_ENDPOINTS);
    members.sort_by_key(|&(position, _)| position);
    members.into_iter().map(|(_, member)| member).collect()
}

/// All but the network and broadcast addresses, or for IPv6 the routers' anycast address.
fn hosts(net: IpNet) -> impl Iterator<Item = IpAddr> {
    let anycast = matches!(net, IpNet::V6(_)) && net.prefix_len() < 127;
    net.hosts().skip(anycast.into()).take(MAX_ENDPOINTS)
}
