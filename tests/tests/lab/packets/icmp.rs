//! Errors that the program makes, and errors that it steers.

use lb_tests::packet::{ACK, Body, Frame, Packet, SYN};
use lb_tests::{Family, pattern};

use super::forwarded::with_options;
use super::{EMPTY, Expect, PRIVATE, Rig, Row, TCP, UDP};
use crate::cases::{Case, cases};

cases!(refusals_go_back_the_way_they_came: nat_v4 nat_v6 ipip_v4 dsr_v6);
fn refusals_go_back_the_way_they_came(case: Case) {
    let rig = Rig::new(case);
    let reset = || Expect::Reset("no_backend");
    let unreachable =
        || Expect::IcmpError(if rig.is_v4() { (3, 3) } else { (1, 4) }, 0, "no_backend");
    let tagged = |name, packet, expect| Row {
        name,
        input: Frame { vlans: vec![(0x8100, 7)], ..rig.arriving(packet) }.bytes(),
        expect,
    };
    rig.check([
        rig.row("a SYN", rig.tcp(EMPTY, SYN), reset()),
        rig.row("a SYN with data", rig.tcp(EMPTY, SYN).carrying(&pattern(301)), reset()),
        rig.row("a SYN with options", with_options(&rig, rig.tcp(EMPTY, SYN)), reset()),
        tagged("a SYN on a VLAN", rig.tcp(EMPTY, SYN), reset()),
        rig.row("an empty datagram", rig.udp(EMPTY), unreachable()),
        rig.row("a datagram of odd length", rig.udp(EMPTY).carrying(b"hello"), unreachable()),
        rig.row("a long datagram", rig.udp(EMPTY).carrying(&pattern(1400)), unreachable()),
        rig.row("a datagram with options", with_options(&rig, rig.udp(EMPTY)), unreachable()),
        tagged("a datagram on a VLAN", rig.udp(EMPTY), unreachable()),
        rig.row("a SYN from outside `allow`", rig.tcp(PRIVATE, SYN), Expect::Drop("denied")),
        rig.row("an ACK from outside `allow`", rig.tcp(PRIVATE, ACK), Expect::Drop("denied")),
    ]);
}

cases!(packet_too_big_to_wrap_is_refused: tunnels);
fn packet_too_big_to_wrap_is_refused(case: Case) {
    let rig = Rig::new(case);
    let header = |family| if family == Family::V4 { 20 } else { 40 };
    let mtu = 1500 - header(case.backends) - if case.mode == "gue" { 8 } else { 0 };
    let syn = rig.tcp(TCP, SYN);
    let (client, vip) = rig.open(&syn);
    let of_size = |size: usize| {
        Packet::tcp(client, vip, ACK).carrying(&pattern(size - header(case.vip) - 20))
    };
    let too_big =
        || Expect::IcmpError(if rig.is_v4() { (3, 4) } else { (2, 0) }, mtu as u32, "too_big");
    let mut rows = vec![
        rig.forwards("the largest that fits", of_size(mtu)),
        rig.row("one byte more", of_size(mtu + 1), too_big()),
        rig.row("a full frame", of_size(1500), too_big()),
    ];
    if rig.is_v4() {
        let loose = Packet { dont_fragment: false, ..of_size(1500) };
        rows.push(rig.row("a full frame without DF", loose, Expect::Drop("too_big")));
    }
    rig.check(rows);
}

/// The headers of `packet`, and `extra` bytes of what they carry.
fn quote(packet: &Packet, extra: usize) -> Vec<u8> {
    packet.bytes()[..if packet.to.is_ipv4() { 20 } else { 40 } + extra].to_vec()
}

cases!(error_about_a_reply_reaches_the_backend: dsr_v4 dsr_v6 ipip_v4 ipip_6in4 gue_v6 gue_4in6);
fn error_about_a_reply_reaches_the_backend(case: Case) {
    let rig = Rig::new(case);
    let (client, vip) = rig.open(&rig.tcp(TCP, SYN));
    let router = rig.site.router.address(case.vip);
    let about = |packet: Packet, extra| {
        Packet::too_big(router, vip.ip(), 1400, &quote(&packet.carrying(&pattern(1440)), extra))
    };
    rig.check([
        rig.forwards("a long quote", about(Packet::tcp_reply(vip, client, ACK), 500)),
        rig.forwards("a quote of 8 bytes", about(Packet::tcp_reply(vip, client, ACK), 8)),
        rig.forwards("a quote of UDP", about(Packet::udp(rig.at(UDP), client), 8)),
        rig.row(
            "a quote without ports",
            about(Packet::tcp_reply(vip, client, ACK), 2),
            Expect::Pass,
        ),
        rig.row(
            "a quote of the host's port",
            about(Packet::tcp_reply(rig.at(22), client, ACK), 20),
            Expect::Pass,
        ),
        rig.row("a ping", Packet::ping(client.ip(), vip.ip()), Expect::Pass),
    ]);
}

cases!(errors_are_translated_both_ways: nat_v4 nat_v6);
fn errors_are_translated_both_ways(case: Case) {
    let rig = Rig::new(case);
    let router = rig.site.router.address(case.vip);
    let mut rows = Vec::new();
    for (first, extra) in
        [(rig.tcp(TCP, SYN), 8), (rig.tcp(TCP, SYN), 501), (rig.udp(UDP), 8), (rig.udp(UDP), 100)]
    {
        let ((client, vip), (source, backend)) = (first.ends(), rig.open(&first));
        let data = match first.body {
            Body::Tcp { .. } => Packet::tcp(client, vip, ACK),
            _ => first,
        };
        let error = |from, ends: (std::net::SocketAddr, _)| {
            let lost = data.clone().carrying(&pattern(1440)).between(ends.0, ends.1);
            Packet::too_big(from, ends.0.ip(), 1400, &quote(&lost, extra))
        };
        let inward =
            Frame::new(rig.own_mac(), rig.backend_mac(), error(source.ip(), (backend, source)));
        rows.push(rig.row("about a reply", error(router, (vip, client)), Expect::Send(inward)));
        let outward = rig.towards_client(error(vip.ip(), (client, vip)));
        rows.push(rig.row("about a request", error(router, (source, backend)), outward));
    }
    rig.check(rows);
}
