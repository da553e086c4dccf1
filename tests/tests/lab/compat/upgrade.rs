//! Replacing a release's daemon in place, under traffic.

use std::net::{Shutdown, SocketAddr, TcpListener};

use lb_tests::{
    Daemon, Host, OpenConnections, Signal, Site, Status, address, binary, releases, repeat_during,
};
use serde_json::json;
use socket2::SockRef;

use super::{pool, start_release, without_path_probes};
use crate::cases::{Case, assert_megabyte_echoes, cases, counts, used};

/// Round robin, so that a connection whose entry was lost goes astray in the direct modes too.
fn config(case: Case, site: &Site, services: &[&str]) -> String {
    let file = case.services(site, services);
    format!("max_flows: 4096\n{}", file.replace("defaults:", "defaults:\n  balance: roundrobin"))
}

/// Upgrades while the connections are open and new ones keep coming.
#[track_caller]
fn upgrade(site: &Site, daemon: &mut Daemon, open: &mut OpenConnections, vip: SocketAddr) {
    let released_program = daemon.program().id().unwrap();
    open.assert_survive(&site.backends, || {
        repeat_during(
            || drop(site.client.spread(vip, 1)),
            || daemon.restart_with(&binary(), Signal::SIGUSR2),
        );
    });
    assert_ne!(daemon.program().id().unwrap(), released_program, "the program was not replaced");
    assert_eq!(daemon.status()["problems"], json!([]));
    assert_eq!(site.balancer.tc_programs("eth0 ingress"), ["fairlead_in"]);
}

/// For a service whose connections are silent, but for one delayed ACK each.
#[track_caller]
fn assert_counters_kept(before: &Status, after: &Status, service: &str) {
    for (before, after) in before.backends(service).iter().zip(after.backends(service)) {
        let acks = before["flows"].as_u64().unwrap();
        assert!(acks > 0 && before["bytes_in"] != 0, "{before} has nothing to keep");
        for (counter, most_added) in [
            ("flows", 0),
            ("connections", 0),
            ("packets_in", acks),
            ("packets_out", acks),
            ("bytes_in", 100 * acks),
            ("bytes_out", 100 * acks),
        ] {
            let [was, is] = [before, after].map(|it| it[counter].as_u64().unwrap());
            let name = &before["name"];
            assert!((was..=was + most_added).contains(&is), "{name}: {counter} {was} became {is}");
        }
    }
}

cases!(upgrade_keeps_connections_run_time_changes_and_counters: each_mode);
fn upgrade_keeps_connections_run_time_changes_and_counters(case: Case) {
    for release in releases() {
        let mut site = Site::new();
        let uneven = case.pool(&site, &["weight: 1", "weight: 2", "weight: 3"]);
        let services = [
            &format!("name: api, port: 6443, {uneven}"),
            "name: web, port: 80",
            "name: dns, port: 5353, protocol: udp, idle_timeout: 1h",
        ];
        let config = config(case, &site, &services);
        let b4 = site.add_backend(4).host.address(case.backends);
        let mut daemon = start_release(&release, &site, case, &config);
        let mut open = OpenConnections::new(&site.client, case.web(), 9);
        let mut counted = site.client.hold(case.at(6443), 12);
        let mut local = site.balancer.hold(case.web(), 3);
        let udp: Vec<_> = (0..6).map(|_| site.client.udp(case.at(5353)).unwrap()).collect();
        let ask_udp = || udp.iter().map(|it| Host::ask_on(it).unwrap()).collect::<Vec<_>>();
        let udp_answers = ask_udp();

        let add = format!("add web b4 --address {b4} --weight 10");
        for change in [&add, "drain web b1", "set web b2 --weight 30", "remove web b3"] {
            daemon.cli(&format!("backend {change}")).success();
        }
        let before = daemon.wait_state("web", "b4", "up");
        upgrade(&site, &mut daemon, &mut open, case.web());

        let after = daemon.status();
        assert_eq!(pool(&after, "web"), pool(&before, "web"));
        assert_counters_kept(&before, &after, "api");
        assert_eq!((counted.survivors(), local.survivors()), (12, 3));
        assert_eq!(ask_udp(), udp_answers);
        let spread = site.client.spread(case.web(), 40);
        assert_eq!((counts(&spread), spread["b4"]), ([0, 30, 0], 10));

        // The inherited entries still follow their connections, through a change and to the end.
        open.assert_survive(&site.backends, || daemon.cli("backend reset web b3").success());
        drop((open, counted, local));
        daemon.wait_flows("web", 0);
        daemon.wait_flows("api", 0);
        assert!(daemon.stop().success());
        assert!(!site.balancer.pin_dir().exists(), "some of the release's pins are left");
        assert!(!site.balancer.has_address(case.web().ip()));
        let accept_local = site.balancer.run("cat /proc/sys/net/ipv4/conf/lo/accept_local");
        assert_eq!(accept_local.trim(), "0");
    }
}

cases!(upgrade_keeps_connections_across_two_interfaces: nat_v4 nat_v6);
fn upgrade_keeps_connections_across_two_interfaces(case: Case) {
    for release in releases() {
        let mut site = Site::without_backends();
        let rack = site.lab.segment(2);
        rack.join(&site.balancer, 2);
        for number in 1..=3 {
            site.serve_on(&rack.host(&format!("b{number}"), 10 + number));
        }
        // The clients' interface is not the first, by position or by default.
        let config = config(case, &site, &["name: web, port: 80"]).replace("eth0", "[eth1, eth0]");
        let mut daemon = start_release(&release, &site, case, &config);
        let mut open = OpenConnections::new(&site.client, case.web(), 9);
        upgrade(&site, &mut daemon, &mut open, case.web());
        assert_megabyte_echoes(&site.client, case.web());
        daemon.wait_flows("web", open.count());
    }
}

cases!(upgrade_keeps_a_port_range_and_an_allow_list: nat_v4 nat_v6 gue_v4);
fn upgrade_keeps_a_port_range_and_an_allow_list(case: Case) {
    for release in releases() {
        let site = Site::new();
        let (client, stranger) = (site.client.address(case.vip), address(case.vip, 1, 21));
        let services = [
            &format!("name: api, port: 6443, allow: ['{stranger}']"),
            &format!("name: web, port: 80-443, allow: ['{client}']"),
        ];
        let config = config(case, &site, &services.map(String::as_str));
        let mut daemon = start_release(&release, &site, case, &config);
        let mut open = OpenConnections::new(&site.client, case.at(80), 6);
        open.extend(OpenConnections::new(&site.client, case.at(443), 6));
        let verdicts = |daemon: &Daemon| {
            [client, stranger].map(|from| {
                [79, 80, 200, 443, 444, 6443].map(|port| {
                    daemon.trace("tcp", (from, 5000).into(), case.at(port))["verdict"].clone()
                })
            })
        };
        let expected = [
            ["pass", "forward", "forward", "forward", "pass", "drop"],
            ["pass", "drop", "drop", "drop", "pass", "forward"],
        ];
        assert_eq!(verdicts(&daemon), expected);
        upgrade(&site, &mut daemon, &mut open, case.at(443));
        assert_eq!(verdicts(&daemon), expected);
        daemon.wait_flows("web", open.count());
    }
}

cases!(release_takes_over_again_when_the_new_daemon_fails_to_start: nat_v4 ipip_v6);
fn release_takes_over_again_when_the_new_daemon_fails_to_start(case: Case) {
    for release in releases() {
        let site = Site::new();
        let web = format!("name: web, port: 80, {}", without_path_probes(case));
        let config = config(case, &site, &[&web]);
        let mut daemon = start_release(&release, &site, case, &config);
        let mut open = OpenConnections::new(&site.client, case.web(), 9);

        open.assert_survive(&site.backends, || {
            daemon.process.stop(Signal::SIGUSR2);
            let squatter = site.balancer.enter(|| TcpListener::bind("127.0.0.1:8404")).unwrap();
            let mut failed = Daemon::spawn(&site.balancer, &config, &binary(), &[]);
            assert_eq!(failed.process.wait().code(), Some(1));
            assert!(failed.log().contains("8404"), "{}", failed.log());
            // Closing is not enough while another test's child holds a copy of the descriptor.
            SockRef::from(&squatter).shutdown(Shutdown::Both).unwrap();
        });
        open.assert_survive(&site.backends, || daemon.restart(Signal::SIGUSR2));
        daemon.wait_flows("web", open.count());
        daemon.cli("backend drain web b1").success();
        assert_eq!(used(&site.client.spread(case.web(), 6)), [false, true, true]);

        open.extend(OpenConnections::new(&site.client, case.web(), 2));
        upgrade(&site, &mut daemon, &mut open, case.web());
        daemon.wait_flows("web", open.count());
    }
}

#[test]
fn upgrade_to_an_xdp_mode_that_the_driver_refuses_goes_on_from_tc() {
    for release in releases() {
        let site = Site::new();
        site.bridge_balancer();
        let config = config(Case::NAT, &site, &["name: web, port: 80"]).replace("eth0", "br0");
        let mut daemon = start_release(&release, &site, Case::NAT, &config);
        let mut held = site.client.hold(Case::NAT.web(), 9);
        daemon.write_config(&format!("xdp: native\n{config}"));
        daemon.restart_with(&binary(), Signal::SIGUSR2);
        daemon.wait_log("forwards from tc despite `xdp: native`");
        assert_eq!(daemon.status()["interfaces"][0]["xdp"], "tc");
        assert_eq!(held.survivors(), 9);
        daemon.cli("reload").success();
    }
}
