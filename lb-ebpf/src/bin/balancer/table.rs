//! Finding, claiming and freeing slots of the flow table.

use lb_common::backend::Load;
use lb_common::control::cause;
use lb_common::counters::{Counter, Reason};
use lb_common::flow::{REACH, Slot, State, WAYS, Word, preferred_way};
use lb_common::hash;
use lb_ebpf::machine::{Entries, GO_ON, STOP, Shared, opaque, prefetch, repeat};
use lb_ebpf::subprogram;

use crate::maps::{INDEX, LOADS, RECORDS, settings};
use crate::work::{DONE, FAILED, Work};
use crate::{flood, ports, report};

#[inline(always)]
pub fn word_at(slot: Slot) -> Option<Shared> {
    let way = opaque(slot.way().into()) as usize;
    INDEX.entry(slot.bucket())?.words.get_mut(way).map(Shared::new)
}

#[inline(always)]
fn bucket_from(start: u32, distance: u32) -> u32 {
    start.wrapping_add(distance) & settings().bucket_mask
}

/// Reads the bucket and the likeliest record for `hash` at once, so that their cache misses overlap.
#[inline(always)]
pub fn fetch(hash: u64) {
    let slot = Slot::new(bucket_from(hash as u32, 0), preferred_way(hash));
    if let (Some(bucket), Some(record)) = (INDEX.entry(slot.bucket()), RECORDS.entry(slot.record()))
    {
        prefetch(&bucket.overflow);
        // A record lies across two cache lines more often than not.
        prefetch(&record.client.high);
        prefetch(&record.distance);
    }
}

subprogram! {
    /// Looks for the flow of `work.packet`, and fills in `hash`, and `slot` and `word` if found.
    pub fn find as table_find(work: &mut Work) -> u32 {
        let tuple = &work.packet.tuple;
        work.hash = hash::table(tuple, tuple.is_v4(), &settings().secret);
        (work.twin, work.search.found) = (0, FAILED);
        repeat(REACH, |distance| find_in(work, distance));
        work.search.found
    }
}

#[inline(always)]
fn find_in(work: &mut Work, distance: u32) -> u32 {
    let index = bucket_from(work.hash as u32, distance);
    let Some(bucket) = INDEX.entry(index) else { return STOP };
    for way in 0..WAYS {
        let word = Word(Shared::new(&mut bucket.words[way as usize]).load());
        if word.has_tag_of(work.hash) && confirm(work, Slot::new(index, way).0, word.0) == DONE {
            return STOP;
        }
    }
    if bucket.overflow == 0 { STOP } else { GO_ON }
}

subprogram! {
    fn confirm as table_confirm(work: &mut Work, slot: u32, word: u64) -> u32 {
        let (tuple, slot, word) = (&work.packet.tuple, Slot(slot), Word(word));
        let Some(record) = RECORDS.entry(slot.record()).filter(|_| word.holds_flow()) else {
            return FAILED;
        };
        if record.client == tuple.source
            && record.ports == tuple.ports
            && u32::from(record.vip) == work.address
            && u32::from(record.protocol) == tuple.protocol
        {
            (work.slot, work.word, work.search.found) = (slot, word, DONE);
            return DONE;
        }
        work.twin = slot.0 + 1;
        FAILED
    }
}

/// The worth of a closed flow to [`expendability`]; every half-open one is below it.
pub const CLOSED: u64 = 1 << 16;

/// How readily a flow gives way to a new one; 0 for never.
#[inline(always)]
pub fn expendability(word: Word) -> u64 {
    let age = u64::from(word.age());
    match word.state() {
        State::HalfOpen => 1 + age,
        State::Closed => CLOSED + age,
        // A half-closed download keeps its age at 0 or 1.
        State::Leaving if age >= 2 && !word.has(Word::COPY) => CLOSED + age,
        _ => 0,
    }
}

subprogram! {
    /// Takes a slot for the flow that `find` did not find, and leaves it busy in `work.slot`.
    pub fn claim as table_claim(work: &mut Work) -> u32 {
        (work.search.found, work.search.score) = (FAILED, 0);
        work.search.flooded = flood::is_on().into();
        repeat(REACH, |distance| claim_in(work, distance));
        if work.search.found == FAILED {
            let (slot, word) = (Slot(work.search.candidate), work.search.best);
            if work.search.score == 0 || recycle(slot, Word(word)) == FAILED || !take(slot) {
                return work.fail(Reason::TableFull);
            }
            work.slot = slot;
        }
        let home = bucket_from(work.hash as u32, 0);
        let distance = work.slot.bucket().wrapping_sub(home) & settings().bucket_mask;
        work.record.distance = distance as u8;
        count_overflow(work.slot.0, distance, 1);
        if let Some(twin) = work.twin.checked_sub(1) {
            mark_ambiguous(twin);
        }
        DONE
    }
}

#[inline(always)]
fn take(slot: Slot) -> bool {
    word_at(slot).is_some_and(|word| word.replace(Word::EMPTY.0, Word::BUSY.0))
}

#[inline(always)]
fn claim_in(work: &mut Work, distance: u32) -> u32 {
    let index = bucket_from(work.hash as u32, distance);
    for turn in 0..WAYS {
        let way = (preferred_way(work.hash) + turn) % WAYS;
        if consider(work, Slot::new(index, way).0) == DONE {
            return STOP;
        }
    }
    // A flood that overflowed would make every search longer.
    if work.search.flooded != 0 && work.search.score != 0 { STOP } else { GO_ON }
}

subprogram! {
    fn consider as table_consider(work: &mut Work, slot: u32) -> u32 {
        let Some(shared) = word_at(Slot(slot)) else { return FAILED };
        let word = Word(shared.load());
        if word == Word::EMPTY && shared.replace(word.0, Word::BUSY.0) {
            (work.slot, work.search.found) = (Slot(slot), DONE);
            return DONE;
        }
        let score = expendability(word);
        if score > work.search.score {
            (work.search.score, work.search.candidate, work.search.best) = (score, slot, word.0);
        }
        FAILED
    }
}

subprogram! {
    /// Adds `change` to the overflow count of the `distance` buckets before `slot`.
    fn count_overflow as table_count_overflow(slot: u32, distance: u32, change: u64) -> u32 {
        for back in 1..REACH {
            if opaque(back.into()) > distance.into() {
                break;
            }
            if let Some(bucket) = INDEX.entry(bucket_from(Slot(slot).bucket(), back.wrapping_neg())) {
                Shared::new(&mut bucket.overflow).fetch_add(change);
            }
        }
        DONE
    }
}

/// How often to repeat a compare-and-swap that another CPU beat.
pub const RETRIES: u32 = 4;

#[inline(always)]
fn mark_ambiguous(slot: u32) {
    let Some(shared) = word_at(Slot(slot)) else { return };
    for _ in 0..RETRIES {
        let word = Word(shared.load());
        if !word.holds_flow() || shared.replace(word.0, word.0 | Word::AMBIGUOUS) {
            return;
        }
    }
}

/// Empties a slot that this CPU holds busy.
#[inline(always)]
pub fn release(slot: Slot, distance: u8) {
    count_overflow(slot.0, distance.into(), u64::MAX);
    if let Some(word) = word_at(slot) {
        word.replace(Word::BUSY.0, Word::EMPTY.0);
    }
}

#[inline(always)]
pub fn recycle(slot: Slot, word: Word) -> u32 {
    report::count(Counter::Recycled);
    remove(slot.0, word.0, cause::RECYCLED.into())
}

/// Removes a flow, and says whether it is gone, which the sweep may have seen to first.
#[inline(always)]
pub fn evict(slot: Slot, word: Word, cause: u8) -> bool {
    remove(slot.0, word.0, cause.into()) == DONE
        || word_at(slot).is_some_and(|shared| !Word(shared.load()).has_tag_of(word.0))
}

/// What a flow in `state` adds to its backend's `Load::counts`.
#[inline(always)]
pub fn weight_of(state: State) -> u64 {
    Load::ENTRY + if state.is_open() { Load::OPEN } else { 0 }
}

subprogram! {
    /// Removes the flow in `slot`, unless its word is no longer `word`.
    pub fn remove as table_remove(slot: u32, word: u64, cause: u32) -> u32 {
        let (slot, word) = (Slot(slot), Word(word));
        let Some(record) = RECORDS.entry(slot.record()) else { return FAILED };
        let Some(load) = LOADS.entry(word.backend()) else { return FAILED };
        if !word.holds_flow() || !word_at(slot).is_some_and(|shared| shared.replace(word.0, Word::BUSY.0)) {
            return FAILED;
        }
        if !word.has(Word::COPY) {
            report::flow_changed(slot.0, word.0, State::Empty as u32, cause);
        }
        if word.has(Word::NAT) {
            ports::release(record.cell, slot);
        }
        Shared::new(&mut load.counts).subtract(weight_of(word.state()));
        release(slot, record.distance);
        DONE
    }
}
