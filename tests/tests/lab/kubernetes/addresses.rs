//! Which Service gets which address, with three balancers that all could assign it.

use std::collections::BTreeSet;

use lb_tests::cluster::{Cluster, Namespace, ProxyMode, Service, service_object};
use lb_tests::{Family, wait_for, wait_until};
use serde_json::{Value, json};

use super::rig::{Rig, scenarios, service_status};
use super::traffic::{all_saw, tcp};
use super::{annotated, bad_input, has_finalizer, ip, ip_mode, plain, port, stability};

/// Each pool but the last is for the scenarios that name it. `risky` has the address of a node.
pub const CONFIG: &str = "\
interface: eth0
max_flows: 65536
services: [{name: own, vips: [198.18.0.100], port: 80, backends: [198.18.0.10], check: {type: none}}]
vrrp: [{id: 51, vips: [198.18.0.100], interval: 500ms}]
kubernetes:
  kubeconfig: kubeconfig
  pools:
    - {name: team, addresses: [198.18.0.30-198.18.0.33], vrrp: 51, namespaces: [team]}
    - {name: risky, addresses: [198.18.0.11-198.18.0.12], vrrp: 51, auto_assign: false}
    - {name: ordered, addresses: [198.18.0.40-198.18.0.43], vrrp: 51, auto_assign: false}
    - {name: small, addresses: [198.18.0.44], vrrp: 51, auto_assign: false}
    - {name: inner, addresses: [198.18.0.45-198.18.0.47], vrrp: 51, auto_assign: false}
    - {name: by-request, addresses: [198.18.0.50-198.18.0.79, '2001:db8::5000/120'], vrrp: 51, auto_assign: false}
    - {name: default, addresses: [198.18.0.110-198.18.0.250, '2001:db8::1000/120'], vrrp: 51}
";

#[test]
fn services_get_addresses_and_keep_them() {
    let cluster = Cluster::with_nodes(&[ProxyMode::Nftables]);
    let server = cluster.control_plane.host.v4();
    let mut rig = Rig::outside(cluster, server, &[CONFIG; 3].map(str::to_owned));
    rig.together(scenarios![
        service_gets_the_lowest_free_address_and_its_spec_stays,
        service_gets_an_address_of_each_of_its_families,
        address_can_be_requested_in_each_spelling,
        edited_request_moves_the_address,
        pool_serves_only_its_namespaces,
        pending_service_says_why_and_gets_a_freed_address,
        finalizer_follows_the_type_and_lets_deletion_finish,
        service_of_another_class_is_left_alone,
        same_name_with_a_new_uid_is_a_new_service,
        services_share_an_address_even_under_policy_local,
        racing_balancers_never_give_one_address_twice,
        bad_input::forbidden_addresses_are_refused_with_an_event,
        bad_input::forged_status_takes_no_forbidden_address,
        bad_input::sharing_needs_one_namespace_and_key_and_no_common_port,
        bad_input::bad_annotation_gets_an_event_and_no_address,
        bad_input::service_that_gains_a_bad_annotation_is_still_served,
        bad_input::sctp_gets_an_event_and_other_ports_work,
    ]);
    rig.in_turn(scenarios![
        stability::nothing_is_written_at_rest,
        stability::restart_with_no_saved_state_moves_no_address,
        stability::another_balancers_services_are_taken_over_as_they_are,
        stability::pool_edit_moves_no_address,
        stability::reload_cannot_take_a_services_address,
        stability::reload_can_remove_the_section_and_add_it,
        stability::deleted_lease_gives_no_address_twice,
        stability::another_balancer_assigns_when_the_assigner_hangs,
    ]);
    rig.finish();
}

pub fn from_pool(pool: &str) -> Value {
    annotated(json!({"fairlead/pool": pool}))
}

pub fn requesting(addresses: &str) -> Value {
    annotated(json!({"fairlead/addresses": addresses}))
}

fn service_gets_the_lowest_free_address_and_its_spec_stays(rig: &Rig, namespace: &Namespace) {
    let created = rig.api.create(&service_object(&namespace.name, "first", &from_pool("ordered")));
    let first = namespace.existing_service("first");
    assert_eq!(first.wait_address().ip(), ip("198.18.0.40"));
    let assigned = first.get();
    assert_eq!(assigned["spec"], created["spec"]);
    assert_eq!(ip_mode(&assigned), "VIP");
    assert!(has_finalizer(&assigned));
    let event = first.wait_event("AddressAssigned");
    assert_eq!(event["type"], "Normal");
    assert_eq!(event["involvedObject"]["uid"], created["metadata"]["uid"]);
    assert!(event["message"].to_string().contains("198.18.0.40"), "{event}");
    let second = namespace.service("second", &from_pool("ordered"));
    assert_eq!(second.wait_address().ip(), ip("198.18.0.41"));
}

fn service_gets_an_address_of_each_of_its_families(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let families =
        |service: &Service| service.addresses().into_iter().map(Family::of).collect::<Vec<_>>();
    let spec = json!({"ipFamilies": ["IPv6"], "selector": {"app": "web"}});
    let web = namespace.service("web", &json!({"spec": spec}));
    let first = web.wait_address();
    assert_eq!(families(&web), [Family::V6]);
    tcp(rig.client(), first).wait_served_by(&pods);

    web.patch(&json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}));
    web.wait("has two addresses", |it| Service::addresses_in(it).len() == 2);
    assert_eq!((families(&web), web.wait_address()), (vec![Family::V6, Family::V4], first));
    for address in web.addresses() {
        tcp(rig.client(), (address, 80)).wait_served_by(&pods);
    }

    web.patch(&json!({"spec": {"ipFamilyPolicy": "SingleStack"}}));
    web.wait("has only its first address", |it| Service::addresses_in(it) == [first.ip()]);
}

fn address_can_be_requested_in_each_spelling(_: &Rig, namespace: &Namespace) {
    let requests = [
        ("198.18.0.50", requesting("198.18.0.50")),
        ("198.18.0.51", annotated(json!({"metallb.io/loadBalancerIPs": "198.18.0.51"}))),
        ("198.18.0.52", annotated(json!({"metallb.universe.tf/loadBalancerIPs": "198.18.0.52"}))),
        ("198.18.0.53", json!({"spec": {"loadBalancerIP": "198.18.0.53"}})),
    ];
    for (number, (address, request)) in requests.iter().enumerate() {
        let service = namespace.service(&format!("web{number}"), request);
        assert_eq!(service.wait_address().ip(), ip(address));
    }
    let mut both = requesting("198.18.0.54, 2001:db8::5054");
    both["spec"] = json!({"ipFamilyPolicy": "RequireDualStack"});
    let both = namespace.service("both", &both);
    both.wait_address();
    assert_eq!(both.addresses(), [ip("198.18.0.54"), ip("2001:db8::5054")]);
}

/// As upstream switches between an internal and an external load balancer.
fn edited_request_moves_the_address(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &annotated(json!({"metallb.io/address-pool": "inner"})));
    let inner = web.wait_address();
    assert_eq!(inner.ip(), ip("198.18.0.45"));
    tcp(rig.client(), inner).wait_served_by(&pods);

    web.patch(&annotated(json!({"metallb.io/address-pool": "default"})));
    web.wait("is in the other pool", |it| Service::addresses_in(it) >= vec![ip("198.18.0.110")]);
    tcp(rig.client(), web.wait_address()).wait_served_by(&pods);
    wait_until("the old address is given up", || rig.holders(inner.ip()).is_empty());

    let mut fixed = annotated(json!({"metallb.io/address-pool": null}));
    fixed["spec"] = json!({"loadBalancerIP": "198.18.0.47"});
    web.patch(&fixed);
    web.wait("has the address that it names", |it| {
        Service::addresses_in(it) == [ip("198.18.0.47")]
    });
    tcp(rig.client(), web.wait_address()).wait_served_by(&pods);
}

fn pool_serves_only_its_namespaces(rig: &Rig, namespace: &Namespace) {
    assert_eq!(
        rig.namespace("team").service("web", &plain()).wait_address().ip(),
        ip("198.18.0.30")
    );
    assert!(namespace.service("web", &plain()).wait_address().ip() >= ip("198.18.0.110"));
    bad_input::assert_pending(&namespace.service("by-pool", &from_pool("team")), "NoPool");
    let by_address = namespace.service("by-address", &requesting("198.18.0.33"));
    bad_input::assert_pending(&by_address, "AddressUnavailable");
}

fn pending_service_says_why_and_gets_a_freed_address(_: &Rig, namespace: &Namespace) {
    let first = namespace.service("first", &from_pool("small"));
    let address = first.wait_address();
    let second = namespace.service("second", &from_pool("small"));
    bad_input::assert_pending(&second, "PoolExhausted");
    first.delete();
    assert_eq!(second.wait_address(), address);
}

fn finalizer_follows_the_type_and_lets_deletion_finish(rig: &Rig, namespace: &Namespace) {
    const OTHER: &str = "lab.test/other";
    let web = namespace.service("web", &json!({"metadata": {"finalizers": [OTHER]}}));
    let is_released = |it: &Value| {
        it["metadata"]["finalizers"] == json!([OTHER]) && Service::addresses_in(it).is_empty()
    };
    web.wait("has the finalizer", has_finalizer);
    web.patch(&json!({"spec": {"type": "ClusterIP"}}));
    web.wait("is released", is_released);
    web.patch(&json!({"spec": {"type": "LoadBalancer"}}));
    web.wait("has the finalizer again", has_finalizer);
    rig.wait_service(&web.port_name(80), "is there", |_| true);

    web.delete();
    web.wait("is released for deletion", is_released);
    rig.wait_service_gone(&web.port_name(80));
    web.patch(&json!({"metadata": {"finalizers": null}}));
    assert!(!web.exists());
}

fn service_of_another_class_is_left_alone(rig: &Rig, namespace: &Namespace) {
    assert_left_alone(
        rig,
        namespace,
        &json!({"spec": {"loadBalancerClass": "lab.test/other"}}),
        &plain(),
    );
}

/// A Service made of `theirs` is never touched, where a later one made of `ours` is served.
pub fn assert_left_alone(rig: &Rig, namespace: &Namespace, theirs: &Value, ours: &Value) {
    let theirs = namespace.service("theirs", theirs);
    let before = theirs.get();
    let ours = namespace.service("ours", ours);
    rig.wait_service(&ours.port_name(80), "is there", |_| true);
    ours.wait_event("AddressAssigned");
    assert_eq!((theirs.get(), theirs.events()), (before, Vec::new()));
    assert!(service_status(&rig.balancers[0], &theirs.port_name(80)).is_null());
}

fn same_name_with_a_new_uid_is_a_new_service(rig: &Rig, namespace: &Namespace) {
    let old = namespace.service("web", &requesting("198.18.0.55"));
    old.wait_address();
    old.delete();
    wait_until("the Service is gone", || !old.exists());
    let new = namespace.service("web", &plain());
    let address = new.wait_address().ip();
    assert!(address >= ip("198.18.0.110"), "it inherited {address}");
    rig.wait_service(&new.port_name(80), "has the new address", |it| {
        it["vips"] == json!([address])
    });
}

/// MetalLB allows that only if both select the same pods.
fn services_share_an_address_even_under_policy_local(rig: &Rig, namespace: &Namespace) {
    let sharer = |name: &str, key: &str, number| {
        let mut service = annotated(json!({key: "ours"}));
        service["spec"] = json!({"externalTrafficPolicy": "Local", "ports": [port("TCP", number)]});
        (rig.pods(namespace, name, &[0]), namespace.service(name, &service))
    };
    let (web_pods, web) = sharer("web", "fairlead/share", 80);
    let (mail_pods, mail) = sharer("mail", "metallb.io/allow-shared-ip", 25);
    let shared = web.wait_address().ip();
    assert_eq!(mail.wait_address().ip(), shared);
    assert!(all_saw(&tcp(rig.client(), (shared, 80)).wait_served_by(&web_pods), rig.client()));
    tcp(rig.client(), (shared, 25)).wait_served_by(&mail_pods);

    web.delete();
    rig.wait_service_gone(&web.port_name(80));
    assert_eq!(mail.addresses(), [shared]);
    assert_eq!(rig.client().ask((shared, 25)).unwrap().backend, mail_pods[0].name());
}

fn racing_balancers_never_give_one_address_twice(rig: &Rig, namespace: &Namespace) {
    assert_distinct_addresses(rig, namespace, 40, || ());
}

/// Creates `count` Services at once, calls `meanwhile`, and sees that each gets its own address.
pub fn assert_distinct_addresses(
    rig: &Rig,
    namespace: &Namespace,
    count: usize,
    meanwhile: impl FnOnce(),
) {
    let object = |number| service_object(&namespace.name, &format!("web{number}"), &plain());
    rig.api.create_all(&(0..count).map(object).collect::<Vec<_>>());
    meanwhile();
    let addresses = wait_for("every Service has an address", || {
        let services = rig.api.list(&format!("/api/v1/namespaces/{}/services", namespace.name));
        let addresses: Vec<_> = services.iter().flat_map(Service::addresses_in).collect();
        (addresses.len() == count).then_some(addresses)
    });
    assert_eq!(addresses.iter().collect::<BTreeSet<_>>().len(), count, "{addresses:?}");
}
