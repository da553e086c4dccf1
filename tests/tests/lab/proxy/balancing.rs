//! The proxy chooses, limits and retries as the datapath does.

use std::thread;

use lb_tests::{Site, wait_until};

use super::{PROXY, assert_reset};
use crate::cases::{counts, used};

#[test]
fn each_algorithm_follows_weights_backups_and_health() {
    let site = Site::new();
    let config = |balance| {
        let pool = PROXY.pool(&site, &["weight: 10", "weight: 30", "backup: true"]);
        PROXY.config(&site, &format!("balance: {balance}, {pool}"))
    };
    let daemon = site.start(&config("roundrobin"));
    assert_eq!(counts(&site.client.spread(PROXY.web(), 40)), [10, 30, 0]);
    daemon.reload(&config("leastconn"));
    daemon.wait_flows("web", 0);
    assert_eq!(counts(&site.client.hold(PROXY.web(), 40).spread()), [10, 30, 0]);
    daemon.reload(&config("hash"));
    assert_eq!(used(&site.client.spread(PROXY.web(), 100)), [true, true, false]);
    daemon.reload(&config("source"));
    assert_eq!(site.client.spread(PROXY.web(), 20).len(), 1);

    for backend in &site.backends[..2] {
        backend.set_ready(false);
        daemon.wait_state("web", backend.name(), "down");
    }
    assert_eq!(counts(&site.client.spread(PROXY.web(), 5)), [0, 0, 5]);
    site.backends[2].set_ready(false);
    daemon.wait_state("web", "b3", "down");
    assert!(site.client.ask(PROXY.web()).is_err());
    assert_eq!(daemon.status().service("web")["refused"], 1);
}

#[test]
fn refused_or_ignored_connection_goes_to_another_backend() {
    let (site, daemon) = PROXY.start("balance: roundrobin");
    site.backends[0].refuse(80);
    site.backends[1].ignore(80);
    assert_eq!(counts(&site.client.spread(PROXY.web(), 3)), [0, 0, 3]);
    assert!(daemon.status().total("web", "redispatches") >= 2);
    site.backends.iter().for_each(|backend| backend.refuse(80));
    assert!(site.client.ask(PROXY.web()).is_err());
    daemon.wait_flows("web", 0);
}

#[test]
fn drained_backend_keeps_its_connections_and_a_failed_one_may_lose_them() {
    let (site, daemon) = PROXY.start("balance: roundrobin, on_down: reset");
    let mut held = site.client.hold(PROXY.web(), 9);
    daemon.cli("backend drain web b1").success();
    daemon.cli("backend remove web b2").success();
    assert_eq!(counts(&site.client.spread(PROXY.web(), 4)), [0, 0, 4]);
    assert_eq!(held.survivors(), 9);

    site.backends[2].set_ready(false);
    held.take("b3").0.iter().for_each(|(connection, _)| assert_reset(connection));
    drop(held.take("b1"));
    daemon.cli("backend drain web b1 --wait").success();
    assert_eq!(held.survivors(), 3);
}

#[test]
fn clients_past_maxconn_wait_in_a_queue_and_are_served_in_turn() {
    let (site, daemon) = PROXY.start("maxconn: 1");
    let mut held = site.client.hold(PROXY.web(), 3);
    let waiting = (0..8).map(|_| {
        let connection = site.client.connect(PROXY.web()).unwrap();
        wait_until("it is accepted", || {
            site.balancer.run("ss -Hltn sport :80").contains("LISTEN 0 ")
        });
        connection
    });
    let waiting: Vec<_> = waiting.collect();
    assert_eq!(daemon.status().flows("web"), 3);
    // With one place, each is answered only once all before it have closed.
    drop(held.take("b2"));
    for mut connection in waiting {
        assert_eq!(connection.ask().unwrap().backend, "b2");
    }
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(counts(&site.client.spread(PROXY.web(), 25)), [0, 25, 0]));
        }
    });
    assert_eq!(held.survivors(), 2);
}
