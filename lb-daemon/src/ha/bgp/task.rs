//! Keeps a session to one neighbour. We always connect and never listen, so that the host's own
//! routing daemon can keep port 179.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};

use super::connect::connect;
use crate::ha::bfd::BfdReport;
use crate::ha::{Shutdown, publish};
use crate::netlink::{Address, is_link_local};
use lb_core::model::Secret;
use lb_core::status::NeighborStatus;
use lb_proto::bgp::machine::{BgpSession, BgpState, LocRib, NextHops, SessionAttributes};
use lb_proto::bgp::packet::{MAX_LENGTH, Notification};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(4);
/// The longest wait for the neighbour to read the last messages and close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// A change to any of this needs a new task.
#[derive(Clone, Debug, PartialEq)]
pub struct Peering {
    pub address: SocketAddr,
    pub password: Option<Secret>,
    pub attributes: SessionAttributes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NeighborInput {
    pub rib: LocRib,
    /// The host's own addresses, from which next hops are taken.
    pub addresses: Vec<Address>,
    /// How long routes are held back after a lost session, so that missed flows can be learned.
    pub settle: Duration,
    /// They stay held back for as long as this is set.
    pub is_syncing: bool,
    pub leave: Option<Shutdown>,
}

pub struct NeighborTask {
    pub peering: Peering,
    pub input: watch::Receiver<NeighborInput>,
    pub bfd_report: watch::Receiver<BfdReport>,
    pub status: watch::Sender<NeighborStatus>,
    pub status_changed: Arc<Notify>,
    pub was_established: bool,
    /// The protocol error that ended the last attempt. A router may then hang up for a while.
    pub last_error: Option<String>,
    /// Why the last session ended, if the router's operator left a message. It says more than the
    /// refusals that follow.
    pub shutdown: Option<String>,
}

impl NeighborTask {
    pub async fn run(mut self) {
        let mut retry = FIRST_RETRY;
        let mut input = self.input.clone();
        loop {
            let connected = tokio::select! {
                connected = connect(self.peering.address, self.peering.password.as_ref()) => connected,
                _ = input.wait_for(|input| input.leave.is_some()) => return,
            };
            let started = Instant::now();
            let reason = match connected {
                Ok(stream) => self.run_session(stream).await,
                Err(reason) => reason,
            };
            let reason = match &self.shutdown {
                Some(shutdown) if *shutdown != reason => {
                    format!("{shutdown}; since then, {reason}")
                }
                _ => reason,
            };
            self.report("active", reason, None);
            retry = if started.elapsed() > LAST_RETRY {
                FIRST_RETRY
            } else {
                (retry * 2).min(LAST_RETRY)
            };
            if tokio::time::timeout(retry, input.wait_for(|input| input.leave.is_some()))
                .await
                .is_ok()
            {
                return;
            }
        }
    }

    /// Returns why the session ended.
    async fn run_session(&mut self, mut stream: TcpStream) -> String {
        let mut attributes = self.peering.attributes.clone();
        if let Some(restart) = attributes.graceful_restart.as_mut().filter(|_| self.was_established)
        {
            (restart.restarted, restart.forwarding_kept) = (false, true);
        }
        let mut session = BgpSession::new(attributes, Instant::now());
        let Err(reason) = self.exchange(&stream, &mut session).await;
        if session.state() == BgpState::Established {
            (self.was_established, self.last_error, self.shutdown) = (true, None, None);
        }
        if session
            .peer_notification
            .as_ref()
            .is_some_and(|it| it.shutdown_communication().is_some())
        {
            self.shutdown = Some(reason.clone());
        }
        // Closing with data unread would send a reset, which may overtake the NOTIFICATION.
        let closing = async {
            stream.write_all(&session.output).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closing).await;
        self.last_error.clone().unwrap_or(reason)
    }

    async fn exchange(
        &mut self,
        stream: &TcpStream,
        session: &mut BgpSession,
    ) -> Result<std::convert::Infallible, String> {
        let broken = |error| format!("the connection broke: {error}");
        let (local, peer) = (stream.local_addr().map_err(broken)?.ip(), self.peering.address.ip());
        let failures =
            |bfd_report: &BfdReport| bfd_report.sessions.get(&peer).map_or(0, |path| path.failures);
        let mut known_failures = failures(&self.bfd_report.borrow_and_update());
        let settled = Instant::now() + self.input.borrow().settle;
        let mut holds_back = self.was_established;
        let mut buffer = [0; MAX_LENGTH];
        loop {
            let now = Instant::now();
            match stream.try_read(&mut buffer) {
                Ok(0) => return Err(
                    "the neighbour closed the connection; is this address in its configuration?"
                        .into(),
                ),
                Ok(length) => session
                    .handle_bytes(&buffer[..length], now)
                    .inspect_err(|reason| self.last_error = Some(reason.clone()))?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(broken(error)),
            }
            session.handle_timeout(now)?;
            let latest = failures(&self.bfd_report.borrow_and_update());
            if latest > std::mem::replace(&mut known_failures, latest) {
                return Err(
                    session.close(&Notification::BFD_DOWN, "BFD found the path down".into())
                );
            }
            let shortfall = {
                let input = self.input.borrow_and_update();
                holds_back &= now < settled || input.is_syncing;
                match input.leave {
                    Some(Shutdown::Stop) => {
                        return Err(session.close(&Notification::SHUTDOWN, "stopping".into()));
                    }
                    // A close with no NOTIFICATION is what starts a graceful restart.
                    Some(Shutdown::Restart) => return Err("restarting".into()),
                    None if holds_back => Some("holding routes back while flows are synced".into()),
                    // Changes are merged while the neighbour is slow to read.
                    None if session.output.len() > 16 * MAX_LENGTH => {
                        Some("the neighbour is not reading".into())
                    }
                    None => {
                        session.advertise(&input.rib, &next_hops(local, peer, &input.addresses))
                    }
                }
            };
            if !session.output.is_empty() {
                match stream.try_write(&session.output) {
                    Ok(length) => drop(session.output.drain(..length)),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(broken(error)),
                }
            }
            let (state, reason) = match session.state() {
                // The last failure stays in view, since the same one is likely to follow.
                BgpState::OpenSent => ("opensent", self.status.borrow().reason.clone()),
                BgpState::OpenConfirm => ("openconfirm", self.status.borrow().reason.clone()),
                BgpState::Established => ("established", shortfall.unwrap_or_default()),
            };
            self.report(state, reason, Some(session));

            let deadlines = [session.deadline(), Some(settled).filter(|settled| now < *settled)];
            let deadline = deadlines.into_iter().flatten().fold(now + LAST_RETRY, Instant::min);
            tokio::select! {
                // A neighbour that sends its whole table must not delay other tasks' timers.
                _ = stream.readable() => tokio::task::yield_now().await,
                _ = stream.writable(), if !session.output.is_empty() => {}
                () = tokio::time::sleep_until(deadline.into()) => {}
                Ok(()) = self.bfd_report.changed() => {}
                changed = self.input.changed() => changed.map_err(|_| "stopping")?,
            }
        }
    }

    fn report(&self, state: &str, reason: String, session: Option<&BgpSession>) {
        let status = NeighborStatus {
            address: self.peering.address.ip(),
            state: state.into(),
            reason,
            asn: session.and_then(BgpSession::peer_asn),
            bfd: None,
            announced: session.map(BgpSession::announced).unwrap_or_default(),
        };
        if publish(&self.status, status) {
            self.status_changed.notify_one();
        }
    }
}

/// The session's own address for its family, and one from the same interface for the other.
pub fn next_hops(local: IpAddr, peer: IpAddr, addresses: &[Address]) -> NextHops {
    let link = addresses.iter().find(|own| own.net.addr() == local).map(|own| own.link);
    let here = || addresses.iter().filter(|own| Some(own.link) == link && own.usable);
    let candidates = || std::iter::once(local).chain(here().map(|own| own.net.addr()));
    let link_local = candidates().find(|address| is_link_local(*address));
    let global = candidates().find(|address| address.is_ipv6() && !is_link_local(*address));
    // RFC 2545, section 3: the link-local address is given only to a neighbour on the same link.
    let link_local = link_local.filter(|_| here().any(|own| own.net.contains(&peer)));
    let first = global.or(link_local.filter(|_| is_link_local(local)));
    NextHops {
        ipv4: candidates().find(IpAddr::is_ipv4),
        ipv6: first
            .map(|first| [first].into_iter().chain(link_local).collect())
            .unwrap_or_default(),
    }
}
