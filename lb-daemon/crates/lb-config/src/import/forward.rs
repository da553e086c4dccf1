//! Chooses between `nat` and `proxy` for a port that HAProxy or nginx served.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::report::{Findings, Loss, Place, Report};
use super::{Import, clients};
use crate::values::{self, quote};
use lb_core::listener::{self, Listener};
use lb_core::model::{Dns, Forward, Location, PortRange, Protocol, Service};

impl Import<'_> {
    /// Adds the services of one port, and returns their names in the same order. They use `nat`
    /// wherever it can do the job, since only its connections survive a failover.
    pub fn replace_port(&mut self, place: &Place, mut services: Vec<Service>) -> Vec<String> {
        let Some(ports) = services.first().map(|service| service.ports) else { return Vec::new() };
        let purpose = choose(&mut services);
        let names = self.add_together(place, services).unwrap_or_default();
        if let Some(purpose) = purpose.filter(|_| !names.is_empty()) {
            let text = format!(
                "port {ports} uses `forward: proxy` {purpose}, so its connections do not survive a failover"
            );
            self.report.note(place, text);
        }
        names
    }

    /// Leaves out each port that the proxy could not bind beside the stats page or a monitor.
    /// No service can be added after this.
    pub fn yield_to_listeners(&mut self) {
        if self.index.proxied.is_empty() {
            return;
        }
        let mut others = listener::listeners(&self.writer.config);
        others.retain(|it| it.key != listener::PROXY && it.protocol == Protocol::Tcp);
        others.retain(|it| it.key != listener::DNS || !self.writer.dns_is_an_offer);
        let before = self.report.ports_left;
        self.writer.config.services.retain(|service| {
            let Some(place) = self.index.proxied.get(&service.name) else { return true };
            let is_in_the_way = |&&Listener { address, .. }: &&Listener| {
                service.ports.contains(address.port())
                    && service
                        .vips
                        .iter()
                        .any(|&vip| Dns::overlap(address, (vip, address.port()).into()))
            };
            self.report.spend(place, others.len() / 8);
            let Some(Listener { key, .. }) = others.iter().find(is_in_the_way) else { return true };
            let cause = format!("it needs `forward: proxy`, and `{key}` listens on the same port");
            self.report.leave_port(place, service.ports, &cause);
            false
        });
        let is_left = self.report.ports_left > before;
        self.proxies.iter_mut().for_each(|(_, keeps_a_port)| *keeps_a_port |= is_left);
    }
}

/// Returns what the proxy is needed for, if it is.
fn choose(services: &mut Vec<Service>) -> Option<&'static str> {
    let service = services.first().filter(|service| service.protocol == Protocol::Tcp)?;
    let purpose = if services.iter().any(|service| !service.server_names.is_empty()) {
        "to route by name"
    } else if service.backends.iter().any(|backend| values::is_loopback(&backend.location)) {
        "to reach a backend on loopback"
    } else {
        let is_other = |vip: &IpAddr| {
            let differs = |location: &Location| matches!(location, Location::Address(it) if it.is_ipv4() != vip.is_ipv4());
            service.backends.iter().all(|backend| differs(&backend.location))
        };
        let (other, same): (Vec<_>, Vec<_>) = service.vips.iter().copied().partition(is_other);
        if other.is_empty() || service.backends.is_empty() {
            return None;
        } else if !same.is_empty() {
            let (family, purpose) = match other[0] {
                IpAddr::V4(_) => ("ipv4", "on its IPv4 VIPs to reach IPv6 backends"),
                IpAddr::V6(_) => ("ipv6", "on its IPv6 VIPs to reach IPv4 backends"),
            };
            let name = format!("{}-{family}", service.name);
            let proxied = Service { name, forward: Forward::Proxy, ..on_vips(service, other)? };
            *services = vec![on_vips(service, same)?, proxied];
            return Some(purpose);
        }
        "to reach backends of the other address family"
    };
    services.iter_mut().for_each(|service| service.forward = Forward::Proxy);
    Some(purpose)
}

/// `None` if no client of their family is let in.
fn on_vips(service: &Service, vips: Vec<IpAddr>) -> Option<Service> {
    let allow = service.allow.as_ref().and_then(|allow| clients::allow_list(allow, &vips));
    allow.as_ref().is_none_or(|it| !it.is_empty()).then(|| Service {
        vips,
        allow,
        ..service.clone()
    })
}

/// The old proxy's own sockets that take connections to loopback, by address. `None` is a wildcard.
#[derive(Default)]
pub struct LoopbackListeners(HashMap<Option<IpAddr>, Vec<(PortRange, Place)>>);

impl LoopbackListeners {
    pub fn add(&mut self, address: Option<IpAddr>, ports: PortRange, place: &Place) {
        if address.is_none_or(|address| address.is_loopback()) {
            self.0.entry(address).or_default().push((ports, place.clone()));
        }
    }

    /// Whether a backend is one of them. Fairlead serves only VIPs, so the old proxy must stay.
    pub fn find_chains(
        &self,
        service: &Service,
        proxy: &str,
        place: &Place,
        found: &mut Findings,
        report: &mut Report,
    ) -> bool {
        let before = found.0.len();
        for backend in service.backends.iter().filter(|it| values::is_loopback(&it.location)) {
            let addresses: Vec<IpAddr> = match backend.location {
                Location::Address(address) => vec![address],
                _ => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            };
            let to =
                backend.port.map_or(service.ports, |port| PortRange { first: port, last: port });
            let keys = addresses.into_iter().map(Some).chain([None]);
            let mut listeners = keys.filter_map(|key| self.0.get(&key)).flatten();
            let inner = listeners.find(|(ports, _)| {
                !report.spend(place, 1) || ports.first <= to.last && to.first <= ports.last
            });
            if let Some((_, inner)) = inner {
                let text = format!(
                    "server {} is {proxy}'s own listener at {inner}, and Fairlead serves no port on loopback; keep {proxy} running for it, without port {}",
                    quote(&backend.name),
                    service.ports
                );
                found.add(Loss::Setting, place, text);
            }
        }
        found.0.len() > before
    }
}
