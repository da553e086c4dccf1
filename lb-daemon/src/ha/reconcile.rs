//! Moves the kernel to a plan, touching only what carries our mark.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use tracing::info;

use super::plan::{Plan, Wanted};
use crate::netlink::change::Netlink;
use crate::netlink::view::{Address, Host};

/// In seconds, and the shortest that the kernel takes: a dead daemon's VRRP addresses soon go.
pub const VRRP_LIFETIME: u32 = 1;

#[derive(Default)]
pub struct Outcome {
    /// The kernel was changed, so the snapshot is out of date.
    pub changed: bool,
    /// Addresses that could not be added, with the reason.
    pub missing: BTreeMap<IpAddr, String>,
    pub problems: Vec<String>,
}

impl Outcome {
    fn note(&mut self, result: io::Result<()>, verb: &str, what: String) -> bool {
        match &result {
            Ok(()) => self.changed = true,
            Err(error) => self.problems.push(format!("cannot {verb} {what}: {error}")),
        }
        result.is_ok()
    }
}

pub struct Reconciler {
    pub netlink: Netlink,
    /// Links on which we turned `promote_secondaries` on.
    promoting: BTreeSet<u32>,
}

impl Reconciler {
    pub fn new(netlink: Netlink) -> Self {
        Self { netlink, promoting: BTreeSet::new() }
    }

    pub async fn apply(&mut self, plan: &Plan, host: &Host) -> Outcome {
        let mut outcome = Outcome::default();
        for rule in host.rules.difference(&plan.rules) {
            outcome.note(
                self.netlink.remove_rule(rule).await,
                "remove",
                format!("the rule for {}", rule.from),
            );
        }
        for found in host
            .routes
            .iter()
            .filter(|found| !plan.routes.iter().any(|route| route.is_met_by(found)))
        {
            outcome.note(
                self.netlink.remove_route(found).await,
                "remove",
                format!("the route to {}", found.to),
            );
        }
        self.apply_addresses(plan, host, &mut outcome).await;

        // A route with a gateway may depend on one without.
        let mut routes: Vec<_> = plan.routes.iter().collect();
        routes.sort_by_key(|route| route.via.is_some());
        for route in routes
            .into_iter()
            .filter(|route| !host.routes.iter().any(|found| route.is_met_by(found)))
        {
            let what = format!("the route to {} in table {}", route.to, route.table);
            outcome.note(self.netlink.add_route(route).await, "add", what);
        }
        for rule in plan.rules.difference(&host.rules) {
            outcome.note(
                self.netlink.add_rule(rule).await,
                "add",
                format!("the rule for {}", rule.from),
            );
        }
        outcome
    }

    async fn apply_addresses(&mut self, plan: &Plan, host: &Host, outcome: &mut Outcome) {
        let mut in_place = BTreeSet::new();
        for found in &host.ours {
            let (address, name) = (found.net.addr(), host.link_name(found.link));
            let wanted = plan
                .addresses
                .get(&address)
                .filter(|wanted| (wanted.link, wanted.net) == (found.link, found.net));
            // Removing and adding it again gives the first place back to the host's address.
            let usurps = host.own.iter().any(|own| follows(own, found));
            if let Some(wanted) = wanted.filter(|_| !usurps) {
                in_place.insert(address);
                if let Err(error) = self.protect_subnet(found.link, found.net, host).await {
                    outcome
                        .problems
                        .push(format!("cannot set promote_secondaries on {name}: {error}"));
                }
                if found.lifetime.is_none() != wanted.group.is_none() {
                    let renewed =
                        self.netlink.renew_address(found.link, found.net, lifetime(wanted)).await;
                    outcome.note(renewed, "update", format!("{address} on {name}"));
                }
                continue;
            }
            let removed = async {
                self.protect_subnet(found.link, found.net, host).await?;
                self.netlink.remove_address(found.link, found.net).await
            };
            if outcome.note(removed.await, "remove", format!("{address} from {name}")) {
                info!("removed {address} from {name}");
            }
        }
        for (address, wanted) in
            plan.addresses.iter().filter(|(address, _)| !in_place.contains(*address))
        {
            let name = host.link_name(wanted.link);
            let added = async {
                self.protect_subnet(wanted.link, wanted.net, host).await?;
                self.netlink.add_address(wanted.link, wanted.net, lifetime(wanted)).await
            };
            if outcome.note(added.await, "add", format!("{address} to {name}")) {
                info!("added {address} to {name}");
            } else {
                outcome
                    .missing
                    .extend(outcome.problems.last().map(|problem| (*address, problem.clone())));
            }
        }
    }

    /// Linux deletes an IPv4 subnet's other addresses with its first one, unless told to promote them.
    async fn protect_subnet(&mut self, link: u32, net: IpNet, host: &Host) -> io::Result<()> {
        if !matches!(net, IpNet::V4(net) if net.prefix_len() < 32) {
            return Ok(());
        }
        let path = format!("/proc/sys/net/ipv4/conf/{}/promote_secondaries", host.link_name(link));
        let setting = std::fs::read_to_string(path).unwrap_or_default();
        if setting.trim() != "1" {
            self.netlink.set_promote_secondaries(link, true).await?;
        }
        if setting.trim() == "0" {
            self.promoting.insert(link);
        }
        Ok(())
    }

    pub async fn restore_settings(&mut self) {
        for link in std::mem::take(&mut self.promoting) {
            // It fails only if the link has gone, and its settings with it.
            let _ = self.netlink.set_promote_secondaries(link, false).await;
        }
    }
}

fn lifetime(wanted: &Wanted) -> Option<u32> {
    wanted.group.map(|_| VRRP_LIFETIME)
}

fn follows(address: &Address, primary: &Address) -> bool {
    let same_subnet = (address.link, address.net.trunc()) == (primary.link, primary.net.trunc());
    address.secondary && !primary.secondary && same_subnet
}
