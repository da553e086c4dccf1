//! How packets get from this host to a backend.

use std::net::IpAddr;

use crate::topology::Mac;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackendRoute {
    /// The host's address on this route.
    pub source: IpAddr,
    /// `None` when the backend is this host.
    pub egress: Option<Egress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Egress {
    /// The listed interface, and a tag for it or 0.
    pub ifindex: u32,
    pub vlan: u16,
    /// The link that the route names, which differs from `ifindex` for a VLAN device.
    pub link: u32,
    pub own_mac: Mac,
    pub gateway: Option<IpAddr>,
    pub next_mac: Option<Mac>,
    pub mtu: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reachability {
    /// The last route that worked, which open connections go on using.
    pub route: Option<BackendRoute>,
    /// Why no route works now.
    pub fault: Option<String>,
}

impl Reachability {
    pub fn working(&self) -> Option<BackendRoute> {
        self.route.filter(|_| self.fault.is_none())
    }
}
