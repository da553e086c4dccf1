//! What one packet costs in the XDP program of a running daemon, with a hundred backends.
//!
//! Each round also times the harness in front of a program that only returns `XDP_TX`, and that
//! time is taken off the others'.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lb_tests::bpf::{Program, Replay, Run, Step, Traffic, Verdict, verdict_only};
use lb_tests::packet::{ACK, SYN};
use lb_tests::{Daemon, Family, Site};

use super::katran::{self, Katran};
use super::report::{FAIRLEAD, Report, alternate, progress, thousands};
use super::testbed::{Testbed, cpus, on_cpu};
use super::{MODES, Options, control};

pub const UNIT: &str = "ns";
pub const BASELINE: &str = "harness and XDP_TX";
pub const PER_PACKET: &str = "time per packet";
pub const LOST: &str = "established connections lost";
pub const FAILED_CONNECTS: &str = "clients that could not connect";

enum Kind {
    Baseline(Program),
    Fairlead { daemon: Daemon, nat: bool },
    Katran(Katran),
}

struct Contestant {
    name: String,
    kind: Kind,
    family: Family,
    traffic: Traffic,
    cpu: usize,
    testbed: Testbed,
}

impl Contestant {
    fn new(
        name: &str,
        family: Family,
        services: u16,
        kind: impl FnOnce(&Testbed, usize) -> Result<Kind>,
    ) -> Result<Self> {
        let (testbed, cpu) = (Testbed::new(), cpus()?[0]);
        let traffic = testbed.traffic(family, services);
        Ok(Self {
            name: name.to_owned(),
            kind: kind(&testbed, cpu)?,
            family,
            traffic,
            cpu,
            testbed,
        })
    }

    fn baseline(family: Family, services: u16) -> Result<Self> {
        Self::new(BASELINE, family, services, |_, _| Ok(Kind::Baseline(verdict_only(Verdict::Tx)?)))
    }

    fn harness(&self, traffic: &Traffic, steps: &[Step]) -> Result<Replay> {
        Ok(match &self.kind {
            Kind::Baseline(program) | Kind::Katran(Katran { program, .. }) => {
                Replay::new(program, traffic, steps)
            }
            Kind::Fairlead { daemon, .. } => Replay::new(&daemon.xdp_entry(), traffic, steps),
        }?)
    }

    fn run(&self, harness: &Replay, flows: Range<u32>, packets: u32) -> Result<Run> {
        let Testbed { balancer, ifindex, .. } = &self.testbed;
        on_cpu(self.cpu, || Ok(balancer.enter(|| harness.run(*ifindex, flows, packets))?))
    }

    fn is_baseline(&self) -> bool {
        matches!(self.kind, Kind::Baseline(_))
    }

    #[track_caller]
    fn check_forwarded(&self, run: &Run, expected: u32) -> Result<()> {
        let (name, forwarded) = (&self.name, run.forwarded);
        ensure!(
            self.is_baseline() || forwarded == u64::from(expected),
            "{name} forwarded {forwarded} of {expected} packets{}",
            match &self.kind {
                Kind::Fairlead { daemon, .. } => format!("; drops: {}", daemon.status()["drops"]),
                _ => String::new(),
            }
        );
        Ok(())
    }

    fn handshakes(&self, nat: bool, flows: Range<u32>) -> Result<Run> {
        let steps = Step::handshake(nat && !matches!(self.kind, Kind::Katran(_)));
        let count = flows.len() as u32;
        let harness = self.harness(&self.traffic, steps)?;
        let run = self.run(&harness, flows, count * steps.len() as u32)?;
        self.check_forwarded(&run, 2 * count)?;
        Ok(run)
    }

    fn establish(&self, flows: Range<u32>) -> Result<()> {
        match self.kind {
            Kind::Baseline(_) => {}
            Kind::Fairlead { nat, .. } => _ = self.handshakes(nat, flows)?,
            Kind::Katran(_) => {
                for first in flows.clone().step_by(katran::NEW_FLOWS_A_SECOND as usize) {
                    thread::sleep(KATRAN_PAUSE);
                    self.handshakes(
                        false,
                        first..flows.end.min(first + katran::NEW_FLOWS_A_SECOND),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Packets so far that were forwarded without finding their flow.
    fn misses(&self) -> Result<u64> {
        Ok(match &self.kind {
            Kind::Baseline(_) => 0,
            Kind::Fairlead { daemon, .. } => {
                let status = daemon.status();
                status.counter("untracked") + status.counter("adopted")
            }
            Kind::Katran(katran) => katran.misses()?,
        })
    }

    /// Nanoseconds for a packet of one of `flows` established flows.
    fn established(&self, flows: u32, packets: u32) -> Result<f64> {
        let harness = self.harness(&self.traffic, &[Step::Tcp(ACK)])?;
        // Brings back what the last contestant pushed out of the caches.
        self.run(&harness, 0..flows, flows)?;
        let run = self.run(&harness, 0..flows, packets)?;
        self.check_forwarded(&run, packets)?;
        Ok(nanoseconds(&run, packets))
    }
}

/// Lets Katran's count of new flows start afresh.
const KATRAN_PAUSE: Duration = Duration::from_millis(1050);

fn nanoseconds(run: &Run, count: u32) -> f64 {
    run.cpu.as_nanos() as f64 / f64::from(count)
}

/// For each family: the baseline, each build of Fairlead, and Katran if it is wanted and at hand.
fn start_contestants(options: &Options, mode: &str, with_katran: bool) -> Result<Vec<Contestant>> {
    progress(&format!("{mode}: starting"));
    let mut contestants = Vec::new();
    for family in Family::BOTH {
        contestants.push(Contestant::baseline(family, 1)?);
        for build in options.builds()? {
            contestants.push(Contestant::new(&build.name(FAIRLEAD), family, 1, |testbed, _| {
                let keys = format!("forward: {mode}");
                let daemon = testbed.start(&build, family, &keys, 1, Testbed::BACKENDS.into());
                Ok(Kind::Fairlead { daemon, nat: mode == "nat" })
            })?);
        }
        if let Some(object) = options.katran_object.as_ref().filter(|_| with_katran) {
            let load = |testbed: &Testbed, cpu| {
                Ok(Kind::Katran(Katran::load(object, testbed, family, cpu)?))
            };
            contestants.push(Contestant::new(katran::NAME, family, 1, load)?);
        }
    }
    Ok(contestants)
}

fn compare(
    (options, report): (&Options, &mut Report),
    contestants: &[Contestant],
    work: impl Fn(&Contestant) -> String,
    unit: &'static str,
    measure: impl FnMut(&Contestant, u32) -> Result<f64>,
) -> Result<()> {
    let all = alternate(&work(&contestants[0]), options.rounds(), contestants, measure)?;
    report_net(report, contestants, work, unit, all);
    Ok(())
}

/// A round is cut into turns as short as keep the caches warm, since a shared machine changes its
/// speed many times a second, by more than these contestants differ.
fn compare_established(
    (options, report): (&Options, &mut Report),
    contestants: &[Contestant],
    work: impl Fn(&Contestant) -> String,
    flows: u32,
    packets: u32,
) -> Result<()> {
    const PASSES_A_TURN: u32 = 128;
    let turns = (packets / flows / PASSES_A_TURN).max(1);
    let before = contestants.iter().map(Contestant::misses).collect::<Result<Vec<_>>>()?;
    let all =
        alternate(&work(&contestants[0]), options.rounds() * turns, contestants, |it, turn| {
            let time = it.established(flows, packets / turns)?;
            let ends_round = (turn + 1).is_multiple_of(turns);
            Ok((time, ends_round.then(|| it.misses()).transpose()?))
        })?;
    for ((contestant, mut before), samples) in contestants.iter().zip(before).zip(&all) {
        for after in samples.iter().filter_map(|&(_, misses)| misses) {
            let (name, misses) = (&contestant.name, after - before);
            ensure!(misses <= u64::from(packets) / 100, "{name} missed its table {misses} times");
            before = after;
        }
    }
    let mean = |round: &[(f64, _)]| round.iter().map(|it| it.0).sum::<f64>() / f64::from(turns);
    let rounds = all.iter().map(|samples| samples.chunks(turns as usize).map(mean).collect());
    report_net(report, contestants, work, UNIT, rounds.collect());
    Ok(())
}

/// Reports each contestant less the baseline that comes before it.
fn report_net(
    report: &mut Report,
    contestants: &[Contestant],
    work: impl Fn(&Contestant) -> String,
    unit: &'static str,
    all: Vec<Vec<f64>>,
) {
    let mut baseline = Vec::new();
    for (contestant, mut samples) in contestants.iter().zip(all) {
        if contestant.is_baseline() {
            baseline.clone_from(&samples);
        } else {
            samples.iter_mut().zip(&baseline).for_each(|(sample, base)| *sample -= base);
        }
        report.add(&work(contestant), &contestant.name, unit, samples);
    }
}

pub fn by_mode(options: &Options, report: &mut Report) -> Result<()> {
    let wanted = |mode: &&str| options.mode.is_empty() || options.mode.iter().any(|it| it == mode);
    for mode in MODES.into_iter().filter(wanted) {
        open_flows(options, report, mode)?;
        new_flows(options, report, mode)?;
    }
    Ok(())
}

fn named(mode: &str, work: &str) -> impl Fn(&Contestant) -> String {
    move |it| format!("{mode}, {}, {work}", if it.family == Family::V4 { "IPv4" } else { "IPv6" })
}

fn open_flows(options: &Options, report: &mut Report, mode: &str) -> Result<()> {
    let packets = options.size(1 << 21, 1 << 16);
    let mut contestants = start_contestants(options, mode, matches!(mode, "ipip" | "nat"))?;
    let mut held = 0;
    for &flows in options.size(&[1 << 10, 1 << 16, 1 << 20][..], &[1 << 10]) {
        let work = format!("{} flows", thousands(flows));
        progress(&format!("{mode}: opening {work}"));
        contestants.iter().try_for_each(|it| it.establish(held..flows))?;
        held = flows;
        compare_established((options, report), &contestants, named(mode, &work), flows, packets)?;
        // Katran has no NAT, and stands beside ours on the first row only.
        contestants.retain(|it| mode == "ipip" || it.name != katran::NAME);
    }
    if mode != "ipip" {
        return Ok(());
    }
    compare((options, report), &contestants, named(mode, "not for a VIP"), UNIT, |it, _| {
        let ssh =
            Traffic { vip: (it.testbed.balancer.address(it.family), 22).into(), ..it.traffic };
        let run = it.run(&it.harness(&ssh, &[Step::Tcp(ACK)])?, 0..1024, packets)?;
        ensure!(
            it.is_baseline() || run.last_verdict == Verdict::Pass,
            "{} kept it from the host",
            it.name
        );
        Ok(nanoseconds(&run, packets))
    })
}

fn new_flows(options: &Options, report: &mut Report, mode: &str) -> Result<()> {
    let contestants = start_contestants(options, mode, mode == "ipip")?;
    let count = options.size(100_000, 2000);
    compare(
        (options, report),
        &contestants,
        named(mode, "new connections"),
        "ns/handshake",
        |it, round| {
            if it.name == katran::NAME {
                thread::sleep(KATRAN_PAUSE);
            }
            Ok(nanoseconds(
                &it.handshakes(mode == "nat", round * count..(round + 1) * count)?,
                count,
            ))
        },
    )?;

    // Long enough that Katran's allowance of stored flows weighs about as in a lasting flood.
    let count = options.size(if mode == "ipip" { 1 << 22 } else { 1 << 20 }, 1 << 16);
    compare((options, report), &contestants, named(mode, "SYN flood"), UNIT, |it, round| {
        let first = (1 << 20) + round * count;
        let harness = it.harness(&it.traffic, &[Step::Tcp(SYN)])?;
        let run = it.run(&harness, first..first + count, count)?;
        if mode == "nat" {
            // It refuses a SYN for which it finds nothing to recycle.
            let most = run.forwarded >= u64::from(count) * 9 / 10;
            ensure!(it.is_baseline() || most, "nat forwarded {} of {count} SYNs", run.forwarded);
        } else {
            it.check_forwarded(&run, count)?;
        }
        Ok(nanoseconds(&run, count))
    })
}

pub fn by_services(options: &Options, report: &mut Report) -> Result<()> {
    const FLOWS: u32 = 1024;
    let mut contestants = vec![Contestant::baseline(Family::V4, 10)?];
    for &services in options.size(&[10, 100, 1000][..], &[10, 100]) {
        for build in options.builds()? {
            let name = build.name(&control::label(services, 10));
            progress(&format!("starting {name}"));
            contestants.push(Contestant::new(&name, Family::V4, services, |testbed, _| {
                let daemon = testbed.start(&build, Family::V4, "forward: ipip", services, 10);
                Ok(Kind::Fairlead { daemon, nat: false })
            })?);
        }
    }
    contestants.iter().try_for_each(|it| it.establish(0..FLOWS))?;
    let packets = options.size(1 << 22, 1 << 16);
    compare_established((options, report), &contestants, |_| PER_PACKET.to_owned(), FLOWS, packets)
}

pub fn flood_with_clients(options: &Options, report: &mut Report) -> Result<()> {
    const CLIENTS: usize = 200;
    let (mut lost, mut failed_connects) = (Vec::new(), Vec::new());
    for mode in ["ipip", "nat"] {
        progress(&format!("flooding {mode}"));
        let site = Site::new();
        let daemon = site.start(&site.config(Family::V4, &format!("forward: {mode}")));
        let vip = (Site::vip(Family::V4), 80);
        let mut held = site.client.hold(vip, CLIENTS);
        let connect = || (0..CLIENTS).filter(|_| site.client.ask(vip).is_err()).count();
        let (failures, syns) =
            site.during_flood(&daemon, vip, options.size(1 << 23, 1 << 18), connect);
        let note = format!("of {CLIENTS}, under {} SYNs", thousands(syns));
        lost.push((mode, CLIENTS - held.survivors(), note.clone()));
        failed_connects.push((mode, failures, note));
    }
    for (work, rows) in [(LOST, lost), (FAILED_CONNECTS, failed_connects)] {
        for (mode, count, note) in rows {
            report.add_noted(work, mode, "", vec![count as f64], note);
        }
    }
    Ok(())
}
