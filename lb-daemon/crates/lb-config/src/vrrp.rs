//! The `vrrp` section.

use std::time::Duration;

use super::reader::{Field, Table};
use super::values::{self, Problem};
use super::{at_most, read_each};
use lb_core::limits::{MAX_GROUP_VIPS, MAX_PEERS};
use lb_core::model::{Track, VrrpGroup};

pub const KEYS: &[&str] = &[
    "id",
    "vips",
    "interface",
    "version",
    "priority",
    "preempt",
    "interval",
    "peers",
    "password",
    "password_file",
    "track",
    "notify",
];
pub const TRACK_KEYS: &[&str] = &["command", "weight", "interval", "timeout", "rise", "fall"];

const SECOND: Duration = Duration::from_secs(1);
const CENTISECOND: Duration = Duration::from_millis(10);

pub fn read(table: &Table<'_>, first_interface: Option<&String>) -> Option<VrrpGroup> {
    let id = table.require("id", "51").and_then(|_| table.number("id", 1..=255));
    let vips =
        table.require("vips", "[198.18.0.100]").map(|field| field.set(values::interface_address));
    let vips = vips.unwrap_or_default();
    at_most(&table.at("vips"), vips.len(), MAX_GROUP_VIPS, "VIPs in one group");
    let interface = match first_interface {
        Some(first) => table.parse("interface", values::interface).or_else(|| Some(first.clone())),
        // With services, the missing top-level key is reported already.
        None => table.require("interface", "eth0").and_then(|field| field.parse(values::interface)),
    };
    let interval = table.duration("interval", CENTISECOND..=255 * SECOND).unwrap_or(SECOND);
    let peers = table.set("peers", values::peer);
    at_most(&table.at("peers"), peers.len(), MAX_PEERS, "peers");
    let password = table.secret("password", |password| match password.contains('\0') {
        true => Err(Problem::new("has a NUL character in it", "remove it")),
        false => Ok(()),
    });

    let has_ipv4 = vips.iter().any(|vip| vip.addr().is_ipv4());
    let over_ipv4 = peers.first().map_or(has_ipv4, |peer| peer.is_ipv4());
    let fits_version_2 = over_ipv4 && (interval.subsec_nanos() == 0 || password.is_some());
    let group = VrrpGroup {
        id: id.unwrap_or_default(),
        vips,
        interface: interface.unwrap_or_default(),
        version: table.number("version", 2..=3).unwrap_or(if fits_version_2 { 2 } else { 3 }),
        priority: table.number("priority", 1..=255).unwrap_or(100),
        preempt: table.flag("preempt").unwrap_or(true),
        interval,
        peers,
        password,
        track: read_each(table, "track", TRACK_KEYS, read_track).0,
        notify: table.get("notify").map(|field| command(&field)).unwrap_or_default(),
    };
    if id.is_none() || group.vips.is_empty() {
        return None;
    }
    check_protocol(table, &group, over_ipv4);
    Some(group)
}

fn check_protocol(table: &Table<'_>, group: &VrrpGroup, over_ipv4: bool) {
    let error = |key, fault: &str, help| {
        table.at(key).error(format!("VRRP group {}: {fault}", group.id), help)
    };
    if group.peers.iter().any(|peer| peer.is_ipv4() != over_ipv4) {
        error(
            "peers",
            "the peers mix IPv4 and IPv6",
            "give each peer one address, all of one family",
        );
    } else if !group.vips.iter().any(|vip| vip.addr().is_ipv4() == over_ipv4) {
        error(
            "peers",
            "the peers are not of the VIPs' family",
            "use the peers' addresses of that family",
        );
    }
    if group.version == 2 {
        if !over_ipv4 {
            error("version", "version 2 cannot run over IPv6", "use `version: 3`");
        }
        if group.interval.subsec_nanos() != 0 {
            error(
                "interval",
                "version 2 counts whole seconds",
                "use `version: 3`, which has no password, or 1s",
            );
        }
        if group.password.as_ref().is_some_and(|password| password.expose().len() > 8) {
            let message =
                format!("VRRP group {}: only the first 8 bytes of the password are used", group.id);
            table.at("password").warn(message, "shorten it; keepalived cuts it in the same way");
        }
        return;
    }
    if group.password.is_some() {
        error("password", "version 3 has no password", "remove it, or use `version: 2` with IPv4");
    }
    if !group.interval.as_millis().is_multiple_of(10) || group.interval > 4095 * CENTISECOND {
        error(
            "interval",
            "version 3 counts hundredths of a second, up to 40.95s",
            "use a multiple of 10ms",
        );
    }
}

fn read_track(table: &Table<'_>) -> Option<Track> {
    let time = |key| table.duration(key, CENTISECOND..=3600 * SECOND);
    let interval = time("interval").unwrap_or(SECOND);
    Some(Track {
        weight: table.number("weight", -253..=253).unwrap_or(0),
        interval,
        timeout: time("timeout").unwrap_or(interval),
        rise: table.number("rise", 1..=1000).unwrap_or(1),
        fall: table.number("fall", 1..=1000).unwrap_or(1),
        command: command(&table.require("command", "[/usr/local/bin/uplink-ok]")?),
    })
}

fn command(field: &Field<'_>) -> Vec<String> {
    let words: Vec<String> =
        field.all_items().iter().filter_map(Field::verbatim).map(String::from).collect();
    if !field.is_list() && words.iter().any(|word| word.contains(char::is_whitespace)) {
        let help = "there is no shell: write a list, as in [/usr/bin/test, -e, /run/ok]";
        field.error("a command with spaces could be one path or several words", help);
    } else if words.first().is_some_and(String::is_empty)
        || words.iter().any(|word| word.contains('\0'))
    {
        field.error(
            "the command cannot be run",
            "start it with a program, and remove any NUL character",
        );
    }
    words
}
