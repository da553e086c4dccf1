//! All that is followed of the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client};
use lb_core::cluster::{ClusterState, NodeObject, Records, ServiceObject};

use super::convert::{self, SERVICE_NAME_LABEL, SliceObject};
use super::informer::{Change, Informer};
use super::leases::{LeaseNames, LeaseObject};

/// A headless Service is never of type LoadBalancer.
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

pub struct Cache {
    services: Informer<Service, ServiceObject>,
    nodes: Informer<Node, NodeObject>,
    slices: Informer<EndpointSlice, SliceObject>,
    leases: Informer<Lease, LeaseObject>,
}

impl Cache {
    pub fn new() -> Self {
        Self {
            services: Informer::new(convert::service),
            nodes: Informer::new(|node| Some(convert::node(node))),
            slices: Informer::new(convert::slice),
            leases: Informer::new(|lease| Some(LeaseObject::from(lease))),
        }
    }

    pub fn start(&mut self, client: &Client, names: &LeaseNames) {
        self.list_services(client);
        self.nodes.start(Api::all(client.clone()), None);
        let labels = format!("{SERVICE_NAME_LABEL},!{HEADLESS_LABEL}");
        self.slices.start(Api::all(client.clone()), Some(&labels));
        self.leases.start(Api::default_namespaced(client.clone()), Some(&names.selector()));
    }

    pub fn list_services(&mut self, client: &Client) {
        self.services.start(Api::all(client.clone()), None);
    }

    pub fn stop(&mut self) {
        self.services.stop();
        self.nodes.stop();
        self.slices.stop();
        self.leases.stop();
    }

    pub fn is_synced(&self) -> bool {
        self.services.is_synced()
            && self.nodes.is_synced()
            && self.slices.is_synced()
            && self.leases.is_synced()
    }

    /// Waits for a change that may matter. It loses nothing when it is cancelled.
    pub async fn changed(&mut self) -> Result<(), String> {
        loop {
            let change = tokio::select! {
                change = self.services.changed() => return change.map(drop),
                change = self.nodes.changed() => return change.map(drop),
                change = self.leases.changed() => return change.map(drop),
                change = self.slices.changed() => change?,
            };
            match change {
                // Pods come and go all day, and matter only under policy `Local`.
                Change::One(versions) if !versions.iter().flatten().any(|it| self.matters(it)) => {}
                Change::One(_) | Change::Listed => return Ok(()),
            }
        }
    }

    fn matters(&self, slice: &SliceObject) -> bool {
        self.services.objects.get(&slice.service).is_some_and(|service| service.is_local)
    }

    pub fn leases(&self) -> impl Iterator<Item = &LeaseObject> {
        self.leases.objects.values().map(|lease| &**lease)
    }

    pub fn state(&self, records: Records) -> ClusterState {
        let mut slices: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for slice in self.slices.objects.values().filter(|slice| self.matters(slice)) {
            slices.entry(&slice.service).or_default().push(&**slice);
        }
        let add_up =
            |(name, all): (&String, Vec<_>)| (name.clone(), Arc::new(convert::add_up(&all)));
        ClusterState {
            services: self.services.objects.clone(),
            nodes: self.nodes.objects.clone(),
            endpoints: slices.into_iter().map(add_up).collect(),
            peers: self.leases().filter_map(|lease| lease.sync_address).collect(),
            records,
        }
    }
}
