//! Connection tracking, as the daemon sees it.

pub mod ack_probe;
pub mod gc;
pub mod inspect;
mod store;
pub mod table;
