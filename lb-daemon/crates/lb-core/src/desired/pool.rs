//! The tables from which the datapath chooses a backend.

use lb_common::service::{Algorithm, MAX_SCHEDULE, Pool, PoolFlags, RING_SIZE};

use crate::backends::BackendKey;
use crate::maglev::{self, Preference};
use crate::model::{Balance, Forward, Service};
use crate::round_robin;

#[derive(Clone, Debug, PartialEq)]
pub struct PoolPlan {
    balance: Balance,
    flags: PoolFlags,
    /// Those that take new connections, in order, with their weights.
    pub members: Vec<(BackendKey, u16)>,
}

impl PoolPlan {
    /// `limited` says that some member needs an entry for each connection, flood or not.
    pub fn new(service: &Service, members: Vec<(BackendKey, u16)>, limited: bool) -> Self {
        let nat = service.forward == Forward::Nat;
        let stateless =
            !nat && !limited && matches!(service.balance, Balance::Hash | Balance::Source);
        let flags = [
            (nat, PoolFlags::NAT),
            (service.allow.is_some(), PoolFlags::HAS_ALLOW),
            (stateless, PoolFlags::STATELESS),
        ];
        let flags = flags.into_iter().filter(|&(set, _)| set).map(|(_, flag)| flag).collect();
        Self { balance: service.balance, flags, members }
    }

    /// `ids` are those of `members`.
    pub fn build(&self, ids: &[u16]) -> Box<Pool> {
        let mut pool: Box<Pool> = bytemuck::zeroed_box();
        pool.flags = self.flags;
        pool.algorithm = match self.balance {
            Balance::Hash => Algorithm::Hash,
            Balance::Source => Algorithm::Source,
            Balance::RoundRobin => Algorithm::RoundRobin,
            Balance::LeastConn => Algorithm::LeastConn,
        } as u8;
        if ids.is_empty() {
            return pool;
        }
        pool.endpoint_count = ids.len() as u16;
        // A packet that meets this write may pair the old count with the new list.
        for (member, &id) in pool.endpoints.iter_mut().zip(ids.iter().cycle()) {
            *member = id;
        }
        if self.balance == Balance::RoundRobin {
            let weights: Vec<u32> = self.members.iter().map(|&(_, weight)| weight.into()).collect();
            let cycle = round_robin::cycle(&weights, MAX_SCHEDULE);
            pool.schedule_len = cycle.len() as u32;
            for (turn, position) in pool.schedule.iter_mut().zip(cycle) {
                *turn = ids[position];
            }
        }
        // The direct modes need the ring whatever the balance, for flows that they do not know.
        if !self.flags.contains(PoolFlags::NAT)
            || matches!(self.balance, Balance::Hash | Balance::Source)
        {
            let ring = &mut pool.ring[..RING_SIZE as usize];
            let preference = |&(key, weight): &(BackendKey, u16)| {
                Preference::new(key.address, key.port, weight.into(), RING_SIZE as usize)
            };
            maglev::fill(ring, &self.members.iter().map(preference).collect::<Vec<_>>());
            for slot in ring {
                *slot = ids[usize::from(*slot)];
            }
        }
        pool
    }
}
