//! The rules for `send_proxy`, `server_names` and `forward: proxy`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;

use crate::reader::Table;
use crate::syntax::*;
use crate::values;
use lb_core::limits::{MAX_PROXY_PORTS, MAX_SERVER_NAMES};
use lb_core::listener;
use lb_core::model::{Config, Dns, Location, Placement, Protocol, SendProxy, Service};

scalar!(ServerName: String = values::server_name, text());

impl CanBeOff for OneOf<SendProxy> {}

pub fn suits_service(table: &Table<'_>, service: &Service) {
    let refuse = |key, fault: &str, help: &str| {
        table.at(key).error(format!("service \"{}\": {fault}", service.name), help);
    };
    let (forward, is_udp) = (service.forward, service.protocol == Protocol::Udp);
    if forward.is_proxied() && is_udp {
        refuse("forward", "`forward: proxy` is for TCP only", "use `forward: nat`");
    }
    if service.send_proxy.is_some() && is_udp {
        refuse("send_proxy", "the PROXY header is for TCP only", "write `send_proxy: off`");
    } else if service.send_proxy.is_some() && forward.is_direct() {
        refuse(
            "send_proxy",
            &format!("`forward: {forward}` cannot send the PROXY header"),
            "write `send_proxy: off`, as this mode keeps the client's address, or use `forward: nat`",
        );
    }
    if let Some(name) = service.server_names.iter().find(|it| it.parse::<IpAddr>().is_ok()) {
        table.at("server_names").warn(
            format!("service \"{}\": {name} can match only the Host of plain HTTP", service.name),
            "a TLS client that connects by address sends no name, and gets the service without `server_names`",
        );
    }
    if !service.server_names.is_empty() && !forward.is_proxied() {
        let fault = format!("`forward: {forward}` cannot choose by name");
        refuse("server_names", &fault, "use `forward: proxy` for every service on this port");
    }
}

/// Whether two services can have the same ports, and be told apart by name.
pub fn may_share_ports(first: &Service, second: &Service) -> bool {
    first.forward.is_proxied() && second.forward.is_proxied() && first.ports == second.ports
}

/// `places` are the tables of the file's services.
pub fn conflicts(config: &Config, root: &Table<'_>, places: &[Table<'_>]) {
    let services = config.services.iter().zip(places);
    let services: Vec<_> = services.filter(|(service, _)| service.forward.is_proxied()).collect();
    let names = services.iter().map(|(it, _)| it.server_names.len() * it.vips.len()).sum();
    root.at("services").at_most(names, MAX_SERVER_NAMES, "server names, counted for each VIP");
    let ports = listener::proxy_ports(&config.services);
    let count = ports.iter().map(|(_, ports)| usize::from(ports.last - ports.first) + 1).sum();
    root.at("services").at_most(count, MAX_PROXY_PORTS, "ports of VIPs with `forward: proxy`");
    if names > MAX_SERVER_NAMES || count > MAX_PROXY_PORTS {
        return;
    }
    shared_names(&services);
    let listeners = listener::listeners(config);
    let others = listeners.iter().filter(|it| it.key != listener::PROXY);
    let others: Vec<_> = others.filter(|it| it.protocol == Protocol::Tcp).collect();
    for (service, table) in &services {
        let has = |port| service.ports.contains(port);
        let clash = others.iter().filter(|other| has(other.address.port())).find(|other| {
            let port = other.address.port();
            service.vips.iter().any(|&vip| Dns::overlap(other.address, (vip, port).into()))
        });
        if let Some(listener::Listener { key, address, .. }) = clash {
            let message = format!(
                "service \"{}\" and `{key}` both listen on port {}",
                service.name,
                address.port()
            );
            table.at("port").error(message, "give one another port");
        }
        let is_own = |address| service.vips.contains(address);
        let own = service.backends.iter().find(|backend| {
            backend.port.is_none_or(has)
                && matches!(&backend.location, Location::Address(address) if is_own(address))
        });
        if let Some(backend) = own {
            let message = format!(
                "service \"{}\": backend {} is the service's own VIP and port",
                service.name, backend.name
            );
            table
                .at("backends")
                .error(message, "have that server listen on 127.0.0.1, and list it");
        }
    }
    let placement = config.placements();
    let moves =
        |service: &Service| service.vips.iter().any(|&it| placement(it) != Placement::Interface);
    let mut moving = services.iter().filter(|(service, _)| moves(service));
    if let Some((service, table)) = moving.next() {
        let others = match moving.count() {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        table.at("forward").warn(
            format!(
                "service \"{}\"{others}: a failover resets the connections of `forward: proxy`",
                service.name
            ),
            "clients must connect again; for connections that survive, use `forward: nat` with a VIP for each service",
        );
    }
}

fn shared_names(services: &[(&Service, &Table<'_>)]) {
    let mut owners = HashMap::new();
    for &(service, table) in services {
        let rest = service.server_names.is_empty().then_some(None);
        let names = service.server_names.iter().map(Some).chain(rest);
        let mut claims = names.flat_map(|name| service.vips.iter().map(move |vip| (name, vip)));
        let taken = claims.find_map(|(name, vip)| match owners.entry((vip, service.ports, name)) {
            Entry::Occupied(owner) => Some((*owner.get(), vip, name)),
            Entry::Vacant(free) => {
                free.insert(&service.name);
                None
            }
        });
        let Some((first, vip, name)) = taken else { continue };
        let (both, ports) =
            (format!("services \"{first}\" and \"{}\" both", service.name), service.ports);
        match name {
            Some(name) => table.at("server_names").error(
                format!("{both} take {name} on port {ports} of {vip}"),
                "list each name once",
            ),
            None => table.at("port").error(
                format!("{both} take tcp port {ports} on {vip}"),
                "give one `server_names`, or another port or VIP",
            ),
        }
    }
}
