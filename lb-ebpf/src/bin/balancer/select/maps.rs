//! The maps that describe the services. The daemon makes them, with their real sizes.

use aya_ebpf::btf_maps::{self, ArrayOfMaps};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, LpmTrie, PerCpuArray};
use lb_common::address::AddressIndexEntry;
use lb_common::heap::{Heap, LINES_A_SEGMENT, Line, WORDS_A_LINE};
use lb_common::service::{AllowKey, Frontend, NatSources, Role, ServiceCounts};
use lb_ebpf::machine::{Entries, opaque};

#[map(name = "address_index")]
pub static ADDRESS_INDEX: Array<AddressIndexEntry> = Array::with_max_entries(1, 0);

/// By address slot.
#[map(name = "roles")]
pub static ROLES: Array<Role> = Array::with_max_entries(1, 0);

/// For IPv6, then IPv4.
#[map(name = "nat_sources")]
pub static NAT_SOURCES: Array<NatSources> = Array::with_max_entries(1, 0);

#[map(name = "frontends")]
pub static FRONTENDS: Array<Frontend> = Array::with_max_entries(1, 0);

/// By frontend: the turn of round robin.
#[map(name = "cursors")]
pub static CURSORS: Array<u64> = Array::with_max_entries(1, 0);

#[map(name = "service_counts")]
pub static SERVICE_COUNTS: PerCpuArray<ServiceCounts> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "allow")]
pub static ALLOW: LpmTrie<AllowKey, u8> = LpmTrie::with_max_entries(1, 0);

/// Segment 0, which is all that most configurations need, and takes one look-up less.
#[map(name = "heap_first")]
static FIRST_SEGMENT: Array<Line> = Array::with_max_entries(1, 0);

#[btf_map(name = "heap")]
static SEGMENTS: ArrayOfMaps<btf_maps::Array<Line, 1>, 1> = ArrayOfMaps::new();

pub struct MapHeap;

impl Heap for MapHeap {
    #[inline(always)]
    fn line(&self, number: u32) -> Option<&Line> {
        match FIRST_SEGMENT.entry(number) {
            Some(line) => Some(line),
            None => SEGMENTS.get_value(number / LINES_A_SEGMENT, &(number % LINES_A_SEGMENT)),
        }
    }

    #[inline(always)]
    fn word_in(&self, line: &Line, index: u32) -> u32 {
        line.0[(opaque(index.into()) as u32 % WORDS_A_LINE) as usize].into()
    }
}
