//! Every write to a map passes here, and is counted.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use bytemuck::Pod;

use crate::sys::Map;

#[derive(Default)]
pub struct Writes(AtomicU64);

impl Writes {
    pub fn total(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set<K: Pod, V: Pod>(&self, map: &Map<K, V>, key: &K, value: &V) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        map.set(key, value).context("cannot write to a BPF map")
    }

    pub fn delete<K: Pod, V: Pod>(&self, map: &Map<K, V>, key: &K) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        match map.delete(key) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.context("cannot delete from a BPF map"),
        }
    }
}
