//! A cluster's Services of type LoadBalancer: from what is known of the cluster to the services of
//! the table, the statuses to write and the Events to report. Every balancer works this out alike.

mod addresses;
mod allocator;
mod host;
mod mode;
mod nodes;
mod objects;
mod request;
mod reserved;
mod services;
mod warning;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use addresses::Assignment;
pub use host::{HostNetworks, NODE_IP_VARIABLE, choose_interface};
use nodes::Nodes;
pub use objects::*;
use request::Request;
pub use request::is_read as is_read_annotation;
use services::ServiceBuilder;
use warning::Warnings;
pub use warning::{Problem, Reason, Warning};

use crate::limits::MAX_PEERS;
use crate::model::{AddressPool, Config, GroupVip, Kubernetes};
use crate::status::{KubernetesStatus, PoolStatus, ServiceWarning};

const MAX_LISTED_WARNINGS: usize = 1000;
/// The most that a JSON reader is sure to count exactly.
const MAX_POOL_SIZE: u128 = 1 << 53;
/// Services with more ports get room after all the others, so that a few cannot crowd those out.
const FEW_PORTS: usize = 16;

struct Inputs<'a> {
    file: &'a Config,
    kubernetes: &'a Kubernetes,
    state: &'a ClusterState,
    claims: &'a Claims,
    host: &'a HostNetworks,
}

pub struct ClusterPlan {
    /// The file, with the cluster's services, addresses and peers.
    pub config: Arc<Config>,
    pub updates: Vec<StatusUpdate>,
    pub warnings: Vec<Warning>,
    /// For the next plan's state.
    pub records: Records,
    /// Without what only the connection to the API can say.
    pub status: KubernetesStatus,
}

/// What a Service's status should say, and does not.
#[derive(Clone, Debug, PartialEq)]
pub struct StatusUpdate {
    pub service: Arc<ServiceObject>,
    /// With none, its finalizer goes too.
    pub addresses: Vec<IpAddr>,
    pub is_proxied: bool,
}

impl StatusUpdate {
    fn release(service: &Arc<ServiceObject>) -> Self {
        Self { service: service.clone(), addresses: Vec::new(), is_proxied: false }
    }

    /// Whether it gives the Service an address that it does not have.
    pub fn assigns(&self) -> bool {
        self.addresses.iter().any(|address| !self.service.ingress.contains(address))
    }

    fn changes_anything(&self, class: Option<&String>) -> bool {
        let service = &self.service;
        let is_marked = service.annotations.get(CLASS_ANNOTATION) == class;
        self.addresses != service.ingress
            || service.has_finalizer() == self.addresses.is_empty()
            || !self.addresses.is_empty() && (self.is_proxied != service.is_proxied || !is_marked)
    }
}

/// `None` for a file with no `kubernetes`.
pub fn plan(
    file: &Config,
    state: &ClusterState,
    claims: &Claims,
    host: &HostNetworks,
) -> Option<ClusterPlan> {
    let kubernetes = file.kubernetes.as_ref()?;
    let (class, mut warnings) = (kubernetes.class.as_ref(), Warnings::default());
    let mut ours: Vec<_> = state.services.values().filter(|it| it.wants_balancer(class)).collect();
    ours.sort_by_key(|service| service.created);
    let requests = ours.into_iter().map(|it| Request::read(it, &state.records, &mut warnings));
    let requests: Vec<_> = requests.collect();
    let inputs = Inputs { file, kubernetes, state, claims, host };
    let assignments = addresses::assign(&inputs, &requests, &mut warnings);
    let served: BTreeSet<_> = assignments.iter().flat_map(|it| &it.served).copied().collect();

    let nodes = Nodes::new(state, host, &served);
    let mut builder = ServiceBuilder::new(file, &kubernetes.defaults, state, &nodes);
    let released = state.services.values().filter(|service| service.needs_clean_up(class));
    let mut updates: Vec<_> = released.map(StatusUpdate::release).collect();
    let mut records = Records::new();
    let mut assigned: Vec<_> = requests.iter().zip(&assignments).collect();
    assigned.sort_by_key(|(request, _)| request.ports.len() > FEW_PORTS);
    for (request, assignment) in assigned {
        let mode = mode::choose(request, &kubernetes.defaults, &nodes, &mut warnings);
        let (service, addresses) = (request.service.clone(), assignment.wanted.clone());
        let update = StatusUpdate { service, addresses, is_proxied: mode.is_proxied };
        updates.extend(update.changes_anything(class).then_some(update));
        if !assignment.served.is_empty() {
            // In a group, one Service's want of pods would take every address off the master.
            let may_withdraw =
                assignment.served.iter().all(|&it| group_of(kubernetes, it).is_none());
            builder.add(request, &assignment.served, &mode, may_withdraw, &mut warnings);
        }
        if !assignment.held.is_empty() {
            records.insert(request.service.uid.clone(), record(request, assignment, mode.request));
        }
    }

    let mut config = file.clone();
    config.services.extend(builder.finish());
    join_groups(&mut config, kubernetes, served.iter().copied());
    if let Some(sync) = config.sync.as_mut().filter(|sync| sync.peers.is_empty()) {
        let others = state.peers.iter().filter(|peer| !host.own.contains(peer));
        sync.peers = others.copied().take(MAX_PEERS).collect();
    }
    let status = KubernetesStatus {
        services: requests.len() as u64,
        pending: assignments.iter().filter(|it| it.served.is_empty()).count() as u64,
        nodes: nodes.eligible as u64,
        pools: kubernetes.pools.iter().map(|pool| pool_status(pool, &served)).collect(),
        warnings: warnings.list.iter().take(MAX_LISTED_WARNINGS).map(warning_status).collect(),
        ..KubernetesStatus::default()
    };
    Some(ClusterPlan {
        config: Arc::new(config),
        updates,
        warnings: warnings.list,
        records,
        status,
    })
}

fn record(request: &Request<'_>, assignment: &Assignment, mode_request: String) -> Record {
    let is_unmet = assignment.is_moving || !request.is_valid;
    let earlier = request.record.filter(|_| is_unmet).map(|it| it.address_request.clone());
    let address_request = earlier.unwrap_or_else(|| request.address_text());
    Record { addresses: assignment.held.clone(), address_request, mode_request }
}

/// An address outside every pool lives as those of the nearest pool do, on which all balancers agree.
fn group_of(kubernetes: &Kubernetes, address: IpAddr) -> Option<u8> {
    let distance = |pool: &&AddressPool| {
        let distances = pool.addresses.iter().filter_map(|range| range.distance(address));
        distances.min().unwrap_or(u128::MAX)
    };
    kubernetes.pools.iter().min_by_key(distance)?.vrrp
}

fn join_groups(
    config: &mut Config,
    kubernetes: &Kubernetes,
    addresses: impl Iterator<Item = IpAddr>,
) {
    for address in addresses {
        let id = group_of(kubernetes, address);
        if let Some(group) = config.vrrp.iter_mut().find(|group| Some(group.id) == id) {
            group.vips.push(GroupVip { net: address.into(), interface: None, advertise: false });
        }
    }
}

fn pool_status(pool: &AddressPool, served: &BTreeSet<IpAddr>) -> PoolStatus {
    let used = pool.addresses.iter().map(|range| served.range(range.first..=range.last).count());
    PoolStatus {
        name: pool.name.clone(),
        size: pool.size().min(MAX_POOL_SIZE) as u64,
        used: used.sum::<usize>() as u64,
    }
}

fn warning_status(Warning { service, problem }: &Warning) -> ServiceWarning {
    let (reason, message) = (format!("{:?}", problem.reason), problem.message.clone());
    ServiceWarning { service: service.key(), reason, message }
}
