//! The packets that nearly all the time goes to: untagged, with no options, and either of an
//! established flow or part of a SYN flood. `None` leaves the frame, untouched, to the general path.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use lb_common::address::{Ports, Tuple};
use lb_common::backend::{Backend, path};
use lb_common::checksum::Sum;
use lb_common::counters::{Counter, Reason};
use lb_common::flow::{Bucket, MAX_AGE, Slot, State, WAYS, Word, preferred_way};
use lb_common::hash;
use lb_common::service::{Pool, Role};
use lb_ebpf::frame::{Frame, Window, Xdp, checked};
use lb_ebpf::machine::{Entries, Shared, entry_named_by, item, opaque};
use lb_ebpf::translate::{address_change, port_change};
use lb_ebpf::wire::{ethernet, ip_header_len, ipv4, ipv6, protocol, tcp, udp};

use crate::direct::{self, Inner};
use crate::maps::{
    ADDRESSES, BACKENDS, INDEX, POOLS, RECORDS, ROLES, STAND_INS, TRAFFIC_IN, settings,
};
use crate::ports::{self, Pair};
use crate::work::DONE;
use crate::{act, choose, flood, lifecycle, listener, reply, report, table};

const IP: usize = ethernet::LEN;

#[inline(always)]
pub fn forward(frame: Xdp) -> Option<u32> {
    let (start, end) = frame.bounds();
    let head = checked::<{ IP + ipv4::LEN + udp::LEN }>(start, end)?;
    match head.get(ethernet::TYPE) {
        ethernet::IPV4 => Plain::<true, _>::read(frame, head, end)?.forward(),
        ethernet::IPV6 => {
            Plain::<false, { IP + ipv6::LEN + udp::LEN }>::read(frame, checked(start, end)?, end)?
                .forward()
        }
        _ => None,
    }
}

/// A TCP or UDP packet whose ports follow a bare IP header. Fields are read from the frame when
/// they are needed, as there are only ten registers.
#[derive(Clone, Copy)]
struct Plain<const V4: bool, const N: usize> {
    frame: Xdp,
    head: Window<N>,
    length: u32,
    interface: u8,
    /// The flags in which it differs from a plain ACK.
    control: u8,
}

impl<const V4: bool, const N: usize> Plain<V4, N> {
    const TRANSPORT: usize = N - udp::LEN;

    #[inline(always)]
    fn read(frame: Xdp, head: Window<N>, end: *mut u8) -> Option<Self> {
        let length = if V4 {
            let fragment = ipv4::MORE_FRAGMENTS | ipv4::FRAGMENT_OFFSET;
            if head.get::<u8>(IP) != ipv4::PLAIN
                || head.get::<u16>(IP + ipv4::FRAGMENT) & fragment != 0
            {
                return None;
            }
            u16::from_be(head.get(IP + ipv4::LENGTH)).into()
        } else {
            if head.get::<u8>(IP) >> 4 != 6 {
                return None;
            }
            u32::from(u16::from_be(head.get(IP + ipv6::LENGTH))) + ipv6::LEN as u32
        };
        let mut packet = Self { frame, head, length, interface: 0, control: 0 };
        if IP + length as usize > head.bytes_before(end) {
            return None;
        }
        let header_len = match packet.protocol() {
            protocol::TCP => {
                let header = head.beyond::<{ tcp::LEN }>(Self::TRANSPORT, end)?;
                packet.control = (header.get::<u8>(tcp::FLAGS) ^ tcp::ACK)
                    & (tcp::SYN | tcp::FIN | tcp::RST | tcp::ACK);
                Some(usize::from(header.get::<u8>(tcp::DATA_OFFSET) >> 4) * 4)
                    .filter(|&len| len >= tcp::LEN)?
            }
            protocol::UDP => udp::LEN,
            _ => return None,
        };
        packet.interface = act::interface_for(frame, head.destination_mac())?;
        (length >= ip_header_len(V4) + header_len as u32).then_some(packet)
    }

    #[inline(always)]
    fn protocol(self) -> u8 {
        self.head.get(IP + if V4 { ipv4::PROTOCOL } else { ipv6::PROTOCOL })
    }

    #[inline(always)]
    fn tuple(self) -> Tuple {
        let (source, destination) =
            if V4 { (ipv4::SOURCE, ipv4::DESTINATION) } else { (ipv6::SOURCE, ipv6::DESTINATION) };
        Tuple {
            source: self.head.address(IP + source, V4),
            destination: self.head.address(IP + destination, V4),
            ports: Ports(self.head.get(Self::TRANSPORT)),
            protocol: self.protocol().into(),
        }
    }

    #[inline(always)]
    fn forward(self) -> Option<u32> {
        if !settings().may_serve(self.head.get(Self::TRANSPORT + 2)) {
            return self.not_a_request();
        }
        let hash = hash::table(&self.tuple(), V4, &settings().secret);
        let backend = if self.control != 0 {
            let Some(backend) = self.under_flood() else {
                table::fetch(hash);
                return None;
            };
            backend
        } else {
            let index = hash as u32 & settings().bucket_mask;
            let bucket = INDEX.entry(index)?;
            let Some((way, word)) = tagged(bucket, hash) else { return self.not_a_request() };
            let slot = Slot::new(index, way);
            if keep_alive(Shared::new(bucket.words.get_mut(way as usize)?), word).is_none() {
                (lifecycle::establish_direct(slot.0, word.0) == DONE).then_some(())?;
            }
            if word.has(Word::NAT) {
                return self.nat_request(slot, word.backend());
            }
            word.backend()
        };
        self.direct(backend, hash)
    }

    /// The backend for a SYN that is to get no entry. The table is not even read, which saves a
    /// cache miss; `request::is_successor` deals with an old entry for the same tuple.
    #[inline(always)]
    fn under_flood(self) -> Option<u32> {
        if self.control != tcp::SYN | tcp::ACK || !flood::is_on() {
            return None;
        }
        let tuple = self.tuple();
        if !V4 && tuple.is_v4() {
            return None;
        }
        let role = ROLES.entry(listener::slot_of(&tuple.destination)?)?;
        let id = listener::pool_at(role, true, tuple.ports.destination());
        let pool = POOLS.entry(id).filter(|pool| pool.flags & Pool::STATELESS != 0)?;
        if pool.flags & Pool::HAS_ALLOW != 0 && !listener::allows(id, &self.tuple().source) {
            return None;
        }
        let backend = choose::by_hash(pool, &self.tuple(), V4);
        report::count(Counter::Untracked);
        Some(backend)
    }

    #[inline(always)]
    fn direct(self, id: u32, entropy: u64) -> Option<u32> {
        let traffic = report::traffic(&TRAFFIC_IN, id)?;
        let backend = way_to(id)?;
        let path = backend.plain_path;
        if path < path::DSR || self.length > backend.room.into() {
            return None;
        }
        // With no checksum to go by, the sum of the packet has to be read from all of it.
        if path == path::GUE6
            && self.protocol() == protocol::UDP
            && self.head.get::<u16>(Self::TRANSPORT + udp::CHECKSUM) == 0
        {
            return None;
        }
        let dscp = if V4 {
            self.head.get(IP + ipv4::TOS)
        } else {
            (u16::from_be(self.head.get(IP)) >> 4) as u8
        };
        let inner = Inner { v4: V4, length: self.length, dscp: dscp & 0xfc, entropy };
        if direct::forward(self.frame, backend, path, &inner, || self.sum()).is_none() {
            report::count_drop(Reason::NoRoom);
            return Some(XDP_DROP);
        }
        traffic.add_packet(self.length);
        Some(act::leave_by(self.frame, backend.hop.ifindex))
    }

    /// The sum of the whole packet, from its headers alone: valid checksums cancel the rest.
    #[inline(always)]
    fn sum(self) -> Sum {
        let pseudo =
            Sum::ZERO.plus_protocol_and_length(self.protocol(), self.length - ip_header_len(V4));
        if V4 {
            Sum(pseudo.plus_wide(self.head.get(IP + ipv4::SOURCE)).checksum().into())
        } else {
            Sum(pseudo.checksum().into()).plus_wide(self.head.get(IP))
        }
    }

    #[inline(always)]
    fn nat_request(self, slot: Slot, id: u32) -> Option<u32> {
        let record = RECORDS.entry(slot.record())?;
        let traffic = report::traffic(&TRAFFIC_IN, id)?;
        let backend = way_to(id)?;
        let source = ADDRESSES.entry(record.nat_source.into())?;
        let tuple = self.tuple();
        if record.client != tuple.source
            || record.ports != tuple.ports
            || record.last_hop != self.head.source_mac()
            || record.interface != self.interface
            || backend.plain_path == 0
            || self.length > backend.mtu.into()
        {
            return None;
        }
        self.translate(&tuple, &ports::outbound(record, backend, source))?;
        self.head.set_macs(&backend.hop);
        traffic.add_packet(self.length);
        Some(act::leave_by(self.frame, backend.hop.ifindex))
    }

    /// A NAT reply, the host's own traffic, or something for the general path.
    #[inline(always)]
    fn not_a_request(self) -> Option<u32> {
        let Some(address) = listener::slot_of(&self.tuple().destination) else {
            return Some(XDP_PASS);
        };
        let pair = Pair::at(ports::cell_of(&self.tuple(), V4))?;
        if pair.own() | pair.other() == 0 {
            let ours = ROLES.entry(address)?.flags & (Role::VIP | Role::DEDICATED) != 0;
            return (!ours).then_some(XDP_PASS);
        }
        let tuple = self.tuple();
        if self.control != 0 || !V4 && tuple.is_v4() {
            return None;
        }
        let owner = ports::owner(pair.own(), &tuple, address)?;
        keep_alive(owner.shared, Word(owner.word.0 & !Word::AMBIGUOUS))?;
        let vip = ADDRESSES.entry(owner.record.vip.into())?;
        let (hop, mtu) = reply::way_back(owner.record);
        let tagged = owner.record.last_hop >> 48 != 0;
        if tagged || hop.ifindex == settings().loopback || self.length > mtu {
            return None;
        }
        if self.protocol() == protocol::TCP {
            let header =
                self.head.beyond::<{ tcp::LEN }>(Self::TRANSPORT, self.frame.bounds().1)?;
            owner.record.follow_received(u32::from_be(header.get(tcp::ACKNOWLEDGED)));
        }
        self.translate(&self.tuple(), &ports::inbound(owner.record, vip))?;
        self.head.set_macs(&hop);
        report::from_backend(owner.word.backend(), self.length);
        Some(act::leave_by(self.frame, hop.ifindex))
    }

    #[inline(always)]
    fn translate(self, old: &Tuple, new: &Tuple) -> Option<()> {
        let addresses = address_change(old, new, V4);
        let change = addresses.and(port_change(old, new));
        if old.is_tcp() {
            let (_, end) = self.frame.bounds();
            self.head.beyond::<{ tcp::LEN }>(Self::TRANSPORT, end)?.patch_checksum(
                tcp::CHECKSUM,
                change,
                false,
            );
        } else {
            self.head.patch_checksum(Self::TRANSPORT + udp::CHECKSUM, change, true);
        }
        self.head.readdress(IP, &new.source, &new.destination, addresses, V4);
        self.head.set(Self::TRANSPORT, new.ports.0);
        Some(())
    }
}

/// A record that says how to reach backend `id`. Its weight and limits may be another's.
#[inline(always)]
fn way_to(id: u32) -> Option<&'static Backend> {
    entry_named_by(&BACKENDS, item(STAND_INS.entry(0)?, id)?)
}

/// The way and word in `bucket` with the tag of `hash`.
#[inline(always)]
fn tagged(bucket: &mut Bucket, hash: u64) -> Option<(u32, Word)> {
    let mut at = |way: u32| {
        let word = Word(Shared::new(&mut bucket.words[way as usize]).load());
        word.has_tag_of(hash).then_some((way, word))
    };
    at(preferred_way(hash)).or_else(|| (0..WAYS).find_map(at))
}

/// Clears the age of an established flow that is ours and that its tag names beyond doubt.
#[inline(always)]
fn keep_alive(shared: Shared, word: Word) -> Option<()> {
    const STATE_AND_FLAGS: u64 = Word::AMBIGUOUS | Word::COPY | 7 << Word::STATE_SHIFT;
    const ESTABLISHED: u64 = Word::EMPTY.with_state(State::Established).0;
    if word.0 as u32 & STATE_AND_FLAGS as u32 != ESTABLISHED as u32 {
        return None;
    }
    if opaque(word.0 >> Word::AGE_SHIFT) as u32 & MAX_AGE != 0 {
        shared.replace(word.0, word.with_age(0).0).then_some(())?;
    }
    Some(())
}
