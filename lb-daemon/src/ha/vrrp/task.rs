//! Runs one group's machine against its socket and the clock.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::commands::Trackers;
use super::machine::{Inheritance, Machine, Settings, Transmit};
use super::packet::{self, Advert, Reject};
use super::socket::{Attachment, VrrpSocket};
use crate::ha::datagram::Receiver;
use crate::ha::{Shutdown, publish};
use lb_core::model::VrrpGroup;
use lb_core::status::VrrpStatus;

/// The longest sleep, which is also how often a socket that failed to open is tried again.
const IDLE: Duration = Duration::from_secs(1);
/// How long a sender of rejected adverts stays in the status after its last one.
const COMPLAINT_LIFE: Duration = Duration::from_secs(15);
const MAX_COMPLAINTS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Orders {
    pub group: VrrpGroup,
    /// Or why the interface cannot be used.
    pub attachment: Result<Attachment, String>,
    pub fault: Option<String>,
    pub waiting: bool,
    pub settle: Duration,
    pub leave: Option<Shutdown>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub status: VrrpStatus,
    pub holds: bool,
    pub is_master: bool,
    pub contests: u64,
    pub problems: Vec<String>,
}

struct Task {
    orders: Orders,
    machine: Machine,
    socket: Option<VrrpSocket>,
    rejected: BTreeMap<String, u64>,
    complaints: BTreeMap<IpAddr, (Reject, Instant)>,
    send_error: Option<String>,
}

/// Returns how long the backups will wait, if it ends as a master that is restarting.
pub async fn run(
    mut orders: watch::Receiver<Orders>,
    inheritance: Inheritance,
    standing: watch::Sender<Option<Standing>>,
    role_changed: Arc<Notify>,
) -> Option<Duration> {
    let tracked = Arc::new(Notify::new());
    let first = orders.borrow_and_update().clone();
    if first.leave.is_some() {
        orders.mark_changed();
    }
    let mut trackers = Trackers::start(&first.group.track, &tracked);
    let mut socket = None;
    let machine =
        Machine::new(settings(&first, &trackers, &mut socket), inheritance, Instant::now());
    let mut task = Task {
        orders: first,
        machine,
        socket,
        rejected: BTreeMap::new(),
        complaints: BTreeMap::new(),
        send_error: None,
    };
    let mut last_role = None;
    loop {
        task.receive();
        task.machine.handle_timeout(Instant::now());
        task.transmit();
        if task.machine.is_gone() {
            return None;
        }
        let latest = task.standing();
        // Counters alone do not wake the VIP manager, or a flood of bad packets would keep it busy.
        let status = VrrpStatus { rejected: BTreeMap::new(), ..latest.status.clone() };
        let role = Some(Standing { status, ..latest.clone() });
        publish(&standing, Some(latest));
        if role != last_role {
            last_role = role;
            role_changed.notify_one();
        }

        let idle = Instant::now() + IDLE;
        tokio::select! {
            () = Receiver::readable(task.socket.as_ref().map(|socket| &socket.receiver)) => tokio::task::yield_now().await,
            () = tokio::time::sleep_until(task.machine.deadline().map_or(idle, |due| due.min(idle)).into()) => {}
            () = tracked.notified() => {}
            changed = orders.changed() => {
                changed.ok()?;
                task.orders = orders.borrow_and_update().clone();
                match task.orders.leave {
                    Some(Shutdown::Restart) => return task.restart().await,
                    Some(Shutdown::Stop) => task.machine.stop(Instant::now()),
                    None if trackers.tracks != task.orders.group.track => {
                        trackers = Trackers::start(&task.orders.group.track, &tracked);
                    }
                    None => {}
                }
            }
        }
        task.machine.configure(settings(&task.orders, &trackers, &mut task.socket), Instant::now());
        task.transmit();
    }
}

/// Also brings the socket into line with the orders.
fn settings(orders: &Orders, trackers: &Trackers, socket: &mut Option<VrrpSocket>) -> Settings {
    let attached = orders.attachment.clone().and_then(|attachment| {
        if socket.as_ref().is_none_or(|socket| socket.attachment != attachment) {
            *socket = Some(
                VrrpSocket::open(attachment)
                    .map_err(|error| format!("cannot open a VRRP socket: {error}"))?,
            );
        }
        Ok(())
    });
    if attached.is_err() {
        *socket = None;
    }
    let (group, tracked) = (&orders.group, trackers.effect(orders.group.priority));
    Settings {
        version: group.version,
        priority: tracked.priority,
        preempt: group.preempt,
        settle: orders.settle,
        interval: group.interval,
        source: socket
            .as_ref()
            .map_or(Ipv4Addr::UNSPECIFIED.into(), |socket| socket.attachment.source),
        fault: attached.err().or(orders.fault.clone()).or(tracked.fault),
        waiting: orders.waiting || tracked.pending,
    }
}

impl Task {
    fn receive(&mut self) {
        let (Some(socket), now) = (&self.socket, Instant::now()) else { return };
        self.complaints.retain(|_, (_, heard)| now < *heard + COMPLAINT_LIFE);
        socket.drain(|bytes, envelope| match packet::accept(&self.orders.group, bytes, envelope) {
            Ok(None) => {}
            Ok(Some(advert)) => {
                self.complaints.remove(&envelope.source);
                self.machine.handle_advert(envelope.source, advert.priority, advert.interval, now);
            }
            Err(reject) => {
                *self.rejected.entry(reject.word().into()).or_default() += 1;
                let room = self.complaints.len() < MAX_COMPLAINTS
                    || self.complaints.contains_key(&envelope.source);
                if reject.advice().is_some() && room {
                    self.complaints.insert(envelope.source, (reject, now));
                }
            }
        });
    }

    fn transmit(&mut self) {
        if let Some(transmit) = self.machine.poll_transmit() {
            self.send(transmit);
        } else if !self.machine.holds() {
            self.send_error = None;
        }
    }

    fn send(&mut self, transmit: Transmit) {
        let (Some(socket), group) = (&self.socket, &self.orders.group) else { return };
        let sent =
            socket.send(&Advert::of(group, transmit.priority, transmit.interval), &group.peers);
        self.send_error = sent.err().map(|error| format!("cannot send adverts: {error}"));
    }

    async fn restart(mut self) -> Option<Duration> {
        let wait = self.machine.restart()?;
        let last = self.machine.poll_transmit()?;
        // A backup that misses this advert takes over while the VIPs are still here.
        for _ in 0..3 {
            self.send(last);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Some(wait)
    }

    fn standing(&self) -> Standing {
        let VrrpGroup { id, interface, .. } = &self.orders.group;
        let (state, reason) = self.machine.describe();
        let complaints = self
            .complaints
            .iter()
            .filter_map(|(from, (reject, _))| Some(format!("{from} {}", reject.advice()?)));
        let problems = complaints.chain(self.send_error.clone());
        let clashes = self.complaints.iter().filter(|(_, (reject, _))| *reject == Reject::Clash);
        Standing {
            status: VrrpStatus {
                id: *id,
                interface: interface.clone(),
                state: state.into(),
                reason,
                priority: self.machine.priority(),
                master: self.machine.master(),
                transitions: self.machine.transitions(),
                clashes: clashes.map(|(from, _)| *from).collect(),
                rejected: self.rejected.clone(),
            },
            holds: self.machine.holds(),
            is_master: self.machine.is_master(),
            contests: self.machine.contests(),
            problems: problems
                .map(|problem| format!("VRRP group {id} on {interface}: {problem}"))
                .collect(),
        }
    }
}
