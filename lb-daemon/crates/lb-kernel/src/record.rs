//! A backend's record in the pinned map, and what a later daemon reads back from it.

use lb_common::address::{Addr, MAC_MASK, mac, mac_bytes};
use lb_common::backend::{BackendEntry, BackendFlags, ForwardingMode, NextHop};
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

pub fn mode_of(key: &BackendKey) -> ForwardingMode {
    match (key.forward, key.address.is_ipv4()) {
        (Forward::Nat, _) => ForwardingMode::Nat,
        (Forward::Dsr, _) => ForwardingMode::Dsr,
        (Forward::Ipip, true) => ForwardingMode::Ipip4,
        (Forward::Ipip, false) => ForwardingMode::Ipip6,
        (Forward::Gue, true) => ForwardingMode::Gue4,
        (Forward::Gue, false) => ForwardingMode::Gue6,
    }
}

pub fn encode(
    key: &BackendKey,
    terms: &Terms,
    way: Option<Way>,
    source_slot: u16,
    loopback: Loopback,
) -> BackendEntry {
    let mut record = BackendEntry {
        mode: mode_of(key) as u8,
        port: key.port.unwrap_or(0).to_be(),
        weight: terms.weight,
        address: key.address.into(),
        maxconn: terms.maxconn.unwrap_or(0),
        idle_age: terms.idle_age,
        flags: terms.flags,
        health: terms.health.encode(),
        service: key.service,
        ..BackendEntry::default()
    };
    let Some(way) = way else { return record };
    let v4 = key.address.is_ipv4();
    (record.source, record.source_slot) = (way.source.into(), source_slot);
    record.address_sum =
        Sum::ZERO.plus_address(&record.source, v4).plus_address(&record.address, v4).fold().into();
    match way.exit {
        None => {
            record.flags |= BackendFlags::LOCAL;
            (record.next_hop, record.mtu) =
                (NextHop::new(0, loopback.handover_mac, loopback.ifindex), u16::MAX);
        }
        Some(Exit { next_mac: Some(next), own_mac, ifindex, vlan, mtu, .. }) => {
            (record.next_hop, record.vlan) = (NextHop::new(mac(next), mac(own_mac), ifindex), vlan);
            record.mtu = mtu.try_into().unwrap_or(u16::MAX);
            record.inner_mtu = record.mtu.saturating_sub(mode_of(key).overhead());
            let is_plain = vlan == 0 && !record.flags.contains(BackendFlags::KILL_CONNECTIONS);
            record.fast_path_mode = if is_plain { record.mode } else { 0 };
        }
        Some(_) => {}
    }
    record
}

/// `None` for a free id.
pub fn key_of(record: &BackendEntry) -> Option<BackendKey> {
    let forward = match record.mode()? {
        _ if record.service == 0 => return None,
        ForwardingMode::Nat => Forward::Nat,
        ForwardingMode::Dsr => Forward::Dsr,
        ForwardingMode::Ipip4 | ForwardingMode::Ipip6 => Forward::Ipip,
        ForwardingMode::Gue4 | ForwardingMode::Gue6 => Forward::Gue,
    };
    let port = Some(u16::from_be(record.port)).filter(|&port| port != 0);
    Some(BackendKey { service: record.service, forward, address: record.address.into(), port })
}

pub fn terms_of(record: &BackendEntry) -> Terms {
    Terms {
        weight: record.weight,
        maxconn: Some(record.maxconn).filter(|&limit| limit != 0),
        idle_age: record.idle_age,
        flags: record.flags & !BackendFlags::LOCAL,
        health: Health::decode(record.health),
    }
}

/// The way that a record was made from, less its gateway.
pub fn way_of(record: &BackendEntry) -> Option<Way> {
    let NextHop { macs_head, macs_tail, ifindex } = record.next_hop;
    let exit = Exit {
        ifindex,
        vlan: record.vlan,
        link: ifindex,
        own_mac: mac_bytes(macs_head >> 48 | u64::from(macs_tail) << 16),
        gateway: None,
        next_mac: (ifindex != 0).then(|| mac_bytes(macs_head & MAC_MASK)),
        mtu: record.mtu.into(),
    };
    let remote = !record.flags.contains(BackendFlags::LOCAL);
    (record.source != Addr::NONE)
        .then(|| Way { source: record.source.into(), exit: remote.then_some(exit) })
}
