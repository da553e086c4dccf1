//! Pools that hold addresses which the file uses for something else.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lb_core::diagnostic::{Diagnostic, Severity};
use lb_core::model::{AddressPool, Config, Location};

pub fn on(config: &Config, file: &str) -> Vec<Diagnostic> {
    let Some(kubernetes) = &config.kubernetes else { return Vec::new() };
    let (taken, mut found) = (taken(config), Vec::new());
    for (index, pool) in kubernetes.pools.iter().enumerate() {
        for fault in taken.iter().filter_map(|(role, addresses)| holds(pool, role, addresses)) {
            let message = format!("pool \"{}\": {fault}, so no Service gets it", pool.name);
            let help = "leave it out of the pool, which should have only unused addresses";
            found.push(Diagnostic {
                severity: Severity::Warning,
                key: format!("kubernetes.pools[{index}].addresses"),
                ..Diagnostic::error(file, message, help)
            });
        }
    }
    found
}

/// Names the first of `addresses` that is in the pool.
fn holds(pool: &AddressPool, role: &str, addresses: &BTreeSet<IpAddr>) -> Option<String> {
    let mut inside = pool.addresses.iter().flat_map(|it| addresses.range(it.first..=it.last));
    let first = inside.next()?;
    Some(match inside.count() {
        0 => format!("{first} is {role}"),
        more => format!("{first}, like {more} more, is {role}"),
    })
}

fn taken(config: &Config) -> [(&'static str, BTreeSet<IpAddr>); 4] {
    let backends = config.services.iter().flat_map(|service| &service.backends);
    let backends = backends.filter_map(|backend| match backend.location {
        Location::Address(address) => Some(address),
        _ => None,
    });
    let vrrp = config.vrrp.iter().flat_map(|group| &group.peers);
    let sync = config.sync.iter().flat_map(|sync| &sync.peers);
    let speakers = config.bgp.iter().flat_map(|bgp| &bgp.speaker);
    let bgp = speakers.flat_map(|it| &it.neighbors).map(|neighbor| &neighbor.address);
    [
        ("a VIP of the file", config.vips().into_iter().collect()),
        ("a NAT source", config.nat_sources.iter().copied().collect()),
        ("a backend", backends.collect()),
        ("a peer", vrrp.chain(sync).chain(bgp).copied().collect()),
    ]
}
