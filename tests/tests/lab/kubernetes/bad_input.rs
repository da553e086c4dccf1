//! Services that ask for what they cannot have. They run beside the sound ones of `addresses`.

use lb_tests::cluster::{Namespace, Service};
use serde_json::json;

use super::addresses::{from_pool, requesting};
use super::rig::{Rig, service_status, status};
use super::traffic::tcp;
use super::{annotated, ip, list, plain, port};

#[track_caller]
pub fn assert_pending(service: &Service, reason: &str) {
    assert_eq!(service.wait_event(reason)["type"], "Warning");
    assert!(service.addresses().is_empty(), "{} got {:?}", service.name, service.addresses());
}

pub fn forbidden_addresses_are_refused_with_an_event(rig: &Rig, namespace: &Namespace) {
    rig.namespace("owner").service("web", &requesting("198.18.0.60")).wait_address();
    for (name, address) in [
        ("outside-the-pools", "198.18.0.99"),
        ("vip-of-the-file", "198.18.0.100"),
        ("node", "198.18.0.11"),
        ("of-another-namespace", "198.18.0.60"),
    ] {
        assert_pending(&namespace.service(name, &requesting(address)), "AddressUnavailable");
    }
    assert_pending(&namespace.service("unknown-pool", &from_pool("missing")), "NoPool");
    let beside_a_node = namespace.service("beside-a-node", &from_pool("risky"));
    assert_eq!(beside_a_node.wait_address().ip(), ip("198.18.0.12"));
}

/// An address in the status is otherwise kept, whoever wrote it.
pub fn forged_status_takes_no_forbidden_address(rig: &Rig, namespace: &Namespace) {
    let owner = rig.namespace("earlier-owner").service("web", &requesting("198.18.0.61"));
    let owned = owner.wait_address().ip();
    for (name, address) in
        [("vip", ip("198.18.0.100")), ("node", ip("198.18.0.11")), ("owned", owned)]
    {
        let mut changes = from_pool("missing");
        changes["spec"] = json!({"ports": [port("TCP", 81)]});
        let forger = namespace.service(name, &changes);
        forger.wait_event("NoPool");
        forger.set_addresses(&[address]);
        forger.wait("has lost the address", |it| !Service::addresses_in(it).contains(&address));
        assert!(service_status(&rig.balancers[0], &forger.port_name(81)).is_null());
    }
    assert_eq!(owner.addresses(), [owned]);
    assert_eq!(rig.holders(ip("198.18.0.11")), [0; 0]);
}

pub fn sharing_needs_one_namespace_and_key_and_no_common_port(rig: &Rig, namespace: &Namespace) {
    let sharer = |key: &str, number| {
        let mut service =
            annotated(json!({"fairlead/share": key, "fairlead/addresses": "198.18.0.62"}));
        service["spec"] = json!({"ports": [port("TCP", number)]});
        service
    };
    let first = namespace.service("first", &sharer("ours", 80));
    let address = first.wait_address();
    assert_pending(&namespace.service("other-key", &sharer("theirs", 81)), "AddressUnavailable");
    assert_pending(
        &rig.namespace("stranger").service("web", &sharer("ours", 82)),
        "AddressUnavailable",
    );
    assert_pending(&namespace.service("same-port", &sharer("ours", 80)), "AddressUnavailable");

    let second = namespace.service("second", &sharer("ours", 83));
    assert_eq!(second.wait_address().ip(), address.ip());
    second.patch(&json!({"spec": {"ports": [port("TCP", 80)]}}));
    second.wait_event("PortConflict");
    assert_eq!(first.wait_address(), address);
    rig.wait_service(&first.port_name(80), "keeps its port", |it| it["error"].is_null());
}

pub fn bad_annotation_gets_an_event_and_no_address(rig: &Rig, namespace: &Namespace) {
    let bad = [
        ("fairlead/addresses", "198.18.0.256".to_owned()),
        ("fairlead/addresses", "é\n".repeat(50_000)),
        ("fairlead/forward", "sideways".to_owned()),
        ("fairlead/balance", "{[".to_owned()),
        ("fairlead/send-proxy", "v3".to_owned()),
    ];
    for (number, (key, value)) in bad.into_iter().enumerate() {
        let service = namespace.service(&format!("bad{number}"), &annotated(json!({key: value})));
        assert_pending(&service, "InvalidAnnotation");
        let event = service.wait_event("InvalidAnnotation");
        assert!(event["message"].to_string().contains(key), "{event}");
    }
    let name = format!("{}/bad0", namespace.name);
    let warnings = || status(&rig.balancers[0])["kubernetes"]["warnings"].clone();
    let is_shown = || list(&warnings()).iter().any(|it| it["service"] == name.as_str());
    lb_tests::wait_until("the status has the warning", is_shown);

    let mended = namespace.existing_service("bad0");
    mended.patch(&annotated(json!({"fairlead/addresses": null})));
    mended.wait_address();
    lb_tests::wait_until("the warning is gone", || !is_shown());
}

pub fn service_that_gains_a_bad_annotation_is_still_served(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &plain());
    let address = web.wait_address();
    tcp(rig.client(), address).wait_served_by(&pods);
    rig.client().hold(address, 5).busy_during(|| {
        web.patch(&annotated(
            json!({"fairlead/forward": "sideways", "fairlead/addresses": "none"}),
        ));
        web.wait_event("InvalidAnnotation");
    });
    assert_eq!(web.wait_address(), address);
    assert_eq!(rig.client().spread(address, 5)[pods[0].name()], 5);
}

pub fn sctp_gets_an_event_and_other_ports_work(rig: &Rig, namespace: &Namespace) {
    let only = namespace.service("only", &json!({"spec": {"ports": [port("SCTP", 90)]}}));
    only.wait_event("UnsupportedProtocol");
    assert!(service_status(&rig.balancers[0], &only.port_name(90)).is_null());

    let pods = rig.pods(namespace, "mixed", &[0]);
    let ports = [port("TCP", 80), port("SCTP", 90)];
    let mixed = namespace.service("mixed", &json!({"spec": {"ports": ports}}));
    mixed.wait_event("UnsupportedProtocol");
    tcp(rig.client(), mixed.wait_address()).wait_served_by(&pods);
}
