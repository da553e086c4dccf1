//! Reads and changes addresses, routes and rules, and marks what it adds.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::MulticastGroup as Group;
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REPLACE,
    NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, CacheInfo,
};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType, RouteVia,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::view::{Address, Host, LOOPBACK, Link, Route, Rule};

use super::query;

/// The protocol of every address, route and rule that we add.
pub const ADDRESS_PROTOCOL: u8 = 70;
/// The second mark on our addresses, for kernels without `IFA_PROTO` (before Linux 5.18).
const ADDRESS_METRIC: u32 = 17996;
const RULE_PRIORITY: u32 = 17996;
/// Holds the default routes of `reply_via_gateway`.
pub const GATEWAY_TABLE: u32 = 17996;
const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
const FOREVER: u32 = u32::MAX;

/// Whether a Fairlead daemon added this address.
pub fn is_ours(message: &AddressMessage) -> bool {
    message.attributes.iter().any(|attribute| match attribute {
        AddressAttribute::Protocol(protocol) => u8::from(*protocol) == ADDRESS_PROTOCOL,
        AddressAttribute::RoutePriority(metric) => *metric == ADDRESS_METRIC,
        _ => false,
    })
}

pub struct Netlink {
    handle: rtnetlink::Handle,
    changed: Arc<Notify>,
    /// Each ends at its socket's first error.
    tasks: JoinSet<()>,
    broken: bool,
}

impl Netlink {
    /// `changed` is notified of each outside change that may matter, and when events were lost.
    pub fn open(changed: Arc<Notify>) -> io::Result<Self> {
        // Strict checking makes the kernel filter dumps, and the host may hold a full BGP table.
        let (connection, handle, _) = rtnetlink::new_connection_with_strict_check()?;
        let mut tasks = JoinSet::new();
        tasks.spawn(connection);

        // Events have their own socket, so that a flood of them cannot push out an answer.
        let (connection, _, mut events) = rtnetlink::new_multicast_connection(&[
            Group::Link,
            Group::Ipv4Ifaddr,
            Group::Ipv6Ifaddr,
            Group::Ipv4Route,
            Group::Ipv6Route,
            Group::Ipv4Rule,
            Group::Ipv6Rule,
        ])?;
        tasks.spawn(connection);
        let listener = changed.clone();
        tasks.spawn(async move {
            while let Some((event, _)) = events.next().await {
                if matters(&event.payload) {
                    listener.notify_one();
                }
            }
        });
        Ok(Self { handle, changed, tasks, broken: false })
    }

    /// Replaces the sockets if one has failed. Until that works, requests report the trouble.
    pub fn repair(&mut self) {
        self.broken |= self.tasks.try_join_next().is_some();
        if self.broken
            && let Ok(fresh) = Self::open(self.changed.clone())
        {
            *self = fresh;
            self.changed.notify_one();
        }
    }

    pub async fn read(&self, with_gateways: bool) -> io::Result<Host> {
        for _ in 0..4 {
            match self.read_once(with_gateways).await {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
        Err(io::Error::other("they keep changing"))
    }

    async fn read_once(&self, with_gateways: bool) -> io::Result<Host> {
        let mut host = Host::default();
        let mut requests = vec![
            Message::GetLink(LinkMessage::default()),
            Message::GetAddress(AddressMessage::default()),
        ];
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut routes = RouteMessage::default();
            routes.header.address_family = family;
            if !with_gateways {
                routes.header.protocol = ADDRESS_PROTOCOL.into();
            }
            let mut rules = RuleMessage::default();
            rules.header.family = family;
            requests.extend([Message::GetRoute(routes), Message::GetRule(rules)]);
        }
        let mut defaults = Vec::new();
        for request in requests {
            let optional = matches!(request, Message::GetRoute(_) | Message::GetRule(_));
            let outcome = self.request(request, NLM_F_DUMP, |answer| match answer {
                Message::NewLink(link) => host.links.extend(parse_link(&link)),
                Message::NewAddress(address) if is_ours(&address) => {
                    host.ours.extend(parse_address(&address))
                }
                Message::NewAddress(address) => host.own.extend(parse_address(&address)),
                Message::NewRule(rule) => host.rules.extend(parse_our_rule(&rule)),
                Message::NewRoute(route) if is_our_protocol(route.header.protocol) => {
                    host.routes.extend(parse_route(&route));
                }
                Message::NewRoute(route) if route.header.destination_prefix_length == 0 => {
                    defaults.extend(parse_route(&route).filter(|route| route.table == MAIN_TABLE));
                }
                _ => {}
            });
            match outcome.await {
                // The kernel has no IPv6, or no policy routing.
                Err(error)
                    if optional
                        && matches!(
                            error.raw_os_error(),
                            Some(libc::EAFNOSUPPORT | libc::ENOTSUP)
                        ) => {}
                outcome => outcome?,
            }
        }
        defaults.sort_by_key(|route| route.metric);
        host.gateways = defaults.iter().filter_map(|route| route.via.zip(route.link)).collect();
        Ok(host)
    }

    pub async fn add_address(
        &self,
        link: u32,
        net: IpNet,
        lifetime: Option<u32>,
    ) -> io::Result<()> {
        self.change(
            Message::NewAddress(marked_address(link, net, lifetime)),
            NLM_F_CREATE | NLM_F_EXCL,
        )
        .await
    }

    /// Only for an address that is ours.
    pub async fn renew_address(
        &self,
        link: u32,
        net: IpNet,
        lifetime: Option<u32>,
    ) -> io::Result<()> {
        self.change(
            Message::NewAddress(marked_address(link, net, lifetime)),
            NLM_F_CREATE | NLM_F_REPLACE,
        )
        .await
    }

    pub async fn remove_address(&self, link: u32, net: IpNet) -> io::Result<()> {
        self.remove(Message::DelAddress(address_message(link, net))).await
    }

    pub async fn add_route(&self, route: &Route) -> io::Result<()> {
        self.change(Message::NewRoute(route_message(route)), NLM_F_CREATE | NLM_F_EXCL).await
    }

    pub async fn remove_route(&self, route: &Route) -> io::Result<()> {
        let mut message = route_message(route);
        message.header.scope = RouteScope::NoWhere;
        self.remove(Message::DelRoute(message)).await
    }

    pub async fn add_rule(&self, rule: &Rule) -> io::Result<()> {
        self.change(Message::NewRule(rule_message(rule)), NLM_F_CREATE | NLM_F_EXCL).await
    }

    pub async fn remove_rule(&self, rule: &Rule) -> io::Result<()> {
        self.remove(Message::DelRule(rule_message(rule))).await
    }

    /// Sets the sysctl through netlink, which works where `/proc/sys` is read-only.
    pub async fn set_promote_secondaries(&self, link: u32, on: bool) -> io::Result<()> {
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
        self.change(Message::SetLink(message), 0).await
    }

    async fn remove(&self, message: Message) -> io::Result<()> {
        const GONE: [i32; 4] = [libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENOENT, libc::ESRCH];
        match self.change(message, 0).await {
            Err(error) if error.raw_os_error().is_some_and(|code| GONE.contains(&code)) => Ok(()),
            outcome => outcome,
        }
    }

    async fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.request(message, NLM_F_ACK | flags, drop).await
    }

    async fn request(
        &self,
        message: Message,
        flags: u16,
        mut visit: impl FnMut(Message),
    ) -> io::Result<()> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        let mut answers = self.handle.clone().request(request).map_err(io::Error::other)?;
        let mut outcome = Ok(());
        while let Some(answer) = answers.next().await {
            // A dump that a change interrupted may have skipped an entry.
            if answer.header.flags & NLM_F_DUMP_INTR != 0 {
                outcome = Err(io::ErrorKind::Interrupted.into());
            }
            match answer.payload {
                NetlinkPayload::InnerMessage(message) => visit(message),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => {}
            }
        }
        outcome
    }
}

fn matters(event: &NetlinkPayload<Message>) -> bool {
    match event {
        NetlinkPayload::InnerMessage(Message::NewAddress(address)) => !is_ours(address),
        NetlinkPayload::InnerMessage(Message::NewRoute(route) | Message::DelRoute(route)) => {
            is_our_protocol(route.header.protocol) || route.header.destination_prefix_length == 0
        }
        _ => true,
    }
}

fn is_our_protocol(protocol: RouteProtocol) -> bool {
    u8::from(protocol) == ADDRESS_PROTOCOL
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The first attribute of a variant.
macro_rules! attribute {
    ($attributes:expr, $variant:path) => {
        $attributes
            .iter()
            .find_map(|attribute| if let $variant(value) = attribute { Some(value) } else { None })
    };
}

fn parse_link(message: &LinkMessage) -> Option<Link> {
    Some(Link {
        index: message.header.index,
        name: attribute!(message.attributes, LinkAttribute::IfName)?.clone(),
        running: message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        mac: attribute!(message.attributes, LinkAttribute::Address)
            .and_then(|mac| mac[..].try_into().ok()),
        vlan_parent: query::vlan(&message.attributes).map(|(parent, _)| parent),
    })
}

fn parse_address(message: &AddressMessage) -> Option<Address> {
    let AddressMessage { header, attributes, .. } = message;
    let address = attribute!(attributes, AddressAttribute::Local)
        .or(attribute!(attributes, AddressAttribute::Address))?;
    let lifetime = attribute!(attributes, AddressAttribute::CacheInfo).map(|times| times.ifa_valid);
    Some(Address {
        link: header.index,
        net: IpNet::new(*address, header.prefix_len).ok()?,
        secondary: address.is_ipv4() && header.flags.contains(AddressHeaderFlags::Secondary),
        usable: !header
            .flags
            .intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed),
        lifetime: lifetime.filter(|seconds| *seconds != FOREVER),
    })
}

fn parse_route(message: &RouteMessage) -> Option<Route> {
    let RouteMessage { header, attributes, .. } = message;
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => Some(IpAddr::V4(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::V6(*address)),
        _ => None,
    };
    let everywhere = match header.address_family {
        AddressFamily::Inet => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
        AddressFamily::Inet6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        _ => return None,
    };
    let to = attribute!(attributes, RouteAttribute::Destination).and_then(ip).unwrap_or(everywhere);
    let first_hop = attribute!(attributes, RouteAttribute::MultiPath).and_then(|hops| hops.first());
    let hop = first_hop.map_or(attributes, |hop| &hop.attributes);
    let via = match attribute!(hop, RouteAttribute::Via) {
        Some(RouteVia::Inet6(address)) => Some(IpAddr::V6(*address)),
        _ => attribute!(hop, RouteAttribute::Gateway).and_then(ip),
    };
    Some(Route {
        table: attribute!(attributes, RouteAttribute::Table)
            .copied()
            .unwrap_or(header.table.into()),
        to: IpNet::new(to, header.destination_prefix_length).ok()?,
        metric: attribute!(attributes, RouteAttribute::Priority).copied().unwrap_or(0),
        via,
        link: first_hop.map(|hop| hop.interface_index).or(attribute!(
            attributes,
            RouteAttribute::Oif
        )
        .copied()),
    })
}

fn parse_our_rule(message: &RuleMessage) -> Option<Rule> {
    let RuleMessage { header, attributes, .. } = message;
    attribute!(attributes, RuleAttribute::Protocol)
        .filter(|protocol| is_our_protocol(**protocol))?;
    Some(Rule {
        from: *attribute!(attributes, RuleAttribute::Source)?,
        to: IpNet::new(*attribute!(attributes, RuleAttribute::Destination)?, header.dst_len)
            .ok()?,
    })
}

fn address_message(link: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(net.addr());
    message.header.prefix_len = net.prefix_len();
    message.header.index = link;
    message.attributes =
        vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}

fn marked_address(link: u32, net: IpNet, lifetime: Option<u32>) -> AddressMessage {
    let mut times = CacheInfo::default();
    times.ifa_valid = lifetime.unwrap_or(FOREVER);
    let mut flags = AddressFlags::empty();
    match net {
        IpNet::V4(_) => times.ifa_preferred = times.ifa_valid,
        // With no preferred lifetime it is deprecated, so the host never picks it as a source.
        IpNet::V6(net) => {
            flags |= AddressFlags::Nodad;
            // A routing daemon may take this flag as a wish not to redistribute the address.
            flags.set(AddressFlags::Noprefixroute, net.prefix_len() == 128 && link != LOOPBACK);
        }
    }
    let mut message = address_message(link, net);
    message.attributes.extend([
        AddressAttribute::Flags(flags),
        AddressAttribute::CacheInfo(times),
        AddressAttribute::Protocol(ADDRESS_PROTOCOL.into()),
        AddressAttribute::RoutePriority(ADDRESS_METRIC),
    ]);
    message
}

fn route_message(route: &Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(route.to.addr());
    message.header.destination_prefix_length = route.to.prefix_len();
    message.header.protocol = ADDRESS_PROTOCOL.into();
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

fn rule_message(rule: &Rule) -> RuleMessage {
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
        RuleAttribute::Protocol(ADDRESS_PROTOCOL.into()),
    ];
    message
}

#[test]
fn address_is_known_as_ours_on_a_kernel_that_drops_its_protocol() {
    let net = "198.18.0.100/32".parse().unwrap();
    let mut message = marked_address(2, net, None);
    message.attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Protocol(_)));
    assert!(is_ours(&message));
    assert!(!is_ours(&address_message(2, net)));
}
