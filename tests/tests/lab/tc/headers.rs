//! Frames whose headers are not in their first buffer, as mlx5 gives them with jumbo frames.

use std::net::SocketAddr;

use lb_tests::bpf::{Map, Verdict, shortening_first_buffer, verdict_only};
use lb_tests::packet::{Frame, Packet, SYN};
use lb_tests::{Daemon, Site, address, pattern};

use super::assert_bulk_passes_both_ways;
use crate::cases::{Case, cases, failure, used};

fn start(site: &Site, case: Case, xdp: &str) -> Daemon {
    let client = site.client.address(case.vip);
    let services = [
        format!("name: web, port: 80, allow: ['{client}']"),
        format!("name: dns, port: 5353, protocol: udp, allow: ['{client}']"),
        "name: private, port: 443, allow: [198.19.0.0/24, '2001:db8:9::/64']".into(),
    ];
    let services = case.services(site, &services.each_ref().map(String::as_str));
    site.start(&format!("xdp: {xdp}\n{services}"))
}

fn from_router(site: &Site, packet: Packet) -> Vec<u8> {
    Frame::new(site.router.interface(0).mac, site.balancer.interface(0).mac, packet).bytes()
}

cases!(xdp_leaves_such_a_frame_whole_to_tc: nat_v4 gue_v6);
fn xdp_leaves_such_a_frame_whole_to_tc(case: Case) {
    let site = Site::new();
    let daemon = start(&site, case, "native");
    let client = SocketAddr::from((site.client.address(case.vip), 40_000));
    let frame = from_router(&site, Packet::tcp(client, case.web(), SYN));
    let ifindex = site.balancer.ifindex("eth0");
    for first in 14..frame.len() {
        let shortener = shortening_first_buffer(&daemon.xdp_entry(), first).unwrap();
        let input = [vec![0; shortener.padding], frame.clone()].concat();
        let outcome =
            site.balancer.enter(|| shortener.program.run_without_metadata(ifindex, &input));
        assert_eq!(outcome.unwrap(), (Verdict::Pass, frame.clone()), "with {first} bytes first");
    }
    let drops = daemon.status()["drops"].clone();
    assert!(drops.as_object().unwrap().values().all(|count| count == 0), "{drops}");
}

cases!(tc_balances_and_filters_what_native_xdp_passes: nat_v4 gue_v6);
fn tc_balances_and_filters_what_native_xdp_passes(case: Case) {
    let site = Site::new();
    let daemon = start(&site, case, "native");
    let slot = Map::pinned(&site.balancer.pin_dir().join("xdp_slot")).unwrap();
    slot.set_program(&verdict_only(Verdict::Pass).unwrap()).unwrap();
    assert_eq!(used(&site.client.spread(case.web(), 60)), [true; 3]);
    assert_bulk_passes_both_ways(&site.client, case.web());
    let patience = std::time::Duration::from_millis(100);
    assert!(failure(site.client.connect_within(case.at(443), patience)).is_some());
    daemon.wait_status("it is counted", |status| status.dropped("denied") > 0);
}

cases!(tc_pulls_the_headers_in: nat_v4 nat_v6 ipip_v4);
fn tc_pulls_the_headers_in(case: Case) {
    let site = Site::new();
    site.use_jumbo_frames();
    let daemon = start(&site, case, "off");
    let (switch, port) = (site.lan.switch(), site.lan.port_of(&site.balancer));
    let socket = site.client.udp(case.at(5353)).unwrap();
    let datagram =
        |from| from_router(&site, Packet::udp(from, case.at(5353)).carrying(&pattern(5000)));

    switch.send_in_pages(&port, &datagram(socket.local_addr().unwrap()));
    lb_tests::uninterrupted(|| socket.recv(&mut [0; 256])).expect("a backend answers");
    switch.send_in_pages(&port, &datagram((address(case.vip, 1, 21), 40_000).into()));
    daemon.wait_status("the stranger is denied", |status| status.dropped("denied") == 1);
}
