//! The frontend half of a proxy: where it listens, and which backend a connection goes to.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use super::access::Access;
use super::acl::{Acls, Condition, Connection, Test};
use super::check;
use super::sections::{Kind, Proxy};
use super::syntax::{self, Host, Line};
use crate::import::addresses::Families;
use crate::import::among;
use crate::import::report::{Findings, Loss, Report, lost, unknown};
use crate::values::Problem;
use lb_core::limits::MAX_IMPORT_LINES;
use lb_core::model::PortRange;

/// About HAProxy's own socket, or about TLS and QUIC, which are reported by themselves.
const HARMLESS_VALUES: &str = "alpn backlog ca-file ca-ignore-err ca-sign-file ca-sign-pass \
    ca-verify-file cc ciphers ciphersuites client-sigalgs crl-file crt crt-ignore-err crt-list \
    curves default-crt ecdhe ech expose-fd gid group guid-prefix id idle-ping ktls label level \
    mode name nbconn nice npn process quic-cc-algo quic-socket severity-output shards sigalgs \
    ssl-max-ver ssl-min-ver tcp-ss thread tls-ticket-keys uid user verify";
const HARMLESS_FLAGS: &str = "allow-0rtt defer-accept force-sslv3 force-tlsv10 force-tlsv11 \
    force-tlsv12 force-tlsv13 generate-certificates no-alpn no-ca-names no-sslv3 no-strict-sni \
    no-tls-tickets no-tlsv10 no-tlsv11 no-tlsv12 no-tlsv13 prefer-client-ciphers \
    quic-force-retry strict-sni tfo tls-tickets transparent v4v6 v6only";

pub struct Bind<'a> {
    pub line: &'a Line,
    pub host: Host,
    pub ports: PortRange,
    /// For a wildcard.
    pub families: Families,
    /// Of the line's options.
    pub found: Rc<Findings>,
}

impl Bind<'_> {
    pub fn breaks(&self) -> Option<&String> {
        self.found.0.iter().find(|(loss, ..)| *loss == Loss::Port).map(|(.., cause)| cause)
    }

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
    /// The lines that bind something other than a TCP port.
    pub other_binds: Vec<&'a Line>,
    /// The steps of one call of [`Self::route`].
    pub route_cost: usize,
    pub default_backend: Option<&'a Line>,
    /// Each port that a test of `dst_port` or Host can tell from the one below it, in order.
    port_edges: Vec<u16>,
}

impl<'a> Frontend<'a> {
    pub fn read(proxy: &'a Proxy, report: &mut Report) -> Self {
        let lines = |keyword| proxy.own.iter().filter(move |line| line.words[0] == keyword);
        let (mut binds, mut other_binds) = (Vec::new(), Vec::new());
        for line in &proxy.binds {
            let found = Rc::new(options(line, report));
            for address in line.words[1].split(',').filter(|address| !address.is_empty()) {
                if binds.len() >= MAX_IMPORT_LINES {
                    report.give_up(&line.place, MAX_IMPORT_LINES, "binds");
                }
                if !report.spend(&line.place, 100 + line.words.len()) {
                    break;
                }
                match report.take(&line.place, bind(line, address, &found)) {
                    Some(None) => other_binds.push(line),
                    read => binds.extend(read.flatten()),
                }
            }
        }
        let acls = Acls::read(proxy);
        let access = Access::read(&acls, report);
        let mut routes = Vec::new();
        for line in lines("use_backend") {
            let rule = Condition::read(line, &acls, report);
            if !report.spend(&line.place, 20 * rule.cost()) {
                break;
            }
            routes.push(rule);
        }
        Self {
            proxy,
            binds,
            port_edges: port_edges(routes.iter().chain(access.conditions())),
            route_cost: routes.iter().map(Condition::cost).sum(),
            access,
            routes,
            client_timeout: check::timeout(proxy, "client", "clitimeout", report),
            other_binds,
            default_backend: proxy.last(&["default_backend"]),
        }
    }

    /// The line that names the backend, with `None` for a `listen` section's own servers.
    /// The error is a rule that needs more than is known of the connection.
    pub fn route(&self, connection: Connection<'_>) -> Result<Option<&'a Line>, &Condition<'a>> {
        let mut undecided: Vec<&Condition<'a>> = Vec::new();
        let mut chosen = self.default_backend;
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
            || self.default_backend.is_some() && !super::listeners::is_one(self.proxy)
    }

    /// Cuts a range wherever a `dst_port` test could tell two ports apart.
    pub fn split(&self, ports: PortRange) -> Vec<PortRange> {
        let above =
            &self.port_edges[self.port_edges.partition_point(|edge| *edge <= ports.first)..];
        let inside = &above[..above.partition_point(|edge| *edge <= ports.last)];
        let firsts = [ports.first].into_iter().chain(inside.iter().copied());
        let lasts = inside.iter().map(|next| next - 1).chain([ports.last]);
        firsts.zip(lasts).map(|(first, last)| PortRange { first, last }).collect()
    }
}

fn port_edges<'a, 'b: 'a>(conditions: impl Iterator<Item = &'a Condition<'b>>) -> Vec<u16> {
    let ranges = conditions.flat_map(Condition::tests).flat_map(|test| match test {
        Test::Port(ranges) => ranges.clone(),
        Test::Name(test) => test.ports().map(|port| port.into()..=port.into()).collect(),
        _ => Vec::new(),
    });
    let edges = ranges.flat_map(|range| [*range.start(), range.end().saturating_add(1)]);
    let mut edges: Vec<_> = edges.filter_map(|edge| edge.try_into().ok()).collect();
    edges.sort_unstable();
    edges.dedup();
    edges
}

fn bind<'a>(
    line: &'a Line,
    address: &str,
    found: &Rc<Findings>,
) -> Result<Option<Bind<'a>>, Problem> {
    let (host, ports) = syntax::address(address)?;
    if host == Host::NotTcp {
        return Ok(None);
    }
    let ipv6 = matches!(host, Host::Address(IpAddr::V6(_)));
    // On Linux, `::` takes IPv4 too.
    let families =
        Families { ipv4: !ipv6 || !line.words.iter().any(|word| word == "v6only"), ipv6 };
    Ok(Some(Bind { line, host, ports: syntax::ports(ports)?, families, found: found.clone() }))
}

fn options(line: &Line, report: &mut Report) -> Findings {
    let (mut found, mut words) = (Findings::default(), line.words[2..].iter());
    while let Some(word) = words.next().filter(|_| report.spend(&line.place, 100)) {
        let header = || format!("the header that `{word}` takes off would reach the servers");
        let (loss, text) = match word.as_str() {
            "ssl" => (
                Loss::Port,
                "`ssl` ends TLS on the balancer, and Fairlead only passes it through".into(),
            ),
            "accept-proxy" | "accept-netscaler-cip" => (Loss::Port, header()),
            "proto" | "namespace" | "tcp-md5sig" => {
                (Loss::Port, format!("`{word}` needs a proxy that makes its own connections"))
            }
            "interface" => {
                (Loss::Setting, lost(word, "the port is open on every listed interface"))
            }
            "mss" => (Loss::Setting, lost(word, "clients on a narrow path may hang")),
            "maxconn" | "tcp-ut" => (Loss::Harmless, lost(word, "a VIP's port has no such option")),
            _ if among(word, HARMLESS_FLAGS) => continue,
            _ if among(word, HARMLESS_VALUES) => {
                words.next();
                continue;
            }
            // What follows may be its value.
            _ => {
                report.leave_out(&line.place, unknown(word, "HAProxy"));
                break;
            }
        };
        if !among(word, "ssl accept-proxy") {
            words.next();
        }
        found.add(loss, &line.place, text);
    }
    found
}
