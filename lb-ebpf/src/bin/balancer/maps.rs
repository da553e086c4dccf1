//! The pinned maps, and the settings. The daemon sets every size that is 1 here.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use lb_common::address::{ADDRESS_SLOTS, Addr};
use lb_common::backend::{
    BACKEND_IDS, BackendEntry, BackendLoad, TRAFFIC_BLOCKS, Traffic, TrafficBlock,
};
use lb_common::conntrack::{Bucket, ConntrackEntry};
use lb_common::counters::COUNTER_SLOTS;
use lb_common::service::BalancerSettings;
use lb_ebpf::machine::patched;

/// Nothing maps these, but the flag starts an array's entries on a page, and so on a cache line.
const ALIGNED: u32 = BPF_F_MMAPABLE;

// Pinned: these outlive the program and the daemon.

#[map(name = "flow_index")]
pub static CONNTRACK_INDEX: Array<Bucket> = Array::with_max_entries(1, ALIGNED);

#[map(name = "flow_records")]
pub static CONNTRACK_ENTRIES: Array<ConntrackEntry> = Array::with_max_entries(1, 0);

/// Each value is a pair of `ReverseNatEntry`.
#[map(name = "nat_cells")]
pub static REVERSE_NAT: Array<u64> = Array::with_max_entries(1, 0);

#[map(name = "addresses")]
pub static ADDRESSES: Array<Addr> = Array::with_max_entries(ADDRESS_SLOTS, 0);

#[map(name = "backends")]
pub static BACKENDS: Array<BackendEntry> = Array::with_max_entries(BACKEND_IDS, ALIGNED);

#[map(name = "loads")]
pub static LOADS: Array<BackendLoad> = Array::with_max_entries(BACKEND_IDS, 0);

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

/// The address of every backend.
#[map(name = "backend_hosts")]
pub static BACKEND_HOSTS: HashMap<Addr, u8> =
    HashMap::with_max_entries(BACKEND_IDS, BPF_F_NO_PREALLOC);

#[unsafe(no_mangle)]
// SAFETY: `BalancerSettings` is plain integers.
static SETTINGS: BalancerSettings = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn settings() -> &'static BalancerSettings {
    patched(&SETTINGS)
}
