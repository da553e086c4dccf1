//! Every test that needs root, a module for each topic. `cargo xtask test [FILTER]` runs them.

mod attachment;
mod balancing;
mod capacity;
mod cases;
mod connections;
mod forwarding;
mod ha;
mod haproxy;
mod harness;
mod kubernetes;
mod local;
mod nat;
mod packets;
mod path_mtu;
mod reload;
