//! A Service shows wherever a service of the file does.

use lb_tests::cluster::Namespace;
use lb_tests::{Signal, wait_equal, wait_until};
use serde_json::{Value, json};

use super::rig::Rig;
use super::traffic::tcp;
use super::{list, policy};

pub fn service_shows_in_status_metrics_and_trace(rig: &Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[1]);
    let web = namespace.service("web", &policy("Local"));
    let (address, name, daemon) = (web.wait_address(), web.port_name(80), &rig.balancers[0]);
    tcp(rig.client(), address).wait_served_by(&pods);
    let held = rig.client().hold(address, 3);
    rig.wait_service(&name, "counts its connections", |it| it["backends"][0]["flows"] == 3);

    let document = daemon.status();
    let service = document.service(&name);
    assert_eq!((&service["vips"], &service["forward"]), (&json!([address.ip()]), &"dsr".into()));
    assert!(document.has_vip(address.ip()));
    let (cluster, pool) = (&document["kubernetes"], &document["kubernetes"]["pools"][0]);
    assert_eq!((&cluster["nodes"], &cluster["assigns_addresses"]), (&3.into(), &true.into()));
    assert_eq!((&pool["name"], &pool["size"]), (&"default".into(), &(141 + 256).into()));
    assert!(cluster["services"].as_u64() > Some(0) && pool["used"].as_u64() > Some(0), "{cluster}");

    let table = daemon.cli("status").success();
    assert!(table.contains(&name) && table.contains("node2"), "{table}");
    let metrics = daemon.request("GET", "/metrics", "").body;
    assert!(metrics.contains(&format!("fairlead_service_backends_up{{service=\"{name}\"}} 1\n")));
    assert_eq!(daemon.document(&format!("flows --service {name}"))["flows"][0]["backend"], "node2");

    let trace = daemon.document(&format!("trace {} {address}", held.0[0].0.local_addr()));
    let shown = ["verdict", "service", "backend", "existing"].map(|key| trace[key].clone());
    assert_eq!(json!(shown), json!(["forward", name, "node2", true]));
}

pub fn doctor_finds_no_fault_until_a_right_is_missing(rig: &mut Rig, namespace: &Namespace) {
    const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/fairlead";
    let pods = rig.pods(namespace, "web", &[0]);
    let web = namespace.service("web", &policy("Local"));
    tcp(rig.client(), web.wait_address()).wait_served_by(&pods);
    let failures = |rig: &Rig| -> Vec<String> {
        let report = rig.balancers[0].cli("doctor -c fairlead.yaml --json").stdout;
        let report: Value = serde_json::from_str(&report).unwrap();
        let failures = list(&report["findings"]).iter().filter(|it| it["level"] == "fail");
        failures.map(|it| it["message"].to_string()).collect()
    };
    wait_equal("doctor finds no fault", || (failures(rig), Vec::new()));

    let rules = rig.api.get(ROLE)["rules"].clone();
    let others = list(&rules).iter().filter(|it| it["resources"] != json!(["endpointslices"]));
    rig.api.patch(ROLE, &json!({"rules": others.collect::<Vec<_>>()}));
    // An open watch keeps its rights until it is renewed.
    rig.balancers[0].restart(Signal::SIGUSR2);
    tcp(rig.client(), web.wait_address()).wait_served_by(&pods);
    wait_until("doctor names the right", || {
        failures(rig).iter().any(|it| it.contains("endpointslices"))
    });
    rig.api.patch(ROLE, &json!({"rules": rules}));
    rig.wait_cluster_state("synced");
}
