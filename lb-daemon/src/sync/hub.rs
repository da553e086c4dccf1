//! The state that the feed, the connections and the status share.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::channel::Failure;
use lb_core::flow::{Flow, FlowKey, FlowStore};
use lb_core::status::SyncPeerStatus;
use lb_proto::sync::auth::NodeId;
use lb_proto::sync::outbox::{Closures, Outbox};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    Down(String),
    Joining,
    Synced,
    /// The address is this node's own, as when every node has the same file.
    Ourselves,
}

pub struct Peer {
    pub outbox: Outbox,
    /// Our subscription to the peer.
    pub link: Link,
    /// Why flows of the present subscription could not be stored.
    pub store_error: Option<String>,
    /// Our table may lack flows that have not closed, so the next subscription takes all.
    pub has_gaps: bool,
    pub sent: u64,
    pub received: u64,
    pub rejected: BTreeMap<String, u64>,
    pub wake_publisher: Arc<Notify>,
    pub wake_subscriber: Arc<Notify>,
}

impl Peer {
    pub fn new() -> Self {
        Self {
            outbox: Outbox::new(Instant::now()),
            link: Link::Down("connecting".into()),
            store_error: None,
            has_gaps: false,
            sent: 0,
            received: 0,
            rejected: BTreeMap::new(),
            wake_publisher: Arc::default(),
            wake_subscriber: Arc::default(),
        }
    }

    pub fn count(&mut self, rejection: &str) {
        *self.rejected.entry(rejection.into()).or_default() += 1;
    }

    pub fn relist(&mut self) {
        self.outbox.wants_listing = true;
        self.wake_publisher.notify_one();
    }

    pub fn status(&self, address: IpAddr) -> Option<SyncPeerStatus> {
        let (state, reason) = match &self.link {
            Link::Ourselves => return None,
            Link::Down(reason) => ("down", reason.clone()),
            Link::Joining => ("joining", "receiving its flows".into()),
            Link::Synced if !self.outbox.is_attached() => {
                ("joining", "it has not connected to receive our flows".into())
            }
            Link::Synced => ("synced", self.store_error.clone().unwrap_or_default()),
        };
        Some(SyncPeerStatus {
            address,
            state: state.into(),
            reason,
            flows_sent: self.sent,
            flows_received: self.received,
            rejected: self.rejected.clone(),
        })
    }
}

pub struct State {
    pub peers: BTreeMap<IpAddr, Peer>,
    /// What peers have just closed, which a third node's listing may still hold.
    pub heard_closed: Closures,
    pub refresh_every: Duration,
    pub stopping: bool,
}

pub struct Hub {
    pub store: Arc<dyn FlowStore>,
    pub held: watch::Receiver<BTreeSet<IpAddr>>,
    pub node: NodeId,
    pub link_changed: Notify,
    /// A peer has joined, or speaks again after a silence.
    pub peer_returned: Notify,
    state: Mutex<State>,
}

impl Hub {
    pub fn new(
        store: Arc<dyn FlowStore>,
        held: watch::Receiver<BTreeSet<IpAddr>>,
        node: NodeId,
    ) -> Self {
        let state = State {
            peers: BTreeMap::new(),
            heard_closed: Closures::default(),
            refresh_every: Duration::from_secs(5),
            stopping: false,
        };
        Self {
            store,
            held,
            node,
            link_changed: Notify::new(),
            peer_returned: Notify::new(),
            state: Mutex::new(state),
        }
    }

    /// Held only for work in memory, since the feed must not wait.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the default for a peer that a reload has just removed.
    pub fn peer<T: Default>(&self, address: IpAddr, work: impl FnOnce(&mut Peer) -> T) -> T {
        self.lock().peers.get_mut(&address).map(work).unwrap_or_default()
    }

    pub fn opened(&self, flow: Flow) {
        self.tell_all(|outbox| outbox.opened(flow, Instant::now()));
    }

    pub fn closed(&self, key: FlowKey) {
        self.tell_all(|outbox| outbox.closed(key, Instant::now()));
    }

    pub fn dropped(&self, key: FlowKey) {
        self.tell_all(|outbox| outbox.dropped(key));
    }

    fn tell_all(&self, tell: impl Fn(&mut Outbox)) {
        for peer in self.lock().peers.values_mut().filter(|peer| peer.link != Link::Ourselves) {
            tell(&mut peer.outbox);
            peer.wake_publisher.notify_one();
        }
    }

    pub fn count(&self, address: IpAddr, failure: &Failure) {
        if let Some(rejection) = failure.rejection() {
            self.peer(address, |peer| peer.count(rejection));
        }
    }

    pub fn set_link(&self, address: IpAddr, link: Link) {
        if self.peer(address, |peer| std::mem::replace(&mut peer.link, link.clone()) != link) {
            match link {
                Link::Down(reason) => warn!("sync peer {address} is down: {reason}"),
                Link::Synced => info!("sync peer {address} has sent all its flows"),
                Link::Joining | Link::Ourselves => {}
            }
            self.link_changed.notify_one();
        }
    }
}
