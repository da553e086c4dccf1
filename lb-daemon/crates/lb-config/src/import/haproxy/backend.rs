//! The backend half of a proxy, as the pool of a service.

use std::collections::HashSet;
use std::time::Duration;

use super::acl::Access;
use super::check::{self, Rules};
use super::keywords::lost;
use super::sections::Proxy;
use super::server::{self, Port, Server};
use super::syntax::Host;
use crate::import::report::{Place, Report};
use crate::import::{tidy_name, unique};
use crate::values::{self, quote};
use crate::writer;
use lb_core::limits::MAX_WEIGHT;
use lb_core::model::{self, Balance, Check, CheckKind, Location, OnDown, PortRange, Service};

/// What stands against one service. Notes are told only if nothing breaks it.
#[derive(Default)]
pub struct Findings {
    pub breaks: Vec<(Place, String)>,
    pub notes: Vec<(Place, String)>,
}

pub struct Backend<'a> {
    pub proxy: &'a Proxy,
    pub access: Access<'a>,
    pub servers: Vec<Server>,
    pub server_timeout: Option<Duration>,
    pub tunnel_timeout: Option<Duration>,
    rules: Rules,
}

impl<'a> Backend<'a> {
    pub fn read(proxy: &'a Proxy, report: &mut Report) -> Self {
        let known = "roundrobin static-rr leastconn first source uri url_param hdr random rdp-cookie hash log-hash sticky";
        if let Some(line) = proxy.last(&["balance"])
            && !crate::import::among(line.words[1].split('(').next().unwrap_or_default(), known)
        {
            let message = format!("{} is not a way to balance", quote(&line.words[1]));
            report.error(&line.place, message, "use roundrobin, leastconn or source");
        }
        Self {
            proxy,
            access: Access::read(proxy, report),
            servers: server::read_all(proxy, report),
            server_timeout: check::timeout(proxy, "server", "srvtimeout", report),
            tunnel_timeout: check::timeout(proxy, "tunnel", "", report),
            rules: Rules::read(proxy, report),
        }
    }

    /// Fills in all of `service` that is the backend's to say.
    pub fn fill(&self, service: &mut Service, all: &[Self], found: &mut Findings) {
        service.balance = self.balance(found);
        service.all_backups = self.proxy.last(&["option", "allbackups"]).is_some();
        service.weight = 1;
        self.judge_cookie(found);
        let mut servers = Vec::new();
        let mut names = HashSet::new();
        for server in &self.servers {
            let Some(mut backend) = pool_entry(server, service.ports, found) else { continue };
            let duplicate = |other: &&mut model::Backend| {
                (&other.location, other.port) == (&backend.location, backend.port)
            };
            if let Some(duplicate) = service.backends.iter_mut().find(duplicate) {
                if duplicate.backup == backend.backup {
                    duplicate.weight = (duplicate.weight + backend.weight).min(MAX_WEIGHT);
                } else if duplicate.backup {
                    (duplicate.backup, duplicate.weight) = (false, backend.weight);
                }
                let text = format!(
                    "this server has the address of {}, and they become one",
                    quote(&duplicate.name)
                );
                found.notes.push((server.place.clone(), text));
                continue;
            }
            let name = unique(&backend.name, |name| names.contains(name));
            if name != backend.name {
                let text =
                    format!("a server above has this name, so this one becomes {}", quote(&name));
                found.notes.push((server.place.clone(), text));
            }
            names.insert(name.clone());
            backend.name = name;
            service.backends.push(backend);
            servers.push(server);
        }
        service.backend_port =
            shared(service.backends.iter().map(|backend| backend.port)).flatten();
        service.maxconn = shared(service.backends.iter().map(|backend| backend.maxconn)).flatten();
        service.weight =
            shared(service.backends.iter().map(|backend| backend.weight)).unwrap_or(1).max(1);

        let slowstart = |server: &Server| server.settings.slowstart;
        service.slowstart = commonest(&servers, slowstart, "`slowstart`", found).flatten();
        let resets = |server: &Server| server.settings.shutdown_sessions;
        if commonest(&servers, resets, "`on-marked-down`", found) == Some(true) {
            service.on_down = OnDown::Reset;
        }
        service.check = self.check(&servers, service.ports, all, found);
    }

    fn balance(&self, found: &mut Findings) -> Balance {
        let mut balance = Balance::RoundRobin;
        if let Some(line) = self.proxy.last(&["balance"]) {
            let mut instead = |balance, text: &str| {
                found.notes.push((line.place.clone(), text.into()));
                balance
            };
            balance = match line.parts()[1..] {
                ["roundrobin" | "static-rr", ..] => Balance::RoundRobin,
                ["leastconn", ..] => Balance::LeastConn,
                ["source", ..] | ["hash", "src"] => Balance::Source,
                ["first", ..] => instead(
                    Balance::RoundRobin,
                    "`balance first` becomes roundrobin: every server is used",
                ),
                [name, ..] if name.starts_with("random") => instead(
                    Balance::Hash,
                    "`balance random` becomes hash, which spreads as evenly but ignores load",
                ),
                _ => {
                    let cause =
                        format!("`balance {}` chooses by what a connection carries", line.words[1]);
                    found.breaks.push((line.place.clone(), cause));
                    balance
                }
            };
        }
        for line in self.proxy.lines().filter(|line| line.words[0] == "stick") {
            if matches!(line.parts()[1..], [_, "src"] | [_, "src", "table", _]) {
                let text = "`stick` on src becomes `balance: source`: some clients move when the pool changes";
                found.notes.push((line.place.clone(), text.into()));
                balance = Balance::Source;
            } else {
                found
                    .breaks
                    .push((line.place.clone(), "`stick` keeps clients by what they send".into()));
            }
        }
        balance
    }

    fn judge_cookie(&self, found: &mut Findings) {
        let Some(line) = self.proxy.last(&["cookie"]).filter(|_| self.proxy.mode() == "http")
        else {
            return;
        };
        if line.parts().contains(&"dynamic")
            || self.servers.iter().any(|server| server.settings.cookie)
        {
            found.breaks.push((
                line.place.clone(),
                "`cookie` keeps each client on its server by an HTTP cookie".into(),
            ));
        } else {
            let text =
                lost("cookie", "no server has a cookie value, so it kept no client on a server");
            found.notes.push((line.place.clone(), text));
        }
    }

    /// A service has one check, where HAProxy has one for each server.
    fn check(
        &self,
        servers: &[&Server],
        ports: PortRange,
        all: &[Self],
        found: &mut Findings,
    ) -> Check {
        let of = |server: &Server| {
            self.tracked(server, all).unwrap_or_else(|| self.rules.for_server(&server.settings))
        };
        let (checked, unchecked): (Vec<&Server>, Vec<_>) =
            servers.iter().partition(|server| of(server).kind != CheckKind::None);
        let mut note =
            |server: &Server, text: &str| found.notes.push((server.place.clone(), text.into()));
        for server in &unchecked {
            if server.settings.track.is_some() {
                note(server, &lost("track", "it names no checked server at this address"));
            } else if !checked.is_empty() {
                note(server, "this server had no check, and now has the same one as the others");
            }
        }
        for server in &checked {
            let (settings, check) = (&server.settings, of(server));
            if settings.fastinter.is_some_and(|fast| fast != check.interval) {
                note(
                    server,
                    &lost("fastinter", "a change of state takes `interval` for each check"),
                );
            }
            if settings.check_ssl
                && !settings.skip_verify
                && settings.ca_file.is_some()
                && check.ca_file.is_none()
            {
                note(
                    server,
                    &lost(
                        "ca-file",
                        "any certificate passes; set the check's `verify`, `ca_file` and `host`",
                    ),
                );
            }
        }
        let Some(mut check) = commonest(&checked, of, "the check", found) else {
            return writer::check(CheckKind::None);
        };
        found.notes.extend(self.rules.notes.iter().cloned());
        let usual = |server: &&Server| match server.port {
            Port::Fixed(port) => Some(port) == check.port,
            Port::Offset(offset) => {
                offset == 0 && ports.first == ports.last && check.port == Some(ports.first)
            }
        };
        if servers.iter().all(usual) {
            check.port = None;
        }
        check
    }

    fn tracked(&self, server: &Server, all: &[Self]) -> Option<Check> {
        let target = server.settings.track.as_deref()?;
        let (backend, name) = target.split_once('/').unwrap_or((&self.proxy.name, target));
        let backend = all.iter().find(|other| other.proxy.name == backend)?;
        let other =
            backend.servers.iter().find(|other| other.name == name && other.host == server.host)?;
        let check = backend.rules.for_server(&other.settings);
        let port = if let Port::Fixed(port) = other.port { Some(port) } else { None };
        Some(Check { port: check.port.or(port), ..check })
    }
}

fn pool_entry(server: &Server, ports: PortRange, found: &mut Findings) -> Option<model::Backend> {
    let Server { place, settings, .. } = server;
    if settings.disabled {
        let text = "this server is disabled, so it is not listed; add it when it is wanted";
        found.notes.push((place.clone(), text.into()));
        return None;
    }
    let location = match &server.host {
        Host::Name(name) if name.starts_with('_') => {
            Err("the servers come from SRV records, and Fairlead looks up only addresses".into())
        }
        Host::Name(name) => Ok(Location::Host(name.clone())),
        Host::NotTcp => Err("the server is not reached by TCP".into()),
        Host::Address(address) => values::routable(&address.to_string())
            .map(Location::Address)
            .map_err(|problem| format!("server {}", String::from(problem))),
    };
    let only = (ports.first == ports.last).then_some(ports.first);
    let port = match server.port {
        Port::Offset(0) => Ok(None),
        Port::Fixed(port) => Ok(Some(port).filter(|port| only != Some(*port))),
        Port::Offset(offset) => {
            only.and_then(|port| u16::try_from(i32::from(port) + offset).ok()).map(Some).ok_or_else(
                || "a port offset can be carried over for one port only, up to 65535".to_owned(),
            )
        }
    };
    let (location, port) = match location.and_then(|location| Ok((location, port?))) {
        Ok(target) => target,
        Err(cause) if settings.backup => {
            found.notes.push((place.clone(), format!("this backup is not listed: {cause}")));
            return None;
        }
        Err(cause) => {
            found.breaks.push((place.clone(), cause));
            return None;
        }
    };
    found
        .breaks
        .extend(settings.breaks.iter().map(|(_, place, cause)| (place.clone(), cause.clone())));
    found.notes.extend(settings.lost.iter().cloned());
    Some(model::Backend {
        port,
        weight: settings.weight.unwrap_or(1),
        maxconn: settings.maxconn,
        backup: settings.backup,
        ..writer::backend(&tidy_name(&server.name), location)
    })
}

fn shared<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    values.next().filter(|first| values.all(|other| other == *first))
}

/// The value that most servers have, with a note on each of the others.
fn commonest<T: PartialEq>(
    servers: &[&Server],
    value: impl Fn(&Server) -> T,
    what: &str,
    found: &mut Findings,
) -> Option<T> {
    let mut groups: Vec<(T, Vec<&Server>)> = Vec::new();
    for server in servers {
        let own = value(server);
        match groups.iter_mut().find(|(other, _)| *other == own) {
            Some((_, members)) => members.push(server),
            None => groups.push((own, vec![server])),
        }
    }
    groups.sort_by_key(|(_, members)| std::cmp::Reverse(members.len()));
    let mut groups = groups.into_iter();
    let (chosen, members) = groups.next()?;
    for server in groups.flat_map(|(_, members)| members) {
        let text = format!(
            "{what} is the same for a whole service, so this server gets that of {}",
            quote(&members[0].name)
        );
        found.notes.push((server.place.clone(), text));
    }
    Some(chosen)
}
