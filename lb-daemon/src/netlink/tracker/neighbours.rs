//! The MACs of next hops. Forwarded packets never pass the kernel's neighbour code, so nothing else
//! would resolve a next hop or keep it fresh.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use lb_core::topology::Mac;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};

const RETRY: Duration = Duration::from_secs(1);
const REFRESH: Duration = Duration::from_secs(10);

/// A link's index, and an address on it.
pub type NextHop = (u32, IpAddr);

#[derive(Default)]
pub struct Neighbours {
    /// The kernel's table.
    known: HashMap<NextHop, (Option<Mac>, NeighbourState)>,
    used: HashMap<NextHop, Usage>,
    /// When [`Self::take_due`] has something to look at.
    pub deadline: Option<Instant>,
}

#[derive(Default)]
struct Usage {
    backends: BTreeSet<IpAddr>,
    refreshed: Option<Instant>,
}

fn read(entry: &NeighbourMessage) -> Option<(NextHop, (Option<Mac>, NeighbourState))> {
    let (mut address, mut mac) = (None, None);
    for attribute in &entry.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => {
                address = Some(IpAddr::from(*v4))
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => {
                address = Some(IpAddr::from(*v6))
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.as_slice().try_into().ok(),
            _ => {}
        }
    }
    Some(((entry.header.ifindex, address?), (mac, entry.header.state)))
}

impl Neighbours {
    pub fn mac(&self, hop: NextHop) -> Option<Mac> {
        self.known.get(&hop)?.0
    }

    /// Takes a whole listing, and returns the backends whose next hop's MAC has changed.
    pub fn replace(&mut self, entries: &[NeighbourMessage]) -> Vec<IpAddr> {
        let before = std::mem::replace(&mut self.known, entries.iter().filter_map(read).collect());
        let changed = |&hop: &NextHop| before.get(&hop).and_then(|old| old.0) != self.mac(hop);
        let hops = self.used.iter().filter(|(hop, _)| changed(hop));
        hops.flat_map(|(_, usage)| usage.backends.iter().copied()).collect()
    }

    /// Takes one message, and returns the backends whose next hop's MAC has changed.
    pub fn update(&mut self, entry: &NeighbourMessage, exists: bool) -> Vec<IpAddr> {
        let Some((hop, neighbour)) = read(entry) else { return Vec::new() };
        let before =
            if exists { self.known.insert(hop, neighbour) } else { self.known.remove(&hop) };
        let changed = before.and_then(|old| old.0) != self.mac(hop);
        let Some(usage) = self.used.get(&hop).filter(|_| changed) else { return Vec::new() };
        let backends = usage.backends.iter().copied().collect();
        if self.mac(hop).is_none() {
            self.look_now();
        }
        backends
    }

    pub fn move_backend(&mut self, backend: IpAddr, from: Option<NextHop>, to: Option<NextHop>) {
        if let Some(hop) = from
            && let Some(usage) = self.used.get_mut(&hop)
            && usage.backends.remove(&backend)
            && usage.backends.is_empty()
        {
            self.used.remove(&hop);
        }
        if let Some(hop) = to {
            self.used.entry(hop).or_default().backends.insert(backend);
            self.look_now();
        }
    }

    pub fn look_now(&mut self) {
        self.deadline = Some(Instant::now());
    }

    /// The next hops of active backends that the kernel should resolve or confirm now.
    pub fn take_due(&mut self, is_active: impl Fn(&IpAddr) -> bool, now: Instant) -> Vec<NextHop> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return Vec::new();
        }
        let mut due = Vec::new();
        for (hop, usage) in
            self.used.iter_mut().filter(|(_, it)| it.backends.iter().any(&is_active))
        {
            use NeighbourState::{Failed, Incomplete, Stale};
            let (wanted, pause) = match self.known.get(hop).map(|&(_, state)| state) {
                None | Some(NeighbourState::None | Failed | Incomplete) => (true, RETRY),
                Some(Stale) => (true, REFRESH),
                // A refresh would also strip a permanent entry of its state.
                Some(_) => (false, REFRESH),
            };
            if wanted && usage.refreshed.is_none_or(|last| now >= last + RETRY) {
                usage.refreshed = Some(now);
                due.push(*hop);
            }
            self.deadline = Some(self.deadline.map_or(now + pause, |it| it.min(now + pause)));
        }
        due
    }
}
