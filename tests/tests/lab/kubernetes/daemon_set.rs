//! A balancer on every node, beside kube-proxy, as the Helm chart runs it.

use lb_tests::Signal;
use lb_tests::cluster::{Cluster, Namespace, Node, ProxyMode, helm_template};
use serde_json::Value;

use super::failover::{Served, assert_survive};
use super::rig::{Rig, scenarios};
use super::traffic::tcp;
use super::{endpoints, forwarding, local, plain, stability};

/// A busy machine can miss three of the chart's own adverts, which are five times as frequent.
const VALUES: &str = "
createNamespace: true
pools: [{name: default, addresses: [198.18.0.110-198.18.0.250, '2001:db8::1000/120']}]
vrrp: {interval: 500ms}
sync: {existingSecret: fairlead-sync}
config: {max_flows: 65536}
";

#[test]
fn nodes_balance_beside_kube_proxy_in_nftables_mode() {
    run(ProxyMode::Nftables);
}

#[test]
fn nodes_balance_beside_kube_proxy_in_iptables_mode() {
    run(ProxyMode::Iptables);
}

fn run(mode: ProxyMode) {
    let (cluster, objects) = (Cluster::with_nodes(&[mode; 3]), helm_template(VALUES));
    // A webhook would keep a new cluster from getting its first pool.
    let kinds = objects.iter().map(|it| it["kind"].to_string()).collect::<String>();
    assert!(!kinds.contains("Webhook") && !kinds.contains("CustomResource"), "{kinds}");
    cluster.install(&objects);
    let of_kind = |kind| objects.iter().find(|it| it["kind"] == kind).unwrap();
    let config = of_kind("ConfigMap")["data"]["fairlead.yaml"].as_str().unwrap();
    let container = &of_kind("DaemonSet")["spec"]["template"]["spec"]["containers"][0];
    let start = |node: &Node| {
        node.host.write("sync.key", "at-least-sixteen-characters");
        cluster.spawn_in_pod(node, of_kind("DaemonSet"), config)
    };
    let balancers = cluster.nodes.iter().map(start).collect();
    let mut rig = Rig::new(cluster, balancers);
    rig.wait_peers_synced();
    rig.nodes.iter().for_each(|node| assert_probes_pass(container, node));

    rig.together(scenarios![
        forwarding::traffic_spreads_over_the_nodes,
        forwarding::tcp_and_udp_share_a_port_in_both_families,
        forwarding::only_the_source_ranges_may_connect,
        forwarding::affinity_can_be_switched_under_policy_cluster,
        forwarding::service_works_without_node_ports_and_then_with_them,
        forwarding::annotations_choose_nat_and_the_balance,
        forwarding::clients_on_balancers_and_nodes_and_in_pods_are_served,
        local::pod_sees_the_client_in_both_families,
        local::ipv6_only_service_is_served,
        local::only_nodes_with_endpoints_get_traffic,
        local::nodes_are_weighted_by_their_endpoints,
        local::pod_sees_a_client_in_another_pod,
        endpoints::rolling_update_under_policy_cluster_fails_no_request,
        endpoints::rolling_update_under_policy_local_fails_no_request,
        endpoints::only_pod_moves_to_another_node_with_no_failed_request,
    ]);
    rig.in_turn(scenarios![
        stability::nothing_is_written_at_rest,
        connections_survive_a_rollout_of_the_balancers,
        lost_master_takes_only_its_own_pods_connections,
    ]);
    rig.finish();
}

fn assert_probes_pass(container: &Value, node: &Node) {
    for probe in ["livenessProbe", "readinessProbe"].map(|name| &container[name]["httpGet"]) {
        let to =
            (super::ip(probe["host"].as_str().unwrap()), probe["port"].as_u64().unwrap() as u16);
        let reply =
            node.host.connect(to).unwrap().request("GET", probe["path"].as_str().unwrap(), &[]);
        assert_eq!(reply.unwrap().0, 200, "{probe}");
    }
}

fn connections_survive_a_rollout_of_the_balancers(rig: &mut Rig, namespace: &Namespace) {
    let web = Served::new(rig, namespace, plain());
    let mut held = web.hold(rig, 30);
    assert_survive(&mut held, || {
        for number in 0..rig.balancers.len() {
            rig.balancers[number].restart(Signal::SIGTERM);
            rig.wait_peers_synced();
        }
    });
    tcp(rig.client(), web.address).wait_served_by(&web.pods);
}

fn lost_master_takes_only_its_own_pods_connections(rig: &mut Rig, namespace: &Namespace) {
    let web = Served::new(rig, namespace, plain());
    let master = rig.holder(web.address.ip());
    let mut held = web.hold(rig, 60);
    let lost = held.take(web.pods[master].name());
    assert_eq!((lost.count(), held.count()), (20, 40));
    rig.site.lan.cut(&rig.nodes[master].host);
    assert_eq!(held.survivors(), 40);
    assert_ne!(rig.holder(web.address.ip()), master);
}
