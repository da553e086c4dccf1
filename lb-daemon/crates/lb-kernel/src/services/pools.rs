//! Pools in the heap. Those with the same backends share one Maglev table.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use anyhow::Result;
use lb_common::pool::{Algorithm, HEADER_WORDS, MAX_SCHEDULE, Pool, PoolFlags, RING_SIZE};
use lb_core::desired::DesiredPool;
use lb_core::maglev::{self, Preference};
use lb_core::model::Balance;
use lb_core::round_robin;

use super::heap::{Block, Heap};
use crate::maps::CountedMaps;

/// All that a Maglev table follows from: each backend's address, port and weight.
type RingKey = Vec<(IpAddr, Option<u16>, u16)>;

/// Maglev tables that the heap lacked, built ahead of a write.
pub struct BuiltRings(HashMap<RingKey, Vec<u16>>);

impl BuiltRings {
    pub fn new(keys: HashSet<RingKey>) -> Self {
        Self(keys.into_iter().map(|key| (key.clone(), packed_ring(&key))).collect())
    }
}

#[derive(Default)]
pub struct Pools {
    rings: HashMap<RingKey, Weak<Block>>,
}

pub struct StoredPool {
    desired: DesiredPool,
    ids: Vec<u16>,
    block: Block,
    _ring: Option<Arc<Block>>,
}

impl StoredPool {
    pub fn is(&self, desired: &DesiredPool, ids: &[u16]) -> bool {
        self.desired == *desired && self.ids == ids
    }

    pub fn first_line(&self) -> u32 {
        self.block.first_line()
    }
}

/// The bits that a position among so many backends takes. A power of two, so none spans two words.
fn bits_for(backends: usize) -> u32 {
    match backends.next_power_of_two().ilog2() {
        0 => 0,
        bits => bits.next_power_of_two(),
    }
}

/// `None` for a pool that needs no table.
fn ring_key(pool: &DesiredPool) -> Option<RingKey> {
    let members = pool.members.iter().map(|&(to, weight)| (to.address, to.port, weight));
    (pool.needs_maglev_table() && members.len() > 1).then(|| members.collect())
}

fn packed_ring(key: &RingKey) -> Vec<u16> {
    let size = RING_SIZE as usize;
    let preference = |&(address, port, weight): &(_, _, u16)| {
        Preference::new(address, port, weight.into(), size)
    };
    let mut positions = vec![0; size];
    maglev::fill(&mut positions, &key.iter().map(preference).collect::<Vec<_>>());
    match bits_for(key.len()) {
        1 => pack::<16>(&positions),
        2 => pack::<8>(&positions),
        4 => pack::<4>(&positions),
        8 => pack::<2>(&positions),
        _ => positions,
    }
}

/// The first position goes in the lowest bits. A constant width lets the loop be vectorized.
fn pack<const A_WORD: usize>(positions: &[u16]) -> Vec<u16> {
    let word = |chunk: &[u16]| chunk.iter().rfold(0, |word, &it| word << (16 / A_WORD) | it);
    let (whole, rest) = positions.as_chunks::<A_WORD>();
    whole.iter().map(|it| word(it)).chain((!rest.is_empty()).then(|| word(rest))).collect()
}

impl Pools {
    pub fn missing_rings(&self, pools: &[Option<DesiredPool>]) -> HashSet<RingKey> {
        let is_missing =
            |key: &RingKey| self.rings.get(key).is_none_or(|it| it.strong_count() == 0);
        pools.iter().flatten().filter_map(ring_key).filter(is_missing).collect()
    }

    /// `ids` are those of the pool's members.
    pub fn store(
        &mut self,
        desired: &DesiredPool,
        ids: Vec<u16>,
        built: &BuiltRings,
        heap: &mut Heap,
        maps: &mut CountedMaps,
    ) -> Result<StoredPool> {
        let ring = ring_key(desired).map(|key| self.ring(key, built, heap, maps)).transpose()?;
        let (algorithm, schedule) = match desired.balance {
            Balance::Hash => (Algorithm::Hash, Vec::new()),
            Balance::Source => (Algorithm::Source, Vec::new()),
            Balance::LeastConn => (Algorithm::LeastConn, Vec::new()),
            Balance::RoundRobin => {
                let weights: Vec<_> = desired.members.iter().map(|&(_, it)| it.into()).collect();
                (Algorithm::RoundRobin, round_robin::cycle(&weights, MAX_SCHEDULE))
            }
        };
        let mut flags = PoolFlags::empty();
        flags.set(PoolFlags::NAT, !desired.forward.is_direct());
        flags.set(PoolFlags::STATELESS, desired.is_stateless());
        flags.set(PoolFlags::SWITCHED, desired.forward.needs_shared_segment());
        flags.set(PoolFlags::KEEPS_VIP, desired.keeps_vip);
        flags.set(PoolFlags::ON_NODE, desired.on_node);
        flags.set(PoolFlags::AWAITS_CHECKS, desired.awaits_checks);
        flags.set(PoolFlags::PROXIED, desired.forward.is_proxied());
        let header = Pool {
            algorithm: algorithm as u8,
            flags,
            ring_bits: if ring.is_some() { bits_for(ids.len()) as u16 } else { 0 },
            endpoint_count: ids.len() as u32,
            schedule_len: schedule.len() as u32,
            ring: ring.as_ref().map_or(0, |ring| ring.first_line()),
            ..Pool::default()
        };
        let mut words = [&bytemuck::cast_slice(&[header])[..HEADER_WORDS], ids.as_slice()].concat();
        words.extend(schedule.into_iter().map(|position| ids[position]));
        let block = heap.store(&words, maps)?;
        Ok(StoredPool { desired: desired.clone(), ids, block, _ring: ring })
    }

    fn ring(
        &mut self,
        key: RingKey,
        built: &BuiltRings,
        heap: &mut Heap,
        maps: &mut CountedMaps,
    ) -> Result<Arc<Block>> {
        if let Some(ring) = self.rings.get(&key).and_then(Weak::upgrade) {
            return Ok(ring);
        }
        // The service's other pool may have held the last reference until a moment ago.
        let words = built.0.get(&key).cloned().unwrap_or_else(|| packed_ring(&key));
        let ring = Arc::new(heap.store(&words, maps)?);
        self.rings.insert(key, Arc::downgrade(&ring));
        Ok(ring)
    }

    pub fn clean_up(&mut self) {
        self.rings.retain(|_, ring| ring.strong_count() > 0);
    }
}
