//! The announce-only BGP speaker: keeps a task running for each neighbour, and BFD beside them.

mod connect;
mod task;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::vips::VipIndex;
use super::{DesiredVips, Shutdown, bfd, publish};
use crate::netlink::{HostView, is_link_local};
use lb_core::model::{self, Config, Neighbor, Placement};
use lb_core::status::NeighborStatus;
use lb_proto::bfd::packet::BfdState;
use lb_proto::bgp::machine::{LocRib, SessionAttributes};
use lb_proto::bgp::packet::GracefulRestart;
use task::{NeighborInput, NeighborTask, Peering};

struct Running {
    peering: Peering,
    input: watch::Sender<NeighborInput>,
    status: watch::Receiver<NeighborStatus>,
    task: JoinHandle<()>,
    /// Whether the session was up, and the reason, as last logged.
    logged: (bool, String),
}

pub struct Speaker {
    /// Where the sessions run. BFD runs apart from them.
    sessions: Handle,
    status_changed: Arc<Notify>,
    running: Vec<Running>,
    bfd_wanted: watch::Sender<bfd::DesiredSessions>,
    bfd_task: JoinHandle<()>,
    bfd_report: watch::Receiver<bfd::BfdReport>,
    /// Chosen once, so that a change of address does not reset every session.
    default_router_id: Option<Ipv4Addr>,
    /// Whether a previous daemon was forwarding when this one started.
    resumed: Option<bool>,
}

impl Speaker {
    pub fn new(timers: &Handle, sessions: Handle, status_changed: Arc<Notify>) -> Self {
        let (bfd_wanted, wanted) = watch::channel(bfd::DesiredSessions::new());
        let (sender, bfd_report) = watch::channel(bfd::BfdReport::default());
        let bfd_task = timers.spawn(bfd::run(wanted, sender));
        let (mut watched, changed) = (bfd_report.clone(), status_changed.clone());
        tokio::spawn(async move {
            while watched.changed().await.is_ok() {
                changed.notify_one();
            }
        });
        Self {
            sessions,
            status_changed,
            running: Vec::new(),
            bfd_wanted,
            bfd_task,
            bfd_report,
            default_router_id: None,
            resumed: None,
        }
    }

    /// `present` is every VIP that this node answers for; the routed ones are announced.
    pub fn update(
        &mut self,
        desired: &DesiredVips,
        vips: &VipIndex,
        host: &HostView,
        present: &BTreeSet<IpAddr>,
        is_complete: bool,
    ) {
        let config = &*desired.config;
        let is_routed = |vip: &IpAddr| vips.placement(*vip) == Some(Placement::Routed);
        self.resumed.get_or_insert_with(|| host.addresses().any(|it| is_routed(&it.net.addr())));
        let mut old = std::mem::take(&mut self.running);
        let mut bfd_wanted = bfd::DesiredSessions::new();
        if let Some(speaker) = config.bgp.as_ref().and_then(|bgp| bgp.speaker.as_ref()) {
            let input = NeighborInput {
                rib: LocRib {
                    vips: present.iter().copied().filter(is_routed).collect(),
                    complete: is_complete && !desired.waiting,
                    communities: speaker.communities.clone(),
                    med: speaker.med,
                    local_pref: speaker.local_pref,
                },
                addresses: host.own.clone(),
                settle: desired.sync_time(),
                is_syncing: desired.is_syncing,
                leave: None,
            };
            for neighbor in &speaker.neighbors {
                let Some(peering) = self.peering(speaker, neighbor, config, host) else { continue };
                bfd_wanted
                    .extend(neighbor.bfd.map(|bfd| (neighbor.address, (peering.address, bfd))));
                let running = match old.iter().position(|running| running.peering == peering) {
                    Some(index) => old.swap_remove(index),
                    None => self.spawn(peering, input.clone()),
                };
                publish(&running.input, input.clone());
                self.running.push(running);
            }
        }
        publish(&self.bfd_wanted, bfd_wanted);
        for removed in old {
            removed.input.send_modify(|input| input.leave = Some(Shutdown::Stop));
        }
    }

    /// `None` while the host has no address at all.
    fn peering(
        &mut self,
        speaker: &model::Speaker,
        neighbor: &Neighbor,
        config: &Config,
        host: &HostView,
    ) -> Option<Peering> {
        self.default_router_id = self.default_router_id.or_else(|| default_router_id(config, host));
        let resumed = self.resumed == Some(true);
        let address = match neighbor.address {
            IpAddr::V6(address) if address.is_unicast_link_local() => SocketAddrV6::new(
                address,
                neighbor.port,
                0,
                host.link(config.interfaces.first()?)?.index,
            )
            .into(),
            address => SocketAddr::new(address, neighbor.port),
        };
        let attributes = SessionAttributes {
            asn: speaker.asn,
            router_id: speaker.router_id.or(self.default_router_id)?,
            hold_time: speaker.hold_time,
            peer_asn: neighbor.asn,
            graceful_restart: speaker.graceful_restart.map(|time| GracefulRestart {
                seconds: time.as_secs().try_into().unwrap_or(u16::MAX),
                restarted: resumed,
                forwarding_kept: resumed,
            }),
            over_ipv6: address.is_ipv6(),
        };
        Some(Peering { address, password: neighbor.password.clone(), attributes })
    }

    fn spawn(&self, peering: Peering, input: NeighborInput) -> Running {
        let (input, receiver) = watch::channel(input);
        let (sender, status) = watch::channel(NeighborStatus {
            address: peering.address.ip(),
            state: "connect".into(),
            reason: String::new(),
            asn: None,
            bfd: None,
            announced: Vec::new(),
        });
        let task = NeighborTask {
            peering: peering.clone(),
            input: receiver,
            bfd_report: self.bfd_report.clone(),
            status: sender,
            status_changed: self.status_changed.clone(),
            was_established: false,
            last_error: None,
            shutdown: None,
        };
        Running {
            peering,
            input,
            status,
            task: self.sessions.spawn(task.run()),
            logged: Default::default(),
        }
    }

    /// Each neighbour's status, and the problems. Logs what has changed.
    pub fn report(&mut self) -> (Vec<NeighborStatus>, Vec<String>) {
        let bfd_report = self.bfd_report.borrow().clone();
        let mut neighbors = Vec::new();
        for running in &mut self.running {
            let mut status = running.status.borrow().clone();
            let NeighborStatus { address, reason, .. } = &status;
            let now = (status.state == "established", reason.clone());
            match &now {
                _ if now == running.logged => {}
                (true, _) if reason.is_empty() => {
                    info!("BGP session with {address} is established")
                }
                (true, _) => info!("BGP session with {address} is established: {reason}"),
                (false, _) => warn!("BGP session with {address} is down: {reason}"),
            }
            running.logged = now;
            if self.bfd_wanted.borrow().contains_key(address) {
                status.bfd = Some(
                    bfd_report
                        .sessions
                        .get(address)
                        .map_or(BfdState::Down, |path| path.state)
                        .as_str()
                        .into(),
                );
            }
            neighbors.push(status);
        }
        (neighbors, bfd_report.problems)
    }

    pub async fn leave(self, leave: Shutdown) {
        for running in &self.running {
            running.input.send_modify(|input| input.leave = Some(leave));
        }
        for running in self.running {
            let _ = running.task.await;
        }
        // BFD goes last. FRR 8 and BIRD 2.0 take AdminDown on a live session for a failure, and
        // would drop the routes that a graceful restart should keep.
        drop(self.bfd_wanted);
        let _ = self.bfd_task.await;
    }
}

/// An IPv4 address of the host, from a listed interface if it can be; else the end of an IPv6 one.
fn default_router_id(config: &Config, host: &HostView) -> Option<Ipv4Addr> {
    let candidates = host.own.iter().filter(|own| !own.net.addr().is_loopback());
    let vips = config.vips();
    let best = candidates.filter(|own| vips.binary_search(&own.net.addr()).is_err()).min_by_key(
        |own| {
            let listed = config.interfaces.iter().position(|name| name == host.link_name(own.link));
            (own.net.addr().is_ipv6(), is_link_local(own.net.addr()), listed.unwrap_or(usize::MAX))
        },
    )?;
    Some(match best.net.addr() {
        IpAddr::V4(address) => address,
        IpAddr::V6(address) => Ipv4Addr::from_bits((address.to_bits() as u32).max(1)),
    })
}
