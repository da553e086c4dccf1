//! The maps of connections and backends, and the settings.
//!
//! The daemon makes every map that has 1 entry here, with its real size, and hands it to each load.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, ProgramArray, RingBuf};
use lb_common::address::{Addr, Tuple};
use lb_common::backend::{BackendEntry, BackendLoad, NextHop, TrafficBlock};
use lb_common::conntrack::{Bucket, ConntrackEntry};
use lb_common::ports::MovedPort;
use lb_common::service::{BalancerSettings, FastPathTables};
use lb_ebpf::machine::patched;

#[map(name = "flow_index")]
pub static CONNTRACK_INDEX: Array<Bucket> = Array::with_max_entries(1, 0);

#[map(name = "flow_records")]
pub static CONNTRACK_ENTRIES: Array<ConntrackEntry> = Array::with_max_entries(1, 0);

/// Each value is a pair of `ReverseNatEntry`.
#[map(name = "nat_cells")]
pub static REVERSE_NAT: Array<u64> = Array::with_max_entries(1, 0);

/// By slot.
#[map(name = "addresses_v2")]
pub static ADDRESSES: Array<Addr> = Array::with_max_entries(1, 0);

#[map(name = "backends_v2")]
pub static BACKENDS: Array<BackendEntry> = Array::with_max_entries(1, 0);

/// The address of every backend, and the keys for the MACs of those under `dsr`.
#[map(name = "backend_hosts")]
pub static BACKEND_HOSTS: HashMap<Addr, u8> = HashMap::with_max_entries(1, 0);

/// By backend: its half-open connections that do not count towards `maxconn`.
#[map(name = "handshakes")]
pub static HANDSHAKES: Array<u64> = Array::with_max_entries(1, 0);

#[map(name = "moved_ports")]
pub static MOVED_PORTS: LruHashMap<Tuple, MovedPort> = LruHashMap::with_max_entries(1, 0);

/// The way back to each MAC that clients have come from on an unlisted interface. An entry that is
/// lost comes back with the client's next packet, which an ACK probe prompts.
#[map(name = "unlisted_hops")]
pub static UNLISTED_HOPS: LruHashMap<u64, NextHop> = LruHashMap::with_max_entries(1, 0);

#[map(name = "loads")]
pub static LOADS: Array<BackendLoad> = Array::with_max_entries(1, 0);

#[map(name = "loads_high")]
pub static LOADS_HIGH: Array<BackendLoad> = Array::with_max_entries(1, 0);

#[map(name = "traffic_in")]
pub static TRAFFIC_IN: PerCpuArray<TrafficBlock> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "traffic_in_high")]
pub static TRAFFIC_IN_HIGH: PerCpuArray<TrafficBlock> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "traffic_out")]
pub static TRAFFIC_OUT: PerCpuArray<TrafficBlock> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "traffic_out_high")]
pub static TRAFFIC_OUT_HIGH: PerCpuArray<TrafficBlock> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "counters")]
pub static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Its one entry is the XDP program that forwards.
#[map(name = "xdp_slot")]
pub static XDP_SLOT: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[map(name = "events")]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1, 0);

#[unsafe(no_mangle)]
// SAFETY: `BalancerSettings` is plain integers.
static SETTINGS: BalancerSettings = unsafe { core::mem::zeroed() };

/// Mutable, so that it is in `.bss`, which the daemon can write.
#[unsafe(no_mangle)]
// SAFETY: `FastPathTables` is plain integers.
static mut FAST_PATH_TABLES: FastPathTables = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn fast_path_tables() -> &'static FastPathTables {
    let tables = &raw const FAST_PATH_TABLES;
    // SAFETY: no program writes it, and any bits that the daemon writes are valid.
    patched(unsafe { &*tables })
}

#[inline(always)]
pub fn is_backend(key: &Addr) -> bool {
    BACKEND_HOSTS.get_ptr(key).is_some()
}

#[inline(always)]
pub fn settings() -> &'static BalancerSettings {
    patched(&SETTINGS)
}
