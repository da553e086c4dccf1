//! Bounds-checked access to a frame, in XDP and in tc alike.

use core::arch::asm;
use core::ffi::c_void;
use core::mem::offset_of;

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::bpf_hdr_start_off::BPF_HDR_START_NET;
use aya_ebpf::bindings::{
    __sk_buff, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
    BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR,
    xdp_md,
};
use aya_ebpf::helpers::generated as helper;
use lb_common::address::{Addr, MAC_MASK};
use lb_common::backend::NextHop;
use lb_common::checksum::{Sum, for_udp};
use network_types::eth::{EthHdr, EtherType};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

/// `N` bytes of a frame that have been checked to exist. A resize ends its life, which the
/// verifier enforces.
#[derive(Clone, Copy)]
pub struct Window<const N: usize>(*mut u8);

pub trait Integer: Copy {}
impl Integer for u8 {}
impl Integer for u16 {}
impl Integer for u32 {}
impl Integer for u64 {}

// Offsets are constants, so these assertions vanish; one that remains stops the program loading.
// The accesses are volatile and typed as aligned, or LLVM splits them into bytes.
impl<const N: usize> Window<N> {
    #[inline(always)]
    pub fn get<T: Integer>(self, offset: usize) -> T {
        assert!(offset + size_of::<T>() <= N);
        // SAFETY: it is inside the window, and the verifier admits only machines on which an
        // unaligned packet access works.
        unsafe { self.0.add(offset).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn set<T: Integer>(self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= N);
        // SAFETY: as for `get`.
        unsafe { self.0.add(offset).cast::<T>().write_volatile(value) }
    }

    /// Another window, `offset` bytes on, if it ends by `end`.
    #[inline(always)]
    pub fn beyond<const M: usize>(self, offset: usize, end: *mut u8) -> Option<Window<M>> {
        checked(self.0.wrapping_add(offset), end)
    }

    #[inline(always)]
    pub fn bytes_before(self, end: *mut u8) -> usize {
        end.addr().wrapping_sub(self.0.addr())
    }

    #[inline(always)]
    pub fn address(self, offset: usize, v4: bool) -> Addr {
        if v4 {
            Addr::from_v4(self.get(offset))
        } else {
            Addr { high: self.get(offset), low: self.get(offset + 8) }
        }
    }

    #[inline(always)]
    pub fn set_address(self, offset: usize, address: &Addr, v4: bool) {
        if v4 {
            self.set(offset, address.v4());
        } else {
            self.set(offset, address.high);
            self.set(offset + 8, address.low);
        }
    }

    /// Rewrites the addresses of the IP header at `offset`, which change its sum by `change`.
    #[inline(always)]
    pub fn readdress(
        self,
        offset: usize,
        source: &Addr,
        destination: &Addr,
        change: Sum,
        v4: bool,
    ) {
        if v4 {
            self.set_address(offset + offset_of!(Ipv4Hdr, src_addr), source, true);
            self.set_address(offset + offset_of!(Ipv4Hdr, dst_addr), destination, true);
            self.patch_checksum(offset + offset_of!(Ipv4Hdr, check), change, false);
        } else {
            self.set_address(offset + offset_of!(Ipv6Hdr, src_addr), source, false);
            self.set_address(offset + offset_of!(Ipv6Hdr, dst_addr), destination, false);
        }
    }

    /// The TTL or hop limit of the IP header at `offset`.
    #[inline(always)]
    pub fn hop_limit(self, offset: usize, v4: bool) -> u8 {
        self.get(
            offset + if v4 { offset_of!(Ipv4Hdr, ttl) } else { offset_of!(Ipv6Hdr, hop_limit) },
        )
    }

    /// Takes one from it. It must not be 0.
    #[inline(always)]
    pub fn lower_hop_limit(self, offset: usize, v4: bool) {
        let lower = self.hop_limit(offset, v4).wrapping_sub(1);
        if v4 {
            self.set(offset + offset_of!(Ipv4Hdr, ttl), lower);
            self.patch_checksum(offset + offset_of!(Ipv4Hdr, check), Sum::ZERO.minus(1), false);
        } else {
            self.set(offset + offset_of!(Ipv6Hdr, hop_limit), lower);
        }
    }

    /// Applies `change` to the transport checksum at `offset`.
    #[inline(always)]
    pub fn patch_checksum(self, offset: usize, change: Sum, udp: bool) {
        let old: u16 = self.get(offset);
        if !udp {
            self.set(offset, change.update(old));
        } else if old != 0 {
            self.set(offset, for_udp(change.update(old)));
        }
    }

    #[inline(always)]
    pub fn destination_mac(self) -> u64 {
        self.get::<u64>(0) & MAC_MASK
    }

    #[inline(always)]
    pub fn source_mac(self) -> u64 {
        self.get::<u64>(offset_of!(EthHdr, src_addr) - 2) >> 16
    }

    #[inline(always)]
    pub fn set_macs(self, next_hop: &NextHop) {
        self.set(0, next_hop.macs_head);
        self.set(8, next_hop.macs_tail);
    }

    #[inline(always)]
    pub fn set_source_mac(self, mac: u64) {
        self.set_macs(&NextHop::new(self.destination_mac(), mac, 0));
    }

    #[inline(always)]
    pub fn swap_macs(self) {
        self.set_macs(&NextHop::new(self.source_mac(), self.destination_mac(), 0));
    }
}

/// No header that matters starts further into a frame than this.
pub const MAX_OFFSET: u32 = 0x7ff;
/// Enough for the headers of a tunnel or an ICMP error, and for those inside.
const HEADER_BYTES: u32 = 256;

pub trait Frame: Copy {
    /// The start and end of the bytes that can be read directly.
    fn bounds(self) -> (*mut u8, *mut u8);

    fn length(self) -> u32;

    /// The program's context, for a helper that takes either kind.
    fn context(self) -> *mut c_void;

    /// Adds `bytes` in front, with any contents.
    fn grow_front(self, bytes: u32) -> Option<()>;

    /// Makes room for `bytes` of tunnel headers, and leaves the link header to be written again.
    #[inline(always)]
    fn grow_for_tunnel(self, bytes: u32, _outer_v4: bool, _udp: bool) -> Option<()> {
        self.grow_front(bytes)
    }

    fn set_length(self, length: u32) -> Option<()>;

    /// Fills `into` from `offset`, in any buffer of the frame.
    fn copy(self, offset: u32, into: &mut [u8]) -> Option<()>;

    /// Writes `bytes` at `offset`, and changes no checksum.
    fn store(self, offset: u32, bytes: &[u8]) -> Option<()>;

    /// Applies changes of the pseudo-header and of the data to the transport checksum at `offset`.
    fn patch_checksum(self, offset: u32, pseudo: Sum, data: Sum, udp: bool) -> Option<()>;

    /// Whether the checksum at `offset` holds only the pseudo-header's sum, for a NIC to finish.
    /// XDP is never told.
    #[inline(always)]
    fn is_unfinished(self, _offset: u32) -> bool {
        false
    }

    /// Tells the kernel of a change that no checksum in the packet cancels.
    #[inline(always)]
    fn note_change(self, _change: Sum) {}

    /// How many bytes can be read directly.
    #[inline(always)]
    fn linear_length(self) -> u32 {
        let (start, end) = self.bounds();
        end.addr().wrapping_sub(start.addr()) as u32
    }

    /// Whether the driver may have left some of the headers where they cannot be read directly.
    #[inline(always)]
    fn hides_headers(self) -> bool {
        self.linear_length() < HEADER_BYTES && self.linear_length() < self.length()
    }

    #[inline(always)]
    fn head<const N: usize>(self) -> Option<Window<N>> {
        let (start, end) = self.bounds();
        checked(start, end)
    }

    #[inline(always)]
    fn window<const N: usize>(self, offset: u32) -> Option<Window<N>> {
        let offset = crate::machine::opaque(offset.into());
        if offset > MAX_OFFSET.into() {
            return None;
        }
        let (start, end) = self.bounds();
        checked(start.wrapping_add(offset as usize), end)
    }
}

#[inline(always)]
pub fn checked<const N: usize>(mut start: *mut u8, end: *mut u8) -> Option<Window<N>> {
    // SAFETY: the instruction changes nothing. It stops LLVM from deriving the pointer anew after the test,
    // which the verifier would not connect with it.
    unsafe { asm!("{0} = {0}", inout(reg) start, options(readonly, nostack)) };
    (start.wrapping_add(N) <= end).then_some(Window(start))
}

/// Reads the packet pointers at two offsets of a context, in the one form that the verifier takes.
macro_rules! packet_bounds {
    ($context:expr, $kind:ty) => {{
        let (start, end);
        // SAFETY: it reads two fields of the program's context.
        unsafe {
            asm!(
                "{start} = *(u32 *)({context} + {data})",
                "{end} = *(u32 *)({context} + {data_end})",
                context = in(reg) $context, start = out(reg) start, end = lateout(reg) end,
                data = const offset_of!($kind, data),
                data_end = const offset_of!($kind, data_end),
                options(readonly, nostack),
            );
        }
        (start, end)
    }};
}

#[inline(always)]
pub fn succeeded(result: i64) -> Option<()> {
    (result == 0).then_some(())
}

#[derive(Clone, Copy)]
pub struct Xdp(pub *mut xdp_md);

impl Xdp {
    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (&raw const (*self.0).ingress_ifindex).read_volatile() }
    }

    /// Moves the start of the frame on by `bytes`, or back if that is negative.
    #[inline(always)]
    pub fn move_front(self, bytes: i32) -> Option<()> {
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { helper::bpf_xdp_adjust_head(self.0, bytes) })
    }
}

impl Frame for Xdp {
    #[inline(always)]
    fn bounds(self) -> (*mut u8, *mut u8) {
        packet_bounds!(self.0, xdp_md)
    }

    #[inline(always)]
    fn length(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { helper::bpf_xdp_get_buff_len(self.0) as u32 }
    }

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn grow_front(self, bytes: u32) -> Option<()> {
        self.move_front(-(bytes as i32))
    }

    #[inline(always)]
    fn set_length(self, length: u32) -> Option<()> {
        let change = length as i32 - self.length() as i32;
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { helper::bpf_xdp_adjust_tail(self.0, change) })
    }

    #[inline(always)]
    fn copy(self, offset: u32, into: &mut [u8]) -> Option<()> {
        let (start, length) = (into.as_mut_ptr().cast(), into.len() as u32);
        // SAFETY: the pointer is the program's context, and `into` holds `length` bytes.
        succeeded(unsafe { helper::bpf_xdp_load_bytes(self.0, offset, start, length) })
    }

    #[inline(always)]
    fn store(self, offset: u32, bytes: &[u8]) -> Option<()> {
        let (start, length) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as u32);
        // SAFETY: the pointer is the program's context, and the `length` bytes are only read.
        succeeded(unsafe { helper::bpf_xdp_store_bytes(self.0, offset, start, length) })
    }

    #[inline(always)]
    fn patch_checksum(self, offset: u32, pseudo: Sum, data: Sum, udp: bool) -> Option<()> {
        self.window::<2>(offset)?.patch_checksum(0, pseudo.and(data), udp);
        Some(())
    }
}

#[derive(Clone, Copy)]
pub struct Skb(pub *mut __sk_buff);

macro_rules! skb_fields {
    ($($field:ident),+) => {$(
        #[inline(always)]
        pub fn $field(self) -> u32 {
            // SAFETY: the pointer is the program's context.
            unsafe { (&raw const (*self.0).$field).read_volatile() }
        }
    )+};
}

impl Skb {
    skb_fields!(mark, gso_size, ifindex, pkt_type, protocol, vlan_present, vlan_tci);

    /// Whether a socket of this host sent it, and not a container behind it.
    #[inline(always)]
    pub fn has_socket(self) -> bool {
        // SAFETY: the pointer is the program's context, and the field is a pointer.
        !unsafe { (&raw const (*self.0).__bindgen_anon_2).cast::<*const u8>().read_volatile() }
            .is_null()
    }

    /// Whether the frame begins with its IP header, as on WireGuard and tun devices.
    #[inline(always)]
    pub fn lacks_link_header(self) -> bool {
        let (mut first, mut network) = (0_u64, 0_u64);
        let into = (&raw mut network).cast();
        // SAFETY: the pointer is the program's context, and `network` holds eight bytes.
        unsafe {
            helper::bpf_skb_load_bytes_relative(self.0.cast(), 0, into, 8, BPF_HDR_START_NET)
        };
        self.copy(0, bytemuck::bytes_of_mut(&mut first)).is_some() && first == network
    }

    /// Whether the frame came to this interface's own MAC.
    #[inline(always)]
    pub fn is_for_this_host(self) -> bool {
        self.pkt_type() == 0
    }

    #[inline(always)]
    pub fn set_mark(self, mark: u32) {
        // SAFETY: the pointer is the program's context.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) }
    }

    /// Removes the VLAN tags, of which the kernel keeps the first beside the frame.
    #[inline(always)]
    pub fn pop_tags(self) {
        for _ in 0..3 {
            if self.vlan_present() != 0 {
                // SAFETY: the pointer is the program's context.
                unsafe { helper::bpf_skb_vlan_pop(self.0) };
            }
        }
    }

    /// Makes the headers directly readable, where a driver left them in a page.
    #[inline(always)]
    pub fn pull_headers(self) {
        // SAFETY: the pointer is the program's context.
        unsafe { helper::bpf_skb_pull_data(self.0, self.length().min(HEADER_BYTES)) };
    }
}

impl Frame for Skb {
    #[inline(always)]
    fn bounds(self) -> (*mut u8, *mut u8) {
        packet_bounds!(self.0, __sk_buff)
    }

    #[inline(always)]
    fn length(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (&raw const (*self.0).len).read_volatile() }
    }

    #[inline(always)]
    fn grow_front(self, bytes: u32) -> Option<()> {
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { helper::bpf_skb_change_head(self.0, bytes, 0) })
    }

    /// The kernel must know of the tunnel, to split the packet and to finish its checksum.
    #[inline(always)]
    fn grow_for_tunnel(self, bytes: u32, outer_v4: bool, udp: bool) -> Option<()> {
        let outer =
            if outer_v4 { BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 } else { BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 };
        let flags =
            BPF_F_ADJ_ROOM_FIXED_GSO | outer | if udp { BPF_F_ADJ_ROOM_ENCAP_L4_UDP } else { 0 };
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe {
            helper::bpf_skb_adjust_room(self.0, bytes as i32, BPF_ADJ_ROOM_MAC, flags.into())
        })
    }

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn set_length(self, length: u32) -> Option<()> {
        // SAFETY: the pointer is the program's context.
        succeeded(unsafe { helper::bpf_skb_change_tail(self.0, length, 0) })
    }

    #[inline(always)]
    fn copy(self, offset: u32, into: &mut [u8]) -> Option<()> {
        let (start, length) = (into.as_mut_ptr().cast(), into.len() as u32);
        // SAFETY: the pointer is the program's context, and `into` holds `length` bytes.
        succeeded(unsafe { helper::bpf_skb_load_bytes(self.0.cast(), offset, start, length) })
    }

    #[inline(always)]
    fn store(self, offset: u32, bytes: &[u8]) -> Option<()> {
        let (start, length) = (bytes.as_ptr().cast(), bytes.len() as u32);
        // SAFETY: the pointer is the program's context, and `bytes` holds `length` bytes.
        succeeded(unsafe { helper::bpf_skb_store_bytes(self.0, offset, start, length, 0) })
    }

    /// The kernel must do it: the field may hold only the pseudo-header's sum, for the NIC to finish.
    #[inline(always)]
    fn patch_checksum(self, offset: u32, pseudo: Sum, data: Sum, udp: bool) -> Option<()> {
        let flags = if udp { BPF_F_MARK_MANGLED_0.into() } else { 0 };
        let replace = |change: Sum, flags: u64| {
            // SAFETY: the pointer is the program's context.
            succeeded(unsafe {
                helper::bpf_l4_csum_replace(self.0, offset, 0, change.fold().into(), flags)
            })
        };
        replace(pseudo, flags | u64::from(BPF_F_PSEUDO_HDR))?;
        // IPv6 has no header checksum to cancel the new addresses.
        if self.protocol() == u32::from(EtherType::Ipv6 as u16) {
            self.note_change(pseudo);
        }
        replace(data, flags)
    }

    /// The kernel applies a change of the data only to a checksum that is finished.
    #[inline(always)]
    fn is_unfinished(self, offset: u32) -> bool {
        let Some(before) = self.window::<2>(offset).map(|field| field.get::<u16>(0)) else {
            return false;
        };
        // SAFETY: the pointer is the program's context.
        unsafe { helper::bpf_l4_csum_replace(self.0, offset, 0, 1, 0) };
        self.window::<2>(offset).is_some_and(|field| {
            let after: u16 = field.get(0);
            field.set(0, before);
            after == before
        })
    }

    /// A NIC may have summed the whole packet, for the kernel to check later.
    #[inline(always)]
    fn note_change(self, change: Sum) {
        // SAFETY: the pointer is the program's context.
        unsafe { helper::bpf_csum_update(self.0, change.fold().into()) };
    }
}
