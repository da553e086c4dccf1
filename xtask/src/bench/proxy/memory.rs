//! A proxy's resident memory while it holds many idle connections.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit};

use super::PROXY;
use crate::bench::Options;
use crate::bench::end_to_end::{Balancer, Contestant, Offloads, Service};
use crate::bench::report::{Report, alternate, thousands};
use crate::bench::usage::{MEBIBYTE, resident_bytes};

pub const CONNECTIONS: u32 = 50_000;
/// Memory varies little between rounds, and each opens every connection again.
const MOST_ROUNDS: u32 = 3;

/// Resident bytes.
struct Sample {
    contestant: String,
    before: f64,
    after: f64,
}

/// The count is in the name, so that fewer connections cannot meet the target.
pub fn resident(connections: u32) -> String {
    format!("resident, {} idle connections", thousands(connections))
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    // The lab has raised this as far as it may, and the balancers inherit it.
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = options.size(CONNECTIONS, 100);
    let count = wanted.min(most_connections(limit));
    ensure!(count > 0, "a limit of {limit} descriptors is too low: raise `ulimit -Hn`");
    let note = if count < wanted {
        format!("a limit of {limit} descriptors is too low for {}", thousands(wanted))
    } else {
        String::new()
    };

    let (work, rest) = (resident(count), Duration::from_secs(options.size(2, 0)));
    let balancers = [Balancer::Fairlead(PROXY), Balancer::Haproxy];
    let rounds = options.rounds().min(MOST_ROUNDS);
    let all = alternate(&work, rounds, &balancers, |&kind, _| hold(kind, count, rest))?;
    let mut add = |work: &str, unit, note: &str, read: &dyn Fn(&Sample) -> f64| {
        for samples in &all {
            let figures = samples.iter().map(read).collect();
            report.add_noted(work, &samples[0].contestant, unit, figures, note.to_owned());
        }
    };
    add(&work, "MiB", &note, &|it| it.after / MEBIBYTE);
    add("its growth", "MiB", "", &|it| (it.after - it.before) / MEBIBYTE);
    add("its growth a connection", "bytes", "", &|it| (it.after - it.before) / f64::from(count));
    Ok(())
}

/// In whole thousands. Each takes two descriptors, and Fairlead keeps a quarter for other work.
fn most_connections(descriptors: u64) -> u32 {
    let most = u32::try_from(descriptors / 4 * 3 / 2).unwrap_or(u32::MAX);
    most.saturating_sub(1) / 1000 * 1000
}

/// Starts the balancer afresh, since an allocator keeps what earlier connections have freed.
fn hold(kind: Balancer, count: u32, rest: Duration) -> Result<Sample> {
    let service = Service::Sni { connections: count as usize };
    let contestant = Contestant::new(kind, service, Offloads::Off)?;
    let Contestant { name, client, target, .. } = &contestant;
    let process = contestant.process().context("a proxy has a process")?;
    let at_rest = || {
        thread::sleep(rest);
        resident_bytes(process)
    };
    let before = at_rest()?;
    // Keeps the socket, and frees the client's TLS state.
    let open = || anyhow::Ok(service.ask(client, *target)?.socket().try_clone()?);
    let sockets = (1..=count)
        .map(|number| open().with_context(|| format!("{name}: connection {number} of {count}")))
        .collect::<Result<Vec<_>>>()?;
    let after = at_rest()?;
    let closed = sockets.iter().filter(|it| !is_idle(it)).count();
    ensure!(closed == 0, "{name} closed {closed} of {count} idle connections");
    Ok(Sample { contestant: name.clone(), before, after })
}

fn is_idle(socket: &TcpStream) -> bool {
    let peeked = socket.set_nonblocking(true).and_then(|()| socket.peek(&mut [0]));
    peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
