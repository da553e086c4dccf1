//! The admin socket, the HTTP listener and the monitor ports, served from a thread of their own.

pub mod access;
mod api;
mod csv;
pub mod listen;
mod metrics;
mod reply;
mod routes;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use anyhow::Context;
pub use api::{AddBody, Backends, Reloaded, SetBody};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::command::{self, Refusal, Request};
use crate::runtime::worker::Worker;
use lb_core::model::{Config, Http};
use lb_core::status::Status;

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Server {
    socket: PathBuf,
    shared: Arc<Shared>,
    listeners: BTreeMap<(SocketAddr, Role), JoinHandle<()>>,
    worker: Worker,
}

/// What a TCP listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Http,
    Monitor(u16),
}

pub struct Shared {
    pub controller: command::Handle,
    pub http: RwLock<Option<Http>>,
    /// A status, and until when it may be reused.
    pub recent: Mutex<Option<(Arc<Status>, Instant)>>,
}

impl Server {
    /// Binds the admin socket, replacing a stale one and refusing a live one.
    pub fn start(socket: &Path, handle: command::Handle) -> anyhow::Result<Self> {
        let shared = Arc::new(Shared {
            controller: handle,
            http: RwLock::default(),
            recent: Mutex::default(),
        });
        let worker = Worker::start("admin");
        let listener = {
            let _runtime = worker.runtime.enter();
            listen::bind_unix(socket)
                .with_context(|| format!("cannot listen on {}", socket.display()))?
        };
        worker.runtime.spawn(listen::serve_unix(listener, shared.clone()));
        Ok(Self { socket: socket.into(), shared, listeners: BTreeMap::new(), worker })
    }

    /// Binds, keeps or drops the HTTP listener and the monitor ports. On failure nothing changes.
    pub async fn configure(&mut self, config: &Config) -> anyhow::Result<()> {
        let monitors = config.services.iter().filter_map(|service| service.monitor_port);
        let monitors = monitors
            .map(|port| (SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), Role::Monitor(port)));
        let wanted: Vec<_> = config
            .http
            .listen
            .map(|address| (address, Role::Http))
            .into_iter()
            .chain(monitors)
            .collect();
        let before: Vec<_> = self.listeners.keys().copied().collect();
        let outcome = self.open(&wanted).await;
        if outcome.is_ok() {
            *self.shared.http.write().unwrap_or_else(PoisonError::into_inner) =
                Some(config.http.clone());
        } else if let Err(error) = self.open(&before).await {
            tracing::error!("{error:#}");
        }
        let keep = if outcome.is_ok() { wanted } else { before };
        self.close(|listener| !keep.contains(listener)).await;
        outcome
    }

    async fn open(&mut self, wanted: &[(SocketAddr, Role)]) -> anyhow::Result<()> {
        for &(address, role) in wanted {
            if self.listeners.contains_key(&(address, role)) {
                continue;
            }
            // A listener that moves to another address on the same port is in its own way.
            self.close(|(other, _)| other.port() == address.port()).await;
            let _runtime = self.worker.runtime.enter();
            let listener = listen::bind_tcp(address, role).with_context(|| match role {
                Role::Http => {
                    format!("cannot listen on {address}; change `http.listen`, or set it to `off`")
                }
                Role::Monitor(port) => format!("cannot listen on monitor_port {port}"),
            })?;
            let task =
                self.worker.runtime.spawn(listen::serve_tcp(listener, role, self.shared.clone()));
            self.listeners.insert((address, role), task);
        }
        Ok(())
    }

    async fn close(&mut self, unwanted: impl Fn(&(SocketAddr, Role)) -> bool) {
        let tasks: Vec<_> =
            self.listeners.extract_if(.., |listener, _| unwanted(listener)).collect();
        for (_, task) in tasks {
            task.abort();
            // The port is free once the task has gone.
            let _ = task.await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
    }
}

impl Shared {
    async fn fresh_status(&self) -> Result<Arc<Status>, Refusal> {
        let answer =
            tokio::time::timeout(STATUS_TIMEOUT, self.controller.ask(Request::Status)).await;
        answer
            .unwrap_or_else(|_| Err(Refusal::Failed("the daemon is too busy to answer".into())))
            .map(Arc::new)
    }

    /// For clients on the network, who between them get at most a fifth of the controller's time.
    async fn recent_status(&self) -> Result<Arc<Status>, Refusal> {
        let mut recent = self.recent.lock().await;
        if let Some((status, _)) = recent.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(status.clone());
        }
        let asked = Instant::now();
        let status = self.fresh_status().await?;
        *recent = Some((
            status.clone(),
            Instant::now() + (4 * asked.elapsed()).min(Duration::from_secs(1)),
        ));
        Ok(status)
    }

    async fn forget_status(&self) {
        *self.recent.lock().await = None;
    }
}
