//! Faults between parts of the file, and what is legal but probably wrong.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use super::reader::Table;
use super::{Places, at_most};
use lb_core::limits::{MAX_NAT_SOURCES, MAX_VIPS};
use lb_core::model::{Config, Location, Placement, Protocol, Service};

pub fn find(config: &Config, places: &Places<'_>) {
    // An item that could not be read is missing from `config`, so its absence proves nothing.
    let complete = places.root.own.reader.errors() == 0;
    let vips = config.vips();
    at_most(&places.root.at("services"), vips.len(), MAX_VIPS, "VIPs");
    if vips.len() > MAX_VIPS || config.nat_sources.len() > MAX_NAT_SOURCES {
        return;
    }
    overlaps(config, places);
    groups(config, places);
    listeners(config, places);
    for (service, table) in config.services.iter().zip(&places.services) {
        addresses_in_two_roles(config, service, table);
    }
    if !complete {
        return;
    }
    let mut seen = HashSet::new();
    for (route, table) in config.routes.iter().zip(&places.routes) {
        if !vips.contains(&route.vip) {
            let message = format!("{} is not a VIP of any service or VRRP group", route.vip);
            table.at("vip").error(message, "name the VIP that this route comes and goes with");
        } else if !seen.insert((route.to, route.table, route.metric)) {
            let message = format!("table {} has a route to {} already", route.table, route.to);
            table.own.error(message, "remove one, or give them different metrics");
        }
    }
    for (service, table) in config.services.iter().zip(&places.services) {
        lint_backends(service, table);
        service.vips.iter().for_each(|vip| lint_vip(config, service, *vip, table));
    }
}

fn overlaps(config: &Config, places: &Places<'_>) {
    let mut names = HashSet::new();
    let mut sharing: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (service, table) in config.services.iter().zip(&places.services) {
        if !names.insert(&service.name) {
            table
                .at("name")
                .error(format!("two services are named \"{}\"", service.name), "rename one");
        }
        for vip in &service.vips {
            sharing.entry((*vip, service.protocol)).or_default().push((service, table));
        }
    }
    for ((vip, protocol), mut services) in sharing {
        services.sort_by_key(|(service, _)| service.ports.first);
        let mut furthest = services[0].0;
        for (service, table) in &services[1..] {
            if service.ports.first <= furthest.ports.last {
                let (first, second, port) = (&furthest.name, &service.name, service.ports.first);
                let message = format!(
                    "services \"{first}\" and \"{second}\" both take {protocol} port {port} on {vip}"
                );
                table.at("port").error(
                    message,
                    "give one another port or VIP, or split the range around the port",
                );
            }
            if service.ports.last > furthest.ports.last {
                furthest = service;
            }
        }
    }
}

fn groups(config: &Config, places: &Places<'_>) {
    let (mut ids, mut holders) = (HashSet::new(), HashMap::new());
    for (group, table) in config.vrrp.iter().zip(&places.vrrp) {
        let over_ipv4 = group
            .peers
            .first()
            .map_or(group.vips.iter().any(|vip| vip.addr().is_ipv4()), IpAddr::is_ipv4);
        if !ids.insert((&group.interface, group.id, over_ipv4)) {
            let message = format!("two VRRP groups have id {} on {}", group.id, group.interface);
            table
                .at("id")
                .error(message, "give each its own id, or put all their VIPs in one group");
        }
        for vip in group.vips.iter().map(|vip| vip.addr()) {
            if let Some(other) = holders.insert(vip, group.id) {
                table
                    .at("vips")
                    .error(format!("{vip} is in VRRP group {other} already"), "list a VIP once");
            }
            if group.peers.contains(&vip) {
                table.at("peers").error(
                    format!("{vip} is both a VIP and a peer"),
                    "list the peers' own addresses",
                );
            }
        }
    }
}

fn listeners(config: &Config, places: &Places<'_>) {
    let mut monitors = HashSet::new();
    for (service, table) in config.services.iter().zip(&places.services) {
        let Some(port) = service.monitor_port.filter(|port| monitors.insert(*port)) else {
            continue;
        };
        if config.http.listen.is_some_and(|listen| listen.port() == port) {
            let message = format!(
                "service \"{}\": monitor_port {port} is the HTTP listener's port",
                service.name
            );
            table.at("monitor_port").error(message, "use another port, or move `http.listen`");
        }
        let takes = |other: &&Service| {
            other.protocol == Protocol::Tcp
                && (other.ports.first..=other.ports.last).contains(&port)
        };
        if let Some(other) = config.services.iter().find(takes) {
            let message = format!(
                "monitor_port {port} will not answer on the VIPs of service \"{}\"",
                other.name
            );
            table.at("monitor_port").warn(message, "use a port that no service takes");
        }
    }
}

fn addresses_in_two_roles(config: &Config, service: &Service, table: &Table<'_>) {
    let name = &service.name;
    for backend in &service.backends {
        let Location::Address(address) = backend.location else { continue };
        if service.vips.contains(&address) && service.forward.is_direct() {
            let message = format!("service \"{name}\": {address} is both its VIP and its backend");
            table.at("backends").error(
                message,
                "list the backend's own address; only `nat` can forward to this host",
            );
        } else if config.nat_sources.contains(&address) && !service.forward.is_direct() {
            let message = format!("service \"{name}\": backend {address} is also a NAT source");
            table
                .at("backends")
                .warn(message, "unless that is this host, give `nat_sources` an unused address");
        }
    }
}

fn lint_backends(service: &Service, table: &Table<'_>) {
    let name = &service.name;
    let known =
        !service.backends.iter().any(|backend| matches!(backend.location, Location::Host(_)));
    let count = super::count_addresses(&service.backends);
    if let Some(needed) =
        service.min_backends.filter(|needed| known && count > 0 && *needed as usize > count)
    {
        let message =
            format!("service \"{name}\": min_backends is {needed}, but it has only {count}");
        table.at("min_backends").warn(message, "lower it, or add backends");
    }
    if count > 0 && service.backends.iter().all(|backend| backend.weight == 0) {
        let message =
            format!("service \"{name}\": every backend has weight 0, so none gets a connection");
        table.at("backends").warn(message, "give one a weight");
    }
}

fn lint_vip(config: &Config, service: &Service, vip: IpAddr, table: &Table<'_>) {
    let warn = |key, fault: String, help| {
        table.at(key).warn(format!("service \"{}\": {fault}", service.name), help)
    };
    let family = if vip.is_ipv4() { "IPv4" } else { "IPv6" };
    match config.placement(vip) {
        Placement::Interface if !config.vrrp.is_empty() => warn(
            "vips",
            format!("VIP {vip} is in no VRRP group, so every balancer with this file will hold it"),
            "add it to a group's `vips`, unless it is this host's own address",
        ),
        Placement::Routed if !service.forward.is_direct() => warn(
            "forward",
            format!(
                "`nat` on routed VIP {vip} loses connections whenever the routers move them to another balancer"
            ),
            "use `forward: ipip` or `gue` where the backends can run the receiver",
        ),
        _ => {}
    }
    let reachable = |location: &Location| match location {
        Location::Address(address) => address.is_ipv4() == vip.is_ipv4(),
        Location::Subnet(subnet) => subnet.addr().is_ipv4() == vip.is_ipv4(),
        Location::Host(_) => true,
    };
    if !service.forward.is_direct()
        && !service.backends.is_empty()
        && !service.backends.iter().any(|backend| reachable(&backend.location))
    {
        let help = "add the backends' addresses of that family, or use `forward: dsr`, `ipip` or `gue`, which can mix them";
        warn("backends", format!("VIP {vip} has no {family} backend"), help);
    }
    if service
        .allow
        .as_ref()
        .is_some_and(|allow| !allow.iter().any(|net| net.addr().is_ipv4() == vip.is_ipv4()))
    {
        warn(
            "allow",
            format!("`allow` has no {family} network, so no one can reach VIP {vip}"),
            "add one",
        );
    }
}
