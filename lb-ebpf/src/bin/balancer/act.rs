//! The general path: parses a frame, has it judged, and carries out the verdict.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::bindings::{BPF_F_INGRESS, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::generated::{bpf_redirect, bpf_skb_vlan_push};
use lb_common::UNBALANCED_MARK;
use lb_common::backend::path;
use lb_common::checksum::Sum;
use lb_common::counters::{Counter, Reason};
use lb_common::flow::LOCAL;
use lb_common::service::Role;
use lb_ebpf::frame::{Frame, Skb, Xdp, succeeded};
use lb_ebpf::machine::Entries;
use lb_ebpf::parse::{flaw, parse, syn_options};
use lb_ebpf::subprogram;
use lb_ebpf::translate::translate;
use lb_ebpf::wire::{ethernet, icmp, tcp};

use crate::direct::{self, Inner};
use crate::maps::{BACKENDS, settings};
use crate::work::{FAILED, Work, verdict};
use crate::{answer, listener, reply, report, request};

/// Marks what `from_host` sends, so that `host::egress` does not take it for the host's own.
pub const FORWARDED_MARK: u32 = UNBALANCED_MARK + 1;

/// Where a frame goes once its verdict has been carried out.
#[derive(Clone, Copy)]
enum Exit {
    Pass,
    Drop,
    Back,
    Hop,
}

#[inline(always)]
pub fn flawed(work: &mut Work) -> Option<u32> {
    match work.packet.outer.flaw {
        flaw::NONE => None,
        flaw::TRUNCATED => Some(work.drop(Reason::Truncated)),
        flaw::FRAGMENT => Some(work.drop(Reason::Fragment)),
        _ => Some(work.drop(Reason::Malformed)),
    }
}

#[inline(always)]
fn judge(work: &mut Work) -> u32 {
    if work.pool != 0 {
        flawed(work).unwrap_or_else(|| request::judge(work))
    } else if work.role.flags & Role::NAT_SOURCE != 0 {
        reply::judge(work)
    } else {
        verdict::PASS
    }
}

/// Parses the frame and judges it. Anything that is not ours gets `PASS`.
#[inline(always)]
fn verdict_on<F: Frame>(frame: F, work: &mut Work) -> u32 {
    if !parse(frame, &mut work.packet)
        || !work.packet.tuple.has_ports()
        || listener::locate(work) == FAILED
    {
        return verdict::PASS;
    }
    work.record.last_hop |= u64::from(work.packet.vlan) << 48;
    if work.packet.is_syn() {
        syn_options(frame, &work.packet, &mut work.record.syn_options);
    }
    judge(work)
}

/// Does all that XDP and tc do alike.
#[inline(never)]
fn carry_out<F: Frame>(frame: F, work: &mut Work, verdict: u32) -> Exit {
    let v4 = work.packet.tuple.is_v4();
    let built = match verdict {
        verdict::PASS => return Exit::Pass,
        verdict::TRANSLATE => translate(frame, &work.packet, &work.out),
        verdict::RESEND_SYN => answer::syn(frame, work),
        _ => {
            report::dropped(work);
            // An error is never answered with another.
            if verdict == verdict::DROP
                || work.packet.has_flag(tcp::RST)
                || work.packet.is_icmp_error()
            {
                return Exit::Drop;
            }
            let (sent, counter) = if verdict == verdict::TOO_BIG {
                (answer::icmp_error(frame, work, icmp::too_big(v4), work.room), Counter::IcmpSent)
            } else if work.packet.tuple.is_tcp() {
                (answer::reset(frame, work), Counter::ResetsSent)
            } else {
                (answer::icmp_error(frame, work, icmp::port_unreachable(v4), 0), Counter::IcmpSent)
            };
            if !sent {
                return Exit::Drop;
            }
            report::count(counter);
            return Exit::Back;
        }
    };
    if built { Exit::Hop } else { no_room(work) }
}

#[inline(always)]
fn no_room(work: &mut Work) -> Exit {
    work.drop(Reason::NoRoom);
    report::dropped(work);
    Exit::Drop
}

/// The position of the listed interface that a frame with this MAC is for.
#[inline(always)]
pub fn interface_for(frame: Xdp, mac: u64) -> Option<u8> {
    let settings = settings();
    // The program is attached to the listed interfaces only.
    if settings.interface_count == 1 {
        return (settings.interfaces[0].mac == mac).then_some(0);
    }
    interface_among_several(frame.ifindex(), mac).checked_sub(1).map(|position| position as u8)
}

subprogram! {
    /// One more than the position, or 0.
    fn interface_among_several as act_interface(ifindex: u32, mac: u64) -> u32 {
        let mut interfaces = settings().interfaces.iter();
        interfaces.position(|interface| interface.ifindex == ifindex && interface.mac == mac).map_or(0, |position| position as u32 + 1)
    }
}

#[inline(always)]
pub fn leave_by(frame: Xdp, ifindex: u32) -> u32 {
    if settings().interface_count == 1 || frame.ifindex() == ifindex {
        return XDP_TX;
    }
    // SAFETY: the helper takes two integers.
    unsafe { bpf_redirect(ifindex, 0) as u32 }
}

#[inline(never)]
pub fn from_wire(frame: Xdp) -> u32 {
    let Some(work) = Work::for_packet() else { return XDP_PASS };
    let Some(link) = frame.head::<{ ethernet::LEN }>() else { return XDP_PASS };
    work.record.last_hop = link.source_mac();
    let Some(interface) = interface_for(frame, link.destination_mac()) else { return XDP_PASS };
    work.record.interface = interface;
    let exit = match verdict_on(frame, work) {
        verdict::DIRECT if send_direct(frame, work) => Exit::Hop,
        verdict::DIRECT => no_room(work),
        verdict => carry_out(frame, work, verdict),
    };
    match exit {
        Exit::Pass => XDP_PASS,
        Exit::Drop => XDP_DROP,
        Exit::Back => frame.head::<{ ethernet::LEN }>().map_or(XDP_DROP, |link| {
            link.swap_macs();
            XDP_TX
        }),
        // `host::ingress` knows these by their MAC, and hands them to `lo`.
        Exit::Hop if untag(frame, work) && address_frame(frame, work) => {
            if work.hop.ifindex == settings().loopback {
                XDP_PASS
            } else {
                leave_by(frame, work.hop.ifindex)
            }
        }
        Exit::Hop => {
            no_room(work);
            XDP_DROP
        }
    }
}

/// Removes the VLAN tags. The MACs are left for the caller to write.
#[inline(always)]
fn untag(frame: Xdp, work: &mut Work) -> bool {
    let tags = work.packet.outer.ip.wrapping_sub(ethernet::LEN as u32);
    work.packet.outer.ip = ethernet::LEN as u32;
    tags == 0 || frame.move_front(tags as i32).is_some()
}

#[inline(never)]
fn address_frame(frame: Xdp, work: &Work) -> bool {
    if work.vlan != 0 && frame.grow_front(ethernet::TAG_LEN as u32).is_none() {
        return false;
    }
    let Some(link) = frame.head::<{ ethernet::LEN + ethernet::TAG_LEN }>() else { return false };
    link.set_macs(&work.hop);
    if work.vlan != 0 {
        link.set(ethernet::TYPE, ethernet::VLAN);
        link.set(ethernet::LEN, (work.vlan as u16).to_be());
    }
    true
}

#[inline(never)]
fn send_direct(frame: Xdp, work: &mut Work) -> bool {
    let Some(backend) = BACKENDS.entry(work.backend) else { return false };
    let path = backend.path;
    if path == path::GUE6 && !answer::sum_of_packet(frame, work, work.packet.outer.length)
        || !untag(frame, work)
    {
        return false;
    }
    let outer = &work.packet.outer;
    let inner = Inner {
        v4: work.packet.tuple.is_v4(),
        length: outer.length,
        dscp: outer.dscp,
        entropy: work.hash,
    };
    direct::forward(frame, backend, path, &inner, || Sum(work.sum)).is_some()
}

#[inline(always)]
pub fn from_host(frame: Skb) -> i32 {
    let Some(work) = Work::for_packet().filter(|_| frame.mark() != UNBALANCED_MARK) else {
        return TC_ACT_UNSPEC;
    };
    (work.record.last_hop, work.record.interface) = (0, LOCAL);
    work.segmented = frame.gso_size();
    let verdict = verdict_on(frame, work);
    match carry_out(frame, work, verdict) {
        Exit::Pass => TC_ACT_UNSPEC,
        Exit::Drop => TC_ACT_SHOT,
        Exit::Back => to_host(),
        Exit::Hop if work.hop.ifindex == settings().loopback => to_host(),
        Exit::Hop => to_wire(frame, work).unwrap_or(TC_ACT_SHOT),
    }
}

/// Redirecting, even from `lo` itself, makes the kernel route and track the packet afresh.
#[inline(always)]
pub fn to_host() -> i32 {
    // SAFETY: the helper takes two integers.
    unsafe { bpf_redirect(settings().loopback, BPF_F_INGRESS.into()) as i32 }
}

#[inline(always)]
fn to_wire(frame: Skb, work: &Work) -> Option<i32> {
    frame.head::<{ ethernet::LEN }>()?.set_macs(&work.hop);
    if work.vlan != 0 {
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { bpf_skb_vlan_push(frame.0, ethernet::VLAN, work.vlan as u16) })?;
    }
    frame.set_mark(FORWARDED_MARK);
    // SAFETY: the helper takes two integers.
    Some(unsafe { bpf_redirect(work.hop.ifindex, 0) as i32 })
}
