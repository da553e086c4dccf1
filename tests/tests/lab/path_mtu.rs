//! Paths that are narrower than the packets sent along them.

use lb_tests::{Family, Host, Site, address, pattern, uninterrupted, wait_until};

use crate::cases::{Case, assert_megabyte_echoes, cases};

/// Makes the router refuse packets over 1,400 bytes towards one network, unknown to its hosts.
fn narrow(router: &Host, network: u8, interface: &str) {
    let [v4, v6] = Family::BOTH.map(|family| address(family, network, 0));
    router.ip(&format!(
        "route add {v4}/25 dev {interface} mtu lock 1400\nroute add {v6}/96 dev {interface} mtu lock 1400"
    ));
}

cases!(too_big_on_the_way_to_the_client_reaches_the_right_backend: each_mode);
fn too_big_on_the_way_to_the_client_reaches_the_right_backend(case: Case) {
    // With round robin, no hash would find the backend.
    let (site, daemon) = case.start("balance: roundrobin");
    narrow(&site.router, 1, "eth1");
    for (connection, _) in &mut site.client.hold(case.web(), 3).0 {
        assert!(connection.download(200_000).unwrap() == pattern(200_000));
    }
    assert!(daemon.status().counter("icmp_forwarded") >= 3);
}

cases!(too_big_on_the_way_to_the_backend_is_acted_on: nat_v4 nat_v6 ipip_v4 ipip_v6 ipip_6in4 gue_v4 gue_v6 gue_4in6);
fn too_big_on_the_way_to_the_backend_is_acted_on(case: Case) {
    let site = Site::routed();
    let _daemon = site.start(&case.config(&site, ""));
    narrow(&site.router, 2, "eth2");
    assert_megabyte_echoes(&site.client, case.web());
    assert!(site.client.run(&format!("ip route get {}", case.web().ip())).contains("mtu 1"));
}

cases!(packet_too_big_to_wrap_teaches_its_sender_the_mtu: tunnels);
fn packet_too_big_to_wrap_teaches_its_sender_the_mtu(case: Case) {
    let site = Site::new();
    let _daemon = site.start(&case.services(&site, &["name: dns, port: 5353, protocol: udp"]));
    let header = |family| if family == Family::V4 { 20 } else { 40 };
    let mtu = 1500 - header(case.backends) - if case.mode == "gue" { 8 } else { 0 };
    let socket = site.client.udp(case.at(5353)).unwrap();
    socket.send(&vec![0; 1500 - header(case.vip) - 8]).unwrap();
    wait_until(&format!("the client has learned the MTU {mtu}"), || {
        site.client
            .run(&format!("ip route get {}", case.web().ip()))
            .contains(&format!("mtu {mtu}"))
    });
    let socket = site.client.udp(case.at(5353)).unwrap();
    socket.send(&vec![0; mtu - header(case.vip) - 8]).unwrap();
    uninterrupted(|| socket.recv(&mut [0; 256])).expect("a packet of that size is answered");
}

cases!(receiver_clamps_the_mss_so_uploads_need_no_icmp: tunnels);
fn receiver_clamps_the_mss_so_uploads_need_no_icmp(case: Case) {
    let (site, daemon) = case.start("");
    assert_megabyte_echoes(&site.client, case.web());
    assert_eq!(daemon.status().dropped("too_big"), 0);
}
