//! Reloads and run-time changes. Each is a transaction: all that can refuse it comes first, and
//! touches nothing live.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lb_core::backends::{BackendKey, RuntimeChanges, service_hash};
use lb_core::limits::MAX_BACKENDS;
use lb_core::model::Config;
use lb_core::table::Demand;

use super::Controller;
use super::cluster::complete_file;
use super::listeners::PreparedListeners;
use crate::command::{BackendChange, Refusal, Reply, Request};
use crate::sources::overrides::Overrides;

/// How long a change waits for the ids that an earlier one has let go of.
const PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE_STEP: Duration = Duration::from_millis(250);

pub enum Change {
    Reload(Reply<Vec<String>>),
    Backend { service: String, backend: String, change: BackendChange, reply: Reply<()> },
}

struct PreparedReload {
    file: Arc<Config>,
    /// The run-time changes, if any must follow a service's new name.
    overrides: Option<Overrides>,
    listeners: PreparedListeners,
    warnings: Vec<String>,
}

fn unreadable(error: std::io::Error) -> Refusal {
    Refusal::Failed(format!("cannot read the datapath: {error}"))
}

impl Controller {
    /// A client that has gone needs no answer, so no send is checked.
    pub(super) fn answer(&mut self, request: Request) {
        match request {
            Request::Status(reply) => drop(reply.send(self.snapshot().map_err(unreadable))),
            Request::Trace(query, reply) => {
                let trace = self.conntrack.trace(&query, self.reconciler.table.host());
                // A flow from before the port was the proxy's is still in the datapath.
                let is_forwarded = trace.as_ref().is_ok_and(|trace| trace.existing);
                match self.proxy.tracer(query).filter(|_| !is_forwarded) {
                    Some(trace) => {
                        drop(tokio::task::spawn_blocking(|| drop(reply.send(Ok(trace())))))
                    }
                    None => drop(reply.send(trace.map_err(unreadable))),
                }
            }
            Request::Flows(filter, reply) => {
                let (conntrack, add_proxied) = (self.conntrack.clone(), self.proxy.flow_lister());
                tokio::task::spawn_blocking(move || {
                    let mut list = conntrack.list(&filter).map_err(unreadable);
                    if let Ok(list) = &mut list {
                        add_proxied(filter, list);
                    }
                    reply.send(list)
                });
            }
            Request::Reload(reply) => self.queued.push_back(Change::Reload(reply)),
            Request::Backend { service, backend, change, reply } => {
                self.queued.push_back(Change::Backend { service, backend, change, reply });
            }
        }
    }

    pub async fn carry_out(&mut self, change: Change) {
        match change {
            Change::Reload(reply) => drop(reply.send(self.reload().await)),
            Change::Backend { service, backend, change, reply } => {
                drop(reply.send(self.change_backend(&service, &backend, change).await));
            }
        }
    }

    /// Reads the file again, and returns its warnings.
    pub async fn reload(&mut self) -> Result<Vec<String>, Refusal> {
        let PreparedReload { file, overrides, listeners, warnings } =
            self.prepare_reload().await.map_err(|error| {
                tracing::error!("reload refused, so nothing has changed: {error:#}");
                Refusal::Invalid(format!("{error:#}"))
            })?;
        let committed = self.serve_during(self.datapath.commit()).await;
        self.network.set_interfaces(file.interfaces.clone());
        if let Some(overrides) = overrides {
            self.disk.save_overrides_when_possible(overrides.clone());
            self.reconciler.overrides = overrides;
        }
        // The cluster may have changed meanwhile.
        let host = self.reconciler.table.host().clone();
        self.reconciler.table.replace_config(self.cluster.compose(&file, &host), Instant::now());
        let committed = committed.and(self.cluster.commit(file, &host));
        self.settle().await;
        let listening = self.commit_listeners(listeners).await;
        self.disk.release_free_memory();

        for warning in &warnings {
            tracing::warn!("{}", warning.trim_start_matches("warning: "));
        }
        tracing::info!("reloaded {}", self.config_file.display());
        let mut problems = self.problems_of_file();
        problems.extend(committed.and(listening).err().map(|error| format!("{error:#}")));
        if problems.is_empty() {
            return Ok(warnings);
        }
        Err(Refusal::Failed(format!(
            "the file is in force, but this is not in effect yet:\n  {}",
            problems.join("\n  ")
        )))
    }

    async fn prepare_reload(&mut self) -> Result<PreparedReload> {
        self.network.reread_host();
        let loaded = self.serve_during(self.disk.load_config(self.config_file.clone())).await?;
        self.serve_during(self.network.flush()).await?;
        let table = &self.reconciler.table;
        let file = complete_file(loaded.config, table.host())?;
        table.refuse_backends_as_vips(&file)?;
        self.cluster.refuse_taking_addresses(&file)?;
        let config = self.cluster.compose(&file, table.host());
        let overrides = self.reconciler.overrides.following(table.renamed(&config), &config);
        self.await_room(&table.demand(&config, &overrides)).await?;
        let overrides = Some(overrides).filter(|overrides| *overrides != self.reconciler.overrides);
        let listeners = self.prepare_listeners(&config).await?;
        // Last, as it alone leaves something to undo.
        self.serve_during(self.datapath.prepare(config.clone())).await?;
        let warnings = loaded.warnings.iter().map(ToString::to_string);
        let warnings = warnings.chain(self.conntrack.size_warning(config.max_flows)).collect();
        Ok(PreparedReload { file, overrides, listeners, warnings })
    }

    async fn await_room(&mut self, demand: &Demand) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let Some(shortage) = self.reconciler.maps.lock().shortage(demand) else {
                return Ok(());
            };
            if Instant::now() >= deadline {
                bail!(shortage);
            }
            self.serve_during(tokio::time::sleep(PATIENCE_STEP)).await;
        }
    }

    async fn change_backend(
        &mut self,
        name: &str,
        backend: &str,
        change: BackendChange,
    ) -> Result<(), Refusal> {
        let table = &self.reconciler.table;
        let (id, entry) = table
            .find(name)
            .ok_or_else(|| Refusal::NotFound(format!("there is no service \"{name}\"")))?;
        if let Some(node_set) = entry.service.node_set() {
            return Err(Refusal::Invalid(format!(
                "service \"{name}\" shares the backends of \"{node_set}\", so change them there"
            )));
        }
        let is_addition = matches!(change, BackendChange::Add { .. });
        let names: Vec<_> = entry.endpoints.iter().map(|endpoint| endpoint.name.clone()).collect();
        let overrides =
            self.reconciler.overrides.with_change(&entry.service, backend, &names, change)?;

        if is_addition {
            let (check, backends) =
                (table.vip_check(table.config()), overrides.backends(&entry.service));
            let mut added = backends.iter().filter(|it| it.name == backend);
            let checked = added.try_for_each(|backend| check(&entry.service, backend));
            checked.map_err(|error| Refusal::Invalid(error.to_string()))?;
        }
        let endpoints = table.preview(&entry.service, &overrides);
        let added = endpoints.len().saturating_sub(entry.endpoints.len());
        let total: usize = table.services().map(|(_, entry)| entry.endpoints.len()).sum();
        if added > 0 && total + added > MAX_BACKENDS {
            return Err(Refusal::Invalid(format!(
                "this adds {added} to {total} backends, and the limit is {MAX_BACKENDS}"
            )));
        }
        let service = service_hash(&entry.service);
        let destinations = endpoints.iter().filter_map(|endpoint| endpoint.destination);
        let backends =
            destinations.map(|destination| BackendKey { service, destination }).collect();

        if overrides != self.reconciler.overrides {
            let unchanged =
                |error| Refusal::Failed(format!("nothing was changed, because {error:#}"));
            self.await_room(&Demand { backends, ..Demand::default() }).await.map_err(unchanged)?;
            self.serve_during(self.disk.save_overrides(overrides.clone()))
                .await
                .map_err(unchanged)?;
            self.reconciler.overrides = overrides;
        }
        self.reconciler.table.backends_changed(id);
        self.settle().await;
        self.reconciler.error_of(id).map_or(Ok(()), |error| {
            Err(Refusal::Failed(format!(
                "the change is saved, but is not in effect yet, and is tried again each second: {error}"
            )))
        })
    }
}
