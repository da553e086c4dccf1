//! The daemon itself, with `nat` services whose backends are all checked every two seconds.
//!
//! No two services have a backend in common, so they can share neither a check nor a Maglev table.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lb_tests::bpf::{Program, Verdict};
use lb_tests::packet::{Frame, Packet, RST, SYN};
use lb_tests::{Daemon, Family, Site};

use super::builds::{Build, Refused};
use super::check_server::CheckServer;
use super::report::{Reading, Report, alternate, median, thousands};
use super::testbed::{DEADLINE, Testbed, wait_serving};
use super::{Options, usage};

pub const RELOAD: &str = "reload";
pub const ADD_SERVICE: &str = "add one service";
pub const LOADS: &str = "programs loaded to add it";
pub const REACTION: &str = "from a failed check to the map";
pub const WRITES: &str = "map writes for a failed backend";
pub const MEMORY: &str = "resident memory";
pub const MEMORY_WITH_MAPS: &str = "with maps, less the flow table";
pub const IDLE: &str = "idle CPU";
pub const SHARED_CHECKS: &str = "checks of 3 shared backends";

/// The limit on services. At this size, the service that is added is the last one allowed.
pub const MOST_SERVICES: u16 = 10_000;

/// Not the check's port, so that the path probes are measured too, nor another of nginx's.
const BACKEND_PORT: u16 = 8000;

/// The kernel answers the path probes, which never finish a handshake.
fn listen(testbed: &Testbed) -> Result<TcpListener> {
    Ok(testbed.backends.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, BACKEND_PORT)))?)
}

pub fn label(services: u16, backends: u16) -> String {
    let plural = if services == 1 { "" } else { "s" };
    format!("{} service{plural} of {}", thousands(services), thousands(backends))
}

/// Service `s0` is checked over HTTP, on a [`CheckServer`]. The others are checked over TCP, on nginx.
fn config(services: u16, backends: u16, first_weight: u16) -> String {
    let mut config = format!(
        "interface: eth0\ndefaults: {{check: {{port: 80}}, backend_port: {BACKEND_PORT}, vips: [{}]}}\nservices:\n",
        Site::vip(Family::V4)
    );
    for service in 0..services {
        let pool = Testbed::routed_pool(service, backends);
        let port = Testbed::FIRST_PORT + service;
        config += &format!("  - name: s{service}\n    port: {port}\n    backends: {pool:?}\n");
        if service == 0 {
            config += &format!(
                "    balance: source\n    weight: {first_weight}\n    \
                 check: {{type: http, port: {}, rise: 1, fall: 1}}\n",
                CheckServer::PORT
            );
        }
    }
    config
}

struct Sample {
    start: f64,
    reload: f64,
    add_service: f64,
    loads: f64,
    reaction: f64,
    writes: f64,
    memory: f64,
    memory_with_maps: f64,
    idle: f64,
}

const READINGS: [Reading<Sample>; 9] = [
    ("start, until every service is loaded", "ms", |it| it.start),
    (RELOAD, "ms", |it| it.reload),
    (ADD_SERVICE, "ms", |it| it.add_service),
    (LOADS, "", |it| it.loads),
    (REACTION, "ms", |it| it.reaction),
    (WRITES, "", |it| it.writes),
    (MEMORY, "MiB", |it| it.memory / usage::MEBIBYTE),
    (MEMORY_WITH_MAPS, "MB", |it| it.memory_with_maps / 1e6),
    (IDLE, "% of a core", |it| it.idle),
];

/// Runs the program on a SYN from one client, and then resets that connection.
fn send_syn(
    testbed: &Testbed,
    program: &Program,
    service: u16,
    attempt: u32,
) -> Result<(Verdict, Vec<u8>)> {
    let traffic = testbed.traffic(Family::V4, 1);
    let client = SocketAddr::new(traffic.ends(1).0.ip(), 1024 + (attempt % 60_000) as u16);
    let vip = SocketAddr::new(traffic.vip.ip(), Testbed::FIRST_PORT + service);
    let send =
        |flags| program.run(testbed.ifindex, &traffic.frame(Packet::tcp(client, vip, flags)));
    testbed.balancer.enter(|| {
        let answer = send(SYN)?;
        send(RST)?;
        Ok(answer)
    })
}

fn is_loaded(testbed: &Testbed, service: u16, attempt: u32) -> Result<bool> {
    let Ok(program) = Program::pinned(&testbed.balancer.pin_dir().join("xdp")) else {
        return Ok(false);
    };
    Ok(send_syn(testbed, &program, service, attempt)?.0 != Verdict::Pass)
}

/// Polls finely, since the moment is what is measured.
fn moment_when(what: &str, mut condition: impl FnMut(u32) -> Result<bool>) -> Result<Instant> {
    let start = Instant::now();
    let mut attempt = 1;
    while !condition(attempt)? {
        ensure!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(300));
        attempt += 1;
    }
    Ok(Instant::now())
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// Fails the backend that one client of `s0` gets, and times how long that client still gets it.
fn reaction(testbed: &Testbed, daemon: &Daemon, server: &CheckServer) -> Result<f64> {
    // The daemon may still be busy with the last request or failure.
    thread::sleep(Duration::from_millis(300));
    let program = daemon.xdp_entry();
    let chosen = |attempt| -> Result<IpAddr> {
        Ok(Frame::parse(&send_syn(testbed, &program, 0, attempt)?.1)?.packet.to)
    };
    let backend = chosen(0)?;
    server.fail(backend);
    let moved = moment_when("the failed backend is avoided", |it| Ok(chosen(it)? != backend))?;
    let failed = server.first_failure(backend).with_context(|| {
        format!("{backend} was avoided before it failed a check:\n{}", daemon.log())
    })?;
    Ok(milliseconds(moved - failed))
}

/// Milliseconds until `fairlead reload` has returned and the program has the last service.
fn reload(
    testbed: &Testbed,
    daemon: &Daemon,
    (services, backends): (u16, u16),
) -> Result<Result<f64, Refused>> {
    daemon.write_config(&config(services, backends, 50));
    let asked = Instant::now();
    let outcome = daemon.cli("reload");
    if !outcome.succeeded() {
        ensure!(daemon.try_status().is_some(), "a reload ended the daemon:\n{}", daemon.log());
        return Ok(Err(Refused::from_output(&outcome.stderr)));
    }
    let done = moment_when("the reload is in force", |it| is_loaded(testbed, services - 1, it))?;
    Ok(Ok(milliseconds(done - asked)))
}

fn sample(
    options: &Options,
    build: &Build,
    (services, backends): (u16, u16),
) -> Result<Result<Sample, Refused>> {
    let testbed = Testbed::with_routed_backends();
    let _nginx = testbed.backends.nginx(1);
    let (server, _listener) = (CheckServer::start(&testbed.backends)?, listen(&testbed)?);

    let text = config(services, backends, 100);
    // Mounts the BPF filesystem, which is no part of a start.
    testbed.balancer.bpf_dir();
    let launched = Instant::now();
    let mut daemon = build.spawn(&testbed.balancer, &text);
    let started = moment_when("the program knows the last service", |attempt| {
        Ok(!daemon.process.is_running() || is_loaded(&testbed, services - 1, attempt)?)
    })?;
    if let Some(refused) = wait_serving(&mut daemon)? {
        return Ok(Err(refused));
    }
    // Lets the last tables be written.
    thread::sleep(Duration::from_secs(1));

    // A whole number of check intervals.
    let idle_time = Duration::from_secs(options.size(4, 2));
    let idle = usage::cpu_time(&daemon, || thread::sleep(idle_time))?;
    let memory = usage::resident_bytes(&daemon.process)?;
    let memory_with_maps = memory + usage::map_bytes(&daemon)?;

    let failures = options.size(3, 1).min(backends - 1);
    let writes = daemon.status().counter("map_writes");
    let reactions = (0..failures).map(|_| reaction(&testbed, &daemon, &server));
    let reaction = median(&reactions.collect::<Result<Vec<_>>>()?);
    let writes = daemon.status().counter("map_writes") - writes;

    let before = services.min(MOST_SERVICES - 1);
    let mut times = Vec::new();
    let mut loads = 0;
    // The first reload changes one service's weights, and the last adds a service.
    for count in [services, before, before + 1] {
        let programs = usage::program_ids(&daemon)?;
        match reload(&testbed, &daemon, (count, backends))? {
            Ok(time) => times.push(time),
            Err(refused) => return Ok(Err(refused)),
        }
        loads = usage::program_ids(&daemon)?.difference(&programs).count();
    }

    Ok(Ok(Sample {
        start: milliseconds(started - launched),
        reload: times[0],
        add_service: times[2],
        loads: loads as f64,
        reaction,
        writes: writes as f64 / f64::from(failures),
        memory,
        memory_with_maps,
        idle: 100.0 * idle.div_duration_f64(idle_time),
    }))
}

/// Checks a second that arrive at three backends, which every service checks once a second.
fn shared_checks(build: &Build, services: u16, time: Duration) -> Result<Result<f64, Refused>> {
    let testbed = Testbed::with_routed_backends();
    let (server, _listener) = (CheckServer::start(&testbed.backends)?, listen(&testbed)?);
    let mut config = format!(
        "interface: eth0\ndefaults: {{vips: [{}], backends: {:?}, backend_port: {BACKEND_PORT}, \
         check: {{type: http, port: {}, interval: 1s}}}}\nservices:\n",
        Site::vip(Family::V4),
        Testbed::routed_pool(0, 3),
        CheckServer::PORT
    );
    for service in 0..services {
        config += &format!("  - {{name: s{service}, port: {}}}\n", Testbed::FIRST_PORT + service);
    }
    let mut daemon = build.spawn(&testbed.balancer, &config);
    if let Some(refused) = wait_serving(&mut daemon)? {
        return Ok(Err(refused));
    }
    // The first checks come early, and the second are spread over an interval.
    thread::sleep(Duration::from_secs(1));
    let (before, start) = (server.count(), Instant::now());
    thread::sleep(time);
    let checks = server.count() - before;
    ensure!(checks > 0, "no check arrived");
    Ok(Ok(checks as f64 / start.elapsed().as_secs_f64()))
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let full = [(4, 5), (10, 10), (100, 10), (1000, 10), (1, 1000), (1000, 3), (MOST_SERVICES, 3)];
    let sizes = options.size(&full[..], &[(4, 5)]);
    let (builds, rounds) = (options.builds()?, options.rounds().min(3));
    let contestants: Vec<_> =
        sizes.iter().flat_map(|&size| builds.iter().map(move |build| (build, size))).collect();
    let samples = alternate("daemons", rounds, &contestants, |&(build, size), _| {
        sample(options, build, size)
    })?;
    let names = contestants.iter().map(|(build, size)| build.name(&label(size.0, size.1)));
    report.add_readings(&READINGS, names.zip(samples));

    let (services, time) = (options.size(100, 10), Duration::from_secs(options.size(10, 2)));
    let samples =
        alternate(SHARED_CHECKS, rounds, &builds, |build, _| shared_checks(build, services, time))?;
    let names = builds.iter().map(|build| build.name(&label(services, 3)));
    report.add_readings(&[(SHARED_CHECKS, "a second", |&rate| rate)], names.zip(samples));
    Ok(())
}
