//! One backend at one address, and how its state follows from all that is known of it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Adjustment;
use crate::model::{Backend, BackendState, CheckKind, Forward, Protocol, Service};
use crate::topology::Reach;

/// Weights are this many times finer in the datapath, so that slow start has steps at weight 1.
pub const WEIGHT_SCALE: u16 = 16;

/// What names a backend in the pinned maps. A flow keeps the mode that it began in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackendKey {
    pub service: u64,
    pub forward: Forward,
    pub address: IpAddr,
    pub port: Option<u16>,
}

/// FNV-1a of the name and protocol, and never 0. It is stored, so it never changes.
pub fn service_key(service: &Service) -> u64 {
    let bytes = service.name.bytes().chain([u8::from(service.protocol == Protocol::Udp)]);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    }) | 1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Address,
    Subnet,
    Host { name: String, failure: Option<String> },
}

#[derive(Clone, Debug)]
pub struct Member {
    /// Lasts as long as the backend is listed, and is never used again.
    pub id: u64,
    pub name: String,
    service: u64,
    /// `None` for a host name that has not resolved.
    pub key: Option<BackendKey>,
    pub origin: Origin,
    pub weight: u16,
    pub maxconn: Option<u32>,
    pub backup: bool,
    pub adjustment: Adjustment,

    /// Whether its check passes, once that is known.
    pub check: Option<bool>,
    /// For each family of VIP, whether forwarded packets reach it, once that is known.
    pub paths: [Option<bool>; 2],

    pub state: BackendState,
    /// Why it is in that state; `None` when its check says why.
    pub reason: Option<String>,
    pub since: Instant,
    pub has_been_up: bool,
    /// For each family of VIP, whether it could take a connection now.
    serves: [bool; 2],
    ramp_start: Option<Instant>,
}

impl Member {
    pub fn new(
        service: &Service,
        backend: &Backend,
        name: String,
        address: Option<IpAddr>,
        origin: Origin,
        adjustment: Adjustment,
        now: Instant,
    ) -> Self {
        let hash = service_key(service);
        Self {
            id: 0,
            name,
            service: hash,
            key: address.map(|address| BackendKey {
                service: hash,
                forward: service.forward,
                address,
                port: backend.port,
            }),
            origin,
            weight: adjustment.weight.unwrap_or(backend.weight),
            maxconn: backend.maxconn,
            backup: backend.backup,
            adjustment,
            check: None,
            paths: [None; 2],
            state: BackendState::Unknown,
            reason: None,
            since: now,
            has_been_up: false,
            serves: [false; 2],
            ramp_start: None,
        }
    }

    pub fn identity(&self) -> (u64, Result<(IpAddr, Option<u16>), String>) {
        (self.service, self.key.map(|key| (key.address, key.port)).ok_or_else(|| self.name.clone()))
    }

    /// Takes over what was known of the same backend before a reload.
    pub fn succeed(&mut self, old: Self) {
        let paths = if old.key == self.key { old.paths } else { [None; 2] };
        (self.id, self.check, self.paths) = (old.id, old.check, paths);
        (self.state, self.since, self.has_been_up, self.ramp_start) =
            (old.state, old.since, old.has_been_up, old.ramp_start);
    }

    pub fn serves(&self, family: Family) -> bool {
        self.serves[family as usize]
    }

    /// Whether a probe says that it is dead, as opposed to its being out of use.
    pub fn has_failed(&self) -> bool {
        !self.adjustment.force_up
            && self.state == BackendState::Down
            && (self.check == Some(false) || self.paths.contains(&Some(false)))
    }

    /// Whether packets may be sent to it soon, so that its next hop should be known.
    pub fn looks_alive(&self, service: &Service) -> bool {
        self.check == Some(true)
            || self.adjustment.force_up
            || service.check.kind == CheckKind::None
    }

    /// The weight that the datapath gives it.
    pub fn ramped_weight(&self, slowstart: Option<Duration>, now: Instant) -> u16 {
        let full = self.weight * WEIGHT_SCALE;
        let Some((start, length)) = self.ramp_start.zip(slowstart) else { return full };
        // Few steps, as each one rebuilds the table.
        let steps =
            (now.duration_since(start).div_duration_f64(length) * f64::from(WEIGHT_SCALE)) as u16;
        self.weight * steps.clamp(1, WEIGHT_SCALE)
    }

    /// When its weight next rises.
    pub fn next_step(&self, slowstart: Option<Duration>, now: Instant) -> Option<Instant> {
        let (start, length) = self.ramp_start.zip(slowstart)?;
        (1..=u32::from(WEIGHT_SCALE))
            .map(|step| start + length * step / u32::from(WEIGHT_SCALE))
            .find(|&time| time > now)
    }

    /// Works out its state, and returns the one before if that has changed.
    pub fn assess(
        &mut self,
        service: &Service,
        reach: Option<&Reach>,
        now: Instant,
    ) -> Option<BackendState> {
        let verdicts = Family::BOTH.map(|family| self.verdict(service, reach, family));
        let in_use = |family: &Family| service.vips.iter().any(|&vip| Family::of(vip) == *family);
        let rank = |state| {
            [BackendState::Up, BackendState::Unknown]
                .iter()
                .position(|&good| good == state)
                .unwrap_or(2)
        };
        // It is as well as it is for the family of VIP that it serves best.
        let own = self.key.map(|key| Family::of(key.address));
        let best = Family::BOTH
            .into_iter()
            .filter(in_use)
            .min_by_key(|&family| (rank(verdicts[family as usize].0), Some(family) != own));
        let (mut state, mut reason) = verdicts[best.unwrap_or(Family::V4) as usize].clone();
        if self.adjustment.disable {
            (state, reason) = (BackendState::Disabled, Some("disabled at run time".into()));
        } else if self.adjustment.drain && state == BackendState::Up {
            (state, reason) = (BackendState::Draining, Some("drained at run time".into()));
        }
        self.serves = verdicts.map(|(verdict, _)| {
            verdict == BackendState::Up && state == BackendState::Up && self.weight > 0
        });
        self.reason = reason;
        let before = std::mem::replace(&mut self.state, state);
        if before == state {
            return None;
        }
        self.since = now;
        self.has_been_up |= state == BackendState::Up;
        // As in HAProxy, a backend that is up from the start takes its full share.
        self.ramp_start =
            (state == BackendState::Up && before != BackendState::Unknown).then_some(now);
        Some(before)
    }

    fn verdict(
        &self,
        service: &Service,
        reach: Option<&Reach>,
        family: Family,
    ) -> (BackendState, Option<String>) {
        use BackendState::{Down, Unknown, Up};
        let down = |reason: String| (Down, Some(reason));
        let Some(key) = self.key else {
            return match &self.origin {
                Origin::Host { failure: Some(failure), .. } => down(failure.clone()),
                _ => (Unknown, Some("its name has not resolved yet".into())),
            };
        };
        let Some(reach) = reach else {
            return (Unknown, Some("its route is not known yet".into()));
        };
        let Some(way) = reach.way.filter(|_| reach.trouble.is_none()) else {
            return (Down, reach.trouble.clone());
        };
        let translated = key.forward == Forward::Nat || way.exit.is_none();
        if translated && Family::of(key.address) != family {
            return down("the service has no VIP of its address family".into());
        }
        let checked = service.check.kind != CheckKind::None && !self.adjustment.force_up;
        match self.check {
            None if checked => return (Unknown, None),
            Some(false) if checked => return (Down, None),
            _ => {}
        }
        if let Some(exit) = way.exit {
            if let (Forward::Dsr, Some(gateway)) = (key.forward, exit.gateway) {
                return down(format!(
                    "not on this segment (it is behind {gateway}), which `forward: dsr` needs"
                ));
            }
            if exit.next_mac.is_none() {
                let reason = format!(
                    "no answer yet to ARP or NDP for {}",
                    exit.gateway.unwrap_or(key.address)
                );
                return (if self.state == Down { Down } else { Unknown }, Some(reason));
            }
            match self.paths[family as usize] {
                _ if translated || !checked => {}
                None => {
                    return (
                        if self.state == Down { Down } else { Unknown },
                        Some("testing that forwarded packets reach it".into()),
                    );
                }
                Some(false) => return down(unreached(key.forward)),
                Some(true) => {}
            }
        }
        let reason = if self.adjustment.force_up { "forced up at run time" } else { "not checked" };
        (Up, (!checked).then(|| reason.into()))
    }
}

fn unreached(forward: Forward) -> String {
    let filter = match forward {
        Forward::Ipip => ", and let the tunnel (IP protocols 4 and 41) through",
        Forward::Gue => ", and let the tunnel (UDP to gue_port) through",
        _ => "",
    };
    format!(
        "passes its check but does not answer packets forwarded by {forward}: run `fairlead receiver up` on it{filter}"
    )
}
