//! Small numbers that the maps are indexed by.

use std::collections::BTreeSet;
use std::time::Duration;

/// What is no longer used waits this long before it is used again, for the packets and the events
/// that still name it.
pub const QUARANTINE: Duration = Duration::from_secs(1);

/// Gives out the lowest free id, which keeps the entries in use close together.
pub struct IdAllocator(BTreeSet<u16>);

impl IdAllocator {
    /// Of the ids from `first` up to `end`, those that are not `taken` are free.
    pub fn new(first: u32, end: u32, taken: impl Fn(u16) -> bool) -> Self {
        Self((first..end).map(|id| id as u16).filter(|&id| !taken(id)).collect())
    }

    pub fn free(&self) -> usize {
        self.0.len()
    }

    /// The id stays free unless `fill` succeeds.
    pub fn allocate(
        &mut self,
        kind: &str,
        fill: impl FnOnce(u16) -> anyhow::Result<()>,
    ) -> anyhow::Result<u16> {
        let Some(&id) = self.0.first() else { anyhow::bail!("every {kind} is in use") };
        fill(id)?;
        self.0.remove(&id);
        Ok(id)
    }

    pub fn release(&mut self, id: u16) {
        self.0.insert(id);
    }
}
