//! The `vrrp` section.

use std::collections::HashSet;
use std::time::Duration;

use ipnet::IpNet;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value as Json, json};

use super::check::{CheckTime, Threshold};
use crate::reader::{Field, Table};
use crate::syntax::*;
use crate::values::{self, Problem};
use lb_core::limits::{MAX_GROUP_VIPS, MAX_PEERS};
use lb_core::model::{Config, GroupVip, Track, VrrpGroup};

const CENTISECOND: Duration = Duration::from_millis(10);

section! {
    #[schemars(rename = "vrrp")]
    VrrpSection(group: VrrpGroup, config: Config) {
        /// Unique on the segment.
        id => id: Number<u8, 1, 255>, required "51";
        /// Addresses, each with an optional prefix length, or objects. Required unless a pool follows the group.
        vips => vips: GroupVips, at_most(MAX_GROUP_VIPS, "VIPs in one group");
        /// Where adverts are sent. Default: the first.
        interface => interface: Interface,
            follows config.interfaces.first().cloned().unwrap_or_default();
        /// The address that adverts come from. Default: one of the interface's.
        source => source: Optional<PeerAddress>;
        /// Default 2 for IPv4 with whole seconds, else 3.
        version => version: Number<u8, 2, 3>, follows usual_version(group), written(ALWAYS);
        /// The highest is master.
        priority => priority: Number<u8, 1, 255> = 100, written(ALWAYS);
        /// Take over from a master of lower priority.
        preempt => preempt: Flag = true;
        /// The time between advertisements.
        interval => interval: Time<10, { 255 * SECOND }> = Duration::from_secs(1);
        /// Unicast peers. Default: multicast.
        peers => peers: Set<PeerAddress>, at_most(MAX_PEERS, "peers");
        /// Version 2 only.
        password => password: Optional<Hidden<Password>>;
        /// A file that holds the password.
        password_file: Verbatim;
        /// Commands whose failure changes the priority.
        track => track: Each<TrackSection>;
        /// A program and its arguments, run on each change of state.
        notify => notify: CommandLine;
    }
    without_key { pools: Vec::new() }
    validate validate
}

section! {
    #[schemars(rename = "vip")]
    VipSection(vip: GroupVip, _parent: ()) {
        /// An address, with an optional prefix length.
        address => net: InterfaceAddress, required "198.18.0.100/24";
        /// Where the VIP is added. Default: the group's interface.
        interface => interface: Optional<Interface>;
        /// List the VIP in adverts. It moves with the group either way.
        advertise => advertise: Flag = true;
    }
}

section! {
    #[schemars(rename = "track")]
    TrackSection(track: Track, _parent: ()) {
        /// A program and its arguments. There is no shell.
        command => command: CommandLine, required "[/usr/local/bin/uplink-ok]";
        /// Adjusts the priority. 0 makes a failure a fault.
        weight => weight: Number<i16, -253, 253> = 0;
        /// The time between runs.
        interval => interval: CheckTime = Duration::from_secs(1);
        /// Default: interval.
        timeout => timeout: CheckTime, follows track.interval;
        /// The passes in a row that count as a recovery.
        rise => rise: Threshold = 1;
        /// The failures in a row that count as a failure.
        fall => fall: Threshold = 1;
    }
}

scalar!(InterfaceAddress: IpNet = values::interface_address, text(), show_network);

pub struct GroupVips;

impl Syntax for GroupVips {
    type Value = Vec<GroupVip>;
    type Context = ();
    type Shown = Vec<Json>;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Vec<GroupVip>> {
        let (mut vips, mut seen) = (Vec::new(), HashSet::new());
        for item in table.get(key)?.items() {
            let vip = if item.is_map() {
                VipSection::read(&item.table(VipSection::KEYS), &())
            } else {
                item.parse(values::interface_address).map(GroupVip::from)
            };
            match vip {
                Some(vip) if !seen.insert(vip.clone()) => {
                    item.warn(
                        format!("vips: {} is listed twice", vip.net),
                        "remove one, or correct it",
                    );
                }
                vip => vips.extend(vip),
            }
        }
        Some(vips)
    }

    fn show(vips: &Vec<GroupVip>, (): &(), form: Form) -> Vec<Json> {
        let item = |vip: &GroupVip| {
            if *vip == vip.net.into() {
                InterfaceAddress::to_json(&vip.net, form)
            } else {
                json!(VipSection::show(vip, &(), form))
            }
        };
        vips.iter().map(item).collect()
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        let keys = generator.subschema_for::<VipSection>();
        one_or_many(json_schema!({"anyOf": [text(), keys]}))
    }
}

pub struct Password;

impl SecretRule for Password {
    fn problem(password: &str) -> Option<Problem> {
        password.contains('\0').then(|| Problem::new("has a NUL character in it", "remove it"))
    }
}

fn usual_version(group: &VrrpGroup) -> u8 {
    let whole_seconds = group.interval.subsec_nanos() == 0;
    if group.runs_over_ipv4() && (whole_seconds || group.password.is_some()) { 2 } else { 3 }
}

fn validate(
    table: &Table<'_>,
    mut group: VrrpGroup,
    config: &Config,
    complete: bool,
) -> Option<VrrpGroup> {
    if config.interfaces.is_empty() && config.kubernetes.is_none() {
        table.require("interface", "eth0");
    }
    let pools = config.kubernetes.iter().flat_map(|it| &it.pools);
    let pools = pools.filter(|pool| pool.vrrp == Some(group.id));
    group.pools = pools.flat_map(|pool| pool.addresses.iter().copied()).collect();
    if group.pools.is_empty() && config.kubernetes.is_none() {
        table.require("vips", "[198.18.0.100]");
    } else if group.pools.is_empty() {
        // A pool that could not be read may be the one that follows it.
        if group.vips.is_empty() && !table.own.reader.has_errors() {
            let message = format!("VRRP group {} has no `vips`, and no pool follows it", group.id);
            table.own.error(message, format!("give a pool `vrrp: {}`, or list VIPs", group.id));
        }
    } else if table.get("version").is_none() {
        group.version = usual_version(&group);
    }
    if !complete || group.vips.is_empty() && group.pools.is_empty() {
        return None;
    }
    check_protocol(table, &group);
    Some(group)
}

fn check_protocol(table: &Table<'_>, group: &VrrpGroup) {
    let over_ipv4 = group.runs_over_ipv4();
    let error = |key, fault: &str, help| {
        table.at(key).error(format!("VRRP group {}: {fault}", group.id), help)
    };
    if group.peers.iter().any(|peer| peer.is_ipv4() != over_ipv4) {
        error(
            "peers",
            "the peers mix IPv4 and IPv6",
            "give each peer one address, all of one family",
        );
    } else if group.source.is_some_and(|source| source.is_ipv4() != over_ipv4) {
        error("source", "the source is not of the peers' family", "use an address that is");
    } else if group.pools.is_empty() && !group.vips.iter().any(|vip| vip.advertise) {
        error("vips", "no VIP is advertised", "remove `advertise: false` from at least one");
    } else if group.advertised(over_ipv4).is_empty() {
        let (key, fault) = if group.peers.is_empty() {
            ("source", "the source is not of the VIPs' family")
        } else {
            ("peers", "the peers are not of the VIPs' family")
        };
        error(key, fault, "use addresses of that family");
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

/// A program and its arguments.
pub struct CommandLine;

impl Syntax for CommandLine {
    type Value = Vec<String>;
    type Context = ();
    type Shown = Vec<String>;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Vec<String>> {
        Some(command(&table.get(key)?))
    }

    fn show(words: &Vec<String>, (): &(), _: Form) -> Vec<String> {
        words.clone()
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        one_or_many(text())
    }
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
