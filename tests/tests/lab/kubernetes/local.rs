//! `externalTrafficPolicy: Local`.

use lb_tests::cluster::Namespace;
use serde_json::json;

use super::rig::Rig;
use super::traffic::{all_saw, tcp, udp};
use super::{ip_mode, list, policy, port};

pub fn pod_sees_the_client_in_both_families(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pod_on_each_node(namespace, "web");
    let mut changes = policy("Local");
    changes["spec"]["ipFamilyPolicy"] = "RequireDualStack".into();
    changes["spec"]["ports"] = json!([port("TCP", 80), port("UDP", 80)]);
    let web = namespace.service("web", &changes);
    web.wait_address();
    assert_eq!((web.addresses().len(), ip_mode(&web.get())), (2, &"VIP".into()));
    for address in web.addresses() {
        for path in [tcp(rig.client(), (address, 80)), udp(rig.client(), (address, 80))] {
            let answers = path.wait_served_by(&pods);
            assert!(all_saw(&answers, rig.client()), "{answers:?}");
        }
    }
}

/// In nftables mode, kube-proxy answers its check only on the node's IPv6 address.
pub fn ipv6_only_service_is_served(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pod_on_each_node(namespace, "web");
    let mut changes = policy("Local");
    changes["spec"]["ipFamilies"] = json!(["IPv6"]);
    tcp(rig.client(), namespace.service("web", &changes).wait_address()).wait_served_by(&pods);
}

/// A node without one drops what it gets, so a round that is all answered went to no such node.
pub fn only_nodes_with_endpoints_get_traffic(rig: &Rig, namespace: &Namespace) {
    let web = namespace.service("web", &policy("Local"));
    let path = tcp(rig.client(), web.wait_address());
    for node in &rig.nodes {
        let pod = namespace.pod("web", node);
        path.wait_served_by([&pod]);
        rig.wait_nodes_up(&web.port_name(80), &[node.name()]);
        pod.remove();
    }
    path.wait_refused();
}

pub fn nodes_are_weighted_by_their_endpoints(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0, 0, 0, 1]);
    let web = namespace.service("web", &policy("Local"));
    let address = web.wait_address();
    rig.wait_service(&web.port_name(80), "has weights of three to one", |service| {
        let weight = |name| {
            let node = list(&service["backends"]).iter().find(|it| it["name"] == name)?;
            node["effective_weight"].as_u64().filter(|&weight| weight > 0)
        };
        weight("node1").is_some() && weight("node1") == weight("node2").map(|it| 3 * it)
    });
    tcp(rig.client(), address).wait_served_by(&pods);
    // With equal nodes, the pod that is alone would get 200.
    let spread = rig.client().spread(address, 400);
    assert!(pods.iter().all(|pod| (50..=150).contains(&spread[pod.name()])), "{spread:?}");
}

pub fn pod_sees_a_client_in_another_pod(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let address = namespace.service("web", &policy("Local")).wait_address();
    for client in rig.pod_on_each_node(namespace, "client") {
        let answers = tcp(&client.host, address).wait_served_by(&pods);
        assert!(all_saw(&answers, &client.host), "{answers:?}");
    }
}

pub fn policy_can_be_switched(rig: &Rig, namespace: &Namespace) {
    let _pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &policy("Local"));
    let address = web.wait_address();
    let path = tcp(rig.client(), address);
    path.wait_round("keeps its source", |round| all_saw(round, rig.client()));
    web.patch(&policy("Cluster"));
    path.wait_round("comes by another node too", |round| {
        round.iter().any(|it| it.peer.ip() == rig.nodes[1].host.v4())
    });
    web.patch(&policy("Local"));
    path.wait_round("keeps its source again", |round| all_saw(round, rig.client()));
    assert_eq!(web.wait_address(), address);
}
