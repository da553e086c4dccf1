//! The part of the plan that is fixed for one load of the program. When it changes, a new program
//! with new maps replaces the old in one step, so no packet sees half of a reload.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::address::mac;
use lb_common::service::{Interface, RoleFlags};

use crate::backends::Family;
use crate::model::{Config, Placement, PortRange, Protocol};
use crate::topology::Host;

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// In the configured order, with zeros for one that is missing.
    pub interfaces: Vec<Interface>,
    pub loopback: u32,
    pub ephemeral: (u16, u16),
    pub gue_port: u16,
    pub sync: bool,
    pub nat_sources: Vec<IpAddr>,
    /// `Role` flags.
    pub roles: BTreeMap<IpAddr, RoleFlags>,
    /// The first has id 1.
    pub pools: Vec<Listener>,
}

/// The way into one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub service: String,
    pub vips: Vec<IpAddr>,
    pub protocol: Protocol,
    pub ports: PortRange,
    pub allow: Option<Vec<IpNet>>,
}

/// A pool for each service, by its position, and each family that it has a VIP of.
pub fn pools(config: &Config) -> impl Iterator<Item = (usize, Family)> {
    config.services.iter().enumerate().flat_map(|(index, service)| {
        let served = |family: &Family| service.vips.iter().any(|&vip| Family::of(vip) == *family);
        Family::BOTH.into_iter().filter(served).map(move |family| (index, family))
    })
}

impl Layout {
    /// `sources` are the host's addresses on the ways to the backends.
    pub fn new(config: &Config, host: &Host, sources: &BTreeSet<IpAddr>) -> Self {
        let own = host.own_addresses();
        let mut roles: BTreeMap<_, _> =
            sources.iter().map(|&source| (source, RoleFlags::NAT_SOURCE)).collect();
        for &vip in config.services.iter().flat_map(|service| &service.vips) {
            let moves = matches!(config.placement(vip), Placement::Vrrp(_));
            *roles.entry(vip).or_default() |= RoleFlags::VIP
                | RoleFlags::NAT_SOURCE
                | if moves { RoleFlags::OWN_SOURCE } else { RoleFlags::empty() };
        }
        for &source in &config.nat_sources {
            let shared = own.contains(&source) || roles.contains_key(&source);
            *roles.entry(source).or_default() |= RoleFlags::NAT_SOURCE
                | if shared { RoleFlags::empty() } else { RoleFlags::DEDICATED };
        }
        let interface = |name: &String| {
            let link = host.link(name)?;
            Some(Interface { mac: mac(link.mac?), ifindex: link.index, mtu: link.mtu })
        };
        let listener = |(index, family): (usize, Family)| {
            let service = &config.services[index];
            Listener {
                service: service.name.clone(),
                vips: service
                    .vips
                    .iter()
                    .copied()
                    .filter(|&vip| Family::of(vip) == family)
                    .collect(),
                protocol: service.protocol,
                ports: service.ports,
                allow: service.allow.as_ref().map(|nets| {
                    nets.iter().copied().filter(|net| Family::of(net.addr()) == family).collect()
                }),
            }
        };
        Self {
            interfaces: config
                .interfaces
                .iter()
                .map(|name| interface(name).unwrap_or_default())
                .collect(),
            loopback: host.loopback().map_or(1, |link| link.index),
            ephemeral: host.ephemeral,
            gue_port: config.gue_port,
            sync: config.sync.is_some(),
            nat_sources: config.nat_sources.clone(),
            roles,
            pools: pools(config).map(listener).collect(),
        }
    }
}
