//! Loads and attaches the BPF programs, and reads and writes their maps.

mod conntrack;
mod datapath;
pub mod drivers;
pub mod features;
mod hooks;
mod interface_slots;
mod layout;
mod maps;
mod object;
mod pins;
mod programs;
pub mod receiver;
mod services;
mod sys;
mod tc;

pub use conntrack::{
    BackendUsage, Conntrack, ConntrackGc, Notice, ProbeAnswer, Readings, log_connection,
};
pub use datapath::{Attachments, Datapath, PreparedPrograms};
pub use hooks::Forwarding;
#[cfg(feature = "fake")]
pub use maps::fake::FakeMaps;
pub use pins::{is_on_bpf_filesystem, random};
pub use services::{KillChanges, ServiceMaps, SharedServiceMaps};
pub use sys::ethtool::has_checksum_offload;
pub use sys::sockets::{receive_descriptors, stored_descriptor, unacknowledged_bytes};
pub use sys::{
    disconnect, limit_free_memory, program_name, release_free_memory, schedule_as_batch, send_frame,
};
