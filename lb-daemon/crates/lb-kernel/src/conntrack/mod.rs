//! Connection tracking, as the daemon sees it.

mod ack_probe;
mod bypass;
mod gc;
mod inspect;
mod store;
mod table;

pub use gc::{ConntrackGc, Notice, ProbeAnswer, log_connection};
pub use inspect::{BackendUsage, Readings};
pub use table::Conntrack;
