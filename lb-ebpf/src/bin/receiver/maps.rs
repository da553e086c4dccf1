//! The receiver's maps.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{HashMap, LpmTrie, LruHashMap, PerCpuArray};
use bytemuck::Zeroable;
use lb_common::address::{Addr, Tuple};
use lb_common::conntrack::SynOptions;
use lb_common::receiver::{Origin, ReceiverService, ReceiverSettings, ServiceKey};
use lb_ebpf::machine::{patched, scratch};
use lb_ebpf::parse::Packet;
use lb_ebpf::wire::IcmpKind;

/// By VIP, and also by the node's address, where a direct connection may meet a rewritten one.
/// A cluster's pools are prefixes of the address alone.
#[map(name = "rx_services")]
static SERVICES: LpmTrie<ServiceKey, ReceiverService> =
    LpmTrie::with_max_entries(1, BPF_F_NO_PREALLOC);

/// Any packet from a client makes its entry again, so losing one to a flood is mostly harmless.
#[map(name = "rx_origins")]
pub static ORIGINS: LruHashMap<Tuple, Origin> = LruHashMap::with_max_entries(1 << 18, 0);

/// The VIPs and ports whose packets are left as they are, because a rule of the node's, such as
/// kube-proxy's, takes them by the VIP. The answers to a balancer's path probes fill it.
#[map(name = "rx_kept_vips")]
pub static KEPT_VIPS: HashMap<ServiceKey, u8> =
    HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);

#[map(name = "rx_own")]
static OWN_ADDRESSES: HashMap<Addr, u8> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

#[map(name = "rx_context")]
static CONTEXT: PerCpuArray<PacketContext> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
#[derive(Zeroable)]
pub struct PacketContext {
    pub packet: Packet,
    pub out: Tuple,
    pub origin: Origin,
    pub options: SynOptions,
}

impl PacketContext {
    #[inline(always)]
    pub fn for_packet() -> Option<&'static mut Self> {
        scratch(&CONTEXT, 0)
    }
}

#[unsafe(no_mangle)]
static SETTINGS: ReceiverSettings = ReceiverSettings { mtu: 0, gue_port: 0, reserved: 0 };

#[inline(always)]
pub fn settings() -> &'static ReceiverSettings {
    patched(&SETTINGS)
}

#[inline(always)]
pub fn is_own(address: &Addr) -> bool {
    OWN_ADDRESSES.get_ptr(address).is_some()
}

/// The service that a packet is for. A ping finds its VIP's entry for protocol 0.
#[inline(always)]
pub fn service_of(packet: &Packet) -> Option<&'static ReceiverService> {
    let tuple = &packet.tuple;
    let ping = packet.icmp_kind == IcmpKind::echo_request(tuple.is_v4());
    if !tuple.has_ports() && !ping {
        return None;
    }
    let protocol = if ping { 0 } else { tuple.protocol as u8 };
    let key = ServiceKey::new(&tuple.destination, protocol, tuple.ports.destination());
    SERVICES.get(Key::new(size_of::<ServiceKey>() as u32 * 8, key))
}
