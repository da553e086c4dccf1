//! Where a frontend's rules send the connections to one port of a VIP, by name if they read one.

use std::collections::{BTreeSet, HashMap, HashSet};

use ipnet::IpNet;

use super::acl::{Condition, Connection};
use super::backend::Backend;
use super::frontend::Frontend;
use super::name_acl::{Fetch, HostPort, Name};
use super::sections::Proxy;
use super::syntax::Line;
use super::{File, access};
use crate::import::report::{Findings, Loss, Place, Report};
use crate::import::server_names::{self, Mention, Route};
use lb_core::model::PortRange;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Target {
    /// An index into the file's backends.
    pub backend: usize,
    /// The server that `use-server` picks.
    pub server: Option<usize>,
    /// The clients that get as far as the servers.
    pub allow: Vec<IpNet>,
}

/// Why a port cannot be carried over.
pub enum Obstacle<'a> {
    /// It needs more than addresses, ports and a name.
    Rule(&'a Condition<'a>),
    Other(Place, String),
}

impl<'a> From<&'a Condition<'a>> for Obstacle<'a> {
    fn from(rule: &'a Condition<'a>) -> Self {
        Self::Rule(rule)
    }
}

impl From<(Place, String)> for Obstacle<'_> {
    fn from((place, cause): (Place, String)) -> Self {
        Self::Other(place, cause)
    }
}

type Routes = (Vec<Route<Target>>, Findings);

pub struct Router<'a> {
    file: &'a File<'a>,
    pub frontend: &'a Frontend<'a>,
    /// The patterns of the frontend and its backends.
    by_sni: Vec<Mention<'a>>,
    by_host: Vec<Mention<'a>>,
    /// Each name in a Host pattern, with the port that must follow it.
    host_forms: HashSet<(String, HostPort)>,
    /// The ports in Host patterns that the frontend does not bind, as behind a port forward.
    outer_ports: BTreeSet<u16>,
    /// Whether HAProxy waited for the client's first bytes.
    waits: bool,
}

impl<'a> Router<'a> {
    pub fn new(file: &'a File<'a>, frontend: &'a Frontend<'a>, report: &mut Report) -> Self {
        let named_by = frontend.routes.iter().map(|rule| Some(rule.line));
        let mut seen = HashSet::new();
        let backends: Vec<_> = (named_by.chain([frontend.default_backend]))
            .filter_map(|line| file.backend(frontend, line))
            .filter(|backend| seen.insert(std::ptr::from_ref(backend.proxy)))
            .collect();
        let routing = backends.iter().flat_map(|backend| backend.use_server.conditions());
        let routing = frontend.routes.iter().chain(routing).map(|rule| (rule, Loss::Harmless));
        // A name that slips past one of these rules is let in.
        let guarding = backends.iter().flat_map(|backend| backend.access.conditions());
        let guarding =
            frontend.access.conditions().chain(guarding).map(|rule| (rule, Loss::Setting));

        let (mut by_sni, mut by_host, mut outer_ports) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut host_forms = HashSet::new();
        for (rule, loss) in routing.chain(guarding) {
            let place = &rule.line.place;
            if !report.spend(place, 40 * rule.cost()) {
                break;
            }
            for test in rule.name_tests() {
                let mentions = if test.fetch == Fetch::Sni { &mut by_sni } else { &mut by_host };
                mentions.extend(test.patterns.iter().map(|(pattern, _)| Mention {
                    pattern,
                    place,
                    loss,
                }));
                outer_ports.extend(test.ports());
                for (pattern, port) in test.patterns.iter().filter(|_| test.fetch == Fetch::Host) {
                    host_forms.extend(pattern.server_names().map(|name| (name, *port)));
                }
            }
        }
        outer_ports.retain(|port| {
            report.spend(&frontend.proxy.place, frontend.binds.len())
                && !frontend.binds.iter().any(|it| it.ports.contains(*port))
        });
        let waits = |proxy: &Proxy| {
            proxy.mode() == "http" || proxy.last(&["tcp-request", "inspect-delay"]).is_some()
        };
        let waits = by_sni.is_empty() && by_host.is_empty()
            || waits(frontend.proxy)
            || frontend.routes.is_empty() && backends.iter().all(|it| waits(it.proxy));
        Self { file, frontend, by_sni, by_host, host_forms, outer_ports, waits }
    }

    /// No routes means that no client reaches a server.
    pub fn routes(
        &self,
        connection: Connection<'_>,
        ports: PortRange,
        report: &mut Report,
    ) -> Result<Routes, Obstacle<'a>> {
        let mut named: Option<Routes> = None;
        let mut nameless = None;
        for (fetch, mentions) in [(Fetch::Sni, &self.by_sni), (Fetch::Host, &self.by_host)] {
            let Some(Mention { place, .. }) = mentions.first() else { continue };
            let (routes, mut found) = self.by_name(fetch, mentions, connection, report)?;
            if routes.iter().all(|route| route.names.is_empty()) {
                found.0.retain(|(loss, ..)| *loss != Loss::Harmless);
                found.note(
                    place,
                    format!(
                        "port {ports}: the rules send every name the same way, so no name is read"
                    ),
                );
                nameless = Some((routes, found));
                continue;
            }
            if named.as_ref().is_some_and(|(others, _)| *others != routes) {
                let cause =
                    "its rules on SNI and on the Host differ, and `server_names` applies to both";
                return Err(Obstacle::Other((*place).clone(), cause.into()));
            }
            if fetch == Fetch::Host {
                let text = format!(
                    "port {ports}: the Host of a connection's first request picks the service, and later requests follow it whatever their Host"
                );
                found.note(place, text);
            }
            if !self.waits {
                let text = "without `tcp-request inspect-delay`, HAProxy could choose before the name arrived; Fairlead waits for it";
                found.note(place, text);
            }
            named.get_or_insert((routes, Findings::default())).1.extend(&found);
        }
        if let Some(routes) = named.or(nameless) {
            return Ok(routes);
        }
        let target = self.target(connection, report)?.0;
        Ok((
            target.map(|target| Route { names: Vec::new(), target }).into_iter().collect(),
            Findings::default(),
        ))
    }

    fn by_name(
        &self,
        fetch: Fetch,
        mentions: &[Mention<'_>],
        connection: Connection<'_>,
        report: &mut Report,
    ) -> Result<Routes, Obstacle<'a>> {
        // A Host has a port unless that is 80, and Fairlead ignores it. The likeliest comes first.
        let mut ports = vec![None];
        if fetch == Fetch::Host {
            ports.insert(usize::from(connection.port == Some(80)), connection.port);
            ports.extend(self.outer_ports.iter().copied().map(Some));
        }
        if !report.spend(&self.frontend.proxy.place, 100 * mentions.len() * ports.len()) {
            return Ok(Routes::default());
        }
        let mut ask = |host: &str, port| {
            self.target(Connection { name: Some(Name { fetch, host, port }), ..connection }, report)
        };
        let rest = ask("", None)?.0;
        let (mut winners, mut by_port) = (HashMap::new(), Findings::default());
        let target = |host: &str| {
            let mut answers = Vec::new();
            for &port in &ports {
                let answer = ask(host, port)?;
                winners.entry(host.to_owned()).or_insert(answer.1);
                // A form of the name that no rule lists says nothing by going where the rest go.
                let is_listed = [HostPort::Any, HostPort::Exactly(port)]
                    .into_iter()
                    .any(|form| self.host_forms.contains(&(host.into(), form)));
                answers.extend((is_listed || answer.0 != rest).then_some(answer));
            }
            if let Some((_, line)) = answers.iter().find(|(other, _)| *other != answers[0].0) {
                let text = format!(
                    "the rules tell {host} apart by the port in its Host, which Fairlead ignores; it goes where a client of this port went"
                );
                by_port.note(line.map_or(&self.frontend.proxy.place, |line| &line.place), text);
            }
            Ok::<_, Obstacle<'a>>(
                answers.into_iter().next().map_or(rest.clone(), |(target, _)| target),
            )
        };
        let mut found = Findings::default();
        let routes = server_names::routes(mentions, target, &mut found)?;
        found.extend(&by_port);
        let name = Name { fetch, host: "", port: ports[0] };
        self.note_shadowed(
            &winners,
            Connection { name: Some(name), ..connection },
            &mut found,
            report,
        );
        Ok((routes, found))
    }

    /// Tells of each name that a `use_backend` rule lists in vain. `winners` has the rule that took it.
    fn note_shadowed(
        &self,
        winners: &HashMap<String, Option<&Line>>,
        connection: Connection<'_>,
        found: &mut Findings,
        report: &mut Report,
    ) {
        for rule in &self.frontend.routes {
            let patterns = rule.name_tests().flat_map(|test| &test.patterns);
            for host in patterns.flat_map(|(pattern, _)| pattern.server_names()) {
                let Some(Some(winner)) = winners.get(&host) else { continue };
                let name = connection.name.map(|name| Name { host: &host, ..name });
                if winner.words[1] != rule.line.words[1]
                    && report.spend(&rule.line.place, rule.cost())
                    && rule.holds(Connection { name, ..connection }) == Some(true)
                {
                    let text = format!(
                        "the rule at {} takes {host} first, so the result sends it there too",
                        winner.place
                    );
                    found.note(&rule.line.place, text);
                }
            }
        }
    }

    /// Where one connection goes, with the line that names its backend.
    fn target(
        &self,
        connection: Connection<'_>,
        report: &mut Report,
    ) -> Result<(Option<Target>, Option<&'a Line>), Obstacle<'a>> {
        let (frontend, place) = (self.frontend, &self.frontend.proxy.place);
        if !report.spend(place, frontend.route_cost) {
            return Ok((None, None));
        }
        let line = frontend.route(connection)?;
        let Some(backend): Option<&'a Backend<'a>> = self.file.backend(frontend, line) else {
            return Ok((None, line));
        };
        let conditions = || frontend.access.conditions().chain(backend.access.conditions());
        let choosing: usize = backend.use_server.conditions().map(Condition::cost).sum();
        if !report.spend(place, choosing.saturating_add(access::cost(conditions()))) {
            return Ok((None, line));
        }
        let admits = |source| {
            // Only the first request's Host is read, so no rule on it could keep a client out.
            let name = connection.name.filter(|name| name.fetch == Fetch::Sni);
            let connection = Connection { source: Some(source), name, ..connection };
            Ok::<_, Obstacle<'a>>(
                frontend.access.admits(connection)? && backend.access.admits(connection)?,
            )
        };
        let allow = access::sources(conditions(), admits)?;
        report.spend(place, 30 * allow.len());
        let reaches =
            |net: &IpNet| connection.vip.is_none_or(|vip| vip.is_ipv4() == net.addr().is_ipv4());
        if !allow.iter().any(reaches) {
            return Ok((None, line));
        }
        let server = backend.use_server.choose(connection)?;
        let backend = self.file.by_proxy[&std::ptr::from_ref(backend.proxy)];
        Ok((Some(Target { backend, server, allow }), line))
    }
}
