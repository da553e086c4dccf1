//! The `bgp` section.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use serde_json::Value as Json;

use crate::reader::Table;
use crate::syntax::*;
use crate::values::{self, Problem};
use lb_core::limits::{MAX_COMMUNITIES, MAX_PEERS};
use lb_core::model::{Bfd, Bgp, Neighbor, PeerAsn, Speaker};

const USUAL_RESTART_TIME: Duration = Duration::from_secs(120);
/// RFC 1997.
const WELL_KNOWN: [(&str, u32); 3] = [
    ("no-export", 0xffff_ff01),
    ("no-advertise", 0xffff_ff02),
    ("no-export-subconfed", 0xffff_ff03),
];
/// Stands in for a 4-byte number in old messages (RFC 6793), so no one may have it.
const AS_TRANS: u32 = 23456;

/// What `bgp` says whether or not Fairlead is the speaker.
pub struct Routing {
    external: bool,
    reply_via_gateway: bool,
}

section! {
    RoutingSection(routing: Routing, _parent: ()) {
        /// Hold healthy VIPs on lo for the host's FRR or BIRD.
        external => external: Flag = false;
        /// Send a routed VIP's replies to local clients through the gateway.
        reply_via_gateway => reply_via_gateway: Flag = false;
    }
}

section! {
    #[schemars(transform = require_nothing)]
    SpeakerSection(speaker: Speaker, _parent: ()) {
        /// Our AS number.
        asn => asn: Asn, required "64512";
        /// Default: an IPv4 address of the host.
        router_id => router_id: Optional<RouterId>;
        /// 3s or more, or 0s for none.
        hold_time => hold_time: HoldTime = Duration::from_secs(90);
        /// How long neighbours keep our routes through a restart, or off.
        graceful_restart => graceful_restart: OrOff<RestartTime> = Some(USUAL_RESTART_TIME);
        /// Such as "64512:100" or no-export.
        communities => communities: List<Community>, at_most(MAX_COMMUNITIES, "communities");
        /// Default: none.
        med => med: Optional<Number<u32, 0, U32_MAX>>;
        /// For neighbours in our own AS.
        local_pref => local_pref: Number<u32, 0, U32_MAX> = 100;
        /// The routers.
        neighbors => neighbors: Each<NeighborSection>,
            required "[{address: 198.18.0.1}]", at_most(MAX_PEERS, "neighbors");
    }
    validate validate_speaker
}

section! {
    #[schemars(rename = "neighbor")]
    NeighborSection(neighbor: Neighbor, _parent: ()) {
        /// The router's address.
        address => address: PeerAddress = NO_ADDRESS, required "198.18.0.1";
        /// The router's port.
        port => port: Port = 179;
        /// A number, external or internal.
        asn => asn: NeighborAsn = PeerAsn::External;
        /// For TCP MD5.
        password => password: Optional<Hidden<Md5Password>>;
        /// A file that holds the password.
        password_file: Verbatim;
        /// true, or the timers.
        bfd => bfd: BfdOrFlag;
    }
}

section! {
    #[schemars(rename = "bfd")]
    BfdSection(bfd: Bfd, _parent: ()) {
        /// The time between packets.
        interval => interval: Time<10, { 60 * SECOND }> = Duration::from_millis(300), written(ALWAYS);
        /// The lost packets that take the session down.
        multiplier => multiplier: Number<u8, 1, 255> = 3, written(ALWAYS);
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "bgp", extend("type" = ["object", "null"]))]
pub struct BgpSection {
    #[serde(flatten)]
    routing: RoutingSection,
    #[serde(flatten)]
    #[schemars(with = "SpeakerSection")]
    speaker: Option<SpeakerSection>,
}

impl Syntax for BgpSection {
    type Value = Bgp;
    type Context = ();
    type Shown = Self;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Bgp> {
        static KEYS: LazyLock<Vec<&str>> =
            LazyLock::new(|| [RoutingSection::KEYS, SpeakerSection::KEYS].concat());
        let table = table.table(key, &KEYS)?;
        let Routing { external, reply_via_gateway } = RoutingSection::read(&table, &())?;
        if !external {
            return Some(Bgp { speaker: SpeakerSection::read(&table, &()), reply_via_gateway });
        }
        for key in SpeakerSection::KEYS.iter().filter(|key| table.get(key).is_some()) {
            table.at(key).error(
                format!("`external: true` turns off the speaker that `{key}` is for"),
                format!("remove `{key}` and set it in FRR or BIRD, or remove `external`"),
            );
        }
        Some(Bgp { speaker: None, reply_via_gateway })
    }

    fn show(Bgp { speaker, reply_via_gateway }: &Bgp, (): &(), form: Form) -> Self {
        let routing =
            Routing { external: speaker.is_none(), reply_via_gateway: *reply_via_gateway };
        Self {
            routing: RoutingSection::show(&routing, &(), form),
            speaker: speaker.as_ref().map(|speaker| SpeakerSection::show(speaker, &(), form)),
        }
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<Self>()
    }
}

fn validate_speaker(
    table: &Table<'_>,
    speaker: Speaker,
    (): &(),
    complete: bool,
) -> Option<Speaker> {
    let mut seen = HashSet::new();
    let places = table.places("neighbors", NeighborSection::KEYS);
    for (neighbor, place) in speaker.neighbors.iter().zip(places) {
        if !seen.insert(neighbor.address) {
            place.own.error(format!("neighbor {} is listed twice", neighbor.address), "remove one");
        }
    }
    complete.then_some(speaker)
}

pub struct BfdOrFlag;

#[derive(Serialize)]
#[serde(untagged)]
pub enum BfdShown {
    Flag(bool),
    Timers(BfdSection),
}

impl Syntax for BfdOrFlag {
    type Value = Option<Bfd>;
    type Context = ();
    type Shown = BfdShown;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Option<Bfd>> {
        if table.get(key)?.is_map() {
            return Some(Nested::<BfdSection>::read(table, key, &()));
        }
        Some(Flag::read(table, key, &())?.then(|| BfdSection::defaults(&())))
    }

    fn show(bfd: &Option<Bfd>, (): &(), form: Form) -> BfdShown {
        bfd.map_or(BfdShown::Flag(false), |bfd| BfdShown::Timers(BfdSection::show(&bfd, &(), form)))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "boolean"}, generator.subschema_for::<BfdSection>()]})
    }
}

pub struct Md5Password;

impl SecretRule for Md5Password {
    fn problem(password: &str) -> Option<Problem> {
        let message = "is longer than the 80 bytes that TCP MD5 allows";
        (password.len() > 80).then(|| Problem::new(message, "shorten it on both sides"))
    }
}

scalar!(Asn: u32 = asn, integer(1, U32_MAX - 1));
scalar!(NeighborAsn: PeerAsn = peer_asn, integer(1, U32_MAX - 1), show_peer_asn);
scalar!(RouterId: Ipv4Addr = router_id, text());
scalar!(HoldTime: Duration = hold_time, duration(), show_duration);
scalar!(RestartTime: Duration = restart_time, json_schema!({"type": ["string", "boolean", "null"]}), show_duration);
scalar!(Community: u32 = community, text(), |value, _| format!("{}:{}", value >> 16, value & 0xffff).into());

impl CanBeOff for RestartTime {
    fn means_off(time: &Duration) -> bool {
        time.is_zero()
    }
}

pub fn hold_time(text: &str) -> Result<Duration, Problem> {
    let time = seconds(text, 65535)?;
    if matches!(time.as_secs(), 1 | 2) {
        let help = "use 3s or more, or 0s for none";
        return Err(Problem::new("BGP allows no hold time of 1s or 2s", help));
    }
    Ok(time)
}

fn restart_time(text: &str) -> Result<Duration, Problem> {
    match values::flag(text) {
        Ok(on) => Ok(if on { USUAL_RESTART_TIME } else { Duration::ZERO }),
        Err(_) => seconds(text, 4095),
    }
}

fn seconds(text: &str, most: u64) -> Result<Duration, Problem> {
    let time = values::duration(text, Duration::ZERO..=Duration::from_secs(most))?;
    if time.subsec_nanos() != 0 {
        return Err(Problem::new(
            "BGP counts whole seconds",
            format!("write {}s", time.as_secs() + 1),
        ));
    }
    Ok(time)
}

pub fn peer_asn(text: &str) -> Result<PeerAsn, Problem> {
    match text.to_ascii_lowercase().as_str() {
        "external" => Ok(PeerAsn::External),
        "internal" => Ok(PeerAsn::Internal),
        _ => asn(text).map(PeerAsn::Number).map_err(|problem| Problem {
            help: format!("{}, or `external` or `internal`", problem.help),
            ..problem
        }),
    }
}

fn show_peer_asn(asn: &PeerAsn, _: Form) -> Json {
    match *asn {
        PeerAsn::External => "external".into(),
        PeerAsn::Internal => "internal".into(),
        PeerAsn::Number(number) => number.into(),
    }
}

pub fn asn(text: &str) -> Result<u32, Problem> {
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

pub fn router_id(text: &str) -> Result<Ipv4Addr, Problem> {
    match values::peer(text)? {
        IpAddr::V4(id) => Ok(id),
        IpAddr::V6(_) => Err(Problem::new(
            "a router id has the form of an IPv4 address",
            "write one such as 198.18.0.2",
        )),
    }
}

pub fn community(text: &str) -> Result<u32, Problem> {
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
