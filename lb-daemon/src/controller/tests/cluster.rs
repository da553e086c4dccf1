//! A cluster so large that its Services share their nodes.

use serde_json::json;

use super::*;
use crate::sources::kubernetes::tests::FakeCluster;

const NODES: usize = 200;
/// The first 20 have backends of their own.
const SERVICES: usize = 30;

fn large_cluster() -> FakeCluster {
    let mut cluster =
        FakeCluster::new("{name: p, addresses: 198.19.0.1-198.19.0.99}", "bgp: {external: true}");
    cluster.state.nodes.clear();
    (0..NODES)
        .for_each(|n| cluster.node(&format!("n{n}"), &format!("198.18.0.{}", n + 10), json!({})));
    (0..SERVICES).for_each(|n| cluster.apply(&format!("a/s{n}"), json!({})));
    cluster
}

fn config(cluster: &mut FakeCluster) -> Config {
    (*cluster.settle().config).clone()
}

/// How many backends each Service's pool has.
fn pool_sizes(rig: &Rig) -> Vec<usize> {
    let size = |n| rig.backends_at(([198, 19, 0, n], 80).into()).map(|pool| pool.len());
    (1..100).filter_map(size).collect()
}

#[test]
fn shared_nodes_take_no_ids_and_a_failed_one_leaves_every_pool() {
    let mut cluster = large_cluster();
    let mut rig = Rig::serving(config(&mut cluster));
    assert_eq!((rig.ids_in_use(), rig.checks.len(), rig.path_probes.len()), (21 * NODES, NODES, 0));
    assert_eq!(pool_sizes(&rig), [NODES; SERVICES]);

    rig.plans = 0;
    rig.set_check("198.18.0.10", false);
    assert_eq!((pool_sizes(&rig), rig.plans), (vec![NODES - 1; SERVICES], 21));

    cluster.apply("a/new", json!({}));
    rig.plans = 0;
    rig.reload(config(&mut cluster));
    assert_eq!((pool_sizes(&rig), rig.plans), (vec![NODES - 1; SERVICES + 1], 1));

    assert!(!rig.is_withdrawn("198.19.0.30"));
    rig.set_checks(|_| Some(false));
    assert!(rig.is_withdrawn("198.19.0.30"));
}

#[test]
fn service_never_lacks_backends_while_it_begins_or_ceases_to_share() {
    let mut cluster = large_cluster();
    let all = cluster.state.nodes.clone();
    cluster.state.nodes.split_off("n2");
    let mut rig = Rig::serving(config(&mut cluster));
    assert!(rig.reconciler.table.find("nodes:dsr:tcp:hash").is_none());
    rig.maps.observe(|maps| {
        let last = ([198, 19, 0, SERVICES as u8], 80).into();
        assert!(!maps.serving(Protocol::Tcp, last).unwrap().is_empty());
    });
    for (nodes, sharing) in [(all, true), (cluster.state.nodes.clone(), false)] {
        cluster.state.nodes = nodes;
        rig.reload(config(&mut cluster));
        rig.pass_all();
        rig.wait(3);
        assert_eq!(rig.reconciler.table.find("nodes:dsr:tcp:hash").is_some(), sharing);
        assert_eq!(pool_sizes(&rig), [cluster.state.nodes.len(); SERVICES]);
    }
}

#[test]
fn shared_pool_reaches_every_service_after_writes_have_failed() {
    let mut rig = Rig::serving(config(&mut large_cluster()));
    let mut writes = 0;
    rig.maps.fail_when(move |_| {
        writes += 1;
        writes % 5 == 0
    });
    rig.set_check("198.18.0.10", false);
    assert!(!rig.reconciler.problems().is_empty());
    assert!(rig.reconciler.file_is_in_effect(&large_cluster().file));
    rig.maps.fail_when(|_| false);
    rig.wait(1);
    assert_eq!(pool_sizes(&rig), [NODES - 1; SERVICES]);
}
