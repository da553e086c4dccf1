//! Accepts peers' connections and sends them this node's flows.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tracing::{debug, warn};

use super::channel::{Failure, HEARTBEAT, Receiver, Sender, handshake};
use super::hub::{Hub, Link};
use lb_core::flow::{Flow, FlowKey};
use lb_core::model::Secret;
use lb_proto::sync::auth::Side;
use lb_proto::sync::outbox::LIMIT;
use lb_proto::sync::packet::{Listing, Record};

/// Records of each of the two kinds in a frame: few enough that news never waits long for a listing.
const BATCH: usize = 256;
/// Unproved connections from one peer's address. A newer one pushes out the oldest.
const MAX_HANDSHAKES: usize = 8;
/// One refresh in this many also covers flows that have been idle since the last.
const FULL_REFRESH: u32 = 10;

pub async fn serve(hub: Arc<Hub>, listener: TcpListener, key: Secret) {
    let (mut handshakes, mut publishers) = (JoinSet::new(), JoinSet::new());
    let mut unproved = BTreeMap::<IpAddr, VecDeque<AbortHandle>>::new();
    let mut current = BTreeMap::<IpAddr, AbortHandle>::new();
    let mut stranger_logged: Option<Instant> = None;
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let Ok((stream, from)) = accepted else {
                    // Out of descriptors, most likely.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let from = from.ip().to_canonical();
                if !hub.lock().peers.contains_key(&from) {
                    if stranger_logged.is_none_or(|logged| logged.elapsed().as_secs() >= 60) {
                        warn!("refused a sync connection from {from}, which is not in `peers`");
                        stranger_logged = Some(Instant::now());
                    }
                    continue;
                }
                let (node, key, waiting) = (hub.node, key.clone(), unproved.entry(from).or_default());
                waiting.push_back(handshakes.spawn(async move { (from, handshake(stream, Side::Publisher, node, &key).await) }));
                waiting.retain(|task| !task.is_finished());
                waiting.drain(..waiting.len().saturating_sub(MAX_HANDSHAKES)).for_each(|oldest| oldest.abort());
            }
            Some(finished) = handshakes.join_next() => match finished {
                Ok((from, Ok(channel))) => {
                    if let Some(older) = current.insert(from, publishers.spawn(publish(hub.clone(), from, channel))) {
                        older.abort();
                    }
                }
                Ok((from, Err(failure))) => hub.count(from, &failure),
                Err(_) => {}
            },
            Some(_) = publishers.join_next() => {}
        }
    }
}

async fn publish(hub: Arc<Hub>, to: IpAddr, (sender, receiver): (Sender, Receiver)) {
    hub.peer(to, |peer| {
        peer.outbox.attach(Instant::now());
        // The peer is evidently up, so our own connection to it need not wait for its next try.
        if matches!(peer.link, Link::Down(_)) {
            peer.wake_subscriber.notify_one();
        }
    });
    let outcome = tokio::select! {
        outcome = send_flows(&hub, to, sender) => outcome,
        Err(failure) = expect_heartbeats(receiver) => Err(failure),
    };
    if let Err(failure) = outcome {
        debug!("stopped sending flows to {to}: {failure}");
        hub.count(to, &failure);
    }
    hub.peer(to, |peer| peer.outbox.detach(Instant::now()));
}

async fn expect_heartbeats(mut receiver: Receiver) -> Result<Infallible, Failure> {
    loop {
        receiver.receive().await?;
    }
}

/// A scan of the table that is on its way to the peer.
struct Scan {
    /// Ends with an empty batch.
    batches: mpsc::Receiver<io::Result<Vec<(Flow, bool)>>>,
    /// Flows with news since the scan began, which what it found must not undo.
    overtaken: HashSet<FlowKey>,
}

impl Scan {
    fn start(hub: &Hub, wanted: impl Fn(&Flow, bool) -> bool + Send + 'static) -> Self {
        let (store, (sender, batches)) = (hub.store.clone(), mpsc::channel(4));
        tokio::task::spawn_blocking(move || {
            let mut batch = Vec::new();
            let outcome = store.scan(&mut |flow, copy| {
                batch.extend(wanted(&flow, copy).then_some((flow, copy)));
                if batch.len() == BATCH {
                    let _ = sender.blocking_send(Ok(std::mem::take(&mut batch)));
                }
            });
            if !batch.is_empty() {
                let _ = sender.blocking_send(Ok(batch));
            }
            let _ = sender.blocking_send(outcome.map(|()| Vec::new()));
        });
        Self { batches, overtaken: HashSet::new() }
    }

    async fn next(scan: Option<&mut Self>) -> io::Result<Vec<(Flow, bool)>> {
        match scan {
            Some(scan) => scan.batches.recv().await.ok_or(io::ErrorKind::Interrupted)?,
            None => std::future::pending().await,
        }
    }
}

/// Returns `Ok` once the daemon is stopping and all news is sent.
async fn send_flows(hub: &Hub, to: IpAddr, mut sender: Sender) -> Result<(), Failure> {
    let wake = hub.peer(to, |peer| peer.wake_publisher.clone());
    let mut scan: Option<Scan> = None;
    let (mut refreshed, mut refreshes) = (Instant::now(), 0);
    let mut found = None::<Vec<(Flow, bool)>>;
    loop {
        let (refresh_every, stopping) = {
            let state = hub.lock();
            (state.refresh_every, state.stopping)
        };
        let mut records = hub.peer(to, |peer| peer.outbox.take(BATCH));
        let backlog = records.len() == BATCH;
        if let Some(Scan { overtaken, .. }) = &mut scan {
            let news = records.iter().filter_map(|record| match record {
                Record::Opened(Flow { key, .. })
                | Record::GivenUp(key)
                | Record::Closed { key, .. } => Some(*key),
                _ => None,
            });
            overtaken.extend(news.take(LIMIT - overtaken.len()));
            match found.take() {
                Some(batch) if batch.is_empty() => {
                    records.push(Record::End);
                    scan = None;
                }
                Some(batch) => {
                    let current =
                        batch.into_iter().filter(|(flow, _)| !overtaken.contains(&flow.key));
                    records.extend(current.map(|(flow, copy)| Record::Listed { flow, copy }));
                }
                None => {}
            }
        }
        if scan.is_none() && !backlog {
            let (complete, informed) = hub.peer(to, |peer| {
                (
                    std::mem::take(&mut peer.outbox.wants_listing),
                    peer.link == Link::Synced && peer.store_error.is_none(),
                )
            });
            if complete || refreshed.elapsed() >= refresh_every {
                refreshes += 1;
                let active = if refreshes % FULL_REFRESH == 0 {
                    Duration::MAX
                } else {
                    refreshed.elapsed() + Duration::from_secs(2)
                };
                records.push(Record::Begin(Listing {
                    complete,
                    informed,
                    held: hub.held.borrow().clone(),
                }));
                scan = Some(Scan::start(hub, move |flow, copy| {
                    complete || !copy && flow.idle <= active
                }));
                refreshed = Instant::now();
            }
        }

        let mut payload = Vec::new();
        records.iter().for_each(|record| record.encode(&mut payload));
        sender.send(&payload).await?;
        let flows = records
            .iter()
            .filter(|record| matches!(record, Record::Opened(_) | Record::Listed { .. }))
            .count();
        hub.peer(to, |peer| peer.sent += flows as u64);
        if stopping && !backlog {
            return Ok(());
        }
        tokio::select! {
            batch = Scan::next(scan.as_mut()) => found = Some(batch?),
            () = tokio::task::yield_now(), if backlog => {}
            // A short pause gathers a burst of news into one frame.
            () = wake.notified() => tokio::time::sleep(Duration::from_millis(u64::from(!backlog))).await,
            () = tokio::time::sleep(HEARTBEAT) => {}
        }
    }
}
