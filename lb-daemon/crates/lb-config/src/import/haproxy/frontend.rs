//! The frontend half of a proxy: where it listens, and which backend a connection goes to.

use std::net::IpAddr;
use std::time::Duration;

use super::acl::{Access, Condition, Connection, Test};
use super::check;
use super::sections::{Kind, Proxy};
use super::syntax::{self, Host, Line};
use crate::import::addresses::Families;
use crate::import::among;
use crate::import::report::Report;
use crate::values::{Problem, quote};
use lb_core::model::PortRange;

const VALUED_OPTIONS: &str = "alpn backlog ca-file ciphers ciphersuites crt crt-list gid group id \
    interface level maxconn mode mss name namespace nice npn process proto shards ssl-max-ver \
    ssl-min-ver tcp-ut thread uid user verify";
const HARMLESS_OPTIONS: &str =
    "backlog defer-accept id name nice process shards tfo thread transparent v4v6 v6only";

pub struct Bind<'a> {
    pub line: &'a Line,
    pub host: Host,
    pub ports: PortRange,
    /// For a wildcard.
    pub families: Families,
    pub breaks: Option<String>,
    /// Options that are not carried over.
    pub lost: Vec<&'a str>,
}

impl Bind<'_> {
    pub fn is_wildcard(&self) -> bool {
        matches!(self.host, Host::Address(address) if address.is_unspecified())
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.host {
            Host::Address(address) if !address.is_unspecified() => Some(address),
            _ => None,
        }
    }
}

pub struct Frontend<'a> {
    pub proxy: &'a Proxy,
    pub binds: Vec<Bind<'a>>,
    pub access: Access<'a>,
    pub routes: Vec<Condition<'a>>,
    pub client_timeout: Option<Duration>,
}

impl<'a> Frontend<'a> {
    pub fn read(proxy: &'a Proxy, report: &mut Report) -> Self {
        let lines = |keyword| proxy.own.iter().filter(move |line| line.words[0] == keyword);
        let mut binds = Vec::new();
        for line in lines("bind") {
            for address in line.words[1].split(',').filter(|address| !address.is_empty()) {
                match report.take(&line.place, bind(line, address)) {
                    Some(None) => {
                        let text = format!(
                            "{} is not a TCP address, and nothing listens there now",
                            quote(address)
                        );
                        report.note(&line.place, text);
                    }
                    read => binds.extend(read.flatten()),
                }
            }
        }
        Self {
            proxy,
            binds,
            access: Access::read(proxy, report),
            routes: lines("use_backend").map(|line| Condition::read(line, proxy, report)).collect(),
            client_timeout: check::timeout(proxy, "client", "clitimeout", report),
        }
    }

    /// The line that names the backend, with `None` for a `listen` section's own servers.
    /// The error is a rule that needs more than the VIP and the port.
    pub fn route(&self, connection: Connection) -> Result<Option<&'a Line>, &Condition<'a>> {
        let fallback = self.proxy.last(&["default_backend"]);
        let mut undecided: Vec<&Condition<'a>> = Vec::new();
        let mut chosen = fallback;
        for rule in &self.routes {
            match rule.holds(connection) {
                Some(false) => {}
                Some(true) if !rule.line.words[1].contains('%') => {
                    chosen = Some(rule.line);
                    break;
                }
                _ => undecided.push(rule),
            }
        }
        let differs =
            |rule: &&Condition<'a>| chosen.is_none_or(|line| line.words[1] != rule.line.words[1]);
        undecided.into_iter().find(differs).map_or(Ok(chosen), Err)
    }

    pub fn forwards(&self) -> bool {
        let serves = |line: &Line| among(&line.words[0], "server server-template dispatch");
        !self.routes.is_empty()
            || self.proxy.own.iter().any(|line| line.words[0] == "default_backend")
            || self.proxy.kind == Kind::Listen && self.proxy.own.iter().any(serves)
            || self.proxy.last(&["default_backend"]).is_some()
                && !super::listeners::is_one(self.proxy)
    }

    /// Cuts a range wherever a `dst_port` test could tell two ports apart.
    pub fn split(&self, ports: PortRange) -> Vec<PortRange> {
        let tests = self.routes.iter().chain(self.access.conditions()).flat_map(Condition::tests);
        let ranges =
            tests.flat_map(|test| if let Test::Port(ranges) = test { &ranges[..] } else { &[] });
        let edges = ranges.flat_map(|range| [*range.start(), range.end().saturating_add(1)]);
        let inside = |edge: &u16| (ports.first..=ports.last).contains(edge);
        let mut starts: Vec<_> = edges
            .filter_map(|edge| edge.try_into().ok())
            .filter(inside)
            .chain([ports.first])
            .collect();
        starts.sort_unstable();
        starts.dedup();
        let lasts = starts.iter().skip(1).map(|next| next - 1).chain([ports.last]);
        starts.iter().zip(lasts).map(|(&first, last)| PortRange { first, last }).collect()
    }
}

fn bind<'a>(line: &'a Line, address: &str) -> Result<Option<Bind<'a>>, Problem> {
    let (host, ports) = syntax::address(address)?;
    if host == Host::NotTcp {
        return Ok(None);
    }
    let ports = syntax::ports(ports)?;
    let (mut words, mut options) = (line.words[2..].iter().map(String::as_str), Vec::new());
    while let Some(word) = words.next() {
        options.push(word);
        if among(word, VALUED_OPTIONS) {
            words.next();
        }
    }
    let ipv6 = matches!(host, Host::Address(IpAddr::V6(_)));
    let breaks = options.iter().find_map(|option| match *option {
        "ssl" => Some("`ssl` ends TLS on the balancer, and Fairlead only passes it through".into()),
        "accept-proxy" | "accept-netscaler-cip" => {
            Some(format!("the header that `{option}` takes off would reach the servers"))
        }
        "proto" | "namespace" => {
            Some(format!("`{option}` needs a proxy that makes its own connections"))
        }
        _ => None,
    });
    // On Linux, `::` takes IPv4 too.
    let families = Families { ipv4: !ipv6 || !options.contains(&"v6only"), ipv6 };
    options.retain(|option| !among(option, HARMLESS_OPTIONS));
    Ok(Some(Bind { line, host, ports, families, breaks, lost: options }))
}
