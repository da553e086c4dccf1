//! The thread that sweeps the flow table and passes on the programs' events.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use lb_common::backend::BackendFlags;
use lb_common::command::{Command, CommandFlags, Operation};
use lb_common::conntrack::{ConnectionState, IndexFlags, SLOW_STEP};
use lb_common::counters::Counter;
use lb_common::event::{Cause, DatapathEvent, EventKind};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc;

use super::table::{Entry, Table};
use lb_core::flow::FlowEvents;
use lb_core::model::Protocol;

const SECOND: Duration = Duration::from_secs(1);
/// How soon the thread notices a request, or that it must stop.
const NAP_MILLISECONDS: u8 = 100;
/// The control program runs with interrupts' bottom halves off, so each run is short. It is also
/// few enough flows for their events to fit the ring.
const BUCKETS_A_RUN: u32 = 1024;

/// What the programs tell the controller.
#[derive(Debug)]
pub enum Notice {
    PathMtu { backend: IpAddr, mtu: u32 },
    ProbeAnswered { sequence: u32 },
}

#[derive(Default)]
struct Requests {
    stop: AtomicBool,
    sweep: AtomicBool,
    /// Sweeps for orphans that have been asked for, and that are done.
    orphans_asked: AtomicU32,
    orphans_done: AtomicU32,
}

pub struct Keeper {
    requests: Arc<Requests>,
    thread: Option<JoinHandle<()>>,
}

struct Thread {
    table: Arc<Table>,
    events: RingBuf<MapData>,
    requests: Arc<Requests>,
    feed: Box<dyn FlowEvents>,
    notices: mpsc::Sender<Notice>,
    lost: u64,
}

impl Keeper {
    pub fn start(
        table: Arc<Table>,
        ring: &Path,
        feed: Box<dyn FlowEvents>,
    ) -> Result<(Self, mpsc::Receiver<Notice>)> {
        let events = RingBuf::try_from(Map::RingBuf(MapData::from_pin(ring)?))
            .context("cannot read the datapath's events")?;
        let (notices, receiver) = mpsc::channel(4096);
        let requests = Arc::<Requests>::default();
        let lost = lost_events(&table);
        let thread = Thread { table, events, requests: requests.clone(), feed, notices, lost };
        let thread = std::thread::Builder::new().name("flows".into()).spawn(|| thread.run())?;
        Ok((Self { requests, thread: Some(thread) }, receiver))
    }

    /// Removes the flows of backends marked `CUT` without waiting for the next second.
    pub fn sweep_soon(&self) {
        self.requests.sweep.store(true, Ordering::Relaxed);
    }

    pub fn remove_orphans(&self) {
        self.requests.orphans_asked.fetch_add(1, Ordering::Relaxed);
    }

    pub fn orphans_are_gone(&self) -> bool {
        self.requests.orphans_done.load(Ordering::Relaxed)
            == self.requests.orphans_asked.load(Ordering::Relaxed)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.requests.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn lost_events(table: &Table) -> u64 {
    table.maps.counters.range(Counter::EventsLost.index(), 1).unwrap_or_default().into_iter().sum()
}

impl Thread {
    fn run(mut self) {
        let (mut next, mut seconds) = (Instant::now() + SECOND, 0_u32);
        while !self.requests.stop.load(Ordering::Relaxed) {
            let _ = poll(
                &mut [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)],
                PollTimeout::from(NAP_MILLISECONDS),
            );
            self.drain();
            let orphans = self.requests.orphans_asked.load(Ordering::Relaxed);
            let mut options = if orphans == self.requests.orphans_done.load(Ordering::Relaxed) {
                CommandFlags::empty()
            } else {
                CommandFlags::ORPHANS
            };
            let now = Instant::now();
            if now >= next {
                // After a stall, flows are not aged in a burst that gives them no time to speak.
                next = (next + SECOND).max(now + SECOND / 2);
                seconds = seconds.wrapping_add(1);
                options |= CommandFlags::AGE
                    | if seconds.is_multiple_of(SLOW_STEP) {
                        CommandFlags::AGE_SLOWLY
                    } else {
                        CommandFlags::empty()
                    };
                let lost = lost_events(&self.table);
                if std::mem::replace(&mut self.lost, lost) != lost {
                    self.feed.lost();
                }
            }
            if (self.requests.sweep.swap(false, Ordering::Relaxed) || !options.is_empty())
                && self.sweep(options).is_ok()
            {
                self.requests.orphans_done.store(orphans, Ordering::Relaxed);
            }
        }
        self.drain();
    }

    fn sweep(&mut self, options: CommandFlags) -> std::io::Result<()> {
        for first in (0..self.table.maps.index.entries()).step_by(BUCKETS_A_RUN as usize) {
            let mut command = Command::new(Operation::Sweep);
            (command.flags, command.first, command.count) = (options, first, BUCKETS_A_RUN);
            self.table.lock().run(&mut command)?;
            self.drain();
        }
        Ok(())
    }

    fn drain(&mut self) {
        // Bounded, so that a flood of events cannot stop the sweep.
        for _ in 0..16384 {
            let Some(item) = self.events.next() else { return };
            let Ok(event) = bytemuck::try_pod_read_unaligned::<DatapathEvent>(&item) else {
                continue;
            };
            drop(item);
            let notice = match event.kind() {
                Some(EventKind::PathMtu) => {
                    Notice::PathMtu { backend: event.entry.client.into(), mtu: event.value }
                }
                Some(EventKind::ProbeAnswered) => Notice::ProbeAnswered { sequence: event.value },
                None => continue,
                Some(EventKind::FlowChanged) => {
                    self.flow_changed(&event);
                    continue;
                }
            };
            // Both kinds come again if they are lost.
            let _ = self.notices.try_send(notice);
        }
    }

    fn flow_changed(&self, event: &DatapathEvent) {
        let Some(cause) = event.cause() else { return };
        let (before, after) =
            (event.index_entry.state(), ConnectionState::from_bits(event.state.into()));
        let inner = self.table.lock();
        let word = event.index_entry.without(IndexFlags::REPLICA).with_state(after);
        let Some(mut entry) = inner.entry(word.with_age(0), event.entry) else { return };
        entry.vip.set_ip(event.vip.into());
        if let Some(source) = &mut entry.nat_source {
            source.set_ip(event.nat_source.into());
        }
        let logs =
            inner.ledger.backends.get(&(word.backend() as u16)).is_some_and(|backend| {
                backend.record.flags.contains(BackendFlags::LOG_CONNECTIONS)
            });
        let ended = before.is_open() && !after.is_open();
        let names = (logs && ended && cause != Cause::Peer).then(|| inner.names(&entry));
        drop(inner);
        let given_up = matches!(cause, Cause::Expired | Cause::Killed);
        match entry.shared() {
            Some((flow, _)) => self.feed.opened(flow),
            None if before.is_shared() && ended && given_up => self.feed.dropped(entry.key()),
            None if before.is_shared() => self.feed.closed(entry.key()),
            None => {}
        }
        if cause == Cause::Killed && before.is_shared() && entry.protocol == Protocol::Tcp {
            self.table.nudger.nudge(entry.vip, entry.client, 0);
        }
        if let Some((service, backend)) = names {
            log_connection(&service, &backend, &entry, ending(before, cause, entry.protocol));
        }
    }
}

fn ending(before: ConnectionState, cause: Cause, protocol: Protocol) -> &'static str {
    match cause {
        Cause::ClientReset => "client_reset",
        Cause::BackendReset if before == ConnectionState::HalfOpen => "refused",
        Cause::BackendReset => "backend_reset",
        Cause::Expired if before == ConnectionState::HalfOpen && protocol == Protocol::Tcp => {
            "handshake_timeout"
        }
        Cause::Expired => "idle_timeout",
        Cause::Recycled => "recycled",
        Cause::Killed => "cut",
        Cause::Replaced => "replaced",
        Cause::Redispatched => "redispatched",
        _ if before == ConnectionState::BackendClosed => "backend_closed",
        _ => "client_closed",
    }
}

fn log_connection(service: &str, backend: &str, entry: &Entry, ended: &str) {
    tracing::info!(
        target: "connection",
        service,
        protocol = %entry.protocol,
        client = %entry.client,
        vip = %entry.vip,
        backend,
        backend_address = %entry.backend,
        duration_ms = entry.age().as_millis() as u64,
        ended,
        "connection"
    );
}
