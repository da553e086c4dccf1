//! NAT ports. A port is ours once its cell is: one compare-and-swap decides, on any CPU.

use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use lb_common::address::{Addr, Ports, Tuple};
use lb_common::backend::{Backend, path};
use lb_common::control::cause;
use lb_common::counters::Reason;
use lb_common::flow::{Record, Slot, Word, cell};
use lb_common::hash;
use lb_common::service::Role;
use lb_ebpf::machine::{Entries, GO_ON, STOP, Shared, item, nanoseconds, repeat};
use lb_ebpf::subprogram;

use crate::maps::{ADDRESSES, BACKENDS, CELLS, LOADS, PACE, RECORDS, ROLES, settings};
use crate::work::{DONE, FAILED, Work};
use crate::{flood, listener, table};

const FIRST_PORT: u32 = 1024;
const ATTEMPTS: u32 = 256;
/// Or every SYN to a backend with no port left would cost a long search.
const ATTEMPTS_AFTER_FAILURE: u32 = 16;
/// Ports are tried in order first, which leaves the longest time before one is used again.
const ATTEMPTS_IN_ORDER: u32 = 2;
const ATTEMPTS_BEFORE_RECYCLING_CLOSED: u32 = 8;

/// A cell and the other of its pair, read together.
#[derive(Clone, Copy)]
pub struct Pair {
    shared: Shared,
    seen: u64,
    shift: u32,
}

impl Pair {
    #[inline(always)]
    pub fn at(index: u32) -> Option<Self> {
        let shared = Shared::new(CELLS.entry(index >> 1)?);
        Some(Self { shared, seen: shared.load(), shift: (index & 1) * 32 })
    }

    #[inline(always)]
    pub fn own(self) -> u32 {
        (self.seen >> self.shift) as u32
    }

    #[inline(always)]
    pub fn other(self) -> u32 {
        (self.seen >> (self.shift ^ 32)) as u32
    }

    /// Fails if either cell has changed since it was read.
    #[inline(always)]
    pub fn set(self, value: u32) -> bool {
        self.shared.replace(self.seen, self.seen ^ u64::from(self.own() ^ value) << self.shift)
    }
}

#[inline(always)]
pub fn cell_of(reply: &Tuple, v4: bool) -> u32 {
    hash::nat_cell(reply, v4) & settings().cell_mask
}

#[inline(always)]
fn slot_in(value: u32) -> Option<Slot> {
    (value != 0 && value & cell::HOST == 0).then(|| Slot((value & cell::VALUE).wrapping_sub(1)))
}

/// The clock of the host's cells, in steps of about 69 s.
#[inline(always)]
pub fn host_clock() -> u32 {
    (nanoseconds() >> 36) as u32
}

#[inline(always)]
pub fn is_free(value: u32) -> bool {
    value == 0 || value & cell::HOST != 0 && value & cell::VALUE < host_clock()
}

#[inline(always)]
pub fn release(index: u32, slot: Slot) {
    if let Some(pair) = Pair::at(index)
        && slot_in(pair.own()) == Some(slot)
    {
        pair.shared.subtract(u64::from(pair.own()) << pair.shift);
    }
}

#[inline(always)]
pub fn backend_port(backend: &Backend, record: &Record) -> u16 {
    if backend.port != 0 { backend.port } else { record.ports.destination() }
}

/// The tuple that the backend sees.
#[inline(always)]
pub fn outbound(record: &Record, backend: &Backend, source: &Addr) -> Tuple {
    Tuple {
        source: *source,
        destination: backend.address,
        ports: Ports::new(record.nat_port, backend_port(backend, record)),
        protocol: record.protocol.into(),
    }
}

/// The tuple that the client sees.
#[inline(always)]
pub fn inbound(record: &Record, vip: &Addr) -> Tuple {
    Tuple {
        source: *vip,
        destination: record.client,
        ports: record.ports.reversed(),
        protocol: record.protocol.into(),
    }
}

pub struct Owner {
    pub slot: Slot,
    pub shared: Shared,
    pub word: Word,
    pub record: &'static mut Record,
}

/// The flow that the cell `value` names, if `reply`, sent to the address in slot `source`, is its.
#[inline(always)]
pub fn owner(value: u32, reply: &Tuple, source: u32) -> Option<Owner> {
    let slot = slot_in(value)?;
    let shared = table::word_at(slot)?;
    let word = Word(shared.load());
    let record = RECORDS.entry(slot.record())?;
    let backend = BACKENDS.entry(word.backend())?;
    let matches = word.has(Word::NAT)
        && backend.address == reply.source
        && Ports::new(backend_port(backend, record), record.nat_port) == reply.ports
        && u32::from(record.nat_source) == source
        && u32::from(record.protocol) == reply.protocol;
    matches.then_some(Owner { slot, shared, word, record })
}

subprogram! {
    /// Looks for the flow that `work.packet` is a reply of, and fills in `slot` and `word`.
    pub fn find as ports_find(work: &mut Work) -> u32 {
        let tuple = &work.packet.tuple;
        let Some(pair) = Pair::at(cell_of(tuple, tuple.is_v4())) else { return FAILED };
        let spilled = pair.other() & (cell::SPILLED | cell::HOST) == cell::SPILLED;
        (confirm(work, pair.own()) == DONE || spilled && confirm(work, pair.other()) == DONE).into()
    }
}

subprogram! {
    fn confirm as ports_confirm(work: &mut Work, value: u32) -> u32 {
        let Some(owner) = owner(value, &work.packet.tuple, work.address) else { return FAILED };
        (work.slot, work.word) = (owner.slot, owner.word);
        DONE
    }
}

subprogram! {
    /// Gives `work.record` a source, a port and a cell that leads to `work.slot`.
    pub fn allocate as ports_allocate(work: &mut Work) -> u32 {
        (work.search.found, work.search.score) = (FAILED, 0);
        work.search.flooded = flood::is_on().into();
        let Some(pace) = PACE.entry(0) else { return work.fail(Reason::Internal) };
        let bit = 1 << (work.backend & 63);
        let attempts = if pace.out_of_ports & bit == 0 { ATTEMPTS } else { ATTEMPTS_AFTER_FAILURE };
        repeat(attempts, |attempt| try_port(work, attempt));
        if work.search.found == FAILED && work.search.score != 0 {
            let victim = Word(work.search.best);
            if table::recycle(Slot(work.search.candidate), victim) == DONE
                && propose(work, work.search.start) == DONE
            {
                work.search.found = take(work);
            }
        }
        if work.search.found == FAILED {
            pace.out_of_ports |= bit;
            return work.fail(Reason::NoPort);
        }
        pace.out_of_ports &= !bit;
        DONE
    }
}

#[inline(always)]
fn try_port(work: &mut Work, attempt: u32) -> u32 {
    let Some(load) = LOADS.entry(work.backend) else { return STOP };
    let number = if attempt < ATTEMPTS_IN_ORDER {
        Shared::new(&mut load.port_cursor).fetch_add(1) as u32
    } else {
        // SAFETY: the helper takes no argument.
        unsafe { bpf_get_prandom_u32() }
    };
    if propose(work, number) == FAILED {
        return GO_ON;
    }
    if take(work) == DONE {
        work.search.found = DONE;
        return STOP;
    }
    let search = &mut work.search;
    if let Some(slot) = Pair::at(work.record.cell).and_then(|pair| slot_in(pair.own()))
        && let Some(word) = table::word_at(slot).map(|shared| Word(shared.load()))
        && table::expendability(word) > search.score
    {
        search.score = table::expendability(word);
        (search.candidate, search.best, search.start) = (slot.0, word.0, number);
    }
    let patience_over =
        attempt >= ATTEMPTS_BEFORE_RECYCLING_CLOSED && search.score >= table::CLOSED;
    if patience_over || search.flooded != 0 && search.score != 0 { STOP } else { GO_ON }
}

subprogram! {
    /// Puts the source and port that `number` stands for, and their cell, in `work.record`.
    fn propose as ports_propose(work: &mut Work, number: u32) -> u32 {
        let (settings, v4) = (settings(), work.packet.tuple.is_v4());
        let Some(backend) = BACKENDS.entry(work.backend) else { return FAILED };
        let listed = if v4 { &settings.nat_sources[1] } else { &settings.nat_sources[0] };
        let (source, number) = if backend.path != path::NAT {
            // A backend of a direct mode may hold the VIP itself, and would never answer it.
            (backend.source_slot, number)
        } else if let Some(turn) = number.checked_rem(listed.count) {
            let Some(source) = item(&listed.slots, turn) else { return FAILED };
            (*source, number / listed.count)
        } else if work.role.flags & Role::OWN_SOURCE != 0 {
            (work.address as u16, number)
        } else {
            (backend.source_slot, number)
        };
        let Some(role) = ROLES.entry(source.into()) else { return FAILED };
        let Some(port) = port_for(role, number) else { return FAILED };
        if listener::pool_at(role, work.packet.tuple.is_tcp(), port) != 0 {
            return FAILED;
        }
        (work.record.nat_source, work.record.nat_port) = (source, port);
        place(work)
    }
}

#[inline(always)]
fn port_for(role: &Role, number: u32) -> Option<u16> {
    let first = u32::from(settings().ephemeral_first).max(FIRST_PORT);
    let ephemeral = (u32::from(settings().ephemeral_last) + 1).saturating_sub(first);
    let skipped = if role.flags & Role::DEDICATED != 0 { 0 } else { ephemeral };
    let port = FIRST_PORT + number.checked_rem(0x10000 - FIRST_PORT - skipped)?;
    let port = if port >= first { port + skipped } else { port };
    (role.flags & Role::NAT_SOURCE != 0).then_some((port as u16).to_be())
}

/// Works out `work.record.cell`, and leaves the tuple of the flow's replies in `work.out`.
#[inline(always)]
fn place(work: &mut Work) -> u32 {
    let Some(backend) = BACKENDS.entry(work.backend) else { return FAILED };
    let Some(source) = ADDRESSES.entry(work.record.nat_source.into()) else { return FAILED };
    work.out = outbound(&work.record, backend, source).reversed();
    work.record.cell = cell_of(&work.out, work.out.is_v4());
    DONE
}

#[inline(always)]
fn take(work: &Work) -> u32 {
    let Some(pair) = Pair::at(work.record.cell) else { return FAILED };
    // A flow spilled into the other cell may have this very tuple.
    let spilled = pair.other() & (cell::SPILLED | cell::HOST) == cell::SPILLED;
    (is_free(pair.own()) && !spilled && pair.set(work.slot.0 + 1)).into()
}

subprogram! {
    /// Takes the cell for the source and port that another balancer chose.
    pub fn adopt as ports_adopt(work: &mut Work) -> u32 {
        place(work);
        let home = work.record.cell;
        if make_way(work, home) == FAILED || make_way(work, home ^ 1) == FAILED {
            return work.fail(Reason::NoPort);
        }
        for (index, mark) in [(home, 0), (home ^ 1, cell::SPILLED)] {
            if let Some(pair) = Pair::at(index)
                && slot_in(pair.own()).is_none()
                && pair.set((work.slot.0 + 1) | mark)
            {
                work.record.cell = index;
                return DONE;
            }
        }
        work.fail(Reason::NoPort)
    }
}

subprogram! {
    /// Removes a stale flow that has the tuple in `work.out`, and fails if a live one has it.
    fn make_way as ports_make_way(work: &mut Work, index: u32) -> u32 {
        let Some(pair) = Pair::at(index) else { return FAILED };
        match owner(pair.own(), &work.out, work.record.nat_source.into()) {
            None => DONE,
            Some(Owner { slot, word, .. }) if word.has(Word::COPY) || table::expendability(word) != 0 => {
                table::remove(slot.0, word.0, cause::PEER.into())
            }
            Some(_) => FAILED,
        }
    }
}
