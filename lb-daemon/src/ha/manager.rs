//! The loop that turns updates, roles and the kernel's state into addresses and announcements.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep_until;
use tracing::{debug, warn};

use super::announce::{Claim, Schedule, Sender};
use super::plan::{Plan, Wanted};
use super::reconcile::{Reconciler, VRRP_LIFETIME};
use super::{DesiredVips, Report, Shutdown, ShutdownRequest, bgp, publish, vrrp};
use crate::netlink::change::Netlink;
use crate::netlink::view::{Host, LOOPBACK};

/// How often the kernel is read with no event to prompt it, and a failed change is tried again.
const RECHECK: Duration = Duration::from_secs(2);
const RENEWAL: Duration = Duration::from_millis(250);
/// How long the kernel may take to remove an address whose lifetime is over.
const EXPIRY_LAG: Duration = Duration::from_secs(1);
/// How long a stopping node still serves after others were told, while their tables change.
const CONVERGENCE: Duration = Duration::from_millis(200);

pub struct Manager {
    reconciler: Reconciler,
    groups: vrrp::Groups,
    speaker: bgp::Speaker,
    kernel_changed: Arc<Notify>,
    role_changed: Arc<Notify>,
    /// The last that could be read.
    host: Option<Host>,
    read_error: Option<String>,
    /// The VRRP addresses that are in place.
    leases: Vec<Wanted>,
    schedule: Schedule,
    sender: Sender,
    report: watch::Sender<Report>,
    held: watch::Sender<BTreeSet<IpAddr>>,
}

impl Manager {
    /// The protocols run on `timers`, where no wait for the kernel's network lock can delay them.
    pub fn new(
        timers: Handle,
        report: watch::Sender<Report>,
        held: watch::Sender<BTreeSet<IpAddr>>,
    ) -> io::Result<Self> {
        let (kernel_changed, role_changed) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        Ok(Self {
            reconciler: Reconciler::new(Netlink::open(kernel_changed.clone())?),
            groups: vrrp::Groups::new(timers.clone(), role_changed.clone()),
            speaker: bgp::Speaker::new(timers, role_changed.clone()),
            kernel_changed,
            role_changed,
            host: None,
            read_error: None,
            leases: Vec::new(),
            schedule: Schedule::default(),
            sender: Sender::open()?,
            report,
            held,
        })
    }

    pub async fn run(
        mut self,
        mut updates: watch::Receiver<Option<DesiredVips>>,
        mut shutdowns: mpsc::Receiver<ShutdownRequest>,
    ) {
        let (mut recheck, mut renewal) = (Instant::now() + RECHECK, Instant::now());
        loop {
            self.reconciler.netlink.repair();
            let announcement = self.schedule.deadline();
            tokio::select! {
                biased;
                request = shutdowns.recv() => {
                    let Some((leave, done)) = request else { return };
                    self.leave(leave).await;
                    let _ = done.send(());
                    return;
                }
                () = sleep_until(renewal.into()), if !self.leases.is_empty() && self.is_current() => {
                    renew(&self.reconciler, &self.leases, |_| Some(VRRP_LIFETIME)).await;
                    renewal = Instant::now() + RENEWAL;
                    continue;
                }
                () = sleep_until(announcement.unwrap_or(recheck).into()), if announcement.is_some() => {
                    // Paces a burst, and after a stall lets the groups first hear who is master.
                    tokio::time::sleep(Duration::from_millis(1)).await;
                    self.announce();
                    continue;
                }
                () = self.role_changed.notified() => {}
                Ok(()) = updates.changed() => {}
                () = self.kernel_changed.notified() => {}
                () = sleep_until(recheck.into()) => {}
            }
            recheck = Instant::now() + RECHECK;
            let desired = updates.borrow_and_update().clone();
            if let Some(desired) = desired {
                self.step(&desired).await;
            }
        }
    }

    /// False once a group has lost its VIPs and the next step has yet to remove them.
    fn is_current(&self) -> bool {
        let roles = self.groups.roles();
        self.leases.iter().filter_map(|lease| lease.group).all(|group| roles[group].holds)
    }

    async fn step(&mut self, desired: &DesiredVips) {
        let gateways = desired.config.bgp.as_ref().is_some_and(|bgp| bgp.reply_via_gateway);
        match self.reconciler.netlink.read(gateways).await {
            Ok(host) => (self.host, self.read_error) = (Some(host), None),
            Err(error) => {
                self.read_error =
                    Some(format!("cannot read the host's addresses and routes: {error}"))
            }
        }
        let Some(host) = &self.host else {
            return self.publish(Report::default());
        };
        self.groups.update(desired, host);
        let roles = self.groups.roles();
        let mut plan = Plan::new(desired, host, &roles);
        let outcome = self.reconciler.apply(&plan, host).await;
        if outcome.changed {
            // One change can bring others, such as a route that goes with its address.
            self.kernel_changed.notify_one();
        }
        plan.addresses.retain(|address, _| !outcome.missing.contains_key(address));
        for vip in &mut plan.vips {
            if let Some(reason) = outcome.missing.get(&vip.address) {
                (vip.present, vip.reason) = (false, reason.clone());
            }
        }
        self.leases =
            plan.addresses.values().copied().filter(|wanted| wanted.group.is_some()).collect();

        let claims = plan.addresses.iter().filter_map(|(address, wanted)| {
            let link =
                host.link_at(wanted.link).filter(|link| link.running && link.index != LOOPBACK)?;
            let role = wanted.group.map(|group| &roles[group]);
            let round = role.map_or(0, |role| role.contests);
            let claim = Claim { link: link.index, mac: link.mac?, round };
            role.is_none_or(|role| role.announces).then_some((*address, claim))
        });
        // Only another Fairlead goes on forwarding after it has yielded.
        let settle =
            desired.config.sync.as_ref().map_or(Duration::ZERO, |_| desired.recovery_time());
        self.schedule.set(claims, settle, Instant::now());
        let present = plan.present().collect();
        self.speaker.update(desired, host, &present);
        publish(&self.held, present);
        self.groups.tell(&roles);

        let (bgp, bgp_problems) = self.speaker.report();
        let mut problems = [plan.problems, outcome.problems, bgp_problems].concat();
        let standings = self.groups.standings();
        problems.extend(standings.iter().flat_map(|standing| standing.problems.clone()));
        let vrrp = standings.into_iter().map(|standing| standing.status).collect();
        self.publish(Report { vips: plan.vips, vrrp, bgp, problems });
    }

    fn publish(&self, mut report: Report) {
        report.problems.extend(self.read_error.clone());
        let known = self.report.borrow().problems.clone();
        report
            .problems
            .iter()
            .filter(|problem| !known.contains(problem))
            .for_each(|problem| warn!("{problem}"));
        publish(&self.report, report);
    }

    fn announce(&mut self) {
        // A group may have lost its role since the step that made the schedule.
        let roles = self.groups.roles();
        let lost = |lease: &&Wanted| lease.group.is_some_and(|group| !roles[group].announces);
        let lost: Vec<_> = self.leases.iter().filter(lost).map(|lease| lease.net.addr()).collect();
        let due = self.schedule.take_due(Instant::now());
        for (address, claim) in due.into_iter().filter(|(address, _)| !lost.contains(address)) {
            if let Err(error) = self.sender.send(address, claim) {
                debug!("cannot announce {address}: {error}");
            }
        }
    }

    async fn leave(mut self, leave: Shutdown) {
        self.reconciler.netlink.repair();
        let attracts_traffic = !self.leases.is_empty()
            || self.report.borrow().bgp.iter().any(|peer| !peer.announced.is_empty());
        // Long enough to outlast the hand-over.
        renew(&self.reconciler, &self.leases, |_| Some(VRRP_LIFETIME + 1)).await;
        let (waits, ()) = tokio::join!(self.groups.leave(leave), self.speaker.leave(leave));
        if leave == Shutdown::Restart {
            // The VIPs must be gone before a backup gives up on the next daemon.
            let lifetime = |lease: &Wanted| {
                Some(waits[lease.group?]?.saturating_sub(EXPIRY_LAG).as_secs() as u32)
            };
            return renew(&self.reconciler, &self.leases, lifetime).await;
        }
        if attracts_traffic {
            // A successor has the VRRP addresses by now, but our datapath still serves stragglers.
            for lease in &self.leases {
                let _ = self.reconciler.netlink.remove_address(lease.link, lease.net).await;
            }
            tokio::time::sleep(CONVERGENCE).await;
        }
        let problems = match self.reconciler.netlink.read(false).await {
            Ok(host) => self.reconciler.apply(&Plan::default(), &host).await.problems,
            Err(error) => vec![format!("cannot read the addresses and routes to remove: {error}")],
        };
        problems.iter().for_each(|problem| warn!("{problem}"));
        self.reconciler.restore_settings().await;
        publish(&self.held, BTreeSet::new());
        self.groups.finish().await;
    }
}

async fn renew(
    reconciler: &Reconciler,
    leases: &[Wanted],
    seconds: impl Fn(&Wanted) -> Option<u32>,
) {
    for lease in leases {
        // If this fails the address expires, and adding it again reports the cause.
        let _ = reconciler
            .netlink
            .renew_address(lease.link, lease.net, seconds(lease).max(Some(VRRP_LIFETIME)))
            .await;
    }
}
