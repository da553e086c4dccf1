//! `fairlead doctor` finds each fault that is planted for it, and none in a sound site.

use lb_tests::Family::{self, V4};
use lb_tests::{Daemon, Host, Signal, Site, binary};
use serde_json::Value;

/// Every finding but `ok`, as `LEVEL: MESSAGE; FIX`.
#[track_caller]
fn faults(host: &Host, config: &str) -> Vec<String> {
    host.write("doctor.yaml", config);
    let outcome = host.fairlead("doctor -c doctor.yaml --json");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(outcome.succeeded(), findings.iter().all(|finding| finding["level"] != "fail"));
    let line = |it: &Value| {
        format!(
            "{}: {}; {}",
            it["level"].as_str().unwrap(),
            it["message"].as_str().unwrap(),
            it["fix"].as_str().unwrap()
        )
    };
    findings.iter().filter(|finding| finding["level"] != "ok").map(line).collect()
}

#[track_caller]
fn assert_finds(host: &Host, config: &str, expected: &[&str]) {
    let faults = faults(host, config);
    for text in expected {
        assert!(faults.iter().any(|fault| fault.contains(text)), "{text:?} is not in {faults:#?}");
    }
}

#[test]
fn sound_site_has_no_fault_before_or_after_start() {
    for family in Family::BOTH {
        let site = Site::new();
        let config = site.config(family, "");
        assert_eq!(faults(&site.balancer, &config), [""; 0]);
        let daemon = site.start(&config);
        assert_eq!(faults(&site.balancer, &config), [""; 0]);
        assert!(
            daemon.cli("doctor").success().ends_with("0 failures, 0 warnings, 0 not checked\n")
        );
    }
}

#[test]
fn stranger_that_answers_for_the_vip_is_named() {
    for family in Family::BOTH {
        let site = Site::new();
        let stranger = site.neighbour("stranger", 100);
        let expected =
            format!("fail: {} answers for {}", stranger.interface(0).mac_text(), Site::vip(family));
        assert_finds(&site.balancer, &site.config(family, ""), &[&expected]);
    }
}

#[test]
fn backend_that_hides_the_nat_source_on_lo_is_named() {
    for family in Family::BOTH {
        let site = Site::new();
        let (backend, source) = (&site.backends[1].host, site.lan.address(family, 50));
        backend.sysctl("net.ipv4.conf.all.arp_ignore", "1");
        backend.ip(&format!("address add {source} dev lo"));
        let faults =
            faults(&site.balancer, &format!("{}nat_sources: '{source}'", site.config(family, "")));
        let expected = format!(
            "fail: backend {} holds the NAT source address {source}",
            backend.address(family)
        );
        assert!(matches!(&faults[..], [only] if only.starts_with(&expected)), "{faults:#?}");
    }
}

#[test]
fn faults_of_the_interface_and_the_backends_are_named() {
    let site = Site::new();
    let config = site.config(V4, "");
    assert_finds(
        &site.balancer,
        &config.replace("eth0", "eht0"),
        &["no interface eht0; set `interface` to eth0"],
    );
    assert_finds(&site.balancer, "interfce: eth0", &["fail: doctor.yaml, line 1: unknown key"]);
    site.backends[0].set_ready(false);
    site.lan.cut(&site.backends[1].host);
    site.balancer.run("ethtool -K eth0 tx on");
    site.balancer.ip("link set eth0 mtu 9000");
    let expected = [
        "b1 is down: /readyz answered 5",
        "198.18.0.12 does not answer ARP",
        "checksum offload",
        "MTU 9000",
    ];
    assert_finds(&site.balancer, &config, &expected);

    let routed = Site::routed();
    assert_finds(
        &routed.balancer,
        &routed.config(V4, "forward: dsr"),
        &["dsr cannot reach 198.18.2.11"],
    );
}

#[test]
fn missing_privileges_and_a_program_left_behind_are_named() {
    let site = Site::new();
    let config = site.config(V4, "");
    Daemon::start(&site.balancer, &config).process.stop(Signal::SIGKILL);
    assert_finds(
        &site.balancer,
        &config,
        &["warn: eth0 forwards with a program that a daemon left"],
    );
    let outcome = site.balancer.try_run(&format!(
        "setpriv --bounding-set -all {} doctor -c {dir}/doctor.yaml --pin-dir {dir} --socket {dir}/none",
        binary().display(),
        dir = site.balancer.dir().display()
    ));
    assert!(
        outcome.stdout.contains("lacks CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON, CAP_BPF"),
        "{outcome:?}"
    );
    assert!(
        outcome.stdout.contains("is not on a BPF filesystem") && outcome.code == Some(1),
        "{outcome:?}"
    );
}

#[test]
fn firewall_in_the_way_is_named_and_the_fix_works() {
    let host = &Site::without_backends().balancer;
    let config = "interface: eth0\nvrrp: [{id: 51, vips: 198.18.0.100}]\nsync: {peers: 198.18.0.3, key: sixteen-characters}\n\
        bgp: {asn: 64512, neighbors: [{address: 198.18.0.1, bfd: true}]}";
    host.nft(
        "table inet guard {
            set routers { type ipv4_addr; flags interval; elements = { 198.18.0.0/31 }; }
            chain lan { ip saddr @routers udp dport { 53, 3700-3800 } accept; tcp dport 22 accept; }
            chain input {
                type filter hook input priority 0;
                ct state { established, related } accept
                iifname vmap { \"lo\" : accept, \"eth0\" : jump lan }
                reject
            }
        }",
    );
    let found = faults(host, config);
    assert!(
        matches!(&found[..], [vrrp, sync] if vrrp.contains("drops the adverts of VRRP group 51") && sync.contains("drops sync from 198.18.0.3")),
        "{found:#?}"
    );
    for fault in found {
        host.run(fault.split("; ").nth(1).unwrap().split(',').next().unwrap());
    }
    assert_eq!(faults(host, config), [""; 0]);
}

#[test]
fn port_that_another_program_holds_is_named() {
    let site = Site::new();
    let _held = site.balancer.enter(|| std::net::TcpListener::bind("0.0.0.0:8404")).unwrap();
    assert_finds(&site.balancer, &site.config(V4, ""), &["127.0.0.1:8404, which `http.listen`"]);
}
