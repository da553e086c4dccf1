//! The VRRP state machine (RFC 9568, section 6.4), with no socket and no clock.

use std::net::IpAddr;
use std::time::{Duration, Instant};

/// The interval of the last advert before a restart; backups then wait three times as long.
const RESTART_INTERVAL: Duration = Duration::from_secs(4);
/// A resignation leaves no doubt, so backups take their turns within this, not within an interval.
const RESIGNATION_WINDOW: Duration = Duration::from_millis(100);
/// The longest that a stopping master waits for its successor.
const HANDOVER: Duration = Duration::from_secs(1);
/// Long enough to read the adverts that came during a stall.
const AFTER_STALL: Duration = Duration::from_millis(10);
/// How long a master that was replaced during a stall leaves its successor alone, to learn its flows.
const CATCH_UP: Duration = Duration::from_secs(3);
const OWNER: u8 = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub version: u8,
    /// With the weights of tracked commands applied.
    pub priority: u8,
    pub preempt: bool,
    /// Set while this node is cut off: how long afterwards a working master is left alone.
    pub settle: Duration,
    pub interval: Duration,
    /// Our address, which breaks ties.
    pub source: IpAddr,
    pub fault: Option<String>,
    /// Keep a role, but take none.
    pub waiting: bool,
}

/// What the previous daemon left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inheritance {
    Nothing,
    /// The VIPs, though a backup may have taken over since.
    Addresses,
    /// The VIPs, and the backups are still waiting.
    Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transmit {
    pub priority: u8,
    pub interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Fault,
    Backup {
        takeover: Instant,
    },
    /// Keeps inherited VIPs unless another master is heard.
    Listening {
        until: Instant,
    },
    Master {
        next_advert: Instant,
    },
    /// Has resigned, and serves until a successor is heard.
    Leaving {
        until: Instant,
    },
    Gone,
}

#[derive(Debug)]
pub struct Machine {
    settings: Settings,
    state: State,
    master: Option<IpAddr>,
    preempt_from: Instant,
    transmit: Option<Transmit>,
    transitions: u64,
    contests: u64,
}

impl Machine {
    pub fn new(settings: Settings, inheritance: Inheritance, now: Instant) -> Self {
        let silence = now + settings.master_down(settings.interval);
        let state = match inheritance {
            _ if settings.fault.is_some() => State::Fault,
            Inheritance::Role => State::Master { next_advert: now },
            Inheritance::Addresses => State::Listening { until: silence },
            Inheritance::Nothing if settings.priority == OWNER => State::Backup { takeover: now },
            Inheritance::Nothing => State::Backup { takeover: silence },
        };
        Self {
            settings,
            state,
            master: None,
            preempt_from: now,
            transmit: None,
            transitions: 0,
            contests: 0,
        }
    }

    pub fn configure(&mut self, settings: Settings, now: Instant) {
        self.notice_stall(now);
        let old = std::mem::replace(&mut self.settings, settings);
        self.preempt_from = self.preempt_from.max(now + old.settle);
        match (self.state, self.settings.fault.is_some()) {
            (State::Leaving { .. } | State::Gone, _) | (State::Fault, true) => {}
            (state, true) => {
                if !matches!(state, State::Backup { .. }) {
                    self.send(0);
                }
                self.master = None;
                self.enter(State::Fault);
            }
            (State::Fault, false) => {
                self.enter(State::Backup {
                    takeover: now + self.settings.master_down(self.settings.interval),
                });
            }
            (State::Master { .. }, false) if old != self.settings => self.advertise(now),
            _ => {}
        }
    }

    pub fn handle_advert(&mut self, from: IpAddr, priority: u8, interval: Duration, now: Instant) {
        self.notice_stall(now);
        let ours = self.settings.priority;
        let follow = State::Backup { takeover: now + self.settings.master_down(interval) };
        match self.state {
            State::Gone => {}
            State::Leaving { .. } if priority == 0 => {}
            State::Leaving { .. } => self.state = State::Gone,
            State::Fault => self.master = (priority != 0).then_some(from),
            State::Master { .. } if (priority, from) > (ours, self.settings.source) => {
                // The winner may not know that there were two masters, and must announce again.
                self.send(ours);
                self.master = Some(from);
                self.enter(follow);
            }
            State::Master { .. } => {
                self.contests += 1;
                self.advertise(now);
            }
            State::Listening { .. } if priority == 0 => {
                self.state = State::Listening { until: now }
            }
            State::Backup { .. } if priority == 0 => {
                self.master = None;
                self.state = State::Backup {
                    takeover: now + self.settings.skew(interval.min(RESIGNATION_WINDOW)),
                };
            }
            State::Listening { .. } => {
                self.master = Some(from);
                self.enter(follow);
            }
            State::Backup { .. } => {
                self.master = Some(from);
                let outranks = (self.settings.preempt || ours == OWNER) && ours > priority;
                if !outranks || now < self.preempt_from {
                    self.state = follow;
                } else if let State::Backup { takeover } = &mut self.state {
                    // The timer may date from a last advert with a long interval.
                    *takeover = (*takeover).min(now + self.settings.master_down(interval));
                }
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.notice_stall(now);
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        match self.state {
            State::Leaving { .. } => self.state = State::Gone,
            State::Master { .. } => self.advertise(now),
            _ => {
                self.transitions += 1;
                self.advertise(now);
            }
        }
    }

    /// A master that has been silent for three intervals, as when it was frozen, may have a successor.
    fn notice_stall(&mut self, now: Instant) {
        if let State::Master { next_advert } = self.state
            && now >= next_advert + 2 * self.settings.interval
        {
            self.preempt_from = now + CATCH_UP;
            self.enter(State::Listening { until: now + AFTER_STALL });
        }
    }

    /// Resigns for good. The machine has finished when [`Machine::is_gone`].
    pub fn stop(&mut self, now: Instant) {
        if self.holds() {
            self.send(0);
            self.state = State::Leaving {
                until: now + self.settings.interval.min(HANDOVER) + RESIGNATION_WINDOW,
            };
        } else {
            self.state = State::Gone;
        }
    }

    /// Asks backups to wait for the next daemon. A master returns how long they will.
    pub fn restart(&mut self) -> Option<Duration> {
        let State::Master { .. } = std::mem::replace(&mut self.state, State::Gone) else {
            return None;
        };
        let Settings { version, priority, interval, .. } = self.settings;
        // Version 2 discards an advert with another interval.
        let interval = if version == 2 { interval } else { interval.max(RESTART_INTERVAL) };
        self.transmit = Some(Transmit { priority, interval });
        Some(3 * interval)
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmit.take()
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Fault | State::Gone => None,
            State::Backup { takeover } => (!self.settings.waiting).then_some(takeover),
            State::Listening { until } | State::Leaving { until } => Some(until),
            State::Master { next_advert } => Some(next_advert),
        }
    }

    /// Whether the VIPs belong on this node.
    pub fn holds(&self) -> bool {
        matches!(self.state, State::Master { .. } | State::Listening { .. } | State::Leaving { .. })
    }

    pub fn is_master(&self) -> bool {
        matches!(self.state, State::Master { .. })
    }

    pub fn is_gone(&self) -> bool {
        self.state == State::Gone
    }

    pub fn master(&self) -> Option<IpAddr> {
        if self.is_master() { Some(self.settings.source) } else { self.master }
    }

    pub fn priority(&self) -> u8 {
        self.settings.priority
    }

    pub fn transitions(&self) -> u64 {
        self.transitions
    }

    /// How often another node has claimed the VIPs while we were master.
    pub fn contests(&self) -> u64 {
        self.contests
    }

    /// The state's name, and the reason for it.
    pub fn describe(&self) -> (&'static str, String) {
        match (self.state, self.master) {
            (State::Fault, _) => ("fault", self.settings.fault.clone().unwrap_or_default()),
            (State::Master { .. }, _) => ("master", "no other node outranks this one".into()),
            (State::Listening { .. }, _) => {
                ("init", "keeping the VIPs unless another master is heard".into())
            }
            (State::Leaving { .. } | State::Gone, _) => ("init", "stopping".into()),
            (State::Backup { .. }, _) if self.settings.waiting => {
                ("init", "waiting for flow sync and the first checks".into())
            }
            (State::Backup { .. }, Some(master)) => ("backup", format!("{master} is master")),
            (State::Backup { .. }, None) => ("backup", "listening for a master".into()),
        }
    }

    fn enter(&mut self, state: State) {
        self.transitions += 1;
        self.state = state;
    }

    fn advertise(&mut self, now: Instant) {
        self.send(self.settings.priority);
        self.state = State::Master { next_advert: now + self.settings.interval };
    }

    fn send(&mut self, priority: u8) {
        self.transmit = Some(Transmit { priority, interval: self.settings.interval });
    }
}

impl Settings {
    fn skew(&self, interval: Duration) -> Duration {
        interval * (256 - u32::from(self.priority)) / 256
    }

    fn master_down(&self, interval: Duration) -> Duration {
        3 * interval + self.skew(if self.version == 2 { Duration::from_secs(1) } else { interval })
    }
}
