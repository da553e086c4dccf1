//! The way to each backend, and who else answers for our VIPs and NAT sources.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::backends::Member;
use super::tools::{self, Link, Route};
use super::wire::{self, Answers, Mac};
use super::{Findings, Level, Patient};
use lb_core::model::{Config, Forward, Placement};

/// Each costs a process and a few frames.
const MOST_ADDRESSES: usize = 512;

type Routes = BTreeMap<IpAddr, Route>;

pub fn examine(findings: &mut Findings, patient: &Patient<'_>, members: &[Member<'_>]) {
    let addresses: BTreeSet<_> = members
        .iter()
        .filter(|member| !member.vacant)
        .filter_map(|member| member.address)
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
    let remote =
        addresses.into_iter().filter(|address| !patient.holds(*address)).take(MOST_ADDRESSES);
    let mut routes = Routes::new();
    for address in remote {
        match tools::route_to(address) {
            Some(route) => drop(routes.insert(address, route)),
            None => findings.add(
                Level::Fail,
                "neighbours",
                format!("there is no route to backend {address}"),
                "add one, or correct the address",
            ),
        }
    }
    ways(findings, patient, members, &routes);

    for link in patient.config.interfaces.iter().filter_map(|name| patient.link(name)) {
        let routes: Routes = routes
            .iter()
            .filter(|(_, route)| route.dev == link.ifname)
            .map(|(to, route)| (*to, route.clone()))
            .collect();
        if let Err(error) = ask_link(findings, patient, link, members, &routes) {
            for topic in ["neighbours", "vips"] {
                findings.add(
                    Level::Skip,
                    topic,
                    format!("cannot ask on {}: {error}", link.ifname),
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

fn ways(findings: &mut Findings, patient: &Patient<'_>, members: &[Member<'_>], routes: &Routes) {
    let mut told = BTreeSet::new();
    for member in members {
        let Some((address, route)) =
            member.address.and_then(|address| routes.get_key_value(&address))
        else {
            continue;
        };
        let on_vlan =
            patient.link(&route.dev).is_some_and(|link| link.linkinfo["info_kind"] == "vlan");
        if !patient.config.interfaces.contains(&route.dev) && !on_vlan {
            if told.insert(&route.dev) {
                let message = format!(
                    "backend {address} is reached through {}, which is not listed",
                    route.dev
                );
                findings.add(
                    Level::Fail,
                    "neighbours",
                    message,
                    format!("add {} to `interface`", route.dev),
                );
            }
        } else if let Some(gateway) =
            route.gateway.filter(|_| member.service.forward == Forward::Dsr)
        {
            let message = format!(
                "service {}: dsr cannot reach {address}, which is behind router {gateway}",
                member.service.name
            );
            findings.add(Level::Fail, "neighbours", message, "use `forward: ipip`, `gue` or `nat`");
        }
    }
}

fn ask_link(
    findings: &mut Findings,
    patient: &Patient<'_>,
    link: &Link,
    members: &[Member<'_>],
    routes: &Routes,
) -> std::io::Result<()> {
    let config = patient.config;
    let hops: BTreeSet<_> =
        routes.iter().map(|(address, route)| route.gateway.unwrap_or(*address)).collect();
    let vips = config.vips().into_iter().filter(|vip| config.placement(*vip) != Placement::Routed);
    let ours: BTreeSet<_> = vips.chain(config.nat_sources.iter().copied()).collect();
    let answers = wire::who_has(link, &(&hops | &ours))?;

    for hop in hops.iter().filter(|hop| !answers.contains_key(hop)) {
        let message = format!(
            "{hop} does not answer {} on {}",
            if hop.is_ipv4() { "ARP" } else { "neighbour discovery" },
            link.ifname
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
    for address in &ours {
        for mac in answers.get(address).into_iter().flatten() {
            rival(findings, patient, *address, mac, backend_at(mac));
        }
    }
    hidden_sources(findings, config, link, members, routes, &answers)
}

fn rival(
    findings: &mut Findings,
    patient: &Patient<'_>,
    address: IpAddr,
    mac: &Mac,
    backend: Option<IpAddr>,
) {
    let who = backend.map_or_else(
        || wire::show(mac),
        |backend| format!("backend {backend} ({})", wire::show(mac)),
    );
    let shared = matches!(patient.config.placement(address), Placement::Vrrp(_));
    if shared && !patient.holds(address) {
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
    link: &Link,
    members: &[Member<'_>],
    routes: &Routes,
    answers: &Answers,
) -> std::io::Result<()> {
    let mut suspects = BTreeMap::new();
    for member in members.iter().filter(|member| member.service.forward == Forward::Nat) {
        let Some((backend, route)) =
            member.address.and_then(|address| routes.get_key_value(&address))
        else {
            continue;
        };
        let Some((mac, from)) = answers.get(backend).and_then(BTreeSet::first).zip(route.prefsrc)
        else {
            continue;
        };
        let of_family = |source: &&IpAddr| source.is_ipv4() == backend.is_ipv4();
        let mut sources: Vec<_> = config.nat_sources.iter().filter(of_family).collect();
        if sources.is_empty() {
            let under_vrrp = |vip: &&IpAddr| matches!(config.placement(**vip), Placement::Vrrp(_));
            sources.extend(member.service.vips.iter().filter(of_family).filter(under_vrrp));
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
