//! What Fairlead keeps of a cluster's objects. It is stored, so a field may only be added, with a
//! default.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::backends::Family;

/// The finalizer of Kubernetes' own service controller.
pub const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// Says whose finalizer it is, as a Service loses its class when its type changes.
pub const CLASS_ANNOTATION: &str = "fairlead/class";

/// Services and their endpoints are by `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterState {
    pub services: BTreeMap<String, Arc<ServiceObject>>,
    pub nodes: BTreeMap<String, Arc<NodeObject>>,
    /// Only for Services with policy `Local`.
    pub endpoints: BTreeMap<String, Arc<LocalEndpoints>>,
    /// The addresses at which the balancers take sync.
    pub peers: BTreeSet<IpAddr>,
    pub records: Records,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceObject {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    /// Seconds since the Unix epoch.
    pub created: i64,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    /// Only those that Fairlead reads.
    pub annotations: BTreeMap<String, String>,

    pub is_load_balancer: bool,
    pub class: Option<String>,
    pub families: Vec<Family>,
    pub requires_all_families: bool,
    pub load_balancer_ip: Option<String>,
    pub external_ips: Vec<IpAddr>,
    pub source_ranges: Vec<String>,
    pub ports: Vec<ServicePort>,
    /// `externalTrafficPolicy: Local`.
    pub is_local: bool,
    pub health_check_node_port: Option<u16>,
    pub has_affinity: bool,

    /// The addresses in its status.
    pub ingress: Vec<IpAddr>,
    /// The status has `ipMode: Proxy`.
    pub is_proxied: bool,
}

impl ServiceObject {
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|it| it == FINALIZER)
    }

    pub fn wants_balancer(&self, class: Option<&String>) -> bool {
        self.is_load_balancer && !self.deleting && self.class.as_ref() == class
    }

    /// Whether a balancer of this class has left something on it that it no longer wants.
    pub fn needs_clean_up(&self, class: Option<&String>) -> bool {
        let was_ours = match self.annotations.get(CLASS_ANNOTATION) {
            Some(marked) => Some(marked) == class,
            None => self.class.as_ref() == class,
        };
        was_ours && self.has_finalizer() && !self.wants_balancer(class)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    /// As Kubernetes spells it.
    pub protocol: String,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeObject {
    /// Internal ones first.
    pub addresses: Vec<IpAddr>,
    /// It is being deleted, or is labelled to get no balancer's traffic.
    pub is_excluded: bool,
}

/// What this balancer remembers of a Service that it has served. It decides only what is in dispute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The Service keeps these, whatever else comes to name them.
    pub addresses: Vec<IpAddr>,
    /// The last request for a pool or addresses that needed no move. Only a change of it moves any.
    pub address_request: String,
    /// What its `ipMode` was last chosen from. Only a change of that changes it.
    pub mode_request: String,
}

/// By the Service's UID.
pub type Records = BTreeMap<String, Record>;

/// By node.
pub type LocalEndpoints = BTreeMap<String, EndpointCounts>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EndpointCounts {
    pub ready: u32,
    /// Those that are terminating, and still serve.
    pub terminating: u32,
}

/// A balancer's record, made before it writes them, that it is giving a Service these addresses. The
/// write holds only for this version of the Service, so with any other version the claim is void.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub resource_version: String,
    pub addresses: Vec<IpAddr>,
}

/// By the Service's UID.
pub type Claims = BTreeMap<String, Claim>;
