//! A returning node attracts no traffic before it has the flows that it missed, however long they take.

use std::net::IpAddr;

use lb_tests::{Daemon, Family, Site, address, wait_until};

use super::failover::pair;
use super::peers::{Bird, paths};
use super::{SYNC, service, wait_announced, wait_role, wait_synced};

/// They take 8 s at the rate below, which is far longer than any fixed wait.
const MISSED: usize = 3000;

/// Opens connections through `survivor`, brings `absent` back, and uses them once traffic has moved.
fn assert_learns_first(
    site: &Site,
    vip: IpAddr,
    [absent, survivor]: [&Daemon; 2],
    wait_for_traffic: impl FnOnce(),
) {
    absent.wait_status("sync is down", |status| status["sync"][0]["state"] == "down");
    let mut held = site.client.hold((vip, 80), MISSED);
    // Without this the queue below would hold seconds of data, and the peers would seem dead.
    absent.host.sysctl("net.ipv4.tcp_rmem", "4096 8192 8192");
    for line in [
        "qdisc add dev eth0 root handle 1: htb",
        "class add dev eth0 parent 1: classid 1:1 htb rate 150kbit",
        "filter add dev eth0 parent 1: protocol ip u32 match ip sport 8405 0xffff flowid 1:1",
    ] {
        survivor.host.run(&format!("tc {line}"));
    }
    site.lan.reconnect(&absent.host);
    wait_for_traffic();
    assert_eq!(held.survivors(), MISSED);
}

#[test]
fn master_whose_link_is_back_preempts_only_once_it_has_synced() {
    let (site, vip) = (Site::new(), Site::vip(Family::V4));
    let [master, backup] = pair(&site, Family::V4, "nat", SYNC);
    site.lan.cut(&master.host);
    wait_role(&backup, "master");
    assert_learns_first(&site, vip, [&master, &backup], || {
        wait_announced(&site, vip, &master.host)
    });
}

#[test]
fn winner_of_a_split_brain_announces_only_once_it_has_synced() {
    let (site, vip) = (Site::new(), Site::vip(Family::V4));
    let [master, backup] = pair(&site, Family::V4, "nat", SYNC);
    site.lan.isolate(&master.host);
    wait_role(&backup, "master");
    assert_learns_first(&site, vip, [&master, &backup], || {
        wait_announced(&site, vip, &master.host)
    });
}

#[test]
fn node_that_lost_its_bgp_session_announces_only_once_it_has_synced() {
    let (site, vip) = (Site::new(), address(Family::V4, 9, 100));
    site.router.sysctl("net.ipv4.fib_multipath_hash_policy", "1");
    let session = |host| {
        format!(
            "protocol bgp {{ local as 65000; neighbor 198.18.0.{host} as 64512; bfd; \
             error wait time 1, 1; ipv4 {{ import all; export none; }}; }}\n"
        )
    };
    let _bird = Bird::start(&site.router, &(session(2) + &session(3) + Bird::BFD));
    let config = service(&site, &vip.to_string(), "forward: dsr, balance: roundrobin")
        + "bgp: {asn: 64512, neighbors: [{address: 198.18.0.1, bfd: {interval: 300ms, multiplier: 5}}]}\n"
        + SYNC;
    let daemons = [site.start(&config), Daemon::start(&site.neighbour("second", 3), &config)];
    let wait_paths =
        |count| wait_until("the router has the paths", || paths(&site.router, vip) == count);
    for daemon in &daemons {
        wait_synced(daemon, 1);
        daemon.wait_status("BFD is up", |status| status["bgp"][0]["bfd"] == "up");
    }
    wait_paths(2);
    site.lan.isolate(&site.balancer);
    wait_paths(1);
    assert_learns_first(&site, vip, daemons.each_ref(), || wait_paths(2));
}
