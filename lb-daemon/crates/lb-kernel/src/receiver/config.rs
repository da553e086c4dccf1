//! What the receiver on this node should answer for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use lb_common::mode::Modes;
use lb_common::receiver::{ReceiverService, ReceiverSettings, ServiceKey};
use lb_common::{TCP, UDP};

use super::cluster;
use super::program::Entry;
use crate::object::Prefix;
use lb_core::model::{Config, Location, PortRange, Protocol, Service};
use lb_core::topology::{Host, Link};

pub fn direct_services(config: &Config) -> Result<Vec<&Service>> {
    let services: Vec<_> =
        config.services.iter().filter(|service| service.forward.is_direct()).collect();
    ensure!(
        !services.is_empty() || config.kubernetes.is_some(),
        "no service has `forward: dsr`, `ipip` or `gue`, and a backend of `nat` needs no receiver"
    );
    Ok(services)
}

pub fn lists(service: &Service, address: IpAddr) -> bool {
    service.backends.iter().any(|backend| match &backend.location {
        Location::Address(listed) => *listed == address,
        Location::Subnet(net) => net.contains(&address),
        Location::Host(_) => false,
    })
}

#[derive(Clone)]
pub struct ReceiverConfig {
    pub settings: ReceiverSettings,
    /// The node's addresses.
    pub own: BTreeSet<IpAddr>,
    pub entries: Vec<Entry>,
    /// A line for each VIP and service, and for each pool.
    pub summary: Vec<String>,
}

impl ReceiverConfig {
    /// `served` are the addresses that a cluster's Services have.
    pub fn new(
        config: &Config,
        services: &[&Service],
        served: &BTreeSet<IpAddr>,
        host: &Host,
        link: &Link,
    ) -> Result<Self> {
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
        let (pools, lines) = cluster::entries(config, served, host.addresses_on(link.index));
        summary.extend(lines);
        ensure!(
            !entries.is_empty() || !pools.is_empty(),
            "interface {} has no address of any VIP's family",
            link.name
        );
        let entry = |((address, protocol, port, free), (node, tunnels)): (
            (IpAddr, u8, u16, u32),
            (IpAddr, Modes),
        )| {
            let key = Prefix {
                bits: size_of::<ServiceKey>() as u32 * 8 - free,
                data: ServiceKey::new(&address.into(), protocol, port.to_be()),
            };
            (key, ReceiverService { node: node.into(), tunnels, from_api: 0 })
        };
        let settings =
            ReceiverSettings { mtu: link.mtu, gue_port: config.gue_port.to_be(), reserved: 0 };
        let entries = entries.into_iter().map(entry).chain(pools).collect();
        Ok(Self { settings, own, entries, summary })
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
