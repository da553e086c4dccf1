//! What conntrack keeps of a flow beside its index entry.

use bytemuck::{Pod, Zeroable};

use crate::address::{Addr, Ports, Tuple};
use crate::backend::BackendEntry;

/// `ConntrackEntry::interface` for a client on the balancer itself.
pub const LOCAL_INTERFACE: u8 = 0xff;

/// How much of a connection has been seen, which says what `ConntrackEntry::sequence` holds.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The client's initial sequence number.
    Unanswered = 0,
    /// The backend's initial sequence number.
    Answered = 1,
    /// A sequence number just past the client's FIN.
    ClientFinished = 2,
    /// What the client first acknowledged. The SYN was not seen, so the backend is a guess.
    Guessed = 3,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ConntrackEntry {
    pub client: Addr,
    /// The MAC that the client's packets come from, with the VLAN in the top two bytes.
    pub last_hop: u64,
    pub ports: Ports,
    /// Slots of the address table.
    pub vip: u16,
    pub nat_source: u16,
    pub nat_port: u16,
    /// The slot of the interface.
    pub interface: u8,
    pub protocol: u8,
    /// Where a NAT flow's `ReverseNatEntry` is.
    pub reverse_nat_index: u32,
    pub started: u32,
    /// See [`Progress`].
    pub sequence: u32,
    /// Once the backend has answered these are not needed, and hold what it has received instead.
    pub syn_options: SynOptions,
    /// A [`Progress`].
    pub progress: u8,
    /// How many backends were tried before this one.
    pub tries: u8,
    /// Buckets past its home.
    pub distance: u8,
    pub reserved: u8,
}

const _: () = assert!(size_of::<ConntrackEntry>() == 56);

impl ConntrackEntry {
    /// `received` may lag by this much, so that few replies write to the entry.
    const RECEIVED_STEP: u32 = 1 << 14;
    /// How far past `received` a client's own reset may be.
    const RESET_WINDOW: u32 = 1 << 20;

    #[inline(always)]
    pub const fn is(&self, progress: Progress) -> bool {
        self.progress == progress as u8
    }

    #[inline(always)]
    pub const fn set_progress(&mut self, progress: Progress, sequence: u32) {
        (self.sequence, self.progress) = (sequence, progress as u8);
    }

    /// About how much of the client's stream a NAT flow's backend has acknowledged; 0 if unknown.
    #[inline(always)]
    fn received(&self) -> u32 {
        bytemuck::cast(self.syn_options)
    }

    #[inline(always)]
    pub fn set_received(&mut self, acknowledged: u32) {
        self.syn_options = bytemuck::cast(acknowledged);
    }

    #[inline(always)]
    pub fn follow_received(&mut self, acknowledged: u32) {
        if acknowledged.wrapping_sub(self.received()) >= Self::RECEIVED_STEP {
            self.set_received(acknowledged);
        }
    }

    /// Notes where both streams stood when the backend was guessed.
    #[inline(always)]
    pub fn guess(&mut self, sequence: u32, acknowledged: u32) {
        self.set_progress(Progress::Guessed, acknowledged);
        self.set_received(sequence);
    }

    /// Whether the client has heard from its backend since the guess, or has sent more than it
    /// could without. A wrong guess ends with a reset that the direct modes never see.
    #[inline(always)]
    pub(super) fn confirms_guess(&self, sequence: u32, acknowledged: u32) -> bool {
        acknowledged != self.sequence
            || sequence.wrapping_sub(self.received()).cast_signed() > Self::RESET_WINDOW as i32
    }

    /// What an ACK probe to the client acknowledges, and so the sequence number of a reset in
    /// reply. Peers agree on it, and no outsider sees the port.
    #[inline(always)]
    pub fn ack_probe_number(&self) -> u32 {
        u32::from(self.nat_port) * 0x1_0001
    }

    /// Whether a reset with this sequence number can be from the client of a NAT flow.
    #[inline(always)]
    pub(super) fn accepts_reset(&self, sequence: u32) -> bool {
        if self.is(Progress::Unanswered) {
            // Any other answers a backend that has these ports in TIME_WAIT. That ends the wait, so
            // the client's next SYN must find the same port.
            return sequence == self.sequence.wrapping_add(1);
        }
        self.received() == 0
            || sequence == self.ack_probe_number()
            || sequence.wrapping_sub(self.received()) < Self::RESET_WINDOW
    }

    #[inline(always)]
    pub const fn backend_port(&self, backend: &BackendEntry) -> u16 {
        if backend.port != 0 { backend.port } else { self.ports.destination() }
    }

    /// The tuple of a NAT flow's packets as the backend gets them.
    #[inline(always)]
    pub fn tuple_to_backend(&self, backend: &BackendEntry, nat_source: &Addr) -> Tuple {
        Tuple {
            source: *nat_source,
            destination: backend.address,
            ports: Ports::new(self.nat_port, self.backend_port(backend)),
            protocol: self.protocol.into(),
        }
    }

    /// The tuple of a NAT flow's replies as the client gets them.
    #[inline(always)]
    pub fn tuple_to_client(&self, vip: &Addr) -> Tuple {
        Tuple {
            source: *vip,
            destination: self.client,
            ports: self.ports.reversed(),
            protocol: self.protocol.into(),
        }
    }
}

/// Enough of a SYN to send it again to another backend.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SynOptions {
    pub mss: u16,
    /// One more than the shift, or 0 when the client offered none.
    pub window_scale: u8,
    pub selective_ack: u8,
}
