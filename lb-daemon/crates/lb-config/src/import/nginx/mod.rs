//! `nginx.conf`: each `listen` of a `server` under `stream` becomes a service.

mod keywords;
mod listen;
mod map;
mod syntax;
mod upstream;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use listen::Listen;

use super::addresses::Role;
use super::forward::LoopbackListeners;
use super::input::{Format, Includes};
use super::report::{Findings, Loss, Place, Report, unknown};
use super::server_names::Route;
use super::tree::Statement;
use super::{Import, among, clients, tidy_name};
use crate::values::{self, Problem};
use crate::writer;
use lb_core::limits::MAX_IDLE_TIMEOUT;
use lb_core::model::{PortRange, Protocol, SendProxy, Service};

/// Each file that no other includes, as one block.
pub fn read(includes: &mut Includes<'_>, report: &mut Report) -> Vec<Statement> {
    includes.read_roots(Format::Nginx, report, syntax::read)
}

/// What all the servers share.
#[derive(Default)]
struct Stream<'a> {
    upstreams: HashMap<&'a str, &'a Statement>,
    /// By the variable that each sets, without its `$`.
    maps: HashMap<String, &'a Statement>,
    /// The directives that a server inherits.
    directives: Vec<&'a Statement>,
    /// The sockets that name their address, and so win over a wildcard.
    bound: HashSet<(IpAddr, PortRange, Protocol)>,
    on_loopback: LoopbackListeners,
}

pub fn import(files: &[Statement], import: &mut Import<'_>) {
    let (mut stream, mut servers, report) = (Stream::default(), Vec::new(), &mut import.report);
    let mut lines = Vec::new();
    for line in files.iter().flat_map(|file| &file.block) {
        match line.keyword() {
            "stream" => lines.extend(&line.block),
            "http" | "mail" => {
                line.all("server").for_each(|it| listen::leave(it, line.keyword(), report))
            }
            "server" if line.get("location").is_some() => listen::leave(line, "http", report),
            keyword if among(keyword, keywords::MAIN) => {}
            // A file of a folder that `stream` includes.
            keyword if among(keyword, "server upstream") || keywords::is_known(keyword) => {
                lines.push(line)
            }
            keyword => report.leave_out(&line.place, unknown(keyword, "nginx")),
        }
    }
    for line in lines {
        match line.keyword() {
            "upstream" => _ = stream.upstreams.insert(line.value(), line),
            "map" => {
                let variable = line.words.get(2).and_then(|word| map::variable(word));
                stream.maps.extend(variable.map(|(name, _)| (name, line)));
            }
            "server" => servers.push((line, listen::read(line, report))),
            _ => stream.directives.push(line),
        }
    }
    let listens = servers.iter().flat_map(|(_, listens)| listens);
    import.proxy_ports.extend(listens.clone().map(|it| it.ports));
    for listen in listens.clone().filter(|it| it.protocol == Protocol::Tcp) {
        stream.on_loopback.add(listen.address, listen.ports, &listen.line.place);
    }
    stream.bound = listens.filter_map(|it| Some((it.address?, it.ports, it.protocol))).collect();
    let inherited_cost: usize = stream.directives.iter().map(|line| line.cost()).sum();
    for (server, listens) in &servers {
        if import.report.spend(&server.place, inherited_cost + server.cost()) {
            stream.import(server, listens, import);
        }
    }
}

impl<'a> Stream<'a> {
    /// A server's own lines with one of these keywords, or else those of `stream`.
    fn lines(&self, server: &'a Statement, keywords: &str) -> Vec<&'a Statement> {
        let wanted = |line: &&Statement| among(line.keyword(), keywords);
        let own: Vec<_> = server.block.iter().filter(wanted).collect();
        if own.is_empty() { self.directives.iter().copied().filter(wanted).collect() } else { own }
    }

    fn import(&self, server: &'a Statement, listens: &[Listen<'_>], import: &mut Import<'_>) {
        let (templates, common) = self.services(server, &mut import.report);
        let mut sockets: BTreeMap<_, Vec<&Listen<'_>>> = BTreeMap::new();
        listens.iter().for_each(|it| sockets.entry((it.ports, it.protocol)).or_default().push(it));
        let several = sockets.len() > 1;
        let size = |it: &Service| {
            1 + it.backends.len() + it.server_names.len() + it.allow.as_ref().map_or(0, Vec::len)
        };
        let cost = 50 * (templates.iter().map(size).sum::<usize>() + common.0.len());
        for ((ports, protocol), listens) in sockets {
            let (mut vips, mut found) = (Vec::new(), common.clone());
            for listen in &listens {
                if !import.report.spend(&listen.line.place, cost + 10 * import.vips.vrrp.len()) {
                    return;
                }
                found.extend(&listen.found);
                vips.extend(self.vips(listen, &templates, &mut found, import));
            }
            let mut seen = HashSet::new();
            vips.retain(|vip| seen.insert(*vip));
            if !import.report.spend(&server.place, vips.len() * templates.len()) {
                return;
            }
            let (mut services, mut keeps_nginx) = (Vec::new(), false);
            for template in &templates {
                let mut service =
                    Service { ports, protocol, vips: vips.clone(), ..template.clone() };
                if several || service.name.is_empty() {
                    let name =
                        if service.name.is_empty() { protocol.to_string() } else { service.name };
                    service.name = format!("{name}-{ports}");
                }
                upstream::fit(&mut service, server, &mut found);
                keeps_nginx |= self.on_loopback.find_chains(
                    &service,
                    "nginx",
                    &server.place,
                    &mut found,
                    &mut import.report,
                );
                service.allow = service.allow.and_then(|allow| clients::allow_list(&allow, &vips));
                services.push(service);
            }
            if !import.report.tell(ports, found) {
                continue;
            }
            import.report.ports_left += usize::from(keeps_nginx);
            if let Some(listen) = listens.iter().find(|it| it.address.is_none()) {
                import.vips.note_wildcard(&listen.line.place, ports, &mut import.report);
            }
            if vips.is_empty() {
                import.vips.ask(&listens[0].line.place, ports);
            } else {
                import.replace_port(&server.place, services);
            }
        }
    }

    fn vips(
        &self,
        listen: &Listen<'_>,
        services: &[Service],
        found: &mut Findings,
        import: &mut Import<'_>,
    ) -> Vec<IpAddr> {
        let Listen { ports, protocol, .. } = *listen;
        let Some(address) = listen.address else {
            let only = services.first().filter(|_| services.len() == 1);
            let behind = only.and_then(|service| Role::of(service.backends.first()?.port?));
            let mut vips =
                import.vips.find(ports, behind.or(Role::of(ports.first)), listen.families);
            vips.retain(|vip| !self.bound.contains(&(*vip, ports, protocol)));
            return vips;
        };
        if values::routable(&address.to_string()).is_ok() {
            return vec![address];
        }
        let vips = import.vips.for_port(ports);
        if vips.is_empty() {
            let cause = format!(
                "{address} cannot be a VIP; `--vip {}=ADDRESS` moves the service",
                ports.first
            );
            found.add(Loss::Port, &listen.line.place, cause);
        }
        vips
    }

    /// All that does not depend on the port, for each upstream that the server passes to. A
    /// service without an upstream has no name.
    fn services(&self, server: &'a Statement, report: &mut Report) -> (Vec<Service>, Findings) {
        let (mut service, mut found) = (writer::service("", 0), Findings::default());
        let own: HashSet<_> = server.block.iter().map(Statement::keyword).collect();
        let inherited =
            self.directives.iter().copied().filter(|line| !own.contains(line.keyword()));
        server.block.iter().chain(inherited).for_each(|line| keywords::judge(line, &mut found));
        let timeout = self.lines(server, "proxy_timeout").pop();
        let timeout = timeout.and_then(|line| report.take(&line.place, time(line.value())));
        service.idle_timeout = timeout
            .unwrap_or(Duration::from_secs(600))
            .clamp(Duration::from_secs(1), MAX_IDLE_TIMEOUT);
        service.log_connections =
            self.lines(server, "access_log").iter().any(|line| line.value() != "off");
        service.allow = allow(&self.lines(server, "allow deny"), report);
        service.send_proxy = self.is_on(server, "proxy_protocol").then_some(SendProxy::V1);
        let routes = self.routes(server, &mut found, report).unwrap_or_else(|(place, cause)| {
            found.add(Loss::Port, &place, cause);
            Vec::new()
        });
        let mut services = Vec::new();
        for Route { names, target } in routes {
            let upstream = self.upstreams.get(target.as_str());
            let cost =
                upstream.map_or(0, |it| it.cost()) + service.allow.as_ref().map_or(0, Vec::len);
            if !report.spend(&server.place, 1000 + cost + self.directives.len()) {
                break;
            }
            let mut service = Service { server_names: names, ..service.clone() };
            if let Some(upstream) = upstream {
                service.name = tidy_name(upstream.value());
                upstream::read(upstream, &mut service, &mut found, report);
                let inherited = self.directives.iter().rfind(|it| it.keyword() == "resolver");
                upstream::judge_resolver(upstream, inherited.copied(), &mut found);
            } else {
                let place = &server.get("proxy_pass").unwrap_or(server).place;
                upstream::read_one(place, &target, &mut service, &mut found, report);
                let first = service.server_names.first().map(|name| name.trim_start_matches("*."));
                service.name = first.map(tidy_name).unwrap_or_default();
            }
            services.push(service);
        }
        (services, found)
    }

    fn is_on(&self, server: &'a Statement, keyword: &str) -> bool {
        self.lines(server, keyword).pop().is_some_and(|line| line.value() == "on")
    }

    /// The upstreams or addresses that `proxy_pass` stands for.
    fn routes(
        &self,
        server: &'a Statement,
        found: &mut Findings,
        report: &mut Report,
    ) -> Result<Vec<Route<String>>, (Place, String)> {
        let Some(line) = server.get("proxy_pass") else {
            return Err((server.place.clone(), "the server has no `proxy_pass`".into()));
        };
        if !line.value().contains('$') {
            return Ok(vec![Route { names: Vec::new(), target: line.value().into() }]);
        }
        let refuse = |cause: &str| Err((line.place.clone(), cause.into()));
        let by_name = map::variable(line.value())
            .and_then(|(name, rest)| Some((*self.maps.get(&name)?, rest)))
            .filter(|(map, rest)| map::is_by_name(map) && !rest.contains('$'));
        let Some((map, rest)) = by_name else {
            return refuse(
                "`proxy_pass` decides by a variable, and only a `map` of $ssl_preread_server_name is carried over",
            );
        };
        if !self.is_on(server, "ssl_preread") {
            return refuse(
                "`proxy_pass` decides by a name that nginx does not read without `ssl_preread on`",
            );
        }
        let routes = map::routes(map, rest, found, report)?;
        let is_known = |target: &str| target.contains(':') || self.upstreams.contains_key(target);
        match routes.iter().find(|route| !is_known(&route.target)) {
            Some(route) => refuse(&format!(
                "its `map` gives {}, which is no upstream and has no port",
                values::quote(&route.target)
            )),
            None if routes.is_empty() => refuse("its `map` gives no upstream for any name"),
            None => Ok(routes),
        }
    }
}

/// The first rule that matches a client decides, and a client that none matches is let in.
fn allow(lines: &[&Statement], report: &mut Report) -> Option<Vec<IpNet>> {
    let place = &lines.first()?.place;
    let (mut first_rule, mut lengths) = (HashMap::new(), HashSet::new());
    for (order, line) in lines.iter().enumerate() {
        let texts = match line.value() {
            "all" => vec!["0.0.0.0/0", "::/0"],
            "unix:" => Vec::new(),
            text => vec![text],
        };
        let network = |text: &str| {
            text.parse().map(|net: IpNet| net.trunc()).or_else(|_| values::network(text))
        };
        for net in texts.into_iter().filter_map(|text| report.take(&line.place, network(text))) {
            first_rule.entry(net).or_insert((order, line.keyword() == "allow"));
            lengths.insert(net.prefix_len());
        }
    }
    report.spend(place, first_rule.len() * (100 + 10 * lengths.len())).then_some(())?;
    let admits = |client| {
        let rules = lengths
            .iter()
            .filter_map(|length| first_rule.get(&IpNet::new(client, *length).ok()?.trunc()));
        Ok::<_, ()>(rules.min().is_none_or(|(_, allows)| *allows))
    };
    let allowed = clients::admitted(&first_rule.keys().collect::<Vec<_>>(), admits).ok()?;
    report.spend(place, 30 * allowed.len()).then_some(allowed)
}

/// A bare number is seconds, `m` is minutes and `M` is months.
fn time(text: &str) -> Result<Duration, Problem> {
    const DAY: u64 = 86_400_000;
    let malformed = || {
        let help = "write a whole number, and then ms, s, m, h, d, w, M or y";
        Problem::new(format!("{} is not a time", values::quote(text)), help)
    };
    let (mut milliseconds, mut rest) = (0_u64, text.trim());
    loop {
        let after_digits = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let tail = after_digits.trim_start_matches(|c: char| c.is_ascii_alphabetic());
        let amount: u32 =
            rest[..rest.len() - after_digits.len()].parse().map_err(|_| malformed())?;
        let scale = match &after_digits[..after_digits.len() - tail.len()] {
            "ms" => 1,
            "" | "s" => 1000,
            "m" => 60_000,
            "h" => 3_600_000,
            "d" => DAY,
            "w" => 7 * DAY,
            "M" => 30 * DAY,
            "y" => 365 * DAY,
            _ => return Err(malformed()),
        };
        milliseconds = milliseconds.saturating_add(scale.saturating_mul(amount.into()));
        rest = tail.trim_start();
        if rest.is_empty() {
            return Ok(Duration::from_millis(milliseconds));
        }
    }
}
