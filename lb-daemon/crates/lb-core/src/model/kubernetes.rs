//! The `kubernetes` section, and what sets a cluster's services apart from the file's.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::{Forward, Service};

#[derive(Clone, Debug, PartialEq)]
pub struct Kubernetes {
    /// `None` takes the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// `None` serves the Services that have no `loadBalancerClass`.
    pub class: Option<String>,
    pub pools: Vec<AddressPool>,
    pub defaults: ClusterDefaults,
}

/// The file's `defaults`. What it leaves out is `None` here, if the usual value depends on the Service.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterDefaults {
    pub service: Box<Service>,
    pub forward: Option<Forward>,
    pub idle_timeout: Option<Duration>,
    pub rise: Option<u32>,
    pub down_interval: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressPool {
    pub name: String,
    pub addresses: Vec<AddressRange>,
    /// The id of the VRRP group that its addresses follow.
    pub vrrp: Option<u8>,
    pub auto_assign: bool,
    /// Empty admits all.
    pub namespaces: Vec<String>,
}

impl AddressPool {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|range| range.contains(address))
    }

    pub fn admits(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|it| it == namespace)
    }

    pub fn size(&self) -> u128 {
        self.addresses.iter().map(AddressRange::size).fold(0, u128::saturating_add)
    }
}

/// Both ends are included, and are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AddressRange {
    pub first: IpAddr,
    pub last: IpAddr,
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl AddressRange {
    pub fn contains(&self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    pub fn size(&self) -> u128 {
        (number(self.last) - number(self.first)).saturating_add(1)
    }

    /// How many addresses lie between it and `address`, if that is of its family.
    pub fn distance(&self, address: IpAddr) -> Option<u128> {
        let nearest = address.clamp(self.first, self.last);
        (address.is_ipv4() == self.first.is_ipv4())
            .then(|| number(nearest).abs_diff(number(address)))
    }

    pub fn iter(&self) -> impl Iterator<Item = IpAddr> + use<> {
        let ipv4 = self.first.is_ipv4();
        (number(self.first)..=number(self.last)).map(move |bits| match ipv4 {
            true => Ipv4Addr::from_bits(bits as u32).into(),
            false => Ipv6Addr::from_bits(bits).into(),
        })
    }

    /// The fewest networks that make it up.
    pub fn networks(&self) -> Vec<IpNet> {
        let subnets: ipnet::IpSubnets = match (self.first, self.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => ipnet::Ipv4Subnets::new(first, last, 0).into(),
            (IpAddr::V6(first), IpAddr::V6(last)) => ipnet::Ipv6Subnets::new(first, last, 0).into(),
            _ => return Vec::new(),
        };
        subnets.collect()
    }
}

impl From<IpNet> for AddressRange {
    fn from(net: IpNet) -> Self {
        Self { first: net.network(), last: net.broadcast() }
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.networks()[..] {
            _ if self.first == self.last => write!(f, "{}", self.first),
            [net] => write!(f, "{net}"),
            _ => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClusterService {
    /// This host is a node, so its own kube-proxy serves its pods and what a peer has balanced.
    pub on_node: bool,
    pub sharing: BackendSharing,
}

/// Services times nodes can be millions, so Services that go to every node can share them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BackendSharing {
    None,
    NodeSet,
    /// The name of a node set.
    Uses(String),
}
