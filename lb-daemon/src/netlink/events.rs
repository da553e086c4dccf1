//! The kernel's notifications, and what each means for a [`HostView`].

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::io;

use rtnetlink::MulticastGroup as Group;
use rtnetlink::packet_core::{NLM_F_REPLACE, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::address::AddressMessage;
use rtnetlink::packet_route::route::RouteMessage;
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{AsyncSocket, TokioSocket};

use super::mark::{is_our_protocol, is_ours};
use super::parse;
use super::view::{Address, HostView, LOOPBACK, is_link_local};
use lb_core::topology::Link;

const MAX_EVENT_BYTES: usize = 64 << 10;

/// `RTM_NEWNEXTHOP` and `RTM_DELNEXTHOP`.
pub const NEXTHOP_EVENTS: [u16; 2] = [104, 105];

pub type Event = NetlinkMessage<Message>;

/// The library cannot read a next-hop object, so that event has only its header.
fn decode(bytes: &[u8]) -> io::Result<Event> {
    let kind = bytes.get(4..6).map(|kind| u16::from_ne_bytes([kind[0], kind[1]]));
    let Some(kind) = kind.filter(|kind| NEXTHOP_EVENTS.contains(kind)) else {
        return Event::deserialize(bytes).map_err(io::Error::other);
    };
    let mut event = Event::new(Default::default(), NetlinkPayload::Noop);
    event.header.message_type = kind;
    Ok(event)
}

/// It is read directly, not by a task: the kernel queues a change's events before it acknowledges
/// the change, so an empty socket means that all of them have been seen.
pub struct EventSocket {
    socket: TokioSocket,
    buffer: Vec<u8>,
}

impl EventSocket {
    /// For links, addresses, routes and rules, and any `more` groups.
    pub fn open(more: &[Group]) -> io::Result<Self> {
        let groups = [
            Group::Link,
            Group::Ipv4Ifaddr,
            Group::Ipv6Ifaddr,
            Group::Ipv4Route,
            Group::Ipv6Route,
            Group::Ipv4Rule,
            Group::Ipv6Rule,
        ];
        Self::of(&[&groups, more].concat())
    }

    pub fn of(groups: &[Group]) -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind_auto()?;
        for &group in groups {
            socket.socket_ref().add_membership(group as u32)?;
        }
        Ok(Self { socket, buffer: Vec::with_capacity(MAX_EVENT_BYTES) })
    }

    /// An error means that events were lost. It loses nothing when it is cancelled.
    pub async fn next(&mut self) -> io::Result<Event> {
        self.buffer.clear();
        poll_fn(|context| self.socket.poll_recv(context, &mut self.buffer)).await?;
        decode(&self.buffer)
    }

    /// The same, if an event is waiting.
    pub fn try_next(&mut self) -> Option<io::Result<Event>> {
        self.buffer.clear();
        match self.socket.socket_ref().recv(&mut self.buffer, libc::MSG_DONTWAIT) {
            Ok(_) => Some(decode(&self.buffer)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Err(error) => Some(Err(error)),
        }
    }
}

/// What a view must keep true, beside the host's addresses and all that Fairlead added.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Watched {
    /// By name. The VLAN devices on these links are watched too.
    pub links: BTreeSet<String>,
    pub gateways: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The event is unrelated, or the echo of our own change.
    None,
    /// Something of ours was changed from outside, and the view now shows it.
    Updated,
    /// The view must be read again. IPv4 routes go with their link or address, with no event.
    Stale,
}

impl Effect {
    fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::None }
    }
}

pub fn apply(view: &mut HostView, watched: &Watched, event: Event) -> Effect {
    let replaces = event.header.flags & NLM_F_REPLACE != 0;
    let NetlinkPayload::InnerMessage(message) = event.payload else { return Effect::None };
    match message {
        // A bridge sends these of its ports, in its own family.
        Message::NewLink(link) | Message::DelLink(link)
            if link.header.interface_family != AddressFamily::Unspec =>
        {
            Effect::None
        }
        Message::NewLink(link) => link_changed(view, watched, &parse::link(&link), true),
        Message::DelLink(link) => link_changed(view, watched, &parse::link(&link), false),
        Message::NewAddress(address) => address_changed(view, watched, &address, true),
        Message::DelAddress(address) => address_changed(view, watched, &address, false),
        Message::NewRoute(route) if replaces && displaces_ours(view, &route) => Effect::Stale,
        Message::NewRoute(route) if is_our_protocol(route.header.protocol) => {
            view.routes.extend(parse::route(&route));
            Effect::None
        }
        Message::DelRoute(route) if is_our_protocol(route.header.protocol) => {
            Effect::Updated.only_if(parse::route(&route).is_some_and(|it| view.routes.remove(&it)))
        }
        Message::NewRoute(route) => foreign_route_changed(view, watched, &route, true),
        Message::DelRoute(route) => foreign_route_changed(view, watched, &route, false),
        Message::NewRule(rule) => {
            view.rules.extend(parse::our_rule(&rule));
            Effect::None
        }
        Message::DelRule(rule) => {
            Effect::Updated.only_if(parse::our_rule(&rule).is_some_and(|it| view.rules.remove(&it)))
        }
        _ => Effect::None,
    }
}

/// The kernel sends no event for the route that another replaces.
fn displaces_ours(view: &HostView, message: &RouteMessage) -> bool {
    parse::route(message).is_some_and(|route| view.routes_like(&route).next().is_some())
}

fn foreign_route_changed(
    view: &mut HostView,
    watched: &Watched,
    message: &RouteMessage,
    exists: bool,
) -> Effect {
    let Some(local) = parse::kernel_local_route(message) else {
        return Effect::Stale.only_if(watched.gateways && parse::default_route(message).is_some());
    };
    if !exists {
        view.kernel_local_routes.remove(&local);
        return Effect::None;
    }
    let is_leased = view.ours.find(local.1).is_some_and(|it| it.lifetime.is_some());
    Effect::Updated.only_if(is_leased && view.kernel_local_routes.insert(local))
}

fn is_watched(view: &HostView, watched: &Watched, link: &Link) -> bool {
    let is_named = |link: &Link| watched.links.contains(&link.name);
    link.index == LOOPBACK
        || is_named(link)
        || link.vlan.and_then(|(parent, _)| view.links.get(&parent)).is_some_and(is_named)
        || view.gateways.iter().any(|(_, index)| *index == link.index)
        || view.routes.iter().any(|route| route.link == Some(link.index))
}

fn link_changed(view: &HostView, watched: &Watched, link: &Link, exists: bool) -> Effect {
    let state = |link: &Link| (link.name.clone(), link.up, link.admin_up, link.mac, link.vlan);
    let known = view.links.get(&link.index);
    let differs = known.map(state) != exists.then(|| state(link));
    let matters = |link| is_watched(view, watched, link);
    Effect::Stale.only_if(differs && (matters(link) || known.is_some_and(matters)))
}

fn address_changed(
    view: &mut HostView,
    watched: &Watched,
    message: &AddressMessage,
    exists: bool,
) -> Effect {
    let Some(address) = parse::address(message) else { return Effect::None };
    match (is_ours(message), exists) {
        (false, _) => own_address_changed(view, watched, address, exists),
        (true, true) => {
            let known = view.ours.insert(address);
            // Which address is primary matters only where the host has a secondary one.
            let differs = |known: Address| {
                known.lifetime.is_some() != address.lifetime.is_some()
                    || known.secondary != address.secondary
                        && view.own.iter().any(|own| own.secondary)
            };
            Effect::Updated.only_if(known.is_none_or(differs))
        }
        (true, false) => {
            let known = view.ours.remove(address.link, address.net);
            if address.net.addr().is_ipv4() && flushes_routes(view, address.link) {
                Effect::Stale
            } else {
                Effect::Updated.only_if(known.is_some())
            }
        }
    }
}

/// Whether a link has lost its last IPv4 address, and so any IPv4 route of ours through it.
fn flushes_routes(view: &HostView, link: u32) -> bool {
    !view.routes.is_empty()
        && !view.addresses().any(|other| other.link == link && other.net.addr().is_ipv4())
}

fn own_address_changed(
    view: &HostView,
    watched: &Watched,
    address: Address,
    exists: bool,
) -> Effect {
    let on_link = || view.own.iter().filter(|own| own.link == address.link);
    // Each container's veth has one, and they come and go.
    let is_stray = is_link_local(address.net.addr())
        && on_link().all(|own| is_link_local(own.net.addr()))
        && !view.links.get(&address.link).is_some_and(|link| is_watched(view, watched, link));
    // DHCP and router advertisements renew lifetimes, which changes nothing here.
    let state = |address: &Address| (address.secondary, address.usable);
    let known = on_link().find(|own| own.net == address.net);
    let differs = known.map(state) != exists.then(|| state(&address));
    Effect::Stale.only_if(differs && !is_stray)
}
