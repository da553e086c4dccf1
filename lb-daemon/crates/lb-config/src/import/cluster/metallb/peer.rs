//! The `BGPPeer`s, with their `BFDProfile`s and Secrets.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::fields::Fields;
use crate::import::cluster::objects;
use crate::import::document::Item;
use crate::import::report::{Report, lost};
use crate::values::{self, Problem, quote, show_duration};
use crate::{sections, writer};
use lb_core::limits::MAX_PEERS;
use lb_core::model::{Bfd, Neighbor, PeerAsn, Secret, Speaker};

const FIELDS: &str = "myASN localASN peerASN dynamicASN peerAddress interface sourceAddress \
    peerPort holdTime keepaliveTime connectTime routerID nodeSelectors password passwordSecret \
    bfdProfile enableGracefulRestart ebgpMultiHop vrf disableMP dualStackAddressFamily";
const BFD_FIELDS: &str = "receiveInterval transmitInterval detectMultiplier echoInterval echoMode passiveMode minimumTtl";

/// MetalLB sets for each peer what Fairlead sets once, so each is read as a speaker of its own.
pub fn speaker(
    peers: &[Fields<'_>],
    profiles: &[Fields<'_>],
    secrets: &[Item<'_>],
    report: &mut Report,
) -> Option<Speaker> {
    let mut joined: Option<Speaker> = None;
    for peer in peers {
        report.spend(&peer.place, 2000 + 50 * (profiles.len() + secrets.len())).then_some(())?;
        let Some(own) = session(peer, profiles, secrets, report) else { continue };
        match &mut joined {
            Some(joined) => join(joined, own, peer, report),
            None => joined = Some(own),
        }
    }
    joined
}

fn join(joined: &mut Speaker, mut own: Speaker, peer: &Fields<'_>, report: &mut Report) {
    let (place, neighbor) = (&peer.place, own.neighbors.remove(0));
    let address = neighbor.address;
    if own.asn != joined.asn {
        let text = format!(
            "peer {address} is not carried over: it knows us as AS {}, and the one speaker is AS {}",
            own.asn, joined.asn
        );
        return report.leave_out(place, text);
    }
    if own.hold_time != joined.hold_time {
        joined.hold_time = joined.hold_time.min(own.hold_time);
        report.note(place, "the peers' hold times differ, and all now have the shortest");
    }
    if own.graceful_restart != joined.graceful_restart {
        joined.graceful_restart = None;
        report.note(place, "only some peers have graceful restart, and it is now off for all");
    }
    if own.router_id != joined.router_id {
        joined.router_id = None;
        report.note(place, "the peers' router ids differ, so each balancer uses its own address");
    }
    match joined.neighbors.iter().find(|other| other.address == address) {
        Some(other) if *other == neighbor => {}
        Some(_) => {
            let text =
                format!("peer {address} is given again with other settings; the first is kept");
            report.leave_out(place, text);
        }
        None if joined.neighbors.len() == MAX_PEERS => report.give_up(place, MAX_PEERS, "peers"),
        None => joined.neighbors.push(neighbor),
    }
}

fn session(
    peer: &Fields<'_>,
    profiles: &[Fields<'_>],
    secrets: &[Item<'_>],
    report: &mut Report,
) -> Option<Speaker> {
    peer.expect(FIELDS, report);
    for (key, cause) in
        [("interface", "a neighbour needs an address"), ("vrf", "there are no VRFs")]
    {
        if let Some(item) = peer.given(key) {
            report.leave_out(
                &item.place,
                format!("a peer with `{key}` is not carried over: {cause}"),
            );
            return None;
        }
    }
    report_unused(peer, report);
    let own_asn = peer.get("myASN").required(report, sections::asn);
    let own_asn = peer.get("localASN").optional(report, sections::asn).or(own_asn);
    let asn = match peer.given("dynamicASN") {
        Some(item) => item.required(report, sections::peer_asn),
        None => peer.get("peerASN").required(report, sections::asn).map(PeerAsn::Number),
    };
    let usual = writer::neighbor(peer.get("peerAddress").required(report, values::peer)?);
    let neighbor = Neighbor {
        asn: asn?,
        port: peer.number("peerPort", u16::MAX.into(), report).map_or(usual.port, |it| it as u16),
        password: password(peer, secrets, report),
        bfd: bfd(peer, profiles, report),
        ..usual
    };
    let usual = writer::speaker(own_asn?);
    let restarts = peer.flag("enableGracefulRestart", report) == Some(true);
    Some(Speaker {
        neighbors: vec![neighbor],
        router_id: peer.get("routerID").optional(report, sections::router_id),
        hold_time: hold_time(peer, report).unwrap_or(usual.hold_time),
        graceful_restart: usual.graceful_restart.filter(|_| restarts),
        ..usual
    })
}

fn report_unused(peer: &Fields<'_>, report: &mut Report) {
    if let Some(item) = peer.given("nodeSelectors") {
        let text = "every balancer connects to this peer, so give each group of nodes its own file";
        report.leave_out(&item.place, lost(item.key, text));
    }
    if let Some(item) = peer.given("sourceAddress") {
        let text = "the session comes from the address that the host's routes choose";
        report.leave_out(&item.place, lost(item.key, text));
    }
    if let Some(item) = peer.given("connectTime") {
        report.note(&item.place, lost(item.key, "Fairlead retries at its own pace"));
    }
    if peer.flag("disableMP", report) == Some(true) {
        let text = lost("disableMP", "each session offers both families");
        report.note(&peer.get("disableMP").place, text);
    }
}

fn hold_time(peer: &Fields<'_>, report: &mut Report) -> Option<Duration> {
    let most = Duration::from_secs(u16::MAX.into());
    let [hold, keepalive] = ["holdTime", "keepaliveTime"].map(|key| {
        let time = peer.get(key).optional(report, |it| values::duration(it, Duration::ZERO..=most));
        // Older releases print 0s for a time that is not set.
        time.filter(|time| !time.is_zero())
    });
    let hold = Duration::from_secs(hold.or(keepalive.map(|time| time * 3))?.as_secs());
    if keepalive.is_some_and(|time| time != hold / 3) {
        let item = peer.get("keepaliveTime");
        report.note(&item.place, lost(item.key, "it is a third of the hold time"));
    }
    report.take(&peer.get("holdTime").place, sections::hold_time(&show_duration(hold)))
}

fn password(peer: &Fields<'_>, secrets: &[Item<'_>], report: &mut Report) -> Option<Secret> {
    let reference = peer.get("passwordSecret").get("name");
    let (item, is_encoded) = match reference.optional(report, Ok) {
        None => (peer.given("password")?, false),
        Some(name) => {
            let is_near =
                |secret| objects::namespace(secret).zip(peer.namespace).is_none_or(|(a, b)| a == b);
            let named = secrets.iter().filter(|it| objects::name(it) == name && is_near(it));
            let mut found = named.flat_map(|secret| {
                [("stringData", false), ("data", true)]
                    .map(|(key, is_encoded)| (secret.get(key).get("password"), is_encoded))
            });
            let Some(found) = found.find(|(item, _)| !item.is_empty()) else {
                let text = format!(
                    "the peer has no password, since Secret {} is not given; give it too, or add `password_file`",
                    quote(name)
                );
                report.leave_out(&reference.place, text);
                return None;
            };
            found
        }
    };
    item.optional(report, Ok)?;
    // Spaces count in a password.
    let text = item.text()?;
    let text = if is_encoded { report.take(&item.place, decode(text))? } else { text.into() };
    report.note(&item.place, "the result holds this password: keep it private");
    Some(Secret::new(&text))
}

fn decode(text: &str) -> Result<String, Problem> {
    let bytes = BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>());
    bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| {
        Problem::new("the password is not text in base64", "put a plain one under `stringData`")
    })
}

fn bfd(peer: &Fields<'_>, profiles: &[Fields<'_>], report: &mut Report) -> Option<Bfd> {
    let reference = peer.get("bfdProfile");
    let (name, usual) = (reference.optional(report, Ok)?, writer::bfd());
    if peer.flag("ebgpMultiHop", report) == Some(true) {
        report.leave_out(&reference.place, lost(reference.key, "BFD is single-hop only"));
        return None;
    }
    let Some(profile) = profiles.iter().find(|profile| profile.name() == name) else {
        let text = format!("BFD has the usual timers, since profile {} is not given", quote(name));
        report.leave_out(&reference.place, text);
        return Some(usual);
    };
    profile.expect(BFD_FIELDS, report);
    let [receive, transmit] = ["receiveInterval", "transmitInterval"].map(|key| {
        let time = profile.get(key).optional(report, |text| values::number(text, 10..=60_000));
        time.map_or(usual.interval, Duration::from_millis)
    });
    if receive != transmit {
        report.note(&profile.place, "BFD has one interval for both directions, now the longer");
    }
    for (key, effect) in [("echoMode", "BFD has no echo"), ("passiveMode", "BFD is always active")]
    {
        if profile.flag(key, report) == Some(true) {
            let item = profile.get(key);
            report.note(&item.place, lost(item.key, effect));
        }
    }
    if let Some(item) = profile.given("minimumTtl") {
        report.note(&item.place, lost(item.key, "BFD is single-hop only"));
    }
    let multiplier =
        profile.get("detectMultiplier").optional(report, |it| values::number(it, 1..=255));
    Some(Bfd {
        interval: receive.max(transmit),
        multiplier: multiplier.unwrap_or(usual.multiplier),
    })
}
