//! Serving while the API is out of reach. These run on the pair of `failover`.

use std::fs;

use lb_tests::cluster::{Namespace, Service};
use lb_tests::{Family, Signal, Site, repeat_during, wait_until};
use serde_json::{Value, json};

use super::failover::{Served, assert_survive, wait_held_by};
use super::rig::{Rig, service_status, status};
use super::traffic::tcp;
use super::{annotated, plain};

pub fn broken_watch_removes_nothing_and_catches_up(rig: &mut Rig, namespace: &Namespace) {
    assert_catches_up(rig, namespace, |gone, change| {
        let balancers = rig.balancers.iter().map(|it| it.host.v4());
        rig.control_plane.block(&balancers.chain([Site::vip(Family::V4)]).collect::<Vec<_>>());
        // A watch breaks only when it has something to carry.
        gone.patch(&annotated(json!({"changed": "yes"})));
        rig.wait_cluster_state("disconnected");
        change();
        rig.control_plane.block(&[]);
    });
}

/// The master sees the API restart. The backup is frozen meanwhile, so it sees only that its watch
/// has ended in good order, and resumes it from a version that the new server never knew.
pub fn expired_watch_removes_nothing_and_catches_up(rig: &mut Rig, namespace: &Namespace) {
    assert_catches_up(rig, namespace, |_, change| {
        rig.balancers[1].signal(Signal::SIGSTOP);
        rig.control_plane.stop_api(Signal::SIGTERM);
        rig.control_plane.start_api();
        change();
        wait_until("the master leads to the API", || {
            status(&rig.balancers[0]).backends("api")[0]["state"] == "up"
        });
        rig.balancers[1].signal(Signal::SIGCONT);
    });
    // Kubernetes' own clients may back off for most of a minute.
    rig.cluster.control_plane.restart_controllers();
    rig.cluster.nodes.iter_mut().for_each(|node| node.restart_proxy(&[]));
}

/// `outage` is given a Service, and a function that replaces it with another. The balancers must
/// learn of that afterwards, and a third Service must notice nothing.
fn assert_catches_up(rig: &Rig, namespace: &Namespace, outage: impl FnOnce(&Service, &dyn Fn())) {
    let web = Served::new(rig, namespace, plain());
    let gone = namespace.service("gone", &plain());
    rig.wait_service(&gone.port_name(80), "is there", |_| true);
    wait_held_by(rig, web.address.ip(), 0);
    let master = &rig.balancers[0].host;
    let monitor = master.spawn(master.command("ip").args(["monitor", "address"])).terse();
    let mut held = web.hold(rig, 10);
    let change = || {
        // In one step, or a balancer would put the finalizer back.
        gone.patch(&json!({"metadata": {"finalizers": null}, "spec": {"type": "ClusterIP"}}));
        gone.delete();
        namespace.service("new", &plain());
    };
    let ask = || drop(rig.client().ask(web.address).unwrap());
    assert_survive(&mut held, || {
        repeat_during(ask, || {
            outage(&gone, &change);
            rig.wait_service(&namespace.existing_service("new").port_name(80), "is there", |_| {
                true
            });
            rig.wait_service_gone(&gone.port_name(80));
            rig.wait_cluster_state("synced");
        });
    });
    let (address, log) = (format!(" {}/", web.address.ip()), monitor.log());
    assert!(!log.lines().any(|it| it.starts_with("Deleted") && it.contains(&address)), "{log}");
}

pub fn failover_restart_and_cold_start_need_no_api(rig: &mut Rig, namespace: &Namespace) {
    let web = Served::new(rig, namespace, plain());
    let (client, address) = (rig.client().clone(), web.address);
    let saved: Vec<_> =
        rig.balancers.iter().map(|it| it.host.state_dir().join("kubernetes.json")).collect();
    for file in &saved {
        wait_until("the Service is saved", || {
            fs::read_to_string(file).is_ok_and(|it| it.contains(&namespace.name))
        });
        assert_eq!(
            serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap()["version"],
            1
        );
    }
    wait_held_by(rig, address.ip(), 0);
    let mut held = web.hold(rig, 20);
    rig.control_plane.stop_api(Signal::SIGKILL);
    rig.wait_cluster_state("disconnected");

    assert_survive(&mut held, || rig.balancers[0].restart(Signal::SIGUSR2));
    tcp(&client, address).wait_served_by(&web.pods);
    rig.wait_peers_synced();

    rig.site.lan.cut(&rig.balancers[0].host);
    assert_eq!(held.survivors(), 20, "after a failover");
    wait_held_by(rig, address.ip(), 1);
    tcp(&client, address).wait_served_by(&web.pods);

    rig.stop_balancers();
    rig.site.lan.reconnect(&rig.balancers[0].host);
    assert!(rig.holders(address.ip()).is_empty());
    rig.balancers[1].restart(Signal::SIGTERM);
    tcp(&client, address).wait_served_by(&web.pods);

    // With nothing saved, the file's own services still do not wait, and the API is one of them.
    assert!(rig.balancers[1].stop().success());
    fs::remove_file(&saved[0]).unwrap();
    rig.balancers[0].restart(Signal::SIGTERM);
    tcp(&client, (Site::vip(Family::V4), 80)).wait_round("is served", |it| it[0].backend == "own");
    assert_ne!(status(&rig.balancers[0])["kubernetes"]["state"], "synced");
    assert!(service_status(&rig.balancers[0], &web.name).is_null());
    rig.control_plane.start_api();
    tcp(&client, address).wait_served_by(&web.pods);
}
