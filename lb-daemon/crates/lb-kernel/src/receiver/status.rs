//! What the receivers on this host serve, as the kernel has it.

use std::net::IpAddr;

use anyhow::{Result, bail};
use lb_common::TCP;
use lb_common::mode::Modes;
use lb_common::receiver::ServiceKey;

use lb_core::model::{Choice, Forward, PortRange, Protocol};
use lb_core::topology::Host;
use rtnetlink::Handle;

use super::cluster::ClusterAddresses;
use super::program::{SERVICES, Services, map_of};
use super::{EGRESS, INGRESS};

pub struct ReceiverStatus {
    pub interface: String,
    /// Whether it is attached by tcx links, and not by classic filters.
    pub has_links: bool,
    pub served: Vec<Served>,
    pub cluster: ClusterAddresses,
    /// What keeps it from working, or may.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Served {
    pub vip: IpAddr,
    pub protocol: Protocol,
    pub forward: Forward,
    pub ports: PortRange,
    /// Where the node's programs get the packets.
    pub node: IpAddr,
}

pub async fn status(handle: &Handle, host: &Host) -> Result<Vec<ReceiverStatus>> {
    let mut all = Vec::new();
    for link in host.links.values() {
        let Some((services, has_links)) = services_on(handle, link.index).await? else { continue };
        let served = served(&services);
        let mut problems = Vec::new();
        for hook in [INGRESS, EGRESS] {
            problems.extend(hook.obstacle(handle, link.index).await?);
        }
        let is_gone = |it: &&Served| !host.addresses_on(link.index).any(|own| own == it.node);
        let gone = served.iter().find(is_gone);
        problems.extend(gone.map(|it| format!("the interface no longer has {}", it.node)));
        let (interface, cluster) = (link.name.clone(), ClusterAddresses::read(&services));
        all.push(ReceiverStatus { interface, has_links, served, cluster, problems });
    }
    Ok(all)
}

/// Also says whether its program has a tcx link.
async fn services_on(handle: &Handle, ifindex: u32) -> Result<Option<(Services, bool)>> {
    // The program may be replaced or removed before its map is open.
    for _ in 0..3 {
        let Some((program, link)) = INGRESS.find(handle, ifindex).await? else { return Ok(None) };
        if let Some(services) = map_of(program, SERVICES) {
            return Ok(Some((services, link.is_some())));
        }
    }
    bail!("cannot read the receiver's BPF maps")
}

fn served(services: &Services) -> Vec<Served> {
    let blocks = services.keys().filter(|key| { key.data }.protocol != 0).filter_map(|key| {
        let (service, data) = (services.get(&key).ok()?, key.data);
        let is_mode = |it: &&Forward| service.tunnels == Modes::of(it.datapath_modes());
        let first = u16::from_be(data.port);
        let free = (size_of::<ServiceKey>() as u32 * 8).saturating_sub(key.bits).min(16);
        Some(Served {
            vip: data.address().into(),
            protocol: if data.protocol == u16::from(TCP) { Protocol::Tcp } else { Protocol::Udp },
            forward: *Forward::ALL.iter().find(is_mode)?,
            ports: PortRange { first, last: first | ((1_u32 << free) - 1) as u16 },
            node: service.node.into(),
        })
    });
    let mut blocks: Vec<_> = blocks.collect();
    blocks.sort_by_key(|it| (it.vip, it.protocol, it.ports.first));
    blocks.dedup_by(|next, range| {
        let goes_on = (next.vip, next.protocol, next.forward, next.node)
            == (range.vip, range.protocol, range.forward, range.node)
            && range.ports.last.checked_add(1) == Some(next.ports.first);
        if goes_on {
            range.ports.last = next.ports.last;
        }
        goes_on
    });
    blocks
}
