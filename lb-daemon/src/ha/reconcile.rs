//! Moves the kernel to a plan, touching only what carries our mark. The changes wait in a queue,
//! those of VRRP first, so that a failover never waits behind thousands of other VIPs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ipnet::IpNet;
use tracing::info;

use super::plan::{PlannedAddress, VipPlan};
use crate::netlink::{HostChange, HostMonitor, HostView, StaticRoute};

/// In seconds, and the shortest that the kernel takes: a dead daemon's VRRP addresses soon go.
pub const VRRP_LIFETIME: u32 = 1;
/// For the bulk of a pool's addresses. The kernel walks all of a link's addresses to renew one.
pub const BULK_LIFETIME: u32 = 300;

/// Whether a lifetime, as last written or read, is one that only the bulk has.
pub fn is_bulk_lifetime(seconds: u32) -> bool {
    seconds > BULK_LIFETIME / 3
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Failover,
    Bulk,
}

impl Priority {
    fn failover_if(condition: bool) -> Self {
        if condition { Self::Failover } else { Self::Bulk }
    }
}

/// The changes that take `host` to `plan`, in the order in which to make them.
pub fn diff(plan: &VipPlan, host: &HostView) -> Vec<(Priority, HostChange)> {
    let rules = host.rules.difference(&plan.rules);
    let mut changes: Vec<_> =
        rules.map(|rule| (Priority::Bulk, HostChange::RemoveRule(*rule))).collect();
    for found in &host.routes {
        let on_any_link = StaticRoute { link: None, ..*found };
        if !plan.routes.contains_key(found) && !plan.routes.contains_key(&on_any_link) {
            // The kernel does not record which VIP a route followed.
            changes.push((Priority::Failover, HostChange::RemoveRoute(*found)));
        }
    }
    diff_addresses(plan, host, &mut changes);

    let is_missing = |route| !host.routes_like(route).any(|found| route.is_met_by(found));
    let mut routes: Vec<_> = plan.routes.iter().filter(|(route, _)| is_missing(*route)).collect();
    // A route with a gateway may depend on one without.
    routes.sort_by_key(|(route, _)| route.via.is_some());
    changes.extend(routes.into_iter().map(|(route, follows_vrrp)| {
        (Priority::failover_if(*follows_vrrp), HostChange::AddRoute(*route))
    }));
    let rules = plan.rules.difference(&host.rules);
    changes.extend(rules.map(|rule| (Priority::Bulk, HostChange::AddRule(*rule))));
    changes.sort_by_key(|(priority, _)| *priority);
    changes
}

fn diff_addresses(plan: &VipPlan, host: &HostView, changes: &mut Vec<(Priority, HostChange)>) {
    let secondaries = host.own.iter().filter(|own| own.secondary);
    let secondaries: BTreeSet<_> = secondaries.map(|own| (own.link, own.net.trunc())).collect();
    let mut demoted = BTreeSet::new();
    for found in host.ours.iter() {
        let (link, net, peer) = (found.link, found.net, found.peer);
        let removal = HostChange::RemoveAddress { link, net, peer };
        let planned = plan.addresses.get(&net.addr());
        let in_vrrp = found.lifetime.is_some() || planned.is_some_and(|it| it.group.is_some());
        let priority =
            Priority::failover_if(in_vrrp && !found.lifetime.is_some_and(is_bulk_lifetime));
        match planned.filter(|planned| (planned.link, planned.net) == (link, net)) {
            None => changes.push((priority, removal)),
            // Removing and adding it again makes the host's own address the primary one.
            Some(_) if !found.secondary && secondaries.contains(&(link, net.trunc())) => {
                demoted.insert(net.addr());
                changes.push((priority, removal));
            }
            // Only adding it again brings back the kernel's own local route.
            Some(planned) if net.addr().is_ipv6() && in_vrrp && planned.group.is_none() => {
                demoted.insert(net.addr());
                changes.push((priority, removal));
            }
            Some(planned) if found.lifetime.is_some() != planned.group.is_some() => {
                let lifetime = lifetime(planned);
                changes.push((priority, HostChange::RenewAddress { link, net, peer, lifetime }));
            }
            Some(_) => {}
        }
    }
    for (address, planned) in &plan.addresses {
        let is_due = !planned.is_on(host) || demoted.contains(address);
        let priority = Priority::failover_if(planned.group.is_some() && !planned.is_bulk);
        if is_due {
            changes.push((priority, addition(planned)));
        }
        let is_outranked = planned.client_source.is_some()
            && host.kernel_local_routes.contains(&(planned.link, *address));
        if is_due || is_outranked {
            let route = lifetime(planned).and_then(|lease| planned.local_route(lease));
            changes.extend(route.map(|route| (priority, route)));
        }
    }
}

fn lifetime(planned: &PlannedAddress) -> Option<u32> {
    planned.group.map(|_| if planned.is_bulk { BULK_LIFETIME } else { VRRP_LIFETIME })
}

fn addition(planned: &PlannedAddress) -> HostChange {
    HostChange::AddAddress {
        link: planned.link,
        net: planned.net,
        peer: planned.peer(),
        lifetime: lifetime(planned),
    }
}

#[derive(Default)]
pub struct HostReconciler {
    queue: VecDeque<(Priority, HostChange)>,
    /// Each stays until its change succeeds or is no longer needed.
    failures: BTreeMap<HostChange, String>,
    /// Links on which we turned `promote_secondaries` on.
    promoting: BTreeSet<u32>,
    /// Links on which it must be on.
    must_promote: BTreeSet<u32>,
}

impl HostReconciler {
    /// Replaces the queue.
    pub fn schedule(&mut self, plan: &VipPlan, host: &HostView) {
        // Linux deletes an IPv4 subnet's other addresses with its first, unless it promotes them.
        let planned = plan.addresses.values().map(|planned| (planned.link, planned.net));
        let addresses = planned.chain(host.ours.iter().map(|found| (found.link, found.net)));
        let links: BTreeSet<_> =
            addresses.filter(|(_, net)| is_ipv4_subnet(*net)).map(|(link, _)| link).collect();
        self.queue.clear();
        for &link in &links {
            let setting = promotion_setting(link, host);
            if setting.trim() != "1" {
                self.queue.push_back((Priority::Failover, promotion(link)));
            }
            if setting.trim() == "0" {
                self.promoting.insert(link);
            }
        }
        self.must_promote = links;
        self.queue.extend(diff(plan, host));
        let failures = std::mem::take(&mut self.failures);
        let still_needed = self.queue.iter().filter_map(|(_, it)| failures.get_key_value(it));
        self.failures = still_needed.map(|(change, problem)| (*change, problem.clone())).collect();
    }

    /// The priority of the next change, if there is one.
    pub fn pending(&self) -> Option<Priority> {
        self.queue.front().map(|(priority, _)| *priority)
    }

    pub async fn apply_next(&mut self, monitor: &mut HostMonitor) {
        let Some((_, change)) = self.queue.pop_front() else { return };
        let outcome = match change {
            HostChange::AddAddress { link, net, .. }
            | HostChange::RemoveAddress { link, net, .. }
                if is_ipv4_subnet(net) && self.failures.contains_key(&promotion(link)) =>
            {
                Err("promote_secondaries is off".into())
            }
            _ => monitor.apply(change).await.map_err(|error| error.to_string()),
        };
        let host = monitor.view();
        if let Err(cause) = outcome {
            self.failures.insert(change, format!("cannot {}: {cause}", describe(change, host)));
            return;
        }
        self.failures.remove(&change);
        match change {
            HostChange::AddAddress { link, net, .. } => {
                info!("added {} to {}", net.addr(), host.link_name(link));
            }
            HostChange::RemoveAddress { link, net, .. } => {
                info!("removed {} from {}", net.addr(), host.link_name(link));
            }
            _ => {}
        }
    }

    /// Whether a change has failed, or a setting that raises no event has been undone.
    pub fn needs_repair(&self, host: &HostView) -> bool {
        let is_off = |&link: &u32| promotion_setting(link, host).trim() == "0";
        !self.failures.is_empty() || self.must_promote.iter().any(is_off)
    }

    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.failures.values()
    }

    /// Why a planned address is not on the host, if it is not.
    pub fn why_missing(&self, planned: &PlannedAddress, host: &HostView) -> Option<String> {
        let failure = || self.failures.get(&addition(planned)).cloned();
        (!planned.is_on(host)).then(|| failure().unwrap_or_else(|| "being added".into()))
    }

    pub async fn restore_settings(&mut self, monitor: &mut HostMonitor) {
        for link in std::mem::take(&mut self.promoting) {
            // It fails only if the link has gone, and its settings with it.
            let _ = monitor.apply(HostChange::PromoteSecondaries { link, on: false }).await;
        }
    }
}

fn promotion_setting(link: u32, host: &HostView) -> String {
    let path = format!("/proc/sys/net/ipv4/conf/{}/promote_secondaries", host.link_name(link));
    std::fs::read_to_string(path).unwrap_or_default()
}

fn promotion(link: u32) -> HostChange {
    HostChange::PromoteSecondaries { link, on: true }
}

fn is_ipv4_subnet(net: IpNet) -> bool {
    net.addr().is_ipv4() && net.prefix_len() < 32
}

fn describe(change: HostChange, host: &HostView) -> String {
    let name = |link| host.link_name(link);
    match change {
        HostChange::AddAddress { link, net, .. } => format!("add {} to {}", net.addr(), name(link)),
        HostChange::RenewAddress { link, net, .. } => {
            format!("update {} on {}", net.addr(), name(link))
        }
        HostChange::RemoveAddress { link, net, .. } => {
            format!("remove {} from {}", net.addr(), name(link))
        }
        HostChange::RenewLocalRoute { vip, .. } => format!("add the local route to {vip}"),
        HostChange::AddRoute(route) => {
            format!("add the route to {} in table {}", route.to, route.table)
        }
        HostChange::RemoveRoute(route) => format!("remove the route to {}", route.to),
        HostChange::AddRule(rule) => format!("add the rule for {}", rule.from),
        HostChange::RemoveRule(rule) => format!("remove the rule for {}", rule.from),
        HostChange::PromoteSecondaries { link, .. } => {
            format!("set promote_secondaries on {}", name(link))
        }
    }
}
