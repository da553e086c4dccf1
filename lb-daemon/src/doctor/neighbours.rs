//! The route to each backend, and who else answers for our VIPs and NAT sources.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::backends::Endpoint;
use super::host::HostReader;
use super::wire::{self, Answers};
use super::{Findings, Level, Subject};
use crate::netlink::HostView;
use crate::netlink::query::{KernelRoute, Unanswered};
use lb_core::model::Config;
use lb_core::topology::{Link, Mac, mac_text};

/// Each costs a few frames.
const MOST_ADDRESSES: usize = 512;

type Routes = BTreeMap<IpAddr, KernelRoute>;

pub fn examine(
    findings: &mut Findings,
    subject: &Subject<'_>,
    host: &HostReader,
    endpoints: &[Endpoint<'_>],
) {
    let addresses: BTreeSet<_> = endpoints
        .iter()
        .filter(|endpoint| !endpoint.vacant)
        .filter_map(|endpoint| endpoint.address)
        .collect();
    if addresses.len() > MOST_ADDRESSES {
        let message = format!(
            "only the first {MOST_ADDRESSES} of {} backend addresses were examined",
            addresses.len()
        );
        findings.add(
            Level::Skip,
            "neighbours",
            message,
            "`fairlead status` shows the state of all",
        );
    }
    let remote = addresses
        .into_iter()
        .filter(|it| !subject.holds(*it) && !it.is_loopback())
        .take(MOST_ADDRESSES);
    let mut routes = Routes::new();
    for address in remote {
        match host.route_to(address) {
            Err(Unanswered) => findings.add(
                Level::Skip,
                "neighbours",
                format!("the kernel did not answer when asked for the route to backend {address}"),
                "run this again",
            ),
            Ok(Some(route)) => drop(routes.insert(address, route)),
            Ok(None) => findings.add(
                Level::Fail,
                "neighbours",
                format!("there is no route to backend {address}"),
                "add one, or correct the address",
            ),
        }
    }
    let host = &host.view;
    check_routes(findings, subject.config, host, endpoints, &routes);

    for link in subject.config.interfaces.iter().filter_map(|name| host.link(name)) {
        let routes: Routes = routes
            .iter()
            .filter(|(_, route)| route.link == link.index)
            .map(|(to, route)| (*to, *route))
            .collect();
        if let Err(error) = probe_link(findings, subject, host, link, endpoints, &routes) {
            for topic in ["neighbours", "vips"] {
                findings.add(
                    Level::Skip,
                    topic,
                    format!("cannot ask on {}: {error}", link.name),
                    "run this as root, with the link up",
                );
            }
        }
    }
    findings.otherwise_ok(
        "neighbours",
        format!("the next hop of every backend answers ({} asked)", routes.len()),
    );
    findings.otherwise_ok("vips", "no stranger answers for a VIP or a NAT source");
}

fn check_routes(
    findings: &mut Findings,
    config: &Config,
    host: &HostView,
    endpoints: &[Endpoint<'_>],
    routes: &Routes,
) {
    let mut told = BTreeSet::new();
    // The proxy takes any route.
    for endpoint in endpoints.iter().filter(|endpoint| !endpoint.service.forward.is_proxied()) {
        let Some((address, route)) =
            endpoint.address.and_then(|address| routes.get_key_value(&address))
        else {
            continue;
        };
        let name = host.link_name(route.link);
        let on_vlan = host.links.get(&route.link).is_some_and(|link| link.vlan.is_some());
        // A cluster's service may tunnel to such a node.
        let needs_shared_segment =
            endpoint.service.forward.needs_shared_segment() && endpoint.service.cluster.is_none();
        if !config.interfaces.iter().any(|listed| listed == name) && !on_vlan {
            if told.insert(route.link) {
                let message =
                    format!("backend {address} is reached through {name}, which is not listed");
                findings.add(
                    Level::Fail,
                    "neighbours",
                    message,
                    format!("add {name} to `interface`"),
                );
            }
        } else if let Some(gateway) = route.gateway.filter(|_| needs_shared_segment) {
            let message = format!(
                "service {}: dsr cannot reach {address}, which is behind router {gateway}",
                endpoint.service.name
            );
            findings.add(Level::Fail, "neighbours", message, "use `forward: ipip`, `gue` or `nat`");
        }
    }
}

fn probe_link(
    findings: &mut Findings,
    subject: &Subject<'_>,
    host: &HostView,
    link: &Link,
    endpoints: &[Endpoint<'_>],
    routes: &Routes,
) -> std::io::Result<()> {
    let config = subject.config;
    let hops: BTreeSet<_> =
        routes.iter().map(|(address, route)| route.gateway.unwrap_or(*address)).collect();
    let mut under_vrrp: BTreeSet<_> =
        config.vrrp.iter().flat_map(|group| &group.vips).map(|vip| vip.addr()).collect();
    // Another controller, such as MetalLB, may still answer for a Service's address.
    let of_file: BTreeSet<_> = config.vips().into_iter().collect();
    let running =
        subject.status.iter().filter(|it| it.kubernetes.is_some()).flat_map(|it| &it.vips);
    let running = running.filter(|it| !of_file.contains(&it.address)).take(MOST_ADDRESSES);
    let of_cluster: BTreeSet<_> = running.clone().map(|it| it.address).collect();
    under_vrrp.extend(running.filter(|it| it.placement == "vrrp").map(|it| it.address));
    // A routed VIP is not on the link.
    let vips = of_file
        .union(&of_cluster)
        .copied()
        .filter(|vip| config.bgp.is_none() || under_vrrp.contains(vip));
    let ours: BTreeSet<_> = vips.chain(config.nat_sources.iter().copied()).collect();
    let answers = wire::who_has(host, link, &(&hops | &ours))?;

    for hop in hops.iter().filter(|hop| !answers.contains_key(hop)) {
        let message = format!(
            "{hop} does not answer {} on {}",
            if hop.is_ipv4() { "ARP" } else { "neighbour discovery" },
            link.name
        );
        findings.add(
            Level::Warn,
            "neighbours",
            message,
            "check that it is on, and on this segment or VLAN",
        );
    }
    let backend_at = |mac: &Mac| {
        routes
            .keys()
            .copied()
            .find(|backend| answers.get(backend).is_some_and(|macs| macs.contains(mac)))
    };
    // A backup would otherwise say of each Service's address that the master answers for it.
    let is_as_it_should_be = |address: &&IpAddr| {
        of_cluster.contains(address)
            && under_vrrp.contains(address)
            && !subject.holds(**address)
            && answers.get(address).is_some_and(|macs| macs.len() == 1)
    };
    for address in ours.iter().filter(|it| !is_as_it_should_be(it)) {
        for mac in answers.get(address).into_iter().flatten() {
            address_conflict(
                findings,
                subject,
                *address,
                under_vrrp.contains(address),
                mac,
                backend_at(mac),
            );
        }
    }
    hidden_sources(findings, config, &under_vrrp, link, endpoints, routes, &answers)
}

fn address_conflict(
    findings: &mut Findings,
    subject: &Subject<'_>,
    address: IpAddr,
    shared: bool,
    mac: &Mac,
    backend: Option<IpAddr>,
) {
    let who = backend.map_or_else(
        || mac_text(*mac),
        |backend| format!("backend {backend} ({})", mac_text(*mac)),
    );
    if shared && !subject.holds(address) {
        return findings
            .ok("vips", format!("{who} answers for {address}, as the VRRP master should"));
    }
    let fix = match backend {
        _ if shared => {
            "if that is the other balancer, both are master: let VRRP through the firewall, and compare their settings"
        }
        Some(own) if own == address => "that is the backend's own address; choose an unused one",
        Some(_) => {
            "remove the address from that backend, and use `fairlead receiver up` for the direct modes"
        }
        None => {
            "stop that host from using the address, or choose another; two balancers need a `vrrp` group. If that is the balancer, run doctor there"
        }
    };
    findings.add(Level::Fail, "vips", format!("{who} answers for {address}"), fix);
}

/// A backend with the NAT source on `lo` sends its replies to itself.
fn hidden_sources(
    findings: &mut Findings,
    config: &Config,
    under_vrrp: &BTreeSet<IpAddr>,
    link: &Link,
    endpoints: &[Endpoint<'_>],
    routes: &Routes,
    answers: &Answers,
) -> std::io::Result<()> {
    let mut suspects = BTreeMap::new();
    let rewrites_source = |endpoint: &&Endpoint<'_>| endpoint.service.forward.is_translated();
    for endpoint in endpoints.iter().filter(rewrites_source) {
        let Some((backend, route)) =
            endpoint.address.and_then(|address| routes.get_key_value(&address))
        else {
            continue;
        };
        let Some((mac, from)) = answers.get(backend).and_then(BTreeSet::first).zip(route.source)
        else {
            continue;
        };
        let of_family = |source: &&IpAddr| source.is_ipv4() == backend.is_ipv4();
        let mut sources: Vec<_> = config.nat_sources.iter().filter(of_family).collect();
        if sources.is_empty() {
            let moves = |vip: &&IpAddr| under_vrrp.contains(vip);
            sources.extend(endpoint.service.vips.iter().filter(of_family).filter(moves));
        }
        // One that answers ARP for it has been dealt with, and may be the other balancer.
        sources.retain(|source| !answers.get(source).is_some_and(|macs| macs.contains(mac)));
        suspects.extend(sources.into_iter().map(|source| ((*mac, from, *source), *backend)));
    }
    let replies = wire::ping_at(link, &suspects.keys().copied().collect::<Vec<_>>())?;
    for ((mac, _, source), backend) in suspects {
        if replies.get(&source).is_some_and(|macs| macs.contains(&mac)) {
            let message = format!(
                "backend {backend} holds the NAT source address {source}, so its replies never come back"
            );
            findings.add(
                Level::Fail,
                "vips",
                message,
                "remove the address from that backend, or set `nat_sources` to an unused one",
            );
        }
    }
    Ok(())
}
