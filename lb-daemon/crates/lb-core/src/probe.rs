//! What the health checks and the path probes are aimed at. Equal targets are probed once.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{Check, Forward, Protocol};
use crate::next_hop::Egress;

/// Names a target for as long as any service has it, and is never used again.
pub type ProbeId = u64;

/// What the probes last said of an endpoint. `None` is no verdict yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub check: Option<bool>,
    /// For each family of VIP, whether forwarded packets reach it.
    pub paths: [Option<bool>; 2],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CheckTarget {
    pub address: SocketAddr,
    /// The backend's host name.
    pub server_name: Option<String>,
    pub check: Arc<Check>,
}

/// A packet for `vip`, as the datapath would forward it to `backend`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PathTarget {
    pub forward: Forward,
    pub backend: IpAddr,
    pub tunnel_source: IpAddr,
    pub gue_port: u16,
    pub egress: Egress,
    pub protocol: Protocol,
    pub source: IpAddr,
    pub vip: IpAddr,
    pub port: u16,
    pub interval: Duration,
    pub timeout: Duration,
    pub fall: u32,
}
