//! Run-time changes to backends, which outlive reloads and restarts.

mod edit;
mod store;

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::path::Path;

use store::{Added, Mode, Override, ServiceOverrides, StoredOverrides};

use super::state_file::StateFile;
use crate::command::{BackendChange, Refusal};
use lb_config::values::show_location;
use lb_core::backends::{Adjustment, RuntimeChanges};
use lb_core::model::{Backend, Config, Service};

#[derive(Clone, Default, PartialEq)]
pub struct Overrides {
    services: StoredOverrides,
}

impl Overrides {
    pub fn open(state_dir: &Path) -> anyhow::Result<(Self, StateFile)> {
        let path = state_dir.join("overrides.json");
        let overrides = Self { services: store::read(&path)? };
        let contents = (!overrides.services.is_empty()).then(|| overrides.encode());
        Ok((overrides, StateFile::new(path, contents)))
    }

    #[cfg(feature = "fuzz-api")]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self { services: store::decode(bytes).ok()? })
    }

    /// The contents of the state file.
    pub fn encode(&self) -> Vec<u8> {
        store::encode(&self.services)
    }

    /// These with one more change. `backend` is a configured name, one of `endpoints`, or an
    /// address that only one backend has.
    pub fn with_change(
        &self,
        service: &Service,
        backend: &str,
        endpoints: &[String],
        change: BackendChange,
    ) -> Result<Self, Refusal> {
        let mut services = self.services.clone();
        let entries = services.entry(service.name.clone()).or_default();
        edit::apply(entries, service, backend, endpoints, change)?;
        entries.retain(|_, entry| *entry != Override::default());
        services.retain(|_, entries| !entries.is_empty());
        Ok(Self { services })
    }

    /// These with the changes of each old name under its new ones, which `config` has.
    pub fn following<'a>(
        &self,
        renamed: impl Iterator<Item = (&'a str, &'a str)>,
        config: &Config,
    ) -> Self {
        let mut services = self.services.clone();
        for (old, new) in renamed {
            let Some(changes) = self.services.get(old) else { continue };
            services.insert(new.into(), changes.clone());
            if config.service(old).is_none() {
                services.remove(old);
            }
        }
        Self { services }
    }

    pub fn removed(&self, service: &str) -> Vec<String> {
        let entries = self.services.get(service).into_iter().flatten();
        entries.filter(|(_, entry)| entry.is_gone()).map(|(name, _)| name.clone()).collect()
    }
}

impl RuntimeChanges for Overrides {
    fn backends(&self, service: &Service) -> Vec<Backend> {
        self.services
            .get(&service.name)
            .map_or_else(|| service.backends.clone(), |entries| merge(service, entries))
    }

    fn adjustment(&self, service: &str, backend: &str, endpoint: &str) -> Adjustment {
        let Some(entries) = self.services.get(service) else { return Adjustment::default() };
        let layers = || [endpoint, backend].into_iter().filter_map(|name| entries.get(name));
        let mode = layers().find_map(|layer| layer.mode);
        let (drain, disable) = (mode == Some(Mode::Drain), mode == Some(Mode::Disable));
        let weight = layers().find_map(|layer| layer.weight);
        let force_up = layers().find_map(|layer| layer.force_up) == Some(true);
        let added = layers().any(|layer| layer.added.is_some());
        let flags =
            [(added, "added"), (drain, "drain"), (disable, "disable"), (force_up, "force-up")];
        let labels = flags.into_iter().filter(|(set, _)| *set).map(|(_, label)| label.to_owned());
        Adjustment {
            removed: layers().any(Override::is_gone),
            labels: labels.chain(weight.map(|weight| format!("weight={weight}"))).collect(),
            drain,
            disable,
            weight,
            force_up,
        }
    }
}

/// An added backend gives way once the file has its name or address.
fn merge(service: &Service, entries: &ServiceOverrides) -> Vec<Backend> {
    let kept = |backend: &&Backend| !entries.get(&backend.name).is_some_and(|entry| entry.removed);
    let mut backends: Vec<_> = service.backends.iter().filter(kept).cloned().collect();
    let names: HashSet<_> = backends.iter().map(|backend| backend.name.clone()).collect();
    let targets: HashSet<_> = backends.iter().map(|backend| target(service, backend)).collect();
    let added =
        entries.iter().filter_map(|(name, entry)| build(service, name, entry.added.as_ref()?).ok());
    backends.extend(
        added.filter(|new| !names.contains(&new.name) && !targets.contains(&target(service, new))),
    );
    backends
}

fn target(service: &Service, backend: &Backend) -> (String, u16) {
    (show_location(&backend.location), backend.port.unwrap_or(service.ports.first))
}

fn build(service: &Service, name: &str, added: &Added) -> Result<Backend, String> {
    let same_port = |port: &u16| service.ports.first == *port && service.ports.last == *port;
    let port = added.port.filter(|port| !service.forward.is_direct() || !same_port(port));
    if let Some(port) = port.filter(|_| service.forward.is_direct()) {
        return Err(format!("`forward: {}` cannot change the port to {port}", service.forward));
    }
    Ok(Backend {
        forward: None,
        check_port: None,
        check_fallback: None,
        name: name.into(),
        location: lb_config::parse_location(&added.address, service.forward)?,
        port: port.or(service.backend_port),
        weight: added.weight.unwrap_or(service.weight),
        maxconn: added.maxconn.or(service.maxconn),
        backup: added.backup,
    })
}
