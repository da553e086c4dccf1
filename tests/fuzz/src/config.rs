//! The configuration file, and the values that the command line and the API take too.

use std::time::Duration;

use crate::{Target, texts};
use lb_config::init::Node;
use lb_config::{Files, HIDDEN, dns, file, parse_with, to_json, values};
use lb_core::diagnostic::{Diagnostics, is_unprintable};

pub const CONFIG: Target = Target {
    name: "config",
    run: config,
    seeds: || {
        texts(&[
            include_str!("../../../lb-daemon/crates/lb-config/src/tests/full.yaml"),
            include_str!("../../../packaging/examples/openshift.yaml"),
            include_str!("../../../packaging/examples/routed.yaml"),
            include_str!("../../../packaging/examples/kubernetes.yaml"),
            "x-a: &a {domain: lab.test}\ndns: {<<: *a, listen: 198.18.0.2, records: {a: 198.18.0.1}}",
        ])
    },
};

pub const VALUES: Target = Target {
    name: "values",
    run: value,
    seeds: || {
        texts(&[
            "1h 1.5s",
            "80-90",
            "198.18.0.0/24",
            "m0=2001:db8::1",
            "[::1]:53",
            "a.test.",
            "198.18.0.1-198.18.0.9",
        ])
    },
};

/// Whatever a file holds, each error about it gives help and cannot command a terminal.
pub fn assert_helpful(errors: &Diagnostics) {
    assert!(!errors.0.is_empty());
    for error in &errors.0 {
        let shown = error.to_string();
        assert!(!error.help.is_empty() && shown.lines().count() == 3, "{shown}");
        assert!(!shown.replace('\n', "").contains(is_unprintable), "{shown:?}");
    }
}

fn config(bytes: &[u8]) -> bool {
    // The input must not choose files to read.
    let read = |text: &str| parse_with(text, "/f", Files::Skip).map(|it| to_json(&it.config));
    let Ok(text) = file::decode(bytes) else { return false };
    let Ok(json) = read(&text).inspect_err(assert_helpful) else { return false };
    let printed = json.to_string().replace(HIDDEN, "sixteen-characters-or-more");
    // YAML 1.1 refuses or folds these, and JSON does not escape them.
    if !printed.contains(|c| is_unprintable(c) || matches!(c, '\u{fffe}' | '\u{ffff}')) {
        assert_eq!(read(&printed).unwrap_or_else(|errors| panic!("{errors}")), json);
    }
    true
}

fn value(bytes: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(bytes);
    let duration =
        |text: &str| values::duration(text, Duration::ZERO..=Duration::from_secs(1 << 30));
    [
        reads_back(text, duration, |time| values::show_duration(*time)),
        reads_back(text, values::location, values::show_location),
        reads_back(text, values::ports, ToString::to_string),
        reads_back(text, values::network, ToString::to_string),
        reads_back(text, values::address_range, ToString::to_string),
        reads_back(text, values::listen_address, ToString::to_string),
        reads_back(text, dns::endpoint, ToString::to_string),
        Node::parse(text).is_ok(),
    ]
    .contains(&true)
}

fn reads_back<T: PartialEq + std::fmt::Debug>(
    text: &str,
    read: impl Fn(&str) -> Result<T, values::Problem>,
    show: impl Fn(&T) -> String,
) -> bool {
    let Ok(value) = read(text) else { return false };
    assert_eq!(read(&show(&value)).ok(), Some(value), "{text:?}");
    true
}
