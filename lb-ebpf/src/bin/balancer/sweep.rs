//! Ages flows, and removes those whose time is up.

use lb_common::TCP;
use lb_common::backend::{Backend, flag};
use lb_common::control::{cause, option};
use lb_common::flow::{
    CLOSED_AGE, EXACT_AGE, HALF_OPEN_AGE, LEAVING_AGE, MAX_AGE, Slot, State, WAYS, Word,
};
use lb_common::service::Role;
use lb_ebpf::machine::{Entries, GO_ON, STOP, repeat};
use lb_ebpf::subprogram;

use crate::maps::{BACKENDS, INDEX, RECORDS, ROLES};
use crate::work::{DONE, FAILED};
use crate::{listener, table};

#[inline(always)]
pub fn buckets(first: u32, count: u32, options: u32) {
    repeat(count, |step| {
        let index = first.wrapping_add(step);
        let Some(bucket) = INDEX.entry(index) else { return STOP };
        if bucket.words.into_iter().fold(0, |all, word| all | word) != 0 {
            for way in 0..WAYS {
                flow(Slot::new(index, way).0, options);
            }
        }
        GO_ON
    });
}

#[inline(always)]
fn lifetime(word: Word, backend: &Backend) -> u32 {
    let idle = backend.idle_age.into();
    match word.state() {
        State::HalfOpen if backend.flags & flag::UDP == 0 => HALF_OPEN_AGE,
        State::Leaving => LEAVING_AGE.min(idle),
        State::Closed => CLOSED_AGE,
        _ => idle,
    }
}

#[inline(always)]
fn is_served(slot: Slot, word: Word) -> Option<bool> {
    let record = RECORDS.entry(slot.record())?;
    let pool = listener::pool_at(
        ROLES.entry(record.vip.into())?,
        record.protocol == TCP,
        record.ports.destination(),
    );
    Some(
        pool != 0
            && (!word.has(Word::NAT)
                || ROLES.entry(record.nat_source.into())?.flags & Role::NAT_SOURCE != 0),
    )
}

subprogram! {
    fn flow as sweep_flow(slot: u32, options: u32) -> u32 {
        let Some(shared) = table::word_at(Slot(slot)) else { return FAILED };
        let word = Word(shared.load());
        let Some(backend) = BACKENDS.entry(word.backend()).filter(|_| word.holds_flow()) else { return DONE };
        if backend.flags & flag::CUT != 0 || options & option::ORPHANS != 0 && is_served(Slot(slot), word) == Some(false) {
            return table::remove(slot, word.0, cause::CUT.into());
        }
        let age = word.age();
        if options & if age < EXACT_AGE { option::AGE } else { option::AGE_SLOWLY } == 0 {
            return DONE;
        }
        // The first step may come at once after a packet, so a flow is never removed early.
        if age >= lifetime(word, backend) {
            return table::remove(slot, word.0, cause::EXPIRED.into());
        }
        // If this loses to a packet, the flow is not idle.
        shared.replace(word.0, word.with_age((age + 1).min(MAX_AGE)).0).into()
    }
}
