//! Conditions, as far as a connection's addresses, port and name decide them (the manual, section 7).

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;

use ipnet::IpNet;

use super::name_acl::{self, Fetch, Name, NameTest};
use super::sections::Proxy;
use super::syntax::Line;
use crate::import::report::Report;
use crate::values::quote;

#[derive(Clone, Debug)]
pub enum Test {
    Always(bool),
    /// Aggregated, and so in order, once it is part of a [`Term`].
    Source(Vec<IpNet>),
    Destination(Vec<IpNet>),
    Port(Vec<RangeInclusive<u32>>),
    /// The named backend has this many servers up.
    Servers(String, Vec<RangeInclusive<u32>>),
    /// A client's counter in a stick table; taken to be under its limit.
    Rate,
    Name(NameTest),
    /// The connection starts with a TLS ClientHello.
    ClientHello,
    /// Needs the payload, or a file of patterns.
    Other(String),
}

#[derive(Clone, Debug)]
pub struct Term {
    pub negated: bool,
    /// Any one will do.
    pub tests: Rc<[Test]>,
}

impl Test {
    fn entries(&self) -> usize {
        match self {
            Self::Source(nets) | Self::Destination(nets) => nets.len(),
            Self::Port(ranges) => ranges.len(),
            Self::Name(test) => test.patterns.len(),
            _ => 0,
        }
    }
}

/// The same tests in a few items, however many lines an ACL has.
pub fn merge(tests: Vec<Test>) -> Rc<[Test]> {
    let (mut sources, mut destinations, mut ports, mut rest) = (vec![], vec![], vec![], vec![]);
    let mut names = Vec::new();
    for test in tests {
        let alike = |other: &&Test| std::mem::discriminant(*other) == std::mem::discriminant(&test);
        match test {
            Test::Source(nets) => sources.extend(nets),
            Test::Destination(nets) => destinations.extend(nets),
            Test::Port(ranges) => ports.extend(ranges),
            Test::Name(_) => names.push(test),
            Test::Always(false) => {}
            // Two of a kind are enough to show that there is more than one.
            _ if rest.iter().filter(alike).count() < 2 => rest.push(test),
            _ => {}
        }
    }
    let lists = [
        Test::Source(IpNet::aggregate(&sources)),
        Test::Destination(IpNet::aggregate(&destinations)),
        Test::Port(ports),
    ];
    lists.into_iter().filter(|test| test.entries() > 0).chain(names).chain(rest).collect()
}

/// The named ACLs of one proxy.
pub struct Acls<'a> {
    pub proxy: &'a Proxy,
    named: HashMap<&'a str, Rc<[Test]>>,
}

impl<'a> Acls<'a> {
    pub fn read(proxy: &'a Proxy) -> Self {
        let mut lines: HashMap<&str, Vec<Test>> = HashMap::new();
        for line in proxy.inherited.iter().filter(|line| line.words[0] == "acl").chain(&proxy.acls)
        {
            lines.entry(&line.words[1]).or_default().push(test(&line.parts()[2..], proxy));
        }
        Self { proxy, named: lines.into_iter().map(|(name, tests)| (name, merge(tests))).collect() }
    }

    fn get(&self, name: &str) -> Option<Rc<[Test]>> {
        let built_in = match name {
            _ if self.named.contains_key(name) => return self.named.get(name).cloned(),
            "TRUE" | "FALSE" => Test::Always(name == "TRUE"),
            "LOCALHOST" => Test::Source(networks(&["127.0.0.0/8", "::1"])?),
            _ if !name.contains(|c: char| c.is_ascii_lowercase()) => Test::Other(name.into()),
            _ => return None,
        };
        Some([built_in].into())
    }
}

pub struct Condition<'a> {
    pub line: &'a Line,
    pub unless: bool,
    /// Met by all the terms of any one alternative.
    pub alternatives: Vec<Vec<Term>>,
}

/// What is known of a connection.
#[derive(Clone, Copy, Default)]
pub struct Connection<'a> {
    pub source: Option<IpAddr>,
    pub vip: Option<IpAddr>,
    pub port: Option<u16>,
    pub name: Option<Name<'a>>,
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
    if let Some(test) = name_acl::read(fetch, values, proxy) {
        return test.map_or_else(Test::Other, Test::Name);
    }
    while let ["-m", "ip" | "int", rest @ ..] | ["-i" | "-n" | "--", rest @ ..] = values {
        values = rest;
    }
    let (name, argument) = fetch.split_once('(').unwrap_or((fetch, ")"));
    let known = match (name, argument.strip_suffix(')')) {
        ("always_true", _) => Some(Test::Always(true)),
        ("always_false", _) => Some(Test::Always(false)),
        ("req.ssl_hello_type" | "req_ssl_hello_type", _)
            if matches!(values, ["1"] | ["eq", "1"]) =>
        {
            Some(Test::ClientHello)
        }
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

impl<'a> Condition<'a> {
    /// A line with no `if` or `unless` always applies.
    pub fn read(line: &'a Line, acls: &Acls<'_>, report: &mut Report) -> Self {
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
                    merge(vec![test(&inner, acls.proxy)])
                }
                _ => acls.get(name).unwrap_or_else(|| {
                    let message = format!(
                        "{} is neither an ACL of this section nor a closed {{ }}",
                        quote(name)
                    );
                    report.error(&line.place, message, "check that the file is whole");
                    Rc::default()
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
        self.alternatives.iter().flatten().flat_map(|term| &*term.tests)
    }

    pub fn name_tests(&self) -> impl Iterator<Item = &NameTest> {
        self.tests().filter_map(|test| if let Test::Name(test) = test { Some(test) } else { None })
    }

    /// The steps of one call of [`Self::holds`].
    pub fn cost(&self) -> usize {
        let cost = |test: &Test| {
            if matches!(test, Test::Port(_) | Test::Name(_)) { 1 + test.entries() } else { 2 }
        };
        self.alternatives.iter().flatten().count() + self.tests().map(cost).sum::<usize>() + 1
    }

    /// How many networks it tests clients against.
    pub fn networks(&self) -> usize {
        self.tests().filter(|test| matches!(test, Test::Source(_))).map(Test::entries).sum()
    }

    /// Its networks, if it is met by them and nothing else.
    pub fn only_sources(&self) -> Option<&[IpNet]> {
        let [terms] = &self.alternatives[..] else { return None };
        let [Term { negated, tests }] = &terms[..] else { return None };
        let [Test::Source(nets)] = &tests[..] else { return None };
        (!negated && !self.unless).then_some(nets)
    }

    /// `None` if that depends on more than is known.
    pub fn holds(&self, connection: Connection<'_>) -> Option<bool> {
        let inside = |nets: &[IpNet], address: IpAddr| {
            let before = &nets[..nets.partition_point(|net| net.network() <= address)];
            before.last().is_some_and(|net| net.contains(&address))
        };
        let test = |test: &Test| match test {
            Test::Always(value) => Some(*value),
            Test::Rate => Some(false),
            Test::Source(nets) => Some(inside(nets, connection.source?)),
            Test::Destination(nets) => Some(inside(nets, connection.vip?)),
            Test::Port(ranges) => {
                connection.port.map(|port| ranges.iter().any(|range| range.contains(&port.into())))
            }
            Test::Name(test) => connection.name.map(|name| test.matches(name)),
            Test::ClientHello => connection
                .name
                .filter(|name| name.fetch == Fetch::Sni && !name.host.is_empty())
                .map(|_| true),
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
            // The rules that accept or refuse are told the client's address, and the others are not.
            None if self.line.words[0].starts_with("use") && self.networks() > 0 => "src",
            None if self.tests().any(|test| matches!(test, Test::ClientHello)) => {
                "req.ssl_hello_type"
            }
            None if self.name_tests().next().is_some() => "the Host of each request",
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
