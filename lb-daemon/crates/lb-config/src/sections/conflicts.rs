//! Faults between parts of the file, and what is legal but probably wrong.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::backend::count_addresses;
use super::route::RouteSection;
use super::vrrp::VrrpSection;
use super::{proxy, service};
use crate::reader::Table;
use crate::syntax::Section;
use lb_core::limits::{MAX_NAT_SOURCES, MAX_VIPS};
use lb_core::model::{Config, Location, Placement, Protocol, Service};

/// The table that each item of the configuration was read from, in the same order.
struct Places<'a> {
    services: Vec<Table<'a>>,
    vrrp: Vec<Table<'a>>,
    routes: Vec<Table<'a>>,
}

pub fn find(config: &Config, root: &Table<'_>) {
    // An item that could not be read is missing from `config`, so its absence proves nothing.
    let complete = !root.own.reader.has_errors();
    let vips = config.vips();
    root.at("services").at_most(vips.len(), MAX_VIPS, "VIPs");
    if vips.len() > MAX_VIPS || config.nat_sources.len() > MAX_NAT_SOURCES {
        return;
    }
    let places = &Places {
        services: service::places(root),
        vrrp: root.places("vrrp", VrrpSection::KEYS),
        routes: root.places("routes", RouteSection::KEYS),
    };
    overlaps(config, places);
    groups(config, places);
    listeners(config, places);
    proxy::conflicts(config, root, &places.services);
    for (service, table) in config.services.iter().zip(&places.services) {
        addresses_in_two_roles(config, service, table);
    }
    if !complete {
        return;
    }
    let mut seen = HashSet::new();
    for (route, table) in config.routes.iter().zip(&places.routes) {
        if vips.binary_search(&route.vip).is_err() {
            let message = format!("{} is not a VIP of any service or VRRP group", route.vip);
            table.at("vip").error(message, "name the VIP that this route comes and goes with");
        } else if !seen.insert((route.to, route.table, route.metric)) {
            let message = format!("table {} has a route to {} already", route.table, route.to);
            table.own.error(message, "remove one, or give them different metrics");
        }
    }
    unserved_interfaces(config, places);
    let placement = config.placements();
    for (service, table) in config.services.iter().zip(&places.services) {
        lint_backends(service, table);
        lint_vips(config, service, &placement, table);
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
        if services[0].1.own.reader.has_given_up() {
            return;
        }
        services.sort_by_key(|(service, _)| service.ports.first);
        let mut furthest = services[0].0;
        for (service, table) in &services[1..] {
            if service.ports.first <= furthest.ports.last
                && !proxy::may_share_ports(furthest, service)
            {
                let (first, second, port) = (&furthest.name, &service.name, service.ports.first);
                let message = format!(
                    "services \"{first}\" and \"{second}\" both take {protocol} port {port} on {vip}"
                );
                let help = match furthest.forward.is_proxied() || service.forward.is_proxied() {
                    true => "to share it by name, give both `forward: proxy` and the same `port`",
                    false => "give one another port or VIP, or split the range around the port",
                };
                table.at("port").error(message, help);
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
        let peers: HashSet<_> = group.peers.iter().collect();
        if !ids.insert((&group.interface, group.id, group.runs_over_ipv4())) {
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
            if peers.contains(&vip) {
                table.at("peers").error(
                    format!("{vip} is both a VIP and a peer"),
                    "list the peers' own addresses",
                );
            }
            if group.source == Some(vip) {
                let help = "use this host's own address: a backup does not have the VIP";
                table.at("source").error(format!("{vip} is both a VIP and the source"), help);
            }
        }
    }
}

fn unserved_interfaces(config: &Config, places: &Places<'_>) {
    let served: HashSet<_> = config.services.iter().flat_map(|service| &service.vips).collect();
    // A VLAN device is served through its parent.
    let is_listed = |name: &String| {
        let parent = name.rsplit_once('.').map_or("", |(parent, _)| parent);
        config.interfaces.iter().any(|listed| listed == name || listed == parent)
    };
    for (group, table) in config.vrrp.iter().zip(&places.vrrp) {
        for vip in group.vips.iter().filter(|vip| served.contains(&vip.addr())) {
            if let Some(name) = vip.interface.as_ref().filter(|name| !is_listed(name)) {
                let message = format!("VIP {} is on {name}, where nothing is balanced", vip.addr());
                let help = format!("add {name} to `interface`, unless it is a VLAN of one there");
                table.at("vips").warn(message, help);
            }
        }
    }
}

/// The first TCP service that takes each monitor port.
fn services_on_monitor_ports(services: &[Service]) -> HashMap<u16, &Service> {
    let mut free: BTreeSet<_> = services.iter().filter_map(|each| each.monitor_port).collect();
    let mut taken = HashMap::new();
    for service in services.iter().filter(|service| service.protocol == Protocol::Tcp) {
        let ports = free.extract_if(service.ports.first..=service.ports.last, |_| true);
        taken.extend(ports.map(|port| (port, service)));
    }
    taken
}

fn listeners(config: &Config, places: &Places<'_>) {
    let taken = services_on_monitor_ports(&config.services);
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
        if let Some(other) = taken.get(&port) {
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
    let vips: BTreeSet<_> = service.vips.iter().collect();
    for backend in &service.backends {
        let Location::Address(address) = backend.location else { continue };
        if vips.contains(&address) && service.forward.is_direct() {
            let message = format!("service \"{name}\": {address} is both its VIP and its backend");
            table.at("backends").error(
                message,
                "list the backend's own address; only `nat` can forward to this host",
            );
        } else if config.nat_sources.contains(&address) && service.forward.is_translated() {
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
    let count = count_addresses(&service.backends);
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

fn lint_vips(
    config: &Config,
    service: &Service,
    placement: impl Fn(IpAddr) -> Placement,
    table: &Table<'_>,
) {
    let warn = |key, fault: String, help| {
        table.at(key).warn(format!("service \"{}\": {fault}", service.name), help)
    };
    let serves = |ipv4: bool| {
        let reachable = |location: &Location| match location {
            Location::Address(address) => address.is_ipv4() == ipv4,
            Location::Subnet(subnet) => subnet.addr().is_ipv4() == ipv4,
            Location::Host(_) => true,
        };
        !service.forward.is_translated()
            || service.backends.is_empty()
            || service.backends.iter().any(|backend| reachable(&backend.location))
    };
    let allows = |ipv4: bool| {
        service
            .allow
            .as_ref()
            .is_none_or(|nets| nets.iter().any(|net| net.addr().is_ipv4() == ipv4))
    };
    let ipv4 = ("IPv4", serves(true), allows(true));
    let ipv6 = ("IPv6", serves(false), allows(false));
    for vip in &service.vips {
        match placement(*vip) {
            Placement::Interface if !config.vrrp.is_empty() => warn(
                "vips",
                format!(
                    "VIP {vip} is in no VRRP group, so every balancer with this file will hold it"
                ),
                "add it to a group's `vips`, unless it is this host's own address",
            ),
            Placement::Routed if service.forward.is_translated() => warn(
                "forward",
                format!(
                    "`nat` on routed VIP {vip} loses connections whenever the routers move them to another balancer"
                ),
                "use `forward: ipip` or `gue` where the backends can run the receiver",
            ),
            _ => {}
        }
        let (family, served, allowed) = if vip.is_ipv4() { ipv4 } else { ipv6 };
        if !served {
            let help = "add the backends' addresses of that family, or use `forward: proxy`, `dsr`, `ipip` or `gue`, which can mix them";
            warn("backends", format!("VIP {vip} has no {family} backend"), help);
        }
        if !allowed {
            let fault = format!("`allow` has no {family} network, so no one can reach VIP {vip}");
            warn("allow", fault, "add one");
        }
    }
}
