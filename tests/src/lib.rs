//! Small networks made of namespaces, shared by the tests, the demo and the benchmarks.
//!
//! A lab has no link to the machine's own network, and labs run side by side. Building one needs
//! root. Set-up that fails panics with the cause; what a test may expect to fail returns a result.
//!
//! [`Site`] is the usual layout. [`Lab`] builds any other, and [`cluster`] adds Kubernetes.

mod api;
mod backend;
pub mod bpf;
mod client;
pub mod cluster;
mod daemon;
mod delay;
mod guest;
mod host;
mod http;
mod load;
mod network;
pub mod packet;
mod peers;
mod process;
mod proxy_header;
mod release;
mod scope;
mod site;
mod survival;
mod sys;
mod tc;
mod tls;
mod wait;

pub use api::Reply;
pub use backend::{Backend, Opening};
pub use client::{Answer, Connection, Connections, Spread, tally};
pub use daemon::{Daemon, Status, binary};
pub use delay::Delay;
pub use guest::in_guest;
pub use host::Host;
pub use http::pattern;
pub use load::{Load, cpus, on_cpu, on_one_cpu};
pub use network::{Family, Interface, Lab, Segment, address};
pub use nix::sys::signal::Signal;
pub use process::{Outcome, Process};
pub use release::{Release, releases};
pub use scope::clean_up_on_signal;
pub use site::Site;
pub use survival::{OpenConnections, repeat_during};
pub use wait::{
    PATIENCE, uninterrupted, wait_equal, wait_for, wait_for_within, wait_until, wait_until_within,
};
