//! Tells a Service's owner, by Events, what became of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use lb_core::cluster::{ServiceObject, StatusUpdate, Warning};
use tokio::sync::mpsc;

use super::client::{RequestError, send};
use super::short_hash;

/// How long a balancer that does not hold the Lease leaves a warning to the one that does.
const PATIENCE: Duration = Duration::from_secs(2);
/// The API server drops an Event after an hour, and a Service that is still pending needs another.
const REPEAT: Duration = Duration::from_secs(3660);
const RETRY: Duration = Duration::from_secs(5);
const MAX_QUEUED: usize = 1024;

/// Sends on a task of its own, so that no address waits for an Event.
pub struct Reporter {
    queue: mpsc::Sender<Event>,
    /// By the Event's name: when it is next due, and whether it has been sent.
    due: HashMap<String, (Instant, bool)>,
}

impl Reporter {
    pub fn start(client: Client) -> Self {
        let (queue, mut events) = mpsc::channel::<Event>(MAX_QUEUED);
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
                let api = Api::<Event>::namespaced(client.clone(), namespace);
                let sent = send(api.create(&PostParams::default(), &event)).await;
                if let Err(RequestError::Failed(cause)) = sent {
                    tracing::warn!("cannot report an Event in namespace {namespace}: {cause}");
                }
            }
        });
        Self { queue, due: HashMap::new() }
    }

    pub fn assigned(&self, update: &StatusUpdate) {
        let addresses: Vec<_> = update.addresses.iter().map(ToString::to_string).collect();
        let message = format!("Assigned {}.", addresses.join(" and "));
        tracing::info!("Service {}: {message}", update.service.key());
        let _ = self.queue.try_send(event(&update.service, "Normal", "AddressAssigned", &message));
    }

    /// Reports each warning once. Returns when it next has something to do.
    pub fn warn(&mut self, warnings: &[Warning], holds_lease: bool) -> Option<Instant> {
        let (now, mut earlier) = (Instant::now(), std::mem::take(&mut self.due));
        let first = (if holds_lease { now } else { now + PATIENCE }, false);
        for Warning { service, problem } in warnings {
            let (reason, message) = (format!("{:?}", problem.reason), &problem.message);
            let name = event_name(service, &reason, message);
            let (mut due, mut is_sent) = earlier.remove(&name).unwrap_or(first);
            if due <= now {
                let queued =
                    self.queue.try_send(event(service, "Warning", &reason, message)).is_ok();
                if queued && !std::mem::replace(&mut is_sent, true) {
                    tracing::warn!("Service {}: {message}", service.key());
                }
                due = now + if queued { REPEAT } else { RETRY };
            }
            self.due.insert(name, (due, is_sent));
        }
        self.due.values().map(|(due, _)| *due).min()
    }
}

/// Every balancer gives an Event the same name, so the API server keeps only one.
fn event_name(service: &ServiceObject, reason: &str, message: &str) -> String {
    format!("{}.{}", service.name, short_hash(&format!("{} {reason} {message}", service.uid)))
}

fn event(service: &Arc<ServiceObject>, kind: &str, reason: &str, message: &str) -> Event {
    let (namespace, now) = (Some(service.namespace.clone()), Some(Time(Timestamp::now())));
    Event {
        metadata: ObjectMeta {
            name: Some(event_name(service, reason, message)),
            namespace: namespace.clone(),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Service".into()),
            name: Some(service.name.clone()),
            namespace,
            uid: Some(service.uid.clone()),
            ..ObjectReference::default()
        },
        type_: Some(kind.into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some("fairlead".into()), host: None }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}
