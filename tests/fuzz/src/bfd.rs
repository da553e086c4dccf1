//! BFD packets, one after another into a session.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use crate::Target;
use lb_core::model::Bfd;
use lb_proto::bfd::machine::BfdSession;
use lb_proto::bfd::packet::{BfdState, ControlPacket};

pub const BFD: Target = Target { name: "bfd", run: packets, seeds };

fn session() -> BfdSession {
    BfdSession::new(Bfd { interval: Duration::from_millis(300), multiplier: 3 }, NonZeroU32::MIN)
}

fn seeds() -> Vec<Vec<u8>> {
    let packet =
        |state| ControlPacket { state, your_discriminator: 1, ..session().admin_down() }.encode();
    vec![[BfdState::Down, BfdState::Init, BfdState::Up].map(packet).concat()]
}

fn packets(bytes: &[u8]) -> bool {
    let (mut session, mut now) = (session(), Instant::now());
    for packet in bytes.chunks(24).filter_map(ControlPacket::decode) {
        assert_eq!(ControlPacket::decode(&packet.encode()), Some(packet));
        now += Duration::from_millis(50);
        session.handle_packet(packet, now);
        session.handle_timeout(now);
        assert!(std::iter::from_fn(|| session.poll_transmit(now)).take(3).count() <= 2);
        assert!(session.deadline(now).is_none_or(|deadline| deadline > now), "it would spin");
    }
    session.state() == BfdState::Up
}
