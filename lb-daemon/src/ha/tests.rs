use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use super::DesiredVips;
use super::plan::{Plan, Role};
use crate::netlink::change::GATEWAY_TABLE;
use crate::netlink::view::{Address, Host, LOOPBACK, Link, Rule};

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        cases: 512,
        ..Config::default()
    }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn address(link: u32, net: &str) -> Address {
    Address { link, net: net.parse().unwrap(), secondary: false, usable: true, lifetime: None }
}

/// `eth0` is link 2 on 198.18.0.0/24, and `eth1` link 3 on 198.18.1.0/24.
pub fn host() -> Host {
    let link = |index, name: &str| Link {
        index,
        name: name.into(),
        running: true,
        mac: Some([2; 6]),
        vlan_parent: None,
    };
    Host {
        links: vec![link(LOOPBACK, "lo"), link(2, "eth0"), link(3, "eth1")],
        own: vec![address(2, "198.18.0.2/24"), address(3, "198.18.1.2/24")],
        ..Host::default()
    }
}

pub fn desired(vips: &str, rest: &str) -> DesiredVips {
    let service = format!("{{name: web, vips: [{vips}], port: 80, backends: [198.18.0.11]}}");
    let text = format!("interface: [eth0, eth1]\nservices: [{service}]\n{rest}");
    let config = Arc::new(lb_config::parse(&text, "test.yaml").unwrap().config);
    DesiredVips { config, withdrawn: BTreeMap::new(), fault: None, waiting: false }
}

fn placed(plan: &Plan) -> Vec<(String, u32)> {
    plan.addresses.values().map(|wanted| (wanted.net.to_string(), wanted.link)).collect()
}

#[test]
fn vip_goes_on_the_interface_whose_subnet_holds_it_or_else_the_first() {
    let plan = Plan::new(&desired("198.18.1.100, 198.19.0.1", ""), &host(), &[]);
    assert_eq!(placed(&plan), [("198.18.1.100/32".into(), 3), ("198.19.0.1/32".into(), 2)]);
}

#[test]
fn vip_goes_on_the_vlan_of_a_listed_parent_whose_subnet_holds_it() {
    let mut host = host();
    let vlan = |index, parent| Link { index, vlan_parent: Some(parent), ..host.links[0].clone() };
    host.links.extend([vlan(4, 3), vlan(5, 9)]);
    host.own.extend([address(4, "198.18.4.2/24"), address(5, "198.18.5.2/24")]);
    let plan = Plan::new(&desired("198.18.4.100, 198.18.5.100", ""), &host, &[]);
    assert_eq!(placed(&plan), [("198.18.4.100/32".into(), 4), ("198.18.5.100/32".into(), 2)]);
}

#[test]
fn own_address_is_never_added_and_stays_present() {
    let mut desired = desired("198.18.0.2", "nat_sources: [198.18.1.2]");
    desired.withdrawn.insert(ip("198.18.0.2"), "no backend".into());
    let plan = Plan::new(&desired, &host(), &[]);
    assert_eq!(placed(&plan), []);
    assert_eq!((plan.vips[0].present, &*plan.vips[0].placement), (true, "host"));
}

#[test]
fn waiting_node_keeps_what_it_inherited_and_takes_nothing_new() {
    let mut host = host();
    host.ours.push(address(2, "198.18.0.100/32"));
    let mut desired = DesiredVips { waiting: true, ..desired("198.18.0.100, 198.18.0.101", "") };
    desired.withdrawn.insert(ip("198.18.0.100"), "not checked yet".into());
    assert_eq!(placed(&Plan::new(&desired, &host, &[])), [("198.18.0.100/32".into(), 2)]);
    desired.fault = Some("detached".into());
    assert_eq!(placed(&Plan::new(&desired, &host, &[])), []);
}

#[test]
fn nat_source_and_route_move_with_their_group() {
    let desired = desired(
        "198.18.0.100",
        "nat_sources: [198.18.0.50, 198.18.0.51]\nvrrp: [{id: 1, vips: [198.18.0.100/24, 198.18.0.50]}]\n\
         routes: [{vip: 198.18.0.100, to: 198.19.0.0/24, via: 198.18.0.1}]",
    );
    let plan = |holds| Plan::new(&desired, &host(), &[Role { holds, ..Role::default() }]);
    assert_eq!(
        (placed(&plan(false)), plan(false).routes.len()),
        (vec![("198.18.0.51/32".into(), 2)], 0)
    );
    assert_eq!((placed(&plan(true)).len(), plan(true).routes.len()), (3, 1));
    assert_eq!(plan(true).addresses[&ip("198.18.0.100")].net.prefix_len(), 24);
}

#[test]
fn group_vip_left_by_another_program_is_reported_with_the_cure() {
    let mut host = host();
    host.own.push(address(2, "198.18.0.100/32"));
    let plan = Plan::new(
        &desired("198.18.0.100", "vrrp: [{id: 1, vips: [198.18.0.100]}]"),
        &host,
        &[Role::default()],
    );
    assert!(
        plan.problems[0].contains("ip address del 198.18.0.100/32 dev eth0"),
        "{:?}",
        plan.problems
    );
}

#[test]
fn reply_via_gateway_covers_each_local_subnet() {
    let desired = desired("198.19.0.1", "bgp: {external: true, reply_via_gateway: true}");
    assert!(Plan::new(&desired, &host(), &[]).problems[0].contains("needs an IPv4 default route"));
    let plan = Plan::new(&desired, &Host { gateways: vec![(ip("198.18.0.1"), 2)], ..host() }, &[]);
    assert_eq!(placed(&plan), [("198.19.0.1/32".into(), LOOPBACK)]);
    let rule = |to: &str| Rule { from: ip("198.19.0.1"), to: to.parse().unwrap() };
    assert_eq!(plan.rules, [rule("198.18.0.0/24"), rule("198.18.1.0/24")].into());
    let route = plan.routes.first().unwrap();
    assert_eq!((route.table, route.via), (GATEWAY_TABLE, Some(ip("198.18.0.1"))));
}
