//! Conditions, as far as a connection's addresses and port decide them (the manual, section 7).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

use super::sections::Proxy;
use super::syntax::Line;
use crate::import::report::Report;
use crate::values::quote;

#[derive(Clone, Debug)]
pub enum Test {
    Always(bool),
    Source(Vec<IpNet>),
    Destination(Vec<IpNet>),
    Port(Vec<RangeInclusive<u32>>),
    /// The named backend has this many servers up.
    Servers(String, Vec<RangeInclusive<u32>>),
    /// A client's counter in a stick table; taken to be under its limit.
    Rate,
    /// Needs the payload, or a file of patterns.
    Other(String),
}

#[derive(Clone, Debug)]
pub struct Term {
    pub negated: bool,
    /// Any one will do.
    pub tests: Vec<Test>,
}

pub struct Condition<'a> {
    pub line: &'a Line,
    pub unless: bool,
    /// Met by all the terms of any one alternative.
    pub alternatives: Vec<Vec<Term>>,
}

/// What is known of a connection.
#[derive(Clone, Copy, Default)]
pub struct Connection {
    pub source: Option<IpAddr>,
    pub vip: Option<IpAddr>,
    pub port: Option<u16>,
}

fn networks(values: &[&str]) -> Option<Vec<IpNet>> {
    let network = |text: &&str| match text.split_once('/') {
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
        Some((host, mask)) if mask.contains('.') => {
            IpNet::with_netmask(host.parse().ok()?, mask.parse().ok()?).ok()
        }
        Some(_) => text.parse().ok(),
    };
    values.iter().map(network).collect()
}

fn numbers(values: &[&str]) -> Option<Vec<RangeInclusive<u32>>> {
    let (mut operator, mut ranges) = ("eq", Vec::new());
    for value in values {
        if ["eq", "ge", "gt", "le", "lt"].contains(value) {
            operator = value;
        } else if let Some((low, high)) = value.split_once([':', '-']) {
            let end =
                |text: &str, open| if text.is_empty() { Some(open) } else { text.parse().ok() };
            ranges.push(end(low, 0)?..=end(high, u32::MAX)?);
        } else {
            let number: u32 = value.parse().ok()?;
            ranges.push(match operator {
                "ge" => number..=u32::MAX,
                "gt" => number.checked_add(1)?..=u32::MAX,
                "le" => 0..=number,
                "lt" => 0..=number.checked_sub(1)?,
                _ => number..=number,
            });
        }
    }
    Some(ranges)
}

fn test(words: &[&str], proxy: &Proxy) -> Test {
    let Some((fetch, mut values)) = words.split_first() else { return Test::Other("{ }".into()) };
    while let ["-m", "ip" | "int", rest @ ..] | ["-i" | "-n" | "--", rest @ ..] = values {
        values = rest;
    }
    let (name, argument) = fetch.split_once('(').unwrap_or((fetch, ")"));
    let known = match (name, argument.strip_suffix(')')) {
        ("always_true", _) => Some(Test::Always(true)),
        ("always_false", _) => Some(Test::Always(false)),
        ("src", _) => networks(values).map(Test::Source),
        ("dst", _) => networks(values).map(Test::Destination),
        ("dst_port", _) => numbers(values).map(Test::Port),
        ("nbsrv", Some(backend)) => {
            let backend = if backend.is_empty() { &proxy.name } else { backend };
            numbers(values).map(|counts| Test::Servers(backend.into(), counts))
        }
        _ => {
            let counts = ["sc_", "sc0_", "sc1_", "sc2_", "src_conn_", "src_http_", "src_sess_"];
            let is_limit = matches!(values, ["gt" | "ge", _]);
            (is_limit && counts.iter().any(|start| name.starts_with(start))).then_some(Test::Rate)
        }
    };
    known.unwrap_or_else(|| {
        Test::Other(if values.contains(&"-f") { format!("{name} -f") } else { name.into() })
    })
}

fn named(name: &str, proxy: &Proxy) -> Option<Vec<Test>> {
    let defines = |line: &&Line| line.words[0] == "acl" && line.words[1] == name;
    let tests: Vec<_> =
        proxy.lines().filter(defines).map(|line| test(&line.parts()[2..], proxy)).collect();
    let built_in = match name {
        _ if !tests.is_empty() => return Some(tests),
        "TRUE" | "FALSE" => Test::Always(name == "TRUE"),
        "LOCALHOST" => Test::Source(networks(&["127.0.0.0/8", "::1"])?),
        _ if !name.contains(|c: char| c.is_ascii_lowercase()) => Test::Other(name.into()),
        _ => return None,
    };
    Some(vec![built_in])
}

impl<'a> Condition<'a> {
    /// A line with no `if` or `unless` always applies.
    pub fn read(line: &'a Line, proxy: &Proxy, report: &mut Report) -> Self {
        let parts = line.parts();
        let start = parts.iter().position(|word| ["if", "unless"].contains(word));
        let unless = start.is_some_and(|start| parts[start] == "unless");
        let mut words = parts[start.map_or(parts.len(), |start| start + 1)..].iter().copied();
        let (mut alternatives, mut terms, mut negated) = (Vec::new(), Vec::new(), false);
        while let Some(word) = words.next() {
            let name = word.trim_start_matches('!');
            negated ^= (word.len() - name.len()) % 2 == 1;
            let tests = match name {
                "" => continue,
                "or" | "||" => {
                    alternatives.push(std::mem::take(&mut terms));
                    continue;
                }
                "{" if words.clone().any(|word| word == "}") => {
                    let inner: Vec<_> = words.by_ref().take_while(|word| *word != "}").collect();
                    vec![test(&inner, proxy)]
                }
                _ => named(name, proxy).unwrap_or_else(|| {
                    let message = format!(
                        "{} is neither an ACL of this section nor a closed {{ }}",
                        quote(name)
                    );
                    report.error(&line.place, message, "check that the file is whole");
                    Vec::new()
                }),
            };
            terms.push(Term { negated: std::mem::take(&mut negated), tests });
        }
        if start.is_some() && terms.is_empty() {
            report.error(&line.place, "the condition is cut short", "check that the file is whole");
        }
        alternatives.push(terms);
        Self { line, unless, alternatives }
    }

    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.alternatives.iter().flatten().flat_map(|term| &term.tests)
    }

    /// `None` if that depends on more than is known.
    pub fn holds(&self, connection: Connection) -> Option<bool> {
        let inside =
            |nets: &[IpNet], address: IpAddr| nets.iter().any(|net| net.contains(&address));
        let test = |test: &Test| match test {
            Test::Always(value) => Some(*value),
            Test::Rate => Some(false),
            Test::Source(nets) => Some(inside(nets, connection.source?)),
            Test::Destination(nets) => Some(inside(nets, connection.vip?)),
            Test::Port(ranges) => {
                connection.port.map(|port| ranges.iter().any(|range| range.contains(&port.into())))
            }
            Test::Servers(..) | Test::Other(_) => None,
        };
        let fails = |term: &Term| any(term.tests.iter().map(test)).map(|met| met == term.negated);
        let met = |terms: &Vec<Term>| any(terms.iter().map(fails)).map(|failed| !failed);
        any(self.alternatives.iter().map(met)).map(|met| met != self.unless)
    }

    /// What it turns on, for a message.
    pub fn subject(&self) -> &str {
        let subject = |test: &'_ Test| matches!(test, Test::Other(_) | Test::Servers(..));
        match self.tests().find(|test| subject(test)) {
            Some(Test::Other(fetch)) => fetch,
            Some(_) => "nbsrv",
            None => "src",
        }
    }
}

fn any(values: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(false);
    for value in values {
        match value {
            Some(true) => return value,
            Some(false) => {}
            None => outcome = None,
        }
    }
    outcome
}

/// The clients that `admits` lets in, given that only `conditions` tell clients apart.
pub fn sources<'a, 'b: 'a, E>(
    conditions: impl Iterator<Item = &'a Condition<'b>>,
    admits: impl Fn(IpAddr) -> Result<bool, E>,
) -> Result<Vec<IpNet>, E> {
    let number = |address: IpAddr| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let mentioned: Vec<_> = conditions
        .flat_map(Condition::tests)
        .flat_map(|test| if let Test::Source(nets) = test { nets.clone() } else { Vec::new() })
        .collect();
    let mut admitted = Vec::new();
    for (ipv4, top) in [(true, u128::from(u32::MAX)), (false, u128::MAX)] {
        // Between one edge and the next, every address fares alike.
        let family = mentioned.iter().filter(|net| net.addr().is_ipv4() == ipv4);
        let edges =
            family.flat_map(|net| [number(net.network()), number(net.broadcast()).wrapping_add(1)]);
        let mut starts: Vec<_> = edges.chain([0]).filter(|edge| *edge <= top).collect();
        starts.sort_unstable();
        starts.dedup();
        for (index, &first) in starts.iter().enumerate() {
            let last = starts.get(index + 1).map_or(top, |next| next - 1);
            if ipv4 {
                let (first, last) = (Ipv4Addr::from(first as u32), Ipv4Addr::from(last as u32));
                if admits(first.into())? {
                    admitted.extend(Ipv4Subnets::new(first, last, 0).map(IpNet::V4));
                }
            } else if admits(Ipv6Addr::from(first).into())? {
                admitted.extend(Ipv6Subnets::new(first.into(), last.into(), 0).map(IpNet::V6));
            }
        }
    }
    Ok(IpNet::aggregate(&admitted))
}

/// A proxy's rules that accept or refuse, each with its stage and whether it accepts.
pub struct Access<'a>(Vec<(&'a str, bool, Condition<'a>)>);

impl<'a> Access<'a> {
    pub fn read(proxy: &'a Proxy, report: &mut Report) -> Self {
        let mut rules = Vec::new();
        for line in proxy.lines() {
            let (stage, action) = match *line.parts().as_slice() {
                ["tcp-request", stage, action, ..] => (stage, action),
                ["http-request", action, ..] if proxy.mode() == "http" => ("http", action),
                ["block", ..] if proxy.mode() == "http" => ("block", "deny"),
                _ => continue,
            };
            let accepts = ["accept", "allow"].contains(&action);
            if accepts || ["reject", "deny", "silent-drop", "tarpit"].contains(&action) {
                rules.push((stage, accepts, Condition::read(line, proxy, report)));
            }
        }
        Self(rules)
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition<'a>> {
        self.0.iter().map(|(_, _, condition)| condition)
    }

    /// In each stage the first rule that holds decides. The error is a rule that cannot be judged.
    pub fn admits(&self, connection: Connection) -> Result<bool, &Condition<'a>> {
        for stage in ["connection", "session", "content", "block", "http"] {
            let mut may_have_accepted = None;
            for (_, accepts, condition) in self.0.iter().filter(|(other, ..)| *other == stage) {
                match (condition.holds(connection), accepts) {
                    (Some(false), _) => {}
                    (Some(true), true) => break,
                    (None, true) => may_have_accepted = Some(condition),
                    (Some(true), false) => return may_have_accepted.map_or(Ok(false), Err),
                    (None, false) => return Err(condition),
                }
            }
        }
        Ok(true)
    }
}
