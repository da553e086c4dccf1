//! Which nodes get a Service's traffic.

use lb_tests::cluster::{Namespace, node_object};
use lb_tests::{Signal, wait_until};
use serde_json::{Value, json};

use super::rig::{Rig, service_status, status};
use super::traffic::tcp;
use super::{ip, list, plain, policy};

fn excluded(value: Option<&str>) -> Value {
    json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}})
}

pub fn filter_leaves_out_what_upstream_does(rig: &mut Rig, namespace: &Namespace) {
    let name = namespace.service("web", &plain()).port_name(80);
    let wait_listed = |node: &str, listed: bool| {
        rig.wait_service(&name, &format!("lists {node}: {listed}"), |service| {
            list(&service["backends"]).iter().any(|it| it["name"] == node) == listed
        });
    };
    let node = &rig.nodes[2];
    wait_listed("node3", true);
    node.patch(&excluded(Some("")));
    wait_listed("node3", false);
    node.patch(&excluded(Some("false")));
    wait_listed("node3", true);
    node.patch(&json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}}));
    wait_listed("node3", false);
    node.patch(&json!({"spec": {"taints": null}}));
    wait_listed("node3", true);

    // Neither readiness nor a cordon is a filter: the checks decide.
    let mut unready = node_object("unready", &[ip("198.18.0.29")]);
    unready["status"]["conditions"][0]["status"] = "False".into();
    unready["spec"] = json!({"unschedulable": true});
    unready["metadata"]["finalizers"] = json!(["lab.test/hold"]);
    rig.api.create(&unready);
    wait_listed("unready", true);
    rig.api.delete("/api/v1/nodes/unready");
    wait_listed("unready", false);
}

/// kubeadm labels the control plane's nodes, and a compact cluster has no others.
pub fn filter_that_leaves_no_node_gets_a_warning(rig: &mut Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &plain());
    let address = web.wait_address();
    let warns = || {
        list(&status(&rig.balancers[0])["kubernetes"]["warnings"])
            .iter()
            .any(|it| it["reason"] == "NoNodes")
    };
    rig.nodes.iter().for_each(|node| node.patch(&excluded(Some(""))));
    let event = web.wait_event("NoNodes");
    assert!(
        event["message"].to_string().contains("exclude-from-external-load-balancers"),
        "{event}"
    );
    wait_until("the status warns", warns);

    rig.nodes.iter().for_each(|node| node.patch(&excluded(None)));
    wait_until("the warning is gone", || !warns());
    tcp(rig.client(), address).wait_served_by(&pods);
}

/// In nftables mode, kube-proxy answers a `Local` Service's check only on the primary address.
pub fn node_whose_primary_address_is_on_another_network_serves(
    rig: &mut Rig,
    namespace: &Namespace,
) {
    let (node, primary) = (&mut rig.cluster.nodes[0], ip("198.18.5.11"));
    node.host.ip(&format!("address add {primary} dev lo"));
    rig.balancers[0].host.ip(&format!("route add {primary} via {}", node.host.v4()));
    let object = node_object(node.name(), &[primary, node.host.v4(), node.host.v6()]);
    rig.cluster.api.patch(&format!("{}/status", node.path()), &object);
    node.restart_proxy(&[]);
    let pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &policy("Local"));
    tcp(rig.client(), web.wait_address()).wait_served_by(&pods);
    let port = web.get()["spec"]["healthCheckNodePort"].as_u64().unwrap() as u16;
    assert!(rig.client().connect((rig.nodes[0].host.v4(), port)).is_err());
}

pub fn node_whose_kube_proxy_dies_gets_no_traffic(rig: &mut Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &plain());
    let (address, name) = (web.wait_address(), web.port_name(80));
    rig.wait_nodes_up(&name, &["node1", "node2", "node3"]);
    tcp(rig.client(), address).wait_served_by(&pods);
    rig.nodes[2].proxy.signal(Signal::SIGKILL);
    rig.wait_nodes_up(&name, &["node1", "node2"]);
    // Its rules are still there, so it would answer.
    tcp(rig.client(), address).wait_round("avoids node3", |round| {
        round.iter().all(|it| it.peer.ip() != rig.nodes[2].host.v4())
    });
    assert_eq!(list(&service_status(&rig.balancers[0], &name)["backends"]).len(), 3);
}
