//! UPDATE messages (RFC 4271, section 4.3, and RFC 4760).

use std::net::IpAddr;

use super::{AS_TRANS, AddressFamily, HEADER, MAX_LENGTH, UNICAST, frame, kind};
use crate::ip::octets;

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

/// All that is said of a route but its prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathAttributes {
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
pub fn announce(family: AddressFamily, vips: &[IpAddr], path: &PathAttributes) -> Vec<u8> {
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

pub fn withdraw(family: AddressFamily, vips: &[IpAddr]) -> Vec<u8> {
    vips.chunks(prefixes_that_fit(0)).flat_map(|vips| withdrawal(family, vips)).collect()
}

/// An empty withdrawal (RFC 4724, section 2).
pub fn end_of_rib(family: AddressFamily) -> Vec<u8> {
    withdrawal(family, &[])
}

fn withdrawal(family: AddressFamily, vips: &[IpAddr]) -> Vec<u8> {
    match family {
        AddressFamily::Ipv4 => update(&prefixes(vips), &[], &[]),
        AddressFamily::Ipv6 => {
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
