//! Changing the file under traffic.

use std::thread;

use lb_tests::{Family, Signal, Site, address, wait_until};

use crate::cases::{Case, cases, used};

cases!(connections_stay_on_their_backends_through_any_pool_change: nat_v4 dsr_v6 ipip_v4);
fn connections_stay_on_their_backends_through_any_pool_change(case: Case) {
    let site = Site::new();
    let pool = |numbers: &[u8]| {
        let list: Vec<_> =
            numbers.iter().map(|n| address(case.backends, 0, 10 + n).to_string()).collect();
        case.config(&site, &format!("backends: {list:?}"))
    };
    let daemon = site.start(&pool(&[1]));
    let mut generations = vec![site.client.hold(case.web(), 40)];
    for numbers in [&[1, 2, 3][..], &[3, 2], &[2], &[1, 3]] {
        daemon.reload(&pool(numbers));
        daemon.wait_serving();
        generations.push(site.client.hold(case.web(), 40));
        let spread = generations[generations.len() - 1].spread();
        assert_eq!(used(&spread), [1, 2, 3].map(|number| numbers.contains(&number)));
        for held in &mut generations {
            assert_eq!(held.survivors(), 40, "with backends {numbers:?}");
        }
    }
}

cases!(backend_that_takes_a_freed_id_inherits_no_traffic: nat_v4 dsr_v4);
fn backend_that_takes_a_freed_id_inherits_no_traffic(case: Case) {
    let site = Site::new();
    let config = |api_backends: &str| {
        let api = format!("name: api, port: 6443, backends: [{api_backends}]");
        case.services(&site, &[&api, "name: web, port: 80, backends: [198.18.0.11]"])
    };
    // `api` is first, so its record of the server stands in for that of `web`.
    let daemon = site.start(&config("198.18.0.11"));
    let mut held = site.client.hold(case.web(), 10);
    let (api_connection, _) = site.client.hold(case.at(6443), 1).0.remove(0);
    assert!(daemon.status().total("api", "packets_in") > 0);

    daemon.reload(&config("198.18.0.13"));
    daemon.wait_serving();
    let writes = daemon.status().counter("map_writes");
    api_connection.reset();
    daemon.wait_status("the reset flow is gone, and then its backend's id", |status| {
        status["flow_table"]["entries"] == 10 && status.counter("map_writes") >= writes + 2
    });
    daemon.reload(&config("198.18.0.13, 198.18.0.12"));
    daemon.wait_serving();

    assert_eq!(held.survivors(), 10);
    let status = daemon.status();
    assert!(status.total("web", "packets_in") >= 30);
    for counter in ["packets_in", "bytes_in", "packets_out", "bytes_out"] {
        assert_eq!(status.total("api", counter), 0, "{counter}");
    }
}

#[test]
fn sighup_adds_and_removes_services_and_their_vips() {
    let (site, daemon) = Case::NAT.start("");
    let mut held = site.client.hold(Case::NAT.web(), 10);
    let second = address(Family::V4, 0, 101);
    let both = ["name: api, port: 6443, vips: [198.18.0.101]", "name: web, port: 80"];
    daemon.write_config(&Case::NAT.services(&site, &both));
    daemon.signal(Signal::SIGHUP);
    daemon
        .wait_status("the new VIP is present", |status| status.has_vip(second) && status.all_up());
    assert_eq!(used(&site.client.spread((second, 6443), 60)), [true; 3]);

    daemon.reload(&Case::NAT.config(&site, ""));
    wait_until("the VIP is gone", || !site.balancer.has_address(second));
    assert_eq!(held.survivors(), 10);
}

#[test]
fn bad_file_changes_nothing() {
    let (site, daemon) = Case::NAT.start("");
    let good_part = Case::NAT.pool(&site, &[""]);
    daemon.write_config(&Case::NAT.config(&site, &format!("{good_part}, balance: fastest")));
    let outcome = daemon.cli("reload");
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.stderr.contains("fastest"), "{}", outcome.stderr);
    assert_eq!(used(&site.client.spread(Case::NAT.web(), 60)), [true; 3]);
}

#[test]
fn connections_keep_their_mode_when_the_service_changes_its_own() {
    let (site, daemon) = Case::DSR.start("");
    let mut direct = site.client.hold(Case::DSR.web(), 10);
    daemon.reload(&Case::NAT.config(&site, ""));
    daemon.wait_serving();
    assert_eq!(site.client.ask(Case::NAT.web()).unwrap().peer.ip(), site.balancer.v4());
    assert_eq!(direct.survivors(), 10);
}

cases!(no_request_fails_while_reloads_run: nat_v4 dsr_v4);
fn no_request_fails_while_reloads_run(case: Case) {
    let (site, daemon) = case.start("");
    thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            for round in 0..12 {
                let balance = ["hash", "roundrobin", "leastconn", "source"][round % 4];
                let pool = case.pool(&site, &["weight: 7", "", "weight: 200"][..1 + round % 3]);
                daemon.reload(&case.config(&site, &format!("balance: {balance}, {pool}")));
            }
        });
        while !reloads.is_finished() {
            site.client.spread(case.web(), 10);
        }
    });
}

#[test]
fn another_hosts_address_is_never_taken_as_a_vip() {
    let (site, daemon) = Case::NAT.start("");
    daemon.write_config(&Case::NAT.services(&site, &["name: web, port: 80, vips: [198.18.0.11]"]));
    let refusal = daemon.cli("reload").stderr;
    assert!(refusal.contains("backend 198.18.0.11 is also a VIP"), "{refusal}");
    assert!(!site.balancer.ip("address show").contains("198.18.0.11"));
}
