//! Packets that are not ours, or not sound.

use lb_tests::bpf::Verdict;
use lb_tests::packet::{ACK, Body, Frame, Packet, SYN};
use lb_tests::pattern;

use super::forwarded::with_options;
use super::{Expect, Rig, Row, TCP, UDP};
use crate::cases::{Case, cases};

fn edited(
    name: &'static str,
    frame: &Frame,
    expect: Expect,
    edit: impl FnOnce(&mut Vec<u8>),
) -> Row {
    let mut input = frame.bytes();
    edit(&mut input);
    Row { name, input, expect }
}

cases!(what_is_not_for_a_service_goes_to_the_host_unchanged: nat_v4 nat_v6 ipip_v4 dsr_v6);
fn what_is_not_for_a_service_goes_to_the_host_unchanged(case: Case) {
    let rig = Rig::new(case);
    let (client, vip) = rig.tcp(TCP, SYN).ends();
    rig.open(&Packet::tcp(client, vip, SYN));
    let own = (rig.site.balancer.address(case.vip), TCP).into();
    let established = rig.arriving(Packet::tcp(client, vip, ACK));
    let for_mac = |name, to| Row {
        name,
        input: Frame { to, ..established.clone() }.bytes(),
        expect: Expect::Pass,
    };
    let sctp = Body::Other { protocol: 132, bytes: [9, 9, 0, TCP as u8].repeat(8) };
    let first =
        |packet| Packet { fragment: Some((0, true)), dont_fragment: !rig.is_v4(), ..packet };
    rig.check([
        rig.row("the host's address", Packet::tcp(client, own, SYN), Expect::Pass),
        rig.row(
            "the host's address, with options",
            with_options(&rig, Packet::tcp(client, own, SYN)),
            Expect::Pass,
        ),
        rig.row(
            "the host's fragment",
            first(Packet::udp(client, own).carrying(&pattern(64))),
            Expect::Pass,
        ),
        rig.row("another port of the VIP", rig.tcp(22, SYN), Expect::Pass),
        rig.row("UDP to a TCP service's port", rig.udp(TCP), Expect::Pass),
        rig.row("TCP to a UDP service's port", rig.tcp(UDP, SYN), Expect::Pass),
        rig.row("another protocol", Packet::new(client.ip(), vip.ip(), sctp), Expect::Pass),
        rig.row("a ping", Packet::ping(client.ip(), vip.ip()), Expect::Pass),
        for_mac("another host's MAC", [2, 0, 0, 0, 0, 99]),
        for_mac("a MAC that differs in its first byte", [6, 0, 0, 0, 0, 2]),
        for_mac("the broadcast MAC", [0xff; 6]),
        edited("ARP's EtherType", &established, Expect::Pass, |it| {
            it[12..14].copy_from_slice(&[8, 6])
        }),
        edited("a wrong IP version", &established, Expect::Pass, |it| it[14] ^= 0x20),
    ]);
}

cases!(unsound_packets_for_a_service_are_dropped_and_counted: nat_v4 nat_v6 ipip_v4 gue_v6);
fn unsound_packets_for_a_service_are_dropped_and_counted(case: Case) {
    let rig = Rig::new(case);
    let (client, vip) = rig.tcp(TCP, SYN).ends();
    rig.open(&Packet::tcp(client, vip, SYN));
    let data = Packet::tcp(client, vip, ACK).carrying(&pattern(20));
    let frame = rig.arriving(data.clone());
    let (length_at, tcp) = if rig.is_v4() { (17, 34) } else { (19, 54) };
    let fragment = |offset, more, packet| Packet {
        fragment: Some((offset, more)),
        dont_fragment: false,
        ..packet
    };
    let truncated = || Expect::Drop("truncated");
    rig.check([
        edited("data cut short", &frame, truncated(), |it| it.truncate(tcp + 30)),
        edited("a TCP header cut short", &frame, truncated(), |it| it.truncate(tcp + 12)),
        edited("a UDP header cut short", &rig.arriving(rig.udp(UDP)), truncated(), |it| {
            it.truncate(tcp + 6)
        }),
        edited("an IP length that ends inside TCP's header", &frame, truncated(), |it| {
            it[length_at] -= 30
        }),
        edited("a TCP header longer than the packet", &frame, truncated(), |it| {
            it[tcp + 12] = 0xf0
        }),
        edited("a TCP header of four words", &frame, Expect::Drop("malformed"), |it| {
            it[tcp + 12] = 0x40
        }),
        rig.row(
            "a first fragment of TCP",
            fragment(0, true, data.clone()),
            Expect::Drop("fragment"),
        ),
        rig.row(
            "a first fragment of UDP",
            fragment(0, true, rig.udp(UDP)),
            Expect::Drop("fragment"),
        ),
        rig.row(
            "a middle fragment that looks like ports",
            fragment(1, true, data.clone()),
            Expect::Pass,
        ),
        rig.row("a last fragment that looks like ports", fragment(185, false, data), Expect::Pass),
    ]);
}

cases!(no_prefix_of_a_packet_is_ever_forwarded: nat_v4 nat_v6 ipip_6in4 gue_4in6);
fn no_prefix_of_a_packet_is_ever_forwarded(case: Case) {
    let rig = Rig::new(case);
    let (client, vip) = rig.tcp(TCP, SYN).ends();
    rig.open(&Packet::tcp(client, vip, SYN));
    let data = Packet::tcp(client, vip, ACK).carrying(b"hello");
    let reply = Packet::tcp_reply(vip, client, ACK).bytes();
    let frames = [
        rig.arriving(data.clone()),
        Frame { vlans: vec![(0x8100, 7)], ..rig.arriving(with_options(&rig, data)) },
        rig.arriving(rig.udp(UDP).carrying(b"hello")),
        rig.arriving(Packet::too_big(client.ip(), vip.ip(), 1400, &reply)),
    ];
    for whole in frames.iter().map(Frame::bytes) {
        assert_eq!(rig.run(&whole).0, Verdict::Tx);
        for prefix in (14..whole.len()).map(|length| &whole[..length]) {
            match rig.run(prefix) {
                (Verdict::Drop, _) => {}
                (Verdict::Pass, output) => assert_eq!(output, prefix),
                (verdict, _) => panic!("{verdict:?} for {} bytes of {whole:02x?}", prefix.len()),
            }
        }
    }
}
