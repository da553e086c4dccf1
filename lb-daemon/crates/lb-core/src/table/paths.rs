//! Which path probes each endpoint needs, and what their verdicts mean for it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::frontends::Frontends;
use super::observations::Observations;
use crate::backends::{Destination, Endpoint, Family};
use crate::desired::ServiceId;
use crate::model::{CheckKind, Config, Protocol, Service};
use crate::next_hop::{BackendRoute, Reachability};
use crate::probe::{PathTarget, PathVerdict, ProbeId};
use crate::topology::Host;

/// The most VIPs of one service that are tried as NAT sources.
const MAX_SOURCES: usize = 16;

/// The probes of one service.
pub struct Paths<'a> {
    pub service: &'a Service,
    pub config: &'a Config,
    pub host: &'a Host,
    pub frontends: &'a Frontends,
    pub observed: &'a mut Observations,
}

impl Paths<'_> {
    /// Probes the path to each endpoint that passes its check, and gives it the verdicts.
    pub fn watch(mut self, id: ServiceId, endpoints: &mut [Endpoint]) {
        let mut held = BTreeSet::new();
        let is_unchecked_nat =
            self.service.check.kind == CheckKind::None && !self.service.forward.is_direct();
        for endpoint in endpoints {
            let health = &mut endpoint.health;
            let is_probed = (health.check == Some(true) || is_unchecked_nat)
                && !self.service.forward.is_proxied();
            let Some(to) = endpoint.destination.filter(|_| is_probed) else {
                // Whatever comes back up may have lost its receiver or its routes.
                (health.paths, health.shared_source, endpoint.warning) = ([None; 2], None, None);
                continue;
            };
            let Some(target) = self.target(to) else { continue };
            endpoint.warning = if to.forward.is_direct() {
                self.direct(&target, endpoint, &mut held)
            } else {
                self.nat(&target, to, endpoint, &mut held)
            };
        }
        self.observed.paths.hold(id, held);
    }

    /// A SYN from the host's address to the backend's own. `None` if no packet can be sent to it.
    fn target(&self, to: Destination) -> Option<PathTarget> {
        let route = self.observed.reachability(to.address).and_then(Reachability::working);
        let BackendRoute { source, egress } = route?;
        let (egress, check) = (egress.filter(|it| it.next_mac.is_some())?, &self.service.check);
        Some(PathTarget {
            forward: to.forward,
            backend: to.address,
            tunnel_source: source,
            gue_port: self.config.gue_port,
            egress,
            protocol: Protocol::Tcp,
            source,
            source_moves: false,
            destination: to.address,
            port: to.port.unwrap_or(self.service.ports.first),
            must_accept: self.has_one_tcp_port(),
            mss: self.mss(egress.link, Family::of(to.address)),
            interval: check.interval,
            timeout: check.timeout,
            fall: check.fall,
        })
    }

    /// A SYN says nothing of a UDP port, and of a range only the check's port is surely open.
    fn has_one_tcp_port(&self) -> bool {
        let Service { protocol, ports, .. } = self.service;
        *protocol == Protocol::Tcp && ports.first == ports.last
    }

    fn mss(&self, link: u32, family: Family) -> u16 {
        let mtu = self.host.links.get(&link).map_or(1500, |link| link.mtu);
        let headers = if family == Family::V4 { 40 } else { 60 };
        mtu.saturating_sub(headers).try_into().unwrap_or(u16::MAX)
    }

    fn probe(
        &mut self,
        target: PathTarget,
        known: Option<bool>,
        held: &mut BTreeSet<ProbeId>,
    ) -> Option<PathVerdict> {
        let (id, verdict) =
            self.observed.paths.watch(Arc::new(target), || known.map(PathVerdict::of));
        held.insert(id);
        *verdict
    }

    /// Returns the endpoint's warning, as [`Self::nat`] does.
    fn direct(
        &mut self,
        base: &PathTarget,
        endpoint: &mut Endpoint,
        held: &mut BTreeSet<ProbeId>,
    ) -> Option<String> {
        let (mut warning, link) = (None, base.egress.link);
        for family in Family::BOTH {
            let known = &mut endpoint.health.paths[family as usize];
            let mut sources = [base.source].into_iter().chain(self.host.addresses_on(link));
            let source = sources.find(|&source| Family::of(source) == family);
            // A node on the segment needs only kube-proxy, which its check has asked.
            let is_needless = self.service.keeps_vip() && base.forward.tunnel().is_none();
            let ends = family.first_vip(self.service).zip(source).filter(|_| !is_needless);
            let Some((destination, source)) = ends else {
                // With no address of the family, this host could not get an answer.
                *known = family.first_vip(self.service).map(|_| true);
                continue;
            };
            let (protocol, mss) = (self.service.protocol, self.mss(link, family));
            let mut target = PathTarget { protocol, source, destination, mss, ..base.clone() };
            if self.service.keeps_vip() {
                // A ping, which the receiver answers whether or not the Service has a pod.
                (target.protocol, target.port, target.must_accept) = (Protocol::Udp, 0, false);
            }
            let verdict = self.probe(target, *known, held);
            *known = verdict.map(PathVerdict::works);
            if let Some(PathVerdict::Oversized(offered)) = verdict {
                warning = Some(format!(
                    "it lets clients send segments of {offered} bytes, and this host's link takes \
                     {mss}, so large requests hang: run `fairlead receiver up` on it, or raise this \
                     host's MTU"
                ));
            }
        }
        warning
    }

    fn nat(
        &mut self,
        base: &PathTarget,
        to: Destination,
        endpoint: &mut Endpoint,
        held: &mut BTreeSet<ProbeId>,
    ) -> Option<String> {
        let (service, family, health) =
            (self.service, Family::of(to.address), &mut endpoint.health);
        let is_checked = service.check.kind != CheckKind::None;
        let check_port = service.check.port.unwrap_or(base.port);
        let base = PathTarget {
            port: if self.has_one_tcp_port() { base.port } else { check_port },
            must_accept: base.must_accept || is_checked,
            ..base.clone()
        };

        let mut verdicts = Vec::new();
        for source in self.shared_sources(family) {
            let source_moves = self.frontends.follows_vrrp(source);
            let target = PathTarget { source, source_moves, ..base.clone() };
            verdicts.push((source, self.probe(target, health.shared_source, held)));
        }
        let unanswered = verdicts.iter().find(|it| it.1 == Some(PathVerdict::Unanswered));
        health.shared_source = match unanswered {
            Some(_) => Some(false),
            None => verdicts.iter().find_map(|(_, verdict)| verdict.map(PathVerdict::works)),
        };

        let known = &mut health.paths[family as usize];
        *known = if unanswered.is_none() && !(verdicts.is_empty() && is_checked) {
            None
        } else if is_checked && base.port == check_port {
            Some(true)
        } else {
            self.probe(base.clone(), *known, held).map(PathVerdict::works)
        };
        let (source, _) = unanswered.filter(|_| health.needs_host_source())?;
        let loss = match self.frontends.follows_vrrp(*source) {
            true => {
                ", and its connections will not survive a failover: give it a route to that address \
                 and let it through its firewall, or put an address that it does answer in \
                 `nat_sources` and in the VRRP group's `vips`"
            }
            false => ": give it a route to that address, and let it through its firewall",
        };
        Some(format!(
            "it does not answer the NAT source {source}, so NAT uses {}{loss}",
            base.source
        ))
    }

    /// The addresses other than the host's that NAT would use as its source.
    fn shared_sources(&self, family: Family) -> Vec<IpAddr> {
        let of_family = |address: &IpAddr| Family::of(*address) == family;
        let listed: Vec<_> = self.config.nat_sources.iter().copied().filter(of_family).collect();
        if !listed.is_empty() {
            return listed;
        }
        let vips = self.service.vips.iter().copied().filter(of_family);
        vips.filter(|&vip| self.frontends.follows_vrrp(vip)).take(MAX_SOURCES).collect()
    }
}
