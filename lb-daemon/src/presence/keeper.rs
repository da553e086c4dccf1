//! The loop that turns wishes, roles and the kernel's state into addresses and announcements.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc, watch};
use tracing::warn;

use super::announce::{Claim, Schedule, Sender};
use super::host::{Host, LOOPBACK};
use super::netlink::Netlink;
use super::plan::{Plan, Role};
use super::reconcile::Reconciler;
use super::{Farewell, Leave, Report, Wish, publish};

/// How often the kernel is read with no event to prompt it.
const RECHECK: Duration = Duration::from_secs(2);

pub struct Keeper {
    reconciler: Reconciler,
    kernel_changed: Arc<Notify>,
    schedule: Schedule,
    sender: Sender,
    report: watch::Sender<Report>,
    held: watch::Sender<BTreeSet<IpAddr>>,
}

impl Keeper {
    pub fn new(
        report: watch::Sender<Report>,
        held: watch::Sender<BTreeSet<IpAddr>>,
    ) -> io::Result<Self> {
        let kernel_changed = Arc::new(Notify::new());
        let reconciler = Reconciler::new(Netlink::open(kernel_changed.clone())?);
        Ok(Self {
            reconciler,
            kernel_changed,
            schedule: Schedule::default(),
            sender: Sender::open()?,
            report,
            held,
        })
    }

    pub async fn run(
        mut self,
        mut wishes: watch::Receiver<Option<Wish>>,
        mut farewells: mpsc::Receiver<Farewell>,
    ) {
        let mut recheck = Instant::now() + RECHECK;
        loop {
            let announcement = self.schedule.deadline().unwrap_or(recheck);
            tokio::select! {
                farewell = farewells.recv() => {
                    if let Some((leave, done)) = farewell {
                        self.leave(leave).await;
                        let _ = done.send(());
                    }
                    return;
                }
                Ok(()) = wishes.changed() => {}
                () = self.kernel_changed.notified() => {}
                () = tokio::time::sleep_until(recheck.into()) => {}
                () = tokio::time::sleep_until(announcement.into()) => {
                    for (address, claim) in self.schedule.take_due(Instant::now()) {
                        if let Err(error) = self.sender.send(address, claim) {
                            warn!("cannot announce {address}: {error}");
                        }
                    }
                    continue;
                }
            }
            recheck = Instant::now() + RECHECK;
            let Some(wish) = wishes.borrow_and_update().clone() else { continue };
            let gateways = wish.config.bgp.as_ref().is_some_and(|bgp| bgp.reply_via_gateway);
            match self.reconciler.netlink.read(gateways).await {
                Ok(host) => self.step(&wish, &host).await,
                Err(error) => warn!("cannot read the host's addresses: {error}"),
            }
        }
    }

    async fn step(&mut self, wish: &Wish, host: &Host) {
        let roles = vec![Role::default(); wish.config.vrrp.len()];
        let mut plan = Plan::new(wish, host, &roles);
        let outcome = self.reconciler.apply(&plan, host).await;
        for vip in &mut plan.vips {
            if let Some(reason) = outcome.missing.get(&vip.address) {
                (vip.present, vip.reason) = (false, reason.clone());
            }
        }
        let claims = plan.addresses.iter().filter_map(|(address, wanted)| {
            let link =
                host.link_at(wanted.link).filter(|link| link.running && link.index != LOOPBACK)?;
            Some((*address, Claim { link: link.index, mac: link.mac?, round: 0 }))
        });
        self.schedule.set(claims, Instant::now());
        publish(&self.held, plan.present().collect());
        let problems = [plan.problems, outcome.problems].concat();
        publish(&self.report, Report { vips: plan.vips, problems, ..Report::default() });
    }

    async fn leave(&mut self, leave: Leave) {
        if leave == Leave::Stop
            && let Ok(host) = self.reconciler.netlink.read(false).await
        {
            self.reconciler.apply(&Plan::default(), &host).await;
            self.reconciler.restore_settings().await;
        }
    }
}
