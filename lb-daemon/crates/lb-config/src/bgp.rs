//! The `bgp` section.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::read_each;
use super::reader::{Field, Table};
use super::values::{self, Problem};
use lb_core::limits::{MAX_COMMUNITIES, MAX_PEERS};
use lb_core::model::{Bfd, Bgp, Neighbor, PeerAsn, Speaker};

pub const KEYS: &[&str] = &[
    "external",
    "reply_via_gateway",
    "asn",
    "router_id",
    "hold_time",
    "graceful_restart",
    "communities",
    "med",
    "local_pref",
    "neighbors",
];
pub const NEIGHBOR_KEYS: &[&str] = &["address", "port", "asn", "password", "password_file", "bfd"];
pub const BFD_KEYS: &[&str] = &["interval", "multiplier"];

const SECOND: Duration = Duration::from_secs(1);
/// RFC 1997.
const WELL_KNOWN: [(&str, u32); 3] = [
    ("no-export", 0xffff_ff01),
    ("no-advertise", 0xffff_ff02),
    ("no-export-subconfed", 0xffff_ff03),
];
/// Stands in for a 4-byte number in old messages (RFC 6793), so no one may have it.
const AS_TRANS: u32 = 23456;

pub fn read(table: &Table<'_>) -> Bgp {
    let reply_via_gateway = table.flag("reply_via_gateway").unwrap_or(false);
    if table.flag("external") != Some(true) {
        return Bgp { speaker: read_speaker(table), reply_via_gateway };
    }
    for key in KEYS.iter().filter(|key| !["external", "reply_via_gateway"].contains(key)) {
        if let Some(field) = table.get(key) {
            let help = format!("remove `{key}` and set it in FRR or BIRD, or remove `external`");
            field
                .error(format!("`external: true` turns off the speaker that `{key}` is for"), help);
        }
    }
    Bgp { speaker: None, reply_via_gateway }
}

fn read_speaker(table: &Table<'_>) -> Option<Speaker> {
    let asn = table.require("asn", "64512").and_then(|field| field.parse(asn));
    table.require("neighbors", "[{address: 198.18.0.1}]");
    let (mut neighbors, mut seen) = (Vec::new(), HashSet::new());
    let (listed, places) = read_each(table, "neighbors", NEIGHBOR_KEYS, read_neighbor);
    for (neighbor, place) in listed.into_iter().zip(places) {
        if !seen.insert(neighbor.address) {
            place.own.error(format!("neighbor {} is listed twice", neighbor.address), "remove one");
        }
        neighbors.push(neighbor);
    }
    super::at_most(&table.at("neighbors"), neighbors.len(), MAX_PEERS, "neighbors");
    let communities: Vec<_> =
        table.items("communities").iter().filter_map(|item| item.parse(community)).collect();
    super::at_most(&table.at("communities"), communities.len(), MAX_COMMUNITIES, "communities");
    let hold_time = table.parse("hold_time", |text| match seconds(text, 0, 65535)?.as_secs() {
        1 | 2 => Err(Problem::new(
            "BGP allows no hold time of 1s or 2s",
            "use 3s or more, or 0s for none",
        )),
        time => Ok(Duration::from_secs(time)),
    });
    let graceful_restart = match table.get("graceful_restart") {
        Some(field) if field.is_off() => None,
        Some(field) => field.parse(|text| match values::flag(text) {
            Ok(on) => Ok(if on { 120 * SECOND } else { Duration::ZERO }),
            Err(_) => seconds(text, 0, 4095),
        }),
        None => Some(120 * SECOND),
    };
    Some(Speaker {
        router_id: table.parse("router_id", router_id),
        hold_time: hold_time.unwrap_or(90 * SECOND),
        graceful_restart: graceful_restart.filter(|time| !time.is_zero()),
        communities,
        med: table.number("med", 0..=u32::MAX),
        local_pref: table.number("local_pref", 0..=u32::MAX).unwrap_or(100),
        neighbors,
        asn: asn?,
    })
}

fn seconds(text: &str, least: u32, most: u32) -> Result<Duration, Problem> {
    let time = values::duration(text, least * SECOND..=most * SECOND)?;
    if time.subsec_nanos() != 0 {
        return Err(Problem::new(
            "BGP counts whole seconds",
            format!("write {}s", time.as_secs() + 1),
        ));
    }
    Ok(time)
}

fn read_neighbor(table: &Table<'_>) -> Option<Neighbor> {
    let peer_asn = |text: &str| match text.to_ascii_lowercase().as_str() {
        "external" => Ok(PeerAsn::External),
        "internal" => Ok(PeerAsn::Internal),
        _ => asn(text).map(PeerAsn::Number).map_err(|problem| Problem {
            help: format!("{}, or `external` or `internal`", problem.help),
            ..problem
        }),
    };
    Some(Neighbor {
        port: table.parse("port", values::port).unwrap_or(179),
        asn: table.parse("asn", peer_asn).unwrap_or(PeerAsn::External),
        password: table.secret("password", |password| match password.len() {
            ..=80 => Ok(()),
            _ => Err(Problem::new(
                "is longer than the 80 bytes that TCP MD5 allows",
                "shorten it on both sides",
            )),
        }),
        bfd: table.get("bfd").and_then(|field| read_bfd(&field)),
        address: table.require("address", "198.18.0.1")?.parse(values::peer)?,
    })
}

fn read_bfd(field: &Field<'_>) -> Option<Bfd> {
    let usual = Bfd { interval: Duration::from_millis(300), multiplier: 3 };
    if !field.is_map() {
        return field.parse(values::flag)?.then_some(usual);
    }
    let table = field.table(BFD_KEYS);
    Some(Bfd {
        interval: table
            .duration("interval", Duration::from_millis(10)..=60 * SECOND)
            .unwrap_or(usual.interval),
        multiplier: table.number("multiplier", 1..=255).unwrap_or(usual.multiplier),
    })
}

fn asn(text: &str) -> Result<u32, Problem> {
    if let Some((high, low)) = text.split_once('.') {
        let plain = high.parse::<u16>().ok().zip(low.parse::<u16>().ok());
        let plain =
            plain.map(|(high, low)| format!(": {}", u32::from(high) << 16 | u32::from(low)));
        let help = format!("write it as one number{}", plain.unwrap_or_default());
        return Err(Problem::new(
            format!("{} is not a plain AS number", values::quote(text)),
            help,
        ));
    }
    match values::number(text, 1..=u32::MAX - 1)? {
        AS_TRANS => Err(Problem::new(format!("{AS_TRANS} is reserved"), "use the real AS number")),
        number => Ok(number),
    }
}

fn router_id(text: &str) -> Result<Ipv4Addr, Problem> {
    match values::peer(text)? {
        IpAddr::V4(id) => Ok(id),
        IpAddr::V6(_) => Err(Problem::new(
            "a router id has the form of an IPv4 address",
            "write one such as 198.18.0.2",
        )),
    }
}

fn community(text: &str) -> Result<u32, Problem> {
    let named =
        WELL_KNOWN.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text.replace('_', "-")));
    let pair = || {
        let (high, low) = text.split_once(':')?;
        Some(u32::from(high.parse::<u16>().ok()?) << 16 | u32::from(low.parse::<u16>().ok()?))
    };
    named.map(|(_, value)| *value).or_else(pair).ok_or_else(|| {
        let help =
            "write two numbers up to 65535, as in \"64512:100\", or no-export or no-advertise";
        Problem::new(format!("{} is not a community", values::quote(text)), help)
    })
}
