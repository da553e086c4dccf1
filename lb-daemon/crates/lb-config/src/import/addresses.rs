//! Finds the VIPs that a wildcard `bind` stands for.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use super::Options;
use super::report::{Place, Report};
use lb_core::model::PortRange;

/// Which of a cluster's VIPs a service belongs on.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Api,
    Ingress,
}

impl Role {
    pub fn of(port: u16) -> Option<Self> {
        match port {
            6443 | 22623 => Some(Self::Api),
            80 | 443 => Some(Self::Ingress),
            _ => None,
        }
    }
}

/// The families that a wildcard takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Families {
    pub ipv4: bool,
    pub ipv6: bool,
}

impl Families {
    pub const BOTH: Self = Self { ipv4: true, ipv6: true };

    pub fn has(self, address: &IpAddr) -> bool {
        if address.is_ipv4() { self.ipv4 } else { self.ipv6 }
    }
}

pub struct Vips<'a> {
    flags: &'a [(Option<u16>, IpAddr)],
    used: HashSet<(Option<u16>, IpAddr)>,
    pub api: Vec<IpAddr>,
    pub ingress: Vec<IpAddr>,
    pub vrrp: Vec<IpAddr>,
    pub may_ask: bool,
    missing: BTreeMap<PortRange, Place>,
}

impl<'a> Vips<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self {
            flags: &options.vips,
            used: HashSet::new(),
            api: Vec::new(),
            ingress: Vec::new(),
            vrrp: Vec::new(),
            may_ask: true,
            missing: BTreeMap::new(),
        }
    }

    fn flagged(&mut self, chosen: impl Fn(Option<u16>) -> bool) -> Vec<IpAddr> {
        let mut found = Vec::new();
        for (port, address) in self.flags.iter().filter(|(port, _)| chosen(*port)) {
            self.used.insert((*port, *address));
            found.extend((!found.contains(address)).then_some(*address));
        }
        found
    }

    /// What `--vip PORT=ADDRESS` gives.
    pub fn for_port(&mut self, ports: PortRange) -> Vec<IpAddr> {
        self.flagged(|port| port.is_some_and(|port| ports.contains(port)))
    }

    /// What `--vip` gives, with the port or else without one.
    pub fn given(&mut self, ports: PortRange) -> Vec<IpAddr> {
        let found = self.for_port(ports);
        if found.is_empty() { self.flagged(|port| port.is_none()) } else { found }
    }

    /// Flags come first, then the cluster's VIPs, then keepalived's.
    pub fn find(
        &mut self,
        ports: PortRange,
        role: Option<Role>,
        families: Families,
    ) -> Vec<IpAddr> {
        let mut found = self.given(ports);
        if found.is_empty() {
            found = match role {
                Some(Role::Api) => self.api.clone(),
                Some(Role::Ingress) => self.ingress.clone(),
                None => Vec::new(),
            };
            found.retain(|vip| families.has(vip));
        }
        if found.is_empty() {
            found = self.vrrp.iter().copied().filter(|vip| families.has(vip)).collect();
        }
        found
    }

    pub fn note_wildcard(&mut self, place: &Place, ports: PortRange, report: &mut Report) {
        if self.given(ports).is_empty() {
            let text = "this wildcard took the host's own addresses too, and now takes only the VIPs; `--vip` can list more";
            report.note(place, text);
        }
    }

    pub fn ask(&mut self, place: &Place, ports: PortRange) {
        self.missing.entry(ports).or_insert_with(|| place.clone());
    }

    pub fn is_asking(&self) -> bool {
        !self.missing.is_empty()
    }

    pub fn finish(&self, first_file: &Place, report: &mut Report) {
        for (port, address) in self.flags.iter().filter(|flag| !self.used.contains(flag)) {
            let port = port.map(|port| format!("{port}=")).unwrap_or_default();
            report.note(
                first_file,
                format!("`--vip {port}{address}` is unused: no wildcard takes it"),
            );
        }
        let Some((first, place)) = self.missing.first_key_value().filter(|_| self.may_ask) else {
            return;
        };
        let ports: Vec<_> = self.missing.keys().take(100).map(PortRange::to_string).collect();
        let help = format!(
            "add `--vip ADDRESS` for every port or `--vip {}=ADDRESS` for one; it may be the balancer's own address",
            first.first
        );
        report.error(place, format!("the files give no VIP for port {}", ports.join(", ")), help);
    }
}
