//! The daemon itself, with `nat` services whose backends are all checked every two seconds.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lb_tests::bpf::{Program, Verdict};
use lb_tests::packet::{Frame, Packet, RST, SYN};
use lb_tests::{Daemon, Family, PATIENCE, Site, binary};
use nix::time::ClockId;
use nix::unistd::Pid;

use super::Options;
use super::report::{Report, alternate, thousands};
use super::testbed::Testbed;

pub const RELOAD: &str = "reload";
pub const MEMORY: &str = "resident memory";
pub const IDLE: &str = "idle CPU";
pub const WRITES: &str = "map writes for a failed backend";

const WATCHED_PORT: u16 = 1936;

pub fn label(services: u16, backends: u16) -> String {
    let plural = if services == 1 { "" } else { "s" };
    format!("{} service{plural} of {}", thousands(services), thousands(backends))
}

/// Service `s0` is checked over HTTP, by [`Checks`]. The others are checked over TCP, on nginx.
fn config(services: u16, backends: u16, first_weight: u16) -> String {
    let mut config = format!(
        "interface: eth0\ndefaults: {{check: {{port: 80}}, vips: [{}]}}\nservices:\n",
        Site::vip(Family::V4)
    );
    for service in 0..services {
        let address = |n: u16| Ipv4Addr::new(198, 19, 128 + (n / 250) as u8, 1 + (n % 250) as u8);
        let pool: Vec<_> =
            (0..backends).map(|n| address(service * backends + n).to_string()).collect();
        let port = Testbed::FIRST_PORT + service;
        config += &format!("  - name: s{service}\n    port: {port}\n    backends: {pool:?}\n");
        if service == 0 {
            config += &format!(
                "    balance: source\n    weight: {first_weight}\n    \
                 check: {{type: http, port: {WATCHED_PORT}, rise: 1, fall: 1}}\n"
            );
        }
    }
    config
}

/// Passes every check but those of one address, and notes when it first failed one.
#[derive(Default)]
struct Checks {
    failing: Option<IpAddr>,
    failed_at: Option<Instant>,
}

fn serve_checks(listener: &TcpListener, checks: &Mutex<Checks>) {
    for mut stream in listener.incoming().map_while(Result::ok) {
        let asked = stream.read(&mut [0; 1024]).and_then(|_| stream.local_addr());
        let mut checks = checks.lock().expect("the checks");
        let fails = asked.is_ok_and(|local| Some(local.ip()) == checks.failing);
        if fails {
            checks.failed_at.get_or_insert_with(Instant::now);
        }
        let status = if fails { "500 Failed" } else { "200 OK" };
        let _ =
            stream.write_all(format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n").as_bytes());
    }
}

struct Sample {
    start: f64,
    reload: f64,
    reaction: f64,
    writes: f64,
    memory: f64,
    idle: f64,
}

/// Asks the program about a new connection from one client, and ends it again.
fn offer(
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

/// Polls finely, since the moment is what is measured.
fn moment_when(what: &str, mut condition: impl FnMut(u32) -> Result<bool>) -> Result<Instant> {
    let start = Instant::now();
    let mut attempt = 1;
    while !condition(attempt)? {
        ensure!(start.elapsed() < 2 * PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(300));
        attempt += 1;
    }
    Ok(Instant::now())
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

fn sample(services: u16, backends: u16, idle_time: Duration) -> Result<Sample> {
    let testbed = Testbed::new();
    testbed.backends.ip("route add local 198.19.128.0/17 dev lo");
    let _nginx = testbed.backends.nginx(1);
    let listener =
        testbed.backends.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, WATCHED_PORT)))?;
    let checks = Arc::new(Mutex::new(Checks::default()));
    let shared = (listener.try_clone()?, Arc::clone(&checks));
    thread::spawn(move || serve_checks(&shared.0, &shared.1));

    let (text, pin) = (config(services, backends, 100), testbed.balancer.pin_dir().join("xdp"));
    let launched = Instant::now();
    let daemon = Daemon::spawn(&testbed.balancer, &text, &binary(), &[]);
    let started = moment_when("the program knows the last service", |attempt| {
        let Ok(program) = Program::pinned(&pin) else { return Ok(false) };
        Ok(offer(&testbed, &program, services - 1, attempt)?.0 != Verdict::Pass)
    })?;
    daemon.wait_serving();
    // Lets the last tables be written.
    thread::sleep(Duration::from_secs(1));

    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(daemon.process.pid().cast_signed()))?;
    let (used, since) = (clock.now()?, Instant::now());
    thread::sleep(idle_time);
    let idle = 100.0 * Duration::from(clock.now()? - used).div_duration_f64(since.elapsed());
    let memory = resident_mebibytes(daemon.process.pid())?;

    let program = daemon.program();
    let chosen = |attempt| {
        Ok::<_, anyhow::Error>(Frame::parse(&offer(&testbed, &program, 0, attempt)?.1)?.packet.to)
    };
    let (victim, writes) = (chosen(0)?, daemon.status().counter("map_writes"));
    checks.lock().expect("the checks").failing = Some(victim);
    let moved =
        moment_when("the failed backend is avoided", |attempt| Ok(chosen(attempt)? != victim))?;
    let failed =
        checks.lock().expect("the checks").failed_at.context("it moved before a check failed")?;
    let writes = daemon.status().counter("map_writes") - writes;

    daemon.write_config(&config(services, backends, 50));
    let asked = Instant::now();
    daemon.cli("reload").success();
    let reload = milliseconds(asked.elapsed());

    socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both)?;
    let (start, reaction) = (milliseconds(started - launched), milliseconds(moved - failed));
    Ok(Sample { start, reload, reaction, writes: writes as f64, memory, idle })
}

fn resident_mebibytes(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let mut words = status.split_whitespace().skip_while(|word| *word != "VmRSS:");
    Ok(words.nth(1).context("no VmRSS")?.parse::<f64>()? / 1024.0)
}

type Reading = (&'static str, &'static str, fn(&Sample) -> f64);

const READINGS: [Reading; 6] = [
    ("start, until every service is loaded", "ms", |it| it.start),
    (RELOAD, "ms", |it| it.reload),
    ("from a failed check to the map", "ms", |it| it.reaction),
    (WRITES, "", |it| it.writes),
    (MEMORY, "MiB", |it| it.memory),
    (IDLE, "% of a core", |it| it.idle),
];

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let shapes = options.size(&[(4, 5), (10, 10), (100, 10), (1000, 10), (1, 1000)][..], &[(4, 5)]);
    // A whole number of check intervals.
    let idle_time = Duration::from_secs(options.size(4, 2));
    let samples =
        alternate("daemons", options.rounds().min(3), shapes, |&(services, backends), _| {
            sample(services, backends, idle_time)
        })?;
    for (work, unit, read) in READINGS {
        for (&(services, backends), samples) in shapes.iter().zip(&samples) {
            report.add(work, &label(services, backends), unit, samples.iter().map(read).collect());
        }
    }
    Ok(())
}
