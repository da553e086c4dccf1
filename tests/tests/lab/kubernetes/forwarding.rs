//! One balancer outside the cluster, on the segment of three nodes that have nothing installed.
//!
//! With `local` and `endpoints`, this restates Kubernetes' own end-to-end tests of load balancers.

use std::thread;

use lb_tests::cluster::{Cluster, Namespace, ProxyMode, Service};
use lb_tests::{Answer, Host, Opening, PATIENCE, Signal};
use serde_json::{Value, json};

use super::rig::{Rig, scenarios};
use super::traffic::{Path, all_saw, answerers, tcp, udp};
use super::{annotated, endpoints, ip, ip_mode, list, local, monitoring, nodes, plain, port};

const CONFIG: &str = "\
interface: eth0
max_flows: 65536
kubernetes:
  kubeconfig: kubeconfig
  pools: [{name: default, addresses: [198.18.0.110-198.18.0.250, '2001:db8::1000/120']}]
";

#[test]
fn services_are_served_from_outside_the_cluster() {
    let cluster =
        Cluster::with_nodes(&[ProxyMode::Nftables, ProxyMode::Iptables, ProxyMode::Nftables]);
    let server = cluster.control_plane.host.v4();
    let mut rig = Rig::outside(cluster, server, &[CONFIG.to_owned()]);
    rig.in_turn(scenarios![monitoring::doctor_finds_no_fault_until_a_right_is_missing]);
    rig.together(scenarios![
        tcp_service_changes_its_type_and_ports,
        udp_service_changes_its_type_and_ports,
        tcp_and_udp_share_a_port_in_both_families,
        traffic_spreads_over_the_nodes,
        only_the_source_ranges_may_connect,
        affinity_can_be_switched_under_policy_cluster,
        affinity_can_be_switched_under_policy_local,
        service_works_without_node_ports_and_then_with_them,
        annotations_choose_nat_and_the_balance,
        header_tells_the_pod_its_client_under_nat_and_proxy,
        clients_on_balancers_and_nodes_and_in_pods_are_served,
        local::pod_sees_the_client_in_both_families,
        local::ipv6_only_service_is_served,
        local::only_nodes_with_endpoints_get_traffic,
        local::nodes_are_weighted_by_their_endpoints,
        local::pod_sees_a_client_in_another_pod,
        local::policy_can_be_switched,
        endpoints::terminating_endpoints_serve_only_when_alone,
        endpoints::udp_flow_follows_its_pod_to_any_node,
        endpoints::rolling_update_under_policy_cluster_fails_no_request,
        endpoints::rolling_update_under_policy_local_fails_no_request,
        endpoints::only_pod_moves_to_another_node_with_no_failed_request,
        monitoring::service_shows_in_status_metrics_and_trace,
    ]);
    rig.in_turn(scenarios![
        client_that_comes_before_kube_proxys_rules_is_served_at_its_next_syn,
        endpoints::node_with_a_new_pod_waits_for_kube_proxy_to_have_it,
        nodes::filter_leaves_out_what_upstream_does,
        nodes::filter_that_leaves_no_node_gets_a_warning,
        nodes::node_whose_primary_address_is_on_another_network_serves,
        nodes::node_whose_kube_proxy_dies_gets_no_traffic,
    ]);
    rig.finish();
}

fn client_that_comes_before_kube_proxys_rules_is_served_at_its_next_syn(
    rig: &mut Rig,
    namespace: &Namespace,
) {
    let pod = namespace.pod("web", &rig.nodes[0]);
    // kube-proxy would refuse the client if it heard of the Service before its endpoints.
    let spec = json!({"type": "ClusterIP", "ipFamilyPolicy": "RequireDualStack"});
    let service = namespace.service("web", &json!({"spec": spec}));
    for address in list(&service.get()["spec"]["clusterIPs"]) {
        let to = (ip(address.as_str().unwrap()), 80);
        rig.nodes.iter().for_each(|node| drop(tcp(&node.host, to).wait_served_by([&pod])));
    }
    rig.nodes.iter().for_each(|node| node.proxy.signal(Signal::SIGSTOP));
    // Addresses that no other scenario has had, so that no node has a rule for them.
    let mut changes = annotated(json!({"fairlead/addresses": "198.18.0.250,2001:db8::10ff"}));
    changes["spec"] = json!({"type": "LoadBalancer"});
    service.patch(&changes);
    service.wait_address();
    rig.wait_nodes_up(&service.port_name(80), &["node1", "node2", "node3"]);
    let (rig, daemon) = (&*rig, &rig.balancers[0]);
    thread::scope(|scope| {
        service.addresses().into_iter().for_each(|address| _ = rig.holder(address));
        let early = service.addresses().into_iter().map(|address| {
            let looped = daemon.status().dropped("looped");
            let client =
                scope.spawn(move || rig.client().connect_within((address, 80), PATIENCE)?.ask());
            daemon.wait_status("a node has sent the SYN back", |it| it.dropped("looped") > looped);
            client
        });
        let early: Vec<_> = early.collect();
        rig.nodes.iter().for_each(|node| node.proxy.signal(Signal::SIGCONT));
        for client in early {
            assert_eq!(client.join().unwrap().unwrap().backend, pod.name());
        }
    });
}

fn node_port(service: &Value) -> Option<u16> {
    service["spec"]["ports"][0]["nodePort"].as_u64().map(|port| port as u16)
}

fn tcp_service_changes_its_type_and_ports(rig: &Rig, namespace: &Namespace) {
    change_type_and_ports(rig, namespace, ("TCP", 20001), |to| tcp(rig.client(), to));
}

fn udp_service_changes_its_type_and_ports(rig: &Rig, namespace: &Namespace) {
    change_type_and_ports(rig, namespace, ("UDP", 20002), |to| udp(rig.client(), to));
}

/// The API server leaves the lowest node ports, such as `free`, to those who ask for them.
fn change_type_and_ports<'a>(
    rig: &Rig,
    namespace: &Namespace,
    (protocol, free): (&str, u16),
    path: impl Fn(std::net::SocketAddr) -> Path<'a>,
) {
    let pods = rig.pods(namespace, "web", &[0]);
    let ports = |number, node_port: Option<u16>| {
        let mut entry = port(protocol, number);
        entry["nodePort"] = json!(node_port);
        json!({"spec": {"ports": [entry]}})
    };
    let spec = json!({"type": "ClusterIP", "ports": [port(protocol, 80)]});
    let web = namespace.service("web", &json!({"spec": spec}));
    let first = node_port(&web.patch(&json!({"spec": {"type": "NodePort"}})));
    web.patch(&json!({"spec": {"type": "LoadBalancer"}}));
    let old = web.wait_address();
    assert_eq!(node_port(&web.get()), first);
    path(old).wait_served_by(&pods);

    web.patch(&ports(80, Some(free)));
    path((rig.nodes[1].host.v4(), free).into()).wait_served_by(&pods);
    path(old).wait_served_by(&pods);

    web.patch(&ports(81, Some(free)));
    let new = (old.ip(), 81).into();
    path(new).wait_served_by(&pods);
    path(old).wait_closed(&pods);
    assert_eq!(web.wait_address(), new);

    pods[0].set_ready(false);
    path(new).wait_refused();
    pods[0].set_ready(true);
    path(new).wait_served_by(&pods);

    web.patch(&json!({"spec": {"type": "ClusterIP"}}));
    web.wait("has no address", |it| Service::addresses_in(it).is_empty());
    rig.wait_service_gone(&(web.port_name(81) + if protocol == "UDP" { "/udp" } else { "" }));
    path(new).wait_closed(&pods);
}

pub fn tcp_and_udp_share_a_port_in_both_families(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pod_on_each_node(namespace, "dns");
    let spec =
        json!({"ipFamilyPolicy": "RequireDualStack", "ports": [port("TCP", 53), port("UDP", 53)]});
    let dns = namespace.service("dns", &json!({"spec": spec}));
    dns.wait_address();
    assert_eq!(dns.addresses().len(), 2);
    for address in dns.addresses() {
        tcp(rig.client(), (address, 53)).wait_served_by(&pods);
        udp(rig.client(), (address, 53)).wait_served_by(&pods);
    }
    rig.wait_service(&format!("{}/udp", dns.port_name(53)), "is UDP", |it| it["protocol"] == "udp");
}

/// MetalLB draws it all to one node. Under policy Cluster the pod sees the node that it came by.
pub fn traffic_spreads_over_the_nodes(rig: &Rig, namespace: &Namespace) {
    let _pods = rig.pods(namespace, "web", &[0]);
    let address = namespace.service("web", &plain()).wait_address();
    tcp(rig.client(), address).wait_round("comes by every node", |round| {
        lb_tests::tally(round.iter().map(|it| it.peer.ip().to_string())).len() == rig.nodes.len()
    });
}

pub fn only_the_source_ranges_may_connect(rig: &Rig, namespace: &Namespace) {
    const ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
    let pods = rig.pods(namespace, "web", &[0]);
    let (near, far) = (&rig.site.neighbour("near", 9), rig.client());
    let only = |host: &Host| format!("{}/32", host.v4());
    let web = namespace.service("web", &json!({"spec": {"loadBalancerSourceRanges": [only(far)]}}));
    let address = web.wait_address();
    // The balancer must be the one to deny: under nat, the nodes cannot tell who the client is.
    let assert_only = |allowed: &Host, denied: &Host| {
        tcp(allowed, address).wait_served_by(&pods);
        let name = web.port_name(80);
        let count = || -> u64 {
            let denied = |daemon| super::rig::service_status(daemon, &name)["denied"].as_u64();
            rig.balancers.iter().filter_map(denied).sum()
        };
        let before = count();
        lb_tests::wait_until("the balancer denies the other", || {
            denied.glance(address).is_err() && count() > before
        });
    };
    assert_only(far, near);
    web.patch(&json!({"spec": {"loadBalancerSourceRanges": [only(near)]}}));
    assert_only(near, far);
    let mut by_annotation = annotated(json!({ANNOTATION: only(far)}));
    by_annotation["spec"] = json!({"loadBalancerSourceRanges": null});
    web.patch(&by_annotation);
    // kube-proxy reads only the field.
    assert_only(far, near);
    web.patch(&annotated(json!({ANNOTATION: null})));
    for client in [near, far] {
        tcp(client, address).wait_served_by(&pods);
    }
}

pub fn affinity_can_be_switched_under_policy_cluster(rig: &Rig, namespace: &Namespace) {
    switch_affinity(rig, namespace, "Cluster");
}

pub fn affinity_can_be_switched_under_policy_local(rig: &Rig, namespace: &Namespace) {
    switch_affinity(rig, namespace, "Local");
}

fn switch_affinity(rig: &Rig, namespace: &Namespace, policy: &str) {
    let pods = rig.pod_on_each_node(namespace, "web");
    let affinity =
        |kind| json!({"spec": {"externalTrafficPolicy": policy, "sessionAffinity": kind}});
    let web = namespace.service("web", &affinity("ClientIP"));
    let path = tcp(rig.client(), web.wait_address());
    let is_sticky = |round: &[Answer]| answerers(round).len() == 1;
    path.wait_round("stays with one pod", is_sticky);
    web.patch(&affinity("None"));
    path.wait_served_by(&pods);
    web.patch(&affinity("ClientIP"));
    path.wait_round("stays with one pod again", is_sticky);
}

pub fn service_works_without_node_ports_and_then_with_them(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[1]);
    let web = namespace.service("web", &json!({"spec": {"allocateLoadBalancerNodePorts": false}}));
    let address = web.wait_address();
    assert_eq!(node_port(&web.get()), None);
    tcp(rig.client(), address).wait_served_by(&pods);
    let changed = web.patch(&json!({"spec": {"allocateLoadBalancerNodePorts": true}}));
    tcp(rig.client(), (rig.nodes[0].host.v4(), node_port(&changed).unwrap())).wait_served_by(&pods);
    tcp(rig.client(), address).wait_served_by(&pods);
    assert_eq!(web.wait_address(), address);
}

pub fn annotations_choose_nat_and_the_balance(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pod_on_each_node(namespace, "web");
    let nat = annotated(json!({"fairlead/forward": "nat", "fairlead/balance": "roundrobin"}));
    let web = namespace.service("web", &nat);
    let address = web.wait_address();
    assert_eq!(ip_mode(&web.get()), "Proxy");
    tcp(rig.client(), address).wait_served_by(&pods);

    let mut moved = port("TCP", 80);
    moved["nodePort"] = 20003.into();
    web.patch(&json!({"spec": {"ports": [moved]}}));
    rig.wait_service(&web.port_name(80), "leads to the new node port", |it| {
        (&it["forward"], &it["balance"]) == (&"nat".into(), &"roundrobin".into())
            && list(&it["backends"]).first().is_some_and(|node| node["port"] == 20003)
    });
    tcp(rig.client(), address).wait_served_by(&pods);

    let mut portless = nat;
    portless["spec"] = json!({"allocateLoadBalancerNodePorts": false});
    namespace.service("portless", &portless).wait_event("NoNodePort");
}

fn header_tells_the_pod_its_client_under_nat_and_proxy(rig: &Rig, namespace: &Namespace) {
    const PORT: u16 = 8443;
    let pods = rig.pod_on_each_node(namespace, "web");
    for pod in &pods {
        pod.backend.serve_opening(PORT, Opening { needs_header: true, speaks_first: false });
    }
    let mut changes = annotated(json!({"fairlead/send-proxy": "v2"}));
    changes["spec"] = json!({"ports": [{"port": 80, "targetPort": PORT}]});
    let web = namespace.service("web", &changes);
    let address = web.wait_address();
    let assert_pods_see_the_client = |mode: &str| {
        rig.wait_service(&web.port_name(80), mode, |it| it["forward"] == mode);
        let answers = tcp(rig.client(), address).wait_served_by(&pods);
        assert!(all_saw(&answers, rig.client()) && answers.iter().all(|it| it.local == address));
        assert_eq!(ip_mode(&web.get()), "Proxy");
    };
    assert_pods_see_the_client("nat");
    web.patch(&annotated(json!({"fairlead/forward": "proxy"})));
    assert_pods_see_the_client("proxy");
}

pub fn clients_on_balancers_and_nodes_and_in_pods_are_served(rig: &Rig, namespace: &Namespace) {
    let client_pods = rig.pod_on_each_node(namespace, "client");
    let pods = rig.pods(namespace, "web", &[1]);
    let services = ["Cluster", "Local"].map(|policy| {
        let spec = json!({"externalTrafficPolicy": policy, "selector": {"app": "web"}});
        namespace.service(&policy.to_lowercase(), &json!({"spec": spec}))
    });
    let hosts = rig.balancers.iter().map(|it| &it.host).chain(rig.nodes.iter().map(|it| &it.host));
    for client in hosts.chain(client_pods.iter().chain(&pods).map(|it| &it.host)) {
        for service in &services {
            tcp(client, service.wait_address()).wait_served_by(&pods);
        }
    }
}
