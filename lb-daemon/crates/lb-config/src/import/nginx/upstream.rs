//! An `upstream` block, as the pool of a service.

use std::collections::HashSet;
use std::time::Duration;

use super::time;
use crate::import::report::{Findings, Loss, Place, Report, lost, unknown};
use crate::import::tree::Statement;
use crate::values::{self, Problem, quote, show_location};
use crate::writer;
use lb_core::limits::{MAX_SERVICE_BACKENDS, MAX_WEIGHT};
use lb_core::model::{Backend, Balance, Check, CheckKind, Location, Protocol, Service};

pub fn read(
    upstream: &Statement,
    service: &mut Service,
    found: &mut Findings,
    report: &mut Report,
) {
    if upstream.all("server").count() > MAX_SERVICE_BACKENDS {
        return report.give_up(&upstream.place, MAX_SERVICE_BACKENDS, "servers");
    }
    (service.balance, service.weight) = (Balance::RoundRobin, 1);
    let mut weights = Vec::new();
    for line in &upstream.block {
        match line.parts()[..] {
            ["server", address, ..] => {
                let read = server(&line.place, address, &line.words[2..], service, found);
                weights.extend(report.take(&line.place, read).flatten());
            }
            ["least_conn"] => service.balance = Balance::LeastConn,
            ["hash", "$remote_addr" | "$binary_remote_addr", ..] => {
                service.balance = Balance::Source
            }
            ["hash", "$remote_addr$remote_port" | "$remote_addr:$remote_port", ..] | ["random"] => {
                service.balance = Balance::Hash;
            }
            ["random" | "least_time", ..] => {
                service.balance = Balance::LeastConn;
                found.note(&line.place, format!("`{}` becomes leastconn", line.keyword()));
            }
            ["hash", ..] => found.add(
                Loss::Port,
                &line.place,
                "`hash` decides by more than the client's address",
            ),
            ["state", ..] => {
                found.add(Loss::Port, &line.place, "its servers are in a `state` file")
            }
            ["zone" | "resolver" | "resolver_timeout", ..] => {}
            _ => found.add(Loss::Setting, &line.place, unknown(line.keyword(), "nginx")),
        }
    }
    let heaviest = weights.iter().copied().max().unwrap_or(0).max(MAX_WEIGHT.into());
    for (backend, weight) in service.backends.iter_mut().zip(weights) {
        backend.weight = (weight * u64::from(MAX_WEIGHT)).div_ceil(heaviest) as u16;
    }
    service.all_backups = service.backends.iter().filter(|backend| backend.backup).count() > 1;
}

/// Only a server with `resolve` is looked up through a `resolver`.
pub fn judge_resolver(upstream: &Statement, inherited: Option<&Statement>, found: &mut Findings) {
    let is_used = upstream.all("server").any(|line| line.words.iter().any(|it| it == "resolve"));
    if let Some(line) = upstream.get("resolver").or(inherited).filter(|_| is_used) {
        let consequence = "the host's resolver may not know the names as that one does";
        found.add(Loss::Setting, &line.place, lost("resolver", consequence));
    }
}

/// For a `proxy_pass` or a `map` that names the server itself.
pub fn read_one(
    place: &Place,
    address: &str,
    service: &mut Service,
    found: &mut Findings,
    report: &mut Report,
) {
    (service.balance, service.weight) = (Balance::RoundRobin, 1);
    let read = if address.contains(':') {
        server(place, address, &[], service, found)
    } else {
        let help = "check that the file is whole, and give every file that nginx reads";
        Err(Problem::new(format!("no upstream is named {}", quote(address)), help))
    };
    report.take(place, read);
}

/// Adds the backend and returns its weight, unless it cannot be one.
fn server(
    place: &Place,
    address: &str,
    options: &[String],
    service: &mut Service,
    found: &mut Findings,
) -> Result<Option<u64>, Problem> {
    let backup = options.iter().any(|word| word == "backup");
    let mut refuse = |cause: &str| {
        found.add(if backup { Loss::Setting } else { Loss::Port }, place, lost("server", cause));
        Ok(None)
    };
    if options.iter().any(|word| word == "down" || word == "drain") {
        found.note(place, "this server is down, so it is not listed; add it when it is wanted");
        return Ok(None);
    } else if address.starts_with("unix:") || options.iter().any(|it| it.starts_with("service=")) {
        return refuse("it is a Unix socket, or comes from SRV records");
    }
    let (host, port) = address.rsplit_once(':').ok_or_else(|| {
        Problem::new(format!("{} has no port", quote(address)), "write ADDRESS:PORT")
    })?;
    let (host, port) = (host.trim_matches(['[', ']']), values::port(port)?);
    let location = match values::location_or_loopback(host) {
        Err(problem) if host.parse::<std::net::IpAddr>().is_ok() => {
            return refuse(&problem.message);
        }
        Ok(Location::Subnet(_)) => return refuse("it is a network"),
        location => location?,
    };
    let (mut weight, mut maxconn) = (1, None);
    for option in options {
        match option.split_once('=').unwrap_or((option, "")) {
            ("weight", text) => weight = values::number(text, 1..=u32::MAX)?,
            ("max_conns", text) => {
                maxconn = Some(values::number(text, 0..=u32::MAX)?).filter(|it| *it > 0)
            }
            ("slow_start", text) => {
                service.slowstart = Some(time(text)?).filter(|it| !it.is_zero())
            }
            ("backup" | "fail_timeout" | "max_fails" | "resolve", _) => {}
            (other, _) => found.add(Loss::Setting, place, unknown(other, "nginx")),
        }
    }
    let backend = writer::backend(&show_location(&location), location);
    service.backends.push(Backend { port: Some(port), weight: 1, maxconn, backup, ..backend });
    Ok(Some(weight.into()))
}

/// The PROXY header and `forward: proxy` are for TCP.
fn fit_to_udp(service: &mut Service, place: &Place, found: &mut Findings) {
    if service.send_proxy.is_some() {
        found.add(Loss::Port, place, lost("proxy_protocol", "the PROXY header is for TCP only"));
    }
    if !service.server_names.is_empty() {
        found.add(Loss::Port, place, lost("ssl_preread", "routing by name is for TCP only"));
    }
    for backend in service.backends.extract_if(.., |it| values::is_loopback(&it.location)) {
        let loss = if backend.backup { Loss::Setting } else { Loss::Port };
        found.add(loss, place, lost("server", "only TCP reaches a backend on loopback"));
    }
}

/// Sets what depends on the service's port and protocol.
pub fn fit(service: &mut Service, server: &Statement, found: &mut Findings) {
    if service.protocol == Protocol::Udp {
        fit_to_udp(service, &server.place, found);
    }
    let mut names = HashSet::new();
    let has_twins = !service.backends.iter().all(|backend| names.insert(&backend.name));
    let first = service.backends.first().and_then(|backend| backend.port);
    if service.backends.iter().all(|backend| backend.port == first) {
        service.backend_port = first.filter(|port| Some(*port) != service.ports.single());
        service.backends.iter_mut().for_each(|backend| backend.port = service.backend_port);
    }
    for backend in service.backends.iter_mut().filter(|_| has_twins) {
        backend.name += &backend.port.map(|port| format!(":{port}")).unwrap_or_default();
    }
    // nginx finds a dead server by failing to reach it, and a forwarder cannot.
    service.check = match &service.backends[..] {
        [] | [Backend { location: Location::Address(_), .. }] => writer::check(CheckKind::None),
        _ if service.protocol == Protocol::Udp => {
            let text = "nginx passes over a UDP server that fails; give this service a `check` on a TCP port";
            found.add(Loss::Setting, &server.place, text);
            writer::check(CheckKind::None)
        }
        _ => {
            found.note(
                &server.place,
                "a TCP check takes the place of `max_fails` and `fail_timeout`",
            );
            Check {
                timeout: Duration::from_secs(2),
                rise: 1,
                fall: 2,
                ..writer::check(CheckKind::Tcp)
            }
        }
    };
}
