//! Forwarding from tc, on hosts where XDP is missing or unsafe.

mod headers;
mod modes;
mod offloads;
mod other_software;

use std::net::SocketAddr;

use lb_tests::{Daemon, Host, pattern};

/// `because` is part of the reason.
#[track_caller]
fn assert_tc(daemon: &Daemon, interface: usize, because: &str) {
    let status = daemon.status();
    let it = &status["interfaces"][interface];
    assert!(it["xdp"] == "tc" && it["reason"].to_string().contains(because), "{it}");
}

#[track_caller]
fn assert_bulk_passes_both_ways(client: &Host, to: SocketAddr) {
    let data = pattern(4 << 20);
    let echoed = client.connect(to).unwrap().echo(&data).unwrap();
    assert!(echoed == data, "the data came back changed");
}
