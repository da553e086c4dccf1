//! BFD packets, one after another into a session.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use crate::fuzz::Target;
use lb_core::model::Bfd;
use lb_proto::bfd::machine::Session;
use lb_proto::bfd::packet::{Control, State};

pub const BFD: Target = Target { name: "bfd", run: packets, seeds };

fn session() -> Session {
    Session::new(Bfd { interval: Duration::from_millis(300), multiplier: 3 }, NonZeroU32::MIN)
}

fn seeds() -> Vec<Vec<u8>> {
    let packet =
        |state| Control { state, your_discriminator: 1, ..session().admin_down() }.encode();
    vec![[State::Down, State::Init, State::Up].map(packet).concat()]
}

fn packets(bytes: &[u8]) -> bool {
    let (mut session, mut now) = (session(), Instant::now());
    for packet in bytes.chunks(24).filter_map(Control::decode) {
        assert_eq!(Control::decode(&packet.encode()), Some(packet));
        now += Duration::from_millis(50);
        session.handle_packet(packet, now);
        session.handle_timeout(now);
        assert!(std::iter::from_fn(|| session.poll_transmit(now)).take(3).count() <= 2);
        assert!(session.deadline(now).is_none_or(|deadline| deadline > now), "it would spin");
    }
    session.state() == State::Up
}
