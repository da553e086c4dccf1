//! When each Service's status may next be written. A write that fails, or that another controller
//! undoes, is repeated ever more slowly.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lb_core::cluster::{CLASS_ANNOTATION, ServiceObject};

/// So many writes in a row are normal, as others also change a new Service.
const PROMPT_WRITES: u32 = 6;
/// The wait for the watch to show a write, and the first of the longer waits.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// A Service that has needed no write for so long starts afresh.
const REST: Duration = Duration::from_secs(10);

struct Attempts {
    /// As [`owners_part`] gives it. Attempts begin afresh when the Service's owner edits it.
    service: ServiceObject,
    resource_version: String,
    count: u32,
    /// How many of them were for this version.
    repeats: u32,
    last: Instant,
    /// When the Service last needed a write.
    needed: Instant,
}

/// By the Service's UID.
#[derive(Default)]
pub struct Backoff(HashMap<String, Attempts>);

impl Backoff {
    /// `services` are all that need a write now.
    pub fn keep<'a>(&mut self, services: impl Iterator<Item = &'a ServiceObject>, now: Instant) {
        self.0.retain(|_, attempts| {
            now < attempts.needed.max(attempts.last + attempts.pause(true)) + REST
        });
        for service in services {
            self.0.entry(service.uid.clone()).and_modify(|attempts| attempts.needed = now);
        }
    }

    fn attempts(&self, service: &ServiceObject) -> Option<&Attempts> {
        self.0.get(&service.uid).filter(|attempts| attempts.service == owners_part(service))
    }

    /// `None` if it has not been tried of late.
    pub fn due(&self, service: &ServiceObject) -> Option<Instant> {
        let attempts = self.attempts(service)?;
        Some(attempts.last + attempts.pause(attempts.resource_version == service.resource_version))
    }

    /// Whether writing it has been of no use so far.
    pub fn is_stuck(&self, service: &ServiceObject) -> bool {
        self.attempts(service).is_some_and(|it| it.count >= PROMPT_WRITES || it.repeats > 1)
    }

    pub fn tried(&mut self, service: &ServiceObject, now: Instant) {
        let resource_version = service.resource_version.clone();
        let earlier = self.attempts(service);
        let count = earlier.map_or(0, |it| it.count) + 1;
        let repeats =
            earlier.filter(|it| it.resource_version == resource_version).map_or(0, |it| it.repeats)
                + 1;
        let attempts = Attempts {
            service: owners_part(service),
            resource_version,
            count,
            repeats,
            last: now,
            needed: now,
        };
        self.0.insert(service.uid.clone(), attempts);
    }
}

/// The Service without what a balancer writes.
fn owners_part(service: &ServiceObject) -> ServiceObject {
    let (resource_version, finalizers, ingress, is_proxied) = Default::default();
    let mut part =
        ServiceObject { resource_version, finalizers, ingress, is_proxied, ..service.clone() };
    part.annotations.remove(CLASS_ANNOTATION);
    part
}

impl Attempts {
    fn pause(&self, is_same_version: bool) -> Duration {
        let repeated = is_same_version.then_some(self.repeats - 1);
        match self.count.checked_sub(PROMPT_WRITES).max(repeated) {
            Some(doublings) => (FIRST_PAUSE * (1 << doublings.min(8))).min(LONGEST_PAUSE),
            None => Duration::ZERO,
        }
    }
}

#[test]
fn status_that_another_controller_undoes_is_written_ever_less_often_until_it_stays() {
    let (mut backoff, mut now) = (Backoff::default(), Instant::now());
    let version =
        |number: u32| ServiceObject { resource_version: number.to_string(), ..Default::default() };
    let mut pauses = Vec::new();
    for service in (0..14).map(version) {
        backoff.keep([&service].into_iter(), now);
        let due = backoff.due(&service).unwrap_or(now);
        pauses.push((due - std::mem::replace(&mut now, due)).as_secs());
        backoff.tried(&service, now);
    }
    assert_eq!(pauses, [0, 0, 0, 0, 0, 0, 2, 4, 8, 16, 32, 64, 64, 64]);
    assert!(backoff.is_stuck(&version(14)));
    backoff.keep([].into_iter(), now + 2 * LONGEST_PAUSE);
    assert_eq!(backoff.due(&version(14)), None);
}
