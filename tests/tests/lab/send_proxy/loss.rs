//! Each packet of the handshake is lost, doubled or late.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use lb_tests::{Connection, Host, Site, wait_until};
use socket2::{Domain, Socket, Type};

use super::{GREETING_PORT, PORT, assert_is_known, assert_nothing_is_left, config, site};
use crate::cases::Case;

/// Drops the first packet that matches, as it enters a host or as it leaves.
fn lose_first(host: &Host, hook: &str, packet: &str) {
    host.nft(&format!(
        "table inet loss\ndelete table inet loss
         table inet loss {{ chain c {{ type filter hook {hook} priority 0;
           {packet} numgen inc mod 1000000 0 counter drop; }}; }}"
    ));
}

#[track_caller]
fn assert_lost_one(host: &Host, what: &str) {
    assert!(host.run("nft list table inet loss").contains("packets 1 "), "{what} was never sent");
    host.nft("delete table inet loss");
}

fn one_backend() -> Site {
    let mut site = site();
    site.backends.truncate(1);
    site
}

const BARE_ACK: &str = "tcp flags == ack";
const HEADER: &str = "tcp flags == psh | ack";

#[test]
fn header_arrives_once_and_first_whichever_packet_is_lost() {
    let site = one_backend();
    let daemon = site.start(&config(Case::NAT, &site));
    let (backend, router) = (&site.backends[0].host, &site.router);
    for (vip_port, port) in [(82, PORT), (25, GREETING_PORT)] {
        let to = Case::NAT.at(vip_port);
        let losses = [
            (router, "forward", format!("tcp sport {vip_port} tcp flags == syn | ack")),
            (router, "forward", format!("tcp dport {vip_port} {BARE_ACK}")),
            (backend, "input", format!("tcp dport {port} {HEADER}")),
            (backend, "output", format!("tcp sport {port} {BARE_ACK}")),
        ];
        for (host, hook, packet) in losses {
            lose_first(host, hook, &packet);
            let mut connection = site.client.connect(to).unwrap();
            if port == GREETING_PORT {
                connection.hear().expect(&packet);
            }
            assert_is_known(&mut connection, to);
            assert_lost_one(host, &packet);
        }
    }
    assert_nothing_is_left(&daemon);
}

#[test]
fn backend_with_syn_cookies_gets_a_lost_header_again() {
    let site = one_backend();
    let daemon = site.start(&config(Case::NAT, &site));
    let (backend, to) = (&site.backends[0].host, Case::NAT.at(81));
    backend.sysctl("net.ipv4.tcp_syncookies", "2");
    lose_first(backend, "input", &format!("tcp dport {PORT} {HEADER}"));
    let mut connection = site.client.connect(to).unwrap();
    assert_is_known(&mut connection, to);
    assert_lost_one(backend, "the header");
    // The cookie keeps the window scale in the timestamp, which the header must have echoed.
    assert!(backend.run(&format!("ss -Htin sport :{PORT}")).contains("wscale"));
    drop(connection);
    assert_nothing_is_left(&daemon);
}

#[test]
fn client_that_sends_data_and_closes_with_its_first_ack_is_answered() {
    let (site, to) = (one_backend(), Case::NAT.at(81));
    let daemon = site.start(&config(Case::NAT, &site));
    let socket = site.client.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    // The handshake's last ACK now waits for the data, and the data for the FIN.
    socket.set_tcp_quickack(false).and_then(|()| socket.set_tcp_cork(true)).unwrap();
    socket.connect(&to.into()).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let mut connection = Connection::over(stream).unwrap();
    assert_eq!(connection.hear().unwrap().peer, connection.local_addr());
    connection.wait_closed().unwrap();
    assert_nothing_is_left(&daemon);
}

#[test]
fn header_arrives_once_and_first_when_packets_are_doubled_and_reordered() {
    let site = one_backend();
    let delays = [&site.router, &site.backends[0].host].map(|host| site.lan.delay(host));
    let daemon = site.start(&config(Case::NAT, &site));
    for delay in &delays {
        delay.set(Duration::ZERO, Duration::from_millis(8));
        delay.double_frames();
    }
    let serve = |port| {
        let mut connection = site.client.connect(Case::NAT.at(port)).unwrap();
        if port == 25 {
            connection.hear().unwrap();
        }
        (0..2).for_each(|_| assert_is_known(&mut connection, Case::NAT.at(port)));
    };
    thread::scope(|scope| {
        for port in [81, 82, 25].repeat(3) {
            scope.spawn(move || (0..12).for_each(|_| serve(port)));
        }
    });
    wait_until("the backend has closed all", || site.backends[0].open_connections() == 0);
    ["v1", "v2", "mail"].into_iter().for_each(|service| daemon.wait_flows(service, 0));
}

#[test]
fn client_whose_reset_was_lost_can_use_its_port_again() {
    let (site, to) = (one_backend(), Case::NAT.at(81));
    let daemon = site.start(&config(Case::NAT, &site));
    let connect = || {
        let socket = site.client.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket.bind(&SocketAddr::new(site.client.v4(), 4000).into()).unwrap();
        socket.connect_timeout(&to.into(), Duration::from_secs(10)).unwrap();
        let mut connection = Connection::over(TcpStream::from(socket)).unwrap();
        assert_is_known(&mut connection, to);
    };
    lose_first(&site.router, "forward", "tcp flags & rst == rst");
    connect();
    assert_lost_one(&site.router, "the reset");
    connect();
    assert_nothing_is_left(&daemon);
}
