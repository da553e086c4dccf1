//! An address never moves, and nothing is written without need.

use std::fs;
use std::time::{Duration, Instant};

use lb_tests::cluster::Namespace;
use lb_tests::{Signal, wait_for, wait_until};
use serde_json::json;

use super::addresses::{CONFIG, assert_distinct_addresses, requesting};
use super::rig::{Rig, status};
use super::traffic::tcp;
use super::{FINALIZER, has_finalizer, ip, plain};

/// Meanwhile a node reports to the API, as a kubelet does.
pub fn nothing_is_written_at_rest(rig: &mut Rig, _: &Namespace) {
    /// Longer than work waits for the assigner, and than a check's interval.
    const QUIET: Duration = Duration::from_secs(5);
    let (mut count, mut since, mut beat) = (0, Instant::now(), 0);
    lb_tests::wait_equal("the balancers have stopped writing", || {
        beat += 1;
        rig.nodes[0].patch(&json!({"metadata": {"annotations": {"beat": beat.to_string()}}}));
        let mut writes = rig.control_plane.writes();
        assert!(!writes.is_empty(), "the audit log misses Fairlead's writes");
        if writes.len() > count {
            (count, since) = (writes.len(), Instant::now());
        }
        (writes.pop().filter(|_| since.elapsed() < QUIET), None)
    });
}

/// Waits until the assigner has been through the Services, and sees that only the new one changed.
#[track_caller]
fn assert_nothing_moves(rig: &mut Rig, namespace: &Namespace, change: impl FnOnce(&mut Rig)) {
    let before = rig.assignments();
    change(rig);
    rig.wait_cluster_state("synced");
    let later = namespace.service("later", &plain());
    let address = later.wait_address().ip();
    rig.wait_service(&later.port_name(80), "is there", |_| true);
    let mut after = rig.assignments();
    after.remove(&format!("{}/later", namespace.name));
    assert_eq!(after, before);
    assert!(!before.values().flatten().any(|&it| it == address), "{address} was given twice");
}

pub fn restart_with_no_saved_state_moves_no_address(rig: &mut Rig, namespace: &Namespace) {
    // The gap would tempt a balancer that assigned everything anew.
    let [gap, last] = ["gap", "last"].map(|name| {
        let service = namespace.service(name, &plain());
        service.wait_address();
        service
    });
    gap.delete();
    wait_until("the Service is gone", || !gap.exists());
    let earlier = rig.control_plane.writes().len();
    assert_nothing_moves(rig, namespace, |rig| {
        rig.stop_balancers();
        for daemon in &rig.balancers {
            fs::remove_file(daemon.host.state_dir().join("kubernetes.json")).unwrap();
        }
        rig.start_balancers();
    });
    let mut patches = rig.control_plane.writes().split_off(earlier);
    let is_expected = |uri: &str| uri.contains("/gap/") || uri.contains("/later/");
    patches.retain(|it| it.resource == "services/status" && !is_expected(&it.uri));
    assert_eq!(patches, []);
    rig.holder(last.wait_address().ip());
}

pub fn another_balancers_services_are_taken_over_as_they_are(rig: &mut Rig, namespace: &Namespace) {
    rig.stop_balancers();
    // Older than the others, so it would be first in line for the address that one of them has.
    let pending = namespace.service("pending", &requesting("198.18.0.70"));
    let theirs =
        [("in-a-pool", "198.18.0.70"), ("outside", "198.18.0.90")].map(|(name, address)| {
            let annotations = json!({"metallb.io/ip-allocated-from-pool": "old"});
            let finalizers: &[_] = if name == "outside" { &[FINALIZER] } else { &[] };
            let metadata = json!({"annotations": annotations, "finalizers": finalizers});
            let service = namespace.service(name, &json!({"metadata": metadata}));
            service.set_addresses(&[ip(address)]);
            (rig.pods(namespace, name, &[0]), service, ip(address))
        });
    assert_nothing_moves(rig, namespace, Rig::start_balancers);
    for (pods, service, address) in &theirs {
        tcp(rig.client(), (*address, 80)).wait_served_by(pods);
        service.wait("has the finalizer", has_finalizer);
        rig.holder(*address);
    }
    theirs[1].1.wait_event("OutsidePools");
    pending.wait_event("AddressUnavailable");
}

pub fn pool_edit_moves_no_address(rig: &mut Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let address = namespace.service("web", &plain()).wait_address();
    tcp(rig.client(), address).wait_served_by(&pods);
    let edited = CONFIG.replace(
        "name: default, addresses: [198.18.0.110-198.18.0.250,",
        "name: default, addresses: [198.18.0.101-198.18.0.105,",
    );
    rig.client().hold(address, 5).busy_during(|| {
        assert_nothing_moves(rig, namespace, |rig| {
            rig.balancers.iter().for_each(|it| it.reload(&edited))
        });
    });
    assert_eq!(namespace.existing_service("later").addresses(), [ip("198.18.0.101")]);
    assert_eq!(rig.client().ask(address).unwrap().backend, pods[0].name());
    rig.balancers.iter().for_each(|daemon| daemon.reload(CONFIG));
}

pub fn reload_cannot_take_a_services_address(rig: &mut Rig, namespace: &Namespace) {
    let web = namespace.service("web", &requesting("198.18.0.71"));
    rig.wait_service(&web.port_name(80), "is there", |_| true);
    let daemon = &rig.balancers[0];
    // With the pool cut short, the file alone has no fault.
    let config = CONFIG.replace("198.18.0.50-198.18.0.79", "198.18.0.50-198.18.0.70");
    daemon.write_config(&config.replace("198.18.0.100", "198.18.0.71"));
    let outcome = daemon.cli("reload");
    daemon.write_config(CONFIG);
    assert!(!outcome.succeeded() && outcome.stderr.contains(&namespace.name), "{outcome:?}");
    assert_eq!(status(daemon).service(&web.port_name(80))["vips"], json!(["198.18.0.71"]));
}

pub fn reload_can_remove_the_section_and_add_it(rig: &mut Rig, namespace: &Namespace) {
    let pods = rig.pods(namespace, "web", &[0]);
    let address = namespace.service("web", &plain()).wait_address();
    assert_nothing_moves(rig, namespace, |rig| {
        let (without, _) = CONFIG.split_once("kubernetes:").unwrap();
        rig.balancers.iter().for_each(|daemon| daemon.reload(without));
        wait_until("no balancer has the address", || rig.holders(address.ip()).is_empty());
        rig.balancers.iter().for_each(|daemon| daemon.reload(CONFIG));
    });
    tcp(rig.client(), address).wait_served_by(&pods);
}

pub fn deleted_lease_gives_no_address_twice(rig: &mut Rig, namespace: &Namespace) {
    const LEASE: &str =
        "/apis/coordination.k8s.io/v1/namespaces/fairlead/leases/fairlead-addresses";
    assert_distinct_addresses(rig, namespace, 10, || rig.api.delete(LEASE));
    assert_nothing_moves(rig, namespace, |_| ());
    assert!(rig.api.exists(LEASE));
}

/// It is frozen in the middle of its work and then goes on, which is worse than if it had died.
pub fn another_balancer_assigns_when_the_assigner_hangs(rig: &mut Rig, namespace: &Namespace) {
    let assigns = |daemon: &&_| status(daemon)["kubernetes"]["assigns_addresses"] == true;
    let assigner = wait_for("a balancer assigns", || rig.balancers.iter().find(assigns));
    assert_distinct_addresses(rig, namespace, 20, || assigner.signal(Signal::SIGSTOP));
    let later = namespace.service("later", &plain());
    later.wait_address();
    let before = rig.assignments();
    assigner.signal(Signal::SIGCONT);
    rig.wait_service(&later.port_name(80), "is there", |_| true);
    wait_until("one balancer assigns", || rig.balancers.iter().filter(assigns).count() == 1);
    assert_eq!(rig.assignments(), before);
}
