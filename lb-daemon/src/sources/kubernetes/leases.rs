//! The Leases by which balancers take turns to assign addresses, and find each other. None is ever
//! renewed, so a cluster at rest gets no write.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use lb_core::cluster::Claims;
use serde::{Deserialize, Serialize};

use super::client::{RequestError, send};
use super::short_hash;

const GROUP_LABEL: &str = "fairlead/group";
const RECORD_ANNOTATION: &str = "fairlead/record";
const VERSION: u32 = 1;

/// What a Lease says. Balancers of two releases read it, so a field may only be added.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(default)]
    claims: Claims,
    #[serde(default)]
    stuck: BTreeSet<String>,
    #[serde(default)]
    sync_address: Option<IpAddr>,
}

#[derive(Clone, PartialEq)]
pub struct LeaseObject {
    pub name: String,
    pub uid: Option<String>,
    pub resource_version: Option<String>,
    pub holder: Option<String>,
    pub claims: Claims,
    /// The UIDs of Services whose status the holder cannot write, or cannot make stay.
    pub stuck: BTreeSet<String>,
    pub sync_address: Option<IpAddr>,
}

impl From<Lease> for LeaseObject {
    fn from(lease: Lease) -> Self {
        let text = lease.annotations().get(RECORD_ANNOTATION);
        let Record { claims, stuck, sync_address, .. } =
            text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let (name, uid, resource_version) =
            (lease.name_any(), lease.uid(), lease.resource_version());
        let holder = lease.spec.and_then(|spec| spec.holder_identity);
        Self { name, uid, resource_version, holder, claims, stuck, sync_address }
    }
}

/// The balancers of each class have Leases of their own.
#[derive(Clone)]
pub struct LeaseNames(String);

impl LeaseNames {
    pub fn new(class: Option<&String>) -> Self {
        Self(class.map_or("fairlead".into(), |class| format!("fairlead-{}", short_hash(class))))
    }

    pub fn selector(&self) -> String {
        format!("{GROUP_LABEL}={}", self.0)
    }

    pub fn assigner(&self) -> String {
        format!("{}-addresses", self.0)
    }

    fn peer(&self, address: IpAddr) -> String {
        let address = match address {
            IpAddr::V4(v4) => v4.to_string(),
            IpAddr::V6(v6) => format!("{:032x}", v6.to_bits()),
        };
        format!("{}-peer-{address}", self.0)
    }
}

#[derive(Clone)]
pub struct LeaseClient {
    api: Api<Lease>,
    pub names: LeaseNames,
}

impl LeaseClient {
    pub fn new(client: &Client, names: LeaseNames) -> Self {
        Self { api: Api::default_namespaced(client.clone()), names }
    }

    fn lease(&self, name: String, holder: &str, record: Record) -> Lease {
        let record = serde_json::json!(Record { version: VERSION, ..record }).to_string();
        let metadata = ObjectMeta {
            name: Some(name),
            labels: Some(BTreeMap::from([(GROUP_LABEL.into(), self.names.0.clone())])),
            annotations: Some(BTreeMap::from([(RECORD_ANNOTATION.into(), record)])),
            ..ObjectMeta::default()
        };
        let spec = LeaseSpec { holder_identity: Some(holder.into()), ..LeaseSpec::default() };
        Lease { metadata, spec: Some(spec) }
    }

    pub async fn read_assigner(&self) -> Result<Option<LeaseObject>, RequestError> {
        Ok(send(self.api.get_opt(&self.names.assigner())).await?.map(LeaseObject::from))
    }

    /// It succeeds only if the Lease is still as `last`, or is still missing.
    pub async fn write_assigner(
        &self,
        last: Option<&LeaseObject>,
        holder: &str,
        claims: Claims,
        stuck: BTreeSet<String>,
    ) -> Result<LeaseObject, RequestError> {
        let (name, options) = (self.names.assigner(), PostParams::default());
        let mut lease =
            self.lease(name.clone(), holder, Record { claims, stuck, ..Record::default() });
        lease.metadata.resource_version = last.and_then(|last| last.resource_version.clone());
        // Without it, the update would make a deleted Lease again.
        lease.metadata.uid = last.and_then(|last| last.uid.clone());
        let written = match last {
            Some(_) => send(self.api.replace(&name, &options, &lease)).await,
            None => send(self.api.create(&options, &lease)).await,
        };
        written.map(LeaseObject::from)
    }

    pub async fn announce(&self, address: IpAddr, holder: &str) -> Result<(), RequestError> {
        let record = Record { sync_address: Some(address), ..Record::default() };
        let lease = self.lease(self.names.peer(address), holder, record);
        send(self.api.create(&PostParams::default(), &lease)).await.map(drop)
    }

    pub async fn withdraw(&self, address: IpAddr) -> Result<(), RequestError> {
        send(self.api.delete(&self.names.peer(address), &DeleteParams::default())).await.map(drop)
    }
}
