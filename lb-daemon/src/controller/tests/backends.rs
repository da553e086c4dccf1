use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use lb_core::backends::*;
use lb_core::model::{BackendState, Config};
use lb_core::topology::{Exit, Reach, Way};

/// One service on 198.18.0.100:80, with these keys.
pub fn config(keys: &str) -> Config {
    let text = format!(
        "interface: eth0\ndefaults: {{vips: [198.18.0.100], port: 80}}\nservices: [{{name: web, {keys}}}]"
    );
    lb_config::parse(&text, "test.yaml").unwrap().config
}

pub fn list(roster: &mut Roster, config: &Config, now: Instant) {
    let listings: Vec<_> = config
        .services
        .iter()
        .map(|service| Listing { service, backends: service.backends.clone() })
        .collect();
    let own = BTreeSet::from(["198.18.0.2".parse().unwrap()]);
    roster.rebuild(&listings, &own, |_, _, _| Adjustment::default(), now);
}

pub fn neighbour() -> Reach {
    let exit = Exit {
        ifindex: 2,
        vlan: 0,
        link: 2,
        own_mac: [2; 6],
        gateway: None,
        next_mac: Some([4; 6]),
        mtu: 1500,
    };
    Reach {
        way: Some(Way { source: "198.18.0.2".parse().unwrap(), exit: Some(exit) }),
        trouble: None,
    }
}

fn listed(keys: &str) -> (Config, Roster) {
    let (config, mut roster) = (config(keys), Roster::default());
    list(&mut roster, &config, Instant::now());
    (config, roster)
}

fn names(roster: &Roster) -> Vec<&str> {
    roster.members().map(|member| member.name.as_str()).collect()
}

#[test]
fn subnet_leaves_out_our_own_excluded_and_explicit_addresses() {
    let (_, roster) = listed(
        "backends: [198.18.0.0/29, {name: boot, address: 198.18.0.4}], exclude: [198.18.0.1, 198.18.0.6]",
    );
    assert_eq!(names(&roster), ["198.18.0.0/29@198.18.0.3", "198.18.0.0/29@198.18.0.5", "boot"]);
}

#[test]
fn name_keeps_its_last_answer_and_its_members_their_health() {
    let (config, mut roster) = listed("backends: [master.lab.test]");
    assert_eq!(names(&roster), ["master.lab.test"]);
    roster.resolved("master.lab.test", Ok(vec!["198.18.0.11".parse().unwrap()]));
    list(&mut roster, &config, Instant::now());
    roster.pool_mut(0)[0].check = Some(true);
    roster.resolved("master.lab.test", Err("no answer".into()));
    list(&mut roster, &config, Instant::now());
    assert_eq!(names(&roster), ["master.lab.test@198.18.0.11"]);
    assert_eq!(roster.pool(0)[0].check, Some(true));
}

#[test]
fn direct_backend_is_up_only_with_a_passing_check_and_a_working_path() {
    let (config, mut roster) = listed("forward: ipip, backends: [198.18.0.11]");
    let member = &mut roster.pool_mut(0)[0];
    for (check, path, state) in [
        (None, None, BackendState::Unknown),
        (Some(true), None, BackendState::Unknown),
        (Some(true), Some(true), BackendState::Up),
        (Some(true), Some(false), BackendState::Down),
        (Some(false), Some(true), BackendState::Down),
    ] {
        (member.check, member.paths[0]) = (check, path);
        member.assess(&config.services[0], Some(&neighbour()), Instant::now());
        assert_eq!(member.state, state, "{check:?} and {path:?}");
    }
}

#[test]
fn slow_start_applies_to_a_return_and_not_to_the_first_check() {
    let (config, mut roster) = listed("slowstart: 16s, weight: 1, backends: [198.18.0.11]");
    let (service, member, start) =
        (&config.services[0], &mut roster.pool_mut(0)[0], Instant::now());
    let mut weights_after = |check| {
        member.check = Some(check);
        member.assess(service, Some(&neighbour()), start);
        [0, 8, 16, 99].map(|seconds| {
            member.ramped_weight(service.slowstart, start + Duration::from_secs(seconds))
        })
    };
    assert_eq!(weights_after(true), [16; 4]);
    weights_after(false);
    assert_eq!(weights_after(true), [1, 8, 16, 16]);
}

#[test]
fn service_key_is_that_of_every_release() {
    assert_eq!(service_key(&config("backends: []").services[0]), 4430819611678249859);
}
