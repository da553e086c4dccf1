//! Follows each port of a frontend to its backends, and makes a service of each pair.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use super::acl::{Condition, Connection, Test};
use super::backend::Backend;
use super::frontend::{Bind, Frontend};
use super::routing::{Obstacle, Router, Target};
use super::sections::Proxy;
use super::syntax::{Host, Line};
use super::{File, keywords, listeners, server};
use crate::import::addresses::Role;
use crate::import::report::{Findings, Loss, lost};
use crate::import::server_names::Route;
use crate::import::{Import, clients, tidy_name};
use crate::{values, writer};
use lb_core::limits::{MAX_IDLE_TIMEOUT, MAX_SERVICES};
use lb_core::model::{PortRange, Service};

/// The VIPs on which some ports lead the same clients to the same backends.
struct Group<'a> {
    ports: PortRange,
    routes: Vec<Route<Target>>,
    found: Findings,
    vips: Vec<IpAddr>,
    binds: Vec<&'a Bind<'a>>,
}

#[derive(Default)]
struct Groups<'a> {
    all: Vec<Group<'a>>,
    index: HashMap<(PortRange, Vec<Route<Target>>), usize>,
    members: HashSet<(usize, IpAddr)>,
}

impl<'a> Groups<'a> {
    fn add(
        &mut self,
        ports: PortRange,
        (routes, found): (Vec<Route<Target>>, Findings),
        vip: Option<IpAddr>,
        bind: &'a Bind<'a>,
    ) {
        let index = *self.index.entry((ports, routes.clone())).or_insert(self.all.len());
        if index == self.all.len() {
            self.all.push(Group { ports, routes, found, vips: Vec::new(), binds: Vec::new() });
        }
        let group = &mut self.all[index];
        group.vips.extend(vip.filter(|vip| self.members.insert((index, *vip))));
        if group.binds.last().is_none_or(|last| !std::ptr::eq(*last, bind)) {
            group.binds.push(bind);
        }
    }
}

/// What a frontend says of all its ports.
struct Common<'a> {
    found: Findings,
    logs: bool,
    http: Option<&'a Line>,
}

impl<'a> File<'a> {
    /// Returns the name of the backend and of the service, for each service made.
    pub(super) fn import(
        &'a self,
        frontend: &'a Frontend<'a>,
        import: &mut Import<'_>,
    ) -> Vec<(String, String)> {
        let (proxy, mut groups) = (frontend.proxy, Groups::default());
        for line in &frontend.other_binds {
            import.report.ports_left += 1;
            import.report.leave_out(&line.place, lost("bind", "only TCP ports are imported"));
        }
        let router = Router::new(self, frontend, &mut import.report);
        for bind in &frontend.binds {
            for ports in frontend.split(bind.ports) {
                if groups.all.len() > MAX_SERVICES {
                    import.report.give_up(&bind.line.place, MAX_SERVICES, "services");
                }
                if !import.report.spend(&bind.line.place, 50 + frontend.route_cost) {
                    return Vec::new();
                }
                self.group(&router, bind, ports, &mut groups, import);
            }
        }
        let common = Common {
            found: keywords::judge(proxy),
            logs: proxy
                .last(&["log"])
                .is_some_and(|line| self.has_log || line.words[1] != "global")
                && proxy.last(&["option", "dontlog-normal"]).is_none(),
            http: http_mode(proxy),
        };
        let several = groups.all.iter().any(|group| group.ports != groups.all[0].ports);
        let mut served = Vec::new();
        for group in groups.all {
            let name = tidy_name(&proxy.name);
            let name = if several { format!("{name}-{}", group.ports) } else { name };
            let (mut services, mut found) = (Vec::new(), common.found.clone());
            let mut keeps_haproxy = false;
            for route in &group.routes {
                let backend = &self.backends[route.target.backend];
                let tracking = backend.servers.iter().filter(|it| it.settings.track.is_some());
                let cost =
                    backend.cost + tracking.count() * self.check_cost + 20 * common.found.0.len();
                if !import.report.spend(&proxy.place, cost) {
                    return served;
                }
                let service = self.service(frontend, &common, &group, route, &name, &mut found);
                keeps_haproxy |= self.on_loopback.find_chains(
                    &service,
                    "HAProxy",
                    &backend.proxy.place,
                    &mut found,
                    &mut import.report,
                );
                services.push(service);
            }
            found.extend(&group.found);
            group.binds.iter().for_each(|bind| found.extend(&bind.found));
            note_rates(frontend.access.conditions().chain(&frontend.routes), &mut found);
            if !import.report.tell(group.ports, found) {
                continue;
            }
            import.report.ports_left += usize::from(keeps_haproxy);
            if let Some(bind) = group.binds.iter().find(|bind| bind.is_wildcard()) {
                import.vips.note_wildcard(&bind.line.place, group.ports, &mut import.report);
            }
            if group.vips.is_empty() {
                import.vips.ask(&group.binds[0].line.place, group.ports);
                continue;
            }
            let backends = group.routes.iter().map(|it| &self.backends[it.target.backend]);
            let names = import.replace_port(&proxy.place, services);
            served.extend(backends.map(|backend| backend.proxy.name.clone()).zip(names));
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
                vips.retain(|vip| {
                    let bound = self.bound.get(vip).map_or(&[][..], Vec::as_slice);
                    let covers =
                        |other: &PortRange| other.first <= ports.first && ports.last <= other.last;
                    import.report.spend(&bind.line.place, 2 + bound.len() / 8)
                        && !bound.iter().any(covers)
                });
                import.report.spend(&bind.line.place, import.vips.vrrp.len() / 8);
                vips
            }
            (Host::Name(_), _) => import.vips.given(ports),
            _ => import.vips.for_port(ports),
        }
    }

    fn group(
        &'a self,
        router: &Router<'a>,
        bind: &'a Bind<'a>,
        ports: PortRange,
        groups: &mut Groups<'a>,
        import: &mut Import<'_>,
    ) {
        let vips = self.vips(router.frontend, bind, ports, import);
        let (place, report) = (&bind.line.place, &mut import.report);
        if let Some(cause) = bind.breaks() {
            return report.leave_port(place, ports, cause);
        }
        if let Some(address) = bind.address().filter(|_| vips.is_empty()) {
            let cause = format!(
                "{address} cannot be a VIP; `--vip {}=ADDRESS` moves the service",
                ports.first
            );
            return report.leave_port(place, ports, &cause);
        }
        // With no VIP yet, go on all the same: there is no need to ask for one that would be left out.
        for vip in vips.iter().copied().map(Some).chain(vips.is_empty().then_some(None)) {
            let connection = Connection { vip, port: Some(ports.first), ..Connection::default() };
            let by_address = |rule: &Condition<'_>| {
                vip.is_none() && rule.tests().any(|test| matches!(test, Test::Destination(_)))
            };
            match router.routes(connection, ports, report) {
                _ if report.has_given_up() => return,
                Ok((routes, _)) if routes.is_empty() => {
                    let text = format!(
                        "port {ports} leads to no server for any client, so it is not imported"
                    );
                    report.note(place, text);
                }
                Ok(routes) => groups.add(ports, routes, vip, bind),
                Err(Obstacle::Other(place, cause)) => {
                    return report.leave_port(&place, ports, &cause);
                }
                Err(Obstacle::Rule(rule)) if by_address(rule) => {
                    return import.vips.ask(place, ports);
                }
                Err(Obstacle::Rule(rule)) => {
                    let built = rule.line.words[1].contains('%');
                    let subject =
                        if built { "a name built from the request" } else { rule.subject() };
                    let keyword = &rule.line.words[0];
                    let cause =
                        format!("`{keyword}` decides by {subject:.100}, which Fairlead cannot do");
                    return report.leave_port(&rule.line.place, ports, &cause);
                }
            }
        }
    }

    fn service(
        &self,
        frontend: &Frontend<'a>,
        common: &Common<'_>,
        group: &Group<'a>,
        Route { names, target }: &Route<Target>,
        name: &str,
        found: &mut Findings,
    ) -> Service {
        let (Group { ports, vips, .. }, backend) = (group, &self.backends[target.backend]);
        let label = target.server.map_or(&backend.proxy.name, |index| &backend.servers[index].name);
        let name =
            if names.is_empty() { name.into() } else { tidy_name(&format!("{name}-{label}")) };
        let mut service = Service {
            ports: *ports,
            vips: vips.clone(),
            server_names: names.clone(),
            ..writer::service(&name, 0)
        };
        backend.fill(&mut service, target.server, self, found);
        if backend.is_page && group.routes.iter().any(|route| !route.names.is_empty()) {
            found.add(Loss::Port, &backend.proxy.place, listeners::OWN_PAGE);
        }
        if !std::ptr::eq(frontend.proxy, backend.proxy) {
            found.extend(&keywords::judge(backend.proxy));
        }

        service.allow = clients::allow_list(&target.allow, vips);
        service.log_connections = common.logs;

        let http = common.http.or_else(|| http_mode(backend.proxy));
        service.idle_timeout = idle_timeout(frontend, backend, http.is_some());
        if let Some(line) = http {
            let text = format!(
                "port {ports}: `mode http` becomes TCP, so each connection is balanced, not each request"
            );
            found.note(&line.place, text);
        }
        note_rates(backend.access.conditions().chain(backend.use_server.conditions()), found);
        service
    }
}

fn note_rates<'a, 'b: 'a>(rules: impl Iterator<Item = &'a Condition<'b>>, found: &mut Findings) {
    for rule in rules.filter(|rule| rule.tests().any(|test| matches!(test, Test::Rate))) {
        found.note(&rule.line.place, lost(&rule.line.words[0], "no client's rate is limited"));
    }
}

fn http_mode(proxy: &Proxy) -> Option<&Line> {
    proxy.last(&["mode"]).filter(|line| line.words[1] == "http")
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
