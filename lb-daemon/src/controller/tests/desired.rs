use std::collections::HashMap;
use std::time::Instant;

use super::backends::{config, list, neighbour};
use lb_common::backend::BackendFlags;
use lb_core::backends::Roster;
use lb_core::desired::pool::PoolPlan;
use lb_core::desired::*;
use lb_core::model::Config;
use lb_kernel::record::{Loopback, encode, key_of, terms_of, way_of};

/// The plan when the backends at these positions fail their check and the others pass.
fn planned(config: &Config, failing: &[usize]) -> (Plan, Roster) {
    let (mut roster, now) = (Roster::default(), Instant::now());
    list(&mut roster, config, now);
    for (index, service) in config.services.iter().enumerate() {
        for (position, member) in roster.pool_mut(index).iter_mut().enumerate() {
            (member.check, member.paths) = (Some(!failing.contains(&position)), [Some(true); 2]);
            member.assess(service, Some(&neighbour()), now);
        }
    }
    (Plan::new(config, &roster, &HashMap::new(), now), roster)
}

fn addresses(pool: &PoolPlan) -> Vec<String> {
    pool.members.iter().map(|(key, _)| key.address.to_string()).collect()
}

#[test]
fn backups_serve_only_when_no_other_does() {
    let backends = "backends: [198.18.0.11, {address: 198.18.0.13, backup: true}, {address: 198.18.0.12, backup: true}]";
    let serving = |keys: &str, failing| {
        addresses(&planned(&config(&format!("{backends}{keys}")), failing).0.pools[0])
    };
    assert_eq!(serving("", &[]), ["198.18.0.11"]);
    assert_eq!(serving("", &[0]), ["198.18.0.13"]);
    assert_eq!(serving("", &[0, 1]), ["198.18.0.12"]);
    assert_eq!(serving(", all_backups: true", &[0]), ["198.18.0.12", "198.18.0.13"]);
}

#[test]
fn nat_keeps_each_family_apart_and_a_tunnel_does_not() {
    let pools = |forward| {
        let keys = format!(
            "forward: {forward}, vips: [198.18.0.100, '2001:db8::100'], backends: [198.18.0.11, '2001:db8::11']"
        );
        planned(&config(&keys), &[]).0.pools.iter().map(addresses).collect::<Vec<_>>()
    };
    assert_eq!(pools("nat"), [["198.18.0.11"], ["2001:db8::11"]]);
    assert_eq!(pools("ipip"), [["198.18.0.11", "2001:db8::11"]; 2]);
}

#[test]
fn flows_of_a_failed_backend_are_cut_on_request_and_always_for_udp() {
    let is_cut = |keys: &str| {
        let (plan, _) = planned(
            &config(&format!("backends: [198.18.0.11], check: {{type: tcp, port: 80}}, {keys}")),
            &[0],
        );
        plan.backends.values().all(|terms| terms.flags.contains(BackendFlags::KILL_CONNECTIONS))
    };
    assert_eq!(
        ["on_down: keep", "on_down: reset", "protocol: udp"].map(is_cut),
        [false, true, true]
    );
}

#[test]
fn services_share_a_record_only_if_they_forward_alike_and_never_cut() {
    let shares = |first: &str, second: &str| {
        let text = format!(
            "interface: eth0\ndefaults: {{vips: 198.18.0.100, backends: [198.18.0.11], check: {{type: tcp, port: 80}}}}\n\
             services:\n- {{name: one, port: 1, {first}}}\n- {{name: two, port: 2, {second}}}"
        );
        let config = lb_config::parse(&text, "test.yaml").unwrap().config;
        let [healthy, failed] =
            [&[][..], &[0]].map(|failing| planned(&config, failing).0.stand_ins);
        assert_eq!(healthy, failed);
        !healthy.is_empty()
    };
    assert!(shares("", "weight: 7, maxconn: 9"));
    for keys in [
        "forward: dsr",
        "backend_port: 8080",
        "backends: [198.18.0.12]",
        "on_down: reset",
        "protocol: udp",
    ] {
        assert!(!shares("", keys) && !shares(keys, ""), "{keys}");
    }
}

#[test]
fn vip_gate_counts_any_or_all_of_the_services_with_a_say() {
    let is_withheld = |gate, failing| {
        let text = format!(
            "interface: eth0\nvip_gate: {gate}\ndefaults: {{vips: 198.18.0.100, backends: [198.18.0.11, 198.18.0.12]}}\nservices:\n\
             - {{name: one, port: 1, min_backends: 1}}\n- {{name: two, port: 2, min_backends: 2}}\n- {{name: mute, port: 3, backends: []}}"
        );
        let config = lb_config::parse(&text, "test.yaml").unwrap().config;
        !gate::withheld(&config, &planned(&config, failing).1).is_empty()
    };
    let failures: [&[usize]; 3] = [&[], &[0], &[0, 1]];
    assert_eq!(failures.map(|failing| is_withheld("any", failing)), [false, false, true]);
    assert_eq!(failures.map(|failing| is_withheld("all", failing)), [false, true, true]);
}

#[test]
fn a_later_daemon_reads_back_all_that_a_record_was_made_from() {
    for keys in [
        "forward: nat, backend_port: 8080, maxconn: 7",
        "forward: dsr",
        "forward: ipip",
        "forward: gue",
    ] {
        let (plan, _) = planned(
            &config(&format!("{keys}, log_connections: true, backends: [198.18.0.11]")),
            &[],
        );
        let ((key, terms), way) = (plan.backends.into_iter().next().unwrap(), neighbour().way);
        let record = encode(&key, &terms, way, 9, Loopback { ifindex: 1, handover_mac: 2 });
        assert_eq!((key_of(&record), terms_of(&record), way_of(&record)), (Some(key), terms, way));
    }
}
