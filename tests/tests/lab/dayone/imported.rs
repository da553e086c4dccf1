//! A real HAProxy on a fixture, and Fairlead on its import, given the same traffic and failures.

use std::net::SocketAddr;
use std::time::Duration;

use lb_tests::{
    Connection, Daemon, Family, Host, PATIENCE, Process, Signal, Site, Spread, tally, wait_until,
};

use crate::ha::peers::keepalived;

const CLUSTER: &str = include_str!("../../../../lb-daemon/tests/fixtures/haproxy.cfg");
const FORMS: &str = include_str!("../../../../lb-daemon/tests/fixtures/haproxy-forms.cfg");
const HOSTS: &str = "198.18.0.12 worker-0.ocp4.lab.test\n\
    198.18.0.13 worker-1.ocp4.lab.test pool.lab.test\n";
/// HAProxy accepts and closes where Fairlead resets or drops; to a client, both are this.
const FAILED: &str = "failed";

struct Rivals {
    _haproxy: Process,
    daemon: Daemon,
    rival: Host,
    site: Site,
}

impl Rivals {
    fn start(site: Site, fixture: &str, flags: &str) -> Self {
        let rival = site.neighbour("haproxy", 3);
        for host in [&rival, &site.balancer] {
            host.write("hosts", HOSTS);
        }
        let haproxy = rival.haproxy(fixture);
        let file = rival.dir().join("haproxy.cfg");
        let import = format!("import {} --interface eth0 {flags}", file.display());
        let daemon = Daemon::start(&site.balancer, &site.balancer.fairlead(&import).success());
        Self { _haproxy: haproxy, daemon, rival, site }
    }

    fn forms() -> Self {
        Self::start(Site::new(), FORMS, "--vip 198.18.0.100 --vip 1007=2001:db8::100")
    }

    fn fronts(&self, family: Family, port: u16) -> [(&str, SocketAddr); 2] {
        [("HAProxy", self.rival.address(family)), ("Fairlead", Site::vip(family))]
            .map(|(name, address)| (name, (address, port).into()))
    }

    /// Waits until both balancers spread connections like this, over each `BACKEND:PORT`.
    #[track_caller]
    fn expect_from(&self, client: &Host, family: Family, port: u16, expected: &[(&str, usize)]) {
        let expected: Spread = expected.iter().map(|&(to, count)| (to.into(), count)).collect();
        for (name, front) in self.fronts(family, port) {
            wait_until(&format!("{name} spreads port {port} as {expected:?}"), || {
                let found = spread(client, front, expected.values().sum());
                println!("{name}, port {port}: {found:?}");
                found == expected
            });
        }
    }

    #[track_caller]
    fn expect(&self, port: u16, expected: &[(&str, usize)]) {
        self.expect_from(&self.site.client, Family::V4, port, expected);
    }

    /// A connection through each, which has had an answer.
    fn open(&self, port: u16) -> [Connection; 2] {
        self.fronts(Family::V4, port)
            .map(|(_, front)| self.site.client.hold(front, 1).0.remove(0).0)
    }

    #[track_caller]
    fn expect_monitor(&self, status: u16) {
        for (name, front) in self.fronts(Family::V4, 8081) {
            wait_until(&format!("{name}'s monitor answers {status}"), || {
                let mut monitor = self.site.client.connect(front).unwrap();
                monitor.request("GET", "/check_cut-when-down", &[]).unwrap().0 == status
            });
        }
    }
}

/// The connections stay open until the last is made, so that `leastconn` counts them.
fn spread(client: &Host, front: SocketAddr, count: usize) -> Spread {
    let attempt = |_| {
        let mut connection = client.connect_within(front, Duration::from_secs(2)).ok()?;
        let answer = connection.ask().ok()?;
        Some((connection, format!("{}:{}", answer.backend, answer.local.port())))
    };
    let held: Vec<_> = (0..count).map(attempt).collect();
    tally(held.into_iter().map(|each| each.map_or(FAILED.into(), |(_, reached)| reached)))
}

#[test]
fn cluster_file_balances_and_fails_over_alike() {
    let mut site = Site::new();
    site.add_backend(0);
    let rivals = Rivals::start(site, CLUSTER, "--vip 198.18.0.100");
    let [b1, b2, _, bootstrap] = &rivals.site.backends[..] else { unreachable!() };
    rivals.expect(6443, &[("b1:6443", 3), ("b2:6443", 6)]);
    rivals.expect(22623, &[("b0:22623", 4), ("b1:22623", 4)]);
    for port in [80, 443] {
        for (name, front) in rivals.fronts(Family::V4, port) {
            wait_until(&format!("{name} keeps a client on one router"), || {
                let found = spread(&rivals.site.client, front, 8);
                ["b2", "b3"].iter().any(|router| found.get(&format!("{router}:{port}")) == Some(&8))
            });
        }
    }

    b1.set_ready(false);
    b2.set_ready(false);
    bootstrap.refuse(22623);
    rivals.expect(6443, &[("b0:6443", 4)]);
    rivals.expect(443, &[("b3:443", 4)]);
    // Its check only connects, so a server that is not ready stays.
    rivals.expect(22623, &[("b1:22623", 4)]);

    bootstrap.set_ready(false);
    rivals.expect(6443, &[(FAILED, 2)]);
    b1.set_ready(true);
    rivals.expect(6443, &[("b1:6443", 4)]);
}

#[test]
fn addresses_ports_and_rules_lead_to_the_same_servers() {
    let rivals = Rivals::forms();
    rivals.expect(1080, &[("b1:80", 2)]);
    rivals.expect(6442, &[("b3:80", 2)]);
    rivals.expect(6443, &[("b2:6443", 2)]);
    rivals.expect(6444, &[("b3:80", 2)]);
    rivals.expect(1011, &[("b3:80", 2)]);
    rivals.expect_from(&rivals.site.client, Family::V6, 1007, &[("b1:80", 3), ("b2:80", 3)]);
    let neighbour = rivals.site.neighbour("neighbour", 30);
    rivals.expect_from(&neighbour, Family::V4, 1008, &[("b2:80", 2)]);
    rivals.expect(1008, &[(FAILED, 1)]);

    rivals.expect(1010, &[("b2:80", 1)]);
    let (patient, impatient) = (rivals.open(1080), rivals.open(1010));
    for mut connection in impatient {
        // HAProxy closes it, and Fairlead forgets it and resets the next request.
        connection.set_timeout(Duration::from_secs(1));
        let _ = connection.wait_closed();
        rivals.daemon.wait_flows("impatient", 0);
        connection.set_timeout(PATIENCE);
        assert!(connection.ask().is_err(), "a quiet connection outlived `timeout client`");
    }
    for mut connection in patient {
        assert_eq!(connection.ask().unwrap().backend, "b1");
    }
}

#[test]
fn checks_and_backups_meet_a_failure_alike() {
    let rivals = Rivals::forms();
    let b1 = &rivals.site.backends[0];
    let while_healthy = || {
        rivals.expect(1001, &[("b1:80", 2), ("b2:80", 4), ("b3:443", 6)]);
        rivals.expect(1002, &[("b1:80", 4)]);
        rivals.expect(1003, &[("b1:80", 4)]);
        rivals.expect(1005, &[(FAILED, 2)]);
        rivals.expect(1006, &[("b1:443", 3), ("b2:443", 3)]);
        rivals.expect(1009, &[("b1:80", 1)]);
        rivals.expect(1012, &[("b1:80", 3), ("b2:80", 3)]);
        rivals.expect(1013, &[(FAILED, 2)]);
        rivals.expect(1014, &[(FAILED, 2)]);
        rivals.expect(1015, &[("b1:80", 2)]);
        rivals.expect_monitor(200);
    };
    while_healthy();
    let (kept, cut) = (rivals.open(1002), rivals.open(1009));

    b1.set_ready(false);
    rivals.expect(1001, &[("b2:80", 4), ("b3:443", 6)]);
    rivals.expect(1002, &[("b2:80", 4)]);
    rivals.expect(1003, &[("b2:80", 3), ("b3:80", 3)]);
    rivals.expect(1005, &[("b1:80", 4)]);
    rivals.expect(1006, &[("b2:443", 4)]);
    rivals.expect(1009, &[(FAILED, 2)]);
    rivals.expect(1013, &[("b1:80", 4)]);
    rivals.expect(1014, &[("b1:80", 2)]);
    rivals.expect(1015, &[(FAILED, 2)]);
    rivals.expect_monitor(503);
    rivals.expect(1004, &[("b1:80", 3), ("b2:80", 3)]);
    rivals.expect(1012, &[("b1:80", 3), ("b2:80", 3)]);
    assert_eq!(kept.map(|mut each| each.ask().is_ok()), [true, true]);
    assert_eq!(cut.map(|mut each| each.ask().is_ok()), [false, false]);

    b1.refuse(80);
    // No check hides this refusal: both try another server.
    rivals.expect(1004, &[("b2:80", 4)]);
    rivals.expect(1012, &[("b2:80", 4)]);

    b1.accept(80);
    b1.set_ready(true);
    while_healthy();
}

#[test]
fn pair_moves_from_keepalived_and_haproxy_and_back() {
    let site = Site::new();
    let (old, vip) = (site.neighbour("old", 3), Site::vip(Family::V4));
    let instance = "state BACKUP\nnopreempt\npriority 150\nvirtual_ipaddress {\n198.18.0.100/24\n}\n\
        authentication {\nauth_type PASS\nauth_pass more-than-eight\n}";
    // Backends see HAProxy's own address, and under VRRP Fairlead's VIP.
    let wait_source = |source| {
        wait_until(&format!("backends are reached from {source}"), || {
            let connection = site.client.connect_within((vip, 80), Duration::from_secs(1));
            connection.and_then(|mut it| it.ask()).is_ok_and(|answer| answer.peer.ip() == source)
        });
    };
    let _haproxy = old.haproxy("listen web\n bind *:80\n server b1 198.18.0.11:80 check");
    let mut vrrp = keepalived(&old, instance);
    wait_source(old.v4());

    let mut daemon = Daemon::start(
        &site.balancer,
        &old.fairlead("import haproxy.cfg keepalived.conf").success(),
    );
    daemon.wait_status("keepalived is known as master", |status| {
        status["vrrp"][0]["master"] == "198.18.0.3"
    });
    vrrp.stop(Signal::SIGTERM);
    wait_source(vip);

    let vrrp = keepalived(&old, instance);
    wait_until("keepalived is backup", || vrrp.log().contains("Entering BACKUP STATE"));
    daemon.stop();
    wait_source(old.v4());
}
