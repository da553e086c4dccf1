//! The way to each backend. Forwarded packets never pass the kernel's neighbour code, so nothing
//! else would resolve a next hop or keep it fresh.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rtnetlink::Handle;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};

use super::query::{self, Route};
use lb_core::topology::{Exit, Host, Mac, Reach, Way};

const RETRY: Duration = Duration::from_secs(1);
const REFRESH: Duration = Duration::from_secs(10);
/// As RFC 1191 suggests, and Linux does.
const PATH_MTU_LIFETIME: Duration = Duration::from_secs(600);

/// The addresses to reach, and for each whether packets may be sent to it now. The next hops of
/// the others are left alone, as a subnet is mostly dead addresses.
pub type Interest = HashMap<IpAddr, bool>;

/// A link's index, and an address on it.
type Hop = (u32, IpAddr);

#[derive(Clone, Copy, PartialEq)]
struct Neighbour {
    mac: Option<Mac>,
    state: NeighbourState,
}

#[derive(Default)]
pub struct Ways {
    reaches: HashMap<IpAddr, Reach>,
    routes: HashMap<IpAddr, Option<Route>>,
    neighbours: HashMap<Hop, Neighbour>,
    /// The hops in use, and when each may next be prodded.
    hops: HashMap<Hop, Instant>,
    path_mtus: HashMap<IpAddr, (u32, Instant)>,
    deadline: Option<Instant>,
}

fn read(entry: &NeighbourMessage) -> Option<(Hop, Neighbour)> {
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
    Some(((entry.header.ifindex, address?), Neighbour { mac, state: entry.header.state }))
}

impl Ways {
    pub fn reaches(&self) -> &HashMap<IpAddr, Reach> {
        &self.reaches
    }

    /// Takes the way that an earlier daemon left in the maps as the last known one.
    pub fn inherit(&mut self, address: IpAddr, way: Way) {
        self.reaches.insert(address, Reach { way: Some(way), trouble: None });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn set_neighbours(&mut self, entries: &[NeighbourMessage]) {
        self.neighbours = entries.iter().filter_map(read).collect();
    }

    /// Returns whether a way changes, or its neighbour now needs prodding.
    pub fn neighbour_changed(&mut self, entry: &NeighbourMessage, exists: bool) -> bool {
        let Some((hop, neighbour)) = read(entry) else { return false };
        let before = if exists {
            self.neighbours.insert(hop, neighbour)
        } else {
            self.neighbours.remove(&hop)
        };
        let mac = neighbour.mac.filter(|_| exists);
        self.hops.contains_key(&hop) && before.and_then(|before| before.mac) != mac
    }

    /// Believes a router that says a tunnel packet was too big, within reason.
    pub fn lower_mtu(&mut self, address: IpAddr, mtu: u32) -> bool {
        let least = if address.is_ipv4() { 576 } else { 1280 };
        let current =
            self.reaches.get(&address).and_then(|reach| reach.way?.exit).map_or(0, |exit| exit.mtu);
        let believed = (least..current).contains(&mtu);
        if believed {
            self.path_mtus.insert(address, (mtu, Instant::now() + PATH_MTU_LIFETIME));
        }
        believed
    }

    pub async fn update(
        &mut self,
        handle: &Handle,
        host: &Host,
        listed: &[String],
        wanted: &Interest,
        reroute: bool,
    ) {
        let now = Instant::now();
        self.routes.retain(|address, _| wanted.contains_key(address));
        self.reaches.retain(|address, _| wanted.contains_key(address));
        self.path_mtus.retain(|_, (_, expiry)| *expiry > now);
        let mut hops = HashMap::new();
        for (&address, &active) in wanted {
            if (reroute || !self.routes.contains_key(&address))
                && let Ok(route) = query::route(handle, address).await
            {
                self.routes.insert(address, route);
            }
            let route = self.routes.get(&address).copied().flatten();
            let last = self.reaches.get(&address).and_then(|reach| reach.way);
            let reach = match self.way(host, listed, address, route, last) {
                Ok(way) => Reach { way: Some(way), trouble: None },
                Err(trouble) => Reach { way: last, trouble: Some(trouble) },
            };
            if let (Some(exit), None) = (reach.way.and_then(|way| way.exit), &reach.trouble) {
                *hops.entry((exit.link, exit.gateway.unwrap_or(address))).or_default() |= active;
            }
            self.reaches.insert(address, reach);
        }
        self.prod(handle, hops, now).await;
    }

    async fn prod(&mut self, handle: &Handle, hops: HashMap<Hop, bool>, now: Instant) {
        self.hops.retain(|hop, _| hops.contains_key(hop));
        self.deadline = None;
        for (hop, active) in hops {
            let due = self.hops.entry(hop).or_insert(now);
            let pause = match self.neighbours.get(&hop).map(|neighbour| neighbour.state) {
                _ if !active => continue,
                None
                | Some(
                    NeighbourState::None | NeighbourState::Failed | NeighbourState::Incomplete,
                ) => Some(RETRY),
                Some(NeighbourState::Stale) => Some(REFRESH),
                // Prodding would also strip a permanent entry of its state.
                Some(_) => None,
            };
            if pause.is_some() && *due <= now {
                query::prod_neighbour(handle, hop.0, hop.1).await;
                *due = now + RETRY;
            }
            let next = now + pause.unwrap_or(REFRESH);
            self.deadline = Some(self.deadline.map_or(next, |deadline| deadline.min(next)));
        }
    }

    fn way(
        &self,
        host: &Host,
        listed: &[String],
        address: IpAddr,
        route: Option<Route>,
        last: Option<Way>,
    ) -> Result<Way, String> {
        let route = route.ok_or("this host has no route to it")?;
        if route.local {
            return Ok(Way { source: address, exit: None });
        }
        let link = host.links.get(&route.link).ok_or("its route's interface is gone")?;
        let is_listed =
            |index| host.links.get(&index).is_some_and(|link| listed.contains(&link.name));
        let (ifindex, vlan) = match link.vlan {
            _ if is_listed(link.index) => (link.index, 0),
            Some((parent, id)) if is_listed(parent) => (parent, id),
            _ => {
                return Err(format!(
                    "its route leaves by {}, which is not listed under `interface`",
                    link.name
                ));
            }
        };
        if !link.up {
            return Err(format!("{} is down", link.name));
        }
        let source = route
            .source
            .ok_or_else(|| format!("{} has no address from which to reach it", link.name))?;
        let known = self
            .neighbours
            .get(&(link.index, route.gateway.unwrap_or(address)))
            .and_then(|neighbour| neighbour.mac);
        let remembered = last
            .and_then(|way| way.exit)
            .filter(|exit| (exit.ifindex, exit.vlan) == (ifindex, vlan));
        let learned = self.path_mtus.get(&address).map(|&(mtu, _)| mtu);
        let exit = Exit {
            ifindex,
            vlan,
            link: link.index,
            own_mac: link.mac.ok_or_else(|| format!("{} is not Ethernet", link.name))?,
            gateway: route.gateway,
            next_mac: known.or(remembered.and_then(|exit| exit.next_mac)),
            mtu: [route.mtu, learned].into_iter().flatten().fold(link.mtu, u32::min),
        };
        Ok(Way { source, exit: Some(exit) })
    }
}
