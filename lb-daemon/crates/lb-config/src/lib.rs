//! Configuration files: parsing, linting and writing ours, and importing those of other tools.

mod bgp;
mod check;
mod conflicts;
pub mod dns;
pub mod file;
pub mod import;
pub mod init;
mod json;
pub mod lint;
mod reader;
mod service;
pub mod values;
mod vrrp;
pub mod writer;
mod yaml;

#[cfg(test)]
mod tests;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

pub use check::load_ca;
pub use json::to_json;
use lb_core::limits::{MAX_FILE_BYTES, MAX_INTERFACES, MAX_NAT_SOURCES, MAX_PEERS};
pub use reader::Files;
use reader::{Field, Reader, Table};
pub use service::addresses as count_addresses;
use values::Problem;

use lb_core::diagnostic::{Diagnostic, Diagnostics, Severity};
use lb_core::model::{Config, Http, Location, Route, Sync, VipGate, XdpChoice};

/// What stands for a secret in output.
pub const HIDDEN: &str = "<hidden>";

const KEYS: &[&str] = &[
    "version",
    "interface",
    "xdp",
    "vip_gate",
    "nat_sources",
    "gue_port",
    "max_flows",
    "http",
    "defaults",
    "services",
    "vrrp",
    "bgp",
    "routes",
    "sync",
    "dns",
];
const HTTP_KEYS: &[&str] = &["listen", "token", "token_file", "admin_from", "hosts"];
const ROUTE_KEYS: &[&str] = &["vip", "to", "via", "interface", "table", "metric"];
const SYNC_KEYS: &[&str] = &["peers", "port", "key", "key_file"];

const MAIN_TABLE: u32 = 254;

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<Diagnostic>,
}

pub fn load(path: &Path) -> Result<Loaded, Diagnostics> {
    parse(&read_file(path)?, &path.to_string_lossy())
}

/// As [`load`], but leaves secret and CA files unread, since a backend lacks them.
pub fn load_for_receiver(path: &Path) -> Result<Loaded, Diagnostics> {
    parse_with(&read_file(path)?, &path.to_string_lossy(), Files::Skip)
}

/// Relative paths in `text` start from the directory of `file_name`.
pub fn parse(text: &str, file_name: &str) -> Result<Loaded, Diagnostics> {
    parse_with(text, file_name, Files::Read)
}

/// Reads a backend's address, subnet or host name.
pub fn parse_location(text: &str) -> Result<Location, String> {
    Ok(values::location(text.trim())?)
}

fn unreadable(file: &str, problem: Problem) -> Diagnostic {
    Diagnostic::error(
        file,
        format!("cannot read the configuration: {}", problem.message),
        problem.help,
    )
}

fn read_file(path: &Path) -> Result<String, Diagnostic> {
    file::read_text(path, MAX_FILE_BYTES)
        .map_err(|problem| unreadable(&path.to_string_lossy(), problem))
}

pub fn parse_with(text: &str, file_name: &str, files: Files) -> Result<Loaded, Diagnostics> {
    if text.len() > MAX_FILE_BYTES {
        return Err(unreadable(file_name, file::too_big(MAX_FILE_BYTES)).into());
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let tree = yaml::parse(&text, file_name)?;
    let reader = Reader::new(file_name, files);
    let root = reader.root(&tree);
    if root.is_empty() {
        // A reload that caught the file half written would otherwise remove every service.
        let help = "add `interface` and `services`, or write `services: []` to run with none";
        return Err(Diagnostic::error(file_name, "the configuration is empty", help).into());
    }
    if matches!(tree.value, yaml::Value::Text(_)) {
        let help = "write `key: value`, with a space after the colon; `fairlead import` reads HAProxy's and keepalived's files";
        return Err(Diagnostic::error(file_name, "expected keys with values", help).into());
    }
    let config = read(&root.table(KEYS));
    let (errors, warnings): (Vec<_>, _) =
        reader.finish().into_iter().partition(|d| d.severity == Severity::Error);
    if errors.is_empty() { Ok(Loaded { config, warnings }) } else { Err(Diagnostics(errors)) }
}

/// The table that each item of the configuration was read from, in the same order.
struct Places<'a> {
    root: Table<'a>,
    services: Vec<Table<'a>>,
    vrrp: Vec<Table<'a>>,
    routes: Vec<Table<'a>>,
}

fn read(root: &Table<'_>) -> Config {
    if let Some(version) = root.number("version", 1..=u32::MAX).filter(|version| *version != 1) {
        let message = format!("version {version} is newer than this Fairlead reads");
        root.at("version").error(message, "upgrade Fairlead, or write the file for `version: 1`");
    }
    let interfaces = root.set("interface", values::interface);
    at_most(&root.at("interface"), interfaces.len(), MAX_INTERFACES, "interfaces");
    if !root.items("services").is_empty() {
        root.require("interface", "eth0");
    }
    let nat_sources = root.set("nat_sources", values::routable);
    at_most(&root.at("nat_sources"), nat_sources.len(), MAX_NAT_SOURCES, "NAT sources");

    let (services, service_places) = service::read_all(root);
    let (vrrp, vrrp_places) =
        read_each(root, "vrrp", vrrp::KEYS, |table| vrrp::read(table, interfaces.first()));
    let (routes, route_places) = read_each(root, "routes", ROUTE_KEYS, read_route);
    let config = Config {
        interfaces,
        xdp: root.choice("xdp").unwrap_or(XdpChoice::Auto),
        vip_gate: root.choice("vip_gate").unwrap_or(VipGate::Any),
        nat_sources,
        gue_port: root.parse("gue_port", values::port).unwrap_or(6080),
        max_flows: root.number("max_flows", 1024..=1 << 24).unwrap_or(1 << 20),
        http: read_http(root),
        dns: root.table("dns", dns::KEYS).and_then(|table| dns::read(&table, &services)),
        services,
        vrrp,
        bgp: root.table("bgp", bgp::KEYS).map(|table| bgp::read(&table)),
        routes,
        sync: root.table("sync", SYNC_KEYS).and_then(|table| read_sync(&table)),
    };
    let places = Places {
        root: root.clone(),
        services: service_places,
        vrrp: vrrp_places,
        routes: route_places,
    };
    conflicts::find(&config, &places);
    config
}

fn read_each<'a, T>(
    parent: &Table<'a>,
    key: &str,
    keys: &'static [&'static str],
    read: impl Fn(&Table<'a>) -> Option<T>,
) -> (Vec<T>, Vec<Table<'a>>) {
    let tables = parent.items(key).into_iter().map(|item| item.table(keys));
    tables.filter_map(|table| Some((read(&table)?, table))).unzip()
}

fn at_most(field: &Field<'_>, count: usize, limit: usize, things: &str) {
    if count > limit {
        field.error(
            format!("{count} {things} are more than the limit of {limit}"),
            format!("list at most {limit}"),
        );
    }
}

fn read_http(root: &Table<'_>) -> Http {
    if root.get("http").is_some_and(|field| field.is_off()) {
        return Http { listen: None, token: None, admin_from: Vec::new(), hosts: Vec::new() };
    }
    let table = root.table_or_empty("http", HTTP_KEYS);
    let listen = match table.get("listen") {
        Some(_) => table.optional("listen", values::listen_address),
        None => Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 8404))),
    };
    let token =
        table.secret("token", |token| match token.bytes().all(|byte| byte.is_ascii_graphic()) {
            true => Ok(()),
            false => Err(Problem::new(
                "cannot be sent in a header",
                "use ASCII letters, digits and marks, with no spaces",
            )),
        });
    let admin_from = table.set("admin_from", values::network);
    if admin_from.iter().any(|network| network.prefix_len() == 0) {
        let message = "admin_from lets anyone who reaches the listener change backends";
        table.at("admin_from").warn(message, "list only your own hosts, or use `token`");
    }
    let hosts = table.set("hosts", |text| match values::location(text) {
        Ok(Location::Host(name)) => Ok(name.trim_end_matches('.').to_owned()),
        _ => Err(Problem::new(
            format!("{} is not a host name", values::quote(text)),
            "write one such as lb.lab.test",
        )),
    });
    Http { listen, token, admin_from, hosts }
}

fn read_route(table: &Table<'_>) -> Option<Route> {
    let vip = table.require("vip", "198.18.0.100").and_then(|field| field.parse(values::routable));
    let to = table.require("to", "198.19.0.0/24").and_then(|field| field.parse(values::network));
    let via = table.parse("via", values::peer);
    let interface = table.parse("interface", values::interface);
    let number = table.number("table", 1..=u32::MAX).unwrap_or(MAIN_TABLE);
    let metric = table.number("metric", 0..=u32::MAX);
    if table.get("via").is_none() && table.get("interface").is_none() {
        table.own.error("the route leads nowhere", "add `via`, `interface` or both");
    }
    let (vip, to) = (vip?, to?);
    if let Some(via) = via.filter(|via| via.is_ipv4() != to.addr().is_ipv4()) {
        table.at("via").error(
            format!("gateway {via} is not of the same family as {to}"),
            "use a gateway that is",
        );
    }
    Some(Route { vip, to, via, interface, table: number, metric })
}

fn read_sync(table: &Table<'_>) -> Option<Sync> {
    let peers = table.require("peers", "[198.18.0.3]").map(|field| field.set(values::peer));
    at_most(&table.at("peers"), peers.as_ref().map_or(0, Vec::len), MAX_PEERS, "peers");
    let port = table.parse("port", values::port).unwrap_or(8405);
    if table.get("key_file").is_none() {
        table.require("key", "at-least-sixteen-characters");
    }
    let key = table.secret("key", |key| match key.chars().count() {
        16.. => Ok(()),
        _ => Err(Problem::new(
            "is shorter than 16 characters",
            "make one with `openssl rand -hex 16`",
        )),
    });
    Some(Sync { peers: peers?, port, key: key? })
}
