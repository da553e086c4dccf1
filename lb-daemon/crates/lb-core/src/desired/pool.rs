//! The tables from which the datapath chooses a backend.

use lb_common::service::{MAX_TURNS, Pool, RING_SIZE, balance};

use crate::backends::BackendKey;
use crate::maglev::{self, Preference};
use crate::model::{Balance, Forward, Service};
use crate::round_robin;

#[derive(Clone, Debug, PartialEq)]
pub struct PoolPlan {
    balance: Balance,
    flags: u8,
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
            (nat, Pool::NAT),
            (service.allow.is_some(), Pool::HAS_ALLOW),
            (stateless, Pool::STATELESS),
        ];
        let flags = flags.into_iter().filter(|&(set, _)| set).fold(0, |all, (_, flag)| all | flag);
        Self { balance: service.balance, flags, members }
    }

    /// `ids` are those of `members`.
    pub fn build(&self, ids: &[u16]) -> Box<Pool> {
        let mut pool: Box<Pool> = bytemuck::zeroed_box();
        pool.flags = self.flags;
        pool.balance = match self.balance {
            Balance::Hash => balance::HASH,
            Balance::Source => balance::SOURCE,
            Balance::RoundRobin => balance::ROUND_ROBIN,
            Balance::LeastConn => balance::LEAST_CONN,
        };
        if ids.is_empty() {
            return pool;
        }
        pool.member_count = ids.len() as u16;
        // A packet that meets this write may pair the old count with the new list.
        for (member, &id) in pool.members.iter_mut().zip(ids.iter().cycle()) {
            *member = id;
        }
        if self.balance == Balance::RoundRobin {
            let weights: Vec<u32> = self.members.iter().map(|&(_, weight)| weight.into()).collect();
            let cycle = round_robin::cycle(&weights, MAX_TURNS);
            pool.turn_count = cycle.len() as u32;
            for (turn, position) in pool.turns.iter_mut().zip(cycle) {
                *turn = ids[position];
            }
        }
        // The direct modes need the ring whatever the balance, for flows that they do not know.
        if self.flags & Pool::NAT == 0 || matches!(self.balance, Balance::Hash | Balance::Source) {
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
