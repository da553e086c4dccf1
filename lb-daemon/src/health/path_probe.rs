//! Tests that packets forwarded in a direct mode reach a backend, which its check cannot show.
//!
//! A probe is a SYN to the VIP, or a ping for a UDP service, sent as the datapath would send it.
//! Its TTL of 1 stops a backend that merely routes from bouncing it back to a balancer.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use etherparse::{EtherType, IpHeaders, IpNumber, PacketBuilder, PacketBuilderStep};
use lb_common::PROBE_PORT;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use lb_core::backends::Family;
use lb_core::model::{Forward, Protocol};
use lb_core::topology::{Exit, Mac};

/// Probes are sent in rounds, so that many backends do not mean many wake-ups.
const ROUND: Duration = Duration::from_millis(50);
/// The first probes come quickly, as a backend is not used until one is answered.
const FIRST_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub forward: Forward,
    pub backend: IpAddr,
    pub tunnel_source: IpAddr,
    pub gue_port: u16,
    pub exit: Exit,
    pub protocol: Protocol,
    pub source: IpAddr,
    pub vip: IpAddr,
    pub port: u16,
    pub interval: Duration,
    pub timeout: Duration,
    pub fall: u32,
}

/// A member's id, and the family of the VIP.
pub type PathId = (u64, Family);

struct Path {
    target: Target,
    due: Instant,
    unanswered: Option<Unanswered>,
    verdict: Option<bool>,
}

/// A probe is repeated as it is, so that a late answer still counts.
struct Unanswered {
    sequence: u32,
    since: Instant,
    sent: u32,
}

pub struct Prober {
    socket: OwnedFd,
    paths: HashMap<PathId, Path>,
    awaited: HashMap<u32, PathId>,
    counter: u32,
}

impl Prober {
    pub fn open(seed: u32) -> Result<Self> {
        let socket = socket(
            AddressFamily::Packet,
            SockType::Raw,
            SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
            None,
        );
        let socket = socket.context("cannot open a packet socket, which needs CAP_NET_RAW")?;
        Ok(Self { socket, paths: HashMap::new(), awaited: HashMap::new(), counter: seed })
    }

    /// Probes just these from now on. Each comes with what is already known of it.
    pub fn watch(&mut self, targets: Vec<(PathId, Target, Option<bool>)>, now: Instant) {
        let mut before = std::mem::take(&mut self.paths);
        for (id, target, verdict) in targets {
            let path = match before.remove(&id) {
                Some(path) if path.verdict == verdict => Path { target, ..path },
                _ => Path { target, due: now, unanswered: None, verdict },
            };
            self.paths.insert(id, path);
        }
        self.awaited.retain(|sequence, id| {
            self.paths.get(id).is_some_and(|path| {
                path.unanswered.as_ref().is_some_and(|probe| probe.sequence == *sequence)
            })
        });
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.paths
            .values()
            .map(|path| path.due)
            .min()
            .map(|due| if due <= now { now } else { due.max(now + ROUND) })
    }

    /// Sends the probes that are due, and returns the paths that have just been found dead.
    pub fn tick(&mut self, now: Instant) -> Vec<PathId> {
        let mut dead = Vec::new();
        for (&id, path) in self.paths.iter_mut().filter(|(_, path)| path.due <= now) {
            let unanswered = path.unanswered.get_or_insert_with(|| {
                self.counter = self.counter.wrapping_add(1);
                let sequence = match path.target.protocol {
                    Protocol::Tcp => self.counter,
                    Protocol::Udp => u32::from(PROBE_PORT) << 16 | self.counter & 0xffff,
                };
                self.awaited.insert(sequence, id);
                Unanswered { sequence, since: now, sent: 0 }
            });
            let given_up = unanswered.sent >= path.target.fall.max(2)
                && now >= unanswered.since + path.target.timeout;
            if given_up && path.verdict.replace(false) != Some(false) {
                dead.push(id);
            }
            send(&self.socket, &path.target, unanswered.sequence, false);
            unanswered.sent = unanswered.sent.saturating_add(1);
            let interval = path.target.interval;
            path.due =
                now + if path.verdict.is_none() { interval.min(FIRST_INTERVAL) } else { interval };
        }
        dead
    }

    /// Returns the path if it has just been found alive.
    pub fn answered(&mut self, sequence: u32, now: Instant) -> Option<PathId> {
        let id = self.awaited.remove(&sequence)?;
        let path = self.paths.get_mut(&id)?;
        if path.target.protocol == Protocol::Tcp {
            send(&self.socket, &path.target, sequence.wrapping_add(1), true);
        }
        path.unanswered = None;
        if path.verdict.replace(true) == Some(true) {
            return None;
        }
        // Spread out the probes of backends that came up together.
        path.due = now
            + path.target.interval.mul_f64(
                0.5 + f64::from(sequence.wrapping_mul(0x9e37_79b1)) / f64::from(u32::MAX) / 2.0,
            );
        Some(id)
    }
}

/// A probe that cannot be sent counts as one that was not answered.
fn send(socket: &OwnedFd, target: &Target, sequence: u32, reset: bool) {
    if let Some(frame) = frame(target, sequence, reset) {
        let _ = lb_kernel::send_frame(socket, target.exit.link, &frame);
    }
}

fn ip(source: IpAddr, destination: IpAddr, ttl: u8) -> Option<PacketBuilderStep<IpHeaders>> {
    match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Some(PacketBuilder::ipv4(from.octets(), to.octets(), ttl))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Some(PacketBuilder::ipv6(from.octets(), to.octets(), ttl))
        }
        _ => None,
    }
}

fn frame(target: &Target, sequence: u32, reset: bool) -> Option<Vec<u8>> {
    let (header, mut probe) = (ip(target.source, target.vip, 1)?, Vec::new());
    match target.protocol {
        Protocol::Tcp => {
            let segment = header.tcp(PROBE_PORT, target.port, sequence, 1024);
            if reset { segment.rst() } else { segment.syn() }.write(&mut probe, &[]).ok()?;
        }
        Protocol::Udp if target.vip.is_ipv4() => {
            header.icmpv4_echo_request(PROBE_PORT, sequence as u16).write(&mut probe, &[]).ok()?
        }
        Protocol::Udp => {
            header.icmpv6_echo_request(PROBE_PORT, sequence as u16).write(&mut probe, &[]).ok()?
        }
    }
    let outermost = if target.forward == Forward::Dsr { target.vip } else { target.backend };
    let kind = if outermost.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
    let macs: [Mac; 2] = [target.exit.next_mac?, target.exit.own_mac];
    let mut frame = [macs.as_flattened(), &kind.0.to_be_bytes()].concat();
    let outer = ip(target.tunnel_source, target.backend, 64)?;
    match target.forward {
        Forward::Ipip => outer
            .write(
                &mut frame,
                if target.vip.is_ipv4() { IpNumber::IPV4 } else { IpNumber::IPV6 },
                &probe,
            )
            .ok()?,
        Forward::Gue => {
            outer.udp(0xc000 | sequence as u16, target.gue_port).write(&mut frame, &probe).ok()?
        }
        Forward::Dsr | Forward::Nat => frame.extend(probe),
    }
    Some(frame)
}
