//! Tells the daemon of the changes that sync and the connection log need.

use lb_common::backend::BackendFlags;
use lb_common::conntrack::{ConnectionState, IndexEntry, Slot};
use lb_common::event::{Cause, EventKind};
use lb_ebpf::machine::Entries;

use super::index::entry_at;
use crate::maps::{ADDRESSES, BACKENDS, settings};
use crate::stats;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn report_flow(
    slot: u32,
    before: u64,
    state: ConnectionState,
    cause: Cause,
) -> bool {
    let before = IndexEntry(before);
    let was = before.state();
    let Some(backend) = BACKENDS.entry(before.backend()) else { return false };
    let synced = settings().sync != 0 && (was.is_shared() || state.is_shared());
    let logged =
        backend.flags.contains(BackendFlags::LOG_CONNECTIONS) && was.is_open() && !state.is_open();
    // The daemon tells the client of a connection that was killed.
    if !synced && !logged && cause != Cause::Killed {
        return true;
    }
    let Some(entry) = entry_at(Slot(slot)) else { return false };
    let Some(vip) = ADDRESSES.entry(entry.vip.into()) else { return false };
    let Some(nat_source) = ADDRESSES.entry(entry.nat_source.into()) else { return false };
    stats::send_event(EventKind::FlowChanged, |event| {
        (event.cause, event.state, event.index_entry) = (cause as u8, state as u8, before);
        (event.entry, event.vip, event.nat_source) = (*entry, *vip, *nat_source);
    });
    true
}
