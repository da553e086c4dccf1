//! The BGP-4 messages (RFC 4271) that an announce-only speaker needs.
//!
//! A neighbour's UPDATEs are framed and never read, so no route that it holds can upset us.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use crate::ip::octets;

pub const MAX_LENGTH: usize = 4096;
const MARKER: [u8; 16] = [0xff; 16];
const HEADER: usize = 19;
const VERSION: u8 = 4;
/// Stands for a 4-byte AS number where only two bytes fit (RFC 6793).
const AS_TRANS: u16 = 23456;
const UNICAST: u8 = 1;

mod kind {
    pub const OPEN: u8 = 1;
    pub const UPDATE: u8 = 2;
    pub const NOTIFICATION: u8 = 3;
    pub const KEEPALIVE: u8 = 4;
    pub const ROUTE_REFRESH: u8 = 5;
}

mod capability {
    /// The optional parameter that holds capabilities.
    pub const PARAMETER: u8 = 2;
    pub const MULTIPROTOCOL: u8 = 1;
    pub const ROUTE_REFRESH: u8 = 2;
    pub const EXTENDED_NEXT_HOP: u8 = 5;
    pub const GRACEFUL_RESTART: u8 = 64;
    pub const FOUR_BYTE_AS: u8 = 65;
}

/// Each path attribute's flags and type.
mod attribute {
    pub const ORIGIN: [u8; 2] = [0x40, 1];
    pub const AS_PATH: [u8; 2] = [0x40, 2];
    pub const NEXT_HOP: [u8; 2] = [0x40, 3];
    pub const MED: [u8; 2] = [0x80, 4];
    pub const LOCAL_PREF: [u8; 2] = [0x40, 5];
    pub const COMMUNITIES: [u8; 2] = [0xc0, 8];
    pub const MP_REACH: [u8; 2] = [0x80, 14];
    pub const MP_UNREACH: [u8; 2] = [0x80, 15];
    pub const AS4_PATH: [u8; 2] = [0xc0, 17];
    pub const EXTENDED_LENGTH: u8 = 0x10;
}

/// Its value is the address family identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4 = 1,
    Ipv6 = 2,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    fn parse(value: &[u8]) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|family| matches!(value, [0, afi, _, UNICAST] if *afi == *family as u8))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub router_id: Ipv4Addr,
    pub families: Vec<Family>,
    pub four_byte_as: bool,
    /// Takes an IPv6 next hop for IPv4 routes (RFC 8950).
    pub extended_next_hop: bool,
    pub graceful_restart: Option<GracefulRestart>,
}

/// RFC 4724, section 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GracefulRestart {
    pub seconds: u16,
    pub restarted: bool,
    pub forwarding_kept: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    pub code: u8,
    pub subcode: u8,
    pub data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Open(Open),
    Update,
    Notification(Notification),
    Keepalive,
    /// `None` for a family that we do not speak.
    RouteRefresh(Option<Family>),
}

/// The first message and its length, or `None` until all of it is there.
pub fn decode(bytes: &[u8]) -> Result<Option<(Message, usize)>, Notification> {
    let Some(&[marker @ .., high, low, kind]) = bytes.first_chunk::<HEADER>() else {
        return Ok(None);
    };
    let length = usize::from(u16::from_be_bytes([high, low]));
    let bad_length = || Notification { data: vec![high, low], ..Notification::BAD_LENGTH };
    if marker != MARKER {
        return Err(Notification::NOT_SYNCHRONIZED);
    } else if !(HEADER..=MAX_LENGTH).contains(&length) {
        return Err(bad_length());
    }
    let Some(body) = bytes.get(HEADER..length) else { return Ok(None) };
    let message = match (kind, body) {
        (kind::OPEN, _) if body.len() >= 10 => Message::Open(Open::decode(body)?),
        (kind::UPDATE, _) if body.len() >= 4 => Message::Update,
        (kind::NOTIFICATION, &[code, subcode, ref data @ ..]) => {
            Message::Notification(Notification { code, subcode, data: data.into() })
        }
        (kind::KEEPALIVE, []) => Message::Keepalive,
        (kind::ROUTE_REFRESH, _) if body.len() >= 4 => Message::RouteRefresh(Family::parse(body)),
        (kind::OPEN..=kind::ROUTE_REFRESH, _) => return Err(bad_length()),
        _ => return Err(Notification { data: vec![kind], ..Notification::BAD_TYPE }),
    };
    Ok(Some((message, length)))
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&MARKER[..], &((HEADER + body.len()) as u16).to_be_bytes(), &[kind], body].concat()
}

pub fn keepalive() -> Vec<u8> {
    frame(kind::KEEPALIVE, &[])
}

impl Open {
    pub fn encode(&self) -> Vec<u8> {
        let mut list = Vec::new();
        let mut offer =
            |code: u8, value: &[u8]| list.extend([&[code, value.len() as u8], value].concat());
        for family in &self.families {
            offer(capability::MULTIPROTOCOL, &[0, *family as u8, 0, UNICAST]);
        }
        offer(capability::ROUTE_REFRESH, &[]);
        if self.extended_next_hop {
            offer(capability::EXTENDED_NEXT_HOP, &IPV4_BY_IPV6);
        }
        if let Some(restart) = self.graceful_restart {
            let mut value = Vec::from(
                (u16::from(restart.restarted) << 15 | restart.seconds.min(0xfff)).to_be_bytes(),
            );
            for family in &self.families {
                value.extend([0, *family as u8, UNICAST, u8::from(restart.forwarding_kept) << 7]);
            }
            offer(capability::GRACEFUL_RESTART, &value);
        }
        if self.four_byte_as {
            offer(capability::FOUR_BYTE_AS, &self.asn.to_be_bytes());
        }
        let asn = u16::try_from(self.asn).unwrap_or(AS_TRANS).to_be_bytes();
        let parameter = [list.len() as u8 + 2, capability::PARAMETER, list.len() as u8];
        let hold = self.hold_seconds.to_be_bytes();
        frame(
            kind::OPEN,
            &[&[VERSION][..], &asn, &hold, &self.router_id.octets(), &parameter, &list].concat(),
        )
    }

    fn decode(body: &[u8]) -> Result<Self, Notification> {
        let (&[version, as0, as1, hold0, hold1, id @ .., length], rest) =
            body.split_first_chunk::<10>().ok_or(Notification::MALFORMED_OPEN)?;
        if version != VERSION {
            return Err(Notification { data: vec![0, VERSION], ..Notification::BAD_VERSION });
        }
        let mut open = Self {
            asn: u16::from_be_bytes([as0, as1]).into(),
            hold_seconds: u16::from_be_bytes([hold0, hold1]),
            router_id: id.into(),
            families: Vec::new(),
            four_byte_as: false,
            extended_next_hop: false,
            graceful_restart: None,
        };
        // RFC 9072 marks parameters that have two-byte lengths.
        let (length, width, parameters) = match rest {
            [255, high, low, rest @ ..] if length != 0 => {
                (u16::from_be_bytes([*high, *low]), 2, rest)
            }
            _ => (length.into(), 1, rest),
        };
        if parameters.len() != usize::from(length) {
            return Err(Notification::MALFORMED_OPEN);
        }
        let mut multiprotocol = false;
        for (_, list) in
            items(parameters, width)?.into_iter().filter(|(kind, _)| *kind == capability::PARAMETER)
        {
            for (code, value) in items(list, 1)? {
                multiprotocol |= code == capability::MULTIPROTOCOL;
                open.note(code, value);
            }
        }
        if !multiprotocol {
            open.families.push(Family::Ipv4);
        }
        Ok(open)
    }

    fn note(&mut self, code: u8, value: &[u8]) {
        match (code, value) {
            (capability::MULTIPROTOCOL, _) => self.families.extend(Family::parse(value)),
            (capability::FOUR_BYTE_AS, &[a, b, c, d]) => {
                (self.asn, self.four_byte_as) = (u32::from_be_bytes([a, b, c, d]), true)
            }
            (capability::EXTENDED_NEXT_HOP, _) => {
                self.extended_next_hop |= value.as_chunks().0.contains(&IPV4_BY_IPV6)
            }
            (capability::GRACEFUL_RESTART, &[high, low, ref families @ ..]) => {
                self.graceful_restart = Some(GracefulRestart {
                    seconds: u16::from_be_bytes([high & 0xf, low]),
                    restarted: high & 0x80 != 0,
                    forwarding_kept: families
                        .as_chunks::<4>()
                        .0
                        .iter()
                        .any(|family| family[3] & 0x80 != 0),
                });
            }
            _ => {}
        }
    }
}

const IPV4_BY_IPV6: [u8; 6] = [0, Family::Ipv4 as u8, 0, UNICAST, 0, Family::Ipv6 as u8];

/// Splits a list of type, length and value, whose lengths are `width` bytes wide.
fn items(mut bytes: &[u8], width: usize) -> Result<Vec<(u8, &[u8])>, Notification> {
    let mut items = Vec::new();
    while let [kind, rest @ ..] = bytes {
        let (length, rest) = rest.split_at_checked(width).ok_or(Notification::MALFORMED_OPEN)?;
        let length = length.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        let (value, rest) = rest.split_at_checked(length).ok_or(Notification::MALFORMED_OPEN)?;
        items.push((*kind, value));
        bytes = rest;
    }
    Ok(items)
}

/// All that is said of a route but its prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// `None` towards an internal neighbour.
    pub asn: Option<u32>,
    pub four_byte_as: bool,
    /// One address, or a global IPv6 address and a link-local one.
    pub next_hop: Vec<IpAddr>,
    pub med: Option<u32>,
    pub local_pref: Option<u32>,
    pub communities: Vec<u32>,
}

/// UPDATEs for host routes of one family.
pub fn announce(family: Family, vips: &[IpAddr], path: &Path) -> Vec<u8> {
    const IGP: u8 = 0;
    let sequence = |asn: &[u8]| [&[2, 1], asn].concat();
    let next_hop: Vec<_> = path.next_hop.iter().copied().flat_map(octets).collect();
    let classic = next_hop.len() == 4;
    let narrow_asn = path.asn.filter(|_| !path.four_byte_as).map(u16::try_from);
    let as_path = match (path.asn, narrow_asn) {
        (None, _) => Vec::new(),
        (Some(asn), None) => sequence(&asn.to_be_bytes()),
        (_, Some(asn)) => sequence(&asn.unwrap_or(AS_TRANS).to_be_bytes()),
    };
    let communities: Vec<_> =
        path.communities.iter().flat_map(|community| community.to_be_bytes()).collect();
    let as4_path = path.asn.filter(|_| matches!(narrow_asn, Some(Err(_))));
    let attributes = [
        Some(encode_attribute(attribute::ORIGIN, &[IGP])),
        Some(encode_attribute(attribute::AS_PATH, &as_path)),
        classic.then(|| encode_attribute(attribute::NEXT_HOP, &next_hop)),
        path.med.map(|med| encode_attribute(attribute::MED, &med.to_be_bytes())),
        path.local_pref
            .map(|preference| encode_attribute(attribute::LOCAL_PREF, &preference.to_be_bytes())),
        (!communities.is_empty()).then(|| encode_attribute(attribute::COMMUNITIES, &communities)),
        as4_path.map(|asn| encode_attribute(attribute::AS4_PATH, &sequence(&asn.to_be_bytes()))),
    ];
    let attributes: Vec<_> = attributes.into_iter().flatten().flatten().collect();
    let message = |vips: &[IpAddr]| {
        if classic {
            return update(&[], &attributes, &prefixes(vips));
        }
        let reach = [
            &[0, family as u8, UNICAST, next_hop.len() as u8][..],
            &next_hop,
            &[0],
            &prefixes(vips),
        ]
        .concat();
        update(
            &[],
            &[&encode_attribute(attribute::MP_REACH, &reach)[..], &attributes].concat(),
            &[],
        )
    };
    vips.chunks(prefixes_that_fit(attributes.len())).flat_map(message).collect()
}

pub fn withdraw(family: Family, vips: &[IpAddr]) -> Vec<u8> {
    vips.chunks(prefixes_that_fit(0)).flat_map(|vips| withdrawal(family, vips)).collect()
}

/// An empty withdrawal (RFC 4724, section 2).
pub fn end_of_rib(family: Family) -> Vec<u8> {
    withdrawal(family, &[])
}

fn withdrawal(family: Family, vips: &[IpAddr]) -> Vec<u8> {
    match family {
        Family::Ipv4 => update(&prefixes(vips), &[], &[]),
        Family::Ipv6 => {
            let unreach = [&[0, family as u8, UNICAST][..], &prefixes(vips)].concat();
            update(&[], &encode_attribute(attribute::MP_UNREACH, &unreach), &[])
        }
    }
}

fn prefixes_that_fit(attributes: usize) -> usize {
    const FRAMING: usize = HEADER + 4 + 41;
    (MAX_LENGTH.saturating_sub(FRAMING + attributes) / 17).max(1)
}

fn prefixes(vips: &[IpAddr]) -> Vec<u8> {
    vips.iter()
        .flat_map(|vip| [vec![if vip.is_ipv4() { 32 } else { 128 }], octets(*vip)].concat())
        .collect()
}

fn update(withdrawn: &[u8], attributes: &[u8], reachable: &[u8]) -> Vec<u8> {
    let length = |part: &[u8]| (part.len() as u16).to_be_bytes();
    frame(
        kind::UPDATE,
        &[&length(withdrawn), withdrawn, &length(attributes), attributes, reachable].concat(),
    )
}

fn encode_attribute([flags, kind]: [u8; 2], value: &[u8]) -> Vec<u8> {
    match (value.len() as u16).to_be_bytes() {
        [0, length] => [&[flags, kind, length], value].concat(),
        [high, low] => [&[flags | attribute::EXTENDED_LENGTH, kind, high, low], value].concat(),
    }
}

impl Notification {
    pub const NOT_SYNCHRONIZED: Self = Self::new(1, 1);
    pub const BAD_LENGTH: Self = Self::new(1, 2);
    pub const BAD_TYPE: Self = Self::new(1, 3);
    pub const MALFORMED_OPEN: Self = Self::new(2, 0);
    pub const BAD_VERSION: Self = Self::new(2, 1);
    pub const BAD_PEER_AS: Self = Self::new(2, 2);
    pub const BAD_ROUTER_ID: Self = Self::new(2, 3);
    pub const BAD_HOLD_TIME: Self = Self::new(2, 6);
    pub const HOLD_TIMER_EXPIRED: Self = Self::new(4, 0);
    pub const UNEXPECTED_MESSAGE: Self = Self::new(5, 0);
    pub const SHUTDOWN: Self = Self::new(6, 2);
    pub const BFD_DOWN: Self = Self::new(6, 10);

    const fn new(code: u8, subcode: u8) -> Self {
        Self { code, subcode, data: Vec::new() }
    }

    pub fn encode(&self) -> Vec<u8> {
        frame(kind::NOTIFICATION, &[&[self.code, self.subcode][..], &self.data].concat())
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match (self.code, self.subcode) {
            (1, _) => "bad message header",
            (2, 1) => "unsupported BGP version",
            (2, 2) => "wrong AS number",
            (2, 3) => "bad router id",
            (2, 6) => "unacceptable hold time",
            (2, 7) => "a required capability is missing",
            (2, _) => "bad OPEN message",
            (3, _) => "bad UPDATE message",
            (4, _) => "hold timer expired",
            (5, _) => "unexpected message",
            (6, 1) => "too many prefixes",
            (6, 2) => "administrative shutdown",
            (6, 3) => "neighbour removed from the configuration",
            (6, 4) => "administrative reset",
            (6, 5) => "connection rejected",
            (6, 6) => "configuration changed",
            (6, 10) => "BFD is down",
            (6, _) => "session ended",
            _ => "unknown error",
        };
        write!(f, "{meaning} (code {}/{})", self.code, self.subcode)
    }
}
