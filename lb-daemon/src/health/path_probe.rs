//! Tests that packets forwarded in a direct mode reach a backend, which its check cannot show.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lb_common::{PROBE_PORT, PROBE_PORTS};
use lb_core::model::Protocol;
use lb_core::probe::{PathTarget, ProbeId};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use tokio::sync::mpsc;

use super::path_packet::frame;
use crate::runtime::worker::Worker;

/// Probes are sent in rounds, so that many backends do not mean many wake-ups.
const ROUND: Duration = Duration::from_millis(50);
/// Few enough for their answers to fit the datapath's ring of events.
const PROBES_A_ROUND: usize = 2000;
/// The first probes come quickly, as a backend is not used until one is answered.
const FIRST_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub struct PathChange {
    pub id: ProbeId,
    pub works: bool,
}

/// Probes on a thread of its own.
pub struct PathProber {
    commands: mpsc::UnboundedSender<Command>,
    _worker: Worker,
}

enum Command {
    Watch(ProbeId, Arc<PathTarget>, Option<bool>),
    Forget(ProbeId),
    Answered(u32),
}

struct Path {
    target: Arc<PathTarget>,
    due: Instant,
    unanswered: Option<Unanswered>,
    verdict: Option<bool>,
}

/// A probe is repeated with its sequence number, so that a late answer still counts.
struct Unanswered {
    sequence: u32,
    since: Instant,
    sent: u32,
}

struct Task {
    socket: OwnedFd,
    paths: HashMap<ProbeId, Path>,
    schedule: BTreeSet<(Instant, ProbeId)>,
    /// By sequence number.
    awaited: HashMap<u32, ProbeId>,
    counter: u32,
    changes: mpsc::UnboundedSender<PathChange>,
}

impl PathProber {
    pub fn start() -> Result<(Self, mpsc::UnboundedReceiver<PathChange>)> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket(AddressFamily::Packet, SockType::Raw, flags, None)
            .context("cannot open a packet socket, which needs CAP_NET_RAW")?;
        let ((commands, inbox), (changes, outbox)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (paths, schedule, awaited) = Default::default();
        let task = Task { socket, paths, schedule, awaited, counter: lb_kernel::random(), changes };
        let worker = Worker::start("path-probes");
        worker.runtime.spawn(task.run(inbox));
        Ok((Self { commands, _worker: worker }, outbox))
    }

    pub fn watch(&self, id: ProbeId, target: Arc<PathTarget>, verdict: Option<bool>) {
        self.send(Command::Watch(id, target, verdict));
    }

    pub fn forget(&self, id: ProbeId) {
        self.send(Command::Forget(id));
    }

    /// The datapath saw the answer to the probe with this sequence number.
    pub fn answered(&self, sequence: u32) {
        self.send(Command::Answered(sequence));
    }

    fn send(&self, command: Command) {
        // The task lasts as long as `self`.
        let _ = self.commands.send(command);
    }
}

impl Task {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut next_round = Instant::now();
        loop {
            let due = self.schedule.first().map(|&(due, _)| due.max(next_round));
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => self.obey(command, Instant::now()),
                    None => return,
                },
                () = tokio::time::sleep_until(due.unwrap_or(next_round).into()), if due.is_some() => {
                    next_round = Instant::now() + ROUND;
                    self.send_round(Instant::now());
                }
            }
        }
    }

    fn obey(&mut self, command: Command, now: Instant) {
        match command {
            Command::Watch(id, target, verdict) => {
                self.paths.insert(id, Path { target, due: now, unanswered: None, verdict });
                self.schedule.insert((now, id));
            }
            Command::Forget(id) => {
                let Some(path) = self.paths.remove(&id) else { return };
                self.schedule.remove(&(path.due, id));
                if let Some(probe) = path.unanswered {
                    self.awaited.remove(&probe.sequence);
                }
            }
            Command::Answered(sequence) => self.answered(sequence, now),
        }
    }

    fn send_round(&mut self, now: Instant) {
        let due = self.schedule.iter().take_while(|&&(due, _)| due <= now);
        for (_, id) in due.take(PROBES_A_ROUND).copied().collect::<Vec<_>>() {
            let Some(path) = self.paths.get_mut(&id) else { continue };
            let unanswered = path.unanswered.get_or_insert_with(|| {
                let sequence = loop {
                    self.counter = self.counter.wrapping_add(1);
                    let sequence = match path.target.protocol {
                        Protocol::Tcp => self.counter,
                        Protocol::Udp => u32::from(PROBE_PORT) << 16 | self.counter & 0xffff,
                    };
                    // A ping has only 16 bits, which a long-dead path may still be using.
                    if !self.awaited.contains_key(&sequence) || self.awaited.len() > 0xffff {
                        break sequence;
                    }
                };
                self.awaited.insert(sequence, id);
                Unanswered { sequence, since: now, sent: 0 }
            });
            let given_up = unanswered.sent >= path.target.fall.max(2)
                && now >= unanswered.since + path.target.timeout;
            if given_up && path.verdict.replace(false) != Some(false) {
                let _ = self.changes.send(PathChange { id, works: false });
            }
            send(&self.socket, &path.target, unanswered.sent, unanswered.sequence, false);
            unanswered.sent = unanswered.sent.saturating_add(1);
            let interval = path.target.interval;
            let wait = if path.verdict.is_none() { interval.min(FIRST_INTERVAL) } else { interval };
            self.reschedule(id, now + wait);
        }
    }

    fn answered(&mut self, sequence: u32, now: Instant) {
        let Some(id) = self.awaited.remove(&sequence) else { return };
        let Some(path) = self.paths.get_mut(&id) else { return };
        let sent = path.unanswered.take().map_or(0, |probe| probe.sent);
        if path.target.protocol == Protocol::Tcp {
            for attempt in 0..sent.min(PROBE_PORTS.into()) {
                send(&self.socket, &path.target, attempt, sequence.wrapping_add(1), true);
            }
        }
        if path.verdict.replace(true) != Some(true) {
            let _ = self.changes.send(PathChange { id, works: true });
            // Spread out the probes of backends that came up together.
            let share = f64::from(sequence.wrapping_mul(0x9e37_79b1)) / f64::from(u32::MAX);
            let due = now + path.target.interval.mul_f64(0.5 + share / 2.0);
            self.reschedule(id, due);
        }
    }

    fn reschedule(&mut self, id: ProbeId, due: Instant) {
        let Some(path) = self.paths.get_mut(&id) else { return };
        self.schedule.remove(&(std::mem::replace(&mut path.due, due), id));
        self.schedule.insert((due, id));
    }
}

/// A probe that cannot be sent counts as one that was not answered.
fn send(socket: &OwnedFd, target: &PathTarget, attempt: u32, sequence: u32, reset: bool) {
    // A backend that missed the reset of an earlier probe takes no other SYN from that port.
    let port = PROBE_PORT - (attempt % u32::from(PROBE_PORTS)) as u16;
    if let Some(frame) = frame(target, port, sequence, reset) {
        let _ = lb_kernel::send_frame(socket, target.egress.link, &frame);
    }
}
