//! Finds the address that a Service asks for, or a free one.

use std::collections::HashMap;
use std::iter::Peekable;
use std::net::IpAddr;

use super::request::Request;
use super::reserved::Reserved;
use super::warning::Reason::{AddressUnavailable, LimitReached, NoPool, PoolExhausted};
use super::warning::{Problem, quote};
use crate::backends::Family;
use crate::limits::MAX_CLUSTER_ADDRESSES;
use crate::model::{AddressPool, AddressRange};

type Cursor = Box<dyn Iterator<Item = IpAddr>>;

pub struct Allocator<'a> {
    pub pools: &'a [AddressPool],
    pub reserved: Reserved,
    holders: HashMap<IpAddr, Vec<&'a Request<'a>>>,
    /// By namespace and sharing key.
    shared: HashMap<(&'a str, &'a str), Vec<IpAddr>>,
    /// What has not been looked at yet of each pool, by its name.
    cursors: HashMap<(&'a str, Family), Peekable<Cursor>>,
}

impl<'a> Allocator<'a> {
    pub fn new(pools: &'a [AddressPool], reserved: Reserved) -> Self {
        let (holders, shared, cursors) = Default::default();
        Self { pools, reserved, holders, shared, cursors }
    }

    pub fn take(&mut self, address: IpAddr, request: &'a Request<'a>) {
        let holders = self.holders.entry(address).or_default();
        if holders.is_empty()
            && let Some(key) = request.share
        {
            self.shared.entry((&request.service.namespace, key)).or_default().push(address);
        }
        if !holders.iter().any(|holder| std::ptr::eq(*holder, request)) {
            holders.push(request);
        }
    }

    pub fn holders_of(&self, address: IpAddr) -> &[&'a Request<'a>] {
        self.holders.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn has_room_for(&self, address: IpAddr) -> Result<IpAddr, Problem> {
        let fits =
            self.holders.len() < MAX_CLUSTER_ADDRESSES || self.holders.contains_key(&address);
        let message = || format!("Fairlead serves at most {MAX_CLUSTER_ADDRESSES} addresses.");
        fits.then_some(address).ok_or_else(|| LimitReached.because(message()))
    }

    pub fn find(&mut self, request: &'a Request<'a>, family: Family) -> Result<IpAddr, Problem> {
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
                None => self.has_room_for(address),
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
        }
        let offered: Vec<_> = pools.into_iter().filter(is_offered).collect();
        let free = offered.iter().find_map(|pool| self.first_free(pool, family)).ok_or_else(|| {
            let names: Vec<_> = offered.iter().take(8).map(|pool| quote(&pool.name)).collect();
            match request.pool {
                _ if !names.is_empty() => PoolExhausted.because(format!(
                    "No {family} address is free in pool {}.",
                    names.join(" or ")
                )),
                Some(name) => NoPool.because(format!("Pool {} has no {family} addresses.", quote(name))),
                None => NoPool.because(format!(
                    "No pool assigns {family} addresses to this namespace unasked. Add such a pool to Fairlead's file, or name another in the annotation fairlead/pool."
                )),
            }
        });
        self.has_room_for(free?)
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
        let holders = self.holders_of(address);
        if let Some(owner) = self.reserved.owner(address) {
            return Some(format!("is {owner}"));
        } else if holders.is_empty() && self.reserved.in_use.contains(&address) {
            return Some("is in use on the network, or by another balancer".into());
        }
        holders.iter().find_map(|other| {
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
        let is_taken = |it: &IpAddr| self.holders.contains_key(it) || self.reserved.contains(*it);
        while cursor.next_if(is_taken).is_some() {}
        cursor.peek().copied()
    }
}
