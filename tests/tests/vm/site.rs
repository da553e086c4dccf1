//! A site that is quick to emulate: one backend, and one daemon that has every mode.

use std::process::Command;

use lb_tests::{Daemon, Family, Host, Outcome, Site, in_guest, pattern};

/// Each mode, and the port that has it on both VIPs.
pub const MODES: [(&str, u16); 4] = [("nat", 80), ("dsr", 443), ("ipip", 6443), ("gue", 22623)];
/// What every configuration says, but for its interface and services.
pub const COMMON: &str =
    "max_flows: 4096\ndefaults: {check: {rise: 1, interval: 5s, timeout: 60s}}";

#[track_caller]
fn require_guest() {
    assert!(in_guest(), "this test changes the whole machine: run it with `cargo xtask vm`");
}

#[track_caller]
pub fn new() -> Site {
    require_guest();
    let mut site = Site::without_backends();
    site.add_backend(1);
    site
}

/// Runs a command line on the guest itself, outside any lab.
#[track_caller]
pub fn try_on_guest(line: &str) -> Outcome {
    require_guest();
    let mut words = line.split_whitespace();
    Outcome::of(Command::new(words.next().expect("a program")).args(words))
}

#[track_caller]
pub fn on_guest(line: &str) -> String {
    try_on_guest(line).success()
}

/// A service for each of [`MODES`], named after it.
pub fn config(site: &Site, interface: &str) -> String {
    let (backend, vips) = (&site.backends[0].host, Family::BOTH.map(Site::vip));
    let service = |(mode, port)| {
        format!(
            "  - {{name: {mode}, forward: {mode}, port: {port}, vips: ['{}', '{}'], \
             backends: ['{}', '{}']}}\n",
            vips[0],
            vips[1],
            backend.v4(),
            backend.v6()
        )
    };
    format!("interface: {interface}\n{COMMON}\nservices:\n{}", MODES.map(service).concat())
}

#[track_caller]
pub fn assert_xdp_is(daemon: &Daemon, mode: &str) {
    assert_eq!(daemon.status()["interfaces"][0]["xdp"], mode, "{}", daemon.log());
}

/// Full-size packets go both ways intact, in every mode and family.
#[track_caller]
pub fn assert_every_mode_forwards(client: &Host) {
    let data = pattern(16 << 10);
    for (mode, port) in MODES {
        for family in Family::BOTH {
            let exchange = client
                .connect((Site::vip(family), port))
                .and_then(|mut connection| Ok((connection.ask()?, connection.echo(&data)?)));
            let (answer, echoed) =
                exchange.unwrap_or_else(|error| panic!("{mode} over {family:?}: {error}"));
            assert!(echoed == data, "{mode} over {family:?} changed the data");
            assert_eq!(answer.peer.ip() == client.address(family), mode != "nat", "{answer:?}");
        }
    }
}
