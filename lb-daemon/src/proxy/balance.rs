//! Which backend a proxied connection gets.

use std::sync::Arc;

use lb_common::address::{Addr, Tuple};
use lb_common::pool::MAX_SCHEDULE;
use lb_common::{TCP, hash};
use lb_core::flow::FlowKey;
use lb_core::model::Balance;
use lb_core::round_robin;

use super::backend::ProxyBackend;

pub struct Member {
    pub backend: Arc<ProxyBackend>,
    pub weight: u16,
    pub maxconn: u32,
}

pub struct ProxyPool {
    pub members: Vec<Member>,
    balance: Balance,
    /// For round robin, positions in `members`.
    schedule: Vec<usize>,
}

impl ProxyPool {
    pub fn new(balance: Balance, members: Vec<Member>) -> Self {
        let weights: Vec<_> = members.iter().map(|member| member.weight.into()).collect();
        let schedule = match balance {
            Balance::RoundRobin => round_robin::cycle(&weights, MAX_SCHEDULE),
            Balance::Hash | Balance::Source | Balance::LeastConn => Vec::new(),
        };
        Self { members, balance, schedule }
    }

    /// The best of the members that have room and have not been `tried`. `turn` counts connections.
    pub fn choose(&self, key: &FlowKey, turn: u64, tried: &[Arc<ProxyBackend>]) -> Option<&Member> {
        let turn = turn as usize;
        let first = match self.schedule.len() {
            0 => turn.checked_rem(self.members.len())?,
            length => self.schedule[turn % length],
        };
        let (before, from) = self.members.split_at(first);
        let mut able = from
            .iter()
            .chain(before)
            .filter(|it| it.backend.open() < it.maxconn && !it.is_among(tried));
        let tuple = || Tuple::new(TCP, key.client, key.vip);
        let hash = match self.balance {
            Balance::RoundRobin => return able.next(),
            Balance::LeastConn => return able.min_by_key(|member| member.load()),
            Balance::Hash => hash::balance(&tuple(), key.vip.is_ipv4()),
            Balance::Source => hash::source(&tuple().source),
        };
        let scored = able.map(|member| (member.score(hash), member));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, member)| member)
    }
}

impl Member {
    pub fn is_among(&self, backends: &[Arc<ProxyBackend>]) -> bool {
        backends.iter().any(|backend| Arc::ptr_eq(backend, &self.backend))
    }

    /// As HAProxy: an idle backend first, then the least load for its weight with one more added.
    fn load(&self) -> u64 {
        match u64::from(self.backend.open()) {
            0 => 0,
            open => ((open + 1) << 24) / u64::from(self.weight.max(1)),
        }
    }

    /// Weighted rendezvous hashing, which needs no table. Balancers agree on it, so it never changes.
    fn score(&self, hash: u32) -> f64 {
        let to = self.backend.destination;
        let (high, _) = hash::backend(&to.address.into(), to.port.unwrap_or(0));
        let draw = hash::source(&Addr { high, low: hash.into() });
        let fraction = (f64::from(draw) + 0.5) / 2_f64.powi(32);
        f64::from(self.weight) / -fraction.ln()
    }
}
