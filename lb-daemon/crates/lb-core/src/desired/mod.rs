//! What the kernel should hold, worked out from the configuration, health and the network.

pub mod gate;
pub mod layout;
pub mod pool;
pub mod terms;

use std::collections::HashMap;
use std::time::Instant;

use lb_common::backend::BackendFlags;

use crate::backends::{BackendKey, Family, Member, Roster};
use crate::model::{BackendState, Config, OnDown, Protocol, Service};
use crate::topology::Reach;
use pool::PoolPlan;
use terms::{Health, Terms};

pub struct Plan {
    /// Every listed backend that has an address.
    pub backends: HashMap<BackendKey, Terms>,
    /// In the order of [`layout::pools`].
    pub pools: Vec<PoolPlan>,
    /// Backends, each with an earlier one whose record forwards alike.
    pub stand_ins: Vec<(BackendKey, BackendKey)>,
}

impl Plan {
    pub fn new(
        config: &Config,
        roster: &Roster,
        reaches: &HashMap<std::net::IpAddr, Reach>,
        now: Instant,
    ) -> Self {
        let mut backends = HashMap::new();
        for (index, service) in config.services.iter().enumerate() {
            let listed = roster
                .pool(index)
                .iter()
                .filter_map(|member| Some((member.key?, terms(service, member))));
            backends.extend(listed);
        }
        let is_local = |key: &BackendKey| {
            reaches
                .get(&key.address)
                .and_then(|reach| reach.way)
                .is_some_and(|way| way.exit.is_none())
        };
        let mut pools = Vec::new();
        for (index, family) in layout::pools(config) {
            let service = &config.services[index];
            let mut members = Vec::new();
            for member in in_service(service, roster.pool(index), family) {
                let Some(key) = member.key else { continue };
                let weight = member.ramped_weight(service.slowstart, now);
                backends.entry(key).and_modify(|terms| terms.weight = weight);
                members.push((key, weight));
            }
            // Every node must take them in the same order.
            members.sort_unstable();
            let limited =
                members.iter().any(|(key, _)| is_local(key) || backends[key].maxconn.is_some());
            pools.push(PoolPlan::new(service, members, limited));
        }
        Self { backends, pools, stand_ins: stand_ins(config, roster) }
    }
}

/// A record that may come to say `CUT` must be read itself, so health never changes this list.
fn stand_ins(config: &Config, roster: &Roster) -> Vec<(BackendKey, BackendKey)> {
    let mut firsts = HashMap::new();
    (0..config.services.len())
        .filter(|&index| !cuts_flows(&config.services[index]))
        .flat_map(|index| roster.pool(index).iter().filter_map(|member| member.key))
        .map(|key| (key, *firsts.entry((key.forward, key.address, key.port)).or_insert(key)))
        .filter(|(key, first)| key != first)
        .collect()
}

/// A UDP flow has no end of its own, so it would stay on a dead backend for as long as it sends.
fn cuts_flows(service: &Service) -> bool {
    service.protocol == Protocol::Udp || service.on_down == OnDown::Reset
}

/// The members that take new connections: backups only when no other can.
fn in_service<'a>(service: &Service, members: &'a [Member], family: Family) -> Vec<&'a Member> {
    let able = |backup| {
        members.iter().filter(move |member| member.serves(family) && member.backup == backup)
    };
    let primaries: Vec<_> = able(false).collect();
    if !primaries.is_empty() {
        return primaries;
    }
    able(true).take(if service.all_backups { usize::MAX } else { 1 }).collect()
}

fn terms(service: &Service, member: &Member) -> Terms {
    let mut terms = Terms::idle(service);
    let moves_off = service.protocol == Protocol::Udp && member.state == BackendState::Disabled;
    if cuts_flows(service) && (member.has_failed() || moves_off) {
        terms.flags |= BackendFlags::KILL_CONNECTIONS;
    }
    Terms {
        maxconn: member.maxconn,
        health: Health { check: member.check, paths: member.paths },
        ..terms
    }
}
