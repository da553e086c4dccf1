//! A client tries to put its own header in front.

use std::net::{SocketAddr, TcpStream};

use lb_tests::bpf::Verdict;
use lb_tests::packet::{ACK, Body, CLIENT_ISN, FIN, Frame, Packet, RST, SERVER_ISN, SYN};
use lb_tests::{Connection, Daemon, Host, Site};
use socket2::{Domain, Socket, Type};

use super::{config, serve_with_header, site};
use crate::cases::{Case, cases};

const FORGED: &[u8] = b"PROXY TCP4 198.19.9.9 198.19.9.9 9 9\r\n";

#[test]
fn fast_open_data_comes_after_the_header() {
    let mut site = Site::without_backends();
    let backend = site.neighbour("b1", 11);
    // Both ends use Fast Open on every connection, with no cookie.
    backend.sysctl("net.ipv4.tcp_fastopen", &0x603.to_string());
    site.client.sysctl("net.ipv4.tcp_fastopen", "5");
    serve_with_header(site.serve_on(&backend));
    let _daemon = site.start(&config(Case::NAT, &site));
    let send_in_syn = |data: &[u8]| {
        let socket = site.client.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.send_to_with_flags(data, &Case::NAT.at(81).into(), libc::MSG_FASTOPEN).unwrap();
        let mut connection = Connection::over(TcpStream::from(socket)).unwrap();
        assert_eq!(connection.hear().unwrap().peer, connection.local_addr());
    };
    send_in_syn(b"GET / HTTP/1.1\r\n\r\n");
    // The lab's server takes the second header for a request's first line.
    send_in_syn(&[FORGED, b"\r\n"].concat());
    let counters = site.client.run("nstat -az TcpExtTCPFastOpenActiveFail");
    assert!(counters.contains(" 2 "), "the SYNs had no data: {counters}");
}

/// Runs made-up packets through the XDP program, and shows what it sends.
struct Wire {
    daemon: Daemon,
    site: Site,
}

impl Wire {
    fn send(&self, from: &Host, packet: Packet) -> Option<Packet> {
        let balancer = &self.site.balancer;
        let frame = Frame::new(from.interface(0).mac, balancer.interface(0).mac, packet).bytes();
        let (program, ifindex) = (self.daemon.program(), balancer.ifindex("eth0"));
        let (verdict, out) = balancer.enter(|| program.run(ifindex, &frame)).unwrap();
        (verdict == Verdict::Tx).then(|| Frame::parse(&out).unwrap().packet)
    }

    fn request(&self, packet: Packet) -> Option<Packet> {
        self.send(&self.site.router, packet)
    }

    fn reply(
        &self,
        (nat, backend): (SocketAddr, SocketAddr),
        flags: u8,
        isn: u32,
        acknowledged: u32,
    ) -> Option<Packet> {
        let mut packet = Packet::tcp_reply(backend, nat, flags);
        if let Body::Tcp { seq, ack, .. } = &mut packet.body {
            (*seq, *ack) = (isn + u32::from(flags & SYN == 0), acknowledged);
        }
        self.send(&self.site.backends[0].host, packet)
    }
}

/// Its sequence number, what it acknowledges, and its data.
fn contents(packet: Option<Packet>) -> (u32, u32, Vec<u8>) {
    let Some(Packet { body: Body::Tcp { seq, ack, payload, .. }, .. }) = packet else {
        panic!("no segment was sent: {packet:?}");
    };
    (seq, ack, payload)
}

cases!(no_data_of_the_client_gets_into_the_headers_place: nat_v4 nat_v6);
fn no_data_of_the_client_gets_into_the_headers_place(case: Case) {
    let mut site = site();
    site.backends.truncate(1);
    let wire = Wire { daemon: site.start(&config(case, &site)), site };
    let (client, vip) = (SocketAddr::new(wire.site.client.address(case.vip), 4000), case.at(81));
    let family = if vip.is_ipv4() { 4 } else { 6 };
    let header = format!("PROXY TCP{family} {} {} 4000 81\r\n", client.ip(), vip.ip()).into_bytes();
    let (first, gap) = (CLIENT_ISN + 1, CLIENT_ISN + 1 - header.len() as u32);
    let segment = |flags| Packet::tcp(client, vip, flags);
    let assert_forgeries_fail = |when: &str| {
        for flags in [ACK, 0, FIN | ACK, SYN | ACK] {
            for sequence in [gap - 10, gap, first - 1] {
                let forged = segment(flags).with_sequence(sequence).carrying(FORGED);
                assert_eq!(wire.request(forged), None, "{when}, flags {flags}, at {sequence}");
            }
        }
        // A SYN cookie is still valid when both numbers have moved.
        for shift in [first - gap, 1000] {
            let mut forged = segment(ACK).carrying(FORGED);
            if let Body::Tcp { seq, ack, .. } = &mut forged.body {
                (*seq, *ack) = (gap + shift, SERVER_ISN + 1 + shift);
            }
            assert_eq!(wire.request(forged), None, "{when}, moved by {shift}");
        }
    };

    let syn = wire.request(segment(SYN).carrying(FORGED));
    let inside = syn.as_ref().unwrap().ends();
    assert_eq!(contents(syn), (gap - 1, 0, Vec::new()));
    assert_forgeries_fail("before the SYN-ACK");
    assert_eq!(contents(wire.reply(inside, SYN | ACK, SERVER_ISN, gap)).1, first);
    assert_forgeries_fail("before the ACK");
    // A SYN may have a forged source, so nothing but the client's exact ACK releases the header.
    assert_eq!(wire.reply(inside, ACK, SERVER_ISN, gap), None);

    let expected = (gap, SERVER_ISN + 1, header);
    assert_eq!(contents(wire.request(segment(ACK))), expected);
    assert_forgeries_fail("before the header is acknowledged");
    assert_eq!(contents(wire.reply(inside, ACK, SERVER_ISN + 700, gap)), expected);
    let keepalive = segment(ACK).with_sequence(first - 1).carrying(b"P");
    assert_eq!(contents(wire.request(keepalive)), expected);
    assert_eq!(contents(wire.reply(inside, ACK, SERVER_ISN, first)).1, first);

    // A backend that had lost the connection would take another on its ports.
    assert_eq!(wire.request(segment(SYN).with_sequence(first + 5000)), None);

    assert_eq!(contents(wire.request(segment(RST))).0, first);
    assert_forgeries_fail("after a reset");
}

#[test]
fn resets_of_a_whole_first_flight_are_hidden_and_the_headers_is_not() {
    let mut site = site();
    site.backends.truncate(1);
    let wire = Wire { daemon: site.start(&config(Case::NAT, &site)), site };
    // No real client may answer the probes.
    wire.site
        .router
        .nft("table inet t { chain c { type filter hook forward priority 0; drop; }; }");
    let client = SocketAddr::new(wire.site.client.address(Case::NAT.vip), 4000);
    let segment = |flags| Packet::tcp(client, Case::NAT.at(81), flags);
    let syn = wire.request(segment(SYN));
    let (inside, gap) = (syn.as_ref().unwrap().ends(), contents(syn).0 + 1);
    wire.reply(inside, SYN | ACK, SERVER_ISN, gap).unwrap();

    let data = || contents(wire.request(segment(ACK).carrying(b"data"))).2;
    assert_eq!(data(), b"data");
    for _ in 0..10 {
        assert_eq!(wire.reply(inside, RST, SERVER_ISN, 0), None);
        assert!(data().starts_with(b"PROXY "));
    }
    wire.request(segment(ACK)).unwrap();
    assert!(data().starts_with(b"PROXY "), "a backend with a full queue would reset data");
    assert!(wire.reply(inside, RST, SERVER_ISN, 0).is_some());
}
