//! The packets that nearly all the time goes to: untagged, with no options, and either of an
//! established flow or part of a SYN flood. `None` leaves the frame, untouched, to the slow path.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use lb_common::address::{Ports, Tuple};
use lb_common::conntrack::{IndexEntry, IndexFlags, LastHop, QUIET_AGE, Slot, TcpFlags};
use lb_common::counters::{Counter, Reason};
use lb_common::mode::ForwardingMode;
use lb_common::pool::PoolFlags;
use lb_common::service::RoleFlags;
use lb_common::{TCP, UDP, hash};
use lb_ebpf::frame::{Frame, Window, Xdp, checked};
use lb_ebpf::machine::Entries;
use lb_ebpf::translate::{address_change, port_change};
use lb_ebpf::tunnel::{InnerPacket, encapsulate, sum_by_headers};
use lb_ebpf::wire::{
    IPV4_FRAGMENT_OFFSET, IPV4_MORE_FRAGMENTS, IPV4_NO_OPTIONS, TCP_DATA_OFFSET, TCP_FLAGS,
    ip_header_len,
};
use network_types::eth::{EthHdr, EtherType};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;

use crate::conntrack::reverse_nat::{self, Pair};
use crate::conntrack::{flood, index, lifecycle};
use crate::maps::{ADDRESSES, settings};
use crate::output::link;
use crate::select::backend::{alias_of, maglev};
use crate::select::frontend;
use crate::stats;

const IP: usize = EthHdr::LEN;

#[inline(always)]
pub fn forward(frame: Xdp) -> Option<u32> {
    let (start, end) = frame.bounds();
    let head = checked::<{ IP + Ipv4Hdr::LEN + UdpHdr::LEN }>(start, end)?;
    const IPV4: u16 = EtherType::Ipv4 as u16;
    const IPV6: u16 = EtherType::Ipv6 as u16;
    match head.get(offset_of!(EthHdr, ether_type)) {
        IPV4 => PlainPacket::<true, _>::read(frame, head, end)?.forward(),
        IPV6 => {
            let head = checked::<{ IP + Ipv6Hdr::LEN + UdpHdr::LEN }>(start, end)?;
            PlainPacket::<false, _>::read(frame, head, end)?.forward()
        }
        _ => None,
    }
}

/// A TCP or UDP packet whose ports follow a bare IP header. Fields are read from the frame when
/// they are needed, as there are only ten registers.
#[derive(Clone, Copy)]
struct PlainPacket<const V4: bool, const N: usize> {
    frame: Xdp,
    head: Window<N>,
    length: u32,
    interface: u8,
    /// The flags in which it differs from a plain ACK.
    control: TcpFlags,
}

impl<const V4: bool, const N: usize> PlainPacket<V4, N> {
    const TRANSPORT: usize = N - UdpHdr::LEN;

    #[inline(always)]
    fn read(frame: Xdp, head: Window<N>, end: *mut u8) -> Option<Self> {
        let length = if V4 {
            let fragment = IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET;
            if head.get::<u8>(IP) != IPV4_NO_OPTIONS
                || head.get::<u16>(IP + offset_of!(Ipv4Hdr, frags)) & fragment != 0
            {
                return None;
            }
            u16::from_be(head.get(IP + offset_of!(Ipv4Hdr, tot_len))).into()
        } else {
            if head.get::<u8>(IP) >> 4 != 6 {
                return None;
            }
            u32::from(u16::from_be(head.get(IP + offset_of!(Ipv6Hdr, payload_len))))
                + Ipv6Hdr::LEN as u32
        };
        let mut packet = Self { frame, head, length, interface: 0, control: TcpFlags::empty() };
        if IP + length as usize > head.bytes_before(end) {
            return None;
        }
        let header_len = match packet.protocol() {
            TCP => {
                let header = head.beyond::<{ TcpHdr::LEN }>(Self::TRANSPORT, end)?;
                let flags = TcpFlags::from_bits_retain(header.get(TCP_FLAGS));
                packet.control = (flags ^ TcpFlags::ACK) & TcpFlags::all();
                Some(usize::from(header.get::<u8>(TCP_DATA_OFFSET) >> 4) * 4)
                    .filter(|&len| len >= TcpHdr::LEN)?
            }
            UDP => UdpHdr::LEN,
            _ => return None,
        };
        packet.interface = link::interface_for(frame, head.destination_mac())?;
        (length >= ip_header_len(V4) + header_len as u32).then_some(packet)
    }

    #[inline(always)]
    fn protocol(self) -> u8 {
        self.head
            .get(IP + if V4 { offset_of!(Ipv4Hdr, proto) } else { offset_of!(Ipv6Hdr, next_hdr) })
    }

    #[inline(always)]
    fn tuple(self) -> Tuple {
        let (source, destination) = if V4 {
            (offset_of!(Ipv4Hdr, src_addr), offset_of!(Ipv4Hdr, dst_addr))
        } else {
            (offset_of!(Ipv6Hdr, src_addr), offset_of!(Ipv6Hdr, dst_addr))
        };
        Tuple {
            source: self.head.address(IP + source, V4),
            destination: self.head.address(IP + destination, V4),
            ports: Ports(self.head.get(Self::TRANSPORT)),
            protocol: self.protocol().into(),
        }
    }

    #[inline(always)]
    fn forward(self) -> Option<u32> {
        if !frontend::may_serve(self.head.get(Self::TRANSPORT + offset_of!(UdpHdr, dst))) {
            return self.not_a_request();
        }
        let hash = hash::table(&self.tuple(), V4, &settings().secret);
        let backend = if !self.control.is_empty() {
            let Some(backend) = self.under_flood() else {
                index::prefetch_flow(hash);
                return None;
            };
            backend
        } else {
            let number = index::bucket_from(hash as u32, 0);
            let bucket = index::bucket_at(number)?;
            let Some((way, seen)) = index::find_tag(bucket, hash) else {
                return self.not_a_request();
            };
            let slot = Slot::new(number, way);
            if !index::slot_in(bucket, way as usize)?.keep_alive(seen) {
                let sequence = self.head.get(Self::TRANSPORT + offset_of!(TcpHdr, seq));
                lifecycle::establish_direct_flow(slot.0, seen.0, u32::from_be(sequence))
                    .then_some(())?;
            }
            if seen.has(IndexFlags::NAT) {
                return self.nat_request(slot, seen);
            }
            seen.backend()
        };
        self.direct(backend, hash)
    }

    /// The backend for a SYN that is to get no entry. The table is not even read, which saves a
    /// cache miss; `slow_path`'s `is_successor` deals with an old entry for the same tuple.
    #[inline(always)]
    fn under_flood(self) -> Option<u32> {
        if self.control != TcpFlags::SYN | TcpFlags::ACK || !flood::is_on() {
            return None;
        }
        let tuple = self.tuple();
        if !V4 && tuple.is_v4() {
            return None;
        }
        let role = frontend::role(frontend::slot_of(&tuple.destination)?)?;
        let service = frontend::get(frontend::id_at(role, true, tuple.ports.destination()))?;
        if !frontend::allows(service.allow_list, &self.tuple().source) {
            return None;
        }
        let line = service.pool;
        let pool = frontend::pool(line).filter(|pool| pool.flags.contains(PoolFlags::STATELESS))?;
        let backend = maglev(pool, line, &self.tuple(), V4);
        stats::count(Counter::Untracked);
        Some(backend)
    }

    #[inline(always)]
    fn direct(self, id: u32, entropy: u64) -> Option<u32> {
        let traffic = stats::traffic_in(id)?;
        let backend = alias_of(id)?;
        let mode = backend.fast_path_mode;
        if mode < ForwardingMode::Dsr as u8 || self.length > backend.inner_mtu.into() {
            return None;
        }
        if mode == ForwardingMode::Dsr as u8 {
            // Nothing else would end a loop between balancers.
            (self.head.hop_limit(IP, V4) != 0).then(|| self.head.lower_hop_limit(IP, V4))?;
        }
        // With no checksum to go by, the sum of the packet has to be read from all of it.
        if ForwardingMode::needs_sum(mode)
            && self.protocol() == UDP
            && self.head.get::<u16>(Self::TRANSPORT + offset_of!(UdpHdr, check)) == 0
        {
            return None;
        }
        let dscp = if V4 {
            self.head.get(IP + offset_of!(Ipv4Hdr, tos))
        } else {
            (u16::from_be(self.head.get(IP)) >> 4) as u8
        };
        let inner = InnerPacket { v4: V4, length: self.length, dscp: dscp & 0xfc, entropy };
        let sum = || sum_by_headers(self.head, V4, self.protocol(), self.length);
        if encapsulate(self.frame, backend, mode, &inner, &settings().gue_port, sum).is_none() {
            stats::count_drop(Reason::NoRoom);
            return Some(XDP_DROP);
        }
        traffic.add(1, self.length);
        Some(link::transmit(self.frame, self.interface, backend.next_hop.ifindex))
    }

    #[inline(always)]
    fn nat_request(self, slot: Slot, seen: IndexEntry) -> Option<u32> {
        let id = seen.backend();
        let entry = index::entry_at(slot)?;
        let traffic = stats::traffic_in(id)?;
        let backend = alias_of(id)?;
        let source = ADDRESSES.entry(entry.nat_source.into())?;
        let tuple = self.tuple();
        if entry.client != tuple.source
            || entry.ports != tuple.ports
            || entry.last_hop != LastHop::new(self.head.source_mac(), 0)
            || entry.interface != self.interface
            || backend.fast_path_mode == 0
            || self.length > backend.mtu.into()
        {
            return None;
        }
        let out = entry.tuple_to_backend(backend, source);
        index::still_holds(slot, seen).then_some(())?;
        if !tuple.is_tcp() {
            entry.count_request();
        }
        self.translate(&tuple, &out)?;
        self.head.set_macs(&backend.next_hop);
        traffic.add(1, self.length);
        Some(link::transmit(self.frame, self.interface, backend.next_hop.ifindex))
    }

    /// A NAT reply, the host's own traffic, or something for the slow path.
    #[inline(always)]
    fn not_a_request(self) -> Option<u32> {
        let Some(address) = frontend::slot_of(&self.tuple().destination) else {
            return Some(XDP_PASS);
        };
        let pair = Pair::at(reverse_nat::index_of(&self.tuple(), V4))?;
        if pair.is_empty() {
            let ours =
                frontend::role(address)?.flags.intersects(RoleFlags::VIP | RoleFlags::DEDICATED);
            return (!ours).then_some(XDP_PASS);
        }
        let tuple = self.tuple();
        if !self.control.is_empty() || !V4 && tuple.is_v4() {
            return None;
        }
        let flow = reverse_nat::flow_of(pair.own(), &tuple, address)?;
        // The slow path must see that the flow was quiet, and that a UDP backend replies.
        if flow.seen.age() >= QUIET_AGE
            || !flow.entry.last_hop.is_plain()
            || self.protocol() == UDP && !flow.entry.has_reply()
        {
            return None;
        }
        let vip = ADDRESSES.entry(flow.entry.vip.into())?;
        let (next_hop, mtu) = link::next_hop_to_client(flow.entry);
        if next_hop.ifindex == settings().loopback || self.length > mtu {
            return None;
        }
        let out = flow.entry.tuple_to_client(vip);
        (flow.place.keep_alive(flow.seen) && flow.place.still_holds(flow.seen)).then_some(())?;
        if self.protocol() == TCP {
            let header =
                self.head.beyond::<{ TcpHdr::LEN }>(Self::TRANSPORT, self.frame.bounds().1)?;
            let headers = ip_header_len(V4) + u32::from(header.get::<u8>(TCP_DATA_OFFSET) >> 4) * 4;
            let sequence = u32::from_be(header.get(offset_of!(TcpHdr, seq)));
            if self.length > headers && flow.entry.is_retransmission(sequence, flow.seen.age()) {
                return None;
            }
            flow.entry.follow_received(u32::from_be(header.get(offset_of!(TcpHdr, ack_seq))));
        } else {
            flow.entry.count_reply();
        }
        self.translate(&self.tuple(), &out)?;
        self.head.set_macs(&next_hop);
        if let Some(traffic) = stats::traffic_out(flow.seen.backend()) {
            traffic.add(1, self.length);
        }
        Some(link::transmit(self.frame, self.interface, next_hop.ifindex))
    }

    #[inline(always)]
    fn translate(self, old: &Tuple, new: &Tuple) -> Option<()> {
        let addresses = address_change(old, new, V4);
        let change = addresses.and(port_change(old, new));
        if old.is_tcp() {
            let (_, end) = self.frame.bounds();
            self.head.beyond::<{ TcpHdr::LEN }>(Self::TRANSPORT, end)?.patch_checksum(
                offset_of!(TcpHdr, check),
                change,
                false,
            );
        } else {
            self.head.patch_checksum(Self::TRANSPORT + offset_of!(UdpHdr, check), change, true);
        }
        self.head.readdress(IP, &new.source, &new.destination, addresses, V4);
        self.head.set(Self::TRANSPORT, new.ports.0);
        Some(())
    }
}
