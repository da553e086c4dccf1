//! Makes VIPs reachable: addresses, routes, gratuitous ARP and NA, VRRP, BGP and BFD.
//!
//! The kernel is the only record of what this node held: whatever is added carries a mark, and the
//! next daemon resumes the roles that the marked addresses imply.

mod announce;
mod bfd;
mod bgp;
mod checksum;
mod datagram;
mod manager;
mod plan;
mod reconcile;
#[cfg(test)]
mod tests;
mod vrrp;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::{mpsc, oneshot, watch};

use lb_core::model::Config;
use lb_core::status::{NeighborStatus, VipStatus, VrrpStatus};
#[cfg(any(test, fuzzing))]
pub use {bfd::fuzz::BFD, bgp::fuzz::BGP, vrrp::fuzz::VRRP};

/// What the controller knows and presence does not.
#[derive(Clone, Debug, PartialEq)]
pub struct DesiredVips {
    pub config: Arc<Config>,
    /// VIPs whose `min_backends` and `vip_gate` fail, with the reason.
    pub withdrawn: BTreeMap<IpAddr, String>,
    /// Why this node cannot forward at all.
    pub fault: Option<String>,
    /// Until flows are synced and the first checks are in, no role is taken, `withdrawn` is ignored,
    /// and what a restart left in place is kept.
    pub waiting: bool,
}

impl DesiredVips {
    /// How long a node that was cut off needs to learn the flows that it missed.
    fn sync_time(&self) -> Duration {
        Duration::from_secs(if self.config.sync.is_some() { 3 } else { 0 })
    }

    /// The same, or how long its checks need to bring the backends up again if that is longer.
    fn recovery_time(&self) -> Duration {
        let checks = self.config.services.iter().map(|service| &service.check);
        let rising = checks.map(|check| check.interval.max(check.down_interval) * (check.rise + 1));
        rising.fold(self.sync_time(), Duration::max).min(Duration::from_secs(30))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub vips: Vec<VipStatus>,
    pub vrrp: Vec<VrrpStatus>,
    pub bgp: Vec<NeighborStatus>,
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// Hand over, withdraw, and remove all that was added.
    Stop,
    /// Ask peers to wait, and leave everything in place for the next daemon.
    Restart,
}

type ShutdownRequest = (Shutdown, oneshot::Sender<()>);

/// Dropping this without [`VipManager::stop`] is as a crash: VRRP addresses expire, the rest stays.
pub struct VipManager {
    desired: watch::Sender<Option<DesiredVips>>,
    report: watch::Receiver<Report>,
    held: watch::Receiver<BTreeSet<IpAddr>>,
    request: mpsc::Sender<ShutdownRequest>,
}

impl VipManager {
    /// Changes nothing until the first [`VipManager::update`].
    pub fn start() -> anyhow::Result<Self> {
        let (desired, updates) = watch::channel(None);
        let (reports, report) = watch::channel(Report::default());
        let (holdings, held) = watch::channel(BTreeSet::new());
        let (request, shutdowns) = mpsc::channel(1);

        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (timers, kernel) = (runtime()?, runtime()?);
        let manager = {
            let _context = kernel.enter();
            manager::Manager::new(timers.handle().clone(), reports, holdings)
        };
        let manager =
            manager.context("cannot open the sockets that keep VIPs, which needs CAP_NET_RAW")?;
        // The protocols fall silent when the manager ends, so that another node takes over.
        let (alive, ended) = oneshot::channel::<()>();
        std::thread::Builder::new()
            .name("failover".into())
            .spawn(move || timers.block_on(ended))?;
        std::thread::Builder::new().name("presence".into()).spawn(move || {
            kernel.block_on(manager.run(updates, shutdowns));
            drop(alive);
        })?;
        Ok(Self { desired, report, held, request })
    }

    pub fn update(&self, desired: DesiredVips) {
        publish(&self.desired, Some(desired));
    }

    pub fn report(&self) -> Report {
        let mut report = self.report.borrow().clone();
        if self.request.is_closed() {
            report.problems.push("the thread that keeps the VIPs has ended".into());
        }
        report
    }

    /// The VIPs that this node now answers for.
    pub fn held(&self) -> watch::Receiver<BTreeSet<IpAddr>> {
        self.held.clone()
    }

    pub async fn stop(&self, leave: Shutdown) {
        let (done, finished) = oneshot::channel();
        if self.request.send((leave, done)).await.is_ok() {
            let _ = finished.await;
        }
    }
}

/// Wakes the receivers only if the value differs, and says whether it did.
fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) -> bool {
    channel.send_if_modified(|current| {
        let differs = *current != value;
        *current = value;
        differs
    })
}
