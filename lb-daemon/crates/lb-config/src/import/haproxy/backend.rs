//! The backend half of a proxy, as the pool of a service.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use super::access::Access;
use super::acl::Acls;
use super::check::{self, Rules};
use super::sections::Proxy;
use super::server::{self, Port, Server, Settings};
use super::syntax::Host;
use super::use_server::UseServer;
use super::{File, header};
use crate::import::report::{Findings, Loss, Report, lost};
use crate::import::services::Names;
use crate::import::tidy_name;
use crate::values::{self, quote};
use crate::writer;
use lb_core::limits::MAX_WEIGHT;
use lb_core::model::{self, Balance, Location, OnDown, PortRange, Service};

pub struct Backend<'a> {
    pub proxy: &'a Proxy,
    pub access: Access<'a>,
    pub servers: Vec<Server>,
    pub use_server: UseServer<'a>,
    pub server_timeout: Option<Duration>,
    pub tunnel_timeout: Option<Duration>,
    pub rules: Rules,
    /// It has no servers, and answers with a stats or monitor page.
    pub is_page: bool,
    /// The steps of one call of [`Self::fill`].
    pub cost: usize,
}

impl<'a> Backend<'a> {
    pub fn read(proxy: &'a Proxy, global: &Settings, report: &mut Report) -> Self {
        let known = "roundrobin static-rr leastconn first source uri url_param hdr random rdp-cookie hash log-hash sticky";
        if let Some(line) = proxy.last(&["balance"])
            && !crate::import::among(line.words[1].split('(').next().unwrap_or_default(), known)
        {
            let message = format!("{} is not a way to balance", quote(&line.words[1]));
            report.error(&line.place, message, "use roundrobin, leastconn or source");
        }
        let (servers, rules) =
            (server::read_all(proxy, global, report), Rules::read(proxy, report));
        let acls = Acls::read(proxy);
        Self {
            proxy,
            access: Access::read(&acls, report),
            use_server: UseServer::read(&acls, &servers, report),
            cost: 2 * proxy.cost()
                + servers.iter().map(|it| rules.cost() + it.cost()).sum::<usize>(),
            is_page: servers.is_empty() && super::listeners::is_one(proxy),
            servers,
            server_timeout: check::timeout(proxy, "server", "srvtimeout", report),
            tunnel_timeout: check::timeout(proxy, "tunnel", "", report),
            rules,
        }
    }

    /// Fills in all of `service` that is the backend's to say. `chosen` is the server that a
    /// `use-server` rule gives its clients.
    pub fn fill(
        &self,
        service: &mut Service,
        chosen: Option<usize>,
        file: &File<'_>,
        found: &mut Findings,
    ) {
        service.balance = self.balance(found);
        service.all_backups = self.proxy.last(&["option", "allbackups"]).is_some();
        service.weight = 1;
        self.judge_cookie(found);
        if let Some(line) = super::listeners::error_page(self.proxy)
            && self.servers.is_empty()
        {
            found.add(Loss::Port, &line.place, super::listeners::OWN_PAGE);
        }
        let mut servers = Vec::new();
        let (mut names, mut targets) = (Names::default(), HashMap::new());
        let speaks_http = self.proxy.mode() == "http";
        let mut pool = self.use_server.pool(&self.servers, chosen, service, found);
        service.send_proxy = header::agree(&mut pool, found);
        for server in &pool {
            let Some(mut backend) = pool_entry(server, service.ports, found) else { continue };
            for flaw in server.settings.flaws(self.rules.uses_tls(&server.settings)) {
                found.add(flaw.loss, &flaw.place, &*flaw.text);
            }
            if speaks_http && backend.maxconn.take().is_some() {
                let consequence =
                    "in HTTP mode it limits requests, and here idle connections would count";
                found.note(&server.place, lost("maxconn", consequence));
            }
            let resolvers = server.settings.resolvers.as_deref();
            if matches!(server.host, Host::Name(_))
                && resolvers.is_some_and(|it| file.own_resolvers.contains(it))
            {
                let consequence =
                    "the host's resolver may not know the name as those name servers do";
                found.add(Loss::Setting, &server.place, lost("resolvers", consequence));
            }
            let target = (backend.location.clone(), backend.port);
            let index = *targets.entry(target).or_insert(service.backends.len());
            if let Some(duplicate) = service.backends.get_mut(index) {
                if duplicate.backup == backend.backup {
                    duplicate.weight = (duplicate.weight + backend.weight).min(MAX_WEIGHT);
                } else if duplicate.backup {
                    (duplicate.backup, duplicate.weight) = (false, backend.weight);
                }
                let text = format!(
                    "this server has the address of {}, and they become one",
                    quote(&duplicate.name)
                );
                found.note(&server.place, text);
                continue;
            }
            let name = names.unique(&backend.name);
            if name != backend.name {
                let text =
                    format!("a server above has this name, so this one becomes {}", quote(&name));
                found.note(&server.place, text);
            }
            backend.name = name;
            service.backends.push(backend);
            servers.push(server);
        }
        self.fill_in_order(service, &servers, found);
        service.backend_port =
            shared(service.backends.iter().map(|backend| backend.port)).flatten();
        service.maxconn = shared(service.backends.iter().map(|backend| backend.maxconn)).flatten();
        service.weight =
            shared(service.backends.iter().map(|backend| backend.weight)).unwrap_or(1).max(1);

        let slowstart = |server: &Server| server.settings.slowstart;
        service.slowstart =
            commonest(&servers, slowstart, "`slowstart`", Loss::Harmless, found).flatten();
        let resets = |server: &Server| server.settings.shutdown_sessions;
        if commonest(&servers, resets, "`on-marked-down`", Loss::Harmless, found) == Some(true) {
            service.on_down = OnDown::Reset;
        }
        service.check = self.check(&servers, service.ports, file, found);
    }

    /// `balance first` fills one server before the next. With no limit, the others are backups.
    fn fill_in_order(&self, service: &mut Service, servers: &[&Server], found: &mut Findings) {
        let Some(line) = self.proxy.last(&["balance"]).filter(|line| line.words[1] == "first")
        else {
            return;
        };
        let is_plain = |server: &&Server| {
            server.settings.maxconn.is_none() && server.settings.weight != Some(0)
        };
        if service.all_backups || !servers.iter().all(is_plain) {
            let consequence = "every server is used, in turn";
            return found.add(Loss::Setting, &line.place, lost("balance first", consequence));
        }
        service.backends.sort_by_key(|backend| backend.backup);
        service.backends.iter_mut().skip(1).for_each(|backend| backend.backup = true);
    }

    fn balance(&self, found: &mut Findings) -> Balance {
        let mut balance = Balance::RoundRobin;
        if let Some(line) = self.proxy.last(&["balance"]) {
            let mut instead = |balance, text: &str| {
                found.note(&line.place, text);
                balance
            };
            balance = match line.parts()[1..] {
                ["roundrobin" | "static-rr" | "first", ..] => Balance::RoundRobin,
                ["leastconn", ..] => Balance::LeastConn,
                ["source", ..] | ["hash", "src"] => Balance::Source,
                [name, ..] if name.starts_with("random") => instead(
                    Balance::Hash,
                    "`balance random` becomes hash, which spreads as evenly but ignores load",
                ),
                _ => {
                    let cause =
                        format!("`balance {}` chooses by what a connection carries", line.words[1]);
                    found.add(Loss::Port, &line.place, cause);
                    balance
                }
            };
        }
        for line in self.proxy.lines().filter(|line| line.words[0] == "stick") {
            if matches!(line.parts()[1..], [_, "src"] | [_, "src", "table", _]) {
                let text = "`stick` on src becomes `balance: source`: some clients move when the pool changes";
                found.note(&line.place, text);
                balance = Balance::Source;
            } else {
                found.add(
                    Loss::Port,
                    &line.place,
                    "`stick` keeps clients by something other than their address",
                );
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
            found.add(
                Loss::Port,
                &line.place,
                "`cookie` keeps each client on its server by an HTTP cookie",
            );
        } else {
            let text =
                lost("cookie", "no server has a cookie value, so it kept no client on a server");
            found.note(&line.place, text);
        }
    }
}

fn pool_entry(server: &Server, ports: PortRange, found: &mut Findings) -> Option<model::Backend> {
    let Server { place, settings, .. } = server;
    if settings.disabled {
        let text = "this server is disabled, so it is not listed; add it when it is wanted";
        found.note(place, text);
        return None;
    }
    let location = match &server.host {
        Host::Name(name) if name.starts_with('_') => {
            Err("the servers come from SRV records, and Fairlead looks up only addresses".into())
        }
        Host::Name(name) => Ok(Location::Host(name.clone())),
        Host::NotTcp => Err("the server is not reached by TCP".into()),
        Host::Address(address) if address.is_loopback() => Ok(Location::Address(*address)),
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
            found.add(Loss::Setting, place, format!("this backup is not listed: {cause}"));
            return None;
        }
        Err(cause) => {
            found.add(Loss::Port, place, cause);
            return None;
        }
    };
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

/// The value that most servers have, with a finding on each of the others.
pub fn commonest<T: Eq + Hash>(
    servers: &[&Server],
    mut value: impl FnMut(&Server) -> T,
    what: &str,
    loss: Loss,
    found: &mut Findings,
) -> Option<T> {
    let mut groups: HashMap<T, Vec<usize>> = HashMap::new();
    for (index, server) in servers.iter().enumerate() {
        groups.entry(value(server)).or_default().push(index);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, members)| (std::cmp::Reverse(members.len()), members[0]));
    let mut groups = groups.into_iter();
    let (chosen, members) = groups.next()?;
    for index in groups.flat_map(|(_, members)| members) {
        let text = format!(
            "{what} is the same for a whole service, so this server gets that of {}",
            quote(&servers[members[0]].name)
        );
        found.add(loss, &servers[index].place, text);
    }
    Some(chosen)
}
