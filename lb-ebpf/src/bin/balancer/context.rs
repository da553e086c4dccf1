//! All that is known about the packet in hand. It lives in a map, as the stack is only 512 bytes.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use bytemuck::Zeroable;
use lb_common::address::Tuple;
use lb_common::backend::NextHop;
use lb_common::command::Command;
use lb_common::conntrack::{ConntrackEntry, IndexEntry, LOCAL_INTERFACE, Slot};
use lb_common::counters::Reason;
use lb_common::service::RoleFlags;
use lb_ebpf::machine::scratch;
use lb_ebpf::parse::Packet;

/// One for packets, and one for the control program, which a packet may interrupt.
#[map(name = "packet_context")]
static CONTEXTS: PerCpuArray<PacketContext> = PerCpuArray::with_max_entries(2, 0);

#[repr(C)]
#[derive(Zeroable)]
pub struct PacketContext {
    pub packet: Packet,
    /// The entry that a new flow would get. Its last hop and interface are this packet's.
    pub entry: ConntrackEntry,
    /// The slot of the packet's destination in the address table, and what it is for.
    pub address: u32,
    pub role_flags: RoleFlags,
    /// 0 for a port that no service has.
    pub frontend_id: u32,
    /// Read once from the frontend, so that the packet meets one pool throughout.
    pub pool: u32,
    pub allow_list: u32,
    /// Why the last step failed.
    pub reason: Reason,

    pub hash: u64,
    pub index_entry: IndexEntry,
    pub slot: Slot,
    /// One more than the slot of another flow with this one's tag, or 0.
    pub tag_collision: u32,

    pub backend: u32,
    /// A backend that has just failed this connection.
    pub avoid: u32,
    pub dry_run: bool,
    /// The packet is several segments, which the kernel will split.
    pub is_gso: bool,
    pub search: Search,

    /// The tuple with which the packet leaves.
    pub out: Tuple,
    pub next_hop: NextHop,
    pub vlan: u32,
    /// The longest packet that can leave, before any encapsulation.
    pub inner_mtu: u32,

    pub sum: u64,
    pub chunk: [u64; 8],
    pub command: Command,
}

/// The state of whichever loop is running.
#[repr(C)]
#[derive(Zeroable)]
pub struct Search {
    pub score: u64,
    /// The flow that is best evicted so far, and where it is.
    pub victim: IndexEntry,
    pub victim_slot: Slot,
    pub start: u32,
    pub found: bool,
    pub flooded: bool,
}

impl PacketContext {
    #[inline(always)]
    pub fn for_packet() -> Option<&'static mut Self> {
        scratch(&CONTEXTS, 0).map(Self::reset)
    }

    #[inline(always)]
    pub fn for_command() -> Option<&'static mut Self> {
        scratch(&CONTEXTS, 1).map(Self::reset)
    }

    #[inline(always)]
    fn reset(&mut self) -> &mut Self {
        (self.avoid, self.frontend_id, self.entry.tries) = (0, 0, 0);
        (self.dry_run, self.is_gso) = (false, false);
        self
    }

    /// Whether the client is on the balancer itself.
    #[inline(always)]
    pub fn is_local(&self) -> bool {
        self.entry.interface == LOCAL_INTERFACE
    }

    /// Notes the reason, and returns `false`.
    #[inline(always)]
    pub fn fail(&mut self, reason: Reason) -> bool {
        self.reason = reason;
        false
    }
}
