//! Every test that needs root, a module for each topic. `cargo xtask test [FILTER]` runs them.

mod attachment;
mod balancing;
mod capacity;
mod cases;
mod commands;
mod compat;
mod connections;
mod control;
mod dayone;
mod doctor;
mod faults;
mod forwarding;
mod ha;
mod haproxy;
mod harness;
mod install;
mod kubernetes;
mod local;
mod monitoring;
mod nat;
mod packets;
mod page;
mod path_mtu;
mod reload;
mod slow_clients;
mod strangers;
