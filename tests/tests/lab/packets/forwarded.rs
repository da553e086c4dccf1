//! Sound packets.

use std::collections::BTreeSet;

use lb_tests::packet::{ACK, Body, FIN, Frame, Packet, RST, SYN};
use lb_tests::pattern;

use super::{Expect, Rig, Row, TCP, UDP};
use crate::cases::{Case, cases};

/// IPv4 options or an IPv6 options header, of nothing but padding.
pub fn with_options(rig: &Rig, packet: Packet) -> Packet {
    let options = if rig.is_v4() { vec![1, 1, 1, 1, 1, 1, 1, 0] } else { vec![1, 4, 0, 0, 0, 0] };
    Packet { options, ..packet }
}

cases!(client_packets_reach_the_backend: every);
fn client_packets_reach_the_backend(case: Case) {
    let rig = Rig::new(case);
    let (client, vip) = (rig.client(), rig.at(TCP));
    rig.open(&Packet::tcp(client, vip, SYN));
    let segment = |flags| Packet::tcp(client, vip, flags);
    let tagged = |name, vlans: &[(u16, u16)], packet: Packet| Row {
        name,
        input: Frame { vlans: vlans.to_vec(), ..rig.arriving(packet.clone()) }.bytes(),
        expect: Expect::Forward(packet),
    };
    let mut padded = rig.forwards("Ethernet padding", segment(ACK));
    padded.input.extend([0x5a; 6]);

    let mut rows = vec![
        rig.forwards("a SYN", rig.tcp(TCP, SYN)),
        rig.forwards("a SYN with ECN", rig.tcp(TCP, SYN | 0xc0)),
        rig.forwards("an ACK", segment(ACK)),
        rig.forwards("data of odd length", segment(ACK).carrying(b"hello")),
        rig.forwards("a long segment", segment(ACK).carrying(&pattern(1380))),
        padded,
        rig.forwards("options on a SYN", with_options(&rig, rig.tcp(TCP, SYN))),
        rig.forwards("options on data", with_options(&rig, segment(ACK).carrying(b"hello"))),
        tagged("a VLAN tag on a SYN", &[(0x8100, 7)], rig.tcp(TCP, SYN)),
        rig.forwards("a datagram", rig.udp(UDP).carrying(b"hello")),
        rig.forwards("an empty datagram", rig.udp(UDP)),
        rig.forwards("options on a datagram", with_options(&rig, rig.udp(UDP).carrying(b"hi"))),
        rig.forwards("a FIN", segment(FIN | ACK)),
        rig.forwards("a reset", segment(RST)),
    ];
    if rig.is_v4() {
        let ports = (rig.client().port(), UDP);
        let bare = Packet {
            body: Body::Udp { ports, checksum: false, payload: vec![1; 9] },
            ..rig.udp(UDP)
        };
        rows.push(rig.forwards("a datagram with no checksum", bare));
        rows.push(rig.forwards("no DF", Packet { dont_fragment: false, ..rig.tcp(TCP, SYN) }));
    }
    let mut double = tagged("two VLAN tags", &[(0x88a8, 5), (0x8100, 7)], rig.tcp(TCP, SYN));
    if case.is_nat() {
        double.expect = Expect::Drop("vlan_depth");
        rows.push(rig.row(
            "an unknown flow",
            rig.tcp(TCP, ACK).carrying(b"late"),
            Expect::Reset("unknown_flow"),
        ));
        rows.push(rig.row(
            "a reset of an unknown flow",
            rig.tcp(TCP, RST),
            Expect::Drop("unknown_flow"),
        ));
    } else {
        rows.push(rig.forwards("an unknown flow", rig.tcp(TCP, ACK)));
    }
    rows.push(double);
    rig.check(rows);
}

cases!(replies_reach_the_client: nat_v4 nat_v6);
fn replies_reach_the_client(case: Case) {
    let rig = Rig::new(case);
    let (syn, query) = (rig.tcp(TCP, SYN), rig.udp(UDP));
    let (tcp, udp) = (rig.open(&syn), rig.open(&query));
    let reply = |name, first: &Packet, packet: Packet| {
        let (client, vip) = first.ends();
        let expect = rig.towards_client(packet.clone().between(vip, client));
        Row { name, input: rig.sent_by_backend(packet), expect }
    };
    let segment = |flags| Packet::tcp_reply(tcp.1, tcp.0, flags);
    let stranger = (rig.site.router.address(case.vip), tcp.1.port()).into();

    let tagged = Frame { vlans: vec![(0x8100, 7)], ..rig.arriving(rig.tcp(TCP, SYN)) };
    let (source, backend) = Frame::parse(&rig.run(&tagged.bytes()).1).unwrap().packet.ends();
    let (client, vip) = tagged.packet.ends();
    let packet = Packet::tcp_reply(vip, client, SYN | ACK);

    rig.check([
        reply("data", &syn, segment(ACK).carrying(b"hello")),
        reply("a full segment", &syn, segment(ACK).carrying(&pattern(1440))),
        reply("options", &syn, with_options(&rig, segment(ACK))),
        reply("a datagram", &query, Packet::udp(udp.1, udp.0).carrying(b"hello")),
        rig.row("a stranger to that port", Packet::tcp_reply(stranger, tcp.0, ACK), Expect::Pass),
        Row {
            name: "a reply to a client on a VLAN",
            input: rig.sent_by_backend(Packet::tcp_reply(backend, source, SYN | ACK)),
            expect: Expect::Send(Frame {
                from: tagged.to,
                to: tagged.from,
                vlans: tagged.vlans,
                packet,
            }),
        },
        reply("a FIN", &syn, segment(FIN | ACK)),
        reply("a reset", &syn, segment(RST)),
    ]);
}

cases!(checksums_are_right_for_every_sum: nat_v4 nat_v6 gue_v6 gue_4in6);
fn checksums_are_right_for_every_sum(case: Case) {
    let rig = Rig::new(case);
    let datagram = rig.udp(UDP);
    let (program, ifindex) = (&rig.program, rig.site.balancer.ifindex("eth0"));
    let mut frame = rig.arriving(datagram.clone());
    // One of these gives each checksum, UDP's special zero among them.
    rig.site.balancer.enter(|| {
        for word in 0..=u16::MAX {
            frame.packet = datagram.clone().carrying(&word.to_be_bytes());
            let (_, output) = program.run(ifindex, &frame.bytes()).unwrap();
            let got = Frame::parse(&output).unwrap_or_else(|error| panic!("{word}: {error}"));
            assert!(
                matches!(got.packet.body, Body::Udp { checksum: true, .. }),
                "{word}: no checksum"
            );
        }
    });
}

cases!(gue_source_port_follows_the_flow: gue_v4 gue_v6);
fn gue_source_port_follows_the_flow(case: Case) {
    let rig = Rig::new(case);
    let port = |packet| {
        Frame::parse(&rig.run(&rig.arriving(packet).bytes()).1).unwrap().packet.ends().0.port()
    };
    let ports: BTreeSet<_> = (0..100)
        .map(|_| {
            let client = rig.client();
            let [syn, ack] = [SYN, ACK].map(|flags| port(Packet::tcp(client, rig.at(TCP), flags)));
            assert_eq!(syn, ack);
            syn
        })
        .collect();
    assert!(ports.len() > 90, "100 flows had {} ports", ports.len());
}
