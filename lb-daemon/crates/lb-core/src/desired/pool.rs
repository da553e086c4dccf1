//! The backends among which a new connection is placed.

use std::time::Instant;

use crate::backends::{Destination, Endpoint, Family};
use crate::model::{Balance, Forward, Service};

#[derive(Clone, Debug, PartialEq)]
pub struct DesiredPool {
    pub forward: Forward,
    pub balance: Balance,
    /// Some backend needs a conntrack entry for each connection, even in a SYN flood.
    pub tracks_every_syn: bool,
    /// See [`Service::keeps_vip`].
    pub keeps_vip: bool,
    /// It keeps the VIP, and this host has kube-proxy's rules too.
    pub on_node: bool,
    /// It is empty only until the first checks are in, so clients are kept waiting and not refused.
    pub awaits_checks: bool,
    /// With their weights. Sorted, as every node must give Maglev the same order.
    pub members: Vec<(Destination, u16)>,
}

impl DesiredPool {
    /// `is_local` says whether a backend is this host.
    pub fn new(
        service: &Service,
        endpoints: &[Endpoint],
        family: Family,
        is_local: impl Fn(&Destination) -> bool,
        now: Instant,
    ) -> Self {
        // Peers may go on sending connections to this host while it takes none from this pool.
        let mut tracks_every_syn =
            endpoints.iter().filter_map(|it| it.destination.as_ref()).any(is_local);
        let mut members = Vec::new();
        for endpoint in in_service(service, endpoints, family) {
            let Some(destination) = endpoint.destination else { continue };
            members.push((destination, endpoint.ramped_weight(service.slowstart, now)));
            tracks_every_syn |= endpoint.maxconn.is_some();
        }
        members.sort_unstable();
        let (forward, balance, keeps_vip) = (service.forward, service.balance, service.keeps_vip());
        let on_node = keeps_vip && service.cluster.as_ref().is_some_and(|it| it.on_node);
        Self {
            forward,
            balance,
            tracks_every_syn,
            keeps_vip,
            on_node,
            awaits_checks: false,
            members,
        }
    }

    /// Whether the hash alone says where a connection goes.
    pub fn is_stateless(&self) -> bool {
        self.forward.is_direct() && self.balance.is_hashed() && !self.tracks_every_syn
    }

    /// The direct modes need the table whatever the balance, for connections that they do not know.
    pub fn needs_maglev_table(&self) -> bool {
        self.forward.is_direct() || self.balance.is_hashed()
    }
}

/// The endpoints that take new connections: backups only when no other can.
fn in_service<'a>(
    service: &Service,
    endpoints: &'a [Endpoint],
    family: Family,
) -> Vec<&'a Endpoint> {
    let able =
        |backup| endpoints.iter().filter(move |it| it.serves(family) && it.is_backup() == backup);
    let primaries: Vec<_> = able(false).collect();
    if !primaries.is_empty() {
        return primaries;
    }
    able(true).take(if service.all_backups { usize::MAX } else { 1 }).collect()
}
