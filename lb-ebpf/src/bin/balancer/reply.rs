//! Judges a packet on its way from a backend to a NAT source.

use lb_common::address::MAC_MASK;
use lb_common::backend::Hop;
use lb_common::counters::Reason;
use lb_common::flow::{LOCAL, Record, State};
use lb_common::service::Role;
use lb_ebpf::machine::{Entries, copy, item};
use lb_ebpf::subprogram;
use lb_ebpf::wire::{icmp, tcp};

use crate::maps::{ADDRESSES, RECORDS, settings};
use crate::work::{DONE, FAILED, Work, verdict};
use crate::{act, choose, lifecycle, listener, ports, report, request, table};

/// As HAProxy's `retries`.
const RETRIES: u8 = 3;

#[inline(always)]
pub fn judge(work: &mut Work) -> u32 {
    if ports::find(work) == FAILED {
        // The host resets strays itself, unless its firewall eats them.
        let stray = work.role.flags & Role::DEDICATED != 0 && work.packet.has_flag(tcp::ACK);
        return if stray && work.packet.outer.flaw == 0 {
            work.refuse(Reason::UnknownFlow)
        } else {
            verdict::PASS
        };
    }
    if let Some(verdict) = act::flawed(work) {
        return verdict;
    }
    if work.word.state() == State::HalfOpen && work.packet.tuple.is_tcp() {
        let verdict = refusal(work);
        if verdict != verdict::PASS {
            return verdict;
        }
    }
    homeward(work)
}

subprogram! {
    /// Hides a backend's refusal of a SYN from the client, or returns `PASS`.
    fn refusal as reply_refusal(work: &mut Work) -> u32 {
        let Some(record) = RECORDS.entry(work.slot.record()) else { return verdict::PASS };
        let (packet, v4) = (&work.packet, work.packet.tuple.is_v4());
        let reset = packet.has_flag(tcp::RST) && packet.acknowledged == record.sequence.wrapping_add(1);
        let unreachable = packet.is_icmp_error() && packet.icmp_kind != icmp::too_big(v4);
        if record.answered != 0 || record.tries >= RETRIES || !reset && !unreachable {
            return verdict::PASS;
        }
        let Some(vip) = ADDRESSES.entry(record.vip.into()) else { return verdict::PASS };
        // From here the work stands for the client's SYN.
        work.out = work.packet.tuple;
        work.packet.tuple = ports::inbound(record, vip).reversed();
        copy(&mut work.record, record);
        (work.avoid, work.record.tries) = (work.word.backend(), record.tries + 1);
        if listener::locate(work) == FAILED || choose::backend(work) == FAILED || table::find(work) == FAILED {
            work.packet.tuple = work.out;
            return verdict::PASS;
        }
        let packet = &mut work.packet;
        (packet.tcp_flags, packet.sequence) = (tcp::SYN, work.record.sequence);
        (packet.quote.ip, packet.vlan_tags) = (0, 0);
        if lifecycle::redispatch(work) == DONE && request::onward(work) == verdict::TRANSLATE {
            return verdict::RESEND_SYN;
        }
        work.drop(Reason::SwallowedRefusal)
    }
}

subprogram! {
    fn homeward as reply_homeward(work: &mut Work) -> u32 {
        let Some(record) = RECORDS.entry(work.slot.record()) else { return work.drop(Reason::Internal) };
        let Some(vip) = ADDRESSES.entry(record.vip.into()) else { return work.drop(Reason::Internal) };
        work.out = ports::inbound(record, vip);
        (work.hop, work.room) = way_back(record);
        work.vlan = (record.last_hop >> 48) as u32;
        if !work.packet.is_icmp_error() {
            lifecycle::advance(work, 0);
            let packet = &work.packet;
            if work.word.state() == State::HalfOpen && (packet.has_flag(tcp::SYN) || !packet.tuple.is_tcp()) {
                record.set_received(packet.acknowledged);
                (record.sequence, record.answered) = (packet.sequence, 1);
            } else if record.answered != 0 && packet.has_flag(tcp::ACK) {
                record.follow_received(packet.acknowledged);
            }
        }
        if let Some(obstacle) = request::obstacle(work) {
            return obstacle;
        }
        report::from_backend(work.word.backend(), work.packet.outer.length);
        verdict::TRANSLATE
    }
}

/// The hop by which the client's packets came, and its MTU.
#[inline(always)]
pub fn way_back(record: &Record) -> (Hop, u32) {
    let settings = settings();
    match item(&settings.interfaces, record.interface.into()) {
        Some(interface) => {
            (Hop::new(record.last_hop & MAC_MASK, interface.mac, interface.ifindex), interface.mtu)
        }
        None if record.interface == LOCAL => {
            (Hop::new(0, settings.handover_mac, settings.loopback), u32::MAX)
        }
        None => (Hop::default(), 0),
    }
}
