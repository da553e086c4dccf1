//! Adds and removes addresses, routes and rules, and marks what it adds.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::Handle;
use rtnetlink::packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, CacheInfo};
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType, RouteVia,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::mark::{ADDRESS_METRIC, GATEWAY_TABLE, LOCAL_ROUTE_PROTOCOL, PROTOCOL, RULE_PRIORITY};
use super::parse::FOREVER;
use super::request::acknowledged;
use super::view::{LOOPBACK, PolicyRule, StaticRoute};

/// One write to the kernel. A lifetime is in seconds, and `None` is for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostChange {
    AddAddress {
        link: u32,
        net: IpNet,
        peer: Option<IpAddr>,
        lifetime: Option<u32>,
    },
    /// Only for an address that is ours. It adds the address again if it has gone.
    RenewAddress {
        link: u32,
        net: IpNet,
        peer: Option<IpAddr>,
        lifetime: Option<u32>,
    },
    RemoveAddress {
        link: u32,
        net: IpNet,
        peer: Option<IpAddr>,
    },
    /// Takes the place of the kernel's local route for an IPv6 VIP, which always gives a client on
    /// this host the VIP itself as its source. It goes with the address, or after `lifetime`.
    RenewLocalRoute {
        link: u32,
        vip: IpAddr,
        source: Option<IpAddr>,
        lifetime: u32,
    },
    AddRoute(StaticRoute),
    RemoveRoute(StaticRoute),
    AddRule(PolicyRule),
    RemoveRule(PolicyRule),
    PromoteSecondaries {
        link: u32,
        on: bool,
    },
}

impl HostChange {
    /// What an IPv6 VIP needs beside a lease of so many seconds. It outlasts the address, which the
    /// kernel removes late.
    pub fn leased_local_route(
        link: u32,
        vip: IpAddr,
        source: Option<IpAddr>,
        lease: u32,
    ) -> Option<Self> {
        vip.is_ipv6().then_some(Self::RenewLocalRoute { link, vip, source, lifetime: lease + 2 })
    }

    /// Removing what has already gone succeeds.
    pub async fn send(self, handle: &Handle) -> io::Result<()> {
        let (message, flags) = self.message();
        request(handle, message, flags).await?;
        let superseded = match self {
            Self::RenewLocalRoute { link, vip, source: Some(_), .. } => {
                local_route(link, vip, RouteProtocol::Kernel)
            }
            Self::RemoveAddress { link, net: IpNet::V6(net), .. } => {
                local_route(link, net.addr().into(), LOCAL_ROUTE_PROTOCOL.into())
            }
            _ => return Ok(()),
        };
        request(handle, Message::DelRoute(superseded), 0).await
    }

    /// The request, and its flags.
    pub(super) fn message(self) -> (Message, u16) {
        const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;
        match self {
            Self::AddAddress { link, net, peer, lifetime } => {
                (Message::NewAddress(marked_address(link, net, peer, lifetime)), NEW)
            }
            Self::RenewAddress { link, net, peer, lifetime } => (
                Message::NewAddress(marked_address(link, net, peer, lifetime)),
                NLM_F_CREATE | NLM_F_REPLACE,
            ),
            Self::RemoveAddress { link, net, peer } => {
                (Message::DelAddress(address_message(link, net, peer)), 0)
            }
            Self::RenewLocalRoute { link, vip, source, lifetime } => {
                let mut route = local_route(link, vip, LOCAL_ROUTE_PROTOCOL.into());
                route.attributes.push(RouteAttribute::Expires(lifetime));
                route.attributes.extend(source.map(|it| RouteAttribute::PrefSource(it.into())));
                (Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)
            }
            Self::AddRoute(route) => (Message::NewRoute(route_message(&route)), NEW),
            Self::RemoveRoute(route) => {
                let mut message = route_message(&route);
                message.header.scope = RouteScope::NoWhere;
                (Message::DelRoute(message), 0)
            }
            Self::AddRule(rule) => (Message::NewRule(rule_message(&rule)), NEW),
            Self::RemoveRule(rule) => (Message::DelRule(rule_message(&rule)), 0),
            Self::PromoteSecondaries { link, on } => {
                (Message::SetLink(promote_secondaries(link, on)), 0)
            }
        }
    }
}

async fn request(handle: &Handle, message: Message, flags: u16) -> io::Result<()> {
    const GONE: [i32; 4] = [libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENOENT, libc::ESRCH];
    let removes =
        matches!(message, Message::DelAddress(_) | Message::DelRoute(_) | Message::DelRule(_));
    let is_gone = |error: &io::Error| error.raw_os_error().is_some_and(|it| GONE.contains(&it));
    match acknowledged(handle, message, flags).await {
        Err(error) if removes && is_gone(&error) => Ok(()),
        outcome => outcome,
    }
}

fn local_route(link: u32, address: IpAddr, protocol: RouteProtocol) -> RouteMessage {
    let (table, link) = (libc::RT_TABLE_LOCAL.into(), Some(link));
    let mut message =
        route_message(&StaticRoute { table, to: address.into(), metric: 0, via: None, link });
    (message.header.kind, message.header.protocol) = (RouteType::Local, protocol);
    message
}

/// Sets the sysctl through netlink, which works where `/proc/sys` is read-only.
fn promote_secondaries(link: u32, on: bool) -> LinkMessage {
    const IFLA_INET_CONF: u16 = 1;
    const IPV4_DEVCONF_PROMOTE_SECONDARIES: u16 = 20;
    let nest = |kind: u16, value: &[u8]| {
        [&(value.len() as u16 + 4).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat()
    };
    let setting = nest(IPV4_DEVCONF_PROMOTE_SECONDARIES, &u32::from(on).to_ne_bytes());
    let nested = libc::NLA_F_NESTED as u16;
    let inet = nest(libc::AF_INET as u16 | nested, &nest(IFLA_INET_CONF | nested, &setting));
    let mut message = LinkMessage::default();
    message.header.index = link;
    message.attributes.push(LinkAttribute::Other(DefaultNla::new(libc::IFLA_AF_SPEC, inet)));
    message
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn address_message(link: u32, net: IpNet, peer: Option<IpAddr>) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(net.addr());
    message.header.prefix_len = net.prefix_len();
    message.header.index = link;
    message.attributes = vec![
        AddressAttribute::Local(net.addr()),
        AddressAttribute::Address(peer.unwrap_or(net.addr())),
    ];
    message
}

fn marked_address(
    link: u32,
    net: IpNet,
    peer: Option<IpAddr>,
    lifetime: Option<u32>,
) -> AddressMessage {
    let mut times = CacheInfo::default();
    times.ifa_valid = lifetime.unwrap_or(FOREVER);
    let mut flags = AddressFlags::empty();
    match net {
        IpNet::V4(_) => times.ifa_preferred = times.ifa_valid,
        // With no preferred lifetime it is deprecated, so the host never picks it as a source.
        IpNet::V6(net) => {
            flags |= AddressFlags::Nodad;
            // A routing daemon may take this flag as a request not to redistribute the address.
            flags.set(AddressFlags::Noprefixroute, net.prefix_len() == 128 && link != LOOPBACK);
        }
    }
    let mut message = address_message(link, net, peer);
    message.attributes.extend([
        AddressAttribute::Flags(flags),
        AddressAttribute::CacheInfo(times),
        AddressAttribute::Protocol(PROTOCOL.into()),
        AddressAttribute::RoutePriority(ADDRESS_METRIC),
    ]);
    message
}

fn route_message(route: &StaticRoute) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(route.to.addr());
    message.header.destination_prefix_length = route.to.prefix_len();
    message.header.protocol = PROTOCOL.into();
    message.header.kind = RouteType::Unicast;
    message.header.scope =
        if route.via.is_some() { RouteScope::Universe } else { RouteScope::Link };
    message.attributes = vec![
        RouteAttribute::Table(route.table),
        RouteAttribute::Destination(route.to.addr().into()),
        RouteAttribute::Priority(route.metric),
    ];
    message.attributes.extend(route.link.map(RouteAttribute::Oif));
    message.attributes.extend(route.via.map(|via| match (via, route.to) {
        (IpAddr::V6(via), IpNet::V4(_)) => RouteAttribute::Via(RouteVia::Inet6(via)),
        _ => RouteAttribute::Gateway(via.into()),
    }));
    message
}

fn rule_message(rule: &PolicyRule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(rule.from);
    message.header.src_len = IpNet::from(rule.from).prefix_len();
    message.header.dst_len = rule.to.prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Source(rule.from),
        RuleAttribute::Destination(rule.to.addr()),
        RuleAttribute::Table(GATEWAY_TABLE),
        RuleAttribute::Priority(RULE_PRIORITY),
        RuleAttribute::Protocol(PROTOCOL.into()),
    ];
    message
}

#[test]
fn address_is_known_as_ours_on_a_kernel_that_drops_its_protocol() {
    let net = "198.18.0.100/32".parse().unwrap();
    let mut message = marked_address(2, net, None, None);
    message.attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Protocol(_)));
    assert!(super::mark::is_ours(&message));
    assert!(!super::mark::is_ours(&address_message(2, net, None)));
}
