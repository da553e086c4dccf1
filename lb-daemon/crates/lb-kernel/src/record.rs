//! A backend's record in the pinned map, and what a later daemon reads back from it.

use lb_common::address::{Addr, MAC_MASK, mac, mac_bytes};
use lb_common::backend::{Backend, Hop, flag, path};
use lb_common::checksum::Sum;

use lb_core::backends::BackendKey;
use lb_core::desired::terms::{Health, Terms};
use lb_core::model::Forward;
use lb_core::topology::{Exit, Way};

/// How the datapath names this host as a next hop.
#[derive(Clone, Copy, Debug)]
pub struct Loopback {
    pub ifindex: u32,
    pub handover_mac: u64,
}

pub fn path_of(key: &BackendKey) -> u8 {
    match (key.forward, key.address.is_ipv4()) {
        (Forward::Nat, _) => path::NAT,
        (Forward::Dsr, _) => path::DSR,
        (Forward::Ipip, true) => path::IPIP4,
        (Forward::Ipip, false) => path::IPIP6,
        (Forward::Gue, true) => path::GUE4,
        (Forward::Gue, false) => path::GUE6,
    }
}

pub fn encode(
    key: &BackendKey,
    terms: &Terms,
    way: Option<Way>,
    source_slot: u16,
    loopback: Loopback,
) -> Backend {
    let mut record = Backend {
        path: path_of(key),
        port: key.port.unwrap_or(0).to_be(),
        weight: terms.weight,
        address: key.address.into(),
        maxconn: terms.maxconn.unwrap_or(0),
        idle_age: terms.idle_age,
        flags: terms.flags,
        health: terms.health.encode(),
        service: key.service,
        ..Backend::default()
    };
    let Some(way) = way else { return record };
    let v4 = key.address.is_ipv4();
    (record.source, record.source_slot) = (way.source.into(), source_slot);
    record.address_sum =
        Sum::ZERO.plus_address(&record.source, v4).plus_address(&record.address, v4).fold().into();
    match way.exit {
        None => {
            record.flags |= flag::LOCAL;
            (record.hop, record.mtu) =
                (Hop::new(0, loopback.handover_mac, loopback.ifindex), u16::MAX);
        }
        Some(Exit { next_mac: Some(next), own_mac, ifindex, vlan, mtu, .. }) => {
            (record.hop, record.vlan) = (Hop::new(mac(next), mac(own_mac), ifindex), vlan);
            record.mtu = mtu.try_into().unwrap_or(u16::MAX);
            record.room = record.mtu.saturating_sub(path::overhead(record.path) as u16);
            let is_plain = vlan == 0 && record.flags & flag::CUT == 0;
            record.plain_path = if is_plain { record.path } else { 0 };
        }
        Some(_) => {}
    }
    record
}

/// `None` for a free id.
pub fn key_of(record: &Backend) -> Option<BackendKey> {
    let forward = match record.path {
        _ if record.service == 0 => return None,
        path::NAT => Forward::Nat,
        path::DSR => Forward::Dsr,
        path::IPIP4 | path::IPIP6 => Forward::Ipip,
        path::GUE4 | path::GUE6 => Forward::Gue,
        _ => return None,
    };
    let port = Some(u16::from_be(record.port)).filter(|&port| port != 0);
    Some(BackendKey { service: record.service, forward, address: record.address.into(), port })
}

pub fn terms_of(record: &Backend) -> Terms {
    Terms {
        weight: record.weight,
        maxconn: Some(record.maxconn).filter(|&limit| limit != 0),
        idle_age: record.idle_age,
        flags: record.flags & !flag::LOCAL,
        health: Health::decode(record.health),
    }
}

/// The way that a record was made from, less its gateway.
pub fn way_of(record: &Backend) -> Option<Way> {
    let Hop { macs_head, macs_tail, ifindex } = record.hop;
    let exit = Exit {
        ifindex,
        vlan: record.vlan,
        link: ifindex,
        own_mac: mac_bytes(macs_head >> 48 | u64::from(macs_tail) << 16),
        gateway: None,
        next_mac: (ifindex != 0).then(|| mac_bytes(macs_head & MAC_MASK)),
        mtu: record.mtu.into(),
    };
    let remote = record.flags & flag::LOCAL == 0;
    (record.source != Addr::NONE)
        .then(|| Way { source: record.source.into(), exit: remote.then_some(exit) })
}
