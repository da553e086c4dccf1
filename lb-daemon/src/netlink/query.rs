//! Questions to the kernel about links, addresses, routes and neighbours.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::Handle;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoData, InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp,
};
use rtnetlink::packet_route::neighbour::{NeighbourFlags, NeighbourMessage, NeighbourState};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia,
};

use super::is_ours;
use lb_core::topology::{Host, Link, XdpMode};

const EPHEMERAL_PORTS: &str = "/proc/sys/net/ipv4/ip_local_port_range";

pub async fn host(handle: &Handle) -> Result<Host> {
    let links: Vec<_> =
        handle.link().get().execute().try_collect().await.context("cannot list the interfaces")?;
    let mut addresses: Vec<_> = handle
        .address()
        .get()
        .execute()
        .try_collect()
        .await
        .context("cannot list the addresses")?;
    // For IPv6 this flag marks a temporary address. Lasting ones come first.
    addresses.sort_by_key(|message| message.header.flags.contains(AddressHeaderFlags::Secondary));
    let range = std::fs::read_to_string(EPHEMERAL_PORTS)
        .with_context(|| format!("cannot read {EPHEMERAL_PORTS}"))?;
    let mut ports = range.split_whitespace().filter_map(|port| port.parse().ok());
    Ok(Host {
        links: links.into_iter().map(link).map(|link| (link.index, link)).collect(),
        addresses: addresses
            .iter()
            .filter(|message| !is_ours(message))
            .filter_map(address)
            .collect(),
        ephemeral: ports
            .next()
            .zip(ports.next())
            .with_context(|| format!("{EPHEMERAL_PORTS} is not a range"))?,
    })
}

fn link(message: LinkMessage) -> Link {
    let header = message.header;
    let mut link = Link {
        name: String::new(),
        index: header.index,
        mac: None,
        mtu: 0,
        up: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        loopback: header.flags.contains(LinkFlags::Loopback),
        vlan: vlan(&message.attributes),
        xdp: None,
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Address(mac) if header.link_layer_type == LinkLayerType::Ether => {
                link.mac = mac.try_into().ok()
            }
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Xdp(details) => {
                link.xdp = details.iter().find_map(|detail| match *detail {
                    LinkXdp::DrvProgId(id) | LinkXdp::HwProgId(id) => Some((XdpMode::Native, id)),
                    LinkXdp::SkbProgId(id) => Some((XdpMode::Generic, id)),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    link
}

/// For a VLAN device, its parent's index and its id.
pub fn vlan(attributes: &[LinkAttribute]) -> Option<(u32, u16)> {
    let (mut parent, mut id) = (None, None);
    for attribute in attributes {
        match attribute {
            LinkAttribute::Link(index) => parent = Some(*index),
            LinkAttribute::LinkInfo(details) => id = details.iter().find_map(vlan_id),
            _ => {}
        }
    }
    parent.zip(id)
}

fn vlan_id(detail: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vlan(settings)) = detail else { return None };
    settings
        .iter()
        .find_map(|setting| if let InfoVlan::Id(id) = setting { Some(*id) } else { None })
}

fn address(message: &AddressMessage) -> Option<(u32, IpNet)> {
    // With a peer, `Address` is the far end and `Local` ours.
    let mut found = None;
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => found = Some(*address),
            AddressAttribute::Address(address) => found = found.or(Some(*address)),
            _ => {}
        }
    }
    Some((message.header.index, IpNet::new(found?, message.header.prefix_len).ok()?))
}

pub async fn neighbours(handle: &Handle) -> Result<Vec<NeighbourMessage>> {
    handle.neighbours().get().execute().try_collect().await.context("cannot list the neighbours")
}

/// Has the kernel resolve or confirm a neighbour, as if a packet were waiting for it.
pub async fn prod_neighbour(handle: &Handle, link: u32, address: IpAddr) {
    let request = handle.neighbours().add(link, address).state(NeighbourState::None);
    // A failure shows as a neighbour that stays unknown, and is tried again.
    let _ = request.flags(NeighbourFlags::Use).replace().execute().await;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Route {
    pub local: bool,
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
}

/// The kernel gave no answer, which says nothing about its routes.
pub struct Unanswered;

/// The route that the host would take, or `None` if it has none.
pub async fn route(handle: &Handle, to: IpAddr) -> Result<Option<Route>, Unanswered> {
    let mut question = RouteMessage::default();
    let (family, destination, bits) = match to {
        IpAddr::V4(v4) => (AddressFamily::Inet, RouteAddress::Inet(v4), 32),
        IpAddr::V6(v6) => (AddressFamily::Inet6, RouteAddress::Inet6(v6), 128),
    };
    (question.header.address_family, question.header.destination_prefix_length) = (family, bits);
    question.attributes.push(RouteAttribute::Destination(destination));
    let answer = match std::pin::pin!(handle.route().get(question).execute()).try_next().await {
        Ok(Some(answer)) => answer,
        Err(rtnetlink::Error::NetlinkError(error))
            if ![libc::ENOBUFS, libc::ENOMEM].contains(&-error.raw_code()) =>
        {
            return Ok(None);
        }
        _ => return Err(Unanswered),
    };
    let mut route = Route { local: answer.header.kind == RouteType::Local, ..Route::default() };
    for attribute in answer.attributes {
        match attribute {
            RouteAttribute::Oif(link) => route.link = link,
            RouteAttribute::Gateway(address) => route.gateway = ip(address),
            RouteAttribute::Via(RouteVia::Inet6(v6)) => route.gateway = Some(v6.into()),
            RouteAttribute::PrefSource(address) => route.source = ip(address),
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| {
                    if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None }
                });
            }
            _ => {}
        }
    }
    Ok((route.local || answer.header.kind == RouteType::Unicast).then_some(route))
}

fn ip(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some(v4.into()),
        RouteAddress::Inet6(v6) => Some(v6.into()),
        _ => None,
    }
}
