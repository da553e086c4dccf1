use lb_core::cluster::Claim;
use lb_core::cluster::Reason::*;
use proptest::prelude::*;

use super::*;

fn ports(port: u16) -> Value {
    json!({"spec": {"ports": [{"port": port}]}})
}

#[test]
fn oldest_service_gets_the_lowest_address_until_the_pool_is_empty() {
    let mut cluster = FakeCluster::new(POOL, "");
    let keys = ["z/first", "a/second", "m/third", "b/fourth"];
    keys.iter().for_each(|key| cluster.apply(key, json!({})));
    let expected = ["198.18.0.200", "198.18.0.201", "198.18.0.202", ""];
    assert_eq!(keys.map(|key| cluster.addresses(key)), expected);
    assert_eq!(cluster.reasons("b/fourth"), [PoolExhausted]);
    assert!(!cluster.state.services["b/fourth"].has_finalizer());

    cluster.apply("a/second", json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
    assert!(cluster.plan().config.service("a/second:80").is_none());
    assert!(cluster.plan().updates.iter().all(|it| !it.assigns()), "its status still names it");
    cluster.apply("a/second", json!({"status": null}));
    assert_eq!(cluster.addresses("b/fourth"), "198.18.0.201");
    assert!(!cluster.state.services["a/second"].has_finalizer());
}

#[test]
fn addresses_in_use_on_the_network_are_passed_over() {
    let file = "services: {name: api, vips: 198.18.0.1, port: 1, backends: 198.18.0.3}";
    let mut cluster = FakeCluster::new("{name: lan, addresses: 198.18.0.0/24}", file);
    cluster.node("node4", "198.18.0.4", json!({}));
    cluster.apply("a/other", json!({"spec": {"loadBalancerClass": "lab.test/other"}}));
    cluster.apply("a/other", having("198.18.0.5"));
    cluster.apply("a/web", json!({}));
    assert_eq!(cluster.addresses("a/web"), "198.18.0.6");
    for taken in 0..=5 {
        cluster.apply("a/asks", json!({"spec": {"loadBalancerIP": format!("198.18.0.{taken}")}}));
        assert_eq!(cluster.reasons("a/asks"), [AddressUnavailable], "{taken}");
        assert_eq!(cluster.addresses("a/asks"), "");
    }
}

#[test]
fn pool_edit_moves_no_address_and_a_new_request_does() {
    let mut cluster = FakeCluster::new(POOL, "");
    cluster.apply("a/web", annotated(json!({"metallb.universe.tf/address-pool": "default"})));
    assert_eq!(cluster.addresses("a/web"), "198.18.0.200");
    let pools =
        "{name: default, addresses: 198.18.0.210, vrrp: 51}, {name: far, addresses: 198.19.0.1}";
    cluster.file = FakeCluster::file(pools, "vrrp: {id: 51}");
    assert_eq!(cluster.addresses("a/web"), "198.18.0.200");
    assert_eq!(cluster.reasons("a/web"), [OutsidePools]);
    assert_eq!(cluster.plan().config.vrrp[0].vips[0].addr(), ip("198.18.0.200"));

    cluster.apply("a/web", annotated(json!({"fairlead/pool": "missing"})));
    assert_eq!(cluster.reasons("a/web"), [NoPool]);
    assert_eq!(cluster.addresses("a/web"), "198.18.0.200");
    cluster.apply("a/web", annotated(json!({"fairlead/pool": "far"})));
    assert_eq!(cluster.addresses("a/web"), "198.19.0.1");
}

#[test]
fn service_that_is_taken_over_keeps_its_address_whatever_it_asks_for() {
    let mut cluster = FakeCluster::new(POOL, "");
    let mut service = having("198.18.0.202");
    merge(&mut service, &json!({"spec": {"loadBalancerIP": "198.18.0.200"}}));
    cluster.apply("a/web", service);
    assert_eq!(cluster.addresses("a/web"), "198.18.0.202");
    assert!(cluster.state.services["a/web"].has_finalizer());
}

#[test]
fn status_cannot_take_a_vip_a_node_or_another_namespaces_address() {
    let mut cluster = FakeCluster::new(POOL, "vrrp: {id: 9, vips: 198.18.0.100}");
    cluster.apply("old/thief", json!({}));
    cluster.apply("new/web", json!({}));
    assert_eq!(cluster.addresses("new/web"), "198.18.0.201");
    for address in ["198.18.0.100", "198.18.0.11", "198.18.0.201", "127.0.0.1", "224.0.0.18"] {
        cluster.apply("old/thief", having(address));
        assert!(cluster.plan().config.service("old/thief:80").is_none(), "{address}");
        assert_eq!(cluster.addresses("old/thief"), "198.18.0.200");
        assert_eq!(cluster.addresses("new/web"), "198.18.0.201");
    }
}

#[test]
fn sharing_needs_one_namespace_one_key_and_no_common_port() {
    let mut cluster = FakeCluster::new("{name: one, addresses: 198.18.0.200}", "");
    for (key, share, port, address) in [
        ("a/first", "key", 80, "198.18.0.200"),
        ("a/second", "key", 81, "198.18.0.200"),
        ("a/same-port", "key", 80, ""),
        ("a/other-key", "other", 82, ""),
        ("b/other-namespace", "key", 83, ""),
    ] {
        cluster.apply(key, ports(port));
        cluster.apply(key, annotated(json!({"metallb.io/allow-shared-ip": share})));
        assert_eq!(cluster.addresses(key), address, "{key}");
    }
    cluster.apply("a/second", ports(80));
    assert_eq!(cluster.reasons("a/second"), [PortConflict]);
    assert!(cluster.service("a/first:80").is_some() && cluster.service("a/second:80").is_none());
}

#[test]
fn second_family_is_given_if_preferred_and_needed_if_required() {
    let both = |policy| json!({"spec": {"ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": policy}});
    let mut cluster = FakeCluster::new("{name: four, addresses: 198.18.0.200/30}", "");
    cluster.apply("a/prefers", both("PreferDualStack"));
    cluster.apply("a/requires", both("RequireDualStack"));
    assert_eq!(
        (cluster.addresses("a/prefers"), cluster.reasons("a/prefers")),
        ("198.18.0.200".into(), vec![])
    );
    assert_eq!(
        (cluster.addresses("a/requires"), cluster.reasons("a/requires")),
        ("".into(), vec![NoPool])
    );
    cluster.file = FakeCluster::file(POOL, "");
    assert_eq!(cluster.addresses("a/prefers"), "2001:db8::200 198.18.0.200");
    assert_eq!(cluster.addresses("a/requires"), "2001:db8::201 198.18.0.201");
}

#[test]
fn pool_serves_only_its_namespaces_and_only_when_asked_without_auto_assign() {
    let pools = "{name: team, addresses: 198.18.0.200/30, namespaces: team}, \
                 {name: manual, addresses: 198.18.0.204/30, auto_assign: false}";
    let mut cluster = FakeCluster::new(pools, "");
    for (key, annotations, address) in [
        ("team/web", json!({}), "198.18.0.200"),
        ("a/plain", json!({}), ""),
        ("a/by-pool", json!({"fairlead/pool": "team"}), ""),
        ("a/by-address", json!({"fairlead/addresses": "198.18.0.201"}), ""),
        ("a/manual", json!({"fairlead/pool": "manual"}), "198.18.0.204"),
        ("a/exact", json!({"fairlead/addresses": " 198.18.0.207 ,"}), "198.18.0.207"),
    ] {
        cluster.apply(key, annotated(annotations));
        assert_eq!(cluster.addresses(key), address, "{key}");
        assert_eq!(cluster.reasons(key).len(), usize::from(address.is_empty()), "{key}");
    }
}

#[test]
fn another_balancers_claim_stands_until_its_service_changes() {
    let mut cluster = FakeCluster::new(POOL, "");
    cluster.apply("a/older", json!({}));
    cluster.apply("a/claimed", json!({}));
    let resource_version = cluster.state.services["a/claimed"].resource_version.clone();
    let claim = Claim { resource_version, addresses: vec![ip("198.18.0.200")] };
    cluster.claims.insert("a/claimed".into(), claim);
    let planned = |it: &FakeCluster| -> Vec<_> {
        it.plan().updates.iter().map(|it| it.addresses[0]).collect()
    };
    assert_eq!(planned(&cluster), [ip("198.18.0.201"), ip("198.18.0.200")]);
    cluster.apply("a/claimed", ports(81));
    assert_eq!(planned(&cluster), [ip("198.18.0.200"), ip("198.18.0.201")]);
}

#[test]
fn finalizer_is_removed_only_by_the_class_that_added_it() {
    let mut cluster = FakeCluster::new(POOL, "");
    let with_class = |it: &mut FakeCluster, class: Option<&str>| {
        it.file.kubernetes.as_mut().unwrap().class = class.map(Into::into);
    };
    with_class(&mut cluster, Some("lab.test/one"));
    cluster.apply("a/web", json!({"spec": {"loadBalancerClass": "lab.test/one"}}));
    assert_eq!(cluster.addresses("a/web"), "198.18.0.200");
    cluster.apply(
        "a/web",
        json!({"spec": {"type": "ClusterIP", "loadBalancerClass": null}, "status": null}),
    );
    for (class, updates) in [(None, 0), (Some("lab.test/two"), 0), (Some("lab.test/one"), 1)] {
        with_class(&mut cluster, class);
        assert_eq!(cluster.plan().updates.len(), updates, "{class:?}");
    }
    cluster.settle();
    assert!(cluster.state.services.is_empty());
}

#[test]
fn request_that_was_met_where_it_stood_moves_nothing_after_a_pool_edit() {
    let mut cluster = FakeCluster::new(POOL, "");
    cluster.apply("a/web", json!({}));
    cluster.settle();
    cluster.apply("a/web", annotated(json!({"fairlead/pool": "default"})));
    cluster.settle();
    cluster.file = FakeCluster::file("{name: default, addresses: 198.18.0.210}", "");
    assert_eq!(cluster.addresses("a/web"), "198.18.0.200");
}

#[test]
fn service_keeps_an_address_that_a_node_or_the_file_comes_to_name() {
    let mut cluster = FakeCluster::new(POOL, "");
    cluster.apply("a/web", json!({}));
    cluster.settle();
    cluster.node("node1", "198.18.0.200", json!({}));
    assert_eq!(cluster.reasons("a/web"), [AddressUnavailable]);
    assert_eq!(cluster.service("a/web:80").unwrap().backends.len(), 2);
    cluster.file = FakeCluster::file(POOL, "services: {name: api, vips: 198.18.0.200, port: 80}");
    assert_eq!((cluster.service("a/web:80"), &*cluster.addresses("a/web")), (None, "198.18.0.200"));
    cluster.file = FakeCluster::file(POOL, "");
    assert_eq!(cluster.service("a/web:80").unwrap().vips, [ip("198.18.0.200")]);
}

#[test]
fn address_that_came_shared_across_namespaces_stays_with_both() {
    let mut cluster = FakeCluster::new(POOL, "");
    for (key, port) in [("a/x", 80), ("b/y", 81)] {
        cluster.apply(key, ports(port));
        cluster.apply(key, annotated(json!({"metallb.io/allow-shared-ip": "key"})));
        cluster.apply(key, having("198.18.0.202"));
    }
    cluster.settle();
    cluster.apply("a/x", annotated(json!({"metallb.io/allow-shared-ip": null})));
    assert_eq!(["a/x", "b/y"].map(|key| cluster.addresses(key)), ["198.18.0.202"; 2]);
}

#[test]
fn external_ip_is_passed_over_only_in_a_pool_of_its_own_namespace() {
    let mut cluster = FakeCluster::new("{name: p, addresses: 198.18.0.200/30, namespaces: a}", "");
    for (key, address) in [("a/old", "198.18.0.200"), ("b/squatter", "198.18.0.201")] {
        cluster.apply(key, json!({"spec": {"type": "ClusterIP", "externalIPs": [address]}}));
    }
    cluster.apply("a/web", json!({}));
    assert_eq!(cluster.addresses("a/web"), "198.18.0.201");
}

fn edits() -> impl Strategy<Value = Value> {
    let names = ["fairlead/pool", "fairlead/addresses", "fairlead/share", "fairlead/forward"];
    let value = "default|key|nat|198\\.18\\.0\\.(11|20[0-3])|\\PC{0,5}";
    prop_oneof![
        (prop::sample::select(names.to_vec()), value)
            .prop_map(|(name, value)| annotated(json!({name: value}))),
        (80..83_u16).prop_map(ports),
    ]
}

proptest! {
    #[test]
    fn no_edit_of_one_service_moves_another_or_gives_it_anothers_address(
        steps in prop::collection::vec(("[ab]/[xyz]", edits()), 1..20),
    ) {
        let mut cluster = FakeCluster::new(POOL, "");
        for (key, edit) in steps {
            let before = cluster.state.services.clone();
            cluster.apply(&key, edit);
            for update in cluster.plan().updates {
                cluster.apply(&update.service.key(), super::super::assigner::patch_for(None, &update));
            }
            cluster.state.records = cluster.plan().records;
            let mut owners = std::collections::HashMap::new();
            for (name, service) in &cluster.state.services {
                let old = before.get(name).filter(|it| *name != key && !it.ingress.is_empty());
                // It may have been waiting for the address that this one has left.
                let asks = service.annotations.contains_key("fairlead/addresses");
                prop_assert!(asks || old.is_none_or(|old| old.ingress == service.ingress));
                for address in &service.ingress {
                    prop_assert_eq!(*owners.entry(address).or_insert(&service.namespace), &service.namespace);
                    prop_assert!(cluster.file.kubernetes.as_ref().unwrap().pools[0].contains(*address));
                }
            }
        }
    }
}
