//! A service's `backends`.

use std::collections::HashSet;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::Serialize;

use crate::reader::{Field, Table};
use crate::syntax::*;
use crate::values::{self, Problem, show_location};
use lb_core::limits::{MAX_SERVICE_BACKENDS, MAX_WEIGHT};
use lb_core::model::{Backend, Location, Service};

section! {
    #[schemars(rename = "backend")]
    BackendSection(backend: Backend, service: Service) {
        /// Default: the address as written.
        name => name: Name, follows show_location(&backend.location);
        /// An address, a subnet or a host name.
        address => location: Address = Location::Address(NO_ADDRESS), required "198.18.0.11";
        /// Only nat and proxy can change the port.
        port => port: Optional<Port>, follows service.backend_port;
        /// Default: the service's.
        weight => weight: Weight, follows service.weight;
        /// Default: the service's.
        maxconn => maxconn: OrOff<Maxconn>, follows service.maxconn;
        /// Used only when no other backend is up.
        backup => backup: Flag = false;
    }
    without_key { forward: None, check_port: None, check_fallback: None }
    validate validate
}

pub type Weight = Number<u16, 0, { MAX_WEIGHT as i64 }>;

scalar!(Address: Location = values::location_or_loopback, text(), |location, _| show_location(location).into());
scalar!(Maxconn: u32 = maxconn, integer(1, U32_MAX));

impl CanBeOff for Maxconn {
    const OFF: &str = "none";
}

fn maxconn(text: &str) -> Result<u32, Problem> {
    if text == "0" {
        let help = "write `none` for no limit, or `weight: 0` for no connections";
        return Err(Problem::new("0 could mean no limit or no connections", help));
    }
    values::number(text, 1..=u32::MAX)
}

fn validate(
    table: &Table<'_>,
    mut backend: Backend,
    service: &Service,
    complete: bool,
) -> Option<Backend> {
    if !service.forward.can_change_port() {
        let differs =
            |port: &u16| service.ports.single() != Some(*port) && service.ports.first != 0;
        if let Some(own) = Port::read(table, "port", &()).filter(differs) {
            cannot_change_port(&table.at("port"), service, "a backend's port", own);
        }
        backend.port = service.backend_port;
    }
    if complete && table.get("name").is_none() {
        backend.name = table.get("address")?.verbatim()?.trim().into();
    }
    complete.then_some(backend)
}

pub fn cannot_change_port(field: &Field<'_>, service: &Service, what: &str, port: u16) {
    let Service { name, ports, forward, .. } = service;
    field.error(
        format!("service \"{name}\": {what} {port} differs from port {ports}, which `forward: {forward}` cannot do"),
        format!("use `forward: nat`, or remove {what}"),
    );
}

/// How many backends these entries stand for, with one for each host name.
pub fn count_addresses(backends: &[Backend]) -> usize {
    let size = |backend: &Backend| match backend.location {
        Location::Subnet(subnet) => subnet.hosts().count(),
        Location::Address(_) | Location::Host(_) => 1,
    };
    backends.iter().map(size).sum()
}

pub struct Backends;

#[derive(Serialize)]
#[serde(untagged)]
pub enum BackendItem {
    Address(String),
    Keys(Box<BackendSection>),
}

/// A backend that is given by its address alone.
fn plain(name: String, location: Location, service: &Service) -> Backend {
    Backend { name, location, ..BackendSection::defaults(service) }
}

impl Syntax for Backends {
    type Value = Vec<Backend>;
    type Context = Service;
    type Shown = Vec<BackendItem>;

    fn read(table: &Table<'_>, key: &str, service: &Service) -> Option<Vec<Backend>> {
        let (mut names, mut targets) = (HashSet::new(), HashSet::new());
        let items = table.items(key);
        if items.len() > MAX_SERVICE_BACKENDS {
            table.at(key).at_most(items.len(), MAX_SERVICE_BACKENDS, "backends in one service");
            return None;
        }
        let mut backends = Vec::with_capacity(items.len());
        for item in items {
            let backend = if item.is_map() {
                BackendSection::read(&item.table(BackendSection::KEYS), service)
            } else {
                item.parse(|text| {
                    Ok(plain(text.into(), values::location_or_loopback(text)?, service))
                })
            };
            let Some(backend) = backend else { continue };
            if let Err(problem) = values::reachable(&backend.location, service.forward) {
                item.error(problem.message, problem.help);
            }
            let port = backend.port.unwrap_or(service.ports.first);
            if !targets.insert((backend.location.clone(), port)) {
                item.error(
                    format!("backend {} is listed twice", show_location(&backend.location)),
                    "remove one; `weight` gives a backend a larger share",
                );
            } else if !names.insert(backend.name.clone()) {
                item.error(
                    format!("two backends are named {}", values::quote(&backend.name)),
                    "give each a `name` of its own",
                );
            }
            backends.push(backend);
        }
        Some(backends)
    }

    fn show(backends: &Vec<Backend>, service: &Service, form: Form) -> Vec<BackendItem> {
        let item = |backend: &Backend| {
            let bare = plain(show_location(&backend.location), backend.location.clone(), service);
            if form == Form::Brief && *backend == bare {
                BackendItem::Address(bare.name)
            } else {
                BackendItem::Keys(Box::new(BackendSection::show(backend, service, form)))
            }
        };
        backends.iter().map(item).collect()
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        let keys = generator.subschema_for::<BackendSection>();
        one_or_many(json_schema!({"anyOf": [{"type": "string"}, keys]}))
    }
}
