//! The sockets that a configuration makes the daemon listen on.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Config, PortRange, Protocol, Service};

pub const HTTP: &str = "http.listen";
pub const MONITOR: &str = "monitor_port";
pub const DNS: &str = "dns.listen";
pub const SYNC: &str = "sync.port";
pub const BFD: &str = "bfd";
pub const PROXY: &str = "forward: proxy";

/// RFC 5881, section 4.
pub const BFD_PORT: u16 = 3784;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Listener {
    /// The configuration key that asks for it, such as `http.listen`.
    pub key: String,
    pub address: SocketAddr,
    pub protocol: Protocol,
}

/// BGP only connects, and VRRP has no port.
pub fn listeners(config: &Config) -> Vec<Listener> {
    let anywhere = |port| SocketAddr::from((Ipv6Addr::UNSPECIFIED, port));
    let monitors: BTreeSet<_> = config.services.iter().filter_map(|it| it.monitor_port).collect();
    let speakers = config.bgp.iter().flat_map(|bgp| &bgp.speaker);
    let bfd: BTreeSet<_> = (speakers.flat_map(|speaker| &speaker.neighbors))
        .filter(|neighbor| neighbor.bfd.is_some())
        .map(|neighbor| match neighbor.address {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, BFD_PORT).into(),
            IpAddr::V6(_) => anywhere(BFD_PORT),
        })
        .collect();

    let mut all = Vec::new();
    let mut add =
        |key: &str, protocol, address| all.push(Listener { key: key.into(), address, protocol });
    config.http.listen.into_iter().for_each(|address| add(HTTP, Protocol::Tcp, address));
    monitors.into_iter().for_each(|port| add(MONITOR, Protocol::Tcp, anywhere(port)));
    for address in config.dns.iter().flat_map(|dns| &dns.listen) {
        add(DNS, Protocol::Udp, *address);
        add(DNS, Protocol::Tcp, *address);
    }
    config.sync.iter().for_each(|sync| add(SYNC, Protocol::Tcp, anywhere(sync.port)));
    bfd.into_iter().for_each(|address| add(BFD, Protocol::Udp, address));
    proxy_addresses(&config.services).for_each(|address| add(PROXY, Protocol::Tcp, address));
    all
}

/// What the proxy services listen on. Services that share ports have the same range.
pub fn proxy_ports<'a>(
    services: impl IntoIterator<Item = &'a Service>,
) -> BTreeSet<(IpAddr, PortRange)> {
    let services = services.into_iter().filter(|service| service.forward.is_proxied());
    services.flat_map(|service| service.vips.iter().map(|&vip| (vip, service.ports))).collect()
}

pub fn proxy_addresses<'a>(
    services: impl IntoIterator<Item = &'a Service>,
) -> impl Iterator<Item = SocketAddr> {
    let each =
        |(vip, PortRange { first, last })| (first..=last).map(move |port| (vip, port).into());
    proxy_ports(services).into_iter().flat_map(each)
}

/// Describes each listener whose address is not the host's, and is not one that Fairlead adds.
///
/// Such a socket binds without an error, since it must for a VIP that another balancer holds.
pub fn absent_addresses(config: &Config, own: &BTreeSet<IpAddr>) -> Vec<String> {
    let is_absent = |ip: IpAddr| {
        !(ip.is_unspecified()
            || ip.is_loopback()
            || own.contains(&ip)
            || config.nat_sources.contains(&ip)
            || config.vips().contains(&ip))
    };
    let absent = listeners(config)
        .into_iter()
        .filter(|it| it.protocol == Protocol::Tcp && it.key != PROXY)
        .filter(|it| is_absent(it.address.ip().to_canonical()));
    absent
        .map(|Listener { key, address, .. }| {
            let ip = address.ip();
            format!(
                "nothing can reach `{key}` at {address}: {ip} is neither on this host nor a VIP"
            )
        })
        .collect()
}
