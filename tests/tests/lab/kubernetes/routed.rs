//! Two balancers that announce a pool by BGP, for nodes on another segment.

use lb_tests::cluster::{Cluster, Namespace, ProxyMode, helm_template};
use lb_tests::{Process, Signal, wait_equal};
use serde_json::json;

use super::failover::{Served, assert_survive};
use super::rig::{Rig, scenarios};
use super::traffic::{all_saw, tcp};
use super::{SYNC, addresses, endpoints, forwarding, ip, ip_mode, local, plain, policy};
use crate::ha::peers::{Bird, paths};

const CLASS: &str = "lab.test/fairlead";
const POOL: &str = "{name: default, addresses: [198.18.9.0/26, '2001:db8:9::100/120']}";

fn config(class: &str) -> String {
    format!(
        "interface: eth0\nmax_flows: 65536\n{SYNC}\n\
         bgp: {{asn: 64512, neighbors: [{{address: 198.18.0.1}}, {{address: '2001:db8::1'}}]}}\n\
         kubernetes: {{kubeconfig: kubeconfig, {class} pools: [{POOL}]}}\n"
    )
}

/// Runs the chart's receiver on every node, with its own rights.
fn start_receivers(cluster: &Cluster) -> Vec<Process> {
    let objects = helm_template(&format!("{{pools: [{POOL}], receiver: {{enabled: true}}}}"));
    let config = objects.iter().find_map(|it| it["data"]["fairlead.yaml"].as_str()).unwrap();
    let mut own = objects.clone();
    own.retain(|it| it["metadata"]["name"] == "fairlead-receiver");
    cluster.install(&own);
    let daemon_set = own.iter().find(|it| it["kind"] == "DaemonSet").unwrap();
    cluster
        .nodes
        .iter()
        .map(|node| cluster.spawn_receiver_in_pod(node, daemon_set, config))
        .collect()
}

#[test]
fn routed_pool_reaches_nodes_on_another_segment() {
    let mut cluster = Cluster::new();
    cluster.add_routed_node(ProxyMode::Nftables);
    cluster.add_routed_node(ProxyMode::Iptables);
    cluster.wait_nodes();
    let router = &cluster.site.router;
    let session = |neighbor: &str| {
        let family = if neighbor.contains(':') { "ipv6" } else { "ipv4" };
        router.sysctl(&format!("net.{family}.fib_multipath_hash_policy"), "1");
        format!(
            "protocol bgp {{ local as 65000; neighbor {neighbor} as 64512; passive; \
             error wait time 1, 1; {family} {{ import all; export none; }}; }}\n"
        )
    };
    let sessions = ["198.18.0.2", "198.18.0.3", "2001:db8::2", "2001:db8::3"].map(session);
    let _bird = Bird::start(router, &sessions.concat());
    let server = cluster.control_plane.host.v4();
    let mut rig = Rig::outside(cluster, server, &[config(""), config("")]);
    rig.together(scenarios![
        nat_is_chosen_and_needs_nothing_on_the_nodes,
        route_is_withdrawn_with_its_service,
        forwarding::tcp_and_udp_share_a_port_in_both_families,
        forwarding::only_the_source_ranges_may_connect,
        endpoints::rolling_update_under_policy_cluster_fails_no_request,
    ]);
    let _receivers = start_receivers(&rig);
    rig.together(scenarios![
        local::pod_sees_the_client_in_both_families,
        local::nodes_are_weighted_by_their_endpoints,
        endpoints::only_pod_moves_to_another_node_with_no_failed_request,
        forwarding::service_works_without_node_ports_and_then_with_them,
    ]);
    rig.in_turn(scenarios![
        connections_survive_a_change_of_paths,
        receiver_follows_an_address_outside_the_pools,
        nodes_on_and_off_the_segment_share_a_service,
        balancer_with_a_class_serves_only_that_class,
    ]);
    rig.finish();
}

#[track_caller]
fn wait_paths(rig: &Rig, address: std::net::IpAddr, count: usize) {
    wait_equal(&format!("the router has its paths to {address}"), || {
        (paths(&rig.site.router, address), count)
    });
}

fn nat_is_chosen_and_needs_nothing_on_the_nodes(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pod_on_each_node(namespace, "web");
    let web = namespace.service("web", &plain());
    let address = web.wait_address();
    assert_eq!(ip_mode(&web.get()), "Proxy");
    rig.wait_service(&web.port_name(80), "is under nat", |it| it["forward"] == "nat");
    wait_paths(rig, address.ip(), 2);
    // With ipMode Proxy, even a pod's packets go by the balancer.
    for client in
        [rig.client(), &namespace.pod("client", &rig.nodes[0]).host, &rig.balancers[0].host]
    {
        tcp(client, address).wait_served_by(&pods);
    }
}

fn route_is_withdrawn_with_its_service(rig: &Rig, namespace: &Namespace) {
    let web = namespace.service("web", &addresses::requesting("198.18.9.60"));
    let address = web.wait_address().ip();
    wait_paths(rig, address, 2);
    web.delete();
    wait_paths(rig, address, 0);
}

/// The router hashes each connection anew, which resets MetalLB's.
fn connections_survive_a_change_of_paths(rig: &mut Rig, namespace: &Namespace) {
    rig.wait_peers_synced();
    let web = Served::new(rig, namespace, plain());
    let trace = rig.balancers[0].trace("tcp", (rig.client().v4(), 40000).into(), web.address);
    assert_eq!(trace["forward"], "ipip", "{trace}");
    wait_paths(rig, web.address.ip(), 2);
    let mut held = web.hold(rig, 60);
    assert_survive(&mut held, || {
        assert!(rig.balancers[0].stop().success());
        wait_paths(rig, web.address.ip(), 1);
    });
    assert_survive(&mut held, || {
        rig.balancers[0].restart(Signal::SIGTERM);
        wait_paths(rig, web.address.ip(), 2);
    });
}

fn receiver_follows_an_address_outside_the_pools(rig: &mut Rig, namespace: &Namespace) {
    let pods = rig.pod_on_each_node(namespace, "web");
    rig.stop_balancers();
    namespace.service("web", &policy("Local")).set_addresses(&[ip("198.18.8.1")]);
    rig.start_balancers();
    let answers = tcp(rig.client(), (ip("198.18.8.1"), 80)).wait_served_by(&pods);
    assert!(all_saw(&answers, rig.client()), "{answers:?}");
}

/// The new node has no receiver, so it must get no tunnel.
fn nodes_on_and_off_the_segment_share_a_service(rig: &mut Rig, namespace: &Namespace) {
    rig.cluster.add_node(ProxyMode::Nftables);
    let pods = rig.pod_on_each_node(namespace, "web");
    let address = namespace.service("web", &policy("Local")).wait_address();
    let answers = tcp(rig.client(), address).wait_served_by(&pods);
    assert!(all_saw(&answers, rig.client()), "{answers:?}");
}

fn balancer_with_a_class_serves_only_that_class(rig: &mut Rig, namespace: &Namespace) {
    let before = rig.assignments();
    rig.stop_balancers();
    rig.balancers.iter().for_each(|it| it.write_config(&config(&format!("class: {CLASS},"))));
    rig.start_balancers();
    let ours = json!({"spec": {"loadBalancerClass": CLASS}});
    addresses::assert_left_alone(rig, namespace, &plain(), &ours);
    // The Services with no class are now another balancer's, and so are their addresses.
    let mut after = rig.assignments();
    let given = after.remove(&format!("{}/ours", namespace.name)).unwrap();
    assert_eq!(after, before);
    assert!(!before.values().any(|it| it.contains(&given[0])), "{given:?} was given twice");
}
