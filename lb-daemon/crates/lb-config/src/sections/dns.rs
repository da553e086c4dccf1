//! The `dns` section.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::Value as Json;

use crate::dns::{domain, endpoint, record_name, upstream};
use crate::reader::Table;
use crate::syntax::*;
use crate::values::{self, quote};
use lb_core::limits::{MAX_LISTENERS, MAX_RECORD_ADDRESSES, MAX_RECORDS, MAX_UPSTREAMS};
use lb_core::model::{Config, Dns, Protocol, Service};

section! {
    #[schemars(rename = "dns")]
    DnsSection(dns: Dns, _config: Config) {
        /// Addresses and ports.
        listen => listen: MostlyOne<Set<Listener>>,
            required "198.18.0.2:53", at_most(MAX_LISTENERS, "listeners");
        /// The cluster's domain.
        domain => domain: Domain, required "ocp4.lab.test";
        /// The addresses of each name, which is relative to the domain.
        records => records: Records;
        /// Default: the host's resolvers. off forwards nothing.
        upstreams => upstreams: Optional<Upstreams>, at_most(MAX_UPSTREAMS, "upstreams");
        /// Who may have other names forwarded. Default: the attached networks.
        allow => allow: Optional<Set<Network>>;
    }
    validate validate
}

scalar!(Listener: SocketAddr = endpoint, text());
scalar!(Upstream: SocketAddr = upstream, text());
scalar!(Domain: String = domain, text());

fn validate(table: &Table<'_>, dns: Dns, config: &Config, complete: bool) -> Option<Dns> {
    check_listeners(table, &dns.listen, &config.services);
    let upstreams = dns.upstreams.iter().flatten().take(MAX_UPSTREAMS);
    for own in upstreams.filter(|upstream| dns.listen.contains(upstream)) {
        let message = format!("upstream {own} is this server, so queries would go round");
        table.at("upstreams").error(message, "name another resolver");
    }
    if dns.allow.iter().flatten().any(|network| network.prefix_len() == 0) {
        let message = "`allow` makes this an open resolver, which others can use for attacks";
        table.at("allow").warn(message, "list only your own networks");
    }
    complete.then_some(dns)
}

fn check_listeners(table: &Table<'_>, listen: &[SocketAddr], services: &[Service]) {
    for (index, address) in listen.iter().enumerate().take(MAX_LISTENERS) {
        if let Some(other) = listen[..index].iter().find(|other| Dns::overlap(**other, *address)) {
            let message = format!("{other} and {address} overlap");
            table.at("listen").error(message, "keep the wildcard alone; \"[::]\" takes IPv4 too");
        }
        let takes = |service: &&Service| {
            service.vips.contains(&address.ip()) && service.ports.contains(address.port())
        };
        if let Some(Service { name, protocol, .. }) = services.iter().find(takes) {
            let how = if *protocol == Protocol::Udp { "UDP" } else { "TCP" };
            let message = format!("service \"{name}\" takes the {how} queries sent to {address}");
            table.at("listen").error(message, "listen on another address, or move the service");
        }
    }
}

pub struct Upstreams;

impl Syntax for Upstreams {
    type Value = Vec<SocketAddr>;
    type Context = ();
    type Shown = Vec<Json>;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Self::Value> {
        let field = table.get(key)?;
        Some(if field.is_off() { Vec::new() } else { field.set(upstream) })
    }

    fn show(upstreams: &Self::Value, (): &(), form: Form) -> Vec<Json> {
        Set::<Upstream>::show(upstreams, &(), form)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        or_off(Set::<Upstream>::schema(generator))
    }
}

pub struct Records;

type Addresses = MostlyOne<Set<PeerAddress>>;

impl Syntax for Records {
    type Value = Vec<(String, Vec<IpAddr>)>;
    type Context = Dns;
    type Shown = serde_json::Map<String, Json>;

    fn read(table: &Table<'_>, key: &str, dns: &Dns) -> Option<Self::Value> {
        let field = table.get(key).filter(|_| !dns.domain.is_empty())?;
        let entries = field.entries();
        field.at_most(entries.len(), MAX_RECORDS, "records");
        let (mut records, mut seen) = (Vec::new(), HashSet::new());
        for (key, field) in entries {
            let addresses = field.set(values::peer);
            field.at_most(addresses.len(), MAX_RECORD_ADDRESSES, "addresses for one name");
            match record_name(key.trim(), &dns.domain) {
                Err(problem) => field.error(problem.message, problem.help),
                Ok(name) if !seen.insert(name.clone()) => field.error(
                    format!("record {} is given twice", quote(&name)),
                    "give it once, with a list of addresses",
                ),
                Ok(name) if !field.has_items() => {
                    field.error(format!("record {} has no address", quote(&name)), "add one");
                }
                Ok(name) => records.push((name, addresses)),
            }
        }
        Some(records)
    }

    fn show(records: &Self::Value, _: &Dns, form: Form) -> Self::Shown {
        records
            .iter()
            .map(|(name, each)| (name.clone(), Addresses::show(each, &(), form)))
            .collect()
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        let addresses = Addresses::schema(generator);
        json_schema!({"type": ["object", "null"], "additionalProperties": addresses})
    }
}
