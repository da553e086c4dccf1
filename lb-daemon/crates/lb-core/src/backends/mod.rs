//! Every service's backends, one for each address, with the state of each.

mod expand;
mod member;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Instant;

use crate::model::{Backend, Location, Service};
pub use member::{BackendKey, Family, Member, Origin, WEIGHT_SCALE, service_key};

/// What run-time changes do to one address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adjustment {
    pub removed: bool,
    pub drain: bool,
    pub disable: bool,
    pub weight: Option<u16>,
    pub force_up: bool,
    /// For `BackendStatus::overrides`.
    pub labels: Vec<String>,
}

/// What is known of a host name. Its last good answer outlives any failure.
#[derive(Clone, Debug, Default)]
pub struct Name {
    addresses: Vec<IpAddr>,
    failure: Option<String>,
}

#[derive(Default)]
pub struct Roster {
    /// In the order of the configuration's services.
    pools: Vec<Vec<Member>>,
    places: HashMap<u64, (usize, usize)>,
    names: BTreeMap<String, Name>,
    last_id: u64,
}

/// A service with its run-time changes.
pub struct Listing<'a> {
    pub service: &'a Service,
    pub backends: Vec<Backend>,
}

impl Roster {
    pub fn pool(&self, service: usize) -> &[Member] {
        self.pools.get(service).map_or(&[], Vec::as_slice)
    }

    pub fn pool_mut(&mut self, service: usize) -> &mut [Member] {
        self.pools.get_mut(service).map_or(&mut [], Vec::as_mut_slice)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.pools.iter().flatten()
    }

    pub fn member_mut(&mut self, id: u64) -> Option<&mut Member> {
        let &(pool, position) = self.places.get(&id)?;
        Some(&mut self.pools[pool][position])
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.names.keys().cloned().collect()
    }

    /// The last good answer for each name that has had one.
    pub fn answers(&self) -> BTreeMap<String, Vec<IpAddr>> {
        let answered = self.names.iter().filter(|(_, known)| !known.addresses.is_empty());
        answered.map(|(name, known)| (name.clone(), known.addresses.clone())).collect()
    }

    pub fn resolved(&mut self, name: &str, answer: Result<Vec<IpAddr>, String>) {
        let Some(known) = self.names.get_mut(name) else { return };
        match answer {
            Ok(addresses) => *known = Name { addresses, failure: None },
            Err(failure) => known.failure = Some(failure),
        }
    }

    /// Starts a name from the answer that an earlier daemon had.
    pub fn remember(&mut self, name: &str, addresses: Vec<IpAddr>) {
        self.names.entry(name.to_owned()).or_insert(Name { addresses, failure: None });
    }

    /// Lists the members anew, leaving `own` addresses out of subnets. A backend that stays keeps
    /// its id and its health.
    pub fn rebuild(
        &mut self,
        listings: &[Listing<'_>],
        own: &BTreeSet<IpAddr>,
        adjust: impl Fn(&Service, &Backend, &str) -> Adjustment,
        now: Instant,
    ) {
        let mut known = std::mem::take(&mut self.names);
        for backend in listings.iter().flat_map(|listing| &listing.backends) {
            if let Location::Host(name) = &backend.location {
                self.names
                    .entry(name.clone())
                    .or_insert_with(|| known.remove(name).unwrap_or_default());
            }
        }
        let mut before: HashMap<_, _> =
            self.pools.drain(..).flatten().map(|member| (member.identity(), member)).collect();
        self.places.clear();
        for listing in listings {
            let mut pool = expand::members(listing, &self.names, own, &adjust, now);
            for (position, member) in pool.iter_mut().enumerate() {
                match before.remove(&member.identity()) {
                    Some(old) => member.succeed(old),
                    None => {
                        self.last_id += 1;
                        member.id = self.last_id;
                    }
                }
                self.places.insert(member.id, (self.pools.len(), position));
            }
            self.pools.push(pool);
        }
    }
}
