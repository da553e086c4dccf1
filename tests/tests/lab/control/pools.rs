//! Health belongs to an address, a port and a check, and not to a service.

use std::io;
use std::time::{Duration, Instant};

use lb_tests::{Daemon, Family, Site, address, repeat_during, wait_until};

use crate::cases::{Case, used};

/// Reloads from `before` to `after`, the keys of a service on a routed VIP whose checks are slow.
/// Clients keep coming until `after` has a verdict for each backend.
fn assert_served_throughout(before: &str, after: &str, serving_after: [bool; 3]) {
    let (site, vip) = (Site::new(), address(Family::V4, 9, 100));
    site.router.ip(&format!("route add {vip} via {}", site.balancer.v4()));
    for backend in &site.backends {
        backend.set_check_delay(Duration::from_millis(500));
    }
    let file = |keys| {
        let service = format!("vips: {vip}, port: 80, balance: roundrobin, {keys}");
        Case::NAT.services(&site, &[&service]) + "bgp: {external: true}"
    };
    let daemon = site.start(&file(before));
    let monitor = site.balancer.spawn(site.balancer.command("ip").args(["monitor", "address"]));
    // Once the monitor shows a marker, it has shown all that came before.
    let wait_monitor = |marker| {
        wait_until("the monitor is up to date", || {
            site.balancer.ip(&format!("address replace {marker} dev lo"));
            monitor.log().contains(marker)
        });
    };
    wait_monitor("198.19.0.1");

    let mut failures = Vec::<io::Error>::new();
    repeat_during(
        || failures.extend(site.client.ask((vip, 80)).err()),
        || {
            daemon.reload(&file(after));
            daemon.wait_serving();
        },
    );
    wait_monitor("198.19.0.2");
    let withdrawn =
        monitor.log().lines().any(|it| it.starts_with("Deleted") && it.contains(&vip.to_string()));
    assert!(
        failures.is_empty() && !withdrawn,
        "{} clients failed, first with {:?}; the VIP was withdrawn: {withdrawn}",
        failures.len(),
        failures.first()
    );
    assert_eq!(used(&site.client.spread((vip, 80), 6)), serving_after);
}

#[test]
fn renamed_service_refuses_no_client_and_keeps_its_vip() {
    assert_served_throughout("name: web", "name: www", [true; 3]);
}

#[test]
fn renamed_service_with_another_check_refuses_no_client_and_keeps_its_vip() {
    assert_served_throughout("name: web", "name: www, check: {path: /healthz}", [true; 3]);
}

#[test]
fn old_pool_serves_until_the_new_one_has_a_verdict() {
    assert_served_throughout(
        "name: web, backends: [198.18.0.11]",
        "name: web, backends: [198.18.0.12, 198.18.0.13]",
        [false, true, true],
    );
}

#[test]
fn old_backend_port_serves_until_the_new_one_has_a_verdict() {
    let keys = |port| format!("name: web, backend_port: {port}, check: {{port: none}}");
    assert_served_throughout(&keys(80), &keys(443), [true; 3]);
}

#[test]
fn old_pool_stops_serving_once_the_new_one_is_found_down() {
    let (site, daemon) = Case::NAT.start("backends: [198.18.0.11]");
    site.backends[1].set_ready(false);
    daemon.reload(&Case::NAT.config(&site, "backends: [198.18.0.12]"));
    daemon.wait_state("web", "198.18.0.12", "down");
    let refusal = site.client.ask(Case::NAT.web()).unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
}

#[test]
fn backends_that_100_services_share_are_checked_once_each_interval() {
    let site = Site::new();
    let services: Vec<_> =
        (1000..1100).map(|port| format!("name: s{port}, port: {port}, backend_port: 80")).collect();
    let file = Case::NAT.services(&site, &services.iter().map(String::as_str).collect::<Vec<_>>());
    let daemon = Daemon::start(&site.balancer, &file.replace("interval: 200ms", "interval: 1s"));
    daemon.wait_serving();

    // A slow machine can only lower the count for each second.
    let checks = || site.backends.iter().map(|backend| backend.checks()).sum::<usize>();
    let (start, before) = (Instant::now(), checks());
    wait_until("there have been twelve more checks", || checks() >= before + 12);
    let (count, seconds) = (checks() - before, start.elapsed().as_secs() as usize);
    assert!(count <= 3 * (seconds + 1), "{count} checks in {:?}", start.elapsed());

    site.backends[0].set_ready(false);
    daemon.wait_status("the one check has failed b1 in every service", |status| {
        (1000..1100).all(|port| status.backend(&format!("s{port}"), "b1")["state"] == "down")
    });
    assert_eq!(used(&site.client.spread(Case::NAT.at(1099), 40)), [false, true, true]);
}
