//! Packets a second that cross a veth pair to the balancer and come back forwarded.
//!
//! The generator and the counter run on the same cores, so their cost is in every figure.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use lb_tests::bpf::{Attachment, Replay, Sink, Step, Traffic, Verdict, verdict_only};
use lb_tests::{Daemon, Family};

use super::Options;
use super::report::{FAIRLEAD, Report, alternate};
use super::rig::{Rig, cpus, nftables_nat, on_cpu};

const FLOWS_A_CORE: u32 = 1024;

struct Contestant {
    name: String,
    sink: Sink,
    _attached: Attachment,
    daemon: Option<Daemon>,
    rig: Rig,
}

impl Contestant {
    fn new(mode: &str, queues: usize) -> Result<Self> {
        let rig = Rig::new();
        for host in [&rig.balancer, &rig.backends] {
            host.run(&format!("ethtool -L eth0 rx {queues} tx {queues}"));
        }
        let mut daemon = None;
        let name = if mode == "nftables" {
            nftables_nat(&rig.balancer, &Rig::pool(Family::V4).collect::<Vec<_>>());
            "nftables NAT".to_owned()
        } else {
            let keys = format!("protocol: udp, forward: {mode}");
            daemon = Some(rig.start(Family::V4, &keys, 1, Rig::BACKENDS.into()));
            format!("{FAIRLEAD} {mode}")
        };
        let sink = Sink::new()?;
        let attached = sink.program.attach(&rig.backends, "eth0")?;
        Ok(Self { name, sink, _attached: attached, daemon, rig })
    }

    /// Millions a second.
    fn measure(&self, cpus: &[usize], packets: u32) -> Result<f64> {
        let generator = &self.rig.backends;
        let client_mac = generator.interface(0).mac;
        let traffic = Traffic { client_mac, ..self.rig.traffic(Family::V4, 1) };
        let (transmit, ifindex) = (verdict_only(Verdict::Tx)?, generator.ifindex("eth0"));
        let send = |core: u32, cpu| {
            on_cpu(cpu, || {
                let replay = Replay::new(&transmit, &traffic, &[Step::Udp])?;
                let flows = core * FLOWS_A_CORE..(core + 1) * FLOWS_A_CORE;
                Ok(generator.enter(|| replay.send(ifindex, flows, packets))?)
            })
        };
        let (before, start) = (self.sink.count()?, Instant::now());
        thread::scope(|scope| {
            let threads: Vec<_> =
                (0..).zip(cpus).map(|(core, &cpu)| scope.spawn(move || send(core, cpu))).collect();
            threads
                .into_iter()
                .try_for_each(|it| it.join().ok().context("a sender panicked")?.map(drop))
        })?;
        let (seconds, arrived) = (start.elapsed().as_secs_f64(), self.sink.count()? - before);
        ensure!(arrived > 0, "{} forwarded nothing", self.name);
        Ok(arrived as f64 / seconds / 1e6)
    }
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let cpus = cpus()?;
    let cpus = &cpus[..cpus.len().min(2)];
    // A CPU sends to the queue of its number, modulo the count.
    let queues = cpus[cpus.len() - 1] - cpus[0] + 1;
    let field = ["dsr", "ipip", "nat", "nftables"].map(|mode| Contestant::new(mode, queues));
    let field = field.into_iter().collect::<Result<Vec<_>>>()?;
    for contestant in &field {
        // Opens the flows, and resolves the next hops.
        contestant.measure(cpus, 16 * FLOWS_A_CORE)?;
    }
    for (cores, work) in (1..=cpus.len()).zip(["one core", "two cores"]) {
        let samples = alternate(work, options.rounds(), &field, |it, _| {
            // About a second's worth.
            let packets = if it.daemon.is_some() { 1 << 23 } else { 1 << 20 };
            it.measure(&cpus[..cores], options.size(packets, 1 << 16))
        })?;
        for (contestant, samples) in field.iter().zip(samples) {
            report.add(work, &contestant.name, "Mpps", samples);
        }
    }
    Ok(())
}
