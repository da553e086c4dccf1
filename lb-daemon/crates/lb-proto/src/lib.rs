//! The protocols that Fairlead speaks, with no socket and no clock: bytes and the time are passed in.
//!
//! Each protocol has `packet` for its wire format, `machine` for its decisions, and `tests`.
#![forbid(unsafe_code)]

pub mod bfd;
pub mod bgp;
pub mod checksum;
pub mod dns;
pub mod ip;
pub mod server_name;
pub mod sync;
#[cfg(test)]
mod testing;
pub mod vrrp;
