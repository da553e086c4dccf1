//! Which backend a new connection gets.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use lb_tests::packet::{Frame, Packet, SYN};
use lb_tests::{Daemon, Family, Signal, Site, address, wait_until};

use crate::cases::{Case, cases, counts, failure, used};

/// Which of the three backends the program picks for each of `flows` SYNs, under `dsr`.
fn choices(site: &Site, daemon: &Daemon, flows: u32) -> Vec<usize> {
    let (traffic, program) = (site.traffic(Case::DSR.web()), daemon.program());
    let ifindex = site.balancer.ifindex("eth0");
    let choose = |flow| {
        let (client, vip) = traffic.ends(flow);
        let (_, out) = program.run(ifindex, &traffic.frame(Packet::tcp(client, vip, SYN))).unwrap();
        let mac = Frame::parse(&out).unwrap().to;
        site.backends
            .iter()
            .position(|it| it.host.interface(0).mac == mac)
            .expect("a backend's MAC")
    };
    site.balancer.enter(|| (0..flows).map(choose).collect())
}

#[test]
fn nodes_choose_alike_whatever_the_order_of_backends() {
    let sites = [Site::new(), Site::new()];
    let orders = ["198.18.0.11, 198.18.0.12, 198.18.0.13", "198.18.0.13, 198.18.0.11, 198.18.0.12"];
    let [first, second] = [0, 1].map(|n| {
        let daemon =
            sites[n].start(&Case::DSR.config(&sites[n], &format!("backends: [{}]", orders[n])));
        choices(&sites[n], &daemon, 1000)
    });
    assert!((0..3).all(|backend| first.contains(&backend)));
    assert!(first == second, "two nodes chose differently");
}

#[test]
fn hash_follows_weights() {
    let site = Site::new();
    let pool = Case::DSR.pool(&site, &["weight: 20", "weight: 60", "weight: 120"]);
    let daemon = site.start(&Case::DSR.config(&site, &pool));
    let chosen = choices(&site, &daemon, 10_000);
    for (backend, share) in [1000, 3000, 6000].into_iter().enumerate() {
        let got = chosen.iter().filter(|&&it| it == backend).count();
        assert!(got.abs_diff(share) < 250, "backend {backend} got {got}, not about {share}");
    }
}

cases!(source_keeps_each_client_on_one_backend: nat_v4 dsr_v6);
fn source_keeps_each_client_on_one_backend(case: Case) {
    let (site, _daemon) = case.start("balance: source");
    let clients: Vec<_> = (100..140).map(|number| address(case.vip, 1, number)).collect();
    site.client
        .ip(&clients.iter().map(|it| format!("address add {it} dev eth0\n")).collect::<String>());
    let backends = clients.iter().map(|&client| {
        let ask =
            || site.client.connect_from((client, 0), case.web()).unwrap().ask().unwrap().backend;
        let first = ask();
        assert!((0..5).all(|_| ask() == first), "{client} moved");
        first
    });
    assert_eq!(used(&lb_tests::tally(backends)), [true; 3]);
}

cases!(roundrobin_deals_by_weight: nat_v4 dsr_v6);
fn roundrobin_deals_by_weight(case: Case) {
    let site = Site::new();
    let pool = case.pool(&site, &["weight: 1", "weight: 3", "weight: 0"]);
    let _daemon = site.start(&case.config(&site, &format!("balance: roundrobin, {pool}")));
    for _ in 0..3 {
        assert_eq!(counts(&site.client.spread(case.web(), 20)), [5, 15, 0]);
    }
}

cases!(leastconn_fills_the_emptiest_backend: nat_v4 nat_v6 dsr_v4 ipip_v6);
fn leastconn_fills_the_emptiest_backend(case: Case) {
    let (site, daemon) = case.start("balance: leastconn");
    let mut held = site.client.hold(case.web(), 30);
    assert_eq!(counts(&held.spread()), [10; 3]);
    drop(held.take("b2"));
    daemon.wait_flows("web", 20);
    assert_eq!(counts(&site.client.hold(case.web(), 13).spread()), [1, 11, 1]);
}

#[test]
fn leastconn_follows_weights() {
    let site = Site::new();
    let pool = Case::NAT.pool(&site, &["weight: 10", "weight: 20", "weight: 30"]);
    let _daemon = site.start(&Case::NAT.config(&site, &format!("balance: leastconn, {pool}")));
    assert_eq!(counts(&site.client.hold(Case::NAT.web(), 60).spread()), [10, 20, 30]);
}

#[test]
fn backups_serve_only_when_no_other_backend_is_up() {
    let site = Site::new();
    let pool = Case::NAT.pool(&site, &["", "backup: true", "backup: true"]);
    let services = [
        format!("name: first, port: 80, {pool}"),
        format!("name: all, port: 443, all_backups: true, {pool}"),
    ];
    let daemon = site.start(&Case::NAT.services(&site, &[&services[0], &services[1]]));
    let after = |backend: usize, ready: bool| {
        site.backends[backend].set_ready(ready);
        for service in ["first", "all"] {
            daemon.wait_state(
                service,
                site.backends[backend].name(),
                if ready { "up" } else { "down" },
            );
        }
        [80, 443].map(|port| used(&site.client.spread(Case::NAT.at(port), 40)))
    };
    assert_eq!(after(0, true), [[true, false, false]; 2]);
    assert_eq!(after(0, false), [[false, true, false], [false, true, true]]);
    assert_eq!(after(1, false), [[false, false, true]; 2]);
    assert_eq!(after(0, true), [[true, false, false]; 2]);
}

#[test]
fn at_maxconn_a_client_waits_for_a_free_place() {
    for balance in ["hash", "roundrobin", "leastconn"] {
        let (site, daemon) = Case::NAT.start(&format!("balance: {balance}, maxconn: 2"));
        let mut held = site.client.hold(Case::NAT.web(), 6);
        assert_eq!(counts(&held.spread()), [2; 3], "{balance}");
        thread::scope(|scope| {
            let waiting = scope.spawn(|| site.client.ask(Case::NAT.web()));
            daemon.wait_status("a SYN finds every backend full", |it| {
                it.dropped("backends_full") > 0
            });
            assert!(!waiting.is_finished());
            drop(held.take("b3"));
            assert_eq!(waiting.join().unwrap().unwrap().backend, "b3", "{balance}");
        });
    }
}

#[test]
fn slowstart_brings_a_returning_backend_in_gradually() {
    let site = Site::new();
    let keys = |time| format!("balance: roundrobin, slowstart: {time}");
    let (slow, quick) = (
        format!("name: slow, port: 80, {}", keys("1h")),
        format!("name: quick, port: 443, {}", keys("3s")),
    );
    let daemon = site.start(&Case::NAT.services(&site, &[&slow, &quick]));
    for (ready, state) in [(false, "down"), (true, "up")] {
        site.backends[0].set_ready(ready);
        daemon.wait_state("slow", "b1", state);
        daemon.wait_state("quick", "b1", state);
    }
    let [returned, ..] = counts(&site.client.spread(Case::NAT.web(), 150));
    assert!(returned <= 10, "it got {returned} of 150 at once");
    daemon.wait_status("it has its full weight", |it| {
        it.backend("quick", "b1")["effective_weight"] == 100
    });
    assert_eq!(counts(&site.client.spread(Case::NAT.at(443), 30)), [10; 3]);
}

cases!(on_down_reset_ends_only_the_failed_backends_connections: nat_v4 nat_v6 dsr_v4 ipip_v6);
fn on_down_reset_ends_only_the_failed_backends_connections(case: Case) {
    let (site, daemon) = case.start("on_down: reset, balance: roundrobin");
    let mut held = site.client.hold(case.web(), 9);
    site.backends[0].set_ready(false);
    daemon.wait_state("web", "b1", "down");
    daemon.wait_flows("web", 6);
    // They send nothing, as a watch does not.
    for (connection, _) in &held.take("b1").0 {
        assert_eq!(failure(connection.wait_closed()), Some(ErrorKind::ConnectionReset));
    }
    assert_eq!(held.survivors(), 6);
}

#[test]
fn subnet_pool_finds_its_live_addresses_quietly() {
    let mut site = Site::new();
    let config = Case::NAT.config(&site, "backends: [198.18.0.0/28], exclude: [198.18.0.13]");
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_status("the pool has settled", |status| {
        let known = status.backends("web").iter().all(|backend| backend["state"] != "unknown");
        known && status.service("web")["up"] == 2
    });
    assert_eq!(used(&site.client.spread(Case::NAT.web(), 40)), [true, true, false]);
    let status = daemon.status();
    for absent in ["198.18.0.0", "198.18.0.2", "198.18.0.13", "198.18.0.15"] {
        assert!(status.find_backend("web", absent).is_none(), "{absent} is in the pool");
    }
    assert!(!daemon.log().contains("198.18.0.9"), "a vacant address was logged");

    site.add_backend(4);
    daemon.wait_state("web", "198.18.0.0/28@198.18.0.14", "up");
    assert!(site.client.spread(Case::NAT.web(), 60).contains_key("b4"));
}

#[test]
fn host_name_is_resolved_again_and_its_last_answer_outlives_dns() {
    let site = Site::new();
    let daemon =
        Daemon::start(&site.balancer, &Case::NAT.config(&site, "backends: [master.lab.test]"));
    daemon.wait_state("web", "master.lab.test", "down");
    let limit = Duration::from_secs(60);
    for (backend, expected) in [(0, [true, false, false]), (1, [false, true, false])] {
        let address = site.backends[backend].host.address(Family::V4).to_string();
        site.balancer.write("hosts", format!("{address} master.lab.test\n"));
        lb_tests::wait_until_within(
            limit,
            "the name leads to the new address",
            || matches!(daemon.status().backends("web"), [only] if only["address"] == address && only["state"] == "up"),
        );
        assert_eq!(used(&site.client.spread(Case::NAT.web(), 10)), expected);
    }

    // With no entry in the file, the look-up goes to a name server that is not there.
    let lines = daemon.log().matches("master.lab.test").count();
    site.balancer.write("hosts", "");
    wait_until("the failed look-up is logged", || {
        daemon.log().matches("master.lab.test").count() > lines
    });
    assert_eq!(used(&site.client.spread(Case::NAT.web(), 10)), [false, true, false]);
}

/// An unanswered probe counts after this time, which a busy machine must not need for an answer.
const PROBE_TIMEOUT: &str = "check: {timeout: 3s}";

cases!(backend_without_a_receiver_is_down_with_that_reason: dsr_v4 dsr_v6 ipip_v4 gue_v6);
fn backend_without_a_receiver_is_down_with_that_reason(case: Case) {
    let site = Site::new();
    let config = case.config(&site, PROBE_TIMEOUT);
    site.backends[0].host.receiver_up(&config);
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_status("b1 serves, and the others are down for want of a receiver", |status| {
        status.has_vip(case.web().ip())
            && status.backend("web", "b1")["state"] == "up"
            && ["b2", "b3"].iter().all(|name| status.is_down_for("web", name, "receiver"))
    });
    assert_eq!(used(&site.client.spread(case.web(), 20)), [true, false, false]);
    site.backends[1].host.receiver_up(&config);
    daemon.wait_state("web", "b2", "up");
}

#[test]
fn backend_behind_a_filter_on_the_tunnel_is_down() {
    let (site, case) = (Site::routed(), Case::named("ipip_v4"));
    let daemon = site.start(&case.config(&site, PROBE_TIMEOUT));
    site.router.nft(
        "table ip f { chain f { type filter hook forward priority 0; ip daddr 198.18.2.12 ip protocol 4 drop; }; }",
    );
    daemon.wait_status("b2 is down because of the tunnel", |status| {
        ["ipip", "tunnel"].iter().any(|reason| status.is_down_for("web", "b2", reason))
    });
}

#[test]
fn dsr_backend_off_the_segment_is_down_with_that_reason() {
    let site = Site::routed();
    let config = Case::DSR.config(&site, "");
    site.backends[0].host.receiver_up(&config);
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_status("b1 is down for being off the segment", |status| {
        status.is_down_for("web", "b1", "segment")
    });
}

#[test]
fn path_probe_that_was_left_half_open_does_not_keep_its_backend_down() {
    let (site, mut daemon) = Case::DSR.start("");
    let backend = &site.backends[0].host;
    // As when a daemon exits between a probe's SYN and its reset.
    backend.nft(
        "table ip f { chain f { type filter hook input priority 0; tcp sport 1023 tcp flags rst counter drop; }; }",
    );
    wait_until("a lost reset has left a probe half open", || {
        !backend.run("nft list table ip f").contains("packets 0 ")
            && backend.run("ss -Htn state syn-recv").contains(":1023")
    });
    // With no daemon, the host would reset the backend's repeated SYN-ACK.
    let quiet =
        "table ip f { chain f { type filter hook input priority 0; tcp dport 1023 drop; }; }";
    site.balancer.nft(quiet);
    daemon.stop();
    backend.nft("delete table ip f");
    // The backend keeps it for about a minute, which is longer than this waits.
    daemon.restart(Signal::SIGTERM);
    daemon.wait_serving();
}
