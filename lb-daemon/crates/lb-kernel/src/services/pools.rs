//! Pools in the heap. Those with the same backends share one Maglev table.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use anyhow::Result;
use lb_common::pool::{Algorithm, MAX_SCHEDULE, Pool, PoolFlags, RING_SIZE};
use lb_core::desired::DesiredPool;
use lb_core::maglev::{self, Preference};
use lb_core::model::Balance;
use lb_core::round_robin;

use super::heap::{Block, Heap};
use crate::maps::CountedMaps;

/// All that a Maglev table follows from: each backend's address, port and weight.
type RingKey = Vec<(IpAddr, Option<u16>, u16)>;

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

fn packed_ring(key: &RingKey) -> Vec<u16> {
    let size = RING_SIZE as usize;
    let preference = |&(address, port, weight): &(_, _, u16)| {
        Preference::new(address, port, weight.into(), size)
    };
    let mut positions = vec![0; size];
    maglev::fill(&mut positions, &key.iter().map(preference).collect::<Vec<_>>());
    let bits = bits_for(key.len());
    let pack =
        |chunk: &[u16]| chunk.iter().rfold(0, |word, &it| word << bits | u32::from(it)) as u16;
    positions.chunks((u16::BITS / bits) as usize).map(pack).collect()
}

impl Pools {
    /// `ids` are those of the pool's members.
    pub fn store(
        &mut self,
        desired: &DesiredPool,
        ids: Vec<u16>,
        heap: &mut Heap,
        maps: &mut CountedMaps,
    ) -> Result<StoredPool> {
        let has_ring = desired.needs_maglev_table() && ids.len() > 1;
        let ring = has_ring.then(|| self.ring(desired, heap, maps)).transpose()?;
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
        let header = Pool {
            algorithm: algorithm as u8,
            flags,
            ring_bits: if has_ring { bits_for(ids.len()) as u16 } else { 0 },
            endpoint_count: ids.len() as u32,
            schedule_len: schedule.len() as u32,
            ring: ring.as_ref().map_or(0, |ring| ring.first_line()),
        };
        let mut words = [bytemuck::cast_slice(&[header]), ids.as_slice()].concat();
        words.extend(schedule.into_iter().map(|position| ids[position]));
        let block = heap.store(&words, maps)?;
        Ok(StoredPool { desired: desired.clone(), ids, block, _ring: ring })
    }

    fn ring(
        &mut self,
        pool: &DesiredPool,
        heap: &mut Heap,
        maps: &mut CountedMaps,
    ) -> Result<Arc<Block>> {
        let key: RingKey =
            pool.members.iter().map(|&(to, weight)| (to.address, to.port, weight)).collect();
        if let Some(ring) = self.rings.get(&key).and_then(Weak::upgrade) {
            return Ok(ring);
        }
        let ring = Arc::new(heap.store(&packed_ring(&key), maps)?);
        self.rings.insert(key, Arc::downgrade(&ring));
        Ok(ring)
    }

    pub fn clean_up(&mut self) {
        self.rings.retain(|_, ring| ring.strong_count() > 0);
    }
}
