//! A cluster as a source of services. `lb_core::cluster` decides, and this talks to the API.

mod assigner;
mod backoff;
mod cache;
mod client;
mod convert;
mod events;
mod informer;
mod leases;
pub mod saved;
mod served;
mod task;
#[cfg(test)]
pub mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use client::probe;
use lb_core::cluster::{self, Claims, ClusterState, HostNetworks};
use lb_core::model::Config;
use lb_core::status::KubernetesStatus;
use ring::digest::{SHA256, digest};
pub use served::served_addresses;
use tokio::sync::{oneshot, watch};

use crate::runtime::worker::Worker;

/// The longest that a stop waits for the API.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Input {
    file: Arc<Config>,
    host: HostNetworks,
}

/// What the table should hold.
#[derive(Clone)]
pub struct ClusterView {
    /// The file that it was made from.
    pub file: Arc<Config>,
    /// That file with the cluster's services.
    pub config: Arc<Config>,
    pub state: Arc<ClusterState>,
}

/// Follows a cluster until it is dropped.
pub struct Cluster {
    input: watch::Sender<Input>,
    status: watch::Receiver<KubernetesStatus>,
    leave: oneshot::Sender<oneshot::Sender<()>>,
    _workers: [Worker; 2],
}

impl Cluster {
    /// `view` gets each change, once the cluster is known from `saved` or from the API.
    pub fn start(
        file: Arc<Config>,
        host: HostNetworks,
        saved: Option<Arc<ClusterState>>,
        state_dir: &Path,
        view: watch::Sender<Option<ClusterView>>,
    ) -> Result<Self> {
        let start = |name| Worker::try_start(name).context("cannot start a thread for Kubernetes");
        let (follower, writer) = (start("kubernetes")?, start("kubernetes-disk")?);
        let (input, inputs) = watch::channel(Input { file, host });
        let connecting = KubernetesStatus { state: "connecting".into(), ..Default::default() };
        let ((statuses, status), (saves, saving)) =
            (watch::channel(connecting), watch::channel(None));
        let (leave, leaving) = oneshot::channel();
        writer.runtime.spawn(saved::keep(state_dir.into(), saving));
        let task = task::Task {
            input: inputs,
            view,
            saved: saves,
            status: statuses,
            state: saved,
            assigner: assigner::Assigner::new(),
            announced: None,
        };
        follower.runtime.spawn(task.run(leaving));
        Ok(Self { input, status, leave, _workers: [follower, writer] })
    }

    pub fn update(&self, file: &Arc<Config>, host: HostNetworks) {
        self.input.send_if_modified(|input| {
            let is_news = !Arc::ptr_eq(&input.file, file) || input.host != host;
            *input = Input { file: file.clone(), host };
            is_news
        });
    }

    pub fn status(&self) -> KubernetesStatus {
        self.status.borrow().clone()
    }

    pub fn is_connecting(&self) -> bool {
        self.status.borrow().state == "connecting"
    }

    /// Takes this balancer off its peers' lists, if the API answers soon.
    pub async fn leave(self) {
        let (done, finished) = oneshot::channel();
        if self.leave.send(done).is_ok() {
            let _ = tokio::time::timeout(LEAVE_TIMEOUT, finished).await;
        }
    }
}

/// The file with the services that follow from `state`.
pub fn with_cluster(
    file: &Arc<Config>,
    state: Option<&ClusterState>,
    host: &HostNetworks,
) -> Arc<Config> {
    let plan = state.and_then(|state| cluster::plan(file, state, &Claims::new(), host));
    plan.map_or_else(|| file.clone(), |plan| plan.config)
}

/// For names that balancers of two releases must make alike.
fn short_hash(text: &str) -> String {
    digest(&SHA256, text.as_bytes()).as_ref()[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
