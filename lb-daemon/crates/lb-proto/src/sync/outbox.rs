//! What one peer has yet to be told, in bounded memory and with no clock.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::packet::Record;
use lb_core::flow::{Flow, FlowKey};

/// The most entries in each collection. Past it a complete listing makes good what is dropped.
pub const LIMIT: usize = 1 << 16;
/// Longer than it takes to notice that a connection, and what was written to it, is lost.
const MEMORY: Duration = Duration::from_secs(8);

/// Flows that have closed, and when.
#[derive(Default)]
pub struct Closures(HashMap<FlowKey, Instant>);

impl Closures {
    pub fn insert(&mut self, key: FlowKey, now: Instant) {
        if self.0.len() < LIMIT {
            self.0.insert(key, now);
        }
    }

    pub fn remove(&mut self, key: &FlowKey) {
        self.0.remove(key);
    }

    pub fn ago(&self, key: &FlowKey, now: Instant) -> Option<Duration> {
        self.0.get(key).map(|closed| now - *closed)
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.0.retain(|_, closed| now < *closed + MEMORY);
        self.0.shrink_to(2 * self.0.len());
    }
}

pub struct Outbox {
    /// Whether the peer is subscribed, and since when that has been so.
    attached: bool,
    since: Instant,
    queue: VecDeque<Record>,
    pub wants_listing: bool,
    /// The recent ones, and all since the peer left.
    pub closures: Closures,
    /// Flows that began after the peer left, whose end is nothing to it.
    unheard_of: HashSet<FlowKey>,
}

impl Outbox {
    pub fn new(now: Instant) -> Self {
        Self {
            attached: false,
            since: now,
            queue: VecDeque::new(),
            wants_listing: false,
            closures: Closures::default(),
            unheard_of: HashSet::new(),
        }
    }

    pub fn is_attached(&self) -> bool {
        self.attached
    }

    pub fn opened(&mut self, flow: Flow, now: Instant) {
        self.closures.remove(&flow.key);
        if self.attached {
            self.push(Record::Opened(flow));
        } else if flow.age + Duration::from_secs(1) < now - self.since
            && self.unheard_of.len() < LIMIT
        {
            self.unheard_of.insert(flow.key);
        }
    }

    pub fn closed(&mut self, key: FlowKey, now: Instant) {
        if !self.unheard_of.remove(&key) {
            self.closures.insert(key, now);
        }
        if self.attached {
            self.push(Record::Closed { key, ago: Duration::ZERO });
        }
    }

    /// Is not remembered for an absent peer, to which the connection may have moved.
    pub fn dropped(&mut self, key: FlowKey) {
        self.unheard_of.remove(&key);
        if self.attached {
            self.push(Record::GivenUp(key));
        }
    }

    pub fn attach(&mut self, now: Instant) {
        let missed =
            |(key, closed): (&FlowKey, &Instant)| Record::Closed { key: *key, ago: now - *closed };
        self.queue = self.closures.0.iter().map(missed).collect();
        self.unheard_of = HashSet::new();
        (self.attached, self.since, self.wants_listing) = (true, now, true);
    }

    pub fn detach(&mut self, now: Instant) {
        (self.attached, self.since, self.queue) = (false, now, VecDeque::new());
    }

    pub fn take(&mut self, most: usize) -> Vec<Record> {
        self.queue.drain(..most.min(self.queue.len())).collect()
    }

    pub fn tidy(&mut self, now: Instant) {
        if self.attached && now >= self.since + MEMORY {
            self.closures.forget_old(now);
            self.queue.shrink_to(2 * self.queue.len());
        }
    }

    fn push(&mut self, record: Record) {
        if self.queue.len() < 2 * LIMIT {
            self.queue.push_back(record);
        } else {
            self.wants_listing = true;
        }
    }
}
