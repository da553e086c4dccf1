//! What a BGP neighbour sends.

use std::time::{Duration, Instant};

use crate::Target;
use lb_core::model::PeerAsn;
use lb_proto::bgp::machine::{BgpSession, BgpState, LocRib, NextHops, SessionAttributes};
use lb_proto::bgp::packet::{self, AddressFamily, GracefulRestart};

pub const BGP: Target = Target {
    name: "bgp",
    run: stream,
    seeds: || {
        let open = session(3, Instant::now()).output;
        vec![[open, packet::keepalive(), packet::end_of_rib(AddressFamily::Ipv6)].concat()]
    },
};

fn session(number: u8, now: Instant) -> BgpSession {
    let restart = GracefulRestart { seconds: 120, restarted: true, forwarding_kept: true };
    let attributes = SessionAttributes {
        asn: 70_000 + u32::from(number),
        router_id: [198, 18, 0, number].into(),
        hold_time: Duration::from_secs(90),
        peer_asn: PeerAsn::External,
        graceful_restart: Some(restart),
        over_ipv6: true,
    };
    BgpSession::new(attributes, now)
}

fn stream(bytes: &[u8]) -> bool {
    let [v4, v6] = ["198.18.0.100", "2001:db8::100"].map(|vip| vip.parse().unwrap());
    let rib = LocRib { vips: [v4, v6].into(), complete: true, ..LocRib::default() };
    let now = Instant::now();
    let [whole, split] = [bytes.len().max(1), 7].map(|piece| {
        let mut session = session(2, now);
        let outcome = bytes.chunks(piece).try_for_each(|bytes| session.handle_bytes(bytes, now));
        if outcome.is_ok() {
            session.advertise(&rib, &NextHops { ipv4: None, ipv6: vec![v6] });
        }
        (outcome, session.state(), session.output)
    });
    assert_eq!(whole, split, "the result depends on how the stream is split");
    let (outcome, state, output) = whole;
    let mut sent = &output[..];
    while !sent.is_empty() {
        sent = &sent[packet::decode(sent).expect("a sound message").expect("a whole one").1..];
    }
    outcome.is_ok() && state == BgpState::Established
}
