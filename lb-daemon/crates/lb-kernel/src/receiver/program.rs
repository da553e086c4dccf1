//! One load of the receiver's programs, and its maps.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use bytemuck::{Pod, bytes_of};
use lb_common::address::{Addr, Tuple};
use lb_common::receiver::{Origin, ReceiverService, ReceiverSettings, ServiceKey};

use super::config::ReceiverConfig;
use super::{EGRESS, INGRESS};
use crate::object::{self, Prefix};
use crate::sys::{self, Map};

pub const SERVICES: &str = "rx_services";
const OWN: &str = "rx_own";
const ORIGINS: &str = "rx_origins";
const KEPT_VIPS: &str = "rx_kept_vips";

/// Only a bound: the trie takes memory as it is filled.
const MAX_ENTRIES: u32 = 1 << 23;
/// kube-proxy's IPVS mode gives a node the address of every Service.
const MAX_ADDRESSES: u32 = 1 << 16;

pub type Services = Map<Prefix<ServiceKey>, ReceiverService>;
pub type Entry = (Prefix<ServiceKey>, ReceiverService);

pub struct Loaded {
    pub settings: ReceiverSettings,
    pub ingress: OwnedFd,
    pub egress: OwnedFd,
    services: Services,
    own: Map<Addr, u8>,
    /// What `services` and `own` hold, if the last write was whole.
    written: Option<(Vec<u8>, BTreeSet<IpAddr>)>,
}

/// The maps of the load that is being replaced.
#[derive(Default)]
pub struct Earlier {
    services: Option<Services>,
    origins: Option<Map<Tuple, Origin>>,
    kept_vips: Option<Map<ServiceKey, u8>>,
}

impl Earlier {
    pub fn of(program: u32) -> Self {
        Self {
            services: map_of(program, SERVICES),
            origins: map_of(program, ORIGINS),
            kept_vips: map_of(program, KEPT_VIPS),
        }
    }

    /// Returns the entries that it removed.
    pub fn remove_node_entries(&self) -> Vec<Entry> {
        let Some(services) = &self.services else { return Vec::new() };
        let entries = services.keys().filter_map(|key| Some((key, services.get(&key).ok()?)));
        let mut entries: Vec<_> = entries.filter(is_for_node).collect();
        entries.retain(|(key, _)| services.delete(key).is_ok());
        entries
    }

    pub fn restore(&self, entries: &[Entry]) {
        let Some(services) = &self.services else { return };
        for (key, service) in entries {
            // The caller already has an error to report.
            let _ = services.set(key, service);
        }
    }
}

/// Whether the entry is for connections straight to the node's address. A packet that another load
/// has just rewritten would pass for one of those, and its reply would then lose the VIP.
pub fn is_for_node((key, service): &Entry) -> bool {
    { key.data }.address() == service.node
}

/// A map of the program with this id, which another process may have loaded.
pub fn map_of<K: Pod, V: Pod>(program: u32, name: &str) -> Option<Map<K, V>> {
    Map::new(sys::map_of_program(program, name)?).ok()
}

impl Loaded {
    /// It shares what `earlier` learns from packets, so that either load can rewrite the replies to
    /// what the other took in.
    pub fn new(settings: ReceiverSettings, earlier: &Earlier) -> Result<Self> {
        let mut object = object::loader()
            .override_global("SETTINGS", bytes_of(&settings), true)
            .map_max_entries(SERVICES, MAX_ENTRIES)
            .map_max_entries(OWN, MAX_ADDRESSES)
            .load(object::RECEIVER)
            .context("cannot create the receiver's BPF maps (it needs root)")?;
        if let Some(origins) = &earlier.origins {
            object::reuse_map(&object, ORIGINS, origins.as_fd())?;
        }
        if let Some(kept_vips) = &earlier.kept_vips {
            object::reuse_map(&object, KEPT_VIPS, kept_vips.as_fd())?;
        }
        Ok(Self {
            settings,
            ingress: object::program(&mut object, INGRESS.name)?,
            egress: object::program(&mut object, EGRESS.name)?,
            services: object::map(&object, SERVICES)?,
            own: object::map(&object, OWN)?,
            written: None,
        })
    }

    pub fn id(&self) -> Result<u32> {
        sys::id(self.ingress.as_fd()).context("cannot read a BPF program's id")
    }

    /// Adds before it removes, so that a service which stays is never missing.
    pub fn write(&mut self, wanted: &ReceiverConfig) -> Result<()> {
        let entries = wanted.entries.iter().flat_map(|(key, to)| [bytes_of(key), bytes_of(to)]);
        let contents = (entries.flatten().copied().collect(), wanted.own.clone());
        // Another process's `receiver up` removes the node's entries.
        let is_intact = (wanted.entries.iter().filter(|it| is_for_node(it)))
            .all(|(key, to)| self.services.get(key).is_ok_and(|it| it.node == to.node));
        if self.written.as_ref() != Some(&contents) || !is_intact {
            self.written = None;
            let own: Vec<_> = wanted.own.iter().map(|&address| (address.into(), 1)).collect();
            replace(&self.own, &own)
                .and_then(|()| replace(&self.services, &wanted.entries))
                .context("cannot write to a BPF map")?;
            self.written = Some(contents);
        }
        Ok(())
    }

    pub fn serve_nothing(&self) -> Result<()> {
        replace(&self.services, &[]).context("cannot write to a BPF map")
    }
}

fn replace<K: Pod, V: Pod>(map: &Map<K, V>, entries: &[(K, V)]) -> std::io::Result<()> {
    entries.iter().try_for_each(|(key, value)| map.set(key, value))?;
    let wanted: BTreeSet<_> = entries.iter().map(|(key, _)| bytes_of(key)).collect();
    let stale: Vec<_> = map.keys().filter(|key| !wanted.contains(bytes_of(key))).collect();
    stale.iter().try_for_each(|key| map.delete(key))
}
