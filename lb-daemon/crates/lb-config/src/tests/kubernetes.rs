//! The `kubernetes` section.

use std::time::Duration;

use serde_json::json;

use super::refusals::assert_refused;
use super::*;
use lb_core::limits::MAX_POOLS;
use lb_core::model::Forward;

fn with_pools(pools: &str, rest: &str) -> String {
    format!("kubernetes: {{pools: [{pools}]}}\n{rest}")
}

fn with_addresses(addresses: &str) -> String {
    with_pools(&format!("{{name: a, addresses: [{addresses}]}}"), "")
}

const FOLLOWER: &str = "{name: a, addresses: 198.18.0.200/29, vrrp: 51}";

#[test]
fn section_needs_no_interface_and_no_services_and_gets_its_defaults() {
    let Loaded { config, warnings } = parse(&with_addresses("198.18.0.200"), "f").unwrap();
    let pool = json!({"name": "a", "addresses": ["198.18.0.200"], "vrrp": null, "auto_assign": true, "namespaces": []});
    let expected = json!({"kubeconfig": null, "class": null, "pools": [pool]});
    assert_eq!((&to_json(&config)["kubernetes"], warnings), (&expected, vec![]));
}

#[test]
fn addresses_are_ranges_networks_or_single() {
    let text = with_addresses("198.18.0.200 - 198.18.0.220, 198.18.1.0/28, '2001:db8::1'");
    let pool = good(&text).kubernetes.unwrap().pools.remove(0);
    assert_eq!(pool.addresses.iter().map(|range| range.size()).collect::<Vec<_>>(), [21, 16, 1]);
}

#[test]
fn kubeconfig_is_beside_the_file_and_need_not_exist() {
    let text = "kubernetes: {kubeconfig: absent, pools: {name: a, addresses: 198.18.0.200}}";
    let kubernetes = parse(text, "/etc/fairlead/f.yaml").unwrap().config.kubernetes.unwrap();
    assert_eq!(kubernetes.kubeconfig, Some("/etc/fairlead/absent".into()));
}

#[test]
fn group_that_a_pool_follows_needs_no_vips_and_sync_no_peers() {
    let rest = "vrrp: {id: 51}\nsync: {key: sixteen-characters-or-more}";
    let config = good(&with_pools(FOLLOWER, rest));
    assert_eq!(config.vrrp[0].pools, config.kubernetes.unwrap().pools[0].addresses);
    assert_eq!((config.vrrp[0].version, config.sync.unwrap().peers), (2, vec![]));
    let ipv6 = with_pools("{name: a, addresses: '2001:db8::/120', vrrp: 51}", rest);
    assert_eq!(good(&ipv6).vrrp[0].version, 3);
}

#[test]
fn cluster_takes_only_the_defaults_that_are_given_and_json_keeps_them() {
    let defaults = |config: Config| config.kubernetes.unwrap().defaults;
    let plain = with_addresses("198.18.0.200");
    let bare = defaults(good(&plain));
    assert_eq!((bare.forward, bare.idle_timeout, bare.rise), (None, None, None));

    let text = format!(
        "{plain}defaults: {{forward: nat, idle_timeout: 4h, slowstart: 9s, maxconn: 7, check: {{type: none, rise: 3}}}}\n\
         services: {{name: a, vips: 198.18.0.100, port: 80, slowstart: off, maxconn: none, backends: 198.18.0.11}}"
    );
    let given = defaults(good(&text));
    let expected = (Some(Forward::Nat), Some(Duration::from_secs(4 * 3600)), Some(3));
    assert_eq!((given.forward, given.idle_timeout, given.rise), expected);
    let again = good(&to_json(&good(&text)).to_string());
    assert_eq!((again.services[0].slowstart, again.services[0].maxconn), (None, None));
    let again = defaults(again);
    assert_eq!((again.forward, again.idle_timeout, again.rise), expected);
    assert_eq!(again.service.slowstart, given.service.slowstart);
    assert_eq!(defaults(good(&to_json(&good(&plain)).to_string())), bare);
}

#[test]
fn wrong_addresses_are_refused_by_name() {
    let cases = [
        ("", "`addresses` is missing"),
        ("198.18.0.200-220", "write both addresses in full"),
        ("198.18.0.220-198.18.0.200", "runs backwards"),
        ("'198.18.0.200-2001:db8::1'", "mixes IPv4 and IPv6"),
        ("198.18.0.201/29", "write 198.18.0.200/29"),
        ("0.0.0.0/0", "wildcard"),
        ("'fe80::/120'", "link-local"),
        ("198.18.0.200/29, 198.18.0.207-198.18.0.209", "overlaps 198.18.0.200/29"),
    ];
    for (addresses, expected) in cases {
        assert_refused(&with_addresses(addresses), expected);
    }
}

#[test]
fn wrong_sections_are_refused_by_name() {
    let one = "{name: a, addresses: 198.18.0.200/29}";
    let twins = "vrrp: [{id: 51, interface: eth0}, {id: 51, interface: eth1}]";
    let many: Vec<_> =
        (0..=MAX_POOLS).map(|n| format!("{{name: p{n}, addresses: '2001:db8::1:{n}'}}")).collect();
    let cases = [
        ("kubernetes: {class: a}".into(), "`pools` is missing"),
        (format!("kubernetes: {{class: a b, pools: {one}}}"), "is not a class"),
        (with_pools("{addresses: 198.18.0.200}", ""), "`name` is missing"),
        (with_pools("{name: a, addresses: 198.18.0.200, namespaces: 'team-*'}", ""), "whole name"),
        (with_pools("{name: a, addresses: 198.18.0.200, autoAssign: no}", ""), "`auto_assign`?"),
        (with_pools(&format!("{one}, {{name: a, addresses: 198.18.0.9}}"), ""), "two pools"),
        (with_pools(&format!("{one}, {{name: b, addresses: 198.18.0.201}}"), ""), "of pool \"a\""),
        (with_pools(FOLLOWER, ""), "there is none"),
        (with_pools(FOLLOWER, twins), "several have that id"),
        (with_pools(FOLLOWER, "vrrp: [{id: 51}, {id: 52}]"), "no pool follows it"),
        (with_pools(&many.join(","), ""), "limit of 1024"),
    ];
    for (text, expected) in cases {
        assert_refused(&text, expected);
    }
}

#[test]
fn pool_in_no_group_draws_a_warning_unless_it_is_routed() {
    let text = with_addresses("198.18.0.200") + "vrrp: {id: 51, vips: 198.18.0.100}\n";
    let warnings = parse(&text, "f").unwrap().warnings;
    assert!(matches!(&warnings[..], [only] if only.message.contains("follows no VRRP group")));
    assert_eq!(parse(&(text + "bgp: {external: true}"), "f").unwrap().warnings, []);
}

#[test]
fn pool_that_holds_an_address_in_use_is_linted() {
    let rest = "nat_sources: 198.18.0.50\nvrrp: {id: 51, vips: 198.18.0.100/24, peers: 198.18.0.3}\n\
        services: {name: a, vips: 198.18.0.100, port: 80, backends: [198.18.0.11, 198.18.0.12]}";
    let cases = [
        ("198.18.0.200-198.18.0.254", None),
        ("198.18.0.96/28", Some("198.18.0.100 is a VIP of the file")),
        ("198.18.0.50", Some("198.18.0.50 is a NAT source")),
        ("198.18.0.8/29", Some("198.18.0.11, like 1 more, is a backend")),
        ("198.18.0.2/31", Some("198.18.0.3 is a peer")),
    ];
    for (addresses, expected) in cases {
        let text = with_pools(&format!("{{name: a, addresses: {addresses}, vrrp: 51}}"), rest);
        let lints = lint::on(&good(&text), "f");
        let is_expected = |lint: &Diagnostic| expected.is_some_and(|it| lint.message.contains(it));
        assert!(lints.len() == expected.iter().len() && lints.iter().all(is_expected), "{lints:?}");
    }
}

#[test]
fn typo_in_a_pool_draws_no_error_in_the_sections_that_depend_on_it() {
    for (section, expected) in [
        ("pools: {name: p, addresses: 198.18.0.200, vrrp: 52}", &["no pool follows it"][..]),
        (
            "pools: {name: p, addresses: 198.18.0.200-220, vrrp: 51}",
            &["does not end in an address"],
        ),
        ("pool: {name: p, addresses: 198.18.0.200, vrrp: 51}", &["pool", "`pools` is missing"]),
    ] {
        let others = "vrrp: {id: 51}\nsync: {key: at-least-sixteen-characters}";
        let errors = errors(&format!("kubernetes: {{{section}}}\n{others}"));
        let is_expected = |it: &Diagnostic| expected.iter().any(|text| it.message.contains(text));
        assert!(errors.len() == expected.len() && errors.iter().all(is_expected), "{errors:?}");
    }
}
