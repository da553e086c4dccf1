//! A VRRP pair outside the cluster, which is also in front of the API that it watches.

use std::net::{IpAddr, SocketAddr};

use lb_tests::cluster::{Cluster, Namespace, Pod, ProxyMode, service_object};
use lb_tests::{Backend, Connections, Family, Signal, Site, wait_equal, wait_until};
use serde_json::json;

use super::rig::{Rig, scenarios, status};
use super::traffic::tcp;
use super::{SYNC, list, outage};
use crate::ha::wait_announced;

/// The pool's group has no VIP of its own.
fn config(priority: u8) -> String {
    format!(
        "interface: eth0
max_flows: 65536
services:
  - name: api
    vips: [198.18.0.100]
    port: 6443
    check: {{type: https, path: /readyz, interval: 500ms, rise: 1}}
    backends: [198.18.0.10]
  - {{name: own, vips: [198.18.0.100], port: 80, backends: [198.18.0.20]}}
vrrp:
  - {{id: 51, priority: {priority}, interval: 500ms, vips: [198.18.0.100]}}
  - {{id: 52, priority: {priority}, interval: 500ms}}
{SYNC}
kubernetes:
  kubeconfig: kubeconfig
  pools: [{{name: default, addresses: [198.19.128.1-198.19.129.254], vrrp: 52}}]
"
    )
}

fn with_pair(scenarios: &[(&str, super::rig::Exclusive)]) {
    let cluster = Cluster::with_nodes(&[ProxyMode::Nftables, ProxyMode::Iptables]);
    // The LAN's own network is too small for the pool.
    cluster.site.router.ip("route add 198.19.128.0/17 dev eth0");
    let _own = Backend::start(&cluster.site.neighbour("own", 20), &[80]);
    let mut rig = Rig::outside(cluster, Site::vip(Family::V4), &[config(150), config(100)]);
    rig.wait_peers_synced();
    rig.in_turn(scenarios);
    rig.finish();
}

#[test]
fn pair_fails_over_with_every_address_and_connection() {
    with_pair(scenarios![
        connections_survive_a_pulled_cable_and_its_return,
        three_hundred_addresses_move_as_one,
    ]);
}

#[test]
fn pair_serves_whatever_becomes_of_the_api() {
    with_pair(scenarios![
        outage::broken_watch_removes_nothing_and_catches_up,
        outage::expired_watch_removes_nothing_and_catches_up,
        outage::failover_restart_and_cold_start_need_no_api,
    ]);
}

/// A Service under round robin, so that only a connection that was synced can find its node.
pub struct Served {
    pub pods: Vec<Pod>,
    pub address: SocketAddr,
    pub name: String,
}

impl Served {
    /// `changes` are merged into the Service, whose policy is Local.
    pub fn new(rig: &Rig, namespace: &Namespace, mut changes: serde_json::Value) -> Self {
        let pods = rig.pod_on_each_node(namespace, "web");
        changes["metadata"]["annotations"]["fairlead/balance"] = "roundrobin".into();
        changes["spec"]["externalTrafficPolicy"] = "Local".into();
        let web = namespace.service("web", &changes);
        let (address, name) = (web.wait_address(), web.port_name(80));
        rig.wait_nodes_up(&name, &rig.nodes.iter().map(|it| it.name()).collect::<Vec<_>>());
        tcp(rig.client(), address).wait_served_by(&pods);
        Self { pods, address, name }
    }

    /// Opens connections, and waits until every balancer knows them.
    pub fn hold(&self, rig: &Rig, count: usize) -> Connections {
        let held = rig.client().hold(self.address, count);
        rig.wait_service(&self.name, "has every connection", |service| {
            let flows = list(&service["backends"]).iter().filter_map(|it| it["flows"].as_u64());
            flows.sum::<u64>() == count as u64
        });
        held
    }
}

/// A few connections are busy during `change`, and the others idle. All must outlive it.
#[track_caller]
pub fn assert_survive(held: &mut Connections, change: impl FnOnce()) {
    let mut busy = Connections(held.0.split_off(held.count() - 3));
    busy.busy_during(change);
    held.0.append(&mut busy.0);
    assert_eq!(held.survivors(), held.count());
}

#[track_caller]
pub fn wait_held_by(rig: &Rig, address: IpAddr, balancer: usize) {
    wait_equal(&format!("one balancer has {address}"), || (rig.holders(address), vec![balancer]));
}

fn connections_survive_a_pulled_cable_and_its_return(rig: &mut Rig, namespace: &Namespace) {
    let web = Served::new(rig, namespace, json!({}));
    wait_held_by(rig, web.address.ip(), 0);
    let mut held = web.hold(rig, 100);
    rig.site.lan.cut(&rig.balancers[0].host);
    assert_eq!(held.survivors(), 100);
    wait_held_by(rig, web.address.ip(), 1);
    // The other balancer now assigns too, through a watch that came by the lost one.
    let spec = json!({"selector": {"app": "web"}});
    let later = namespace.service("later", &json!({"spec": spec})).wait_address();
    tcp(rig.client(), later).wait_served_by(&web.pods);

    rig.site.lan.reconnect(&rig.balancers[0].host);
    assert_survive(&mut held, || wait_held_by(rig, web.address.ip(), 0));
    wait_held_by(rig, later.ip(), 0);
    tcp(rig.client(), later).wait_served_by(&web.pods);
}

/// An advert has room for 255.
fn three_hundred_addresses_move_as_one(rig: &mut Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let changes = json!({"spec": {"selector": {"app": "web"}}});
    let object = |number| service_object(&namespace.name, &format!("web{number}"), &changes);
    let count = rig.assignments().len() + 300;
    rig.api.create_all(&(0..300).map(object).collect::<Vec<_>>());
    let in_pool = |balancer: usize| {
        rig.balancers[balancer].host.run("ip -o address show to 198.19.128.0/17").lines().count()
    };
    wait_equal("the master has them all", || ([in_pool(0), in_pool(1)], [count, 0]));
    // The router now remembers the master's MAC for these, and must be told of each.
    let mut addresses: Vec<_> = rig.assignments().into_values().flatten().collect();
    addresses.sort_unstable();
    let some = [10, 254, 255, 256, count - 1].map(|number| (addresses[number], 80));
    some.iter().for_each(|&to| drop(tcp(rig.client(), to).wait_served_by(&pods)));
    wait_until("the backup knows them all", || {
        status(&rig.balancers[1])["kubernetes"]["services"] == count
    });

    let mut held = rig.client().hold(some[4], 10);
    rig.site.lan.cut(&rig.balancers[0].host);
    wait_equal("the backup has them all", || ([in_pool(0), in_pool(1)], [0, count]));
    assert_eq!(held.survivors(), 10);
    some.iter()
        .for_each(|&(address, _)| wait_announced(&rig.site, address, &rig.balancers[1].host));

    // At a crash the guard leaves each address a second or two to live.
    rig.balancers[1].restart(Signal::SIGKILL);
    wait_equal("each has a long lifetime again", || {
        let listed = rig.balancers[1].host.run("ip -o address show to 198.19.128.0/17");
        let seconds =
            |line: &str| line.split_once("valid_lft ")?.1.split_once("sec")?.0.parse().ok();
        (listed.lines().filter(|it| seconds(it) > Some(10)).count(), count)
    });
    assert_eq!(held.survivors(), 10);
}
