//! Random valid files, in which some frontends remain while any other key changes.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use fastrand::Rng;
use lb_tests::{Family, Site, address};

/// A service's VIP and port, by which it is the same service in two files.
pub struct Frontend {
    pub address: SocketAddr,
    /// A receiver unwraps one kind of tunnel for each frontend.
    pub tunnel: &'static str,
    in_every_file: bool,
}

pub fn frontends() -> [Frontend; 4] {
    let frontend = |family, vip, port, tunnel, in_every_file| Frontend {
        address: (address(family, 0, vip), port).into(),
        tunnel,
        in_every_file,
    };
    [
        frontend(Family::V4, 100, 80, "ipip", true),
        frontend(Family::V6, 100, 80, "gue", true),
        frontend(Family::V4, 100, 443, "gue", false),
        frontend(Family::V4, 101, 6443, "ipip", false),
    ]
}

/// Makes a series of files. Each choice has a name, and is either made anew or kept from the file
/// before, so that files differ in a few keys as often as in most.
pub struct Generator {
    dice: Rng,
    choices: BTreeMap<String, usize>,
    /// The chance that a choice is made anew for this file.
    churn: f64,
}

pub struct File {
    pub text: String,
    pub frontends: Vec<SocketAddr>,
    pub gue_port: &'static str,
}

/// Stands for a key that is left out.
const ABSENT: &str = "";

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { dice: Rng::with_seed(seed), choices: BTreeMap::new(), churn: 1.0 }
    }

    fn choose<T: Clone>(&mut self, name: &str, options: &[T]) -> T {
        let fresh = self.dice.usize(..options.len());
        let choice = self.choices.entry(name.to_owned()).or_insert(fresh);
        if self.dice.f64() < self.churn {
            *choice = fresh;
        }
        options[*choice].clone()
    }

    /// `KEY: VALUE` for each key of the table that is not left out.
    fn keys(&mut self, owner: &str, table: &[(&str, &[&str])]) -> Vec<String> {
        let mut keys = Vec::new();
        for (key, values) in table {
            let value = self.choose(&format!("{owner} {key}"), values);
            keys.extend((value != ABSENT).then(|| format!("{key}: {value}")));
        }
        keys
    }

    pub fn next(&mut self) -> File {
        self.churn = [0.1, 0.3, 1.0][self.dice.usize(..3)];
        let mut services = Vec::new();
        let mut present = Vec::new();
        // Services trade names, as well as taking new ones.
        let names = self.choose("names", &["abcd", "badc", "dabc", "aefd"]);
        for (frontend, name) in frontends().iter().zip(names.chars()) {
            let owner = frontend.address.to_string();
            if frontend.in_every_file || self.choose(&owner, &[true, true, false]) {
                services.push(self.service(&owner, name, frontend));
                present.push(frontend.address);
            }
        }
        if self.choose("udp", &[true, false]) {
            let backends = "backends: [198.18.0.11, 198.18.0.12], check: {type: none}";
            services.push(format!(
                "{{name: u, vips: 198.18.0.100, port: 80, protocol: udp, {backends}}}"
            ));
        }
        let turn = self.choose("first service", &[0, 1, 2, 3]) % services.len();
        services.rotate_left(turn);

        let gue_port = self.choose("gue_port", &["6080", "6081"]);
        let mut lines = self.keys("", TOP_LEVEL);
        lines.extend(self.announcement());
        lines.push(format!("gue_port: {gue_port}"));
        lines.push(format!("services:\n  - {}\n", services.join("\n  - ")));
        File { text: lines.join("\n"), frontends: present, gue_port }
    }

    fn announcement(&mut self) -> Option<String> {
        let both = format!("'{}', '{}'", Site::vip(Family::V4), Site::vip(Family::V6));
        let vips = self.choose("vrrp", &[ABSENT, ABSENT, &both, "198.18.0.100/24"]).to_owned();
        let keys = self.keys("vrrp", &[("id", &["51", "52"]), ("priority", &[ABSENT, "200"])]);
        let keys = keys.join(", ");
        (vips != ABSENT).then(|| {
            format!("vrrp: [{{vips: [{vips}], interface: eth0, interval: 100ms, {keys}}}]")
        })
    }

    fn service(&mut self, owner: &str, name: char, frontend: &Frontend) -> String {
        let (vip, port) = (frontend.address.ip(), frontend.address.port());
        let family = Family::of(vip);
        let forward =
            self.choose(&format!("{owner} forward"), &["nat", "nat", "dsr", frontend.tunnel]);
        let (one, range) = (port.to_string(), format!("{}-{}", port - 3, port + 9));
        let ports = self.choose(&format!("{owner} port"), &[&one, &one, &range]);
        let spare = address(family, 0, 102);
        let vips = [format!("'{vip}'"), format!("['{spare}', '{vip}']")];
        let mut keys = vec![format!("name: {name}, forward: {forward}, port: {ports}")];
        keys.extend(self.keys(owner, &[("vips", &[&vips[0], &vips[1]])]));
        keys.extend(self.keys(owner, SERVICE));
        let backend_port = self.keys(owner, &[("backend_port", &[ABSENT, "22623", "1936"])]);
        if forward == "nat" && *ports == one {
            keys.extend(backend_port);
        }
        let check = self.choose(&format!("{owner} check"), CHECKS);
        keys.push(format!("check: {{{check}}}"));

        let pools: [&[u8]; 6] = [&[1, 2, 3], &[3, 2, 1], &[1], &[2, 3], &[3], &[1, 2]];
        let mut backends = Vec::new();
        for &number in self.choose(&format!("{owner} backends"), &pools) {
            let owner = format!("{owner} backend {number}");
            let mut keys = self.keys(&owner, &[("name", &[ABSENT, &format!("b{number}")])]);
            keys.push(format!("address: '{}'", address(family, 0, 10 + number)));
            // The first always takes connections.
            if !backends.is_empty() {
                keys.extend(self.keys(&owner, BACKEND));
            }
            backends.push(format!("{{{}}}", keys.join(", ")));
        }
        format!("{{{}, backends: [{}]}}", keys.join(", "), backends.join(", "))
    }
}

const TOP_LEVEL: &[(&str, &[&str])] = &[
    ("interface", &["eth0", "[eth0, eth1]", "[eth1, eth0]", "[eth2, eth1, eth0]", "[eth2, eth0]"]),
    // Both mean native here.
    ("xdp", &[ABSENT, "native"]),
    ("max_flows", &["4096", "8192"]),
    ("vip_gate", &[ABSENT, "all"]),
    (
        "nat_sources",
        &[
            ABSENT,
            ABSENT,
            "[198.18.0.50, '2001:db8::50']",
            "[198.18.0.51, 198.18.0.50]",
            "'2001:db8::51'",
        ],
    ),
    (
        "http",
        &[ABSENT, "off", "{listen: '[::]:8404', token: secret}", "{listen: '127.0.0.1:8500'}"],
    ),
    (
        "sync",
        &[
            ABSENT,
            ABSENT,
            "{peers: 198.18.0.3, key: at-least-sixteen-characters}",
            "{peers: 198.18.0.3, port: 9405, key: another-key-of-that-length}",
        ],
    ),
    ("bgp", &[ABSENT, ABSENT, "{external: true}"]),
    ("dns", &[ABSENT, "{listen: '198.18.0.2:53', domain: lab.test, upstreams: off}"]),
    ("routes", &[ABSENT, "[{vip: 198.18.0.100, to: 198.19.0.0/24, via: 198.18.0.1, table: 168}]"]),
    ("defaults", &[ABSENT, "{weight: 7, balance: roundrobin}"]),
];

const SERVICE: &[(&str, &[&str])] = &[
    ("balance", &[ABSENT, "hash", "source", "roundrobin", "leastconn"]),
    (
        "allow",
        &[
            ABSENT,
            "[198.18.1.0/24, '2001:db8:1::/64']",
            "[198.18.1.20, 198.19.0.0/16, '2001:db8:1::20']",
        ],
    ),
    ("idle_timeout", &[ABSENT, "30m", "144h"]),
    ("on_down", &[ABSENT, "reset"]),
    ("min_backends", &[ABSENT, "0", "1"]),
    ("monitor_port", &[ABSENT, "8081"]),
    ("slowstart", &[ABSENT, "1m"]),
    ("all_backups", &[ABSENT, "true"]),
    ("log_connections", &[ABSENT, "true"]),
    ("weight", &[ABSENT, "1", "256"]),
    ("maxconn", &[ABSENT, "5000"]),
    ("exclude", &[ABSENT, "198.18.0.99"]),
];

const BACKEND: &[(&str, &[&str])] = &[
    ("weight", &[ABSENT, "0", "33"]),
    ("backup", &[ABSENT, ABSENT, "true"]),
    ("maxconn", &[ABSENT, ABSENT, "1"]),
];

/// All pass. Their time-out outlasts the moment in which a receiver has the wrong `gue_port`.
const CHECKS: &[&str] = &[
    "type: none",
    "type: tcp, port: 1936, interval: 300ms, timeout: 20s",
    "type: http, port: 1936, path: /readyz, interval: 300ms, timeout: 20s",
    "type: https, port: 6443, path: /healthz, interval: 500ms, timeout: 20s, rise: 1",
];
