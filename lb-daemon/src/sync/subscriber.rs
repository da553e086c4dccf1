//! Connects to a peer and brings its flows into the table.

use std::collections::HashSet;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;

use super::channel::{Failure, HEARTBEAT, Receiver, Sender, handshake};
use super::hub::{Hub, Link};
use lb_core::flow::{Flow, FlowKey};
use lb_core::model::Secret;
use lb_proto::sync::auth::{Reject, Side};
use lb_proto::sync::merge::{self, Holders, Past};
use lb_proto::sync::packet::{Listing, Record};

const RETRY: Duration = Duration::from_millis(250);
/// Shorter than TCP's first retransmission, so that a healed link is soon found.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(750);
/// The most flows of a listing that are remembered: the largest table.
const MAX_SEEN: usize = 1 << 24;

pub struct Subscriber {
    hub: Arc<Hub>,
    peer: IpAddr,
    /// Whether the table was empty before sync began.
    blank: bool,
    /// Whether it has lost or refused flows since it last had all of the peer's.
    has_gaps: bool,
    /// When we last had all of the peer's flows, before this connection and in it.
    synced_before: Option<Instant>,
    synced: Option<Instant>,
    listing: Option<Incoming>,
    hasher: RandomState,
}

struct Incoming {
    head: Listing,
    began: Instant,
    /// Hashes of the flows in it, kept only if what it leaves out is to be removed.
    seen: Option<HashSet<u64>>,
}

impl Subscriber {
    pub async fn run(hub: Arc<Hub>, address: SocketAddr, key: Secret, blank: bool) {
        let peer = address.ip();
        let wake = hub.peer(peer, |peer| peer.wake_subscriber.clone());
        let mut this = Self {
            hub,
            peer,
            blank,
            has_gaps: false,
            synced_before: None,
            synced: None,
            listing: None,
            hasher: RandomState::new(),
        };
        loop {
            let outcome = tokio::select! {
                Err(failure) = this.subscribe(address, &key) => Some(failure),
                () = wake.notified() => None,
            };
            this.has_gaps &= this.synced.is_none();
            (this.synced_before, this.listing) = (this.synced.take().or(this.synced_before), None);
            match outcome {
                Some(Failure::Rejected(Reject::Ourselves)) => {
                    return this.hub.set_link(peer, Link::Ourselves);
                }
                Some(failure) => {
                    this.hub.count(peer, &failure);
                    this.hub.set_link(peer, Link::Down(failure.to_string()));
                    let _ = tokio::time::timeout(RETRY, wake.notified()).await;
                }
                None => {}
            }
        }
    }

    async fn subscribe(
        &mut self,
        address: SocketAddr,
        key: &Secret,
    ) -> Result<Infallible, Failure> {
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
            .await
            .map_err(io::Error::from)??;
        let (sender, receiver) = handshake(stream, Side::Subscriber, self.hub.node, key).await?;
        self.has_gaps |= self.hub.peer(self.peer, |peer| {
            peer.store_error.take().is_some() | std::mem::take(&mut peer.has_gaps)
        });
        self.hub.set_link(self.peer, Link::Joining);
        tokio::select! {
            failure = self.receive_flows(receiver) => failure,
            failure = send_heartbeats(sender) => failure,
        }
    }

    async fn receive_flows(&mut self, mut receiver: Receiver) -> Result<Infallible, Failure> {
        loop {
            let records =
                Record::decode_all(&receiver.receive().await?).ok_or(Reject::Malformed)?;
            if self.synced.is_none_or(|heard| heard.elapsed() > 2 * HEARTBEAT) {
                self.hub.peer_returned.notify_one();
            }
            for record in records {
                let is_flow = matches!(record, Record::Opened(_) | Record::Listed { .. });
                let outcome = self.apply(record);
                self.hub.peer(self.peer, |peer| {
                    peer.received += u64::from(is_flow);
                    if let Err(error) = outcome {
                        let unknown = error.kind() == io::ErrorKind::NotFound;
                        peer.count(if unknown { "unknown_service" } else { "not_stored" });
                        peer.store_error = Some(match unknown {
                            true => {
                                "some of its flows are for a service that this node does not have"
                                    .into()
                            }
                            false => format!("some of its flows could not be stored: {error}"),
                        });
                    }
                });
            }
            self.synced = self.synced.map(|_| Instant::now());
            tokio::task::yield_now().await;
        }
    }

    fn apply(&mut self, record: Record) -> io::Result<()> {
        match record {
            Record::Opened(flow) => {
                self.see(&flow.key);
                self.hub.lock().heard_closed.remove(&flow.key);
                self.store(&flow)
            }
            Record::GivenUp(key) => {
                self.hub.lock().heard_closed.insert(key, Instant::now());
                let Some((local, copy)) = self.hub.store.get(&key)? else { return Ok(()) };
                let we_hold = self.hub.held.borrow().contains(&key.vip.ip());
                if copy || merge::yields(&local, we_hold) {
                    end(&self.hub, key, copy)
                } else {
                    Ok(())
                }
            }
            Record::Closed { key, ago } => {
                if ago.is_zero() {
                    self.hub.lock().heard_closed.insert(key, Instant::now());
                }
                match self.hub.store.get(&key)? {
                    Some((local, copy)) if merge::ends(&local, copy, ago) => {
                        end(&self.hub, key, copy)
                    }
                    _ => Ok(()),
                }
            }
            Record::Begin(head) => {
                let seen = (head.complete && head.informed).then(HashSet::new);
                self.listing = Some(Incoming { head, began: Instant::now(), seen });
                Ok(())
            }
            Record::Listed { flow, copy } => {
                self.see(&flow.key);
                if self.believes(&flow, copy)? { self.store(&flow) } else { Ok(()) }
            }
            Record::End => {
                self.finish_listing();
                Ok(())
            }
        }
    }

    /// Stores a copy, unless the peer has missed the end of the flow and must be told.
    fn store(&self, flow: &Flow) -> io::Result<()> {
        match self.hub.store.ending(&flow.key)?.filter(|(local, _)| merge::is_end_of(local, flow)) {
            Some((_, true)) => self.hub.closed(flow.key),
            Some((local, false)) if !flow.closing => self.hub.opened(local),
            _ => self.hub.store.upsert(flow)?,
        }
        Ok(())
    }

    fn see(&mut self, key: &FlowKey) {
        let Some(Incoming { seen, .. }) = &mut self.listing else { return };
        seen.take_if(|seen| seen.len() >= MAX_SEEN);
        if let Some(seen) = seen {
            seen.insert(self.hasher.hash_one(key));
        }
    }

    fn believes(&self, flow: &Flow, copy: bool) -> io::Result<bool> {
        let (vip, now) = (flow.key.vip.ip(), Instant::now());
        let holders = Holders {
            we: self.hub.held.borrow().contains(&vip),
            peer: self.listing.as_ref().is_some_and(|listing| listing.head.held.contains(&vip)),
        };
        if let Some(local) = self.hub.store.get(&flow.key)? {
            return Ok(merge::replaces(flow, copy, local, holders));
        }
        let past = match self.synced_before {
            _ if self.has_gaps => Past::Blank,
            Some(synced) => Past::SyncedAgo(now - synced),
            None if self.blank => Past::Blank,
            None => Past::Inherited,
        };
        let closed_here = self.hub.peer(self.peer, |peer| peer.outbox.closures.ago(&flow.key, now));
        let closed_ago = closed_here.or_else(|| self.hub.lock().heard_closed.ago(&flow.key, now));
        Ok(merge::adds(flow, copy, holders, past, closed_ago))
    }

    fn finish_listing(&mut self) {
        let Some(listing) = self.listing.take().filter(|listing| listing.head.complete) else {
            return;
        };
        if self.synced.replace(Instant::now()).is_none() {
            self.hub.set_link(self.peer, Link::Synced);
            // Our next listing is an informed one, from which the peer learns what has closed.
            self.hub.peer(self.peer, |peer| peer.relist());
        }
        if listing.seen.is_some() && !listing.head.held.is_empty() {
            let (hub, hasher) = (self.hub.clone(), self.hasher.clone());
            // Not awaited, so that news is not held up. What arrives meanwhile is too young to go.
            tokio::task::spawn_blocking(move || purge(&hub, &listing, &hasher));
        }
    }
}

/// Removes the flows that the listing shows to have closed.
fn purge(hub: &Hub, listing: &Incoming, hasher: &RandomState) {
    let Some(seen) = &listing.seen else { return };
    let outcome = hub.store.scan(&mut |local, copy| {
        let vip = local.key.vip.ip();
        let holders = Holders {
            we: hub.held.borrow().contains(&vip),
            peer: listing.head.held.contains(&vip),
        };
        if !seen.contains(&hasher.hash_one(local.key))
            && merge::is_stale(&local, copy, holders, listing.began.elapsed())
        {
            // An entry that cannot be removed still expires.
            let _ = end(hub, local.key, copy);
        }
    });
    if let Err(error) = outcome {
        tracing::warn!("cannot look for flows that closed while sync was down: {error}");
    }
}

fn end(hub: &Hub, key: FlowKey, copy: bool) -> io::Result<()> {
    hub.store.remove(&key, !copy)?;
    if !copy {
        // Other peers may have just learned it from us.
        hub.dropped(key);
    }
    Ok(())
}

async fn send_heartbeats(mut sender: Sender) -> Result<Infallible, Failure> {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        sender.send(&[]).await?;
    }
}
