//! Which service, if any, an address and port belong to, and who may use it.

use aya_ebpf::maps::lpm_trie::Key;
use lb_common::address::{ADDRESS_MAX_DISTANCE, ADDRESS_SLOTS, Addr};
use lb_common::counters::Reason;
use lb_common::service::{AllowKey, Pool, PoolFlags, Role};
use lb_ebpf::machine::{Entries, non_null};

use super::maps::{ALLOW, PAGES, POOL_COUNTS, POOLS, ROLES};
use crate::context::PacketContext;
use crate::maps::{ADDRESSES, settings};

/// Whether any service has `port`, in network byte order.
#[inline(always)]
pub fn may_serve(port: u16) -> bool {
    settings().may_serve(port)
}

/// The slot of one of the balancer's addresses.
#[inline(always)]
pub fn slot_of(address: &Addr) -> Option<u32> {
    let home = address.home();
    let first = ADDRESSES.entry(home)?;
    if *first == *address {
        return Some(home);
    }
    if *first == Addr::NONE {
        return None;
    }
    search_addresses(address.high, address.low, home).checked_sub(1)
}

/// One more than the slot, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_addresses(high: u64, low: u64, home: u32) -> u32 {
    for step in 1..ADDRESS_MAX_DISTANCE {
        let slot = home.wrapping_add(step) % ADDRESS_SLOTS;
        match ADDRESSES.entry(slot) {
            Some(found) if *found == (Addr { high, low }) => return slot + 1,
            Some(found) if *found != Addr::NONE => {}
            _ => break,
        }
    }
    0
}

/// What the address in `slot` is for.
#[inline(always)]
pub fn role(slot: u32) -> Option<&'static Role> {
    ROLES.entry(slot).map(|role| &*role)
}

#[inline(always)]
pub fn pool(id: u32) -> Option<&'static Pool> {
    POOLS.entry(id).map(|pool| &*pool)
}

/// The pool that serves `port`, in network byte order, or 0.
#[inline(always)]
pub fn pool_at(role: &Role, tcp: bool, port: u16) -> u32 {
    let [high, low] = port.to_ne_bytes().map(usize::from);
    let root = if tcp { role.tcp } else { role.udp };
    PAGES.entry(root).and_then(|root| PAGES.entry(root[high])).map_or(0, |page| page[low])
}

/// Fills in `address`, `role` and `pool`, and fails if the destination is not the balancer's.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_frontend(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let tuple = &ctx.packet.tuple;
    let Some(address) = slot_of(&tuple.destination) else { return false };
    let Some(role) = role(address) else { return false };
    ctx.pool = pool_at(role, tuple.is_tcp(), tuple.ports.destination());
    (ctx.address, ctx.role) = (address, *role);
    true
}

/// Whether `client` is in the pool's allow list.
#[inline(always)]
pub fn allows(pool: u32, client: &Addr) -> bool {
    let bits = size_of::<AllowKey>() as u32 * 8;
    ALLOW.get(Key::new(bits, AllowKey::new(pool, client))).is_some()
}

#[inline(always)]
fn is_unicast(client: &Addr) -> bool {
    if client.is_v4() {
        matches!(client.v4() as u8, 1..224)
    } else {
        client.high as u8 != 0xff && *client != Addr::NONE
    }
}

/// Fails, with the reason, if the client may not use the pool.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn admit_client(ctx: &mut PacketContext) -> bool {
    let Some(ctx) = non_null(ctx) else { return false };
    let Some(pool) = pool(ctx.pool) else { return ctx.fail(Reason::Internal) };
    let client = &ctx.packet.tuple.source;
    if !is_unicast(client) {
        return ctx.fail(Reason::Malformed);
    }
    if pool.flags.contains(PoolFlags::HAS_ALLOW) && !ctx.is_local() && !allows(ctx.pool, client) {
        return ctx.fail(Reason::Denied);
    }
    true
}

/// Counts against its pool a packet that was not forwarded.
#[inline(always)]
pub fn count_drop(pool: u32, reason: Reason) {
    if let Some(counts) = POOL_COUNTS.entry(pool) {
        let refused = matches!(reason, Reason::NoBackend | Reason::TableFull | Reason::NoPort);
        counts.denied += u64::from(reason == Reason::Denied);
        counts.refused += u64::from(refused);
    }
}
