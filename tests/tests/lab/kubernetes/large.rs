//! More Services times nodes than there are backends to give them.

use lb_tests::cluster::{Cluster, Namespace, ProxyMode, node_object, service_object};
use lb_tests::{Family, address, wait_equal};
use serde_json::json;

use super::failover::assert_survive;
use super::rig::{Rig, scenarios, service_status, status};
use super::traffic::tcp;
use super::{list, policy};

const CONFIG: &str = "\
interface: eth0
max_flows: 65536
kubernetes: {kubeconfig: kubeconfig, pools: [{name: default, addresses: [198.18.0.110-198.18.0.250]}]}
";
const NODES: usize = 42;
const SERVICES: usize = 110;

#[test]
fn services_of_a_large_cluster_share_their_nodes() {
    let cluster = Cluster::with_nodes(&[ProxyMode::Nftables, ProxyMode::Iptables]);
    // Nothing answers for these, so their checks fail.
    let absent = |number| {
        node_object(&format!("absent{number}"), &[address(Family::V4, 0, 20 + number as u8)])
    };
    cluster.api.create_all(&(2..NODES).map(absent).collect::<Vec<_>>());
    let server = cluster.control_plane.host.v4();
    let mut rig = Rig::outside(cluster, server, &[CONFIG.to_owned()]);
    rig.in_turn(scenarios![newest_services_are_served_by_a_shared_set]);
    rig.finish();
}

fn newest_services_are_served_by_a_shared_set(rig: &mut Rig, namespace: &Namespace) {
    const SET: &str = "nodes:dsr:tcp:hash";
    let (daemon, pods) = (&rig.balancers[0], rig.pod_on_each_node(namespace, "web"));
    let changes = json!({"spec": {"selector": {"app": "web"}}});
    // Age is counted in seconds, so the names keep the order among those of one second.
    let oldest = namespace.service("first", &changes);
    tcp(rig.client(), oldest.wait_address()).wait_served_by(&pods);
    let mut held = rig.client().hold(oldest.wait_address(), 10);
    let object = |number| service_object(&namespace.name, &format!("more{number}"), &changes);
    rig.api.create_all(&(2..SERVICES).map(object).collect::<Vec<_>>());
    let newest = namespace.service("newest", &changes);
    let (address, name) = (newest.wait_address(), newest.port_name(80));
    wait_equal("every Service is known", || {
        (status(daemon)["kubernetes"]["services"].clone(), SERVICES.into())
    });

    rig.wait_service(&name, "shares its nodes", |it| it["shares_backends"] == SET && it["up"] == 2);
    let document = status(daemon);
    assert_eq!(
        [&name, SET, &oldest.port_name(80)].map(|it| document.backends(it).len()),
        [0, NODES, NODES]
    );
    let backends: usize =
        list(&document["services"]).iter().map(|it| list(&it["backends"]).len()).sum();
    assert!(backends <= 4096 + NODES, "there are {backends} backends");
    tcp(rig.client(), address).wait_served_by(&pods);
    let trace = daemon.trace("tcp", (rig.client().v4(), 40000).into(), address);
    assert_eq!((&trace["verdict"], &trace["service"]), (&"forward".into(), &name.as_str().into()));

    let mut local = policy("Local");
    local["spec"]["selector"] = json!({"app": "web"});
    let local = namespace.service("weighted", &local);
    tcp(rig.client(), local.wait_address()).wait_served_by(&pods);

    // With fewer nodes, every Service has backends of its own again.
    held.0.extend(rig.client().hold(address, 10).0);
    assert_survive(&mut held, || {
        (2..NODES).for_each(|number| rig.api.delete(&format!("/api/v1/nodes/absent{number}")));
        wait_equal("the newest has its own nodes", || {
            (list(&service_status(daemon, &name)["backends"]).len(), 2)
        });
    });
    tcp(rig.client(), address).wait_served_by(&pods);
}
