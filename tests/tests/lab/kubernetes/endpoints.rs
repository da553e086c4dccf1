//! Pods that come and go under a Service.

use std::sync::atomic::{AtomicUsize, Ordering};

use lb_tests::cluster::{Namespace, Pod, Service};
use lb_tests::{Host, Signal, repeat_during, wait_until};
use serde_json::json;

use super::rig::Rig;
use super::traffic::{tcp, udp};
use super::{policy, port};
use crate::ha::peers::paths;

pub fn terminating_endpoints_serve_only_when_alone(rig: &Rig, namespace: &Namespace) {
    let old = namespace.pod("web", &rig.nodes[0]);
    let web = namespace.service("web", &policy("Local"));
    let address = web.wait_address();
    let path = tcp(rig.client(), address);
    path.wait_served_by([&old]);
    let mut held = rig.client().hold(address, 5);

    old.terminate();
    wait_check_fails(rig, &web, 0);
    rig.wait_service(&web.port_name(80), "has a backup", |it| it["backends"][0]["backup"] == true);
    assert_eq!(rig.client().spread(address, 20)[old.name()], 20);

    let new = namespace.pod("web", &rig.nodes[1]);
    path.wait_served_by([&new]);
    assert_eq!(held.survivors(), 5);
}

/// A node fails a `Local` Service's check once kube-proxy knows that its pods are all terminating.
fn wait_check_fails(rig: &Rig, service: &Service, node: usize) {
    let port = service.get()["spec"]["healthCheckNodePort"].as_u64().unwrap() as u16;
    wait_until("kube-proxy knows that the pod is terminating", || {
        let check = rig.site.router.connect((rig.nodes[node].host.v4(), port));
        check.unwrap().request("GET", "/healthz", &[]).unwrap().0 == 503
    });
}

/// Until then its rules lead to the old pod, which may have gone.
pub fn node_with_a_new_pod_waits_for_kube_proxy_to_have_it(rig: &mut Rig, namespace: &Namespace) {
    let (old, other) = (namespace.pod("web", &rig.nodes[0]), namespace.pod("web", &rig.nodes[1]));
    let web = namespace.service("web", &policy("Local"));
    let (address, name) = (web.wait_address(), web.port_name(80));
    tcp(rig.client(), address).wait_served_by([&old, &other]);
    old.terminate();
    wait_check_fails(rig, &web, 0);
    rig.wait_service(&name, "has a backup", |it| it["backends"][0]["backup"] == true);

    rig.nodes[0].proxy.signal(Signal::SIGSTOP);
    let new = rig.pods(namespace, "web", &[0, 0]);
    rig.wait_service(&name, "has the new pods", |it| it["backends"][0]["weight"] == 2);
    old.remove();
    assert_eq!(rig.client().spread(address, 40)[other.name()], 40);
    rig.nodes[0].proxy.signal(Signal::SIGCONT);
    tcp(rig.client(), address).wait_served_by(new.iter().chain([&other]));
}

/// The client keeps its port, so every conntrack table on the way has an entry for the old pod.
pub fn udp_flow_follows_its_pod_to_any_node(rig: &Rig, namespace: &Namespace) {
    let mut pod = namespace.pod("dns", &rig.nodes[0]);
    let sockets = ["Cluster", "Local"].map(|name| {
        let mut changes = policy(name);
        changes["spec"]["ports"] = json!([port("UDP", 53)]);
        changes["spec"]["selector"] = json!({"app": "dns"});
        let address = namespace.service(&name.to_lowercase(), &changes).wait_address();
        udp(rig.client(), address).wait_served_by([&pod]);
        let socket = rig.client().udp(address).unwrap();
        assert_eq!(Host::ask_on(&socket).unwrap().backend, pod.name());
        socket.set_read_timeout(Some(Host::GLANCE)).unwrap();
        (name, socket)
    });
    for node in [&rig.nodes[0], &rig.nodes[1]] {
        std::mem::replace(&mut pod, namespace.pod("dns", node)).remove();
        for (policy, socket) in &sockets {
            wait_until(&format!("the flow reaches {} under policy {policy}", pod.name()), || {
                Host::ask_on(socket).is_ok_and(|it| it.backend == pod.name())
            });
        }
    }
}

pub fn rolling_update_under_policy_cluster_fails_no_request(rig: &Rig, namespace: &Namespace) {
    roll(rig, namespace, "Cluster", &[1, 0]);
}

pub fn rolling_update_under_policy_local_fails_no_request(rig: &Rig, namespace: &Namespace) {
    roll(rig, namespace, "Local", &[1, 0]);
}

/// For a moment one node has only a terminating pod, and the other does not pass its check yet.
pub fn only_pod_moves_to_another_node_with_no_failed_request(rig: &Rig, namespace: &Namespace) {
    roll(rig, namespace, "Local", &[0]);
}

/// Replaces the pod on each of `nodes` by one on the next node. So one node gains its first
/// endpoint, and another loses its last. Upstream lets one request in twenty fail.
fn roll(rig: &Rig, namespace: &Namespace, name: &str, nodes: &[usize]) {
    let old = rig.pods(namespace, "web", nodes);
    let web = namespace.service("web", &policy(name));
    let address = web.wait_address();
    tcp(rig.client(), address).wait_served_by(&old);
    // A new path would move a request in flight to a balancer that has not heard of it yet.
    wait_until("the router has every path, if the pool is routed", || {
        [0, rig.balancers.len()].contains(&paths(&rig.site.router, address.ip()))
    });
    let (requests, mut failures) = (AtomicUsize::new(0), Vec::new());
    let request = || {
        let number = requests.fetch_add(1, Ordering::Relaxed);
        failures
            .extend(rig.client().ask(address).err().map(|it| format!("request {number}: {it}")));
    };
    let new = repeat_during(request, || {
        let replace = |(old, node): (Pod, &usize)| {
            let new = namespace.pod("web", &rig.nodes[(node + 1) % rig.nodes.len()]);
            old.terminate();
            // Fairlead can drain the node before its kube-proxy has heard, and the pod must outlast both.
            if name == "Local" {
                wait_check_fails(rig, &web, *node);
            }
            wait_drained(&old, &requests);
            old.remove();
            new
        };
        old.into_iter().zip(nodes).map(replace).collect::<Vec<_>>()
    });
    assert_eq!(failures.first(), None, "{} of {requests:?} requests failed", failures.len());
    tcp(rig.client(), address).wait_served_by(&new);
}

/// A pod that shuts down gracefully serves until no more requests come.
fn wait_drained(pod: &Pod, requests: &AtomicUsize) {
    let (mut answers, mut since) = (usize::MAX, 0);
    wait_until(&format!("{} gets no more requests", pod.name()), || {
        let now = requests.load(Ordering::Relaxed);
        if pod.backend.answers() != answers {
            (answers, since) = (pod.backend.answers(), now);
        }
        now - since >= 200
    });
}
