//! Which addresses each Service has, and which it should get. A Service's status is the only record.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use super::HostNetworks;
use super::objects::{Claims, ClusterState};
use super::request::Request;
use super::warning::Reason::{
    AddressUnavailable, LimitReached, NoPool, OutsidePools, PoolExhausted,
};
use super::warning::{Problem, Warnings, quote};
use crate::backends::Family;
use crate::limits::MAX_CLUSTER_ADDRESSES;
use crate::model::{AddressPool, AddressRange, Config, Kubernetes, Location};

#[derive(Clone, Default)]
pub struct Assignment {
    /// Those in its status that it may have. They are served.
    pub held: Vec<IpAddr>,
    /// What its status should say.
    pub wanted: Vec<IpAddr>,
}

/// `requests` are oldest first, and the result is in their order.
pub fn assign(
    (file, kubernetes): (&Config, &Kubernetes),
    (state, claims): (&ClusterState, &Claims),
    host: &HostNetworks,
    requests: &[Request<'_>],
    warnings: &mut Warnings,
) -> Vec<Assignment> {
    let mut allocator = Allocator {
        pools: &kubernetes.pools,
        requests,
        forbidden: forbidden(file, state),
        avoided: avoided(file, kubernetes, state, host),
        holders: HashMap::new(),
        shared: HashMap::new(),
        cursors: HashMap::new(),
    };
    let mut assignments = allocator.confirm_statuses(&state.owners, warnings);
    let mut open = Vec::new();
    for (index, Request { service, .. }) in requests.iter().enumerate() {
        match claims.get(&service.uid).filter(|it| it.resource_version == service.resource_version)
        {
            Some(claim) => {
                claim.addresses.iter().for_each(|&address| allocator.take(address, index));
                assignments[index].wanted.clone_from(&claim.addresses);
            }
            None => open.push(index),
        }
    }
    // One that asks for an address goes before one that would take any.
    open.sort_by_key(|&index| requests[index].addresses.is_empty());
    for index in open {
        assignments[index].wanted = allocator.complete(index, &assignments[index].held, warnings);
    }
    assignments
}

/// Addresses that no Service may have, even if its status says so, each with what it is.
fn forbidden(file: &Config, state: &ClusterState) -> HashMap<IpAddr, String> {
    let nodes = state.nodes.iter().flat_map(|(name, node)| {
        node.addresses.iter().map(move |&address| (address, format!("the address of node {name}")))
    });
    let own = file.vips().into_iter().chain(file.nat_sources.iter().copied());
    nodes.chain(own.map(|vip| (vip, "a VIP or NAT source of Fairlead's file".into()))).collect()
}

/// Addresses that are in use, as far as this balancer knows, and so are not given out.
fn avoided(
    file: &Config,
    kubernetes: &Kubernetes,
    state: &ClusterState,
    host: &HostNetworks,
) -> HashSet<IpAddr> {
    let class = kubernetes.class.as_ref();
    let others = state.services.values().filter(|it| !it.wants_balancer(class));
    let backends =
        file.services.iter().flat_map(|it| &it.backends).filter_map(|it| match it.location {
            Location::Address(address) => Some(address),
            Location::Subnet(_) | Location::Host(_) => None,
        });
    let neighbors = file.bgp.iter().flat_map(|it| &it.speaker).flat_map(|it| &it.neighbors);
    let peers = (file.vrrp.iter().flat_map(|group| &group.peers))
        .chain(file.sync.iter().flat_map(|sync| &sync.peers))
        .chain(neighbors.map(|neighbor| &neighbor.address))
        .chain(&state.peers);
    (others.flat_map(|it| &it.ingress).chain(peers).chain(&host.own).copied())
        .chain(backends)
        .chain(host.unusable())
        .collect()
}

type Cursor = Box<dyn Iterator<Item = IpAddr>>;

/// A Service is its index in `requests`.
struct Allocator<'a> {
    pools: &'a [AddressPool],
    requests: &'a [Request<'a>],
    forbidden: HashMap<IpAddr, String>,
    avoided: HashSet<IpAddr>,
    holders: HashMap<IpAddr, Vec<usize>>,
    /// By namespace and sharing key.
    shared: HashMap<(&'a str, &'a str), Vec<IpAddr>>,
    /// What has not been looked at yet of each pool, by its name.
    cursors: HashMap<(&'a str, Family), std::iter::Peekable<Cursor>>,
}

impl<'a> Allocator<'a> {
    fn take(&mut self, address: IpAddr, index: usize) {
        let (request, holders) = (&self.requests[index], self.holders.entry(address).or_default());
        if holders.is_empty()
            && let Some(key) = request.share
        {
            self.shared.entry((&request.service.namespace, key)).or_default().push(address);
        }
        if !holders.contains(&index) {
            holders.push(index);
        }
    }

    fn holders_of(&self, address: IpAddr) -> impl Iterator<Item = &'a Request<'a>> {
        self.holders.get(&address).into_iter().flatten().map(|&index| &self.requests[index])
    }

    /// Lets each Service keep what its status says, unless that is somebody else's.
    fn confirm_statuses(
        &mut self,
        owners: &BTreeMap<IpAddr, String>,
        warnings: &mut Warnings,
    ) -> Vec<Assignment> {
        let (requests, mut listed) = (self.requests, Vec::new());
        for (index, Request { service, .. }) in requests.iter().enumerate() {
            for &family in &service.families {
                let address = service.ingress.iter().find(|&&it| Family::of(it) == family);
                listed.extend(address.map(|&address| (index, address)));
            }
        }
        listed
            .sort_by_key(|(index, it)| owners.get(it) != Some(&requests[*index].service.namespace));
        let mut assignments = vec![Assignment::default(); requests.len()];
        for (index, address) in listed {
            let request = &requests[index];
            // MetalLB shares across namespaces, and what it gave out stays.
            let is_stranger = |other: &&Request<'_>| {
                other.service.namespace != request.service.namespace
                    && (request.share.is_none() || other.share != request.share)
            };
            let fault = match self.forbidden.get(&address) {
                Some(owner) => Some(owner.as_str()),
                None if !is_unicast(address) => Some("not an address that can be announced"),
                None => (self.holders_of(address).next().filter(is_stranger))
                    .map(|_| "in use in another namespace"),
            };
            if let Some(fault) = fault {
                let message = format!("The status names {address}, which is {fault}.");
                warnings.add(request.service, AddressUnavailable.because(message));
            } else if self.is_full() && !self.holders.contains_key(&address) {
                warnings.add(request.service, too_many());
            } else {
                self.take(address, index);
                assignments[index].held.push(address);
            }
        }
        assignments
    }

    fn is_full(&self) -> bool {
        self.holders.len() >= MAX_CLUSTER_ADDRESSES
    }

    /// The addresses that a Service should have, given those that it holds.
    fn complete(&mut self, index: usize, held: &[IpAddr], warnings: &mut Warnings) -> Vec<IpAddr> {
        let request = &self.requests[index];
        let (mut wanted, mut problems, mut is_short) = (Vec::new(), Vec::new(), false);
        for &family in &request.service.families {
            let current = held.iter().copied().find(|&it| Family::of(it) == family);
            if let Some(address) = current
                && let Some(remarks) = self.why_it_stays(request, address)
            {
                wanted.push(address);
                problems.extend(remarks);
            } else if request.is_valid {
                let found = self.find(request, family);
                wanted.extend(found.as_ref().ok().copied().or(current));
                let is_needed = current.is_some()
                    || request.service.requires_all_families
                    || request.address_of(family).is_some();
                is_short |= found.is_err() && is_needed;
                problems.extend(found.err());
            }
        }
        // A second family that is only preferred is no fault if no pool has it.
        if !is_short && !wanted.is_empty() {
            problems.retain(|problem| problem.reason != NoPool);
        }
        problems.into_iter().for_each(|problem| warnings.add(request.service, problem));
        if is_short && held.is_empty() {
            return Vec::new();
        }
        wanted.iter().for_each(|&address| self.take(address, index));
        wanted
    }

    /// `None` if the user has asked to move it. Otherwise what is to be said of its staying.
    fn why_it_stays(&self, request: &Request<'_>, address: IpAddr) -> Option<Option<Problem>> {
        let pool = self.pools.iter().find(|pool| pool.contains(address));
        let is_as_asked = match (request.address_of(Family::of(address)), request.pool) {
            (Some(asked), _) => asked == address,
            (None, Some(name)) => pool.is_some_and(|pool| pool.name == name),
            (None, None) => true,
        };
        if !is_as_asked && request.is_valid && request.has_changed_since_assignment() {
            return None;
        }
        let fault = match pool {
            None => "is in no pool",
            Some(pool) if !pool.admits(&request.service.namespace) => {
                "is in a pool that is not for this namespace"
            }
            Some(_) if !is_as_asked => "is not what the Service asks for",
            Some(_) => return Some(None),
        };
        Some(Some(OutsidePools.because(format!(
            "{address} {fault}. The Service keeps it until its fairlead/addresses or fairlead/pool is changed."
        ))))
    }

    fn find(&mut self, request: &'a Request<'a>, family: Family) -> Result<IpAddr, Problem> {
        let pools = self.pools_for(request)?;
        if let Some(address) = request.address_of(family) {
            let outside = match request.pool {
                Some(name) => format!("is not in pool {}", quote(name)),
                None => "is in no pool that this namespace may use".into(),
            };
            let fault = match pools.iter().any(|pool| pool.contains(address)) {
                true => self.why_taken(request, address),
                false => Some(outside),
            };
            return match fault {
                Some(fault) => Err(AddressUnavailable.because(format!("{address} {fault}."))),
                None if self.is_full() && !self.holders.contains_key(&address) => Err(too_many()),
                None => Ok(address),
            };
        }
        let has_family = |range: &AddressRange| Family::of(range.first) == family;
        let is_offered = |pool: &&AddressPool| {
            (pool.auto_assign || request.pool.is_some()) && pool.addresses.iter().any(has_family)
        };
        let shared =
            request.share.and_then(|key| self.shared.get(&(&request.service.namespace, key)));
        let fits = |&address: &IpAddr| {
            Family::of(address) == family
                && pools.iter().any(|pool| pool.contains(address))
                && self.why_taken(request, address).is_none()
        };
        if let Some(address) = shared.into_iter().flatten().copied().find(fits) {
            return Ok(address);
        } else if self.is_full() {
            return Err(too_many());
        }
        let offered: Vec<_> = pools.into_iter().filter(is_offered).collect();
        offered.iter().find_map(|pool| self.first_free(pool, family)).ok_or_else(|| {
            let names: Vec<_> = offered.iter().take(8).map(|pool| quote(&pool.name)).collect();
            match request.pool {
                _ if !names.is_empty() => PoolExhausted.because(format!(
                    "No {family} address is free in pool {}.",
                    names.join(" or ")
                )),
                Some(name) => NoPool.because(format!("Pool {} has no {family} addresses.", quote(name))),
                None => NoPool.because(format!(
                    "No pool assigns {family} addresses to this namespace unasked. Name one in the annotation fairlead/pool."
                )),
            }
        })
    }

    fn pools_for(&self, request: &Request<'_>) -> Result<Vec<&'a AddressPool>, Problem> {
        let admits = |pool: &&AddressPool| pool.admits(&request.service.namespace);
        let Some(name) = request.pool else {
            return Ok(self.pools.iter().filter(admits).collect());
        };
        match self.pools.iter().find(|pool| pool.name == name) {
            Some(pool) if admits(&pool) => Ok(vec![pool]),
            Some(_) => {
                Err(NoPool.because(format!("Pool {} is not for this namespace.", quote(name))))
            }
            None => Err(NoPool.because(format!("There is no pool {}.", quote(name)))),
        }
    }

    /// Completes "ADDRESS ...". It names no Service of another namespace.
    fn why_taken(&self, request: &Request<'_>, address: IpAddr) -> Option<String> {
        if let Some(owner) = self.forbidden.get(&address) {
            return Some(format!("is {owner}"));
        } else if self.avoided.contains(&address) {
            return Some("is in use on the network, or by another balancer".into());
        }
        self.holders_of(address).find_map(|other| {
            let name = &other.service.name;
            if other.service.namespace != request.service.namespace {
                return Some("is in use in another namespace".into());
            } else if request.share.is_none() || other.share != request.share {
                return Some(format!(
                    "is in use by Service {name}. To share it, give both the same fairlead/share"
                ));
            }
            let (protocol, port) = request.ports.iter().find(|(protocol, port)| {
                other.ports.iter().any(|it| (it.0, it.1.port) == (*protocol, port.port))
            })?;
            Some(format!(
                "is in use by Service {name}, which has {protocol} port {} too",
                port.port
            ))
        })
    }

    fn first_free(&mut self, pool: &'a AddressPool, family: Family) -> Option<IpAddr> {
        let cursor = self.cursors.entry((&pool.name, family)).or_insert_with(|| {
            let ranges = pool.addresses.clone().into_iter();
            let ranges = ranges.filter(move |range| Family::of(range.first) == family);
            (Box::new(ranges.flat_map(|range| range.iter())) as Cursor).peekable()
        });
        let is_taken = |address: &IpAddr| {
            self.holders.contains_key(address)
                || self.forbidden.contains_key(address)
                || self.avoided.contains(address)
        };
        while cursor.next_if(is_taken).is_some() {}
        cursor.peek().copied()
    }
}

fn too_many() -> Problem {
    LimitReached.because(format!("Fairlead serves at most {MAX_CLUSTER_ADDRESSES} addresses."))
}

fn is_unicast(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || !(1..224).contains(&v4.octets()[0]),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4().is_some(),
    };
    !(is_special || address.is_loopback() || address.is_multicast())
}
