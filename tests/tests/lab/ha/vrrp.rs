//! VRRP, against keepalived and against another Fairlead.

use std::fs;
use std::thread;
use std::time::Duration;

use lb_tests::{Daemon, Family, Host, Signal, Site, address, wait_until};

use super::peers::keepalived;
use super::{STEADY, seconds_left, service, small_site, wait_announced, wait_role, wait_vip_moves};

fn config(site: &Site, family: Family, keys: &str) -> String {
    let vip = format!("'{}'", Site::vip(family));
    service(site, &vip, "") + &format!("vrrp: [{{id: 51, vips: [{vip}], {keys}}}]")
}

/// Each side must yield to the other's adverts, which shows that it accepts them.
fn shares_a_group_with_keepalived(family: Family, our_keys: &str, their_keys: &str) {
    let site = small_site();
    let (ours, theirs) = (&site.balancer, site.neighbour("keepalived", 3));
    let vip = Site::vip(family);
    let _keepalived = keepalived(
        &theirs,
        &format!("priority 100\n{their_keys}\nvirtual_ipaddress {{\n{vip}\n}}"),
    );
    let mut daemon =
        Daemon::start(ours, &config(&site, family, &format!("priority: 50, {our_keys}")));
    wait_vip_moves(family, &theirs, ours);
    daemon.wait_status("we follow keepalived", |status| {
        status["vrrp"][0]["state"] == "backup" && status["vrrp"][0]["master"].is_string()
    });

    daemon.reload(&config(&site, family, &format!("priority: 150, {our_keys}")));
    wait_vip_moves(family, ours, &theirs);
    assert_eq!(site.client.ask((vip, 80)).unwrap().backend, "b1");
    assert_eq!(daemon.status()["vrrp"][0]["rejected"], serde_json::json!({}));
    assert!(daemon.stop().success());
    wait_vip_moves(family, &theirs, ours);
    assert!(_keepalived.log().contains("priority 0"), "keepalived did not hear us resign");
}

const PASSWORD: &str = "authentication {\nauth_type PASS\nauth_pass example\n}";

#[test]
fn shares_version_2_multicast_with_keepalived() {
    shares_a_group_with_keepalived(Family::V4, "password: example", PASSWORD);
}

#[test]
fn shares_version_2_unicast_with_keepalived() {
    shares_a_group_with_keepalived(
        Family::V4,
        "peers: [198.18.0.3]",
        "unicast_peer {\n198.18.0.2\n}",
    );
}

#[test]
fn shares_version_3_multicast_with_keepalived() {
    shares_a_group_with_keepalived(
        Family::V4,
        "version: 3, interval: 200ms",
        "version 3\nadvert_int 0.2",
    );
}

#[test]
fn shares_version_3_unicast_with_keepalived() {
    let theirs = "version 3\nadvert_int 0.2\nunicast_peer {\n198.18.0.2\n}";
    shares_a_group_with_keepalived(
        Family::V4,
        "version: 3, interval: 200ms, peers: [198.18.0.3]",
        theirs,
    );
}

#[test]
fn shares_ipv6_multicast_with_keepalived() {
    shares_a_group_with_keepalived(Family::V6, "interval: 200ms", "version 3\nadvert_int 0.2");
}

#[test]
fn shares_ipv6_unicast_with_keepalived() {
    let theirs =
        "version 3\nadvert_int 0.2\nunicast_src_ip 2001:db8::3\nunicast_peer {\n2001:db8::2\n}";
    shares_a_group_with_keepalived(Family::V6, "interval: 200ms, peers: ['2001:db8::3']", theirs);
}

#[test]
fn keepalived_waits_through_a_restart_that_is_longer_than_its_timer() {
    let site = small_site();
    let theirs = site.neighbour("keepalived", 3);
    let mut daemon = site.start(&config(&site, Family::V4, &format!("priority: 150, {STEADY}")));
    let keepalived = keepalived(
        &theirs,
        "priority 100\nversion 3\nadvert_int 0.5\nvirtual_ipaddress {\n198.18.0.100\n}",
    );
    wait_until("keepalived is backup", || keepalived.log().contains("Entering BACKUP STATE"));
    daemon.process.stop(Signal::SIGUSR2);
    // The lifetime counts down from 11 s, so this is 3 s on.
    wait_until("the VIP has aged", || {
        (6..=8).contains(&seconds_left(&site.balancer, Site::vip(Family::V4)))
    });
    assert_eq!(site.client.ask((Site::vip(Family::V4), 80)).unwrap().backend, "b1");
    daemon.restart(Signal::SIGUSR2);
    assert_eq!(wait_role(&daemon, "master")["vrrp"][0]["transitions"], 0);
    assert!(!keepalived.log().contains("Entering MASTER STATE"));
}

#[test]
fn another_cluster_with_our_id_is_named_and_we_keep_our_vip() {
    let site = small_site();
    let instance = "priority 250\nversion 3\nadvert_int 0.2\nvirtual_ipaddress {\n198.18.0.200\n}";
    let _keepalived = keepalived(&site.neighbour("other", 3), instance);
    let daemon = Daemon::start(&site.balancer, &config(&site, Family::V4, "interval: 200ms"));
    daemon.wait_status("we are master and report the clash", |status| {
        status.has_vip(Site::vip(Family::V4))
            && status["vrrp"][0]["clashes"][0] == "198.18.0.3"
            && status["problems"][0].to_string().contains("198.18.0.3 uses this id for other VIPs")
    });
}

#[test]
fn vip_left_by_keepalived_is_reported_and_taken_up_once_it_is_removed() {
    let site = small_site();
    site.balancer.ip("address add 198.18.0.100/32 dev eth0");
    let daemon = Daemon::start(&site.balancer, &config(&site, Family::V4, "interval: 100ms"));
    daemon.wait_log("ip address del 198.18.0.100/32 dev eth0");
    wait_role(&daemon, "master");
    site.balancer.ip("address del 198.18.0.100/32 dev eth0");
    daemon
        .wait_status("the problem has gone", |status| status["problems"] == serde_json::json!([]));
    assert!(site.balancer.has_address(Site::vip(Family::V4)));
}

/// Two groups, the first of them dual-stack, each preferring another node.
#[test]
fn groups_move_as_wholes_and_a_healed_partition_leaves_one_master_of_each() {
    let site = small_site();
    let (first, second) = (&site.balancer, site.neighbour("second", 3));
    let start = |host, one, two| {
        let groups = format!(
            "vrrp:\n  - {{id: 51, vips: [198.18.0.100, '2001:db8::100'], priority: {one}, {STEADY}}}\n  \
             - {{id: 52, vips: [198.18.0.101], priority: {two}, {STEADY}}}"
        );
        Daemon::start(
            host,
            &(service(&site, "198.18.0.100, '2001:db8::100', 198.18.0.101", "") + &groups),
        )
    };
    let mut daemons = [start(first, 150, 100), start(&second, 100, 150)];
    let vips = [Site::vip(Family::V4), Site::vip(Family::V6), address(Family::V4, 0, 101)];
    let on = |host: &Host| vips.map(|vip| host.has_address(vip));
    let shared = || (on(first), on(&second)) == ([true, true, false], [false, false, true]);
    wait_until("each node has its group", shared);

    site.lan.isolate(first);
    wait_until("both hold everything", || (on(first), on(&second)) == ([true; 3], [true; 3]));
    vips.iter().for_each(|vip| drop(site.client.ask((*vip, 80)).unwrap()));
    site.lan.reconnect(first);
    wait_until("each node has its group again", shared);
    vips[..2].iter().for_each(|&vip| wait_announced(&site, vip, first));

    daemons[0].process.stop(Signal::SIGKILL);
    wait_until("the dead daemon's VIPs go", || on(first) == [false; 3]);
    wait_until("the survivor holds everything", || on(&second) == [true; 3]);
}

/// After a freeze, the VIP manager can wake before VRRP has read who took over. Any ARP in the
/// VIP's name then draws the successor's new connections to a node that does not know them.
#[test]
fn master_that_has_missed_its_adverts_lets_its_vip_go_and_announces_nothing() {
    let site = small_site();
    let (first, second) = (&site.balancer, site.neighbour("second", 3));
    let backup = Daemon::start(&second, &config(&site, Family::V4, STEADY));
    wait_role(&backup, "master");
    let master =
        Daemon::start(first, &config(&site, Family::V4, &format!("priority: 150, {STEADY}")));
    wait_vip_moves(Family::V4, first, &second);

    let (mac, vip) = (first.interface(0).mac_text(), Site::vip(Family::V4));
    let is_silent = || site.router.run("nft list table arp lab").contains("packets 0 ");
    master.process.stall_thread("failover", || {
        wait_role(&backup, "master");
        site.router.nft(&format!(
            "table arp lab {{ chain input {{ type filter hook input priority 0; \
             arp saddr ether {mac} arp saddr ip {vip} counter; }}; }}"
        ));
        // A new master repeats its announcement 5 s after the first.
        thread::sleep(Duration::from_secs(5));
        assert!(is_silent(), "the former master announced the VIP");
        wait_vip_moves(Family::V4, &second, first);
    });
    wait_until("it is master again, and says so", || !is_silent());
}

#[test]
fn track_and_min_backends_move_the_vip_and_notify_hears_of_it() {
    let site = small_site();
    let (first, second) = (&site.balancer, site.neighbour("second", 3));
    let (uplink, heard) = (first.write("uplink", ""), first.dir().join("heard"));
    let keys = format!(
        "priority: 110, {STEADY}, track: [{{command: [test, -e, {uplink:?}], weight: -20, interval: 100ms, timeout: 10s}}], \
         notify: [sh, -c, 'echo \"$@\" >> {}', sh]",
        heard.display()
    );
    let mut daemon = site
        .start(&config(&site, Family::V4, &keys).replace("port: 80", "port: 80, min_backends: 1"));
    let backup = Daemon::start(&second, &config(&site, Family::V4, STEADY));
    wait_role(&backup, "backup");

    fs::remove_file(&uplink).unwrap();
    wait_vip_moves(Family::V4, &second, first);
    fs::write(&uplink, "").unwrap();
    wait_vip_moves(Family::V4, first, &second);
    site.backends[0].set_ready(false);
    wait_vip_moves(Family::V4, &second, first);
    assert!(
        wait_role(&daemon, "fault")["vrrp"][0]["reason"].as_str().unwrap().contains("198.18.0.100")
    );
    daemon.stop();
    let heard = fs::read_to_string(heard).unwrap();
    let expected = ["MASTER 110", "BACKUP 90", "MASTER 110", "FAULT 110", "STOP 110"]
        .map(|state| format!("INSTANCE 51 {state}\n"));
    assert!(heard.ends_with(&expected.concat()), "{heard}");
}

#[test]
fn link_local_source_of_another_interface_is_a_fault() {
    let site = Site::without_backends();
    site.lab.segment(3).join(&site.balancer, 2);
    site.balancer.ip("address add fe80::2/64 dev eth1 nodad");
    let group = "{id: 51, version: 3, source: 'fe80::2', vips: ['2001:db8::100']}";
    let daemon = Daemon::start(&site.balancer, &format!("interface: eth0\nvrrp: [{group}]"));
    daemon.wait_status("it says why", |status| {
        status["vrrp"][0]["reason"].to_string().contains("is link-local, and is not on eth0")
    });
}
