//! The one pass from what is known to what the kernel holds.

use std::time::{Duration, Instant};

use super::{Controller, FIRST_CHECKS};
use crate::ha::DesiredVips;
use crate::netlink::{Interest, Network};
use lb_core::desired::{Plan, gate};
use lb_core::model::BackendState;

/// How soon a failure is tried again, or a leftover looked at.
const RETRY: Duration = Duration::from_secs(1);

impl Controller {
    pub(super) async fn reconcile(&mut self) {
        let failures = self.program_kernel().await;
        self.conclude(&failures);
    }

    /// The rest of a pass: reports what failed, decides on the VIPs, and sets the next pass.
    pub(super) fn conclude(&mut self, failures: &[anyhow::Error]) {
        let problems: Vec<_> = failures.iter().map(|error| format!("{error:#}")).collect();
        for problem in problems.iter().filter(|problem| !self.problems.contains(problem)) {
            tracing::error!("{problem}");
        }
        if problems.is_empty() && !self.problems.is_empty() {
            tracing::info!("the datapath is as planned again");
        }
        self.problems = problems;
        self.publish_summary();

        let now = Instant::now();
        let undecided = |index| {
            let states = || self.roster.pool(index).iter().map(|member| member.state);
            states().any(|state| state == BackendState::Unknown)
                && !states().any(|state| state == BackendState::Up)
        };
        let checking =
            now < self.started + FIRST_CHECKS && (0..self.config.services.len()).any(undecided);
        self.waiting &= checking || !*self.inbox.synced.borrow();
        let withheld = gate::withheld(&self.config, &self.roster);
        self.presence.update(DesiredVips {
            config: self.config.clone(),
            withdrawn: withheld,
            fault: self.unfit(),
            waiting: self.waiting,
            draining_nat_sources: Vec::new(),
        });

        let ramps = self
            .config
            .services
            .iter()
            .enumerate()
            .filter(|(_, service)| service.slowstart.is_some())
            .flat_map(|(index, service)| {
                self.roster
                    .pool(index)
                    .iter()
                    .filter_map(move |member| member.next_step(service.slowstart, now))
            });
        let soon = (self.waiting || self.datapath.has_leftovers || !self.problems.is_empty())
            .then_some(now + RETRY);
        self.next_pass = ramps.chain(soon).fold(self.network.deadline(), Instant::min);
    }

    /// Returns what could not be done.
    pub(super) async fn program_kernel(&mut self) -> Vec<anyhow::Error> {
        let addresses = self.network.host.addresses.clone();
        let mut failures: Vec<_> = self.network.read_host().await.err().into_iter().collect();
        let relisted = std::mem::take(&mut self.relist) || addresses != self.network.host.addresses;
        if relisted {
            self.list_members();
            self.watch_checks();
            self.names.store(self.roster.answers());
        }
        self.network.find_ways(&self.interest(), &self.config.interfaces).await;
        let now = Instant::now();
        self.watch_paths(now);
        self.assess(now);
        let plan = Plan::new(&self.config, &self.roster, self.network.ways.reaches(), now);
        let applied = self.datapath.apply(
            &plan,
            &self.config,
            &self.network.host,
            self.network.ways.reaches(),
        );
        self.report_cuts();
        if let Err(error) = applied {
            self.relist |= relisted;
            failures.push(error);
        } else if relisted {
            let pools = self
                .config
                .services
                .iter()
                .enumerate()
                .map(|(index, service)| (service, self.roster.pool(index)));
            self.datapath.name_backends(pools.flat_map(|(service, members)| {
                members.iter().filter_map(|member| {
                    Some((member.key?, (service.name.clone(), member.name.clone())))
                })
            }));
        }
        let tampered = self.network.take_hooks_stale();
        let Network { host, handle, .. } = &self.network;
        let unattached = self.datapath.attach(&self.config, host, handle, tampered).await;
        if !unattached.is_empty() {
            self.network.distrust_links();
        }
        failures.extend(unattached);
        failures
    }

    fn report_cuts(&mut self) {
        let before = std::mem::replace(&mut self.cut, self.datapath.cut_backends());
        if !before.is_subset(&self.cut) {
            self.sync.kill_ended();
        } else if before != self.cut {
            self.sync.kill_began();
        }
    }

    /// The listed backends, and those that are kept for their open connections.
    fn interest(&self) -> Interest {
        let mut unlisted = self.datapath.known_backends();
        let mut interest = Interest::new();
        for (index, service) in self.config.services.iter().enumerate() {
            for member in self.roster.pool(index) {
                if let Some(key) = member.key {
                    unlisted.remove(&key);
                    *interest.entry(key.address).or_default() |= member.looks_alive(service);
                }
            }
        }
        interest.extend(unlisted.into_keys().map(|key| (key.address, true)));
        interest
    }

    /// Why this node should not attract traffic.
    fn unfit(&self) -> Option<String> {
        let fault = |name: &String| match self.network.host.link(name) {
            None => Some(format!("interface {name} does not exist")),
            Some(link) if !link.up => Some(format!("interface {name} is down")),
            Some(link) => self
                .datapath
                .xdp_mode(link.index)
                .is_none()
                .then(|| format!("XDP is not attached to {name}")),
        };
        let faults: Vec<_> = self.config.interfaces.iter().filter_map(fault).collect();
        // With no other balancer to take over, half a service is better than none.
        let has_peers = !self.config.vrrp.is_empty() || self.config.bgp.is_some();
        (!faults.is_empty() && (has_peers || faults.len() == self.config.interfaces.len()))
            .then(|| faults.join("; "))
    }
}
