//! `kubernetes.json`: the cluster as it was last seen, so that a start needs no API server.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use lb_core::cluster::ClusterState;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::sources::disk::REPAIR;
use crate::sources::state_file::StateFile;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    cluster: Arc<ClusterState>,
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("kubernetes.json")
}

pub fn decode(bytes: &[u8]) -> Option<Arc<ClusterState>> {
    let stored: Stored = serde_json::from_str(&lb_config::file::decode(bytes).ok()?).ok()?;
    (stored.version == VERSION).then_some(stored.cluster)
}

fn encode(cluster: Arc<ClusterState>) -> Vec<u8> {
    serde_json::to_vec(&Stored { version: VERSION, cluster }).expect("every key is a string")
}

/// Only a copy of what the API has, so a file that cannot be read is no error.
pub fn read(state_dir: &Path) -> Option<Arc<ClusterState>> {
    let path = path(state_dir);
    let state = decode(&fs::read(&path).ok()?);
    if state.is_none() {
        let path = path.display();
        tracing::warn!("{path} is damaged or of a later version, so Services wait for the API");
    }
    state
}

/// Writes each state that it is given, until the sender goes. It blocks its thread.
pub async fn keep(state_dir: PathBuf, mut states: watch::Receiver<Option<Arc<ClusterState>>>) {
    let mut file = StateFile::new(path(&state_dir), None);
    loop {
        match tokio::time::timeout(REPAIR, states.changed()).await {
            Ok(Ok(())) => {
                let (started, state) = (Instant::now(), states.borrow_and_update().clone());
                state.into_iter().for_each(|state| file.replace_when_possible(encode(state)));
                // A large cluster that never rests takes a tenth of this thread.
                tokio::time::sleep((started.elapsed() * 9).min(REPAIR)).await;
            }
            Ok(Err(_)) => return,
            Err(_) => file.repair(),
        }
    }
}
