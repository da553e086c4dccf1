//! The BGP-4 messages (RFC 4271) that an announce-only speaker needs.
//!
//! A neighbour's UPDATEs are framed and never read, so no route that it holds can upset us.

mod notification;
mod update;

use std::net::{IpAddr, Ipv4Addr};

pub use notification::Notification;
pub use update::{PathAttributes, announce, end_of_rib, withdraw};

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

/// Its value is the address family identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressFamily {
    Ipv4 = 1,
    Ipv6 = 2,
}

impl AddressFamily {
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
    pub families: Vec<AddressFamily>,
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
pub enum BgpMessage {
    Open(Open),
    Update,
    Notification(Notification),
    Keepalive,
    /// `None` for a family that we do not speak.
    RouteRefresh(Option<AddressFamily>),
}

/// The first message and its length, or `None` until all of it is there.
pub fn decode(bytes: &[u8]) -> Result<Option<(BgpMessage, usize)>, Notification> {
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
        (kind::OPEN, _) if body.len() >= 10 => BgpMessage::Open(Open::decode(body)?),
        (kind::UPDATE, _) if body.len() >= 4 => BgpMessage::Update,
        (kind::NOTIFICATION, &[code, subcode, ref data @ ..]) => {
            BgpMessage::Notification(Notification { code, subcode, data: data.into() })
        }
        (kind::KEEPALIVE, []) => BgpMessage::Keepalive,
        (kind::ROUTE_REFRESH, _) if body.len() >= 4 => {
            BgpMessage::RouteRefresh(AddressFamily::parse(body))
        }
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
            open.families.push(AddressFamily::Ipv4);
        }
        Ok(open)
    }

    fn note(&mut self, code: u8, value: &[u8]) {
        match (code, value) {
            (capability::MULTIPROTOCOL, _) => self.families.extend(AddressFamily::parse(value)),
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

const IPV4_BY_IPV6: [u8; 6] =
    [0, AddressFamily::Ipv4 as u8, 0, UNICAST, 0, AddressFamily::Ipv6 as u8];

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
