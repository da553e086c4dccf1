//! VRRP adverts, versions 2 (RFC 3768) and 3 (RFC 9568), and which of them a group accepts.

use std::net::IpAddr;
use std::time::Duration;

use crate::checksum;
use crate::ip::{IpHeader, octets};
use lb_core::model::VrrpGroup;

pub const PROTOCOL: u8 = 112;
const ADVERTISEMENT: u8 = 1;
const HEADER: usize = 8;
const AUTH_NONE: u8 = 0;
const AUTH_PASSWORD: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertisement {
    pub version: u8,
    pub id: u8,
    pub priority: u8,
    pub interval: Duration,
    pub addresses: Vec<IpAddr>,
    /// Version 2 only.
    pub password: Option<[u8; 8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiscardReason {
    Malformed,
    Checksum,
    Ttl,
    /// Our id, with none of our VIPs.
    Clash,
    NotAPeer,
    Version,
    Password,
    Interval,
}

impl DiscardReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Checksum => "checksum",
            Self::Ttl => "ttl",
            Self::Clash => "clash",
            Self::NotAPeer => "not_a_peer",
            Self::Version => "version",
            Self::Password => "password",
            Self::Interval => "interval",
        }
    }

    /// Completes "SENDER ...", for the rejections that mean a mistake in a configuration.
    pub fn advice(self) -> Option<&'static str> {
        match self {
            Self::Malformed | Self::Checksum | Self::Ttl => None,
            Self::Clash => Some(
                "uses this id for other VIPs and is ignored; give one of the groups another id",
            ),
            Self::NotAPeer => {
                Some("advertises our VIPs but is not in `peers`, so both may be master")
            }
            Self::Version => Some("uses another `version`, so both may be master"),
            Self::Password => Some("uses another `password`, so both may be master"),
            Self::Interval => {
                Some("uses another `interval`, which version 2 forbids, so both may be master")
            }
        }
    }
}

impl Advertisement {
    pub fn of(group: &VrrpGroup, priority: u8, interval: Duration) -> Self {
        let mut addresses = group.advertised(group.runs_over_ipv4());
        let password = group.password.as_ref().filter(|_| group.version == 2).map(|password| {
            let text = password.expose().as_bytes();
            std::array::from_fn(|index| text.get(index).copied().unwrap_or(0))
        });
        addresses.truncate(u8::MAX.into());
        Self { version: group.version, id: group.id, priority, interval, addresses, password }
    }

    pub fn encode(&self, source: IpAddr, destination: IpAddr) -> Vec<u8> {
        let mut bytes = vec![
            self.version << 4 | ADVERTISEMENT,
            self.id,
            self.priority,
            self.addresses.len() as u8,
        ];
        if self.version == 2 {
            bytes.push(if self.password.is_some() { AUTH_PASSWORD } else { AUTH_NONE });
            bytes.push(self.interval.as_secs().clamp(1, 255) as u8);
        } else {
            bytes.extend(((self.interval.as_millis() / 10).clamp(1, 0xfff) as u16).to_be_bytes());
        }
        bytes.extend([0, 0]);
        bytes.extend(self.addresses.iter().copied().flat_map(octets));
        let sum = if self.version == 2 {
            bytes.extend(self.password.unwrap_or_default());
            checksum::plain(&bytes)
        } else {
            // RFC 9568 leaves the pseudo-header out over IPv4, but keepalived insists on it.
            checksum::with_pseudo_header(source, destination, PROTOCOL, &bytes)
        };
        bytes[6..8].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8], ip_header: IpHeader) -> Result<Self, DiscardReason> {
        let (&[first, id, priority, count, high, low, _, _], body) =
            bytes.split_first_chunk::<HEADER>().ok_or(DiscardReason::Malformed)?;
        let (version, ipv4) = (first >> 4, ip_header.source.is_ipv4());
        if first & 0xf != ADVERTISEMENT || !(version == 3 || version == 2 && ipv4) {
            return Err(DiscardReason::Malformed);
        }
        let width = if ipv4 { 4 } else { 16 };
        let (addresses, rest) =
            body.split_at_checked(usize::from(count) * width).ok_or(DiscardReason::Malformed)?;
        let addresses = if ipv4 {
            addresses.as_chunks::<4>().0.iter().copied().map(IpAddr::from).collect()
        } else {
            addresses.as_chunks::<16>().0.iter().copied().map(IpAddr::from).collect()
        };
        let covered = || {
            checksum::with_pseudo_header(ip_header.source, ip_header.destination, PROTOCOL, bytes)
                == 0
        };
        if !(ipv4 && checksum::plain(bytes) == 0 || version == 3 && covered()) {
            return Err(DiscardReason::Checksum);
        }
        let (interval, password) = if version == 2 {
            let data = *rest.first_chunk::<8>().ok_or(DiscardReason::Malformed)?;
            let password = match high {
                AUTH_NONE => None,
                AUTH_PASSWORD => Some(data),
                _ => return Err(DiscardReason::Password),
            };
            (Duration::from_secs(low.into()), password)
        } else {
            (Duration::from_millis(10 * u64::from(u16::from_be_bytes([high & 0xf, low]))), None)
        };
        if interval.is_zero() {
            return Err(DiscardReason::Malformed);
        }
        Ok(Self { version, id, priority, interval, addresses, password })
    }
}

/// `Ok(None)` is another group's packet.
pub fn accept(
    group: &VrrpGroup,
    bytes: &[u8],
    ip_header: IpHeader,
) -> Result<Option<Advertisement>, DiscardReason> {
    if bytes.get(1) != Some(&group.id) {
        return Ok(None);
    }
    // Unicast peers may be behind a router.
    if group.peers.is_empty() && ip_header.ttl != 255 {
        return Err(DiscardReason::Ttl);
    }
    let advert = Advertisement::decode(bytes, ip_header)?;
    let ours = Advertisement::of(group, group.priority, group.interval);
    // One VIP in common is enough, so that a VIP can be added to one node at a time.
    let is_ours = |address: &IpAddr| {
        ours.addresses.contains(address) || group.pools.iter().any(|it| it.contains(*address))
    };
    if !advert.addresses.iter().any(is_ours) {
        Err(DiscardReason::Clash)
    } else if !group.peers.is_empty() && !group.peers.contains(&ip_header.source) {
        Err(DiscardReason::NotAPeer)
    } else if advert.version != ours.version {
        Err(DiscardReason::Version)
    } else if advert.password != ours.password {
        Err(DiscardReason::Password)
    } else if advert.version == 2
        && advert.interval.as_secs() != ours.interval.as_secs().clamp(1, 255)
    {
        Err(DiscardReason::Interval)
    } else {
        Ok(Some(advert))
    }
}
