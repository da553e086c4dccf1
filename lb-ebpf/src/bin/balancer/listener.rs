//! Which service, if any, an address and port belong to, and who may use it.

use aya_ebpf::maps::lpm_trie::Key;
use lb_common::address::{ADDRESS_REACH, ADDRESS_SLOTS, Addr};
use lb_common::service::{AllowKey, Role};
use lb_ebpf::machine::Entries;
use lb_ebpf::subprogram;

use crate::maps::{ADDRESSES, ALLOW, PAGES, ROLES};
use crate::work::{DONE, FAILED, Work};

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
    search_on(address.high, address.low, home).checked_sub(1)
}

subprogram! {
    /// One more than the slot, or 0.
    fn search_on as address_search(high: u64, low: u64, home: u32) -> u32 {
        for step in 1..ADDRESS_REACH {
            let slot = home.wrapping_add(step) % ADDRESS_SLOTS;
            match ADDRESSES.entry(slot) {
                Some(found) if *found == (Addr { high, low }) => return slot + 1,
                Some(found) if *found != Addr::NONE => {}
                _ => break,
            }
        }
        0
    }
}

/// The pool that serves `port`, in network byte order, or 0.
#[inline(always)]
pub fn pool_at(role: &Role, tcp: bool, port: u16) -> u32 {
    let [high, low] = port.to_ne_bytes().map(usize::from);
    let root = if tcp { role.tcp } else { role.udp };
    PAGES.entry(root).and_then(|root| PAGES.entry(root[high])).map_or(0, |page| page[low])
}

subprogram! {
    /// Fills in `address`, `role` and `pool`, and fails if the destination is not the balancer's.
    pub fn locate as listener_locate(work: &mut Work) -> u32 {
        let tuple = &work.packet.tuple;
        let Some(address) = slot_of(&tuple.destination) else { return FAILED };
        let Some(role) = ROLES.entry(address) else { return FAILED };
        work.pool = pool_at(role, tuple.is_tcp(), tuple.ports.destination());
        (work.address, work.role) = (address, *role);
        DONE
    }
}

#[inline(always)]
pub fn allows(pool: u32, client: &Addr) -> bool {
    let bits = size_of::<AllowKey>() as u32 * 8;
    ALLOW.get(Key::new(bits, AllowKey::new(pool, client))).is_some()
}
