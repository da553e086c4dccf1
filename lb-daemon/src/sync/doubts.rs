//! Which flows may have ended unseen, so that their clients are asked. It has no clock.
//!
//! A balancer whose daemon or link has failed opens connections that its peer never hears of. The
//! peer takes over and resets them, and when the first returns it offers them as open.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::channel::HEARTBEAT;
use super::flow::{Flow, FlowKey};
use crate::model::Protocol;

/// How long a peer may go on getting traffic after it has fallen silent.
const TAKEOVER: Duration = Duration::from_secs(10);
/// How long the news that a silence held up takes to arrive.
const BACKLOG: Duration = Duration::from_secs(1);
/// The most clients that are asked after one silence.
const MAX_SUSPECTS: usize = 4096;
/// Shows that late news was not the last of a connection that the peer has since given up.
const PAUSE: Duration = Duration::from_millis(200);
/// A client in TIME_WAIT answers only a second question with a reset.
const SECOND_QUESTION: Duration = Duration::from_secs(2);

struct Silence {
    began: Instant,
    ended: Instant,
    suspects: usize,
}

#[derive(Default)]
pub struct Doubts {
    heard: Option<Instant>,
    joining: bool,
    silence: Option<Silence>,
    unasked: VecDeque<(Instant, FlowKey)>,
    asked_once: VecDeque<(Instant, FlowKey)>,
}

impl Doubts {
    /// Call it for each frame from the peer. `joining` is true until its first listing is complete.
    pub fn heard(&mut self, joining: bool, now: Instant) {
        let rejoined = !std::mem::replace(&mut self.joining, joining) && joining;
        match (self.heard.replace(now), &mut self.silence) {
            (_, Some(silence)) if joining && !rejoined => silence.ended = now,
            (Some(began), _) if rejoined || now > began + 2 * HEARTBEAT => {
                self.silence = Some(Silence { began, ended: now, suspects: 0 });
            }
            _ => {}
        }
    }

    /// Whether this flow, if we lack it, may be one that we have reset: during the peer's silence,
    /// or because its VIP came here, making us `master`, before the news of it did.
    pub fn suspects(&self, flow: &Flow, master: bool, now: Instant) -> bool {
        let fits = |silence: &Silence| {
            now < silence.ended + BACKLOG
                && silence.suspects < MAX_SUSPECTS
                && flow.age + TAKEOVER >= now - silence.began
                && flow.age <= now - silence.began + TAKEOVER
        };
        flow.key.protocol == Protocol::Tcp
            && !flow.closing
            && (master && flow.age <= TAKEOVER && !self.joining
                || self.silence.as_ref().is_some_and(fits))
    }

    pub fn add(&mut self, key: FlowKey, now: Instant) {
        if let Some(silence) = &mut self.silence {
            silence.suspects += 1;
        }
        if self.unasked.len() < MAX_SUSPECTS {
            self.unasked.push_back((now + if self.joining { Duration::ZERO } else { PAUSE }, key));
        }
    }

    /// The next flow whose client is to be asked. Call it only while we have all the peer's flows:
    /// a packet from the VIP can make the router send everything here.
    pub fn take_due(&mut self, now: Instant) -> Option<FlowKey> {
        let is_due = |(due, _): &mut (Instant, FlowKey)| *due <= now;
        if let Some((_, key)) = self.unasked.pop_front_if(is_due) {
            self.asked_once.push_back((now + SECOND_QUESTION, key));
            return Some(key);
        }
        self.asked_once.pop_front_if(is_due).map(|(_, key)| key)
    }
}
