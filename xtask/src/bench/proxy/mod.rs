//! What the PROXY header costs under `nat`, and `forward: proxy` by SNI beside HAProxy.
//!
//! TLS at both ends takes much of the machine, and brings the proxies' rates together. So each rate
//! comes with the CPU time of the balancer's own process.

pub mod memory;

use anyhow::Result;

use super::end_to_end::{Balancer, Bench, Offloads, Service, start};
use super::report::Report;
use super::{Options, packet};

pub const HEADER_KEPT_ALIVE: &str = "header, kept-alive requests";
pub const KEPT_ALIVE: &str = "SNI, kept-alive requests";
pub const NEW: &str = "SNI, new connections";
pub const BULK: &str = "SNI, bulk download";
pub const BULK_OFFLOADED: &str = "SNI, bulk download, offloads on";

const PROXY: &str = "proxy";
/// Far more than wrk opens, so that connections which are still closing hold up no new one.
const SNI: Service = Service::Sni { connections: 4000 };

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    packet::by_header(options, report)?;
    with_header(options, report)?;
    by_sni(options, report)?;
    memory::measure(options, report)
}

fn with_header(options: &Options, report: &mut Report) -> Result<()> {
    let balancers = [Balancer::Fairlead("nat"), Balancer::Haproxy];
    // `nat` does its work outside its process, so only the machine's CPU time compares.
    Bench::new(options, report).keep_alive(
        &start(&balancers, Service::ProxyHeader, Offloads::Off)?,
        &[
            (HEADER_KEPT_ALIVE, "a second", |load| load.per_second),
            ("header, machine CPU a request", "µs", |load| load.cpu),
        ],
    )
}

fn by_sni(options: &Options, report: &mut Report) -> Result<()> {
    let start_with =
        |all: &[Balancer], offloads| start(options.size(all, &all[..2]), SNI, offloads);
    let (haproxy, behind_xdp) = (Balancer::Haproxy, Balancer::FairleadXdp(PROXY));
    let mut bench = Bench::new(options, report);
    let contestants = start_with(
        &[Balancer::Fairlead(PROXY), haproxy, behind_xdp, Balancer::None],
        Offloads::Off,
    )?;
    bench.keep_alive(
        &contestants,
        &[
            (KEPT_ALIVE, "a second", |load| load.per_second),
            ("SNI, process CPU a request", "µs", |load| load.process_cpu),
        ],
    )?;
    bench.download(
        &contestants,
        &[
            (BULK, "Gbit/s", |load| load.gigabits),
            ("SNI, process CPU a byte", "ns", |load| load.process_cpu_a_byte),
        ],
    )?;
    bench.download(
        &start_with(&[Balancer::FairleadTc(PROXY), haproxy, Balancer::None], Offloads::Default)?,
        &[
            (BULK_OFFLOADED, "Gbit/s", |load| load.gigabits),
            ("SNI, process CPU a byte, offloads on", "ns", |load| load.process_cpu_a_byte),
        ],
    )?;
    // Last, since its closed connections linger.
    bench.reconnect(
        &contestants,
        &[
            (NEW, "a second", |load| load.per_second),
            ("SNI, process CPU a connection", "µs", |load| load.process_cpu),
        ],
    )
}
