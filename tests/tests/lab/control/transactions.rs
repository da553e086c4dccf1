//! A reload touches only what it changes, and a refused one nothing.

use std::net::TcpListener;

use lb_tests::{Daemon, Family, OpenConnections, Signal, Site, address, wait_until};
use serde_json::json;

use crate::cases::{Case, cases, used};

/// Round robin, so that a connection whose entry was lost goes astray.
const WEB: &str = "name: web, port: 80, balance: roundrobin";
const API: &str = "name: api, port: 6443, balance: roundrobin";

/// Changes if the daemon loads a program or writes to a map.
fn footprint(daemon: &Daemon, interface: &str) -> (u32, Option<u64>, u64) {
    let attached = daemon.host.xdp_program_id(interface);
    (daemon.program().id().unwrap(), attached, daemon.status().counter("map_writes"))
}

/// Returns the reason. The running file has `WEB` and `API`.
#[track_caller]
fn assert_refusal_touches_nothing(
    site: &Site,
    daemon: &Daemon,
    interface: &str,
    file: &str,
) -> String {
    let vips = [80, 6443].map(|port| Case::NAT.at(port));
    let mut open = OpenConnections::new(&site.client, vips[0], 6);
    open.extend(OpenConnections::new(&site.client, vips[1], 6));
    let before = footprint(daemon, interface);
    println!("reloading:\n{file}");
    daemon.write_config(file);
    let refused = open.assert_survive(&site.backends, || daemon.cli("reload"));
    assert_eq!(refused.code, Some(1), "{file}");
    assert_eq!(
        footprint(daemon, interface),
        before,
        "the program's id and map_writes, after {file}"
    );
    assert_eq!(daemon.status()["problems"], json!([]));
    for vip in vips {
        assert_eq!(used(&site.client.spread(vip, 3)), [true; 3]);
    }
    refused.stderr
}

#[test]
fn refused_native_xdp_on_a_bridge_touches_nothing() {
    let site = Site::new();
    site.bridge_balancer();
    let file = |services| Case::NAT.services(&site, services).replace("eth0", "br0");
    let daemon = site.start(&file(&[API, WEB]));
    let refused = format!("xdp: native\n{}", file(&[WEB]));
    let reason = assert_refusal_touches_nothing(&site, &daemon, "br0", &refused);
    assert!(reason.contains("xdp"), "{reason}");
}

#[test]
fn reload_that_is_refused_for_any_cause_touches_nothing() {
    let site = Site::new();
    site.balancer.ip("link add br1 up type bridge");
    let _squatter = site.balancer.enter(|| TcpListener::bind("[::]:9000")).unwrap();
    let running = Case::NAT.services(&site, &[API, WEB]);
    let daemon = site.start(&format!("xdp: native\n{running}"));
    // Each would also drop a service, shrink a pool and move the HTTP listener.
    let smaller = |keys: &str| {
        let web = format!("{WEB}, backends: [198.18.0.11], {keys}");
        format!(
            "xdp: native\nhttp: {{listen: '127.0.0.1:8500'}}\n{}",
            Case::NAT.services(&site, &[&web])
        )
    };
    for (file, cause) in [
        (smaller("").replace(":8500", ":9000"), "9000"),
        (smaller("monitor_port: 9000"), "9000"),
        (
            smaller("") + "dns: {listen: '198.18.0.2:9000', domain: lab.test, upstreams: off}",
            "9000",
        ),
        (
            smaller("") + "sync: {peers: 198.18.0.3, port: 9000, key: at-least-sixteen-characters}",
            "9000",
        ),
        (smaller("vips: [198.18.0.100, 198.18.0.11]"), "198.18.0.11"),
        (smaller("").replace("eth0", "[eth0, br1]"), "br1"),
    ] {
        let reason = assert_refusal_touches_nothing(&site, &daemon, "eth0", &file);
        assert!(reason.contains(cause), "{reason}");
        let listening = site.balancer.run("ss --no-header --numeric --listening --tcp");
        assert!(listening.contains(":8404") && !listening.contains(":8500"), "{file}\n{listening}");
    }
}

cases!(adding_and_removing_services_loads_no_program: nat_v4 dsr_v6);
fn adding_and_removing_services_loads_no_program(case: Case) {
    let site = Site::new();
    let other_vip = address(case.vip, 0, 101);
    let range = format!("name: range, forward: nat, vips: '{other_vip}', port: 400-500");
    let other_family = if case.vip == Family::V4 { Family::V6 } else { Family::V4 };
    let dns = format!(
        "name: dns, forward: nat, vips: '{}', port: 5353, protocol: udp, backends: {}, allow: [198.18.1.0/24, '2001:db8:1::/64']",
        Site::vip(other_family),
        site.pool(other_family)
    );
    let daemon = site.start(&case.services(&site, &[WEB]));
    let program = daemon.program().id().unwrap();
    let mut open = OpenConnections::new(&site.client, case.web(), 3);
    let mut reload = |services: &[&str]| {
        open.assert_survive(&site.backends, || daemon.reload(&case.services(&site, services)));
        daemon.wait_serving();
        assert_eq!(daemon.program().id().unwrap(), program, "{services:?} loaded a program");
    };
    reload(&[&range, WEB]);
    site.client.ask((other_vip, 443)).unwrap();
    reload(&[&dns, WEB, &range]);
    site.client.ask_udp((Site::vip(other_family), 5353)).unwrap();
    reload(&[WEB]);
    let client = (site.client.address(case.vip), 5000).into();
    assert_eq!(daemon.trace("tcp", client, (other_vip, 443).into())["verdict"], "pass");
}

#[test]
fn one_reload_moves_ports_between_the_daemons_own_listeners() {
    let site = Site::new();
    let file = |http, sync| {
        format!(
            "http: {{listen: '[::]:{http}'}}\n\
             sync: {{peers: 198.18.0.3, port: {sync}, key: at-least-sixteen-characters}}\n{}",
            Case::NAT.services(&site, &[WEB])
        )
    };
    let daemon = site.start(&file(9000, 9001));
    for (http, sync) in [(9001, 9000), (9002, 9001)] {
        daemon.reload(&file(http, sync));
        site.balancer.run(&format!("curl --silent --fail http://127.0.0.1:{http}/healthz"));
        let listening = site.balancer.run("ss --no-header --numeric --listening --tcp");
        assert!(listening.contains(&format!(":{sync} ")), "{listening}");
    }
}

#[test]
fn run_time_changes_follow_a_service_to_its_new_name() {
    let (site, mut daemon) = Case::NAT.start("");
    daemon.cli("backend drain web b1").success();
    daemon.reload(&Case::NAT.services(&site, &["name: www, port: 80, balance: roundrobin"]));
    assert_eq!(used(&site.client.spread(Case::NAT.web(), 6)), [false, true, true]);
    let saved = site.balancer.state_dir().join("overrides.json");
    wait_until("the new name is saved", || {
        std::fs::read_to_string(&saved).is_ok_and(|it| it.contains("www") && !it.contains("web"))
    });
    daemon.restart(Signal::SIGUSR2);
    daemon.wait_state("www", "b1", "draining");
}

#[test]
fn drain_waits_for_the_connections_from_before_a_split() {
    let site = Site::new();
    let pool = "backend_port: 80, backends: [198.18.0.11]";
    let file = |services: &[&str]| {
        let services: Vec<_> = services.iter().map(|keys| format!("{keys}, {pool}")).collect();
        Case::NAT.services(&site, &services.iter().map(String::as_str).collect::<Vec<_>>())
    };
    let daemon = site.start(&file(&["name: web, port: 80-81"]));
    let held = site.client.hold(Case::NAT.at(81), 2);
    daemon.reload(&file(&["name: web, port: 80", "name: other, port: 81"]));
    let drain = "backend drain other 198.18.0.11 --wait --timeout";
    let waited = daemon.cli(&format!("{drain} 1s"));
    assert!(waited.stderr.contains("still has 2 connections"), "{}", waited.stderr);
    drop(held);
    daemon.cli(&format!("{drain} 20s")).success();
}

#[test]
fn backend_add_refuses_a_vip() {
    let (_site, daemon) = Case::NAT.start("");
    let refused = daemon.cli("backend add web 198.18.0.100");
    assert!(
        refused.code == Some(1) && refused.stderr.contains("is also a VIP"),
        "{}",
        refused.stderr
    );
}
