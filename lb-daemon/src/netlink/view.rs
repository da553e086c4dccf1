//! What the kernel holds, as far as presence cares.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub links: Vec<Link>,
    /// The addresses that we did not add.
    pub own: Vec<Address>,
    pub ours: Vec<Address>,
    /// Ours only.
    pub routes: BTreeSet<Route>,
    /// Ours only.
    pub rules: BTreeSet<Rule>,
    /// The default routes' next hops, best first. Read only for `reply_via_gateway`.
    pub gateways: Vec<(IpAddr, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Up, and with a carrier.
    pub running: bool,
    pub mac: Option<[u8; 6]>,
    pub vlan_parent: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
    /// An IPv4 address that goes when its subnet's primary one does, unless it is promoted.
    pub secondary: bool,
    /// Not waiting for, nor failed by, duplicate address detection.
    pub usable: bool,
    /// Seconds left; `None` for ever.
    pub lifetime: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: u32,
    pub to: IpNet,
    pub metric: u32,
    pub via: Option<IpAddr>,
    /// `None` leaves the choice to the kernel.
    pub link: Option<u32>,
}

impl Route {
    pub fn is_met_by(&self, found: &Self) -> bool {
        *found == Self { link: self.link.or(found.link), ..*self }
    }
}

/// Sends what a VIP says to a local subnet through the gateway's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub from: IpAddr,
    pub to: IpNet,
}

/// The same in every network namespace.
pub const LOOPBACK: u32 = 1;

impl Host {
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn link_at(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_name(&self, index: u32) -> &str {
        self.link_at(index).map_or("a missing interface", |link| &link.name)
    }

    /// The listed interfaces in their order, and then the VLAN devices on them.
    pub fn served(&self, interfaces: &[String]) -> Vec<&Link> {
        let mut served: Vec<_> = interfaces.iter().filter_map(|name| self.link(name)).collect();
        let parents: Vec<_> = served.iter().map(|link| Some(link.index)).collect();
        served.extend(self.links.iter().filter(|link| parents.contains(&link.vlan_parent)));
        served
    }

    /// The served interface whose subnet holds the address most closely, or else the first.
    pub fn home_of(&self, address: IpAddr, interfaces: &[String]) -> Option<&Link> {
        let closeness = |link: &Link| {
            let holding =
                self.own.iter().filter(|own| own.link == link.index && own.net.contains(&address));
            holding.map(|own| own.net.prefix_len()).max()
        };
        let served = self.served(interfaces).into_iter().rev();
        let closest =
            served.filter_map(|link| Some((closeness(link)?, link))).max_by_key(|found| found.0);
        closest.map(|found| found.1).or_else(|| self.link(interfaces.first()?))
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
