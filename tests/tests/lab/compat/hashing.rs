//! The flow hash and the Maglev tables, on which balancers of different versions must agree.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use lb_tests::{Daemon, Family, Signal, Site, address, binary, releases, wait_until};

/// Enough to notice a table in which one slot in thirty has another owner.
const CLIENTS: u8 = 100;

struct Service {
    keys: String,
    protocol: &'static str,
    vip: SocketAddr,
}

/// The backends are behind the router, and nothing is ever sent to them.
fn services() -> Vec<Service> {
    let weighted = |family, count: u8, weight: fn(u8) -> u16| {
        let backend =
            |n| format!("{{address: '{}', weight: {}}}", address(family, 9, n), weight(n));
        (1..=count).rev().map(backend).collect::<Vec<_>>().join(", ")
    };
    let pools = [
        (Family::V4, "nat", weighted(Family::V4, 2, |_| 100)),
        (Family::V4, "nat", weighted(Family::V4, 3, |n| [0, 1, 20, 256][usize::from(n)])),
        (Family::V6, "nat", weighted(Family::V6, 7, |n| u16::from(n % 4) * 50)),
        (Family::V4, "gue", weighted(Family::V6, 60, |n| u16::from(n) * 4)),
        (Family::V6, "ipip", "198.19.0.0/28, '2001:db8:9::/124'".into()),
        (Family::V4, "ipip", "198.19.0.0/24".into()),
        (Family::V4, "nat", "{address: 198.19.4.0/22, port: 8080}".into()),
        (
            Family::V4,
            "nat",
            "{name: z, address: 198.19.0.1, port: 81}, {name: a, address: 198.19.0.1, port: 82}, \
             {address: 198.19.0.2, backup: true}"
                .into(),
        ),
    ];
    let mut services = Vec::new();
    for (number, (family, forward, backends)) in (0..).zip(pools) {
        let protocol = if number % 3 == 2 { "udp" } else { "tcp" };
        for (port, balance) in [(1000 + number, "hash"), (2000 + number, "source")] {
            let vip = Site::vip(family);
            let keys = format!(
                "name: s{port}, vips: '{vip}', port: {port}, protocol: {protocol}, \
                 forward: {forward}, balance: {balance}, backends: [{backends}]"
            );
            services.push(Service { keys, protocol, vip: (vip, port).into() });
        }
    }
    services
}

fn choices(daemon: &Daemon, services: &[Service]) -> Vec<Vec<String>> {
    // A backend with no next hop yet is left out of its table.
    wait_until("every backend is up", || daemon.status().all_up());
    let choose = |service: &Service, number: u8| {
        let client = address(Family::of(service.vip.ip()), 100 + number % 7, number);
        let client = (client, 20_000 + 331 * u16::from(number)).into();
        let trace = daemon.trace(service.protocol, client, service.vip);
        assert_eq!(trace["verdict"], "forward", "{}: {trace}", service.vip);
        trace["backend_address"].to_string()
    };
    services.iter().map(|it| (1..=CLIENTS).map(|number| choose(it, number)).collect()).collect()
}

#[test]
fn clients_get_the_backends_that_the_release_gave_them() {
    for release in releases() {
        let (site, services) = (Site::without_backends(), services());
        let list: String = services.iter().map(|it| format!("  - {{{}}}\n", it.keys)).collect();
        let config = format!(
            "interface: eth0\nmax_flows: 4096\ndefaults: {{check: {{type: none}}}}\nservices:\n{list}"
        );
        let mut daemon = Daemon::start_with(&release.binary, &site.balancer, &config);
        daemon.cli("backend set s1000 198.18.9.1 --weight 7").success();
        daemon.cli("backend remove s2003 2001:db8:9::60").success();
        let released = choices(&daemon, &services);
        assert!(released.iter().all(|chosen| BTreeSet::from_iter(chosen).len() > 1));

        // First with the tables that it inherits, and then with tables of its own making.
        for signal in [Signal::SIGUSR2, Signal::SIGTERM] {
            daemon.restart_with(&binary(), signal);
            let current = choices(&daemon, &services);
            for ((service, released), current) in services.iter().zip(&released).zip(&current) {
                assert_eq!(current, released, "after {signal}: {}", service.keys);
            }
        }
    }
}
