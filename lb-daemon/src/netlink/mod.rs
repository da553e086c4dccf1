//! All that the daemon reads of the host's network, and changes in it, but for tc filters.

mod change;
mod connection;
mod events;
mod mark;
mod monitor;
mod networks;
mod parse;
pub mod query;
mod request;
#[cfg(test)]
mod tests;
mod tracker;
mod view;

pub use change::HostChange;
pub use connection::Connection;
pub use events::{EventSocket, Watched};
pub use mark::GATEWAY_TABLE;
pub use monitor::HostMonitor;
pub use networks::networks;
pub use tracker::{NetworkUpdate, RouteTracker};
pub use view::{Address, HostView, LOOPBACK, PolicyRule, StaticRoute, is_link_local};
