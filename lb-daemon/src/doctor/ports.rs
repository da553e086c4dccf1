//! Whether the ports that the daemon would listen on are free.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use super::{Findings, Level};
use lb_core::model::Config;

pub fn examine(findings: &mut Findings, config: &Config) {
    let anywhere = |port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    let monitors = config.services.iter().filter_map(|service| service.monitor_port);
    let dns = config.dns.iter().flat_map(|dns| &dns.listen);
    let mut wanted = BTreeSet::from_iter(config.http.listen.map(|it| (it, "http.listen")));
    wanted.extend(monitors.map(|port| (anywhere(port), "monitor_port")));
    wanted.extend(config.sync.iter().map(|sync| (anywhere(sync.port), "sync.port")));
    wanted.extend(dns.map(|address| (*address, "dns.listen")));
    for (address, key) in wanted {
        let udp = || UdpSocket::bind(address).err().filter(|_| key == "dns.listen");
        let error = TcpListener::bind(address).err().or_else(udp);
        // A VIP that is not here yet gives another error.
        if error.is_some_and(|error| error.kind() == ErrorKind::AddrInUse) {
            let port = address.port();
            findings.add(
                Level::Fail,
                "ports",
                format!("another program listens on {address}, which `{key}` needs"),
                format!("stop it before the start, or change `{key}`; `ss -ltunp sport :{port}` names it"),
            );
        }
    }
    findings.otherwise_ok("ports", "those that the daemon listens on are free");
}
