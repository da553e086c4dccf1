//! Puts the PROXY header in front of a NAT flow's data.
//!
//! The SYN's sequence number is lowered by the header's length, and what the SYN-ACK acknowledges is
//! raised again. The backend then waits for exactly the header, and no other segment changes.

use bytemuck::Contiguous;
use lb_common::conntrack::ConnectionState::{ClientClosed, Closed, HalfOpen};
use lb_common::conntrack::{ConntrackEntry, Progress, TcpFlags};
use lb_common::counters::Reason;
use lb_common::event::{Cause, EventKind};
use lb_common::proxy_header::HeaderVersion;
use lb_ebpf::machine::{Entries, non_null};

use super::verdict::Verdict;
use crate::conntrack::events::{ask_daemon, report_flow};
use crate::conntrack::index;
use crate::context::PacketContext;
use crate::maps::{ADDRESSES, BACKENDS};

/// Fills in `ctx.header` for the flow that was found, and returns its length.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn write_header(ctx: &mut PacketContext) -> u8 {
    let write = |ctx: &mut PacketContext| {
        let entry = index::entry_at(ctx.slot)?;
        let version = BACKENDS.entry(ctx.index_entry.backend())?.send_proxy;
        let ends = (&entry.client, &*ADDRESSES.entry(entry.vip.into())?);
        ctx.header.write(HeaderVersion::from_integer(version)?, ends, entry.ports);
        Some(ctx.header.length as u8)
    };
    non_null(ctx).and_then(write).unwrap_or(0)
}

/// Whether a SYN begins another connection than the one that the backend has answered. With SYN
/// cookies the backend would take the ACK of either, so the two must not share a port.
#[inline(always)]
pub fn is_second_syn(ctx: &PacketContext, entry: &ConntrackEntry) -> bool {
    ctx.index_entry.state() == HalfOpen
        && entry.awaits_header()
        && ctx.packet.sequence.wrapping_add(1) != entry.header_end()
}

/// For a client's packet of a known flow. Returns `Pass` if it may go on.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn guard_header(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Drop };
    let Some(entry) = index::entry_at(ctx.slot) else { return Verdict::Drop };
    // A backend that had lost the connection would open another, with no guard on the header's
    // place. A client that has lost it answers the probe with a reset.
    if ctx.packet.is_syn() && ctx.index_entry.state() != HalfOpen {
        ask_daemon(ctx, EventKind::ClientSilent, Cause::Packet);
        return Verdict::Consume;
    }
    match could_forge_header(ctx, entry) {
        true => Verdict::Drop.because(ctx, Reason::Malformed),
        false => Verdict::Pass,
    }
}

/// Whether the backend might take a client's segment for a part of the header.
#[inline(always)]
fn could_forge_header(ctx: &PacketContext, entry: &ConntrackEntry) -> bool {
    let (state, packet) = (ctx.index_entry.state(), &ctx.packet);
    if packet.is_syn() || packet.has_flag(TcpFlags::RST) {
        return false;
    }
    if packet.has_flag(TcpFlags::SYN) || entry.is(Progress::Unanswered) {
        return true;
    }
    // A SYN cookie outlives its connection, and stays valid if both numbers move by one amount.
    if state == Closed && packet.data_len() != 0 {
        return true;
    }
    let may_be_keepalive = packet.tcp_flags.is_exactly(TcpFlags::ACK) && packet.data_len() <= 1;
    entry.awaits_header()
        && (packet.acknowledged != entry.sequence.wrapping_add(1)
            || entry.is_behind(packet.sequence) && !may_be_keepalive)
}

/// For a client's packet that is aimed at its backend.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn classify_request_header(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Drop };
    let Some(entry) = index::entry_at(ctx.slot) else { return Verdict::Drop };
    let (packet, flags) = (&ctx.packet, ctx.packet.tcp_flags);
    let is_reset = flags.contains(TcpFlags::RST);
    let is_lowered = packet.is_syn() || is_reset && ctx.index_entry.state() == HalfOpen;
    let is_bare = flags.is_exactly(TcpFlags::ACK)
        && (packet.data_len() == 0 || entry.is_behind(packet.sequence));
    // Data goes ahead of the header, and the backend's duplicate ACK then asks for the header.
    let gives_way = entry.awaits_header()
        && flags.contains(TcpFlags::ACK)
        && !is_reset
        && (is_bare || !entry.is(Progress::HeaderDue));
    if !is_lowered && !gives_way {
        return Verdict::Translate;
    }
    let length = write_header(ctx);
    if is_lowered {
        ctx.edits.lower_sequence = length;
        return unless_raced(ctx, Verdict::Translate);
    }
    let header_end = entry.header_end();
    if unless_raced(ctx, Verdict::SendHeader) != Verdict::SendHeader {
        return Verdict::Drop;
    }
    // By the time that the probe has its answer, the resets of the client's data are in.
    if is_bare && entry.is(Progress::HeaderMissed) {
        entry.progress = Progress::HeaderResent as u8;
    }
    ctx.packet.sequence = header_end;
    Verdict::SendHeader
}

/// For a backend's packet. Returns `Pass` if it may go on to the client.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn classify_reply_header(ctx: &mut PacketContext) -> Verdict {
    let Some(ctx) = non_null(ctx) else { return Verdict::Drop };
    let Some(entry) = index::entry_at(ctx.slot) else { return Verdict::Drop };
    let (state, packet) = (ctx.index_entry.state(), &ctx.packet);
    let (is_syn_ack, is_acknowledged) = (
        packet.has_flag(TcpFlags::SYN),
        packet.has_flag(TcpFlags::ACK) && !entry.is_behind(packet.acknowledged),
    );
    let answers_syn = is_syn_ack
        || packet.is_icmp_error()
        || packet.tcp_flags.is_exactly(TcpFlags::RST.union(TcpFlags::ACK));
    if state == HalfOpen && answers_syn || entry.is(Progress::Unanswered) {
        return raise(ctx);
    }
    if is_syn_ack && !(entry.awaits_header() && entry.sequence == packet.sequence) {
        return Verdict::Consume;
    }
    if !entry.awaits_header() || packet.is_icmp_error() {
        Verdict::Pass
    } else if packet.has_flag(TcpFlags::RST) {
        hide_cookie_reset(ctx, entry)
    } else if is_acknowledged && !is_syn_ack {
        confirm(ctx, entry)
    } else if state == HalfOpen {
        // The client has yet to prove its address.
        Verdict::Consume
    } else if state == Closed {
        Verdict::Reject.because(ctx, Reason::UnknownFlow)
    } else {
        answer(ctx, entry)
    }
}

#[inline(always)]
fn raise(ctx: &mut PacketContext) -> Verdict {
    let length = write_header(ctx);
    if ctx.packet.has_flag(TcpFlags::ACK) || ctx.packet.is_icmp_error() {
        ctx.edits.raise_acknowledged = length;
        ctx.packet.acknowledged = ctx.packet.acknowledged.wrapping_add(length.into());
    }
    unless_raced(ctx, Verdict::Pass)
}

/// A backend that uses SYN cookies resets data that comes ahead of the header. The header must
/// then echo the SYN-ACK's timestamp, which only the client has, so the client is probed.
#[inline(always)]
fn hide_cookie_reset(ctx: &mut PacketContext, entry: &mut ConntrackEntry) -> Verdict {
    if ctx.packet.has_flag(TcpFlags::ACK)
        || !ctx.index_entry.state().is_shared()
        || entry.is(Progress::HeaderResent)
    {
        return Verdict::Pass;
    }
    let Some(tries) = entry.tries.next_header() else { return Verdict::Pass };
    if index::still_holds(ctx.slot, ctx.index_entry) {
        (entry.tries, entry.progress) = (tries, Progress::HeaderMissed as u8);
        ask_daemon(ctx, EventKind::ClientSilent, Cause::Packet);
    }
    Verdict::Consume
}

/// From here on it is an ordinary flow, which a peer can carry on.
#[inline(always)]
fn confirm(ctx: &mut PacketContext, entry: &mut ConntrackEntry) -> Verdict {
    let flow = ctx.index_entry;
    if index::still_holds(ctx.slot, flow) {
        // The entry had no room for the number of the client's FIN, so that counts as acknowledged.
        let has_fin = flow.state() == ClientClosed;
        entry.set_progress(if has_fin { Progress::Closing } else { Progress::Answered }, 0);
        if flow.state().is_shared() {
            report_flow(ctx.slot.0, flow.0, flow.state(), Cause::Packet);
        }
    }
    Verdict::Pass
}

/// The client has seen nothing but the SYN-ACK, so the header acknowledges no more.
#[inline(always)]
fn answer(ctx: &mut PacketContext, entry: &mut ConntrackEntry) -> Verdict {
    let Some(tries) = entry.tries.next_header() else { return Verdict::Consume };
    write_header(ctx);
    (entry.tries, ctx.out) = (tries, ctx.packet.tuple.reversed());
    ctx.packet.sequence = entry.header_end();
    ctx.packet.acknowledged = entry.sequence.wrapping_add(1);
    unless_raced(ctx, Verdict::AnswerWithHeader)
}

/// The header must have been made from this flow's entry.
#[inline(always)]
fn unless_raced(ctx: &mut PacketContext, verdict: Verdict) -> Verdict {
    match index::still_holds(ctx.slot, ctx.index_entry) {
        true => verdict,
        false => Verdict::Drop.because(ctx, Reason::Raced),
    }
}
