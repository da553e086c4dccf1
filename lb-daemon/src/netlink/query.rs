//! Reads links, addresses, routes, rules and neighbours from the kernel.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::address::{AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::packet_route::neighbour::{NeighbourFlags, NeighbourMessage, NeighbourState};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteMetric, RouteType};
use rtnetlink::packet_route::rule::RuleMessage;
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::mark::{PROTOCOL, is_our_protocol, is_ours};
use super::parse::{self, attribute};
use super::request::{Dump, dump};
use super::view::HostView;
use lb_core::topology::Host;

const EPHEMERAL_PORTS: &str = "/proc/sys/net/ipv4/ip_local_port_range";

/// The part of the [`HostView`] that forwarding depends on.
pub async fn host(handle: &Handle) -> Result<Host> {
    let view = interfaces(handle).await?;
    let range = std::fs::read_to_string(EPHEMERAL_PORTS)
        .with_context(|| format!("cannot read {EPHEMERAL_PORTS}"))?;
    let mut ports = range.split_whitespace().filter_map(|port| port.parse().ok());
    Ok(Host {
        links: view.links,
        addresses: view.own.iter().map(|own| (own.link, own.net)).collect(),
        ephemeral: ports
            .next()
            .zip(ports.next())
            .with_context(|| format!("{EPHEMERAL_PORTS} is not a range"))?,
    })
}

/// Only the links and addresses. An interrupted dump will do, since adding thousands of VIPs
/// interrupts every dump for a while.
pub async fn interfaces(handle: &Handle) -> Result<HostView> {
    let read = read_interfaces(handle).await.context("cannot list the interfaces")?;
    Ok(read.0)
}

/// Also says whether a dump was interrupted.
async fn read_interfaces(handle: &Handle) -> io::Result<(HostView, bool)> {
    let links = dump(handle, Message::GetLink(LinkMessage::default()), |answer| {
        let Message::NewLink(message) = answer else { return None };
        Some((message.header.index, parse::link(&message)))
    })
    .await?;
    let mut addresses = dump(handle, Message::GetAddress(AddressMessage::default()), |answer| {
        let Message::NewAddress(message) = answer else { return None };
        // For IPv6 this flag marks a temporary address.
        let comes_last = message.header.flags.contains(AddressHeaderFlags::Secondary);
        Some((comes_last, is_ours(&message), parse::address(&message)?))
    })
    .await?;
    addresses.entries.sort_by_key(|(comes_last, ..)| *comes_last);
    let mut view = HostView { links: links.entries.into_iter().collect(), ..HostView::default() };
    for (_, ours, address) in addresses.entries {
        if ours {
            view.ours.insert(address);
        } else {
            view.own.push(address);
        }
    }
    Ok((view, links.interrupted || addresses.interrupted))
}

/// The whole view. Finding the gateways takes a pass over every route of the host; without them,
/// a socket with strict checking has the kernel send only ours.
pub(super) async fn view(handle: &Handle, with_gateways: bool) -> io::Result<HostView> {
    let (mut view, mut interrupted) = read_interfaces(handle).await?;
    let mut defaults = Vec::new();
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut request = RouteMessage::default();
        request.header.address_family = family;
        if !with_gateways {
            request.header.protocol = PROTOCOL.into();
        }
        let routes = dump(handle, Message::GetRoute(request), |answer| match answer {
            Message::NewRoute(route) if is_our_protocol(route.header.protocol) => {
                Some((true, parse::route(&route)?))
            }
            Message::NewRoute(route) => Some((false, parse::default_route(&route)?)),
            _ => None,
        });
        let routes = or_empty(routes.await)?;
        for (ours, route) in routes.entries {
            if ours {
                view.routes.insert(route);
            } else {
                defaults.push(route);
            }
        }

        let mut request = RuleMessage::default();
        request.header.family = family;
        let rules = dump(handle, Message::GetRule(request), |answer| match answer {
            Message::NewRule(rule) => parse::our_rule(&rule),
            _ => None,
        });
        let rules = or_empty(rules.await)?;
        view.rules.extend(rules.entries);
        interrupted |= routes.interrupted || rules.interrupted;
    }
    if interrupted {
        return Err(io::Error::other("they keep changing"));
    }
    defaults.sort_by_key(|route| route.metric);
    view.gateways = defaults.iter().filter_map(|route| route.via.zip(route.link)).collect();
    Ok(view)
}

/// A kernel may have no IPv6, or no policy routing.
fn or_empty<T>(dump: io::Result<Dump<T>>) -> io::Result<Dump<T>> {
    match dump {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::ENOTSUP)) => {
            Ok(Dump { entries: Vec::new(), interrupted: false })
        }
        dump => dump,
    }
}

pub async fn neighbours(handle: &Handle) -> Result<Vec<NeighbourMessage>> {
    handle.neighbours().get().execute().try_collect().await.context("cannot list the neighbours")
}

/// Has the kernel resolve or confirm a neighbour, as if a packet were waiting for it.
pub async fn refresh_neighbour(handle: &Handle, link: u32, address: IpAddr) {
    let request = handle.neighbours().add(link, address).state(NeighbourState::None);
    // A failure shows as a neighbour that stays unknown, and is tried again.
    let _ = request.flags(NeighbourFlags::Use).replace().execute().await;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KernelRoute {
    pub local: bool,
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
}

/// The kernel gave no answer, which says nothing about its routes.
pub struct Unanswered;

/// The route that the host would take, or `None` if it has none.
pub async fn route(handle: &Handle, to: IpAddr) -> Result<Option<KernelRoute>, Unanswered> {
    let mut question = RouteMessage::default();
    (question.header.address_family, question.header.destination_prefix_length) = match to {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    question.attributes.push(RouteAttribute::Destination(to.into()));
    let answer = match std::pin::pin!(handle.route().get(question).execute()).try_next().await {
        Ok(Some(answer)) => answer,
        Err(rtnetlink::Error::NetlinkError(error))
            if ![libc::ENOBUFS, libc::ENOMEM].contains(&-error.raw_code()) =>
        {
            return Ok(None);
        }
        _ => return Err(Unanswered),
    };
    let RouteMessage { header, attributes, .. } = answer;
    let metrics = attribute!(attributes, RouteAttribute::Metrics);
    let route = KernelRoute {
        local: header.kind == RouteType::Local,
        link: attribute!(attributes, RouteAttribute::Oif).copied().unwrap_or(0),
        gateway: parse::gateway(&attributes),
        source: attribute!(attributes, RouteAttribute::PrefSource).and_then(parse::ip),
        mtu: metrics.and_then(|metrics| attribute!(metrics, RouteMetric::Mtu)).copied(),
    };
    Ok((route.local || header.kind == RouteType::Unicast).then_some(route))
}
