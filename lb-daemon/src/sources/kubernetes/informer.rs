//! Follows the objects of one kind. A list replaces what is known only once it is complete, so a
//! watch that breaks or expires removes nothing.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until};

use super::client::describe;

/// Each watch is renewed this often, in seconds, and so soon is a dead connection noticed.
const WATCH_SECONDS: u32 = 20;
/// For each page of a list, which the library would wait for for ever.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// By `NAMESPACE/NAME`, or by the name alone.
pub type Objects<T> = BTreeMap<String, Arc<T>>;

/// Makes what is kept of an object. `None` keeps nothing.
type Convert<K, T> = fn(K) -> Option<T>;

pub struct Informer<K, T> {
    pub objects: Objects<T>,
    convert: Convert<K, T>,
    events: Option<BoxStream<'static, watcher::Result<Event<K>>>>,
    /// A list that is not complete yet.
    listing: Option<Objects<T>>,
    last_heard: Instant,
}

pub enum Change<T> {
    /// An object as it was and as it is.
    One([Option<Arc<T>>; 2]),
    Listed,
}

impl<K, T> Informer<K, T>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    pub fn new(convert: Convert<K, T>) -> Self {
        Self {
            objects: Objects::new(),
            convert,
            events: None,
            listing: None,
            last_heard: Instant::now(),
        }
    }

    /// Begins with a list that is at least as new as this call.
    pub fn start(&mut self, api: Api<K>, labels: Option<&str>) {
        let mut config = watcher::Config::default().timeout(WATCH_SECONDS);
        config.label_selector = labels.map(Into::into);
        (self.events, self.listing) = (Some(watcher(api, config).boxed()), Some(Objects::new()));
        self.last_heard = Instant::now();
    }

    pub fn stop(&mut self) {
        (self.events, self.listing) = (None, None);
    }

    pub fn is_synced(&self) -> bool {
        self.events.is_some() && self.listing.is_none()
    }

    /// It loses nothing when it is cancelled. After an error it must be started again.
    pub async fn changed(&mut self) -> Result<Change<T>, String> {
        loop {
            let Some(events) = &mut self.events else { return std::future::pending().await };
            let event = tokio::select! {
                biased;
                event = events.next() => event,
                () = sleep_until(self.last_heard + LIST_TIMEOUT), if self.listing.is_some() => {
                    return Err("the API server does not finish a list".into());
                }
            };
            self.last_heard = Instant::now();
            match event {
                Some(Ok(event)) => match self.apply(event) {
                    Some(change) => return Ok(change),
                    None => tokio::task::coop::consume_budget().await,
                },
                // The watch has expired, and a list follows.
                Some(Err(watcher::Error::WatchError(status))) if status.code == 410 => {}
                Some(Err(error)) => return Err(describe(&error)),
                None => return Err("the watch has ended".into()),
            }
        }
    }

    fn apply(&mut self, event: Event<K>) -> Option<Change<T>> {
        let (key, new) = match event {
            Event::Init => {
                self.listing = Some(Objects::new());
                return None;
            }
            Event::InitApply(object) => {
                let (key, kept) = self.read(object);
                self.listing.as_mut()?.insert(key, kept?);
                return None;
            }
            Event::InitDone => {
                self.objects = self.listing.take()?;
                return Some(Change::Listed);
            }
            Event::Apply(object) => self.read(object),
            Event::Delete(object) => (key(&object), None),
        };
        let old = match &new {
            Some(new) => self.objects.insert(key, new.clone()),
            None => self.objects.remove(&key),
        };
        (old != new).then_some(Change::One([old, new]))
    }

    fn read(&self, object: K) -> (String, Option<Arc<T>>) {
        (key(&object), (self.convert)(object).map(Arc::new))
    }
}

fn key(object: &impl Resource) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use k8s_openapi::api::core::v1::Node;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn list_that_hangs_fails_and_removes_nothing() {
        let mut informer = Informer::new(|_: Node| Some(()));
        informer.objects.insert("known".into(), Arc::new(()));
        let first_page = stream::iter([Ok(Event::Init), Ok(Event::InitApply(Node::default()))]);
        informer.events = Some(first_page.chain(stream::pending()).boxed());
        assert_eq!(
            informer.changed().await.err().unwrap(),
            "the API server does not finish a list"
        );
        assert_eq!(informer.objects.keys().collect::<Vec<_>>(), ["known"]);
    }
}
