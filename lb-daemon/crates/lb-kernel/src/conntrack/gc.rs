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
use bytemuck::Zeroable;
use lb_common::backend::flag;
use lb_common::control::{Command, Event, cause, event, operation, option};
use lb_common::counters::Counter;
use lb_common::flow::{SLOW_STEP, State, Word};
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
                0
            } else {
                option::ORPHANS
            };
            let now = Instant::now();
            if now >= next {
                // After a stall, flows are not aged in a burst that gives them no time to speak.
                next = (next + SECOND).max(now + SECOND / 2);
                seconds = seconds.wrapping_add(1);
                options |= option::AGE
                    | if seconds.is_multiple_of(SLOW_STEP) { option::AGE_SLOWLY } else { 0 };
                let lost = lost_events(&self.table);
                if std::mem::replace(&mut self.lost, lost) != lost {
                    self.feed.lost();
                }
            }
            if (self.requests.sweep.swap(false, Ordering::Relaxed) || options != 0)
                && self.sweep(options).is_ok()
            {
                self.requests.orphans_done.store(orphans, Ordering::Relaxed);
            }
        }
        self.drain();
    }

    fn sweep(&mut self, options: u32) -> std::io::Result<()> {
        for first in (0..self.table.maps.index.entries()).step_by(BUCKETS_A_RUN as usize) {
            let mut command = Command {
                operation: operation::SWEEP,
                options,
                first,
                count: BUCKETS_A_RUN,
                ..Command::zeroed()
            };
            self.table.lock().run(&mut command)?;
            self.drain();
        }
        Ok(())
    }

    fn drain(&mut self) {
        // Bounded, so that a flood of events cannot stop the sweep.
        for _ in 0..16384 {
            let Some(item) = self.events.next() else { return };
            let Ok(event) = bytemuck::try_pod_read_unaligned::<Event>(&item) else { continue };
            drop(item);
            let notice = match event.kind {
                event::PATH_MTU => {
                    Notice::PathMtu { backend: event.record.client.into(), mtu: event.value }
                }
                event::PROBE_ANSWERED => Notice::ProbeAnswered { sequence: event.value },
                _ => {
                    self.flow_changed(&event);
                    continue;
                }
            };
            // Both kinds come again if they are lost.
            let _ = self.notices.try_send(notice);
        }
    }

    fn flow_changed(&self, event: &Event) {
        let (before, after) = (event.word.state(), State::from_bits(event.state.into()));
        let inner = self.table.lock();
        let word = Word(event.word.0 & !Word::COPY).with_state(after);
        let Some(mut entry) = inner.entry(word.with_age(0), event.record) else { return };
        entry.vip.set_ip(event.vip.into());
        if let Some(source) = &mut entry.nat_source {
            source.set_ip(event.nat_source.into());
        }
        let logs = inner
            .ledger
            .backends
            .get(&(word.backend() as u16))
            .is_some_and(|backend| backend.record.flags & flag::LOG_CONNECTIONS != 0);
        let ended = before.is_open() && !after.is_open();
        let names = (logs && ended && event.cause != cause::PEER).then(|| inner.names(&entry));
        drop(inner);
        let given_up = matches!(event.cause, cause::EXPIRED | cause::CUT);
        match entry.shared() {
            Some((flow, _)) => self.feed.opened(flow),
            None if before.is_shared() && ended && given_up => self.feed.dropped(entry.key()),
            None if before.is_shared() => self.feed.closed(entry.key()),
            None => {}
        }
        if event.cause == cause::CUT && before.is_shared() && entry.protocol == Protocol::Tcp {
            self.table.nudger.nudge(entry.vip, entry.client, 0);
        }
        if let Some((service, backend)) = names {
            log_connection(&service, &backend, &entry, ending(before, event.cause, entry.protocol));
        }
    }
}

fn ending(before: State, cause: u8, protocol: Protocol) -> &'static str {
    match cause {
        cause::CLIENT_RESET => "client_reset",
        cause::BACKEND_RESET if before == State::HalfOpen => "refused",
        cause::BACKEND_RESET => "backend_reset",
        cause::EXPIRED if before == State::HalfOpen && protocol == Protocol::Tcp => {
            "handshake_timeout"
        }
        cause::EXPIRED => "idle_timeout",
        cause::RECYCLED => "recycled",
        cause::CUT => "cut",
        cause::REPLACED => "replaced",
        cause::REDISPATCHED => "redispatched",
        _ if before == State::BackendClosed => "backend_closed",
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
