//! Whether the host's firewall lets the daemon's own traffic through. Balanced traffic never meets it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::host::HostReader;
use super::ruleset::{Fate, Packet, Ruleset};
use super::{Findings, Level, Subject, tools};
use crate::netlink::{LOOPBACK, is_link_local};
use lb_core::listener::{self, BFD_PORT, Listener};
use lb_core::model::Protocol;

const EPHEMERAL: u16 = 49152;
const TCP: (&str, u8) = ("tcp", 6);
const UDP: (&str, u8) = ("udp", 17);
/// RFC 9568, section 5.1.
const VRRP_GROUPS: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(224, 0, 0, 18), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12));

/// Traffic that must pass.
struct Need {
    what: String,
    /// They differ only in their interface, and one is enough.
    packets: Vec<Packet>,
    level: Level,
}

impl Need {
    fn new(what: String, packet: Packet) -> Self {
        Self { what, packets: vec![packet], level: Level::Fail }
    }
}

pub fn examine(findings: &mut Findings, subject: &Subject<'_>, host: &HostReader) {
    let mut needs = vrrp_needs(subject);
    needs.extend(peer_needs(subject, host));
    needs.extend(
        listener::listeners(subject.config).iter().flat_map(|it| client_needs(it, subject, host)),
    );
    if needs.is_empty() {
        return findings.ok("firewall", "none of the daemon's traffic has to pass it");
    }
    let ruleset = match tools::json("nft", &["--json", "list", "ruleset"]) {
        Ok(listing) => Ruleset::new(&listing),
        Err(cause) => {
            return findings.add(
                Level::Skip,
                "firewall",
                format!("cannot read the rules: {cause}"),
                "install nftables, and run this as root",
            );
        }
    };
    let mut told = BTreeSet::new();
    for Need { what, packets, level } in needs {
        let fates: Vec<_> = packets.iter().map(|packet| ruleset.fate(packet)).collect();
        let Some(Fate::Dropped { table, chain, .. }) =
            fates.first().filter(|_| !fates.contains(&Fate::Passed))
        else {
            continue;
        };
        let certain = fates.iter().all(|fate| matches!(fate, Fate::Dropped { certain: true, .. }));
        let (level, verb) = if certain { (level, "drops") } else { (Level::Warn, "may drop") };
        let message = format!("chain {chain} of table {table} {verb} {what}");
        if told.insert(message.clone()) {
            findings.add(level, "firewall", message, fix(&packets[0], table, chain));
        }
    }
    if std::fs::read_to_string("/proc/net/ip_tables_names")
        .is_ok_and(|tables| tables.lines().any(|table| table == "filter"))
    {
        findings.add(
            Level::Skip,
            "firewall",
            "rules of legacy iptables were not examined",
            "read them with iptables-legacy -S",
        );
    }
    findings.otherwise_ok("firewall", "nftables lets the daemon's own traffic through");
}

/// What lets `packet` through, under firewalld or under plain nftables.
fn fix(packet: &Packet, table: &str, chain: &str) -> String {
    let (name, number) = packet.protocol;
    let (firewalld, nftables) = match packet.ports {
        None => (format!("--add-protocol={name}"), format!("meta l4proto {number}")),
        Some((source, destination)) => {
            let (field, port) =
                if packet.established { ("sport", source) } else { ("dport", destination) };
            (format!("--add-port={port}/{name}"), format!("{name} {field} {port}"))
        }
    };
    match table.ends_with(" firewalld") {
        true => format!("firewall-cmd --permanent {firewalld} && firewall-cmd --reload"),
        false => format!(
            "nft insert rule {table} {chain} {nftables} accept, and add that to the saved rules"
        ),
    }
}

fn vrrp_needs(subject: &Subject<'_>) -> Vec<Need> {
    let mut needs = Vec::new();
    for group in &subject.config.vrrp {
        let ipv4 = group.runs_over_ipv4();
        let advert = |inbound, peer, local| Packet {
            inbound,
            established: false,
            ipv4,
            peer,
            local,
            interface: Some(group.interface.clone()),
            protocol: ("vrrp", 112),
            ports: None,
        };
        let what = format!("the adverts of VRRP group {}", group.id);
        if group.peers.is_empty() {
            let all = Some(if ipv4 { VRRP_GROUPS.0.into() } else { VRRP_GROUPS.1.into() });
            needs.push(Need::new(what.clone(), advert(true, None, all)));
            needs.push(Need::new(format!("{what} as they leave"), advert(false, all, None)));
        }
        for &peer in group.peers.iter().filter(|peer| !subject.holds(**peer)) {
            needs.push(Need::new(format!("{what} from {peer}"), advert(true, Some(peer), None)));
            needs.push(Need::new(format!("{what} to {peer}"), advert(false, Some(peer), None)));
        }
    }
    needs
}

/// BGP, BFD, sync and DNS upstreams.
fn peer_needs(subject: &Subject<'_>, host: &HostReader) -> Vec<Need> {
    let (config, mut needs) = (subject.config, Vec::new());
    // What we send to a peer's port, and what comes back: an answer, or the peer's own call.
    let mut add = |name: &str, peer: IpAddr, protocol, port, peer_calls: bool| {
        let route = host.route_to(peer).ok().flatten();
        let packet = |inbound, established, ports| Packet {
            inbound,
            established,
            ipv4: peer.is_ipv4(),
            peer: Some(peer),
            local: route.and_then(|route| route.source),
            interface: route.map(|route| host.view.link_name(route.link).into()),
            protocol,
            ports: Some(ports),
        };
        let (call, answer) = ((EPHEMERAL, port), (port, EPHEMERAL));
        let inbound = packet(true, !peer_calls, if peer_calls { call } else { answer });
        needs.push(Need::new(format!("{name} to {peer}"), packet(false, false, call)));
        needs.push(Need::new(format!("{name} from {peer}"), inbound));
    };
    for neighbor in config.bgp.iter().flat_map(|bgp| &bgp.speaker).flat_map(|it| &it.neighbors) {
        add("BGP", neighbor.address, TCP, neighbor.port, false);
        if neighbor.bfd.is_some() {
            add("BFD", neighbor.address, UDP, BFD_PORT, true);
        }
    }
    if let Some(sync) = &config.sync {
        // A cluster's balancers find each other, so only the daemon knows them.
        let found = subject.status.iter().flat_map(|it| &it.sync).map(|peer| &peer.address);
        let peers = sync.peers.iter().chain(found.filter(|_| sync.peers.is_empty()));
        let remote = peers.filter(|peer| !subject.holds(**peer));
        remote.for_each(|peer| add("sync", *peer, TCP, sync.port, true));
    }
    let upstreams = config.dns.iter().flat_map(|dns| &dns.upstreams).flatten();
    for upstream in upstreams.filter(|it| !it.ip().is_loopback() && !subject.holds(it.ip())) {
        add("forwarded DNS", upstream.ip(), UDP, upstream.port(), false);
    }
    needs
}

/// For a listener whose clients are not known: in each family, some interface must let them in.
fn client_needs(listener: &Listener, subject: &Subject<'_>, host: &HostReader) -> Vec<Need> {
    let Listener { key, address, protocol } = listener;
    let level = match key.as_str() {
        listener::SYNC | listener::BFD => return Vec::new(),
        // No client is lost with it.
        listener::HTTP => Level::Warn,
        _ => Level::Fail,
    };
    let (ip, listed) = (address.ip().to_canonical(), &subject.config.interfaces);
    let need = |ipv4: bool| {
        let routable = host.view.own.iter().filter(|own| {
            let own = own.net.addr();
            own.is_ipv4() == ipv4 && !own.is_loopback() && !is_link_local(own)
        });
        let holder = routable.clone().find(|own| own.net.addr() == ip && own.link != LOOPBACK);
        let mut names: BTreeSet<_> = match holder {
            _ if ip.is_loopback() => ["lo"].into(),
            Some(own) => [host.view.link_name(own.link)].into(),
            None => routable
                .map(|own| host.view.link_name(own.link))
                .filter(|name| *name != "lo")
                .collect(),
        };
        // Clients of a VIP or a wildcard come by the listed interfaces, and not by a container's bridge.
        if holder.is_none() && listed.iter().any(|name| names.contains(name.as_str())) {
            names.retain(|name| listed.iter().any(|listed| listed == name));
        }
        let packet = |name: &str| Packet {
            inbound: true,
            established: false,
            ipv4,
            peer: ip.is_loopback().then_some(ip),
            local: Some(ip).filter(|ip| !ip.is_unspecified()),
            interface: Some(name.into()),
            protocol: if *protocol == Protocol::Tcp { TCP } else { UDP },
            ports: Some((EPHEMERAL, address.port())),
        };
        let what = format!("{protocol} to {address}, which `{key}` listens on");
        Need { what, packets: names.into_iter().map(packet).collect(), level }
    };
    let takes = |ipv4: &bool| *ipv4 == ip.is_ipv4() || ip == Ipv6Addr::UNSPECIFIED;
    [true, false].into_iter().filter(takes).map(need).collect()
}
