//! wrk on a client, nginx on a backend, and each contestant between them on one bridge.

use std::any::Any;
use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use lb_tests::bpf::mac_rewriter;
use lb_tests::{Daemon, Family, Host, Lab, Outcome, Site, wait_until};

use super::Options;
use super::report::{FAIRLEAD, Reading, Report, alternate, progress};
use super::testbed::nftables_nat;

pub const KEPT_ALIVE: &str = "kept-alive requests";
pub const NEW: &str = "new connections";
pub const BULK: &str = "bulk download";
pub const NFTABLES: &str = "nftables NAT";
/// Follows a mode's name where `xdp` is `off`.
pub const IN_TC: &str = ", tc";
pub const HAPROXY: &str = "HAProxy";
pub const MAC_ONLY: &str = "MAC-only XDP";

#[derive(Clone, Copy)]
enum Balancer {
    None,
    MacOnly,
    Fairlead(&'static str),
    FairleadTc(&'static str),
    /// Its backend is prepared as the MAC-only program's is, with no receiver.
    FairleadTextbookDsr,
    Nftables,
    Haproxy,
}

struct Contestant {
    name: String,
    target: IpAddr,
    _running: Vec<Box<dyn Any>>,
    client: Host,
}

impl Contestant {
    fn new(kind: Balancer) -> Result<Self> {
        let lan = Lab::new().segment(0);
        let [balancer, backend, client] =
            [("balancer", 2), ("backend", 11), ("client", 20)].map(|(name, n)| lan.host(name, n));
        for host in [&balancer, &client] {
            host.sysctl("net.ipv4.tcp_tw_reuse", "1");
        }
        let (vip, server) = (Site::vip(Family::V4), backend.v4());
        let mut running: Vec<Box<dyn Any>> = vec![Box::new(backend.nginx(2))];
        let config = |mode: &str| {
            format!(
                "interface: eth0\nservices:\n  \
                 - {{name: web, vips: [{vip}], port: 80, forward: {mode}, backends: [{server}]}}\n"
            )
        };
        let hold_vip = || balancer.ip(&format!("address add {vip}/32 dev eth0"));
        let name = match kind {
            Balancer::None => "no balancer".to_owned(),
            Balancer::MacOnly => {
                let IpAddr::V4(v4) = vip else { bail!("the VIP is not IPv4") };
                let program =
                    mac_rewriter(v4, balancer.interface(0).mac, backend.interface(0).mac)?;
                running.push(Box::new(program.attach(&balancer, "eth0")?));
                backend.hold_on_loopback(vip);
                hold_vip();
                MAC_ONLY.to_owned()
            }
            Balancer::Fairlead(mode) | Balancer::FairleadTc(mode) => {
                if mode != "nat" {
                    backend.receiver_up(&config(mode));
                }
                let is_tc = matches!(kind, Balancer::FairleadTc(_));
                let (xdp, suffix) = if is_tc { ("xdp: off\n", IN_TC) } else { ("", "") };
                running.push(Box::new(Daemon::start(&balancer, &(config(mode) + xdp))));
                format!("{FAIRLEAD} {mode}{suffix}")
            }
            Balancer::FairleadTextbookDsr => {
                backend.hold_on_loopback(vip);
                running.push(Box::new(Daemon::start(&balancer, &config("dsr"))));
                format!("{FAIRLEAD} dsr, VIP on lo")
            }
            Balancer::Nftables => {
                nftables_nat(&balancer, &[server]);
                NFTABLES.to_owned()
            }
            Balancer::Haproxy => {
                hold_vip();
                let section = format!(
                    "listen web\n bind {vip}:80\n option splice-auto\n server b {server}:80"
                );
                running.push(Box::new(balancer.haproxy(&section)));
                HAPROXY.to_owned()
            }
        };
        let target = if matches!(kind, Balancer::None) { server } else { vip };
        wait_until(&format!("{name} reaches nginx"), || client.ask((target, 80)).is_ok());
        Ok(Self { name, target, _running: running, client })
    }

    fn wrk(&self, seconds: u32, path: &str, arguments: &[&str]) -> Result<Load> {
        let script = self.client.write("summary.lua", SUMMARY);
        let mut wrk = self.client.command("wrk");
        wrk.args(["-t2", &format!("-d{seconds}s"), "-s"]).arg(script).args(arguments);
        let busy = busy_microseconds()?;
        let output = Outcome::of(wrk.arg(format!("http://{}{path}", self.target))).success();
        let busy = busy_microseconds()? - busy;
        let numbers = output.lines().last().unwrap_or_default().split(' ').map(str::parse);
        let numbers = numbers.collect::<Result<Vec<f64>, _>>().with_context(|| output.clone())?;
        let [requests, errors, bytes, microseconds, p50, p99] = numbers[..] else { bail!(output) };
        ensure!(errors * 100.0 < requests, "{}: too many requests failed:\n{output}", self.name);
        Ok(Load {
            per_second: requests / microseconds * 1e6,
            gigabits: bytes * 8.0 / microseconds / 1e3,
            cpu: busy / requests,
            p50,
            p99,
            errors,
        })
    }
}

/// It has no hook on requests or responses, so it costs nothing until the end.
const SUMMARY: &str = r#"
done = function(summary, latency)
  local e = summary.errors
  print(table.concat({summary.requests, e.connect + e.read + e.write + e.status + e.timeout,
    summary.bytes, summary.duration, latency:percentile(50), latency:percentile(99)}, " "))
end
"#;

struct Load {
    per_second: f64,
    gigabits: f64,
    /// The whole machine's microseconds for each request.
    cpu: f64,
    p50: f64,
    p99: f64,
    errors: f64,
}

fn busy_microseconds() -> Result<f64> {
    const MICROSECONDS_A_TICK: f64 = 1e4;
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks =
        stat.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [user, nice, system, _idle, _iowait, irq, softirq] = ticks[..] else {
        bail!("/proc/stat is short")
    };
    Ok((user + nice + system + irq + softirq) * MICROSECONDS_A_TICK)
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    progress("starting the contestants");
    let contestants = [
        Balancer::None,
        Balancer::MacOnly,
        Balancer::FairleadTextbookDsr,
        Balancer::Fairlead("dsr"),
        Balancer::Fairlead("ipip"),
        Balancer::Fairlead("nat"),
        Balancer::FairleadTc("nat"),
        Balancer::Nftables,
        Balancer::Haproxy,
    ];
    let contestants = contestants.into_iter().map(Contestant::new).collect::<Result<Vec<_>>>()?;
    let mut compare = |path: &str, arguments: &[&str], readings: &[Reading<Load>]| -> Result<()> {
        let loads = alternate(readings[0].0, options.rounds(), &contestants, |it, _| {
            it.wrk(1, path, arguments)
        })?;
        for (work, unit, read) in readings {
            for (contestant, loads) in contestants.iter().zip(&loads) {
                let errors: f64 = loads.iter().map(|load| load.errors).sum();
                let note =
                    if errors > 0.0 { format!("{errors} requests failed") } else { String::new() };
                report.add_noted(
                    work,
                    &contestant.name,
                    unit,
                    loads.iter().map(read).collect(),
                    note,
                );
            }
        }
        Ok(())
    };
    compare(
        "/",
        &["-c32"],
        &[
            (KEPT_ALIVE, "a second", |load| load.per_second),
            ("machine CPU a request", "µs", |load| load.cpu),
            ("p50 latency under that load", "µs", |load| load.p50),
            ("p99 latency under that load", "µs", |load| load.p99),
        ],
    )?;
    compare("/bulk", &["-c4"], &[(BULK, "Gbit/s", |load| load.gigabits)])?;
    // Last, since its closed connections linger.
    compare("/", &["-c32", "-H", "Connection: close"], &[(NEW, "a second", |load| load.per_second)])
}
