//! The flow table as the daemon's threads see it. Changes go through the control program.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::Contiguous;
use lb_common::address::Tuple;
use lb_common::command::{COMMAND_OFFSET, Command, CommandOutcome, Operation};
use lb_common::conntrack::{ConntrackEntry, IndexEntry, IndexFlags, Slot, TICK_NANOS};
use lb_common::{TCP, UDP};
use nix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use super::ack_probe::Nudger;
use crate::id_allocator::Ledger;
use crate::pins::StateMaps;
use crate::sys;
use crate::writes::Writes;
use lb_core::model::{Config, Protocol};

pub struct Table {
    pub maps: StateMaps,
    pub writes: Writes,
    pub(crate) nudger: Nudger,
    /// Rung when sync has added a backend, whose next hop must then be found.
    pub needs_ways: Notify,
    inner: Mutex<Inner>,
}

pub struct Inner {
    pub ledger: Ledger,
    /// The loaded control program, and the configuration that it was loaded for.
    pub loaded: Option<(Arc<OwnedFd>, Arc<Config>)>,
}

/// A flow with its ids and slots looked up.
#[derive(Clone, Debug)]
pub struct Entry {
    pub word: IndexEntry,
    pub record: ConntrackEntry,
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub vip: SocketAddr,
    pub backend: SocketAddr,
    pub nat_source: Option<SocketAddr>,
}

/// The clock of `ConntrackEntry::started`.
pub fn ticks() -> u32 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Duration::from);
    (now.as_nanos() / u128::from(TICK_NANOS)) as u32
}

pub fn command(
    operation: Operation,
    protocol: Protocol,
    client: SocketAddr,
    vip: SocketAddr,
) -> Command {
    let protocol = if protocol == Protocol::Tcp { TCP } else { UDP };
    let mut command = Command::new(operation);
    command.tuple = Tuple::new(protocol, client, vip);
    command
}

impl Entry {
    /// Since the flow began.
    pub fn age(&self) -> Duration {
        // A flow that began after the clock was read would otherwise seem ancient.
        let elapsed = ticks().wrapping_sub(self.record.started);
        Duration::from_nanos(if elapsed > u32::MAX - 100 {
            0
        } else {
            u64::from(elapsed) * TICK_NANOS
        })
    }
}

impl Inner {
    /// Runs a command, again if a packet got in its way.
    pub fn run(&self, command: &mut Command) -> io::Result<CommandOutcome> {
        const START: usize = COMMAND_OFFSET as usize;
        let (program, _) =
            self.loaded.as_ref().ok_or_else(|| io::Error::other("the datapath is not loaded"))?;
        for _ in 0..8 {
            let mut frame = [0; START + size_of::<Command>()];
            frame[START..].copy_from_slice(bytemuck::bytes_of(command));
            match CommandOutcome::from_integer(sys::run_program(program.as_fd(), &mut frame)?) {
                Some(CommandOutcome::Raced) => {}
                None => break,
                Some(outcome) => {
                    *command = bytemuck::pod_read_unaligned(&frame[START..]);
                    return Ok(outcome);
                }
            }
        }
        Err(io::Error::other("the control program could not carry out a command"))
    }

    pub fn entry(&self, word: IndexEntry, record: ConntrackEntry) -> Option<Entry> {
        let backend = self.ledger.backends.get(&(word.backend() as u16))?.key;
        let at = |slot, port| SocketAddr::new(self.ledger.address_at(slot), u16::from_be(port));
        let vip = at(record.vip, record.ports.destination());
        Some(Entry {
            word,
            record,
            protocol: if record.protocol == TCP { Protocol::Tcp } else { Protocol::Udp },
            client: SocketAddr::new(record.client.into(), u16::from_be(record.ports.source())),
            vip,
            backend: SocketAddr::new(backend.address, backend.port.unwrap_or(vip.port())),
            nat_source: word.has(IndexFlags::NAT).then(|| at(record.nat_source, record.nat_port)),
        })
    }

    /// The names of a flow's service and backend.
    pub fn names(&self, entry: &Entry) -> (String, String) {
        let known = self
            .ledger
            .backends
            .get(&(entry.word.backend() as u16))
            .and_then(|backend| backend.names.clone());
        known.unwrap_or_else(|| {
            let service = self
                .loaded
                .as_ref()
                .and_then(|(_, config)| config.service_at(entry.protocol, entry.vip));
            (
                service.map(|service| service.name.clone()).unwrap_or_default(),
                entry.backend.ip().to_string(),
            )
        })
    }
}

impl Table {
    pub(crate) fn new(maps: StateMaps, ledger: Ledger, nudger: Nudger) -> Self {
        Self {
            maps,
            nudger,
            writes: Writes::default(),
            needs_ways: Notify::new(),
            inner: Mutex::new(Inner { ledger, loaded: None }),
        }
    }

    /// Also keeps two threads from running the control program at once on one CPU's scratch space.
    pub fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Visits every flow whose word is `wanted`. No lock is held during a visit.
    pub fn each(
        &self,
        wanted: impl Fn(IndexEntry) -> bool,
        mut visit: impl FnMut(Entry),
    ) -> io::Result<()> {
        const BATCH: u32 = 256;
        for first in (0..self.maps.index.entries()).step_by(BATCH as usize) {
            let words = || -> io::Result<Vec<(Slot, IndexEntry)>> {
                let buckets = (first..)
                    .zip(self.maps.index.range(first, BATCH)?)
                    .filter(|(_, bucket)| bucket.entries != [0; 7]);
                let all = buckets.flat_map(|(index, bucket)| {
                    (0..)
                        .zip(bucket.entries)
                        .map(move |(way, word)| (Slot::new(index, way), IndexEntry(word)))
                });
                Ok(all.filter(|&(_, word)| word.holds_flow() && wanted(word)).collect())
            };
            let before = words()?;
            if before.is_empty() {
                continue;
            }
            let records = before
                .iter()
                .map(|(slot, _)| self.maps.records.get(&slot.entry_key()))
                .collect::<io::Result<Vec<_>>>()?;
            // A slot may have passed to another flow while its record was read.
            let after = words()?;
            let entries: Vec<_> = {
                let inner = self.lock();
                let unchanged = |((slot, old), record): ((Slot, IndexEntry), ConntrackEntry)| {
                    let (_, word) =
                        after[after.binary_search_by_key(&slot.0, |(slot, _)| slot.0).ok()?];
                    inner
                        .entry(word, record)
                        .filter(|_| word.has_tag_of(old.0) && word.backend() == old.backend())
                };
                before.into_iter().zip(records).filter_map(unchanged).collect()
            };
            entries.into_iter().for_each(&mut visit);
        }
        Ok(())
    }
}
