//! The kinds of client that each set-up of the matrix must serve.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;

use lb_tests::{Answer, Connection, Family, Host, PATIENCE, Site, pattern, wait_for};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::{statistic, web};

const BULK: usize = 200_000;

type Kind = fn(&Host, SocketAddr) -> io::Result<bool>;

const KINDS: [(&str, Kind); 6] = [
    ("kept alive", kept_alive),
    ("TLS", |host, to| connect(host, to)?.tls()?.ask().map(|_| true)),
    ("bulk", |host, to| Ok(connect(host, to)?.echo(&pattern(BULK))? == pattern(BULK))),
    ("half-closed", half_closed),
    ("TCP Fast Open", fast_open),
    ("a reused port", reused_port),
];

fn connect(host: &Host, to: SocketAddr) -> io::Result<Connection> {
    let connection = host.connect_within(to, PATIENCE)?;
    connection.set_timeout(PATIENCE);
    Ok(connection)
}

fn kept_alive(host: &Host, to: SocketAddr) -> io::Result<bool> {
    let mut connection = connect(host, to)?;
    Ok(connection.ask()? == connection.ask()?)
}

fn half_closed(host: &Host, to: SocketAddr) -> io::Result<bool> {
    let (connection, mut reply) = (connect(host, to)?, Vec::new());
    let mut socket = connection.socket();
    write!(socket, "GET /bytes/{BULK} HTTP/1.1\r\n\r\n")?;
    socket.shutdown(Shutdown::Write)?;
    socket.read_to_end(&mut reply)?;
    Ok(reply.ends_with(&pattern(BULK)))
}

/// The first connection fetches a cookie, and the later ones send their request in the SYN.
fn fast_open(host: &Host, to: SocketAddr) -> io::Result<bool> {
    for _ in 0..4 {
        let socket = host.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None))?;
        setsockopt(&socket, sockopt::TcpFastOpenConnect, &true)?;
        socket.connect(&to.into())?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let (mut stream, mut reply) = (TcpStream::from(socket), String::new());
        stream.write_all(b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")?;
        stream.read_to_string(&mut reply)?;
        if !reply.starts_with("HTTP/1.1 200") {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Resets `resets` connections from one port, each after a request, and returns the next one.
pub fn reuse_port(
    host: &Host,
    port: u16,
    to: SocketAddr,
    resets: usize,
) -> io::Result<(Connection, Answer)> {
    let from = (host.address(Family::of(to.ip())), port);
    let open = || -> io::Result<_> {
        // Another test's child process may hold a copy of the last socket for a moment.
        let is_free = |it: &io::Result<_>| !matches!(it, Err(it) if it.kind() == io::ErrorKind::AddrNotAvailable);
        let mut connection =
            wait_for("the port is free", || Some(host.connect_from(from, to)).filter(is_free))?;
        connection.ask().map(|answer| (connection, answer))
    };
    for _ in 0..resets {
        open()?.0.reset();
    }
    open()
}

fn reused_port(host: &Host, to: SocketAddr) -> io::Result<bool> {
    reuse_port(host, 700, to, 2)?.0.reset();
    Ok(true)
}

#[track_caller]
pub fn assert_every_client_is_served(site: &Site) {
    let mut failures = try_every_client(site);
    // Linux resets a connection that began with a SYN cookie if another CPU handles its second
    // segment first. That befalls one run in a hundred, behind HAProxy too.
    let mut servers = site.backends.iter().map(|it| &it.host).chain([&site.balancer]);
    let has_bad_cookie = |host| statistic(host, "TcpExtSyncookiesFailed") > 0;
    if failures.len() == 1 && servers.any(has_bad_cookie) {
        failures = try_every_client(site);
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

/// Runs every kind, in both families, from each place where a cluster has clients.
fn try_every_client(site: &Site) -> Vec<String> {
    let from = |host: &Host, to: SocketAddr| {
        let failure = |(name, kind): (&str, Kind)| match kind(host, to) {
            Ok(true) => None,
            outcome => Some(format!("{name}, from {} to {to}: {outcome:?}", host.name())),
        };
        KINDS.into_iter().filter_map(failure).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let hosts = [&site.client, &site.balancer, &site.backends[0].host];
        let runs =
            hosts.map(|host| Family::BOTH.map(|it| scope.spawn(move || from(host, web(it)))));
        runs.into_iter().flatten().flat_map(|run| run.join().unwrap()).collect()
    })
}
