//! Things that services share, each followed once however many services have it.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use crate::desired::ServiceId;

pub type WatchId = u64;

/// Targets, with the last that was learned of each.
pub struct Watches<K, V> {
    ids: HashMap<K, WatchId>,
    watches: HashMap<WatchId, Watch<K, V>>,
    held: HashMap<ServiceId, BTreeSet<WatchId>>,
    started: Vec<WatchId>,
    /// These are kept for now, in case another service takes them up.
    abandoned: Vec<WatchId>,
    last_id: WatchId,
}

struct Watch<K, V> {
    target: K,
    value: V,
    services: BTreeSet<ServiceId>,
}

/// What the task that follows the targets must do. Starts come before stops.
#[derive(Clone, Debug, PartialEq)]
pub enum WatchChange<K, V> {
    Start { id: WatchId, target: K, known: V },
    Stop { id: WatchId, target: K },
}

impl<K, V> Default for Watches<K, V> {
    fn default() -> Self {
        let (ids, watches, held) = Default::default();
        Self { ids, watches, held, started: Vec::new(), abandoned: Vec::new(), last_id: 0 }
    }
}

impl<K: Clone + Eq + Hash, V: Clone + PartialEq> Watches<K, V> {
    /// Finds the watch, or starts one from `known`. The caller must then [`Self::hold`] it.
    pub fn watch(&mut self, target: K, known: impl FnOnce() -> V) -> (WatchId, &mut V) {
        let id = *self.ids.entry(target.clone()).or_insert_with(|| {
            self.last_id += 1;
            self.started.push(self.last_id);
            self.last_id
        });
        let new = || Watch { target, value: known(), services: BTreeSet::new() };
        (id, &mut self.watches.entry(id).or_insert_with(new).value)
    }

    /// Makes `ids` all that `service` has.
    pub fn hold(&mut self, service: ServiceId, ids: BTreeSet<WatchId>) {
        let before = self.held.remove(&service).unwrap_or_default();
        for id in ids.symmetric_difference(&before) {
            let Some(watch) = self.watches.get_mut(id) else { continue };
            if ids.contains(id) {
                watch.services.insert(service);
            } else if watch.services.remove(&service) && watch.services.is_empty() {
                self.abandoned.push(*id);
            }
        }
        if !ids.is_empty() {
            self.held.insert(service, ids);
        }
    }

    pub fn find<Q: Eq + Hash + ?Sized>(&self, target: &Q) -> Option<(WatchId, &V)>
    where
        K: Borrow<Q>,
    {
        let id = *self.ids.get(target)?;
        Some((id, self.get(id)?))
    }

    pub fn get(&self, id: WatchId) -> Option<&V> {
        self.watches.get(&id).map(|watch| &watch.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.watches.values().map(|watch| (&watch.target, &watch.value))
    }

    /// Returns the services that have it, or none if the value is as it was.
    pub fn update(&mut self, id: WatchId, change: impl FnOnce(&mut V)) -> Vec<ServiceId> {
        let Some(watch) = self.watches.get_mut(&id) else { return Vec::new() };
        let before = watch.value.clone();
        change(&mut watch.value);
        if watch.value == before { Vec::new() } else { watch.services.iter().copied().collect() }
    }

    pub fn take_changes(&mut self, stop_abandoned: bool) -> Vec<WatchChange<K, V>> {
        let start = |id| {
            let Watch { target, value, .. } = self.watches.get(&id)?;
            Some(WatchChange::Start { id, target: target.clone(), known: value.clone() })
        };
        let mut changes: Vec<_> =
            std::mem::take(&mut self.started).into_iter().filter_map(start).collect();
        let abandoned = if stop_abandoned { std::mem::take(&mut self.abandoned) } else { vec![] };
        for id in abandoned {
            if self.watches.get(&id).is_some_and(|watch| watch.services.is_empty())
                && let Some(Watch { target, .. }) = self.watches.remove(&id)
            {
                self.ids.remove(&target);
                changes.push(WatchChange::Stop { id, target });
            }
        }
        changes
    }
}
