//! One load of the programs, with the maps that belong to it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use ipnet::IpNet;
use lb_common::Meta;
use lb_common::address::{Addr, MAC_MASK};
use lb_common::backend::BackendAliases;
use lb_common::conntrack::ReverseNatEntry;
use lb_common::service::{AllowKey, BalancerSettings, Page, Pool, PoolCounts, Role};

use super::object::{self, Prefix};
use crate::pins::Pins;
use crate::sys::Map;
use crate::writes::Writes;
use lb_core::desired::layout::Layout;
use lb_core::desired::pool::PoolPlan;
use lb_core::model::Protocol;

pub struct Programs {
    pub xdp: OwnedFd,
    pub local: OwnedFd,
    pub ingress: OwnedFd,
    pub egress: OwnedFd,
    pub control: Arc<OwnedFd>,
}

pub struct Generation {
    pub layout: Layout,
    pub programs: Programs,
    pools: Map<u32, Pool>,
    pool_counts: Map<u32, PoolCounts>,
    backend_hosts: Map<Addr, u8>,
    stand_ins: Map<u32, BackendAliases>,
    written_pools: HashMap<u32, (PoolPlan, Vec<u16>)>,
    written_hosts: HashSet<IpAddr>,
    written_stand_ins: Option<Vec<(u16, u16)>>,
    _log: Option<LogTask>,
}

/// Unicast and locally administered, and secret so that no frame from outside has it.
pub fn handover_mac(meta: &Meta) -> u64 {
    meta.secret.0[2].wrapping_mul(meta.secret.0[1] | 1) >> 16 & MAC_MASK & !1 | 2
}

/// Makes the pinned maps that do not exist yet.
pub fn create_maps(pins: &Pins) -> Result<()> {
    if pins.sizes().iter().all(|(name, _)| pins.path(name).exists()) {
        return Ok(());
    }
    loader(pins)
        .load(object::BALANCER)
        .context("cannot create the flow table; is there enough memory for max_flows?")
        .map(drop)
}

fn loader<'a>(pins: &Pins) -> aya::EbpfLoader<'a> {
    let mut loader = object::loader();
    for (name, entries) in pins.sizes() {
        loader.map_max_entries(name, entries).map_pin_path(name, pins.path(name));
    }
    loader
}

impl Generation {
    /// `slots` holds the slot of every address in `layout.roles`.
    pub fn load(
        pins: &mut Pins,
        layout: Layout,
        slots: &HashMap<IpAddr, u16>,
        writes: &Writes,
    ) -> Result<Self> {
        let (roles, pages) = port_pages(&layout);
        let allowed = allowed(&layout);
        let settings = settings(&pins.meta, &layout, slots);
        let debug = tracing::enabled!(tracing::Level::DEBUG);
        let log_level = if debug { u8::MAX } else { 0 };
        let pools = layout.pools.len() as u32 + 1;
        // aya finds the maps by their pins, and makes an empty one for any that is missing.
        pins.restore()?;
        let mut object = loader(pins)
            .override_global("SETTINGS", bytemuck::bytes_of(&*settings), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .map_max_entries("pages", pages.len() as u32)
            .map_max_entries("pools", pools)
            .map_max_entries("pool_cursors", pools)
            .map_max_entries("pool_counts", pools)
            .map_max_entries("allow", allowed.len() as u32 + 1)
            .load(object::BALANCER)
            .context("cannot create the BPF maps")?;
        ensure!(pins.are_intact(), "a pin was deleted while the programs were loading");

        let (role_map, page_map) = (object::map(&object, "roles")?, object::map(&object, "pages")?);
        let allow_map = object::map(&object, "allow")?;
        for (address, role) in &roles {
            writes.set(&role_map, &u32::from(slots[address]), role)?;
        }
        for (index, page) in (0_u32..).zip(&pages) {
            writes.set(&page_map, &index, page)?;
        }
        for key in &allowed {
            writes.set(&allow_map, key, &1_u8)?;
        }
        Ok(Self {
            layout,
            programs: Programs {
                xdp: object::program(&mut object, "fairlead")?,
                local: object::program(&mut object, "fairlead_local")?,
                ingress: object::program(&mut object, "fairlead_in")?,
                egress: object::program(&mut object, "fairlead_out")?,
                control: object::program(&mut object, "fairlead_ctl")?.into(),
            },
            pools: object::map(&object, "pools")?,
            pool_counts: object::map(&object, "pool_counts")?,
            backend_hosts: object::map(&object, "backend_hosts")?,
            stand_ins: object::map(&object, "backend_aliases")?,
            written_pools: HashMap::new(),
            written_hosts: HashSet::new(),
            written_stand_ins: None,
            _log: debug.then(|| LogTask::start(&mut object)).transpose()?,
        })
    }

    /// Writes the pool at `position` of the layout, unless it is as planned.
    pub fn write_pool(
        &mut self,
        position: usize,
        plan: &PoolPlan,
        ids: Vec<u16>,
        writes: &Writes,
    ) -> Result<()> {
        let id = position as u32 + 1;
        if self.written_pools.get(&id).is_none_or(|(old, old_ids)| old != plan || *old_ids != ids) {
            writes.set(&self.pools, &id, &plan.build(&ids))?;
            self.written_pools.insert(id, (plan.clone(), ids));
        }
        Ok(())
    }

    pub fn write_hosts(&mut self, hosts: &HashSet<IpAddr>, writes: &Writes) -> Result<()> {
        for &gone in &(&self.written_hosts - hosts) {
            writes.delete(&self.backend_hosts, &gone.into())?;
            self.written_hosts.remove(&gone);
        }
        for &new in &(hosts - &self.written_hosts) {
            writes.set(&self.backend_hosts, &new.into(), &1)?;
            self.written_hosts.insert(new);
        }
        Ok(())
    }

    /// Every id that `pairs` gives no stand-in stands for itself.
    pub fn write_stand_ins(&mut self, pairs: Vec<(u16, u16)>, writes: &Writes) -> Result<()> {
        if self.written_stand_ins.as_ref() != Some(&pairs) {
            let mut table: Box<BackendAliases> = bytemuck::zeroed_box();
            (0..).zip(table.iter_mut()).for_each(|(id, entry)| *entry = id);
            pairs.iter().for_each(|&(id, stand_in)| table[usize::from(id)] = stand_in.into());
            writes.set(&self.stand_ins, &0, &table)?;
            self.written_stand_ins = Some(pairs);
        }
        Ok(())
    }

    /// Adds each pool's counts to those of its service.
    pub fn add_counts(&self, services: &mut HashMap<String, PoolCounts>) {
        let all = self.pool_counts.range(1, self.layout.pools.len() as u32).unwrap_or_default();
        for (listener, copies) in
            self.layout.pools.iter().zip(all.chunks(self.pool_counts.copies()))
        {
            let total = services.entry(listener.service.clone()).or_default();
            total.refused += copies.iter().map(|counts| counts.refused).sum::<u64>();
            total.denied += copies.iter().map(|counts| counts.denied).sum::<u64>();
        }
    }
}

fn settings(meta: &Meta, layout: &Layout, slots: &HashMap<IpAddr, u16>) -> Box<BalancerSettings> {
    let mut settings: Box<BalancerSettings> = bytemuck::zeroed_box();
    (settings.secret, settings.handover_mac) = (meta.secret, handover_mac(meta));
    (settings.bucket_mask, settings.reverse_nat_mask) =
        (meta.buckets - 1, ReverseNatEntry::count(meta.buckets) - 1);
    (settings.loopback, settings.interface_count) =
        (layout.loopback, layout.interfaces.len() as u32);
    (settings.ephemeral_first, settings.ephemeral_last) = layout.ephemeral;
    (settings.gue_port, settings.sync) = (layout.gue_port.to_be(), layout.sync.into());
    settings.interfaces[..layout.interfaces.len()].copy_from_slice(&layout.interfaces);
    for source in &layout.nat_sources {
        let sources = &mut settings.nat_sources[usize::from(source.is_ipv4())];
        sources.slots[sources.count as usize] = slots[source];
        sources.count += 1;
    }
    for port in layout.pools.iter().flat_map(|pool| pool.ports.first..=pool.ports.last) {
        settings.service_ports[usize::from(port >> 6)] |= 1 << (port & 63);
    }
    settings
}

/// For each address a two-level table from port to pool, so a look-up costs the same for any number.
fn port_pages(layout: &Layout) -> (HashMap<IpAddr, Role>, Vec<Page>) {
    fn page_for(pages: &mut Vec<Page>, known: u32) -> u32 {
        if known != 0 {
            return known;
        }
        pages.push([0; 256]);
        pages.len() as u32 - 1
    }
    let mut roles: HashMap<_, _> = layout
        .roles
        .iter()
        .map(|(&address, &flags)| (address, Role { flags, ..Role::default() }))
        .collect();
    let mut pages = vec![[0; 256]];
    for (id, listener) in (1..).zip(&layout.pools) {
        // The pages that a range fills are all alike, so it has one of them.
        let mut full = 0;
        for vip in &listener.vips {
            let role = roles.entry(*vip).or_default();
            let root =
                if listener.protocol == Protocol::Tcp { &mut role.tcp } else { &mut role.udp };
            *root = page_for(&mut pages, *root);
            let (first, last) =
                (usize::from(listener.ports.first), usize::from(listener.ports.last));
            for high in first >> 8..=last >> 8 {
                let lows = first.max(high << 8) & 255..=last.min(high << 8 | 255) & 255;
                let page = if lows == (0..=255) {
                    full = page_for(&mut pages, full);
                    full
                } else {
                    let known = pages[*root as usize][high];
                    page_for(&mut pages, known)
                };
                pages[*root as usize][high] = page;
                pages[page as usize][lows].fill(id);
            }
        }
    }
    (roles, pages)
}

fn allowed(layout: &Layout) -> Vec<Prefix<AllowKey>> {
    let key = |id, net: &IpNet| {
        let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
        Prefix {
            bits: size_of::<AllowKey>() as u32 * 8 - host_bits,
            data: AllowKey::new(id, &net.network().into()),
        }
    };
    (1..)
        .zip(&layout.pools)
        .flat_map(|(id, pool)| pool.allow.iter().flatten().map(move |net| key(id, net)))
        .collect()
}

/// Passes on the programs' debug messages until it is dropped.
struct LogTask(tokio::task::AbortHandle);

impl LogTask {
    fn start(object: &mut Ebpf) -> Result<Self> {
        let mut logger = aya_log::EbpfLogger::init(object)?;
        let task = tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(100)).await;
                logger.flush();
            }
        });
        Ok(Self(task.abort_handle()))
    }
}

impl Drop for LogTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}
