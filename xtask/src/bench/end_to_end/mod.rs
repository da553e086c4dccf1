//! Load from a client, nginx on a backend, and each contestant between them on one bridge.

mod contestant;
mod paced;
mod service;
mod wrk;

use std::time::Duration;

use anyhow::{Context, Result};

use super::Options;
use super::report::{Reading, Report, alternate, median, number, progress};
pub use contestant::{Balancer, Contestant, Offloads};
use paced::Summary;
pub use service::Service;
use wrk::Load;

pub const KEPT_ALIVE: &str = "kept-alive requests";
pub const NEW: &str = "new connections";
pub const BULK: &str = "bulk download";
pub const BULK_OFFLOADED: &str = "bulk download, offloads on";
pub const PACED_P99: &str = "p99 latency at half HAProxy's rate";
pub const RATE_HELD: &str = "share of that rate held";
pub const NFTABLES: &str = "nftables NAT";
/// Follows a mode's name where `xdp` is `off`.
pub const IN_TC: &str = ", tc";
pub const HAPROXY: &str = "HAProxy";
pub const MAC_ONLY: &str = "MAC-only XDP";
pub const ADDRESS_ONLY: &str = "address-only XDP";

/// Of wrk and of the paced load alike.
const THREADS: usize = 2;
const CONNECTIONS: usize = 32;

/// A contestant's turns in one round.
#[derive(Clone, Copy)]
struct Turns {
    count: usize,
    length: Duration,
}

/// With these, all contestants meet the same speed of the machine. Each turn has new connections,
/// which evens out how they fall on nginx's workers.
const BRIEF: Turns = Turns { count: 5, length: Duration::from_millis(200) };
/// Long enough for SNAT to come round to ports that the backend has in TIME_WAIT, and for a lost SYN
/// to cost its whole second. Brief turns would hide both.
const LONG: Turns = Turns { count: 1, length: Duration::from_secs(4) };
const SHORT_RUN: Turns = Turns { count: 1, ..BRIEF };

/// Those that are compared are neighbours, so that their turns are close in time.
const EVERY_BALANCER: [Balancer; 10] = [
    Balancer::None,
    Balancer::MacOnly,
    Balancer::FairleadTextbookDsr,
    Balancer::Fairlead("dsr"),
    Balancer::Fairlead("ipip"),
    Balancer::AddressOnly,
    Balancer::Fairlead("nat"),
    Balancer::Haproxy,
    Balancer::FairleadTc("nat"),
    Balancer::Nftables,
];
const WITHOUT_XDP: [Balancer; 4] =
    [Balancer::None, Balancer::Haproxy, Balancer::FairleadTc("nat"), Balancer::Nftables];

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let mut bench = Bench::new(options, report);
    let contestants = start(&EVERY_BALANCER, Service::Http, Offloads::Off)?;
    bench.keep_alive(
        &contestants,
        &[
            (KEPT_ALIVE, "a second", |load| load.per_second),
            ("machine CPU a request", "µs", |load| load.cpu),
            ("p50 latency under that load", "µs", |load| load.p50),
            ("p99 latency under that load", "µs", |load| load.p99),
        ],
    )?;
    let top = bench.report.find(KEPT_ALIVE, HAPROXY).context("HAProxy has no rate")?.median;
    bench.pace(&contestants, top / 2.0)?;
    bench.download(&contestants, &[(BULK, "Gbit/s", |load| load.gigabits)])?;
    bench.download(
        &start(&WITHOUT_XDP, Service::Http, Offloads::Default)?,
        &[(BULK_OFFLOADED, "Gbit/s", |load| load.gigabits)],
    )?;

    // Last, since its closed connections linger.
    bench.reconnect(&contestants, &[(NEW, "a second", |load| load.per_second)])
}

pub fn start(
    balancers: &[Balancer],
    service: Service,
    offloads: Offloads,
) -> Result<Vec<Contestant>> {
    progress("starting the contestants");
    balancers.iter().map(|&kind| Contestant::new(kind, service, offloads)).collect()
}

/// The loads, each of which adds its readings to the report.
pub struct Bench<'a> {
    rounds: u32,
    brief: Turns,
    long: Turns,
    connections: usize,
    report: &'a mut Report,
}

impl<'a> Bench<'a> {
    pub fn new(options: &Options, report: &'a mut Report) -> Self {
        let [brief, long] = [BRIEF, LONG].map(|turns| options.size(turns, SHORT_RUN));
        // On a slow machine, more TLS handshakes could take the whole of a short run's turn.
        let connections = options.size(CONNECTIONS, 4);
        Self { rounds: options.rounds(), brief, long, connections, report }
    }

    pub fn keep_alive(
        &mut self,
        contestants: &[Contestant],
        readings: &[Reading<Load>],
    ) -> Result<()> {
        // The first TLS handshakes would take much of a brief turn.
        let has_tls = contestants.iter().any(|it| matches!(it.service, Service::Sni { .. }));
        let turns = if has_tls { self.long } else { self.brief };
        self.saturate(contestants, turns, "/", &[&format!("-c{}", self.connections)], readings)
    }

    /// Each request has a connection of its own.
    pub fn reconnect(
        &mut self,
        contestants: &[Contestant],
        readings: &[Reading<Load>],
    ) -> Result<()> {
        let closing = [&format!("-c{}", self.connections), "-H", "Connection: close"];
        self.saturate(contestants, self.long, "/", &closing, readings)
    }

    pub fn download(
        &mut self,
        contestants: &[Contestant],
        readings: &[Reading<Load>],
    ) -> Result<()> {
        self.saturate(contestants, self.brief, "/bulk", &["-c4"], readings)
    }

    /// A round's figure is the median of its turns.
    fn saturate(
        &mut self,
        contestants: &[Contestant],
        turns: Turns,
        path: &str,
        arguments: &[&str],
        readings: &[Reading<Load>],
    ) -> Result<()> {
        let loads = alternate(readings[0].0, self.passes(turns), contestants, |it, _| {
            wrk::run(it, turns.length, path, arguments)
        })?;
        for (work, unit, read) in readings {
            for (contestant, loads) in contestants.iter().zip(&loads) {
                let errors: f64 = loads.iter().map(|load| load.errors).sum();
                let note =
                    if errors > 0.0 { format!("{errors} requests failed") } else { String::new() };
                let samples: Vec<_> = loads.iter().map(read).collect();
                let rounds = samples.chunks(turns.count).map(median).collect();
                self.report.add_noted(work, &contestant.name, unit, rounds, note);
            }
        }
        Ok(())
    }

    /// A round's percentiles are over every request of its turns.
    fn pace(&mut self, contestants: &[Contestant], per_second: f64) -> Result<()> {
        let is_paced = |it: &&Contestant| {
            use Balancer::{AddressOnly, Fairlead, Haproxy, None};
            matches!(it.kind, None | AddressOnly | Fairlead("nat") | Haproxy)
        };
        let contestants: Vec<_> = contestants.iter().filter(is_paced).collect();
        let turns = alternate(PACED_P99, self.passes(self.brief), &contestants, |it, _| {
            let run = || paced::run((it.target, 80).into(), per_second, self.brief.length);
            it.client.enter(run).with_context(|| format!("{}: paced requests", it.name))
        })?;
        let rounds: Vec<Vec<_>> =
            turns.iter().map(|it| it.chunks(self.brief.count).map(Summary::of).collect()).collect();
        let mut add = |work, unit, note: &str, read: &dyn Fn(&Summary) -> f64| {
            for (contestant, rounds) in contestants.iter().zip(&rounds) {
                let samples = rounds.iter().map(read).collect();
                self.report.add_noted(work, &contestant.name, unit, samples, note.to_owned());
            }
        };
        add("p50 latency at half HAProxy's rate", "µs", "", &|it| it.p50);
        add(PACED_P99, "µs", "", &|it| it.p99);
        let rate = format!("of {} a second", number(per_second));
        add(RATE_HELD, "%", &rate, &|it| it.per_second / per_second * 100.0);
        Ok(())
    }

    /// How many turns each contestant has in all.
    fn passes(&self, turns: Turns) -> u32 {
        self.rounds * turns.count as u32
    }
}
