//! `haproxy.cfg`: each port of a frontend, with the backend that it leads to, becomes a service.

mod acl;
mod backend;
mod check;
mod frontend;
mod keywords;
mod listeners;
mod sections;
mod server;
mod syntax;

use std::net::IpAddr;
use std::time::Duration;

use acl::{Condition, Connection, Test};
use backend::{Backend, Findings};
use frontend::{Bind, Frontend};
use ipnet::IpNet;
use keywords::{Fate, lost};
use sections::{Kind, Proxy};
use syntax::Host;
pub use syntax::Line;

use super::addresses::Role;
use super::report::Report;
use super::{Import, Input, among, tidy_name};
use crate::values::{self, Problem, quote};
use crate::writer;
use lb_core::limits::MAX_IDLE_TIMEOUT;
use lb_core::model::{PortRange, Service};

pub fn words(text: &str) -> Result<Vec<String>, Problem> {
    syntax::split(text, &syntax::Variables::new())
}

/// Several files are read as one, as with `haproxy -f A -f B`.
pub fn import<'a>(inputs: impl Iterator<Item = &'a Input>, import: &mut Import<'_>) {
    import_lines(sections::lines(inputs, &mut import.report), import);
}

pub fn import_lines(lines: Vec<Line>, import: &mut Import<'_>) {
    let report = &mut import.report;
    let errors_before = report.errors.len();
    let sections = sections::read(lines, report);
    for line in &sections.global {
        keywords::global(line).into_iter().for_each(|text| report.note(&line.place, text));
    }
    let (disabled, proxies): (Vec<_>, Vec<_>) =
        sections.proxies.iter().partition(|proxy| proxy.is_disabled());
    for proxy in disabled {
        report.note(&proxy.place, "this section is disabled, so it is not imported");
    }
    let other_than = |kind| proxies.iter().filter(move |proxy| proxy.kind != kind);
    let file = File {
        frontends: other_than(Kind::Backend).map(|proxy| Frontend::read(proxy, report)).collect(),
        backends: other_than(Kind::Frontend).map(|proxy| Backend::read(proxy, report)).collect(),
        has_log: sections.global.iter().any(|line| line.words[0] == "log"),
    };
    file.check_references(&sections.proxies, report);
    if report.errors.len() > errors_before {
        return;
    }

    let (mut served, mut pages) = (Vec::new(), Vec::new());
    for frontend in &file.frontends {
        match file.own_answers(frontend) {
            Some(page) => pages.push((frontend, page)),
            None => served.extend(file.import(frontend, import)),
        }
    }
    listeners::import(&pages, &served, import);
}

struct File<'a> {
    frontends: Vec<Frontend<'a>>,
    backends: Vec<Backend<'a>>,
    has_log: bool,
}

/// The VIPs on which some ports lead the same clients to the same backend.
struct Group<'a> {
    ports: PortRange,
    backend: &'a Backend<'a>,
    allow: Vec<IpNet>,
    vips: Vec<IpAddr>,
    binds: Vec<&'a Bind<'a>>,
}

impl<'a> File<'a> {
    fn check_references(&self, all: &[Proxy], report: &mut Report) {
        let names = |line: &&Line| among(&line.words[0], "use_backend default_backend");
        let mut used = std::collections::HashSet::new();
        for frontend in &self.frontends {
            if !frontend.proxy.own.iter().any(|line| line.words[0] == "bind") {
                used.extend(frontend.proxy.lines().filter(names).map(|line| &line.words[1]));
                if frontend.proxy.kind == Kind::Frontend {
                    report.note(
                        &frontend.proxy.place,
                        "this frontend has no `bind`, so it is not imported",
                    );
                }
                continue;
            }
            used.extend((frontend.proxy.kind == Kind::Listen).then_some(&frontend.proxy.name));
            for line in
                frontend.proxy.lines().filter(names).filter(|line| !line.words[1].contains('%'))
            {
                let name = &line.words[1];
                used.insert(name);
                if !all.iter().any(|proxy| proxy.kind != Kind::Frontend && proxy.name == *name) {
                    let help =
                        "check that the file is whole, and give every file that HAProxy reads";
                    report.error(&line.place, format!("no backend is named {}", quote(name)), help);
                }
            }
        }
        let mut seen = std::collections::HashSet::new();
        for Backend { proxy, .. } in &self.backends {
            if !seen.insert(&proxy.name) && proxy.kind == Kind::Backend {
                report
                    .note(&proxy.place, "a backend above has this name, and only that one is used");
            } else if !used.contains(&proxy.name) {
                report.note(&proxy.place, "no frontend names this backend, so it is not imported");
            }
        }
    }

    fn backend(&self, frontend: &Frontend<'_>, named_by: Option<&Line>) -> Option<&Backend<'a>> {
        self.backends.iter().find(|backend| match named_by {
            Some(line) => backend.proxy.name == line.words[1],
            None => std::ptr::eq(backend.proxy, frontend.proxy),
        })
    }

    /// The proxy that holds the page, for a frontend that forwards nothing.
    fn own_answers(&self, frontend: &Frontend<'a>) -> Option<&'a Proxy> {
        if !frontend.forwards() {
            return Some(frontend.proxy);
        }
        let backend = self.backend(frontend, frontend.route(Connection::default()).ok()?)?;
        (backend.servers.is_empty() && listeners::is_one(backend.proxy)).then_some(backend.proxy)
    }

    /// Returns the name of the backend and of the service, for each service made.
    fn import(
        &'a self,
        frontend: &'a Frontend<'a>,
        import: &mut Import<'_>,
    ) -> Vec<(String, String)> {
        let mut groups = Vec::new();
        for bind in &frontend.binds {
            for ports in frontend.split(bind.ports) {
                self.group(frontend, bind, ports, &mut groups, import);
            }
        }
        let several = groups.iter().any(|group| group.ports != groups[0].ports);
        let mut served = Vec::new();
        for group in groups {
            let name = tidy_name(&frontend.proxy.name);
            let name = if several { format!("{name}-{}", group.ports) } else { name };
            let (service, found) = self.service(frontend, &group, &name);
            for (place, cause) in &found.breaks {
                import.report.leave_out(place, format!("port {}: {cause}", group.ports));
            }
            if !found.breaks.is_empty() {
                continue;
            }
            found.notes.into_iter().for_each(|(place, text)| import.report.note(&place, text));
            let wildcard = group.binds.iter().find(|bind| bind.is_wildcard());
            if let Some(bind) = wildcard.filter(|_| import.vips.given(group.ports).is_empty()) {
                let text = "this wildcard took the host's own addresses too, and now takes only the VIPs; `--vip` can list more";
                import.report.note(&bind.line.place, text);
            }
            if service.vips.is_empty() {
                import.vips.ask(&group.binds[0].line.place, group.ports);
            } else if let Some(name) = import.add_service(&frontend.proxy.place, service) {
                served.push((group.backend.proxy.name.clone(), name));
            }
        }
        served
    }

    /// The port of the servers says more than the frontend's does.
    fn role(&self, frontend: &Frontend<'a>, ports: PortRange) -> Option<Role> {
        let route = frontend.route(Connection { port: Some(ports.first), ..Connection::default() });
        let backend = route.ok().and_then(|line| self.backend(frontend, line));
        let behind = backend.and_then(|backend| match backend.servers.first()?.port {
            server::Port::Fixed(port) => Role::of(port),
            server::Port::Offset(_) => None,
        });
        behind.or(Role::of(ports.first))
    }

    fn vips(
        &self,
        frontend: &Frontend<'a>,
        bind: &Bind<'_>,
        ports: PortRange,
        import: &mut Import<'_>,
    ) -> Vec<IpAddr> {
        match (&bind.host, bind.address()) {
            (_, Some(address)) if values::routable(&address.to_string()).is_ok() => vec![address],
            (Host::Address(_), None) => {
                let mut vips = import.vips.find(ports, self.role(frontend, ports), bind.families);
                // The kernel prefers a socket that names the address.
                for other in self.frontends.iter().flat_map(|other| &other.binds) {
                    let covers = other.ports.first <= ports.first && ports.last <= other.ports.last;
                    vips.retain(|vip| !covers || other.address() != Some(*vip));
                }
                vips
            }
            (Host::Name(_), _) => import.vips.given(ports),
            _ => import.vips.for_port(ports),
        }
    }

    fn group(
        &'a self,
        frontend: &'a Frontend<'a>,
        bind: &'a Bind<'a>,
        ports: PortRange,
        groups: &mut Vec<Group<'a>>,
        import: &mut Import<'_>,
    ) {
        let vips = self.vips(frontend, bind, ports, import);
        let mut leave_out = |line: &Line, cause: &str| {
            import.report.leave_out(&line.place, format!("port {ports}: {cause}"))
        };
        if let Some(cause) = &bind.breaks {
            return leave_out(bind.line, cause);
        }
        if let Some(address) = bind.address().filter(|_| vips.is_empty()) {
            return leave_out(
                bind.line,
                &format!(
                    "{address} cannot be a VIP; `--vip {}=ADDRESS` moves the service",
                    ports.first
                ),
            );
        }
        // With no VIP yet, go on all the same: there is no need to ask for one that would be left out.
        let each = vips.iter().copied().map(Some).chain(vips.is_empty().then_some(None));
        for vip in each {
            let connection = Connection { source: None, vip, port: Some(ports.first) };
            let by_address = |rule: &Condition<'_>| {
                vip.is_none() && rule.tests().any(|test| matches!(test, Test::Destination(_)))
            };
            let (backend, allow) = match self.outcome(frontend, connection) {
                Ok(Some(outcome)) => outcome,
                Ok(None) => {
                    let text = format!(
                        "port {ports} leads to no server for any client, so it is not imported"
                    );
                    import.report.note(&bind.line.place, text);
                    continue;
                }
                Err(rule) if by_address(rule) => return import.vips.ask(&bind.line.place, ports),
                Err(rule) => {
                    let subject = if rule.line.words[1].contains('%') {
                        "a name built from the request"
                    } else {
                        rule.subject()
                    };
                    let cause = format!(
                        "`{}` decides by {subject}, which Fairlead cannot do",
                        rule.line.words[0]
                    );
                    return import
                        .report
                        .leave_out(&rule.line.place, format!("port {ports}: {cause}"));
                }
            };
            let same = |group: &&mut Group<'_>| {
                group.ports == ports && std::ptr::eq(group.backend, backend) && group.allow == allow
            };
            match groups.iter_mut().find(same) {
                Some(group) => {
                    group.vips.extend(vip.filter(|vip| !group.vips.contains(vip)));
                    group.binds.push(bind);
                }
                None => groups.push(Group {
                    ports,
                    backend,
                    allow,
                    vips: vip.into_iter().collect(),
                    binds: vec![bind],
                }),
            }
        }
    }

    /// The backend, and the clients that get as far as its servers.
    fn outcome(
        &'a self,
        frontend: &'a Frontend<'a>,
        connection: Connection,
    ) -> Result<Option<(&'a Backend<'a>, Vec<IpNet>)>, &'a Condition<'a>> {
        let Some(backend) = self.backend(frontend, frontend.route(connection)?) else {
            return Ok(None);
        };
        let admits = |source| {
            let connection = Connection { source: Some(source), ..connection };
            Ok(frontend.access.admits(connection)? && backend.access.admits(connection)?)
        };
        let allow =
            acl::sources(frontend.access.conditions().chain(backend.access.conditions()), admits)?;
        let reaches =
            |net: &IpNet| connection.vip.is_none_or(|vip| vip.is_ipv4() == net.addr().is_ipv4());
        Ok(allow.iter().any(reaches).then_some((backend, allow)))
    }

    fn service(
        &self,
        frontend: &Frontend<'a>,
        group: &Group<'a>,
        name: &str,
    ) -> (Service, Findings) {
        let Group { ports, backend, vips, .. } = group;
        let mut found = Findings::default();
        let mut service = Service { ports: *ports, vips: vips.clone(), ..writer::service(name, 0) };
        backend.fill(&mut service, &self.backends, &mut found);

        let of_family = |net: &&IpNet| vips.iter().any(|vip| vip.is_ipv4() == net.addr().is_ipv4());
        let allow: Vec<_> = group.allow.iter().filter(of_family).copied().collect();
        service.allow = allow.iter().any(|net| net.prefix_len() > 0).then_some(allow);
        let log = frontend.proxy.last(&["log"]);
        service.log_connections = log.is_some_and(|line| self.has_log || line.words[1] != "global")
            && frontend.proxy.last(&["option", "dontlog-normal"]).is_none();

        let http = [frontend.proxy, backend.proxy].into_iter().find(|proxy| proxy.mode() == "http");
        service.idle_timeout = idle_timeout(frontend, backend, http.is_some());
        if let Some(line) = http.and_then(|proxy| proxy.last(&["mode"])) {
            let text = format!(
                "port {ports}: `mode http` becomes TCP, so each connection is balanced, not each request"
            );
            found.notes.push((line.place.clone(), text));
        }
        for bind in &group.binds {
            let lose = |option: &&str| {
                (bind.line.place.clone(), lost(option, "a VIP's port has no such option"))
            };
            found.notes.extend(bind.lost.iter().map(lose));
        }
        for rule in frontend.access.conditions().chain(backend.access.conditions()) {
            if rule.tests().any(|test| matches!(test, Test::Rate)) {
                found.notes.push((
                    rule.line.place.clone(),
                    lost(&rule.line.words[0], "no client's rate is limited"),
                ));
            }
        }
        judge_lines(frontend.proxy, &mut found);
        judge_lines(backend.proxy, &mut found);
        (service, found)
    }
}

/// A quiet TCP connection meets the shorter limit; in HTTP only one of them runs at a time.
fn idle_timeout(frontend: &Frontend<'_>, backend: &Backend<'_>, speaks_http: bool) -> Duration {
    let sides =
        [frontend.client_timeout, backend.server_timeout].map(|time| time.unwrap_or(Duration::MAX));
    let time = match backend.tunnel_timeout {
        tunnel if speaks_http => sides[0].max(sides[1]).max(tunnel.unwrap_or_default()),
        tunnel => tunnel.unwrap_or(sides[0].min(sides[1])),
    };
    time.clamp(Duration::from_secs(1), MAX_IDLE_TIMEOUT)
}

fn judge_lines(proxy: &Proxy, found: &mut Findings) {
    let speaks_http = proxy.mode() == "http";
    for line in proxy.lines() {
        let (parts, place) = (line.parts(), line.place.clone());
        if parts[0] == "option" && proxy.last(&parts[..2]).is_none() {
            continue;
        }
        match keywords::fate(line, speaks_http) {
            Fate::Settled => {}
            Fate::Lost(text) => found.notes.push((place, text)),
            Fate::Breaks(cause) => found.breaks.push((place, cause)),
        }
    }
    if let Some(line) = proxy.last(&["mode"]).filter(|line| !among(&line.words[1], "tcp http")) {
        found.breaks.push((
            line.place.clone(),
            format!("`mode {}` forwards no connections", line.words[1]),
        ));
    }
    for (keyword, instead) in
        [("stats", "the page is at /stats on `http.listen`"), ("monitor-uri", "use `monitor_port`")]
    {
        if let Some(line) = proxy.last(&[keyword]).filter(|_| speaks_http) {
            found.notes.push((
                line.place.clone(),
                lost(keyword, &format!("its requests reach the servers; {instead}")),
            ));
        }
    }
}
