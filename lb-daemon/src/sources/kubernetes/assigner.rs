//! Writes the Services' statuses, so that no address is ever given twice.
//!
//! One balancer holds a Lease. Before it writes an address, it records that claim in the Lease, which
//! fails if another has taken the Lease. Whoever takes the Lease honours its claims, and lists the
//! Services anew. No clock is trusted: a holder that was frozen can still write only what it claimed.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Service;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use lb_core::cluster::{CLASS_ANNOTATION, Claim, Claims, FINALIZER, ServiceObject, StatusUpdate};
use serde_json::{Value, json};

use super::client::{RequestError, send};
use super::leases::{LeaseObject, Leases};

/// How long a write is left to the holder before another balancer takes the Lease.
const PATIENCE: Duration = Duration::from_secs(2);
/// How soon a write that was refused is tried again.
const RETRY: Duration = Duration::from_secs(2);
const BATCH: usize = 128;
const CONCURRENT_WRITES: usize = 16;

/// A Service's UID and resource version.
type Version = (String, String);

fn version(service: &ServiceObject) -> Version {
    (service.uid.clone(), service.resource_version.clone())
}

pub struct Assigner {
    /// `HOST_RANDOM`, which differs for each daemon.
    pub identity: String,
    /// The Lease as this daemon last wrote it.
    held: Option<LeaseObject>,
    /// When each update may next be tried. `None` once it is written, until the watch shows that.
    attempts: HashMap<Version, Option<Instant>>,
    /// Since when the holder, by its Lease's version, has shown no sign of doing the work.
    waiting: Option<(Option<String>, Instant)>,
    /// The Services whose `ipMode` alone has made this daemon take the Lease. It does so once for
    /// each, or two balancers that choose differently would never rest.
    disputed: HashSet<(String, bool)>,
    pub failure: Option<String>,
}

impl Assigner {
    pub fn new() -> Self {
        let host =
            nix::sys::utsname::uname().map(|it| it.nodename().to_string_lossy().into_owned());
        let identity = format!("{}_{:016x}", host.unwrap_or_default(), lb_kernel::random::<u64>());
        let (held, attempts, waiting, disputed, failure) = Default::default();
        Self { identity, held, attempts, waiting, disputed, failure }
    }

    pub fn holds_lease(&self) -> bool {
        self.held.is_some()
    }

    pub fn claims(&self) -> Claims {
        self.held.as_ref().map(|lease| lease.claims.clone()).unwrap_or_default()
    }

    /// After a break with the API, which may have come back with older data.
    pub fn forget_lease(&mut self) {
        (self.held, self.waiting) = (None, None);
        self.attempts.clear();
    }

    /// Takes a Lease that nobody has, or that this host had. The Services must be listed afterwards.
    pub async fn resume(&mut self, leases: &Leases) -> Result<(), RequestError> {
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
    pub async fn take(&mut self, leases: &Leases, lease: Option<&LeaseObject>) {
        let claims = lease.map(|lease| lease.claims.clone()).unwrap_or_default();
        let written = leases.write_assigner(lease, &self.identity, claims).await;
        (self.held, self.waiting) = (self.note(written), None);
        self.attempts.clear();
    }

    /// Notices that another balancer has taken the Lease. The watch may lag behind this daemon's own
    /// write, so the API is asked.
    pub async fn confirm(&mut self, leases: &Leases, watched: Option<&LeaseObject>) {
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

    /// When to take the Lease, if there is work that its holder leaves undone.
    pub fn takeover_time(
        &mut self,
        updates: &[StatusUpdate],
        lease: Option<&LeaseObject>,
    ) -> Option<Instant> {
        let dispute = |it: &StatusUpdate| (it.service.uid.clone(), it.is_proxied);
        let is_opinion = |it: &&StatusUpdate| {
            it.addresses == it.service.ingress && it.is_proxied != it.service.is_proxied
        };
        let mut work =
            updates.iter().filter(|it| !is_opinion(it) || !self.disputed.contains(&dispute(it)));
        // The holder is at work while it writes the Lease, or the first update changes.
        let Some(first) = work.next() else {
            self.waiting = None;
            return None;
        };
        let progress =
            lease.map(|lease| format!("{:?} {}", lease.resource_version, first.service.uid));
        self.waiting.take_if(|(seen, _)| *seen != progress);
        let spread = Duration::from_millis(lb_kernel::random::<u8>().into());
        let wait = if lease.is_some() || self.failure.is_some() {
            PATIENCE + spread
        } else {
            Duration::ZERO
        };
        let (_, due) = *self.waiting.get_or_insert((progress, Instant::now() + wait));
        if due <= Instant::now() {
            self.disputed.extend(updates.iter().filter(is_opinion).map(dispute));
        }
        Some(due)
    }

    /// Writes one batch as the holder. Returns what was written, and when there is more to do.
    pub async fn write<'a>(
        &mut self,
        (client, leases): (&Client, &Leases),
        class: Option<&String>,
        updates: &'a [StatusUpdate],
    ) -> (Vec<&'a StatusUpdate>, Option<Instant>) {
        let (now, mut earlier) = (Instant::now(), std::mem::take(&mut self.attempts));
        for key in updates.iter().map(|update| version(&update.service)) {
            let due = earlier.remove(&key).unwrap_or(Some(now));
            self.attempts.insert(key, due);
        }
        let is_due =
            |it: &&StatusUpdate| self.attempts[&version(&it.service)].is_some_and(|it| it <= now);
        let batch: Vec<_> = updates.iter().filter(is_due).take(BATCH).collect();
        if !self.claim(leases, &batch, updates).await {
            return (Vec::new(), Some(if self.holds_lease() { now + RETRY } else { now }));
        }
        let (mut written, mut failure) = (Vec::new(), None);
        for chunk in batch.chunks(CONCURRENT_WRITES) {
            let outcomes = join_all(chunk.iter().map(|update| patch(client, class, update))).await;
            for (&update, outcome) in chunk.iter().zip(outcomes) {
                let again =
                    matches!(outcome, Err(RequestError::Failed(_))).then(|| Instant::now() + RETRY);
                self.attempts.insert(version(&update.service), again);
                match outcome {
                    Ok(()) => written.push(update),
                    Err(RequestError::Outdated) => {}
                    Err(RequestError::Failed(cause)) => {
                        failure = Some(format!(
                            "cannot write the status of {}: {cause}",
                            update.service.key()
                        ));
                    }
                }
            }
            if failure.is_some() && written.is_empty() {
                break;
            }
        }
        let next = self.attempts.values().flatten().min().copied();
        self.failure = failure.or(self.failure.take().filter(|_| next.is_some()));
        (written, next)
    }

    /// Returns whether the batch may be written.
    async fn claim(
        &mut self,
        leases: &Leases,
        batch: &[&StatusUpdate],
        all: &[StatusUpdate],
    ) -> bool {
        let Some(lease) = &self.held else { return false };
        let claim = |update: &StatusUpdate| {
            let (uid, resource_version) = version(&update.service);
            (uid, Claim { resource_version, addresses: update.addresses.clone() })
        };
        let is_claimed = |(uid, claim): &(String, Claim)| lease.claims.get(uid) == Some(claim);
        let mut claims: Claims =
            batch.iter().filter(|it| it.assigns()).map(|it| claim(it)).collect();
        if claims.clone().into_iter().all(|it| is_claimed(&it)) {
            return true;
        }
        // An earlier claim stands until the watch shows that its Service has changed.
        claims.extend(all.iter().map(claim).filter(is_claimed));
        let written = leases.write_assigner(Some(lease), &self.identity, claims).await;
        // A write that timed out may have been made, so the Lease is taken anew after any failure.
        self.held = self.note(written);
        self.held.is_some()
    }

    fn note(&mut self, written: Result<LeaseObject, RequestError>) -> Option<LeaseObject> {
        self.failure = match &written {
            Err(RequestError::Failed(cause)) => Some(format!("cannot write the Lease: {cause}")),
            Ok(_) | Err(RequestError::Outdated) => None,
        };
        written.ok()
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
