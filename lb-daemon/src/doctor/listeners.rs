//! Whether each listener has its address and its port, and whether VRRP, BGP and sync have a way out.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::host::HostReader;
use super::{Findings, Level, Subject};
use crate::netlink::is_link_local;
use lb_core::listener::{self, Listener};
use lb_core::model::{Dns, Protocol, VrrpGroup};

pub fn examine(findings: &mut Findings, subject: &Subject<'_>, host: Option<&HostReader>) {
    ports(findings, subject);
    if let Some(host) = host {
        for problem in listener::absent_addresses(subject.config, &subject.addresses) {
            // The daemon's own problems have been listed.
            findings.0.retain(|finding| finding.message != problem);
            findings.add(
                Level::Fail,
                "ports",
                problem,
                "correct the address, or add it to the host",
            );
        }
        // A running daemon says why a group or a session is down.
        if subject.status.is_none() {
            // A group lacks an interface only if none was found for the file, which has been said.
            let groups = subject.config.vrrp.iter().filter(|group| !group.interface.is_empty());
            groups.for_each(|group| vrrp_source(findings, group, host));
            other_vrrp_daemon(findings, subject);
            routes(findings, subject, host);
        }
    }
    findings
        .otherwise_ok("ports", "each listener has its address, and no other program has its port");
}

/// The proxy's address is the service's, so the other program has to move.
fn way_to_keep_both(key: &str) -> String {
    match key {
        listener::PROXY => "have it listen on 127.0.0.1 alone".into(),
        _ => format!("change `{key}`"),
    }
}

fn ports(findings: &mut Findings, subject: &Subject<'_>) {
    let held = subject.status.map_or(&[][..], |status| &status.listeners);
    // An older daemon does not list its sockets, so they cannot be told from another program's.
    if subject.status.is_some() && held.is_empty() {
        return;
    }
    for wanted in listener::listeners(subject.config) {
        let Listener { key, address, protocol } = &wanted;
        if held.iter().any(|it| it.protocol == *protocol && Dns::overlap(it.address, *address)) {
            continue;
        }
        let Err(error) = bind(&wanted) else { continue };
        let port = address.port();
        let (level, message, fix) = match error.kind() {
            ErrorKind::AddrInUse => (
                Level::Fail,
                format!("another program listens on {address}, which `{key}` needs for {protocol}"),
                format!(
                    "stop it before the start, or {}; `ss -ltunp sport :{port}` names it",
                    way_to_keep_both(key)
                ),
            ),
            ErrorKind::PermissionDenied => (
                Level::Skip,
                format!("cannot try {protocol} port {port}, which `{key}` needs"),
                "run this as root".into(),
            ),
            _ => (
                Level::Fail,
                format!("cannot listen on {address}, which `{key}` needs for {protocol}: {error}"),
                format!("change `{key}`"),
            ),
        };
        findings.add(level, "ports", message, fix);
    }
}

/// Binds as the daemon would, and never listens.
fn bind(Listener { key, address, protocol }: &Listener) -> io::Result<()> {
    let kind = if *protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
    let open = |address| Ok((Socket::new(Domain::for_address(address), kind, None)?, address));
    let may_fall_back = [listener::MONITOR, listener::SYNC].contains(&key.as_str());
    let (socket, address) = open(*address).or_else(|error: io::Error| match may_fall_back {
        // A kernel without IPv6.
        true => open(SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()))),
        false => Err(error),
    })?;
    // Otherwise a VIP that is not here yet would hide a program on the wildcard address.
    socket.set_freebind_v4(true)?;
    socket.set_reuse_address(*protocol == Protocol::Tcp)?;
    if address.is_ipv6() {
        socket.set_only_v6(key == listener::BFD)?;
    }
    socket.bind(&address.into())
}

fn vrrp_source(findings: &mut Findings, group: &VrrpGroup, host: &HostReader) {
    let (name, ipv4) = (&group.interface, group.runs_over_ipv4());
    let has_address =
        |link| host.view.own.iter().any(|own| own.link == link && own.net.addr().is_ipv4() == ipv4);
    let has_source = |source| host.view.own.iter().any(|own| own.net.addr() == source);
    let fault = match host.view.link(name) {
        None => "does not exist",
        Some(_) if !group.source.is_none_or(has_source) => "does not have the group's `source`",
        Some(link) if has_address(link.index) => return,
        Some(_) if ipv4 => "has no IPv4 address",
        Some(_) => "has no IPv6 address",
    };
    let message = format!("VRRP group {} cannot send adverts: {name} {fault}", group.id);
    findings.add(
        Level::Fail,
        "peers",
        message,
        "give it an address, or correct the group's `interface`",
    );
}

fn other_vrrp_daemon(findings: &mut Findings, subject: &Subject<'_>) {
    // A raw socket's protocol stands where a port would, in hexadecimal.
    let is_vrrp =
        |line: &str| line.split_whitespace().nth(1).is_some_and(|it| it.ends_with(":0070"));
    let has_vrrp =
        |path| std::fs::read_to_string(path).is_ok_and(|table| table.lines().any(is_vrrp));
    if !subject.config.vrrp.is_empty()
        && ["/proc/net/raw", "/proc/net/raw6"].into_iter().any(has_vrrp)
    {
        let fix = "stop it before the start if it has the same VIPs; `ss -wap` names it";
        findings.add(Level::Warn, "ports", "another program on this host speaks VRRP", fix);
    }
}

fn routes(findings: &mut Findings, subject: &Subject<'_>, host: &HostReader) {
    let config = subject.config;
    let speakers = config.bgp.iter().flat_map(|bgp| &bgp.speaker);
    let neighbors = speakers.flat_map(|it| &it.neighbors).map(|it| ("BGP neighbor", it.address));
    let sync = config.sync.iter().flat_map(|it| &it.peers).map(|peer| ("sync peer", *peer));
    let vrrp = config.vrrp.iter().flat_map(|it| &it.peers).map(|peer| ("VRRP peer", *peer));
    let needs_route = |address: IpAddr| !subject.holds(address) && !is_link_local(address);
    for (role, address) in neighbors.chain(sync).chain(vrrp) {
        if needs_route(address) && matches!(host.route_to(address), Ok(None)) {
            let message = format!("there is no route to {role} {address}");
            findings.add(Level::Fail, "peers", message, "add one, or correct the address");
        }
    }
}
