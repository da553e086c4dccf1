//! Real connections through each mode.

use std::io::ErrorKind;
use std::time::Duration;

use lb_tests::{Daemon, Family, Host, Site, binary, tally, wait_until};

use crate::cases::{Case, assert_megabyte_echoes, cases, failure, used};

cases!(openshift_ports_spread_and_carry_data_intact: every);
fn openshift_ports_spread_and_carry_data_intact(case: Case) {
    let site = Site::new();
    let ports = [6443, 22623, 80, 443];
    let services = ports.map(|port| format!("name: p{port}, port: {port}"));
    let _daemon = site.start(&case.services(&site, &services.each_ref().map(String::as_str)));
    let seen_as = if case.is_nat() { &site.balancer } else { &site.client }.address(case.vip);
    for port in ports {
        let ask = if port == 80 { Host::ask } else { Host::ask_tls };
        let answers: Vec<_> = (0..48).map(|_| ask(&site.client, case.at(port)).unwrap()).collect();
        for answer in &answers {
            assert_eq!((answer.peer.ip(), answer.local.port()), (seen_as, port));
        }
        assert_eq!(
            used(&tally(answers.into_iter().map(|it| it.backend))),
            [true; 3],
            "port {port}"
        );
    }
    assert_megabyte_echoes(&site.client, case.web());
}

cases!(failed_backend_gets_no_new_connection_and_keeps_its_old_ones: every);
fn failed_backend_gets_no_new_connection_and_keeps_its_old_ones(case: Case) {
    let (site, daemon) = case.start("");
    let mut held = site.client.hold(case.web(), 60);
    assert_eq!(used(&held.spread()), [true; 3]);

    site.backends[1].set_ready(false);
    let status = daemon.wait_state("web", "b2", "down");
    assert!(status.backend("web", "b2")["reason"].to_string().contains("500"));
    assert_eq!(used(&site.client.spread(case.web(), 60)), [true, false, true]);
    assert_eq!(held.survivors(), 60);

    let mut meanwhile = site.client.hold(case.web(), 30);
    site.backends[1].set_ready(true);
    daemon.wait_state("web", "b2", "up");
    assert_eq!(used(&site.client.spread(case.web(), 60)), [true; 3]);
    assert_eq!((held.survivors(), meanwhile.survivors()), (60, 30));
}

cases!(udp_flows_spread_and_each_stays_on_its_backend: every);
fn udp_flows_spread_and_each_stays_on_its_backend(case: Case) {
    let site = Site::new();
    let daemon = site.start(&case.services(&site, &["name: dns, port: 5353, protocol: udp"]));
    let sockets: Vec<_> = (0..48).map(|_| site.client.udp(case.at(5353)).unwrap()).collect();
    let ask_all = || sockets.iter().map(|it| Host::ask_on(it).unwrap()).collect::<Vec<_>>();
    let first = ask_all();
    assert_eq!(used(&tally(first.iter().map(|it| it.backend.clone()))), [true; 3]);
    site.backends[0].set_ready(false);
    daemon.wait_state("dns", "b1", "down");
    for (before, after) in first.iter().zip(ask_all()) {
        if before.backend == "b1" {
            assert_ne!(after.backend, "b1", "a datagram went to a backend that is down");
        } else {
            assert_eq!(after, *before);
        }
    }
}

cases!(backends_may_be_behind_a_router: nat_v4 nat_v6 ipip_v4 ipip_6in4 gue_v6 gue_4in6);
fn backends_may_be_behind_a_router(case: Case) {
    let site = Site::routed();
    let _daemon = site.start(&case.config(&site, ""));
    assert_eq!(used(&site.client.spread(case.web(), 60)), [true; 3]);
    assert_megabyte_echoes(&site.client, case.web());
}

cases!(client_may_share_the_backends_subnet: nat_v4 nat_v6 dsr_v4 dsr_v6 ipip_v4 gue_v6);
fn client_may_share_the_backends_subnet(case: Case) {
    let (site, _daemon) = case.start("");
    assert_eq!(used(&site.neighbour("near", 20).spread(case.web(), 60)), [true; 3]);
}

cases!(backend_with_the_vip_on_loopback_needs_no_receiver: dsr_v4 dsr_v6);
fn backend_with_the_vip_on_loopback_needs_no_receiver(case: Case) {
    let site = Site::new();
    for backend in &site.backends {
        backend.host.hold_on_loopback(case.web().ip());
    }
    let daemon = Daemon::start(&site.balancer, &case.config(&site, ""));
    daemon.wait_serving();
    assert_eq!(used(&site.client.spread(case.web(), 60)), [true; 3]);
    assert_eq!(site.client.ask(case.web()).unwrap().local, case.web());
}

cases!(port_range_keeps_the_port_and_ends_where_it_says: nat_v4 dsr_v6 ipip_v4);
fn port_range_keeps_the_port_and_ends_where_it_says(case: Case) {
    let site = Site::new();
    for backend in &site.backends {
        [29999, 30000, 31234, 32767, 32768].into_iter().for_each(|port| backend.serve_tcp(port));
    }
    let _daemon = site.start(&case.services(&site, &["name: nodeports, port: 30000-32767"]));
    for port in [30000, 31234, 32767] {
        assert_eq!(site.client.ask(case.at(port)).unwrap().local.port(), port);
    }
    for port in [29999, 32768] {
        assert_eq!(failure(site.client.ask(case.at(port))), Some(ErrorKind::ConnectionRefused));
    }
}

cases!(with_no_backend_up_clients_are_refused_at_once: nat_v4 nat_v6 dsr_v4 gue_v6);
fn with_no_backend_up_clients_are_refused_at_once(case: Case) {
    let site = Site::new();
    let services = ["name: web, port: 80", "name: dns, port: 5353, protocol: udp"];
    let daemon = site.start(&case.services(&site, &services));
    site.backends.iter().for_each(|backend| backend.set_ready(false));
    daemon.wait_status("none is up", |it| {
        ["web", "dns"].iter().all(|name| it.service(name)["up"] == 0)
    });
    assert_eq!(failure(site.client.ask(case.web())), Some(ErrorKind::ConnectionRefused));
    assert_eq!(failure(site.client.ask_udp(case.at(5353))), Some(ErrorKind::ConnectionRefused));
    // The host would refuse too, so see that it was the program, and on the first packet of each.
    daemon.wait_status("both are counted", |status| status.dropped("no_backend") == 2);
}

cases!(allow_drops_other_clients: nat_v4 nat_v6 dsr_v4 ipip_v6);
fn allow_drops_other_clients(case: Case) {
    let (site, daemon) = case.start("allow: [198.18.0.0/24, '2001:db8::/64']");
    site.neighbour("near", 20).ask(case.web()).unwrap();
    let attempt = site.client.connect_within(case.web(), Duration::from_millis(300));
    assert_eq!(failure(attempt), Some(ErrorKind::TimedOut));
    let status = daemon.wait_status("the drop is counted", |status| status.dropped("denied") > 0);
    assert_eq!(status.service("web")["denied"], status.dropped("denied"));
    assert_eq!(status.total("web", "connections"), 1);
}

#[test]
fn debug_log_explains_a_drop() {
    let site = Site::new();
    let config = Case::NAT.config(&site, "allow: [198.18.0.0/24]");
    let mut daemon = Daemon::spawn(&site.balancer, &config, &binary(), &["--log-level", "debug"]);
    daemon.wait_ready();
    daemon.wait_serving();
    assert!(site.client.connect_within(Case::NAT.web(), Duration::from_millis(300)).is_err());
    let client = site.client.v4().to_string();
    wait_until("the log names the client and the reason", || {
        daemon.log().lines().any(|line| line.contains(&client) && line.contains("allow"))
    });
}

#[test]
fn host_keeps_its_own_traffic() {
    let site = Site::new();
    let own = lb_tests::Backend::start(&site.balancer, &[22, 80]);
    own.serve_udp(5353);
    let config = site.config(Family::V4, "").replace("vips: [", "vips: ['2001:db8::100', ");
    let _daemon = site.start(&config);
    for family in Family::BOTH {
        let (host, vip) = (site.balancer.address(family), Site::vip(family));
        assert_eq!(site.client.ask((host, 80)).unwrap().backend, "balancer");
        assert_eq!(site.client.ask((vip, 22)).unwrap().backend, "balancer");
        assert_eq!(site.client.ask_udp((host, 5353)).unwrap().backend, "balancer");
        assert_megabyte_echoes(&site.balancer, (site.backends[0].host.address(family), 80).into());
        // Large enough to go in fragments.
        site.client.run(&format!("ping -c1 -W10 -s4000 {vip}"));
    }
}

#[test]
fn one_service_has_both_families_and_each_vip_uses_its_own() {
    let site = Site::new();
    let (b1, b2) = (site.backends[0].host.v4(), site.backends[1].host.v6());
    let keys = format!("vips: [198.18.0.100, '2001:db8::100'], backends: [{b1}, '{b2}']");
    let _daemon = site.start(&Case::NAT.config(&site, &keys));
    assert_eq!(used(&site.client.spread((Site::vip(Family::V4), 80), 20)), [true, false, false]);
    assert_eq!(used(&site.client.spread((Site::vip(Family::V6), 80), 20)), [false, true, false]);
}
