//! What a host on the segment gets from the daemon's own sockets. See `docs/security.md`.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;

use lb_tests::{Daemon, Family, Host, PATIENCE, Site, uninterrupted, wait_for};
use socket2::{Domain, Protocol, Socket, Type};

use crate::cases::failure;

fn start(sections: &str) -> (Site, Daemon) {
    let site = Site::without_backends();
    let service = "{name: web, vips: 198.18.0.100, port: 80}";
    let config = format!("interface: eth0\nmax_flows: 1024\nservices: [{service}]\n{sections}");
    let daemon = Daemon::start(&site.balancer, &config);
    (site, daemon)
}

#[test]
fn by_default_nothing_listens_on_the_network_and_only_root_has_the_state() {
    let (site, daemon) = start("");
    let sockets = site.balancer.run("ss --no-header --numeric --listening --tcp --udp");
    let addresses: Vec<_> = sockets.lines().filter_map(|it| it.split_whitespace().nth(4)).collect();
    assert_eq!(addresses, ["127.0.0.1:8404"]);
    let http = SocketAddr::new(site.balancer.v4(), 8404);
    assert_eq!(failure(site.router.connect(http)), Some(ErrorKind::ConnectionRefused));

    assert_eq!(daemon.cli("backend add web 198.18.0.11").code, Some(0));
    let host = &site.balancer;
    for path in [host.admin_socket(), host.pin_dir(), host.state_dir().join("overrides.json")] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn sync_says_nothing_to_a_host_that_is_not_a_peer() {
    let (site, daemon) = start("sync: {peers: 198.18.0.1, key: at-least-sixteen-characters}");
    let greeting = |host: &Host| {
        let mut stream = host.enter(|| TcpStream::connect((site.balancer.v4(), 8405))).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut bytes = Vec::new();
        (&mut stream).take(4).read_to_end(&mut bytes).unwrap();
        bytes
    };
    assert_eq!(greeting(&site.neighbour("stranger", 3)), b"");
    daemon.wait_log("198.18.0.3, which is not in `peers`");
    assert_eq!(greeting(&site.router), b"FLSY");
}

#[test]
fn advert_that_crossed_a_router_takes_no_vip() {
    let (site, daemon) = start("vrrp: [{id: 51, vips: 198.18.0.100, version: 3, interval: 100ms}]");
    let vip = Site::vip(Family::V4);
    daemon.wait_status("it is master", |status| status.has_vip(vip));
    // Priority 254, every 40 s.
    let mut advert = [0x31, 51, 254, 1, 0x0f, 0xa0, 0, 0, 198, 18, 0, 100];
    let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&advert).ones_complement();
    advert[6..8].copy_from_slice(&sum.to_ne_bytes());
    let raw = || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(112)));
    let socket = site.router.enter(raw).unwrap();
    let send = |ttl| {
        socket.set_ttl_v4(ttl).unwrap();
        socket.send_to(&advert, &SocketAddr::new(site.balancer.v4(), 0).into()).unwrap();
    };
    send(254);
    let status = daemon.wait_status("it is rejected", |it| it["vrrp"][0]["rejected"]["ttl"] == 1);
    assert!(status["vrrp"][0]["state"] == "master" && status.has_vip(vip));
    send(255);
    daemon.wait_status("one from the segment wins", |it| it["vrrp"][0]["state"] == "backup");
}

#[test]
fn bfd_hears_only_its_neighbour_and_only_from_one_hop_away() {
    const DOWN: u8 = 1 << 6;
    const UP: u8 = 3 << 6;
    let (site, _daemon) = start("bgp: {asn: 64512, neighbors: [{address: 198.18.0.1, bfd: true}]}");
    let [neighbour, stranger] = [&site.router, &site.neighbour("stranger", 3)]
        .map(|host| host.enter(|| UdpSocket::bind((host.v4(), 3784))).unwrap());
    neighbour.set_read_timeout(Some(PATIENCE)).unwrap();
    let receive = || {
        let mut packet = [0; 24];
        uninterrupted(|| neighbour.recv(&mut packet)).expect("the daemon sends BFD");
        packet
    };
    let theirs = receive();
    let send = |socket: &UdpSocket, ttl, state, number| {
        let second = 1_000_000_u32.to_be_bytes();
        let head = [0x20, state, 100, 24, 0, 0, 0, number];
        let packet = [&head, &theirs[4..8], &second, &second, &[0; 4]].concat();
        socket.set_ttl(ttl).unwrap();
        socket.send_to(&packet, (site.balancer.v4(), 3784)).unwrap();
    };
    // Down and then Up bring a session up, and Up alone does not.
    let state_after_up = |number| {
        send(&neighbour, 255, UP, number);
        wait_for("it has been heard", || Some(receive()).filter(|it| it[11] == number))[1] & UP
    };
    send(&stranger, 255, DOWN, 1);
    send(&neighbour, 254, DOWN, 1);
    assert_eq!(state_after_up(2), DOWN);
    send(&neighbour, 255, DOWN, 1);
    assert_eq!(state_after_up(3), UP);
}
