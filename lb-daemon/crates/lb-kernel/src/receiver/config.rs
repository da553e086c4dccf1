//! What the receiver on this node should answer for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use lb_common::mode::Modes;
use lb_common::receiver::{ReceiverService, ReceiverSettings, ServiceKey};
use lb_common::{TCP, UDP};

use crate::object::Prefix;
use lb_core::model::{Config, Location, PortRange, Protocol, Service};
use lb_core::topology::{Host, Link};

pub fn direct_services(config: &Config) -> Result<Vec<&Service>> {
    let services: Vec<_> =
        config.services.iter().filter(|service| service.forward.is_direct()).collect();
    ensure!(
        !services.is_empty(),
        "no service has `forward: dsr`, `ipip` or `gue`, and a backend of `nat` needs no receiver"
    );
    Ok(services)
}

fn lists(service: &Service, address: IpAddr) -> bool {
    service.backends.iter().any(|backend| match &backend.location {
        Location::Address(listed) => *listed == address,
        Location::Subnet(net) => net.contains(&address),
        Location::Host(_) => false,
    })
}

/// The interface that holds a listed backend's address, or else the one that the file names, or
/// else the one on a VIP's subnet.
pub fn interface<'a>(config: &Config, services: &[&Service], host: &'a Host) -> Result<&'a Link> {
    let is_backend = |link: &&Link| {
        host.addresses_on(link.index)
            .any(|address| services.iter().any(|service| lists(service, address)))
    };
    let mut found: Vec<_> =
        host.links.values().filter(|link| link.mac.is_some()).filter(is_backend).collect();
    if found.is_empty() {
        found = config.interfaces.iter().filter_map(|name| host.link(name)).collect();
    }
    if found.is_empty() {
        let vips = || services.iter().flat_map(|service| &service.vips);
        let near = host.addresses.iter().filter(|(_, net)| vips().any(|vip| net.contains(vip)));
        let indexes: BTreeSet<_> = near.map(|(index, _)| index).collect();
        found = indexes.into_iter().filter_map(|index| host.links.get(index)).collect();
        found.retain(|link| link.mac.is_some());
    }
    match found[..] {
        [link] => Ok(link),
        [] => bail!(
            "no interface here has the address of a backend, a name that the file lists, or the subnet of a VIP\n  help: give --interface NAME"
        ),
        _ => {
            let names: Vec<_> = found.iter().map(|link| link.name.as_str()).collect();
            bail!(
                "the balancer's packets could come by {}\n  help: give --interface NAME",
                names.join(" or ")
            )
        }
    }
}

pub struct ReceiverConfig {
    pub settings: ReceiverSettings,
    /// The node's addresses.
    pub own: BTreeSet<IpAddr>,
    pub entries: Vec<(Prefix<ServiceKey>, ReceiverService)>,
    /// A line for each VIP and service.
    pub summary: Vec<String>,
}

impl ReceiverConfig {
    pub fn new(config: &Config, services: &[&Service], host: &Host, link: &Link) -> Result<Self> {
        // By address, protocol, first port and the number of port bits that are free.
        let mut entries: BTreeMap<_, (IpAddr, Modes)> = BTreeMap::new();
        let (mut summary, own) = (Vec::new(), host.own_addresses());
        for service in services {
            let protocol = if service.protocol == Protocol::Tcp { TCP } else { UDP };
            let tunnel = Modes::of(service.forward.datapath_modes());
            let is_listed = own.iter().any(|&own| lists(service, own))
                || service.backends.iter().any(|it| matches!(it.location, Location::Host(_)));
            for &vip in &service.vips {
                let candidates = || {
                    host.addresses_on(link.index)
                        .filter(|&address| address.is_ipv4() == vip.is_ipv4() && address != vip)
                };
                let place = format!(
                    "  {}: {vip} port {}/{} by {}",
                    service.name, service.ports, service.protocol, service.forward
                );
                let Some(node) = candidates()
                    .find(|&address| lists(service, address))
                    .or_else(|| candidates().next())
                else {
                    summary.push(format!(
                        "warning: {} is left out, as {} has no address of its family",
                        place.trim_start(),
                        link.name
                    ));
                    continue;
                };
                let note = if is_listed { "" } else { ", but this host is not among its backends" };
                summary.push(format!("{place} arrives at {node}{note}"));
                for (port, free) in blocks(service.ports) {
                    entries.insert((vip, protocol, port, free), (node, tunnel));
                    entries.entry((node, protocol, port, free)).or_insert((node, Modes::default()));
                }
                let (_, pings) = entries.entry((vip, 0, 0, 16)).or_insert((node, Modes::default()));
                *pings = pings.union(tunnel);
            }
        }
        ensure!(!entries.is_empty(), "interface {} has no address of any VIP's family", link.name);
        let entry = |((address, protocol, port, free), (node, tunnels)): (
            (IpAddr, u8, u16, u32),
            (IpAddr, Modes),
        )| {
            let key = Prefix {
                bits: size_of::<ServiceKey>() as u32 * 8 - free,
                data: ServiceKey::new(&address.into(), protocol, port.to_be()),
            };
            (key, ReceiverService { node: node.into(), tunnels, reserved: 0 })
        };
        let settings =
            ReceiverSettings { mtu: link.mtu, gue_port: config.gue_port.to_be(), reserved: 0 };
        Ok(Self { settings, own, entries: entries.into_iter().map(entry).collect(), summary })
    }
}

/// A range as aligned blocks: the first port of each, and the logarithm of its size.
fn blocks(ports: PortRange) -> Vec<(u16, u32)> {
    let (mut first, end) = (u32::from(ports.first), u32::from(ports.last) + 1);
    let mut blocks = Vec::new();
    while first < end {
        let bits = first.trailing_zeros().min((end - first).ilog2());
        blocks.push((first as u16, bits));
        first += 1 << bits;
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_cover_a_range_exactly() {
        for (first, last) in [(1, 65535), (443, 443), (30000, 32767), (65535, 65535)] {
            let blocks = blocks(PortRange { first, last });
            let ports: Vec<u32> = blocks
                .iter()
                .flat_map(|&(port, bits)| u32::from(port)..u32::from(port) + (1 << bits))
                .collect();
            assert_eq!(ports, (first.into()..=last.into()).collect::<Vec<u32>>());
            assert!(blocks.iter().all(|&(port, bits)| port.trailing_zeros() >= bits));
        }
    }
}
