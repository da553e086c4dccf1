//! The maps. The daemon sets every size that is 1 here.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, PerCpuArray, RingBuf};
use lb_common::address::{ADDRESS_SLOTS, Addr};
use lb_common::backend::{
    BACKEND_IDS, Backend, Load, StandIns, TRAFFIC_BLOCKS, Traffic, TrafficBlock,
};
use lb_common::counters::COUNTER_SLOTS;
use lb_common::flow::{Bucket, Record};
use lb_common::service::{AllowKey, Page, Pool, PoolCounts, Role, Settings};
use lb_ebpf::machine::patched;

use crate::flood::Pace;
use crate::work::Work;

/// Nothing maps these, but the flag starts an array's entries on a page, and so on a cache line.
const ALIGNED: u32 = BPF_F_MMAPABLE;

// Pinned: these outlive the program and the daemon.

#[map(name = "flow_index")]
pub static INDEX: Array<Bucket> = Array::with_max_entries(1, ALIGNED);

#[map(name = "flow_records")]
pub static RECORDS: Array<Record> = Array::with_max_entries(1, 0);

#[map(name = "nat_cells")]
pub static CELLS: Array<u64> = Array::with_max_entries(1, 0);

#[map(name = "addresses")]
pub static ADDRESSES: Array<Addr> = Array::with_max_entries(ADDRESS_SLOTS, 0);

#[map(name = "backends")]
pub static BACKENDS: Array<Backend> = Array::with_max_entries(BACKEND_IDS, ALIGNED);

#[map(name = "loads")]
pub static LOADS: Array<Load> = Array::with_max_entries(BACKEND_IDS, 0);

#[map(name = "traffic_in")]
pub static TRAFFIC_IN: PerCpuArray<TrafficBlock> = PerCpuArray::with_max_entries(TRAFFIC_BLOCKS, 0);

#[map(name = "traffic_out")]
pub static TRAFFIC_OUT: PerCpuArray<TrafficBlock> =
    PerCpuArray::with_max_entries(TRAFFIC_BLOCKS, 0);

/// Only the daemon uses it.
#[map(name = "traffic_spent")]
static TRAFFIC_SPENT: Array<[Traffic; 2]> = Array::with_max_entries(BACKEND_IDS, 0);

#[map(name = "counters")]
pub static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(COUNTER_SLOTS, 0);

#[map(name = "events")]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

// Made anew with each load of the program.

#[map(name = "roles")]
pub static ROLES: Array<Role> = Array::with_max_entries(ADDRESS_SLOTS, 0);

#[map(name = "pages")]
pub static PAGES: Array<Page> = Array::with_max_entries(1, 0);

#[map(name = "pools")]
pub static POOLS: Array<Pool> = Array::with_max_entries(1, 0);

#[map(name = "pool_cursors")]
pub static CURSORS: Array<u64> = Array::with_max_entries(1, 0);

#[map(name = "pool_counts")]
pub static POOL_COUNTS: PerCpuArray<PoolCounts> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "allow")]
pub static ALLOW: LpmTrie<AllowKey, u8> = LpmTrie::with_max_entries(1, BPF_F_NO_PREALLOC);

#[map(name = "stand_ins")]
pub static STAND_INS: Array<StandIns> = Array::with_max_entries(1, 0);

/// The address of every backend.
#[map(name = "backend_hosts")]
pub static BACKEND_HOSTS: HashMap<Addr, u8> =
    HashMap::with_max_entries(BACKEND_IDS, BPF_F_NO_PREALLOC);

#[map(name = "pace")]
pub static PACE: PerCpuArray<Pace> = PerCpuArray::with_max_entries(1, 0);

/// One for packets, and one for the control program, which a packet may interrupt.
#[map(name = "work")]
pub static WORK: PerCpuArray<Work> = PerCpuArray::with_max_entries(2, 0);

#[unsafe(no_mangle)]
// SAFETY: `Settings` is plain integers.
static SETTINGS: Settings = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn settings() -> &'static Settings {
    patched(&SETTINGS)
}
