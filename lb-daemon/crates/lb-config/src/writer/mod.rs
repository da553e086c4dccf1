//! A configuration with comments, as `import` and `init` build it and print it.

mod sections;
mod yaml;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use yaml::{Entry, Map, Value};

use crate::lint;
use lb_core::diagnostic::{Diagnostic, Diagnostics};
use lb_core::model::{
    Backend, Balance, Check, CheckKind, Config, Forward, Http, Location, OnDown, PortRange,
    Protocol, Service, Speaker, VipGate, VrrpGroup, XdpChoice,
};

/// What diagnostics call the printed file.
const FILE: &str = "the new configuration";

/// Keys that move to `defaults` when every service agrees on them.
const SHARED_KEYS: [&str; 6] =
    ["balance", "idle_timeout", "on_down", "log_connections", "weight", "maxconn"];

pub struct ConfigWriter {
    pub config: Config,
    pub heading: Vec<String>,
    /// By service, or empty for the top level, and key.
    comments: HashMap<(String, String), Vec<String>>,
    /// Prints the `dns` section commented out.
    pub dns_is_an_offer: bool,
}

pub struct Printed {
    pub text: String,
    /// What `check` says of it.
    pub warnings: Vec<Diagnostic>,
}

impl Default for ConfigWriter {
    fn default() -> Self {
        let heading = Vec::new();
        Self { config: empty(), heading, comments: HashMap::new(), dns_is_an_offer: false }
    }
}

impl ConfigWriter {
    pub fn comment(&mut self, key: &str, text: impl Into<String>) {
        self.comment_on("", key, text);
    }

    /// A comment on `name` stands above the service.
    pub fn comment_on(&mut self, service: &str, key: &str, text: impl Into<String>) {
        self.comments.entry((service.into(), key.into())).or_default().push(text.into());
    }

    pub fn replace_comment(&mut self, service: &str, key: &str, text: &str) {
        self.comments.insert((service.into(), key.into()), vec![text.into()]);
    }

    /// Reads the text back as `check` would, so nothing invalid is ever printed.
    pub fn print(&self) -> Result<Printed, Diagnostics> {
        let text = self.render();
        let crate::Loaded { config, mut warnings } = crate::parse(&text, FILE)?;
        warnings.extend(lint::on(&config, FILE));
        Ok(Printed { text, warnings })
    }

    pub fn render(&self) -> String {
        let mut services: Vec<_> = self.config.services.iter().map(sections::service).collect();
        for (map, service) in services.iter_mut().zip(&self.config.services) {
            self.annotate(map, &service.name);
        }
        let defaults = take_shared(&mut services);
        let mut top = sections::top(&self.config, defaults, services);
        self.annotate(&mut top, "");

        let mut out = String::new();
        self.heading.iter().for_each(|text| yaml::comment(&mut out, 0, text));
        for entry in &top.0 {
            out.push_str(if out.is_empty() { "" } else { "\n" });
            let mut section = String::new();
            yaml::entry(&mut section, 0, entry);
            for line in section.lines() {
                let hidden = entry.key == "dns" && self.dns_is_an_offer && !line.starts_with('#');
                out.extend([if hidden { "# " } else { "" }, line, "\n"]);
            }
        }
        out
    }

    fn annotate(&self, map: &mut Map, service: &str) {
        for entry in &mut map.0 {
            let comments = self.comments.get(&(service.into(), entry.key.clone()));
            entry.comments = comments.cloned().unwrap_or_default();
        }
    }
}

fn take_shared(services: &mut [Map]) -> Map {
    let [first, _, ..] = &*services else { return Map::default() };
    let is_shared = |entry: &&Entry| {
        SHARED_KEYS.contains(&entry.key.as_str())
            && matches!(entry.value, Value::Scalar(_))
            && services.iter().all(|service| service.0.contains(entry))
    };
    let shared: Vec<_> = first.0.iter().filter(is_shared).cloned().collect();
    services.iter_mut().for_each(|service| service.0.retain(|entry| !shared.contains(entry)));
    Map(shared)
}

/// The first reason why `check` would refuse a file with only what `fill` puts in it.
pub fn fault(fill: impl FnOnce(&mut Config)) -> Option<String> {
    let mut writer = ConfigWriter::default();
    writer.config.interfaces.push("eth0".into());
    fill(&mut writer.config);
    let errors = crate::parse(&writer.render(), FILE).err()?;
    errors.0.into_iter().next().map(|error| error.message)
}

// What the reader assumes for each key that is left out. A test holds the two together.

fn empty() -> Config {
    let listen = Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 8404)));
    Config {
        interfaces: Vec::new(),
        xdp: XdpChoice::Auto,
        vip_gate: VipGate::Any,
        nat_sources: Vec::new(),
        gue_port: 6080,
        max_flows: 1 << 20,
        http: Http { listen, token: None, admin_from: Vec::new(), hosts: Vec::new() },
        services: Vec::new(),
        vrrp: Vec::new(),
        bgp: None,
        routes: Vec::new(),
        sync: None,
        dns: None,
    }
}

pub fn service(name: &str, port: u16) -> Service {
    Service {
        name: name.into(),
        vips: Vec::new(),
        ports: PortRange { first: port, last: port },
        protocol: Protocol::Tcp,
        forward: Forward::Nat,
        balance: Balance::Hash,
        backend_port: None,
        allow: None,
        min_backends: None,
        monitor_port: None,
        idle_timeout: Duration::from_secs(4 * 3600),
        slowstart: None,
        on_down: OnDown::Keep,
        all_backups: false,
        log_connections: false,
        weight: 100,
        maxconn: None,
        check: check(CheckKind::Tcp),
        backends: Vec::new(),
        exclude: Vec::new(),
    }
}

pub fn check(kind: CheckKind) -> Check {
    Check {
        kind,
        port: None,
        path: "/".into(),
        host: None,
        expect_status: vec![(200, 399)],
        expect_body: None,
        ca_file: None,
        interval: Duration::from_secs(2),
        down_interval: Duration::from_secs(2),
        timeout: Duration::from_secs(5),
        rise: 3,
        fall: 3,
    }
}

pub fn backend(name: &str, location: Location) -> Backend {
    Backend { name: name.into(), location, port: None, weight: 100, maxconn: None, backup: false }
}

pub fn group(id: u8, interface: &str) -> VrrpGroup {
    VrrpGroup {
        id,
        vips: Vec::new(),
        interface: interface.into(),
        version: 2,
        priority: 100,
        preempt: true,
        interval: Duration::from_secs(1),
        peers: Vec::new(),
        password: None,
        track: Vec::new(),
        notify: Vec::new(),
    }
}

pub fn speaker(asn: u32) -> Speaker {
    Speaker {
        asn,
        router_id: None,
        hold_time: Duration::from_secs(90),
        graceful_restart: Some(Duration::from_secs(120)),
        communities: Vec::new(),
        med: None,
        local_pref: 100,
        neighbors: Vec::new(),
    }
}
