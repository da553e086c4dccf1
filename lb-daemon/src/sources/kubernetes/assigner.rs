//! Writes the Services' statuses, so that no address is ever given twice.
//!
//! One balancer holds a Lease. Before it writes an address, it records that claim in the Lease, which
//! fails if another has taken the Lease. Whoever takes the Lease honours its claims, and lists the
//! Services anew. No clock is trusted: a holder that was frozen can still write only what it claimed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Service;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use lb_core::cluster::{CLASS_ANNOTATION, Claim, Claims, FINALIZER, StatusUpdate};
use serde_json::{Value, json};

use super::backoff::Backoff;
use super::client::{RequestError, send};
use super::leases::{LeaseClient, LeaseObject};

/// How long a write is left to the holder before another balancer takes the Lease.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same for a Service that the holder says is stuck, as it would be for any other.
const STUCK_PATIENCE: Duration = Duration::from_secs(300);
/// The most Services that are written at once.
const BATCH: usize = 32;
/// A Lease's annotations have room for 256 KiB.
const MAX_STUCK: usize = 512;

pub struct Assigner {
    /// `HOST_RANDOM`, which differs for each daemon.
    pub identity: String,
    /// The Lease as this daemon last wrote it.
    held: Option<LeaseObject>,
    backoff: Backoff,
    /// The last sign of the holder's work, and when to give up on it.
    waiting: Option<(String, Instant)>,
    lease_failure: Option<String>,
    /// The UID of a Service whose status could not be written, and why.
    status_failure: Option<(String, String)>,
}

impl Assigner {
    pub fn new() -> Self {
        let host =
            nix::sys::utsname::uname().map(|it| it.nodename().to_string_lossy().into_owned());
        let identity = format!("{}_{:016x}", host.unwrap_or_default(), lb_kernel::random::<u64>());
        let (held, backoff, waiting, lease_failure, status_failure) = Default::default();
        Self { identity, held, backoff, waiting, lease_failure, status_failure }
    }

    pub fn holds_lease(&self) -> bool {
        self.held.is_some()
    }

    pub fn claims(&self) -> Claims {
        self.held.as_ref().map(|lease| lease.claims.clone()).unwrap_or_default()
    }

    pub fn failure(&self) -> Option<String> {
        let of_status = self.status_failure.as_ref().filter(|_| self.holds_lease());
        self.lease_failure.clone().or(of_status.map(|(_, cause)| cause.clone()))
    }

    /// After a break with the API, which may have come back with older data.
    pub fn forget_lease(&mut self) {
        (self.held, self.waiting, self.backoff) = Default::default();
    }

    /// Takes a Lease that nobody has, or that this host had. The Services must be listed afterwards.
    pub async fn resume(&mut self, leases: &LeaseClient) -> Result<(), RequestError> {
        let lease = leases.read_assigner().await?;
        let host = |identity: &str| identity.rsplit_once('_').map(|(host, _)| host.to_owned());
        match lease.as_ref().and_then(|lease| lease.holder.as_ref()) {
            Some(holder) if *holder == self.identity => self.held = lease,
            Some(holder) if host(holder) != host(&self.identity) => {}
            _ => self.take(leases, lease.as_ref()).await,
        }
        Ok(())
    }

    /// The Services must be listed afterwards.
    pub async fn take(&mut self, leases: &LeaseClient, watched: Option<&LeaseObject>) {
        // The watch does not show a Lease that has lost its label.
        let unlabelled = match watched {
            Some(_) => None,
            None => leases.read_assigner().await.ok().flatten(),
        };
        let last = watched.or(unlabelled.as_ref());
        let (claims, stuck) =
            last.map(|it| (it.claims.clone(), it.stuck.clone())).unwrap_or_default();
        self.note(leases.write_assigner(last, &self.identity, claims, stuck).await);
        self.waiting = None;
    }

    /// Notices that another balancer has taken the Lease. The watch may lag behind this daemon's own
    /// write, so the API is asked.
    pub async fn confirm(&mut self, leases: &LeaseClient, watched: Option<&LeaseObject>) {
        let is_ours = |lease: Option<&LeaseObject>| {
            lease.is_some_and(|lease| lease.holder.as_ref() == Some(&self.identity))
        };
        if self.holds_lease()
            && !is_ours(watched)
            && leases.read_assigner().await.is_ok_and(|lease| !is_ours(lease.as_ref()))
        {
            self.held = None;
        }
    }

    /// Notes any sign that the holder is at work. Returns when to take the Lease if there is no other.
    pub fn watch_holder(
        &mut self,
        updates: &[StatusUpdate],
        lease: Option<&LeaseObject>,
    ) -> Option<Instant> {
        let is_stuck =
            |it: &StatusUpdate| lease.is_some_and(|lease| lease.stuck.contains(&it.service.uid));
        let Some(first) = updates.iter().min_by_key(|update| is_stuck(update)) else {
            self.waiting = None;
            return None;
        };
        let progress = format!("{:?} {}", lease.map(|it| &it.resource_version), first.service.uid);
        self.waiting.take_if(|(seen, _)| *seen != progress);
        // The holder's first retry comes after as long, and only then does it say that it is stuck.
        let spread = Duration::from_millis(300 + u64::from(lb_kernel::random::<u8>()));
        let wait = if is_stuck(first) { STUCK_PATIENCE } else { PATIENCE + spread };
        Some(self.waiting.get_or_insert((progress, Instant::now() + wait)).1)
    }

    /// Writes one batch as the holder, and returns what was written.
    pub async fn write<'a>(
        &mut self,
        client: &Client,
        leases: &LeaseClient,
        class: Option<&String>,
        updates: &'a [StatusUpdate],
    ) -> Vec<&'a StatusUpdate> {
        let now = Instant::now();
        self.backoff.keep(updates.iter().map(|update| &*update.service), now);
        self.status_failure.take_if(|(uid, _)| updates.iter().all(|it| it.service.uid != *uid));
        // One that has not been tried goes first, so that those which fail starve no other.
        let mut batch: Vec<_> =
            updates.iter().map(|it| (self.backoff.due(&it.service), it)).collect();
        batch.retain(|(due, _)| due.is_none_or(|due| due <= now));
        batch.sort_by_key(|(due, _)| *due);
        let batch: Vec<_> = batch.into_iter().take(BATCH).map(|(_, update)| update).collect();
        batch.iter().for_each(|update| self.backoff.tried(&update.service, now));
        if batch.is_empty() || !self.claim(leases, &batch, updates).await {
            return Vec::new();
        }
        let outcomes = join_all(batch.iter().map(|update| patch(client, class, update))).await;
        let mut written = Vec::new();
        for (update, outcome) in batch.into_iter().zip(outcomes) {
            let service = &update.service;
            let failure = match &outcome {
                Err(RequestError::Failed(cause)) => Some(cause.as_str()),
                Ok(()) if self.backoff.is_stuck(service) => {
                    Some("it does not stay as written, so another controller may be writing it")
                }
                Ok(()) | Err(RequestError::Outdated) => None,
            };
            if let Some(cause) = failure {
                let text = format!("cannot write the status of {}: {cause}", service.key());
                self.status_failure = Some((service.uid.clone(), text));
            }
            written.extend(outcome.is_ok().then_some(update));
        }
        written
    }

    /// When [`Self::write`] next has something to do.
    pub fn next_write(&self, updates: &[StatusUpdate]) -> Option<Instant> {
        updates.iter().map(|it| self.backoff.due(&it.service).unwrap_or_else(Instant::now)).min()
    }

    /// Returns whether the batch may be written.
    async fn claim(
        &mut self,
        leases: &LeaseClient,
        batch: &[&StatusUpdate],
        all: &[StatusUpdate],
    ) -> bool {
        let Some(lease) = &self.held else { return false };
        let claim = |StatusUpdate { service, addresses, .. }: &StatusUpdate| {
            let resource_version = service.resource_version.clone();
            (service.uid.clone(), Claim { resource_version, addresses: addresses.clone() })
        };
        let is_claimed = |(uid, claim): &(String, Claim)| lease.claims.get(uid) == Some(claim);
        let new: Vec<_> = batch.iter().filter(|it| it.assigns()).map(|it| claim(it)).collect();
        let stuck = all.iter().map(|it| &it.service).filter(|it| self.backoff.is_stuck(it));
        let stuck: BTreeSet<_> = stuck.take(MAX_STUCK).map(|service| service.uid.clone()).collect();
        if new.iter().all(is_claimed) && stuck == lease.stuck {
            return true;
        }
        // An earlier claim stands until the watch shows that its Service has changed.
        let claims = all.iter().map(claim).filter(is_claimed).chain(new).collect();
        self.note(leases.write_assigner(Some(lease), &self.identity, claims, stuck).await);
        self.holds_lease()
    }

    /// A write that timed out may have been made, so the Lease is taken anew after any failure.
    fn note(&mut self, written: Result<LeaseObject, RequestError>) {
        self.lease_failure = match &written {
            Err(RequestError::Failed(cause)) => Some(format!("cannot write the Lease: {cause}")),
            Ok(_) | Err(RequestError::Outdated) => None,
        };
        self.held = written.ok();
    }
}

async fn patch(
    client: &Client,
    class: Option<&String>,
    update: &StatusUpdate,
) -> Result<(), RequestError> {
    let api = Api::<Service>::namespaced(client.clone(), &update.service.namespace);
    let options = PatchParams { field_manager: Some("fairlead".into()), ..PatchParams::default() };
    let patch = Patch::Merge(patch_for(class, update));
    send(api.patch_status(&update.service.name, &options, &patch)).await.map(drop)
}

/// The finalizer and the status change together, and only on the version that was planned for.
pub fn patch_for(class: Option<&String>, update: &StatusUpdate) -> Value {
    let (service, is_served) = (&update.service, !update.addresses.is_empty());
    let others = service.finalizers.iter().map(String::as_str).filter(|it| *it != FINALIZER);
    let finalizers: Vec<_> = others.chain(is_served.then_some(FINALIZER)).collect();
    let mode = if update.is_proxied { "Proxy" } else { "VIP" };
    let ingress: Value =
        update.addresses.iter().map(|ip| json!({"ip": ip, "ipMode": mode})).collect();
    json!({
        "metadata": {
            "resourceVersion": service.resource_version,
            "finalizers": finalizers,
            "annotations": {CLASS_ANNOTATION: class.filter(|_| is_served)},
        },
        "status": {"loadBalancer": {"ingress": is_served.then_some(ingress)}},
    })
}
