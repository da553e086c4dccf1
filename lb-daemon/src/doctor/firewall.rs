//! Whether the host's firewall lets VRRP, BGP, BFD and sync through. Balanced traffic never meets it.

use std::net::IpAddr;

use super::host::HostReader;
use super::ruleset::{Fate, Packet, Ruleset};
use super::{Findings, Level, Subject, tools};

const EPHEMERAL: u16 = 49152;

/// Traffic that must pass, with what lets it in under firewalld and under plain nftables.
struct Need {
    what: String,
    packet: Packet,
    firewalld: String,
    nftables: String,
}

pub fn examine(findings: &mut Findings, subject: &Subject<'_>, host: &HostReader) {
    let needs = needs(subject, host);
    if needs.is_empty() {
        return findings.ok("firewall", "no VRRP, BGP or sync traffic has to pass it");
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
    for Need { what, packet, firewalld, nftables } in needs {
        let Fate::Dropped { table, chain, certain } = ruleset.fate(&packet) else { continue };
        let fix = match table.ends_with(" firewalld") {
            true => format!("firewall-cmd --permanent {firewalld} && firewall-cmd --reload"),
            false => format!(
                "nft insert rule {table} {chain} {nftables} accept, and add that to the saved rules"
            ),
        };
        let (level, verb) =
            if certain { (Level::Fail, "drops") } else { (Level::Warn, "may drop") };
        findings.add(
            level,
            "firewall",
            format!("chain {chain} of table {table} {verb} {what}"),
            fix,
        );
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
    findings.otherwise_ok("firewall", "nftables lets the balancers and routers talk");
}

fn needs(subject: &Subject<'_>, host: &HostReader) -> Vec<Need> {
    let config = subject.config;
    let from = |peer: IpAddr, protocol, ports| Packet {
        inbound: true,
        established: false,
        ipv4: peer.is_ipv4(),
        peer: Some(peer),
        interface: host.route_to(peer).ok().flatten().map(|it| host.view.link_name(it.link).into()),
        protocol,
        ports: Some(ports),
    };
    let mut needs = Vec::new();
    for group in &config.vrrp {
        let ipv4 = group
            .peers
            .first()
            .map_or(group.vips.iter().any(|vip| vip.addr().is_ipv4()), IpAddr::is_ipv4);
        let (peer, interface) = (group.peers.first().copied(), Some(group.interface.clone()));
        needs.push(Need {
            what: format!("the adverts of VRRP group {}", group.id),
            packet: Packet {
                inbound: true,
                established: false,
                ipv4,
                peer,
                interface,
                protocol: ("vrrp", 112),
                ports: None,
            },
            firewalld: "--add-protocol=vrrp".into(),
            nftables: "meta l4proto 112".into(),
        });
    }
    let port_need = |what, packet: Packet, port: u16| Need {
        firewalld: format!("--add-port={port}/{}", packet.protocol.0),
        nftables: format!(
            "{} {} {port}",
            packet.protocol.0,
            if packet.established { "sport" } else { "dport" }
        ),
        what,
        packet,
    };
    let (tcp, udp) = (("tcp", 6), ("udp", 17));
    for neighbor in
        config.bgp.iter().flat_map(|bgp| &bgp.speaker).flat_map(|speaker| &speaker.neighbors)
    {
        let (peer, port) = (neighbor.address, neighbor.port);
        let call = Packet { inbound: false, ..from(peer, tcp, (EPHEMERAL, port)) };
        let answer = Packet { established: true, ..from(peer, tcp, (port, EPHEMERAL)) };
        needs.extend([
            port_need(format!("BGP to {peer}"), call, port),
            port_need(format!("BGP from {peer}"), answer, port),
        ]);
        needs.extend(neighbor.bfd.map(|_| {
            port_need(format!("BFD from {peer}"), from(peer, udp, (EPHEMERAL, 3784)), 3784)
        }));
    }
    if let Some(sync) = &config.sync {
        let remote = sync.peers.iter().filter(|peer| !subject.holds(**peer));
        needs.extend(remote.map(|peer| {
            port_need(
                format!("sync from {peer}"),
                from(*peer, tcp, (EPHEMERAL, sync.port)),
                sync.port,
            )
        }));
    }
    needs
}
