//! Looks for faults in the host and its network, whether or not the daemon runs. It changes nothing.

mod backends;
mod daemon;
mod firewall;
mod host;
mod kernel;
mod kubernetes;
mod links;
mod listeners;
mod neighbours;
pub mod ruleset;
mod tools;
mod unlisted;
pub mod wire;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use serde::Serialize;

use host::HostReader;
use lb_config::Loaded;
use lb_core::model::{Config, Service};
use lb_core::status::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// The check could not be made.
    Skip,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub topic: &'static str,
    pub message: String,
    /// Given for every level but `ok`.
    pub fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(
        &mut self,
        level: Level,
        topic: &'static str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.0.push(Finding { level, topic, message: message.into(), fix: Some(fix.into()) });
    }

    fn ok(&mut self, topic: &'static str, message: impl Into<String>) {
        self.0.push(Finding { level: Level::Ok, topic, message: message.into(), fix: None });
    }

    /// Says that all is well with a topic, unless something has been said about it.
    fn otherwise_ok(&mut self, topic: &'static str, message: impl Into<String>) {
        if !self.0.iter().any(|finding| finding.topic == topic) {
            self.ok(topic, message);
        }
    }
}

/// What is examined.
struct Subject<'a> {
    config: &'a Config,
    /// What a running daemon serves beyond the file.
    cluster_services: &'a [Service],
    /// `None` before the daemon starts.
    status: Option<&'a Status>,
    /// Whether a daemon runs, or has left its programs.
    has_pins: bool,
    /// Every address on the host, VIPs included.
    addresses: BTreeSet<IpAddr>,
}

impl Subject<'_> {
    fn holds(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
    }
}

pub fn examine(config_file: &Path, pin_dir: &Path, status: Option<&Status>) -> Vec<Finding> {
    let mut findings = Findings::default();
    daemon::examine(&mut findings, status);
    kernel::examine(&mut findings, pin_dir);
    let Some(mut config) = configuration(&mut findings, config_file) else { return findings.0 };
    let host = HostReader::open().map_err(|cause| {
        let message = format!("the network was not examined: {cause:#}");
        findings.add(Level::Skip, "interface", message, "let this process open netlink sockets");
    });
    if let Ok(host) = &host
        && config.kubernetes.is_some()
    {
        kubernetes::interface(&mut findings, &mut config, status, host);
    }
    let addresses = host.iter().flat_map(|host| host.view.addresses()).map(|it| it.net.addr());
    let has_pins = pin_dir.join("meta").exists();
    let cluster_services = &kubernetes::services(&config, status);
    let subject = Subject {
        config: &config,
        cluster_services,
        status,
        has_pins,
        addresses: addresses.collect(),
    };
    listeners::examine(&mut findings, &subject, host.as_ref().ok());
    kubernetes::examine(&mut findings, &subject);
    let endpoints = backends::endpoints(&subject);
    if let Ok(host) = &host {
        links::examine(&mut findings, &subject, &host.view);
        unlisted::examine(&mut findings, &subject, host);
        neighbours::examine(&mut findings, &subject, host, &endpoints);
        firewall::examine(&mut findings, &subject, host);
    }
    backends::examine(&mut findings, &subject, &endpoints);
    findings.0
}

fn configuration(findings: &mut Findings, path: &Path) -> Option<Config> {
    let (level, diagnostics, config) = match lb_config::load(path) {
        Ok(Loaded { config, warnings }) => (Level::Warn, warnings, Some(config)),
        Err(errors) => (Level::Fail, errors.0, None),
    };
    for found in diagnostics {
        let line = found.line.map(|line| format!(", line {line}")).unwrap_or_default();
        findings.add(
            level,
            "configuration",
            format!("{}{line}: {}", found.file, found.message),
            found.help,
        );
    }
    findings.otherwise_ok("configuration", format!("{} is valid", path.display()));
    config
}
