//! Feeds the roster from checks, names and path probes, and tells each what to watch.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::Controller;
use crate::health::path_probe::{self, PathId};
use crate::health::{Change, Target};
use crate::sources::resolver::Resolution;
use lb_core::backends::{Family, Listing, Member, Origin};
use lb_core::model::{BackendState, Check, CheckKind, Forward, Service};
use lb_core::topology::{Host, Way};
use lb_kernel::Notice;

#[derive(PartialEq)]
pub struct Watch {
    address: SocketAddr,
    server_name: Option<String>,
    check: Arc<Check>,
}

impl Controller {
    /// Lists the members anew, after a change of configuration, names or the host's addresses.
    pub(super) fn list_members(&mut self) {
        let listings: Vec<_> = self
            .config
            .services
            .iter()
            .map(|service| Listing { service, backends: self.overrides.backends(service) })
            .collect();
        let mut own: BTreeSet<_> = self.network.host.own_addresses();
        own.extend(self.config.vips().into_iter().chain(self.config.nat_sources.iter().copied()));
        let adjust = |service: &Service, backend: &lb_core::model::Backend, member: &str| {
            self.overrides.adjustment(&service.name, &backend.name, member)
        };
        self.roster.rebuild(&listings, &own, adjust, Instant::now());
        self.resolver.watch(self.roster.names());
    }

    /// Starts from the health and the ways that the pinned maps hold.
    pub(super) fn adopt(&mut self) {
        self.list_members();
        let known = self.datapath.known_backends();
        for (key, (_, way)) in &known {
            if let Some(way) = way {
                self.network.ways.inherit(key.address, *way);
            }
        }
        for index in 0..self.config.services.len() {
            for member in self.roster.pool_mut(index) {
                if let Some((health, _)) = member.key.and_then(|key| known.get(&key)) {
                    (member.check, member.paths) = (health.check, health.paths);
                }
            }
        }
    }

    pub(super) fn watch_checks(&mut self) {
        let mut before = std::mem::take(&mut self.watched);
        for (index, service) in self.config.services.iter().enumerate() {
            let check = Arc::new(service.check.clone());
            for member in self.roster.pool_mut(index) {
                let Some(key) = member.key.filter(|_| check.kind != CheckKind::None) else {
                    member.check = None;
                    continue;
                };
                let watch = Watch {
                    address: SocketAddr::new(
                        key.address,
                        check.port.or(key.port).unwrap_or(service.ports.first),
                    ),
                    server_name: if let Origin::Host { name, .. } = &member.origin {
                        Some(name.clone())
                    } else {
                        None
                    },
                    check: check.clone(),
                };
                if before.remove(&member.id).as_ref() != Some(&watch) {
                    let Watch { address, server_name, check } = &watch;
                    let target = Target {
                        address: *address,
                        server_name: server_name.clone(),
                        check: check.clone(),
                        initial: member.check,
                    };
                    self.monitor.watch(member.id, target);
                }
                self.watched.insert(member.id, watch);
            }
        }
        before.into_keys().for_each(|id| self.monitor.forget(id));
    }

    pub(super) fn watch_paths(&mut self, now: Instant) {
        let mut targets = Vec::new();
        let direct = |(_, service): &(usize, &Service)| {
            service.forward != Forward::Nat && service.check.kind != CheckKind::None
        };
        for (index, service) in self.config.services.iter().enumerate().filter(direct) {
            for member in self.roster.pool_mut(index) {
                if member.check != Some(true) {
                    // Whatever comes back up may have lost its receiver.
                    member.paths = [None; 2];
                    continue;
                }
                let reach =
                    member.key.and_then(|key| self.network.ways.reaches().get(&key.address));
                let Some(way) =
                    reach.filter(|reach| reach.trouble.is_none()).and_then(|reach| reach.way)
                else {
                    continue;
                };
                if way.exit.is_none_or(|exit| exit.next_mac.is_none()) {
                    continue;
                }
                for family in Family::BOTH {
                    let known = &mut member.paths[family as usize];
                    let Some(&vip) = service.vips.iter().find(|&&vip| Family::of(vip) == family)
                    else {
                        *known = None;
                        continue;
                    };
                    let backend = member.key.map_or(way.source, |key| key.address);
                    match path_target(
                        service,
                        self.config.gue_port,
                        &self.network.host,
                        backend,
                        way,
                        vip,
                    ) {
                        Some(target) => targets.push(((member.id, family), target, *known)),
                        // With no address of the family, this host could not get an answer.
                        None => *known = Some(true),
                    }
                }
            }
        }
        self.prober.watch(targets, now);
    }

    /// Works out every member's state, and logs each change.
    pub(super) fn assess(&mut self, now: Instant) {
        let reaches: &HashMap<_, _> = self.network.ways.reaches();
        for (index, service) in self.config.services.iter().enumerate() {
            for member in self.roster.pool_mut(index) {
                let reach = member.key.and_then(|key| reaches.get(&key.address));
                let Some(before) = member.assess(service, reach, now) else { continue };
                let vacant = is_vacant(member);
                if member.state == BackendState::Unknown
                    || vacant && before == BackendState::Unknown
                {
                    continue;
                }
                let reason = member
                    .reason
                    .clone()
                    .or_else(|| Some(self.monitor.report(member.id)?.reason))
                    .unwrap_or_default();
                let line =
                    format!("{}/{} is {}: {reason}", service.name, member.name, member.state);
                if member.state == BackendState::Down {
                    tracing::warn!("{line}")
                } else {
                    tracing::info!("{line}")
                }
            }
        }
    }

    // Each of these returns whether the plan may have changed.

    pub(super) fn check_changed(&mut self, change: &Change) -> bool {
        self.roster
            .member_mut(change.id)
            .is_some_and(|member| member.check.replace(change.up) != Some(change.up))
    }

    pub(super) fn name_resolved(&mut self, Resolution { name, result }: Resolution) -> bool {
        if let Err(why) = &result
            && self.roster.answers().contains_key(&name)
        {
            tracing::warn!("keeping the last addresses of {name}: {why}");
        }
        self.roster.resolved(&name, result);
        self.relist = true;
        true
    }

    pub(super) fn noticed(&mut self, notice: Notice) -> bool {
        match notice {
            Notice::ProbeAnswered { sequence } => self
                .prober
                .answered(sequence, Instant::now())
                .is_some_and(|id| self.path_is(id, true)),
            Notice::PathMtu { backend, mtu } => {
                let lowered = self.network.ways.lower_mtu(backend, mtu);
                if lowered {
                    tracing::info!("the path to {backend} has an MTU of {mtu}");
                }
                lowered
            }
        }
    }

    pub(super) fn send_probes(&mut self) -> bool {
        let dead = self.prober.tick(Instant::now());
        dead.into_iter().fold(false, |stale, id| self.path_is(id, false) | stale)
    }

    fn path_is(&mut self, (member, family): PathId, alive: bool) -> bool {
        self.roster
            .member_mut(member)
            .map(|member| member.paths[family as usize] = Some(alive))
            .is_some()
    }
}

/// An address of a subnet that has never answered, which is normal.
pub fn is_vacant(member: &Member) -> bool {
    member.origin == Origin::Subnet && !member.has_been_up && member.check != Some(true)
}

fn path_target(
    service: &Service,
    gue_port: u16,
    host: &Host,
    backend: IpAddr,
    way: Way,
    vip: IpAddr,
) -> Option<path_probe::Target> {
    let exit = way.exit?;
    let source = [way.source]
        .into_iter()
        .chain(host.addresses_on(exit.link))
        .find(|source| source.is_ipv4() == vip.is_ipv4())?;
    Some(path_probe::Target {
        forward: service.forward,
        backend,
        tunnel_source: way.source,
        gue_port,
        exit,
        protocol: service.protocol,
        source,
        vip,
        port: service.ports.first,
        interval: service.check.interval,
        timeout: service.check.timeout,
        fall: service.check.fall,
    })
}
