//! Nodes as they are typed, and the backends and DNS records that they become.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::dns;
use crate::values::{self, Problem};
use crate::writer;
use lb_core::model::{Backend, Location, Service};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Option<String>,
    pub location: Location,
}

impl Node {
    /// Reads `[NAME=]ADDRESS`, where the address may also be a subnet or a host name.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let (name, address) = match text.split_once('=') {
            Some((name, address)) => (Some(dns::domain(name.trim())?), address),
            None => (None, text),
        };
        Ok(Self { name, location: values::location(address.trim())? })
    }

    pub fn network(&self) -> Option<IpNet> {
        match self.location {
            Location::Address(address) => Some(address.into()),
            Location::Subnet(subnet) => Some(subnet),
            Location::Host(_) => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Pool {
    backends: Vec<Backend>,
    exclude: Vec<IpNet>,
    pub records: Vec<(String, Vec<IpAddr>)>,
}

impl Pool {
    /// Unnamed addresses are numbered in each family, so a dual-stack node gets one name.
    pub fn new(nodes: &[Node], role: &str, vips: &[IpAddr]) -> Self {
        let (mut pool, mut counts) = (Self::default(), [0, 0]);
        for Node { name, location } in nodes {
            let name = match location {
                Location::Address(address) => {
                    let count = &mut counts[usize::from(address.is_ipv6())];
                    let name = name.clone().unwrap_or_else(|| match (role, *count) {
                        ("bootstrap", 0) => role.into(),
                        _ => format!("{role}-{count}"),
                    });
                    *count += 1;
                    pool.record(name, *address)
                }
                _ => name.clone().unwrap_or_else(|| values::show_location(location)),
            };
            if let Location::Subnet(subnet) = location {
                let inside = vips.iter().filter(|vip| subnet.contains(*vip));
                pool.exclude.extend(inside.map(|vip| IpNet::from(*vip)));
            }
            pool.backends.push(writer::backend(&name, location.clone()));
        }
        pool.exclude.sort_unstable();
        pool.exclude.dedup();
        pool
    }

    /// Returns the backend's name, which differs for a node's second address.
    fn record(&mut self, name: String, address: IpAddr) -> String {
        let Some((_, known)) = self.records.iter_mut().find(|(other, _)| *other == name) else {
            self.records.push((name.clone(), vec![address]));
            return name;
        };
        known.push(address);
        format!("{name}-{}", if address.is_ipv4() { "v4" } else { "v6" })
    }

    pub fn with_backup(&self, spare: &Self) -> Self {
        let spare =
            spare.backends.iter().map(|backend| Backend { backup: true, ..backend.clone() });
        Self { backends: spare.chain(self.backends.clone()).collect(), ..self.clone() }
    }

    pub fn serve(&self, name: &str, vips: &[IpAddr], port: u16) -> Service {
        Service {
            vips: vips.into(),
            all_backups: self.backends.iter().filter(|backend| backend.backup).count() > 1,
            backends: self.backends.clone(),
            exclude: self.exclude.clone(),
            ..writer::service(name, port)
        }
    }
}
