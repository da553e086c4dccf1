//! Loads and attaches the BPF programs, and reads and writes their maps.

mod conntrack;
mod datapath;
pub mod features;
mod generation;
mod hooks;
mod id_allocator;
mod object;
mod pins;
pub mod receiver;
pub mod record;
mod sys;
mod tc;
mod traffic;
mod writes;

pub use conntrack::gc::Notice;
pub use conntrack::inspect::Usage;
pub use datapath::Datapath;
pub use pins::random;
pub use sys::send_frame;
