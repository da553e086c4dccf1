//! Finds the connections that ended unseen while a VIP moved or a peer was silent.
//!
//! Two balancers then each see a part of the traffic, and one may reset a connection that the other
//! still has. Only its client knows, so once all is calm the clients of quiet flows are asked.

use std::collections::{BTreeSet, BinaryHeap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::hub::{Hub, Link, Peer};
use lb_core::flow::{Flow, FlowKey};
use lb_core::model::Protocol;

const CALM: Duration = Duration::from_secs(4);
/// A flow that is less idle than this has had a packet during the calm.
const QUIET: Duration = Duration::from_secs(2);
const MAX_SUSPECTS: usize = 4096;
/// A client in TIME_WAIT answers only a later question with a reset.
const ROUNDS: u32 = 3;
const BETWEEN_ROUNDS: Duration = Duration::from_secs(2);
/// As many as the socket's buffer surely takes.
const BURST: usize = 32;

/// The flows in doubt that were active last, since a long silence began before any trouble.
#[derive(Default)]
pub struct Suspects(BinaryHeap<(Duration, FlowKey)>);

impl Suspects {
    /// Only for a VIP that is `held`: a packet from it can make the router send everything here.
    pub fn consider(&mut self, flow: &Flow, held: &BTreeSet<IpAddr>) {
        if flow.key.protocol == Protocol::Tcp
            && flow.idle >= QUIET
            && held.contains(&flow.key.vip.ip())
        {
            self.0.push((flow.idle, flow.key));
            if self.0.len() > MAX_SUSPECTS {
                self.0.pop();
            }
        }
    }

    pub fn into_keys(self) -> Vec<FlowKey> {
        self.0.into_sorted_vec().into_iter().map(|(_, key)| key).collect()
    }
}

pub async fn run(hub: Arc<Hub>) {
    let mut held = hub.held.clone();
    let mut settled = false;
    loop {
        tokio::select! {
            Ok(()) = held.changed() => settled = false,
            () = hub.peer_returned.notified() => settled = false,
            () = settle(&hub), if !settled => settled = true,
        }
    }
}

async fn settle(hub: &Arc<Hub>) {
    sleep(CALM).await;
    while hub.lock().peers.values().any(|peer| peer.link == Link::Joining) {
        sleep(CALM).await;
    }
    let (store, held) = (hub.store.clone(), hub.held.borrow().clone());
    if held.is_empty() {
        return;
    }
    // From this listing the peers learn which of their entries have no match here.
    hub.lock().peers.values_mut().for_each(Peer::relist);
    let scan = tokio::task::spawn_blocking(move || {
        let mut suspects = Suspects::default();
        // What a failed scan misses still expires.
        let _ = store.scan(&mut |flow, _| suspects.consider(&flow, &held));
        suspects.into_keys()
    });
    let keys = scan.await.unwrap_or_default();
    for _ in 0..ROUNDS {
        for burst in keys.chunks(BURST) {
            burst.iter().for_each(|key| hub.store.ask_client(key));
            sleep(Duration::from_millis(2)).await;
        }
        sleep(BETWEEN_ROUNDS).await;
    }
}
