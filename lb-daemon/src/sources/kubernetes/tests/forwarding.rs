use std::time::Duration;

use lb_core::cluster::Reason::*;
use lb_core::model::{Balance, Forward, Location};

use super::*;

fn names(service: &Service) -> Vec<&str> {
    service.backends.iter().map(|backend| backend.name.as_str()).collect()
}

fn local() -> Value {
    json!({"spec": {"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}})
}

/// Each endpoint is its node and its conditions.
fn set_endpoints(cluster: &mut FakeCluster, endpoints: &[(&str, Value)]) {
    let endpoint =
        |(node, it): &(_, _)| json!({"addresses": [], "nodeName": node, "conditions": it});
    let slice = |family| {
        let slice = json!({
            "metadata": {"namespace": "a", "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": family,
            "endpoints": endpoints.iter().map(endpoint).collect::<Value>(),
        });
        convert::slice(serde_json::from_value(slice).unwrap()).unwrap()
    };
    let sums = convert::add_up(&[&slice("IPv4"), &slice("IPv6")]);
    cluster.state.endpoints.insert("a/web".into(), sums.into());
}

#[test]
fn local_nodes_weigh_as_their_endpoints_and_terminating_ones_are_backups() {
    let mut cluster = FakeCluster::new(POOL, "");
    cluster.apply("a/web", local());
    let terminating = json!({"ready": false, "terminating": true});
    set_endpoints(
        &mut cluster,
        &[
            ("node1", json!({})),
            ("node1", json!({"ready": true})),
            ("node1", terminating.clone()),
            ("node2", terminating),
            ("node3", json!({"ready": false})),
            ("node3", json!({"ready": false, "serving": false, "terminating": true})),
            ("unknown", json!({})),
        ],
    );
    let service = cluster.service("a/web:80").unwrap();
    let found: Vec<_> = service
        .backends
        .iter()
        .map(|it| (&*it.name, it.weight, it.backup, it.check_port))
        .collect();
    assert_eq!(found, [("node1", 2, false, None), ("node2", 1, true, Some(10256))]);
    assert_eq!((service.check.port, service.check.rise), (Some(31000), 1));
}

#[test]
fn local_check_falls_back_to_the_primary_address_of_the_services_family() {
    let addresses = ["198.18.5.11", "198.18.0.11", "2001:db8::11"]
        .map(|address| json!({"type": "InternalIP", "address": address}));
    for (family, primary) in [("IPv4", "198.18.5.11"), ("IPv6", "2001:db8::11")] {
        let mut cluster = FakeCluster::new(POOL, "");
        cluster.node("node1", "", json!({"status": {"addresses": addresses}}));
        cluster.apply("a/web", json!({"spec": {"ipFamilies": [family]}}));
        cluster.apply("a/web", local());
        set_endpoints(&mut cluster, &[("node1", json!({}))]);
        let node = cluster.service("a/web:80").unwrap().backends.remove(0);
        assert_eq!(node.location, Location::Address(ip("198.18.0.11")));
        assert_eq!(node.check_fallback, Some(ip(primary)));
    }
}

#[test]
fn node_filter_leaves_out_the_deleted_the_tainted_and_the_labelled() {
    let label = |value| json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}});
    let mut cluster = FakeCluster::new(POOL, "");
    cluster.apply("a/web", json!({}));
    cluster.node(
        "node1",
        "198.18.0.11",
        json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
    );
    cluster.node("node2", "198.18.0.12", json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}}));
    cluster.node("node3", "198.18.0.13", label("false"));
    assert_eq!(names(&cluster.service("a/web:80").unwrap()), ["node3"]);
    cluster.node("node3", "198.18.0.13", label(""));
    assert_eq!(cluster.reasons("a/web"), [NoNodes]);
    assert_eq!(cluster.addresses("a/web"), "198.18.0.200");
}

#[test]
fn mode_follows_from_where_the_nodes_are() {
    let mut cluster = FakeCluster::new("{name: p, addresses: 198.18.0.200/29}", "");
    cluster.apply("a/web", json!({}));
    cluster.apply("a/local", local());
    let modes = |cluster: &mut FakeCluster, name| {
        let service = cluster.service(name).unwrap();
        let mode = |it: &lb_core::model::Backend| (it.forward.unwrap_or(service.forward), it.port);
        service.backends.iter().map(mode).collect::<Vec<_>>()
    };
    cluster.state.nodes.remove("node3");
    cluster.node("node2", "198.18.2.12", json!({}));
    assert_eq!(modes(&mut cluster, "a/web:80"), [(Forward::Dsr, None), (Forward::Ipip, None)]);
    cluster.state.nodes.remove("node1");
    assert_eq!(modes(&mut cluster, "a/web:80"), [(Forward::Ipip, None)], "a choice stands");
    cluster.apply("a/new", json!({}));
    assert_eq!(modes(&mut cluster, "a/new:80"), [(Forward::Nat, Some(30080))]);
    for (changes, mode) in [
        (local(), Forward::Dsr),
        (annotated(json!({"fairlead/forward": "nat"})), Forward::Nat),
        (annotated(json!({"fairlead/forward": null})), Forward::Dsr),
        (json!({"spec": {"externalTrafficPolicy": "Cluster"}}), Forward::Nat),
    ] {
        cluster.apply("a/web", changes);
        assert_eq!(cluster.service("a/web:80").unwrap().forward, mode);
    }
    cluster.apply("a/portless", json!({"spec": {"ports": [{"port": 80}]}}));
    assert_eq!(modes(&mut cluster, "a/portless:80"), [(Forward::Ipip, None)]);
    let is_proxied = |key| cluster.state.services[key].is_proxied;
    assert_eq!(["a/web", "a/local", "a/portless"].map(is_proxied), [true, false, false]);
}

#[test]
fn defaults_apply_unless_the_service_says_otherwise() {
    let defaults = "defaults: {forward: gue, balance: leastconn, allow: 198.18.1.0/24, min_backends: 2, \
                    check: {type: https, path: /readyz, interval: 7s}}\nvrrp: {id: 51}";
    let mut cluster = FakeCluster::new("{name: p, addresses: 198.18.0.200/30, vrrp: 51}", defaults);
    cluster.apply("a/web", json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}}));
    let service = cluster.service("a/web:53/udp").unwrap();
    assert_eq!((service.forward, service.balance), (Forward::Gue, Balance::LeastConn));
    assert_eq!(service.allow, Some(vec!["198.18.1.0/24".parse().unwrap()]));
    assert_eq!((&*service.check.path, service.check.interval.as_secs()), ("/healthz", 7));
    assert_eq!(service.idle_timeout, Duration::from_secs(60));
    assert_eq!(service.min_backends, Some(0), "one Service must not move its group");

    cluster.apply("a/web", annotated(json!({"fairlead/forward": "DSR"})));
    cluster.apply("a/web", json!({"spec": {"sessionAffinity": "ClientIP", "loadBalancerSourceRanges": [" 198.18.2.5/24"]}}));
    let service = cluster.service("a/web:53/udp").unwrap();
    assert_eq!((service.forward, service.balance), (Forward::Dsr, Balance::Source));
    assert_eq!(service.allow, Some(vec!["198.18.2.0/24".parse().unwrap()]));
}

#[test]
fn header_and_proxy_take_a_services_tcp_ports_by_their_node_ports() {
    use lb_core::model::SendProxy::{V1, V2};
    let mut cluster = FakeCluster::new(POOL, "defaults: {send_proxy: v1}");
    let ports = json!([{"port": 80, "nodePort": 30080}, {"port": 53, "protocol": "UDP", "nodePort": 30053}]);
    cluster.apply("a/web", json!({"spec": {"ports": ports}}));
    for (header, forward, tcp, udp) in [
        (None, None, (Forward::Nat, Some(V1)), Forward::Nat),
        (Some("off"), None, (Forward::Dsr, None), Forward::Dsr),
        (Some("V2"), None, (Forward::Nat, Some(V2)), Forward::Nat),
        (Some("v2"), Some("proxy"), (Forward::Proxy, Some(V2)), Forward::Nat),
        (None, Some("gue"), (Forward::Gue, None), Forward::Gue),
    ] {
        cluster.apply(
            "a/web",
            annotated(json!({"fairlead/send-proxy": header, "fairlead/forward": forward})),
        );
        let modes = ["a/web:80", "a/web:53/udp"]
            .map(|name| cluster.service(name).map(|it| (it.forward, it.send_proxy)).unwrap());
        assert_eq!((modes, cluster.reasons("a/web")), ([tcp, (udp, None)], vec![]));
        assert_eq!(cluster.state.services["a/web"].is_proxied, !udp.is_direct());
    }
    cluster.apply("a/web", annotated(json!({"fairlead/send-proxy": "v2"})));
    assert_eq!(cluster.reasons("a/web"), [InvalidAnnotation]);
    let mut allow = |name| cluster.service(name).unwrap().allow;
    assert_eq!([allow("a/web:80"), allow("a/web:53/udp")], [Some(vec![]), None]);
}

#[test]
fn service_with_no_node_ports_for_its_header_lets_nobody_in_and_udp_needs_none() {
    let mut cluster = FakeCluster::new(POOL, "defaults: {send_proxy: v1}");
    cluster.apply("a/web", json!({"spec": {"ports": [{"port": 80}]}}));
    assert_eq!(cluster.service("a/web:80").unwrap().allow, Some(vec![]));
    let ports = json!([{"port": 53, "protocol": "UDP", "nodePort": 30053}]);
    cluster.apply("a/dns", json!({"spec": {"ports": ports}}));
    assert_eq!(cluster.service("a/dns:53/udp").unwrap().forward, Forward::Dsr);
}

#[test]
fn bad_annotation_gets_no_address_and_takes_none_away() {
    let ranges = "service.beta.kubernetes.io/load-balancer-source-ranges";
    for (name, value) in [
        ("fairlead/forward", "tunnel"),
        ("fairlead/balance", "a\nb"),
        ("fairlead/pol", "default"),
        ("fairlead/send-proxy", "v3"),
        ("fairlead/addresses", "198.18.0.201,198.18.0.202"),
        ("fairlead/addresses", "2001:db8::200"),
        ("metallb.io/loadBalancerIPs", "none"),
        (ranges, "everyone"),
    ] {
        let mut cluster = FakeCluster::new(POOL, "");
        cluster.apply("a/old", json!({}));
        cluster.settle();
        for (key, address) in [("a/old", "198.18.0.200"), ("a/new", "")] {
            cluster.apply(key, annotated(json!({name: value})));
            assert_eq!(
                (&*cluster.addresses(key), cluster.reasons(key)),
                (address, vec![InvalidAnnotation]),
                "{name}"
            );
        }
        assert!(!cluster.plan().warnings[0].problem.message.contains('\n'));
        let is_closed = [ranges, "fairlead/send-proxy"].contains(&name);
        assert_eq!(cluster.service("a/old:80").unwrap().allow, is_closed.then(Vec::new));
    }
}

#[test]
fn under_nat_services_past_the_limit_of_backends_get_an_event_and_older_ones_go_on() {
    let mut cluster =
        FakeCluster::new("{name: p, addresses: 198.19.0.0/16}", "defaults: {forward: nat}");
    (20..60).for_each(|n| cluster.node(&format!("node{n}"), &format!("198.18.0.{n}"), json!({})));
    (0..940).for_each(|n| cluster.apply(&format!("a/s{n}"), json!({})));
    let plan = cluster.settle();
    assert!(plan.config.services.iter().all(|service| service.backends.len() == 32));
    let refused: Vec<_> =
        plan.warnings.iter().map(|it| (&*it.service.name, it.problem.reason)).collect();
    assert_eq!(refused, ["s937", "s938", "s939"].map(|name| (name, LimitReached)));
}

#[test]
fn group_with_only_a_pool_knows_its_peer_while_their_pools_differ() {
    use lb_proto::vrrp::packet::{Advertisement, accept};
    let group = |range, services| {
        let pool = format!("{{name: p, addresses: {range}, vrrp: 51}}");
        let mut cluster = FakeCluster::new(&pool, "vrrp: {id: 51, interval: 100ms}");
        (0..services)
            .for_each(|n| cluster.apply(&format!("a/s{n}"), having(&format!("198.19.1.{n}"))));
        cluster.settle().config.vrrp[0].clone()
    };
    let is_heard = |from: &lb_core::model::VrrpGroup, by| {
        let header = lb_proto::ip::IpHeader {
            source: ip("198.18.0.3"),
            destination: ip("224.0.0.18"),
            ttl: 255,
        };
        let advert = Advertisement::of(from, 100, from.interval);
        accept(by, &advert.encode(header.source, header.destination), header).is_ok()
    };
    let [small, large, other] =
        [("198.19.1.0/24", 200), ("198.19.0.0/16", 200), ("198.18.9.0/24", 0)]
            .map(|(range, services)| group(range, services));
    assert!(is_heard(&small, &large) && is_heard(&large, &small));
    assert!(!is_heard(&other, &small) && !is_heard(&small, &other));
}

#[test]
fn huge_service_takes_no_room_from_a_newer_one() {
    let mut cluster = FakeCluster::new(POOL, "defaults: {forward: nat}");
    (20..60).for_each(|n| cluster.node(&format!("node{n}"), &format!("198.18.0.{n}"), json!({})));
    let ports: Value = (1..=25_000).map(|port| json!({"port": port, "nodePort": port})).collect();
    cluster.apply("a/huge", json!({"spec": {"ports": ports}}));
    cluster.apply("b/web", json!({}));
    assert_eq!(cluster.reasons("a/huge"), [LimitReached]);
    assert!(cluster.service("a/huge:1").is_some() && cluster.service("b/web:80").is_some());
}
