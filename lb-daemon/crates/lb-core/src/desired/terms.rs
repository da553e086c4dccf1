//! What a backend's record says beside its key and its route.

use lb_common::backend::BackendFlags;
use lb_common::conntrack::age_of;

use crate::model::{Protocol, Service};

/// What the probes last said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub check: Option<bool>,
    pub paths: [Option<bool>; 2],
}

impl Health {
    /// Two bits each: unknown, bad or good.
    pub fn encode(self) -> u8 {
        let bits = |known: Option<bool>| known.map_or(0, |good| 1 + u8::from(good));
        bits(self.check) | bits(self.paths[0]) << 2 | bits(self.paths[1]) << 4
    }

    pub fn decode(byte: u8) -> Self {
        let [check, v4, v6] =
            [0, 2, 4].map(|shift| byte >> shift & 3).map(|bits| (bits != 0).then_some(bits == 2));
        Self { check, paths: [v4, v6] }
    }
}

/// All of a record that does not follow from its key and its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub weight: u16,
    pub maxconn: Option<u32>,
    pub idle_age: u16,
    pub flags: BackendFlags,
    pub health: Health,
}

impl Terms {
    /// For a backend of `service` that takes no new connection.
    pub fn idle(service: &Service) -> Self {
        let udp = if service.protocol == Protocol::Udp {
            BackendFlags::UDP
        } else {
            BackendFlags::empty()
        };
        Self {
            weight: 0,
            maxconn: None,
            idle_age: age_of(service.idle_timeout.as_secs_f64().ceil() as u64) as u16,
            flags: udp
                | if service.log_connections {
                    BackendFlags::LOG_CONNECTIONS
                } else {
                    BackendFlags::empty()
                },
            health: Health::default(),
        }
    }

    /// For a backend that is no longer listed, and only keeps its connections.
    pub fn retired(self) -> Self {
        Self { weight: 0, health: Health::default(), ..self }
    }
}
