//! What a busy host and slow HTTP clients cost a daemon that has many backends.
//!
//! The backends are not checked, since checks would cost more CPU than what is measured.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lb_tests::{Family, Host, Site};

use super::builds::{Build, Refused};
use super::report::{Reading, Report, alternate, thousands};
use super::testbed::{Testbed, wait_serving};
use super::{Options, usage};

pub const ROUTE_CHANGES: &str = "CPU, 10 route changes a second";
pub const STALLED_CLIENTS: &str = "peak memory, 128 stalled scrapes";
pub const BACKENDS: u16 = SERVICES * SERVICE_BACKENDS;

const SERVICES: u16 = 15;
const SERVICE_BACKENDS: u16 = 1000;
const CLIENTS: usize = 128;
const HTTP_PORT: u16 = 8404;

pub fn label(backends: u16) -> String {
    format!("{} backends", thousands(backends))
}

struct Sample {
    idle_cpu: f64,
    busy_cpu: f64,
    idle_memory: f64,
    peak_memory: f64,
}

const READINGS: [Reading<Sample>; 4] = [
    ("CPU, no route changes", "% of a core", |it| it.idle_cpu),
    (ROUTE_CHANGES, "% of a core", |it| it.busy_cpu),
    ("memory, no scrapes", "MiB", |it| it.idle_memory / usage::MEBIBYTE),
    (STALLED_CLIENTS, "MiB", |it| it.peak_memory / usage::MEBIBYTE),
];

/// Adds and deletes a route that leads to no backend, ten times a second in all.
fn change_routes(testbed: &Testbed, seconds: u32) {
    let (start, gateway) = (Instant::now(), testbed.backends.v4());
    for (verb, number) in ["add", "delete"].into_iter().cycle().zip(1..=10 * seconds) {
        testbed.balancer.ip(&format!("route {verb} 198.18.200.0/24 via {gateway}"));
        thread::sleep((Duration::from_millis(100) * number).saturating_sub(start.elapsed()));
    }
}

/// The start of the reply, which stays unread. It is empty if the daemon closed the connection.
fn peek(client: &TcpStream) -> Option<Vec<u8>> {
    let mut start = [0; 12];
    match client.peek(&mut start) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        length => Some(start[..length.unwrap_or(0)].to_vec()),
    }
}

/// Asks for `/metrics` on each connection and reads nothing. It ends once every reply has begun,
/// or after `limit`, since a daemon may make clients wait.
fn stall_scrapes(balancer: &Host, limit: Duration) -> Result<()> {
    let scrape = |_| {
        let mut client = balancer.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, HTTP_PORT)))?;
        client.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
        client.set_nonblocking(true)?;
        Ok(client)
    };
    let clients = (0..CLIENTS).map(scrape).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    while start.elapsed() < limit && clients.iter().any(|client| peek(client).is_none()) {
        thread::sleep(Duration::from_millis(100));
    }
    // A streamed reply is still being made after it has begun.
    thread::sleep(limit / 10);
    let served = clients.iter().filter_map(peek).any(|reply| reply == b"HTTP/1.1 200");
    ensure!(served, "no client of /metrics was served");
    Ok(())
}

fn sample(options: &Options, build: &Build, backends: u16) -> Result<Result<Sample, Refused>> {
    let testbed = Testbed::with_routed_backends();
    let mut config = format!(
        "interface: eth0\nhttp: {{listen: '127.0.0.1:{HTTP_PORT}'}}\n\
         defaults: {{check: {{type: none}}, vips: [{}]}}\nservices:\n",
        Site::vip(Family::V4)
    );
    for service in 0..SERVICES {
        let (port, pool) = (Testbed::FIRST_PORT + service, Testbed::routed_pool(service, backends));
        config += &format!("  - {{name: s{service}, port: {port}, backends: {pool:?}}}\n");
    }
    let mut daemon = build.spawn(&testbed.balancer, &config);
    if let Some(refused) = wait_serving(&mut daemon)? {
        return Ok(Err(refused));
    }
    // Lets the last tables be written.
    thread::sleep(Duration::from_secs(1));

    // Over the planned time, so that a slow machine cannot lower the share.
    let seconds = options.size(10, 1);
    let share = |used: Duration| 100.0 * used.as_secs_f64() / f64::from(seconds);
    let idle = usage::cpu_time(&daemon, || thread::sleep(Duration::from_secs(seconds.into())))?;
    let busy = usage::cpu_time(&daemon, || change_routes(&testbed, seconds))?;

    let limit = Duration::from_secs(options.size(60, 10));
    let idle_memory = usage::resident_bytes(&daemon.process)?;
    let peak_memory =
        usage::peak_resident_bytes(&daemon, || stall_scrapes(&testbed.balancer, limit))?;
    Ok(Ok(Sample { idle_cpu: share(idle), busy_cpu: share(busy), idle_memory, peak_memory }))
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (builds, backends) = (options.builds()?, options.size(SERVICE_BACKENDS, 4));
    let samples = alternate("stress", options.rounds().min(3), &builds, |build, _| {
        sample(options, build, backends)
    })?;
    let names = builds.iter().map(|build| build.name(&label(SERVICES * backends)));
    report.add_readings(&READINGS, names.zip(samples));
    Ok(())
}
