//! Answers the admin API.

use std::sync::Arc;

use anyhow::Result;

use super::{Controller, check_fit};
use crate::command::{BackendChange, Refusal, Request};
use lb_core::model::Config;

fn failed(error: std::io::Error) -> Refusal {
    Refusal::Failed(format!("cannot read the datapath: {error}"))
}

impl Controller {
    /// A client that has gone needs no answer, so no send is checked.
    pub(super) async fn answer(&mut self, request: Request) {
        match request {
            Request::Status(reply) => drop(reply.send(self.snapshot().map_err(failed))),
            Request::Trace(query, reply) => drop(
                reply.send(self.datapath.table.trace(query, &self.network.host).map_err(failed)),
            ),
            Request::Flows(filter, reply) => {
                let table = self.datapath.table.clone();
                tokio::task::spawn_blocking(move || {
                    reply.send(table.list(&filter).map_err(failed))
                });
            }
            Request::Reload(reply) => drop(reply.send(self.reload().await)),
            Request::Backend { service, backend, change, reply } => {
                drop(reply.send(self.change_backend(&service, &backend, change).await))
            }
        }
    }

    async fn change_backend(
        &mut self,
        name: &str,
        backend: &str,
        change: BackendChange,
    ) -> Result<(), Refusal> {
        let index = self.config.services.iter().position(|service| service.name == name);
        let index =
            index.ok_or_else(|| Refusal::NotFound(format!("there is no service \"{name}\"")))?;
        let limit = lb_core::limits::MAX_BACKENDS;
        if matches!(change, BackendChange::Add { .. }) && self.roster.members().count() >= limit {
            return Err(Refusal::Invalid(format!(
                "there are already {limit} backends, which is the limit"
            )));
        }
        let members: Vec<_> =
            self.roster.pool(index).iter().map(|member| member.name.clone()).collect();
        self.overrides.change(&self.config.services[index], backend, &members, change)?;
        self.relist = true;
        self.reconcile().await;
        Ok(())
    }

    /// Reads the file again, and returns its warnings. A file that cannot be applied changes nothing.
    pub async fn reload(&mut self) -> Result<Vec<String>, Refusal> {
        let outcome = self.try_reload().await;
        match &outcome {
            Ok(warnings) => {
                warnings.iter().for_each(|warning| {
                    tracing::warn!("{}", warning.trim_start_matches("warning: "))
                });
                tracing::info!("reloaded {}", self.config_file.display());
            }
            Err(
                Refusal::Invalid(why)
                | Refusal::Failed(why)
                | Refusal::Conflict(why)
                | Refusal::NotFound(why),
            ) => {
                tracing::error!("reload refused, so nothing has changed: {why}");
            }
        }
        outcome
    }

    async fn try_reload(&mut self) -> Result<Vec<String>, Refusal> {
        let loaded = lb_config::load(&self.config_file)
            .map_err(|errors| Refusal::Invalid(errors.to_string()))?;
        let refused = |error: anyhow::Error| Refusal::Invalid(format!("{error:#}"));
        self.network.invalidate();
        self.network.read_host().await.map_err(refused)?;
        check_fit(&loaded.config, &self.datapath, &self.network).map_err(refused)?;
        let before = self.config.clone();
        let applied = self.switch_config(Arc::new(loaded.config)).await;
        if applied.is_ok() {
            self.conclude(&[]);
        } else {
            // What this cannot restore, the pass reports and retries.
            let _ = self.switch_config(before).await;
            self.reconcile().await;
        }
        applied.map_err(refused)?;
        let warnings = loaded.warnings.iter().map(ToString::to_string);
        Ok(warnings.chain(self.datapath.size_warning(self.config.max_flows)).collect())
    }

    async fn switch_config(&mut self, config: Arc<Config>) -> Result<()> {
        let admin = self.admin.prepare(&config).await?;
        let (dns, sync) = (self.dns.prepare(&config).await?, self.sync.prepare(&config).await?);
        self.admin.commit(admin);
        (self.config, self.relist) = (config, true);
        if let Some(failure) = self.program_kernel().await.into_iter().next() {
            return Err(failure);
        }
        self.dns.commit(dns);
        self.commit_sync(sync);
        Ok(())
    }
}
