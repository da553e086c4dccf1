//! The `dns` section.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::at_most;
use super::reader::Table;
use super::values::{self, Problem, quote};
use lb_core::limits::{MAX_LISTENERS, MAX_RECORD_ADDRESSES, MAX_RECORDS, MAX_UPSTREAMS};
use lb_core::model::{Dns, Protocol, Service};

pub const KEYS: &[&str] = &["listen", "domain", "records", "upstreams", "allow"];

pub fn read(table: &Table<'_>, services: &[Service]) -> Option<Dns> {
    let listen = table.require("listen", "198.18.0.2:53").map(|field| field.set(endpoint));
    let listen = listen.unwrap_or_default();
    at_most(&table.at("listen"), listen.len(), MAX_LISTENERS, "listeners");
    check_listeners(table, &listen, services);

    let upstreams = table.get("upstreams").map(|field| match field.is_off() {
        true => Vec::new(),
        false => field.set(upstream),
    });
    let named = upstreams.as_deref().unwrap_or_default();
    at_most(&table.at("upstreams"), named.len(), MAX_UPSTREAMS, "upstreams");
    for own in named.iter().take(MAX_UPSTREAMS).filter(|upstream| listen.contains(upstream)) {
        let message = format!("upstream {own} is this server, so queries would go round");
        table.at("upstreams").error(message, "name another resolver");
    }

    let allow = table.get("allow").map(|field| field.set(values::network));
    if allow.iter().flatten().any(|network| network.prefix_len() == 0) {
        let message = "`allow` makes this an open resolver, which others can use for attacks";
        table.at("allow").warn(message, "list only your own networks");
    }
    let domain = table.require("domain", "ocp4.lab.test").and_then(|field| field.parse(domain))?;
    Some(Dns { records: read_records(table, &domain), listen, domain, upstreams, allow })
}

fn check_listeners(table: &Table<'_>, listen: &[SocketAddr], services: &[Service]) {
    for (index, address) in listen.iter().enumerate().take(MAX_LISTENERS) {
        if let Some(other) = listen[..index].iter().find(|other| Dns::overlap(**other, *address)) {
            let message = format!("{other} and {address} overlap");
            table.at("listen").error(message, "keep the wildcard alone; \"[::]\" takes IPv4 too");
        }
        let takes = |service: &&Service| {
            service.vips.contains(&address.ip())
                && (service.ports.first..=service.ports.last).contains(&address.port())
        };
        if let Some(Service { name, protocol, .. }) = services.iter().find(takes) {
            let how = if *protocol == Protocol::Udp { "UDP" } else { "TCP" };
            let message = format!("service \"{name}\" takes the {how} queries sent to {address}");
            table.at("listen").error(message, "listen on another address, or move the service");
        }
    }
}

fn read_records(table: &Table<'_>, domain: &str) -> Vec<(String, Vec<IpAddr>)> {
    let Some(field) = table.get("records") else { return Vec::new() };
    let entries = field.entries();
    at_most(&field, entries.len(), MAX_RECORDS, "records");
    let mut records = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for (key, field) in entries {
        let addresses = field.set(values::peer);
        at_most(&field, addresses.len(), MAX_RECORD_ADDRESSES, "addresses for one name");
        match record_name(key.trim(), domain) {
            Err(problem) => field.error(problem.message, problem.help),
            Ok(name) if !seen.insert(name.clone()) => field.error(
                format!("record {} is given twice", quote(&name)),
                "give it once, with a list of addresses",
            ),
            Ok(name) if field.items().is_empty() => {
                field.error(format!("record {} has no address", quote(&name)), "add one");
            }
            Ok(name) => records.push((name, addresses)),
        }
    }
    records
}

/// An address, with port 53 unless another is given.
pub fn endpoint(text: &str) -> Result<SocketAddr, Problem> {
    let bare = text.parse().ok().map(|address| SocketAddr::new(address, 53));
    let found = bare.or(text.parse().ok()).filter(|found| found.port() != 0);
    let found = found.filter(|found| !found.ip().is_multicast()).ok_or_else(|| {
        let help = "write 198.18.0.2, 198.18.0.2:53 or \"[2001:db8::2]:53\"";
        Problem::new(format!("{} is not a host's address and port", quote(text)), help)
    })?;
    values::address(&found.ip().to_string()).map(|_| found)
}

fn upstream(text: &str) -> Result<SocketAddr, Problem> {
    let found = endpoint(text)?;
    values::peer(&found.ip().to_string()).map(|_| found)
}

/// In lower case, without the final dot.
pub fn domain(text: &str) -> Result<String, Problem> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        (1..=63).contains(&label.len()) && label.bytes().all(allowed) && !label.starts_with('-')
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        let help = "use letters, digits and hyphens: 63 at most between dots, and 253 in all";
        return Err(Problem::new(format!("{} is not a DNS name", quote(text)), help));
    }
    Ok(name.to_ascii_lowercase())
}

/// A name relative to `zone`; `@` is the zone itself.
pub fn record_name(text: &str, zone: &str) -> Result<String, Problem> {
    let name = text.to_ascii_lowercase();
    if name == "@" {
        return Ok(name);
    }
    let plain = name.strip_suffix('.').unwrap_or(&name);
    if plain == zone || plain.ends_with(&format!(".{zone}")) || plain != name {
        let relative = plain.strip_suffix(zone).map_or(plain, |rest| rest.trim_end_matches('.'));
        let relative = if relative.is_empty() { "@" } else { relative };
        let help = format!("names are relative to {zone}: write \"{relative}\"");
        return Err(Problem::new(format!("{} is a full name", quote(text)), help));
    }
    let concrete = match name.strip_prefix('*') {
        Some(rest) if rest.is_empty() || rest.starts_with('.') => format!("x{rest}"),
        _ => name.clone(),
    };
    match domain(&format!("{concrete}.{zone}")) {
        Ok(_) => Ok(name),
        Err(problem) => {
            Err(Problem::new(format!("{} is not a DNS name", quote(text)), problem.help))
        }
    }
}

pub fn to_json(dns: &Dns) -> Value {
    let records = dns.records.iter().map(|(name, addresses)| (name.clone(), json!(addresses)));
    json!({
        "listen": dns.listen,
        "domain": dns.domain,
        "records": records.collect::<serde_json::Map<_, _>>(),
        "upstreams": dns.upstreams,
        "allow": dns.allow,
    })
}
