//! Chooses the flows whose clients are probed after a failover.

use std::collections::{BTreeSet, BinaryHeap};
use std::net::IpAddr;
use std::time::Duration;

use lb_core::flow::{Flow, FlowKey};
use lb_core::model::Protocol;

/// A flow that is less idle than this has had a packet since the failover.
const MIN_IDLE: Duration = Duration::from_secs(2);
const MAX_CANDIDATES: usize = 4096;

/// The idle flows that were active last, since a long silence began before any trouble.
#[derive(Default)]
pub struct ProbeCandidates(BinaryHeap<(Duration, FlowKey)>);

impl ProbeCandidates {
    /// Only for a VIP that is `held`: a packet from it can make the router send everything here.
    pub fn consider(&mut self, flow: &Flow, held: &BTreeSet<IpAddr>) {
        if flow.key.protocol == Protocol::Tcp
            && flow.idle >= MIN_IDLE
            && held.contains(&flow.key.vip.ip())
        {
            self.0.push((flow.idle, flow.key));
            if self.0.len() > MAX_CANDIDATES {
                self.0.pop();
            }
        }
    }

    pub fn into_keys(self) -> Vec<FlowKey> {
        self.0.into_sorted_vec().into_iter().map(|(_, key)| key).collect()
    }
}
