//! ICMP errors that no router sent.

use std::net::SocketAddr;

use lb_tests::packet::{ACK, Body, Frame, Packet, SYN};
use lb_tests::{Family, pattern, wait_for};
use socket2::{Domain, Protocol, Socket, Type};

use super::{COUNTED, GUE_PORT, Rig, TCP};
use crate::cases::{Case, cases};

cases!(errors_end_no_connection: nat_v4 nat_v6 dsr_v4);
fn errors_end_no_connection(case: Case) {
    let rig = Rig::new(case);
    let syn = rig.tcp(COUNTED, SYN);
    let ((client, vip), (source, backend)) = (syn.ends(), rig.open(&syn));
    let open = rig.open_connections(case);
    let (kind, code) = if rig.is_v4() { (3, 3) } else { (1, 4) };
    for lost in [Packet::tcp_reply(vip, client, ACK), Packet::tcp(source, backend, ACK)] {
        let body = Body::Icmp { kind, code, word: 0, quote: lost.bytes() };
        rig.run(&rig.arriving(Packet::new(lost.to, lost.from, body)).bytes());
    }
    assert_eq!(rig.open_connections(case), open);
    let output = rig.run(&rig.arriving(Packet::tcp(client, vip, ACK)).bytes()).1;
    assert_eq!(Frame::parse(&output).unwrap().packet.ends(), (source, backend));
}

cases!(tunnel_mtu_goes_no_lower_than_the_familys_least: gue_v4 gue_4in6);
fn tunnel_mtu_goes_no_lower_than_the_familys_least(case: Case) {
    let rig = Rig::new(case);
    let (header, least, domain, protocol) = match case.backends {
        Family::V4 => (20, 576, Domain::IPV4, Protocol::ICMPV4),
        Family::V6 => (40, 1280, Domain::IPV6, Protocol::ICMPV6),
    };
    let (own, router) = (rig.site.balancer.address(case.backends), &rig.site.router);
    let socket = router.enter(|| Socket::new(domain, Type::RAW, Some(protocol))).unwrap();
    let lost = Packet::udp((own, 50_000).into(), (rig.backend(), GUE_PORT).into()).bytes();
    let large = rig.arriving(rig.tcp(TCP, ACK).carrying(&pattern(1380))).bytes();
    let told = wait_for("the MTU is lowered", || {
        // The MTU never rises, so the first would stand if it were believed.
        for mtu in [least - 1, least] {
            let error = Packet::too_big(router.address(case.backends), own, mtu, &lost).bytes();
            socket.send_to(&error[header..], &SocketAddr::new(own, 0).into()).unwrap();
        }
        match Frame::parse(&rig.run(&large).1).unwrap().packet.body {
            Body::Icmp { word, .. } => Some(word),
            _ => None,
        }
    });
    assert_eq!(told, least - header as u32 - 8);
}
