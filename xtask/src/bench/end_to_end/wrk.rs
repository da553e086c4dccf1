//! One turn of wrk, which sends as fast as it is answered.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use lb_tests::{Signal, wait_until};

use super::THREADS;
use super::contestant::Contestant;
use crate::bench::usage::cpu_time_so_far;

/// wrk's threads look this often whether they should stop.
const STOP_CHECK: Duration = Duration::from_millis(100);

/// It has no hook on requests or responses, so it costs nothing until the end.
const SUMMARY: &str = r#"
done = function(summary, latency)
  local e = summary.errors
  print(table.concat({summary.requests, e.connect + e.read + e.write + e.status + e.timeout,
    summary.bytes, summary.duration, latency:percentile(50), latency:percentile(99)}, " "))
end
"#;

/// A client that offers TLS 1.3 makes a key share for every connection, even one that resumes a
/// session of 1.2. That would take most of the machine.
const OPENSSL_CONFIG: &str = "
openssl_conf = init
[init]
ssl_conf = ssl
[ssl]
system_default = tls
[tls]
MaxProtocol = TLSv1.2
";

pub struct Load {
    pub per_second: f64,
    pub gigabits: f64,
    /// The whole machine's microseconds for each request.
    pub cpu: f64,
    /// The microseconds of the balancer's process for each request, and its nanoseconds for each byte.
    pub process_cpu: f64,
    pub process_cpu_a_byte: f64,
    pub p50: f64,
    pub p99: f64,
    pub errors: f64,
}

/// wrk takes only whole seconds, so a signal ends the turn. wrk reports how long it really ran.
pub fn run(
    contestant: &Contestant,
    turn: Duration,
    path: &str,
    arguments: &[&str],
) -> Result<Load> {
    let Contestant { name, origin, client, .. } = contestant;
    let process_time =
        || contestant.process().map_or(Ok(Duration::ZERO), |it| cpu_time_so_far(it.pid()));
    let mut command = client.command("wrk");
    command.args([format!("-t{THREADS}"), format!("-d{}s", turn.as_secs() + 1)]).args(arguments);
    command.arg("-s").arg(client.write("summary.lua", SUMMARY));
    command.env("OPENSSL_CONF", client.write("openssl.cnf", OPENSSL_CONFIG));
    let process_before = process_time()?;
    let mut wrk = client.spawn(command.arg(format!("{origin}{path}")));
    wait_until("wrk has started its threads", || catches_sigint(wrk.pid()) || !wrk.is_running());
    ensure!(wrk.is_running(), "{name}: wrk did not start:\n{}", wrk.log());
    let busy = busy_microseconds()?;
    thread::sleep(turn.saturating_sub(STOP_CHECK / 2));
    let status = wrk.stop(Signal::SIGINT);
    let busy = busy_microseconds()? - busy;
    let process_seconds = process_time()?.saturating_sub(process_before).as_secs_f64();

    let output = wrk.log();
    ensure!(status.success(), "{name}: wrk ended with {status}:\n{output}");
    let numbers = output.lines().last().unwrap_or_default().split(' ').map(str::parse);
    let numbers = numbers.collect::<Result<Vec<f64>, _>>().with_context(|| output.clone())?;
    let [requests, errors, bytes, microseconds, p50, p99] = numbers[..] else { bail!(output) };
    ensure!(errors * 100.0 < requests, "{name}: too many requests failed:\n{output}");
    Ok(Load {
        per_second: requests / microseconds * 1e6,
        gigabits: bytes * 8.0 / microseconds / 1e3,
        cpu: busy / requests,
        process_cpu: process_seconds * 1e6 / requests,
        process_cpu_a_byte: process_seconds * 1e9 / bytes,
        p50,
        p99,
        errors,
    })
}

fn catches_sigint(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 << (Signal::SIGINT as u32 - 1) != 0)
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
