//! The maps that describe the services. They are made anew with each load of the program, and the
//! daemon sets every size that is 1 here.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LpmTrie, PerCpuArray};
use lb_common::address::ADDRESS_SLOTS;
use lb_common::backend::BackendAliases;
use lb_common::service::{AllowKey, Page, Pool, PoolCounts, Role};

#[map(name = "roles")]
pub static ROLES: Array<Role> = Array::with_max_entries(ADDRESS_SLOTS, 0);

#[map(name = "pages")]
pub static PAGES: Array<Page> = Array::with_max_entries(1, 0);

#[map(name = "pools")]
pub static POOLS: Array<Pool> = Array::with_max_entries(1, 0);

#[map(name = "pool_cursors")]
pub static POOL_CURSORS: Array<u64> = Array::with_max_entries(1, 0);

#[map(name = "pool_counts")]
pub static POOL_COUNTS: PerCpuArray<PoolCounts> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "allow")]
pub static ALLOW: LpmTrie<AllowKey, u8> = LpmTrie::with_max_entries(1, BPF_F_NO_PREALLOC);

#[map(name = "backend_aliases")]
pub static BACKEND_ALIASES: Array<BackendAliases> = Array::with_max_entries(1, 0);
