//! Shares flows between balancers, so that a connection outlives the node that it began on.
//!
//! Each node connects to each peer and receives that peer's flows: a complete listing first, then
//! news as it happens, and refreshes that keep the copies from expiring.

mod channel;
mod doubts;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hub;
mod publisher;
mod subscriber;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use socket2::{Domain, Socket, Type};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::{AbortHandle, JoinSet};

use hub::{Hub, Link, Peer};
pub use lb_core::flow::{Flow, FlowKey, FlowStore};
use lb_core::model;
use lb_core::status::SyncPeerStatus;
use subscriber::Subscriber;

/// How long a starting node waits for a peer that does not answer.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long it waits for one that answers but has not finished.
const LONGEST_JOIN: Duration = Duration::from_secs(30);
/// Well within the 30 s for which a direct flow outlasts its client's FIN.
const LONGEST_REFRESH: Duration = Duration::from_secs(20);
const FLUSH: Duration = Duration::from_secs(1);

pub struct Service {
    hub: Arc<Hub>,
    ready: watch::Sender<bool>,
    running: Mutex<Option<Running>>,
}

/// Dropping this ends the thread.
struct Running {
    settings: model::Sync,
    listener: TcpListener,
    runtime: Handle,
    tasks: AbortHandle,
    alive: oneshot::Sender<()>,
}

/// Takes the table's events. No method waits.
#[derive(Clone)]
pub struct Feed(Arc<Hub>);

impl lb_core::flow::FlowEvents for Feed {
    fn opened(&self, flow: Flow) {
        self.0.opened(flow);
    }

    fn closed(&self, key: FlowKey) {
        self.0.closed(key);
    }

    fn dropped(&self, key: FlowKey) {
        self.0.dropped(key);
    }

    fn lost(&self) {
        self.0.lock().peers.values_mut().for_each(Peer::relist);
    }
}

impl Service {
    /// `held` is the VIPs that this node answers for. Nothing runs until [`Service::configure`].
    pub fn start(store: Arc<dyn FlowStore>, held: watch::Receiver<BTreeSet<IpAddr>>) -> Self {
        use std::hash::{BuildHasher, RandomState};
        let node = RandomState::new().hash_one(std::process::id()).to_ne_bytes();
        Self {
            hub: Arc::new(Hub::new(store, held, node)),
            ready: watch::Sender::new(false),
            running: Mutex::new(None),
        }
    }

    /// Call it once the services are in the datapath, at start and on each reload. An error
    /// changes nothing.
    pub fn configure(&self, settings: Option<model::Sync>) -> anyhow::Result<()> {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(settings) = settings else {
            *running = None;
            self.hub.lock().peers.clear();
            self.ready.send_replace(true);
            return Ok(());
        };
        if running.as_ref().is_some_and(|running| running.settings == settings) {
            // The reload may have added the service that their flows were refused for.
            let state = self.hub.lock();
            state
                .peers
                .values()
                .filter(|peer| peer.store_error.is_some())
                .for_each(|peer| peer.wake_subscriber.notify_one());
            return Ok(());
        }
        let listener =
            match running.as_ref().filter(|running| running.settings.port == settings.port) {
                Some(running) => running.listener.try_clone(),
                None => listen(settings.port),
            };
        let listener = listener
            .with_context(|| format!("cannot listen for sync on TCP port {}", settings.port))?;
        let accepting = listener.try_clone()?;
        let (runtime, alive) = match running.take() {
            Some(old) => {
                old.tasks.abort();
                (old.runtime, old.alive)
            }
            None => spawn_thread().context("cannot start the sync thread")?,
        };
        {
            let peers = &mut self.hub.lock().peers;
            peers.retain(|address, _| settings.peers.contains(address));
            for address in &settings.peers {
                let peer = peers.entry(*address).or_insert_with(Peer::new);
                if peer.outbox.is_attached() {
                    peer.outbox.detach(Instant::now());
                }
            }
        }
        let tasks = runtime
            .spawn(run(self.hub.clone(), settings.clone(), accepting, self.ready.clone()))
            .abort_handle();
        *running = Some(Running { settings, listener, runtime, tasks, alive });
        Ok(())
    }

    /// Copies are refreshed well within this: the shortest `idle_timeout` of any service.
    pub fn set_idle_timeout(&self, shortest: Duration) {
        self.hub.lock().refresh_every =
            (shortest / 4).clamp(Duration::from_millis(200), LONGEST_REFRESH);
    }

    /// A backend has failed here and its flows are cut, though they may live on through a peer.
    pub fn cut_began(&self) {
        self.hub.lock().peers.values_mut().for_each(|peer| peer.has_gaps = true);
    }

    /// It is back, so the peers are asked for those flows.
    pub fn cut_ended(&self) {
        for peer in self.hub.lock().peers.values_mut() {
            peer.has_gaps = true;
            peer.wake_subscriber.notify_one();
        }
    }

    pub fn feed(&self) -> Feed {
        Feed(self.hub.clone())
    }

    /// Turns true, for good, once every peer that answers has sent its flows.
    pub fn ready(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    pub fn report(&self) -> Vec<SyncPeerStatus> {
        self.hub.lock().peers.iter().filter_map(|(address, peer)| peer.status(*address)).collect()
    }

    /// Sends what the feed has been given, then closes.
    pub async fn stop(&self) {
        {
            let mut state = self.hub.lock();
            state.stopping = true;
            state.peers.values().for_each(|peer| peer.wake_publisher.notify_one());
        }
        let deadline = Instant::now() + FLUSH;
        while Instant::now() < deadline
            && self.hub.lock().peers.values().any(|peer| peer.outbox.is_attached())
        {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        *self.running.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

fn spawn_thread() -> io::Result<(Handle, oneshot::Sender<()>)> {
    let (alive, ended) = oneshot::channel();
    let (started, handle) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("sync".into()).spawn(move || {
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(ended);
            }
            Err(error) => drop(started.send(Err(error))),
        }
    })?;
    Ok((handle.recv().map_err(io::Error::other)??, alive))
}

/// On both families, or on IPv4 where the kernel has no IPv6.
fn listen(port: u16) -> io::Result<TcpListener> {
    let (socket, address) = match Socket::new(Domain::IPV6, Type::STREAM.nonblocking(), None) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            (socket, IpAddr::V6(Ipv6Addr::UNSPECIFIED))
        }
        Err(_) => (
            Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?,
            Ipv4Addr::UNSPECIFIED.into(),
        ),
    };
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(address, port).into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}

async fn run(
    hub: Arc<Hub>,
    settings: model::Sync,
    listener: TcpListener,
    ready: watch::Sender<bool>,
) {
    let started = Instant::now();
    let mut tasks = JoinSet::new();
    let mut blank = true;
    // If the table cannot be read it counts as blank, which keeps every flow that is offered.
    let _ = hub.store.scan(&mut |_, _| blank = false);
    match tokio::net::TcpListener::from_std(listener) {
        Ok(listener) => {
            drop(tasks.spawn(publisher::serve(hub.clone(), listener, settings.key.clone())))
        }
        Err(error) => tracing::error!("cannot accept sync connections: {error}"),
    }
    for peer in settings.peers.iter().collect::<BTreeSet<_>>() {
        tasks.spawn(Subscriber::run(
            hub.clone(),
            SocketAddr::new(*peer, settings.port),
            settings.key.clone(),
            blank,
        ));
    }
    tasks.spawn(doubts::run(hub.clone()));
    let mut ticks = tokio::time::interval_at(started.into(), Duration::from_secs(1));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            () = hub.link_changed.notified() => {}
        }
        let (mut state, now) = (hub.lock(), Instant::now());
        state.heard_closed.forget_old(now);
        state.peers.values_mut().for_each(|peer| peer.outbox.tidy(now));
        let settled = |peer: &Peer| match peer.link {
            Link::Synced | Link::Ourselves => true,
            Link::Down(_) => now >= started + PATIENCE,
            Link::Joining => now >= started + LONGEST_JOIN,
        };
        if !*ready.borrow() && state.peers.values().all(settled) {
            ready.send_replace(true);
        }
    }
}
