//! Outside changes to interfaces, addresses, routes and neighbours.

use lb_tests::{Family, Site, pattern, wait_until, wait_until_within};

use super::{PROMPTLY, Running};
use crate::cases::{Case, cases};

impl Running {
    fn wait_reason(&self, words: &str) {
        wait_until_within(PROMPTLY, &format!("b1 is down because of {words:?}"), || {
            let status = self.daemon.status();
            let b1 = status.backend("web", "b1");
            b1["state"] == "down" && b1["reason"].as_str().unwrap().contains(words)
        });
    }

    /// The kernel takes these with the link, and they are not Fairlead's to put back.
    fn restore_host_settings(&self) {
        let own = self.site.balancer.interface(0);
        let (v4, v6) = (own.v4, own.v6);
        self.site.balancer.ip(&format!(
            "address replace {v4}/24 dev eth0\naddress replace {v6}/64 dev eth0 nodad"
        ));
        self.site.balancer.default_via(&self.site.router.interface(0));
    }
}

cases!(interface_goes_down_and_is_deleted_and_remade: nat_v4 dsr_v6);
fn interface_goes_down_and_is_deleted_and_remade(case: Case) {
    let vrrp = format!("vrrp: [{{id: 51, vips: ['{}'], interval: 100ms}}]", case.web().ip());
    let mut run = Running::on(Site::new(), case, if case.is_nat() { &vrrp } else { "" });
    let (host, vip) = (run.site.balancer.clone(), case.web().ip());
    host.ip("link set eth0 down");
    run.daemon.wait_status("the VIP is given up", |it| !it.has_vip(vip) && !it.all_up());
    host.ip("link set eth0 up");
    run.restore_host_settings();
    run.assert_recovers("down and up");

    host.ip("link del eth0");
    run.daemon.wait_log("interface eth0 does not exist");
    assert_eq!(run.daemon.status()["interfaces"][0]["xdp"], "detached");
    run.site.lan.plug_in(&host, &host.interface(0));
    run.restore_host_settings();
    run.assert_recovers("a new interface");
    assert!(run.daemon.stop().success());
    assert!(!host.pin_dir().exists(), "the old interface's pin is left");
}

cases!(interface_gets_another_mac_and_mtu: nat_v4 gue_v6);
fn interface_gets_another_mac_and_mtu(case: Case) {
    let mut run = Running::new(case);
    let mac = "02:00:00:00:aa:02";
    run.site.balancer.ip(&format!("link set eth0 address {mac}"));
    wait_until_within(PROMPTLY, "the router is told", || {
        run.site.router.ip(&format!("neighbour show {}", case.web().ip())).contains(mac)
    });
    run.assert_recovers("a new MAC");

    run.site.balancer.ip("link set eth0 mtu 1400");
    run.daemon.wait_status("the MTU is noticed", |status| status["interfaces"][0]["mtu"] == 1400);
    run.assert_recovers("a smaller MTU");
    for host in run.site.backends.iter().map(|it| &it.host).chain([&run.site.router]) {
        host.ip("link set eth0 mtu 1400");
    }
    let data = pattern(100_000);
    assert!(run.held.0[0].0.echo(&data).unwrap() == data);
}

#[test]
fn addresses_are_flushed_and_the_host_is_renumbered() {
    let mut run = Running::new(Case::NAT);
    run.site.balancer.ip("address flush dev eth0");
    run.wait_reason("no route");
    run.restore_host_settings();
    run.assert_recovers("a flush");

    run.site.balancer.ip("address del 198.18.0.2/24 dev eth0\naddress add 198.18.0.9/24 dev eth0");
    wait_until_within(PROMPTLY, "NAT uses the new address", || {
        let answer = run.site.client.ask(Case::NAT.web());
        answer.is_ok_and(|it| it.peer.ip() == run.site.lan.address(Family::V4, 9))
    });
    // The backends know the old connections by an address that has gone.
    run.daemon.wait_flows("web", 0);
    assert_eq!(run.held.survivors(), 0);
}

#[test]
fn route_that_goes_with_its_next_hop_object_is_missed_at_once() {
    let mut run = Running::on(Site::routed(), Case::NAT, "");
    let host = run.site.balancer.clone();
    host.ip("nexthop add id 7 via 198.18.0.1 dev eth0\nroute replace default nhid 7");
    run.assert_recovers("a new route");
    host.ip("nexthop del id 7");
    run.wait_reason("no route");
    run.restore_host_settings();
    run.assert_recovers("a deleted next hop");
}

cases!(route_to_the_backends_is_deleted_and_blackholed: nat_v6 ipip_v4);
fn route_to_the_backends_is_deleted_and_blackholed(case: Case) {
    let mut run = Running::on(Site::routed(), case, "");
    let b1 = run.site.backends[0].host.address(case.backends);
    run.site.balancer.ip("route del default\nroute del ::/0");
    run.wait_reason("no route");
    run.restore_host_settings();
    run.assert_recovers("no default route");

    run.site.balancer.ip(&format!("route add blackhole {b1}"));
    run.wait_reason("no route");
    run.site.balancer.ip(&format!("route del blackhole {b1}"));
    run.assert_recovers("a blackhole");
}

// With no checks, nothing but the daemon's neighbour refresh makes the kernel resolve a backend.
cases!(neighbours_are_flushed_and_made_wrong: dsr_v4 nat_v6);
fn neighbours_are_flushed_and_made_wrong(case: Case) {
    let (site, daemon) = case.start("balance: roundrobin, check: {type: none}");
    let mut run = Running { held: site.client.hold(case.web(), 9), daemon, case, site };
    let (host, b1) = (run.site.balancer.clone(), run.site.backends[0].host.interface(0));
    let (address, mac) = (b1.address(case.backends), b1.mac_text());
    let is_resolved = || host.ip(&format!("neighbour show {address}")).contains(&mac);
    host.ip("neighbour flush dev eth0");
    wait_until_within(PROMPTLY, "b1 is resolved again", is_resolved);
    run.assert_recovers("a flush");

    for family in ["ipv4", "ipv6"] {
        host.sysctl(&format!("net.{family}.neigh.eth0.delay_first_probe_time"), "1");
        host.sysctl(&format!("net.{family}.neigh.eth0.retrans_time_ms"), "100");
    }
    host.ip(&format!("neighbour replace {address} dev eth0 lladdr 02:00:00:00:00:99 nud stale"));
    wait_until("the wrong entry is corrected", is_resolved);
    run.assert_recovers("a wrong entry");
}
