//! The current build against each release: what was written for a release keeps working, and what
//! a release stored or sends is understood.
//!
//! Nothing here is a copy of a release's behaviour. Its binary and its files are asked each time.

mod api;
mod command_line;
mod config_files;
mod config_keys;
mod hashing;
mod mixed;
mod schema;
mod state_files;
mod upgrade;

use std::collections::BTreeSet;

use lb_tests::{Daemon, Release, Site, Status};
use serde_json::{Value, json};

use crate::cases::Case;

/// Keys for a service of a release that is started twice. A release that exits in the middle of a
/// path probe leaves it half-open, and its next daemon finds that backend down for a minute.
fn without_path_probes(case: Case) -> &'static str {
    if case.is_nat() { "" } else { "check: {type: none}" }
}

/// A site on which the balancer and any receivers are the release's.
#[track_caller]
fn start_release(release: &Release, site: &Site, case: Case, config: &str) -> Daemon {
    if !case.is_nat() {
        for backend in &site.backends {
            backend.host.receiver_up_with(&release.binary, config);
        }
    }
    let daemon = Daemon::start_with(&release.binary, &site.balancer, config);
    daemon.wait_serving();
    daemon
}

/// What the file and the run-time changes have made of a service's backends.
fn pool(status: &Status, service: &str) -> Value {
    let fields = ["name", "address", "port", "state", "weight", "backup", "maxconn", "overrides"];
    let backends = status.backends(service).iter();
    let backends: Vec<_> = backends.map(|it| fields.map(|field| it[field].clone())).collect();
    json!({"backends": backends, "removed": status.service(service)["removed"]})
}

#[track_caller]
fn assert_none_lost(what: &str, released: &BTreeSet<String>, current: &BTreeSet<String>) {
    assert!(!released.is_empty(), "found no {what} in the release");
    let lost: Vec<_> = released.difference(current).collect();
    assert!(lost.is_empty(), "the current build has lost these {what}: {lost:#?}");
}

/// The ways in which editors save a text, each with its name.
fn encodings(text: &str) -> Vec<(String, Vec<u8>)> {
    let mut all = Vec::new();
    for (mark, newline) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r\n"), ("\u{feff}", "\r")] {
        let text = format!("{mark}{}", text.replace('\n', newline));
        let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
        let forms = [
            ("UTF-16LE", utf16(u16::to_le_bytes)),
            ("UTF-16BE", utf16(u16::to_be_bytes)),
            ("UTF-8", text.clone().into_bytes()),
        ];
        all.extend(forms.map(|(name, bytes)| (format!("{name} {mark:?} {newline:?}"), bytes)));
    }
    all
}
