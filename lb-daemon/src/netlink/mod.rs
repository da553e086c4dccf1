//! Keeps a [`Host`] and the way to each backend true, through netlink.

mod change;
mod events;
mod mark;
mod monitor;
mod parse;
pub mod query;
mod request;
#[cfg(test)]
mod tests;
mod view;
mod ways;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{FutureExt, Stream, StreamExt};
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::{Handle, MulticastGroup};
use tokio::task::JoinHandle;

pub use change::HostChange;
pub use events::Watched;
use lb_core::topology::Host;
pub use mark::{GATEWAY_TABLE, is_ours};
pub use monitor::HostMonitor;
pub use view::{Address, HostView, LOOPBACK, PolicyRule, StaticRoute, is_link_local};
pub use ways::{Interest, Ways};

/// Everything is read again this often, in case a message was lost unnoticed.
const RESYNC: Duration = Duration::from_secs(30);
/// A routing daemon can change routes without pause.
const REROUTE_GAP: Duration = Duration::from_millis(250);
const LOCAL_TABLE: u8 = 255;

type Messages = Box<dyn Stream<Item = NetlinkMessage<RouteNetlinkMessage>> + Unpin>;

pub struct Network {
    pub handle: Handle,
    pub host: Host,
    pub ways: Ways,
    /// Serves `handle`, and ends at its socket's first error.
    connection: JoinHandle<()>,
    /// `None` once that socket has failed.
    messages: Option<Messages>,
    host_stale: bool,
    routes_stale: bool,
    hooks_stale: bool,
    next_resync: Instant,
    next_reroute: Instant,
}

pub fn connect() -> Result<Handle> {
    Ok(open()?.0)
}

fn open() -> Result<(Handle, JoinHandle<()>)> {
    let (connection, handle, _) =
        rtnetlink::new_connection().context("cannot open a netlink socket")?;
    Ok((handle, tokio::spawn(connection)))
}

fn subscribe() -> Result<Messages> {
    use MulticastGroup::*;
    let groups =
        [Link, Neigh, Tc, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule];
    let (connection, _, messages) =
        rtnetlink::new_multicast_connection(&groups).context("cannot listen to netlink")?;
    tokio::spawn(connection);
    Ok(Box::new(messages.map(|(message, _)| message)))
}

impl Network {
    pub async fn start() -> Result<Self> {
        let (messages, (handle, connection), now) = (subscribe()?, open()?, Instant::now());
        let mut network = Self {
            handle,
            host: Host::default(),
            ways: Ways::default(),
            connection,
            messages: Some(messages),
            host_stale: true,
            routes_stale: true,
            hooks_stale: true,
            next_resync: now + RESYNC,
            next_reroute: now,
        };
        network.read_host().await?;
        Ok(network)
    }

    /// Waits for a change that matters. It loses nothing when it is cancelled.
    pub async fn changed(&mut self) {
        loop {
            let Some(messages) = &mut self.messages else { return std::future::pending().await };
            let Some(message) = messages.next().await else {
                self.messages = None;
                return;
            };
            let mut matters = self.note(message);
            while let Some(message) =
                self.messages.as_mut().and_then(|it| it.next().now_or_never()?)
            {
                matters |= self.note(message);
            }
            if matters {
                return;
            }
        }
    }

    fn distrust(&mut self) {
        (self.host_stale, self.routes_stale, self.hooks_stale) = (true, true, true);
    }

    fn note(&mut self, message: NetlinkMessage<RouteNetlinkMessage>) -> bool {
        use RouteNetlinkMessage::*;
        match message.payload {
            NetlinkPayload::InnerMessage(NewNeighbour(entry)) => {
                return self.ways.neighbour_changed(&entry, true);
            }
            NetlinkPayload::InnerMessage(DelNeighbour(entry)) => {
                return self.ways.neighbour_changed(&entry, false);
            }
            NetlinkPayload::InnerMessage(NewAddress(address) | DelAddress(address))
                if is_ours(&address) =>
            {
                return false;
            }
            NetlinkPayload::InnerMessage(NewRoute(route) | DelRoute(route)) => {
                if route.header.table == LOCAL_TABLE {
                    return false;
                }
                self.routes_stale = true;
            }
            NetlinkPayload::InnerMessage(
                NewTrafficFilter(_)
                | DelTrafficFilter(_)
                | NewQueueDiscipline(_)
                | DelQueueDiscipline(_),
            ) => {
                self.hooks_stale = true;
            }
            // Links, addresses, rules, and the news that messages were lost.
            _ => self.distrust(),
        }
        true
    }

    /// Whether the programs on the interfaces may have been tampered with since the last call.
    pub fn take_hooks_stale(&mut self) -> bool {
        std::mem::take(&mut self.hooks_stale)
    }

    /// Whether a netlink socket has failed, which [`Self::read_host`] mends.
    pub fn is_cut_off(&self) -> bool {
        self.messages.is_none() || self.connection.is_finished()
    }

    fn reconnect(&mut self) -> Result<()> {
        self.distrust();
        if self.connection.is_finished() {
            (self.handle, self.connection) = open()?;
        }
        if self.messages.is_none() {
            self.messages = Some(subscribe()?);
        }
        Ok(())
    }

    pub async fn read_host(&mut self) -> Result<()> {
        if self.is_cut_off() {
            self.reconnect()?;
        }
        if Instant::now() >= self.next_resync {
            self.next_resync = Instant::now() + RESYNC;
            self.distrust();
        }
        if self.host_stale {
            let host = query::host(&self.handle).await?;
            let neighbours = query::neighbours(&self.handle).await?;
            // A listing that was cut short looks like a complete one.
            ensure!(!self.connection.is_finished(), "the netlink socket failed");
            self.ways.set_neighbours(&neighbours);
            (self.host, self.host_stale) = (host, false);
        }
        Ok(())
    }

    /// Makes the next call read the links anew: an XDP link comes and goes with no message.
    pub fn distrust_links(&mut self) {
        self.host_stale = true;
    }

    /// Makes the next pass look at the links and their programs anew. Routes are kept.
    pub fn invalidate(&mut self) {
        (self.host_stale, self.hooks_stale) = (true, true);
    }

    /// Brings the ways to `wanted` up to date, leaving by the `listed` interfaces.
    pub async fn find_ways(&mut self, wanted: &Interest, listed: &[String]) {
        let started = Instant::now();
        let reroute = self.routes_stale && started >= self.next_reroute;
        self.ways.update(&self.handle, &self.host, listed, wanted, reroute).await;
        if reroute {
            self.routes_stale = false;
            self.next_reroute = Instant::now() + REROUTE_GAP.max(started.elapsed() * 10);
        }
    }

    /// When there will be something to do even if nothing changes.
    pub fn deadline(&self) -> Instant {
        let reroute = self.routes_stale.then_some(self.next_reroute);
        [reroute, self.ways.deadline()].into_iter().flatten().fold(self.next_resync, Instant::min)
    }
}
