//! The `services` and `defaults` sections.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::reader::{Field, Table};
use super::values::{self, Problem};
use super::{at_most, check, yaml};
use lb_core::limits::{
    MAX_BACKENDS, MAX_IDLE_TIMEOUT, MAX_SERVICE_BACKENDS, MAX_SERVICES, MAX_WEIGHT,
};
use lb_core::model::{Backend, Balance, Forward, Location, OnDown, PortRange, Protocol, Service};

pub const KEYS: &[&str] = &[
    "name",
    "vips",
    "port",
    "protocol",
    "forward",
    "balance",
    "backend_port",
    "allow",
    "min_backends",
    "monitor_port",
    "idle_timeout",
    "slowstart",
    "on_down",
    "all_backups",
    "log_connections",
    "weight",
    "maxconn",
    "check",
    "backends",
    "exclude",
];
pub const BACKEND_KEYS: &[&str] = &["name", "address", "port", "weight", "maxconn", "backup"];

const HOUR: Duration = Duration::from_secs(3600);

pub fn read_all<'a>(root: &Table<'a>) -> (Vec<Service>, Vec<Table<'a>>) {
    let defaults = root.table("defaults", KEYS);
    // A fault in a default is reported even when every service overrides it.
    defaults.as_ref().map(read_values);

    let items = root.items("services");
    at_most(&root.at("services"), items.len(), MAX_SERVICES, "services");
    if let Some(Table { own, .. }) = &defaults {
        let ((values, bytes), copies) = (own.size(), items.len().min(MAX_SERVICES));
        if let Some(excess) = yaml::too_much(values * copies, bytes * copies) {
            let help = "move its long lists to the services that need them";
            own.error(format!("with {copies} services, `defaults` {excess}"), help);
            return Default::default();
        }
    }
    let (mut services, mut places, mut backends) = (Vec::new(), Vec::new(), 0);
    for item in items.iter().take(MAX_SERVICES) {
        let table = item.table(KEYS).over(defaults.as_ref());
        let Some(service) = read(&table) else { continue };
        backends += addresses(&service.backends);
        if backends > MAX_BACKENDS {
            let message =
                format!("the services have more than the limit of {MAX_BACKENDS} backends in all");
            table
                .at("backends")
                .error(message, "list fewer, or use smaller subnets: each address counts");
            break;
        }
        services.push(service);
        places.push(table);
    }
    (services, places)
}

/// How many backends these entries stand for, with one for each host name.
pub fn addresses(backends: &[Backend]) -> usize {
    let size = |backend: &Backend| match backend.location {
        Location::Subnet(subnet) => subnet.hosts().count(),
        Location::Address(_) | Location::Host(_) => 1,
    };
    backends.iter().map(size).sum()
}

fn read(table: &Table<'_>) -> Option<Service> {
    let required = [("name", "api"), ("vips", "[198.18.0.100]"), ("port", "6443")];
    let missing =
        required.iter().filter(|(key, example)| table.require(key, example).is_none()).count();
    let service = read_values(table);
    if missing > 0 || service.name.is_empty() || service.ports.first == 0 {
        return None;
    }
    check_ports(table, &service);
    check::suits_service(table, &service);
    at_most(
        &table.at("backends"),
        addresses(&service.backends),
        MAX_SERVICE_BACKENDS,
        "backends in one service",
    );
    Some(service)
}

/// Reads each key alone. A missing name is empty, and a missing port is 0.
fn read_values(table: &Table<'_>) -> Service {
    let protocol = table.choice("protocol").unwrap_or(Protocol::Tcp);
    let usual_idle_timeout =
        if protocol == Protocol::Tcp { 4 * HOUR } else { Duration::from_secs(60) };
    let slowstart =
        table.optional("slowstart", |text| values::duration(text, Duration::ZERO..=24 * HOUR));
    let mut service = Service {
        name: table.parse("name", values::name).unwrap_or_default(),
        vips: table.set("vips", vip),
        ports: table.parse("port", values::ports).unwrap_or(PortRange { first: 0, last: 0 }),
        protocol,
        forward: table.choice("forward").unwrap_or(Forward::Nat),
        balance: table.choice("balance").unwrap_or(Balance::Hash),
        backend_port: table.optional("backend_port", values::port),
        allow: table.get_even_if_empty("allow").and_then(|field| read_allow(&field)),
        min_backends: table.number("min_backends", 0..=MAX_SERVICE_BACKENDS as u32),
        monitor_port: table.optional("monitor_port", values::port),
        idle_timeout: table
            .duration("idle_timeout", Duration::from_secs(1)..=MAX_IDLE_TIMEOUT)
            .unwrap_or(usual_idle_timeout),
        slowstart: slowstart.filter(|time| !time.is_zero()),
        on_down: table.choice("on_down").unwrap_or(OnDown::Keep),
        all_backups: table.flag("all_backups").unwrap_or(false),
        log_connections: table.flag("log_connections").unwrap_or(false),
        weight: table.number("weight", 0..=MAX_WEIGHT).unwrap_or(100),
        maxconn: table.optional("maxconn", maxconn),
        check: check::read(&table.table_or_empty("check", check::KEYS)),
        backends: Vec::new(),
        exclude: table.set("exclude", values::network),
    };
    // Naming the client's own port changes nothing, so every mode accepts it.
    service.backend_port = service
        .backend_port
        .filter(|port| service.forward.can_change_port() || !is_only(service.ports, *port));
    service.backends = read_backends(table, &service);
    service
}

fn is_only(ports: PortRange, port: u16) -> bool {
    ports == PortRange { first: port, last: port }
}

fn vip(text: &str) -> Result<IpAddr, Problem> {
    let host = text.parse::<IpNet>().ok().filter(|net| net.prefix_len() == net.max_prefix_len());
    values::routable(&host.map_or_else(|| text.into(), |net| net.addr().to_string()))
}

fn maxconn(text: &str) -> Result<u32, Problem> {
    if text == "0" {
        let help = "write `none` for no limit, or `weight: 0` for no connections";
        return Err(Problem::new("0 could mean no limit or no connections", help));
    }
    values::number(text, 1..=u32::MAX)
}

fn read_allow(field: &Field<'_>) -> Option<Vec<IpNet>> {
    if field.items().is_empty() {
        let help = "list the networks to let in; for everyone, remove the key or write [0.0.0.0/0, \"::/0\"]";
        field.error("an empty `allow` could mean everyone or no one", help);
    }
    let networks = field.set(values::network);
    let whole_families = networks.iter().filter(|network| network.prefix_len() == 0).count();
    (whole_families < 2).then_some(networks)
}

fn read_backends(table: &Table<'_>, service: &Service) -> Vec<Backend> {
    let (mut names, mut targets) = (HashSet::new(), HashSet::new());
    let mut backends = Vec::new();
    for item in table.items("backends") {
        let Some(backend) = read_backend(&item, service) else { continue };
        let address = values::show_location(&backend.location);
        if !targets.insert((address.clone(), backend.port.unwrap_or(service.ports.first))) {
            item.error(
                format!("backend {address} is listed twice"),
                "remove one; `weight` gives a backend a larger share",
            );
        } else if !names.insert(backend.name.clone()) {
            item.error(
                format!("two backends are named {}", values::quote(&backend.name)),
                "give each a `name` of its own",
            );
        }
        backends.push(backend);
    }
    backends
}

fn read_backend(item: &Field<'_>, service: &Service) -> Option<Backend> {
    let plain = |address: &Field<'_>| {
        address.parse(|text| {
            Ok(Backend {
                name: text.into(),
                location: values::location(text)?,
                port: service.backend_port,
                weight: service.weight,
                maxconn: service.maxconn,
                backup: false,
            })
        })
    };
    if !item.is_map() {
        return plain(item);
    }
    let table = item.table(BACKEND_KEYS);
    let backend = table.require("address", "198.18.0.11").and_then(|address| plain(&address));
    let name = table.parse("name", values::name);
    let mut port = table.parse("port", values::port);
    let weight = table.number("weight", 0..=MAX_WEIGHT).unwrap_or(service.weight);
    let maxconn =
        table.get("maxconn").map_or(service.maxconn, |_| table.optional("maxconn", maxconn));
    let backup = table.flag("backup").unwrap_or(false);
    if !service.forward.can_change_port()
        && let Some(own) =
            port.take().filter(|port| !is_only(service.ports, *port) && service.ports.first != 0)
    {
        cannot_change_port(&table.at("port"), service, "a backend's port", own);
    }
    let backend = backend?;
    Some(Backend {
        name: name.unwrap_or(backend.name),
        port: port.or(backend.port),
        weight,
        maxconn,
        backup,
        ..backend
    })
}

fn cannot_change_port(field: &Field<'_>, service: &Service, what: &str, port: u16) {
    let Service { name, ports, forward, .. } = service;
    field.error(
        format!("service \"{name}\": {what} {port} differs from port {ports}, which `forward: {forward}` cannot do"),
        format!("use `forward: nat`, or remove {what}"),
    );
}

fn check_ports(table: &Table<'_>, service: &Service) {
    if let Some(port) = service.backend_port.filter(|_| !service.forward.can_change_port()) {
        cannot_change_port(&table.at("backend_port"), service, "backend_port", port);
    }
}
