use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;

use super::machine::BfdSession;
use super::packet::{BfdState, ControlPacket};
use crate::testing::seeded;
use lb_core::model::Bfd;

const MS: Duration = Duration::from_millis(1);

fn every(milliseconds: u32) -> Bfd {
    Bfd { interval: milliseconds * MS, multiplier: 3 }
}

/// Two sessions under a pretend clock.
struct Wire {
    now: Instant,
    ends: [BfdSession; 2],
    in_flight: Vec<(Instant, usize, Vec<u8>)>,
    severed: bool,
    /// Each packet's delay in ms, and how much of it arrives; `None` loses it.
    impairments: Vec<Option<(u32, usize)>>,
    sent: Vec<(Instant, ControlPacket)>,
}

impl Wire {
    fn up() -> Self {
        let ends =
            [1, 2].map(|number: u32| BfdSession::new(every(100), number.try_into().unwrap()));
        let mut wire = Self {
            now: Instant::now(),
            ends,
            in_flight: Vec::new(),
            severed: false,
            impairments: Vec::new(),
            sent: Vec::new(),
        };
        wire.run(20);
        assert_eq!(wire.states(), [BfdState::Up; 2]);
        wire
    }

    fn run(&mut self, milliseconds: u32) {
        for _ in 0..milliseconds {
            self.now += MS;
            for (_, to, bytes) in self.in_flight.extract_if(.., |flight| flight.0 <= self.now) {
                if let Some(packet) = ControlPacket::decode(&bytes) {
                    self.ends[to].handle_packet(packet, self.now);
                }
            }
            for (from, end) in self.ends.iter_mut().enumerate() {
                end.handle_timeout(self.now);
                while let Some(packet) = end.poll_transmit(self.now) {
                    assert!(!(packet.poll && packet.is_final));
                    self.sent.extend((from == 0).then_some((self.now, packet)));
                    if let Some((delay, length)) =
                        self.impairments.pop().unwrap_or(Some((1, 24))).filter(|_| !self.severed)
                    {
                        self.in_flight.push((
                            self.now + delay * MS,
                            1 - from,
                            packet.encode()[..length].into(),
                        ));
                    }
                }
            }
        }
    }

    fn states(&self) -> [BfdState; 2] {
        self.ends.each_ref().map(BfdSession::state)
    }

    fn failures(&self) -> [u64; 2] {
        self.ends.each_ref().map(BfdSession::failures)
    }
}

#[test]
fn packets_are_jittered_within_the_interval_once_the_poll_is_answered() {
    let mut wire = Wire::up();
    wire.sent.clear();
    wire.run(3000);
    let gaps: Vec<_> =
        wire.sent.windows(2).map(|pair| (pair[1].0 - pair[0].0).as_millis()).collect();
    assert!(
        gaps.iter().all(|gap| (75..=90).contains(gap)) && gaps.iter().any(|gap| *gap != gaps[0]),
        "{gaps:?}"
    );
    assert!(wire.sent.iter().all(|(_, packet)| !packet.poll && packet.desired_tx == 100 * MS));
}

#[test]
fn broken_path_fails_after_the_detection_time_then_slows_down_and_recovers() {
    let mut wire = Wire::up();
    wire.run(1000);
    wire.severed = true;
    wire.run(205);
    assert_eq!(wire.states(), [BfdState::Up; 2]);
    wire.run(100);
    assert_eq!((wire.states(), wire.failures()), ([BfdState::Down; 2], [1, 1]));
    let last = wire.sent.last().unwrap().1;
    assert_eq!((last.desired_tx, last.your_discriminator, last.diagnostic), (1000 * MS, 0, 1));
    wire.severed = false;
    wire.run(1000);
    assert_eq!((wire.states(), wire.failures()), ([BfdState::Up; 2], [1, 1]));
}

#[test]
fn restart_after_admin_down_is_no_failure() {
    let mut wire = Wire::up();
    let admin_down = wire.ends[0].admin_down();
    wire.ends[1].handle_packet(ControlPacket::decode(&admin_down.encode()).unwrap(), wire.now);
    wire.ends[0] = BfdSession::new(every(100), 7.try_into().unwrap());
    wire.run(1000);
    assert_eq!((wire.states(), wire.failures()), ([BfdState::Up; 2], [0, 0]));
}

#[test]
fn interval_changes_on_a_live_session_even_when_the_poll_is_lost() {
    let mut wire = Wire::up();
    for interval in [2000, 20, 100] {
        wire.run(5000);
        wire.impairments = vec![None];
        wire.ends[0].configure(every(interval));
    }
    wire.run(5000);
    assert_eq!((wire.states(), wire.failures()), ([BfdState::Up; 2], [0, 0]));
}

#[test]
fn packet_for_another_session_is_ignored() {
    let mut wire = Wire::up();
    let stray = ControlPacket { your_discriminator: 99, ..wire.ends[1].admin_down() };
    wire.ends[0].handle_packet(stray, wire.now);
    assert_eq!(wire.states(), [BfdState::Up; 2]);
}

#[test]
fn what_the_rfc_says_to_discard_is_discarded() {
    let good = Wire::up().sent.last().unwrap().1.encode();
    assert!(ControlPacket::decode(&good).is_some());
    // Version, authentication, multipoint, multiplier, length twice, and each discriminator.
    for (at, value) in [(0, 0x40), (1, 0xc4), (1, 0xc1), (2, 0), (3, 23), (3, 25), (7, 0), (11, 0)]
    {
        let mut bytes = good.clone();
        bytes[at] = value;
        assert_eq!(ControlPacket::decode(&bytes), None, "byte {at}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn session_recovers_from_loss_reordering_and_truncation(
        impairments in vec(proptest::option::weighted(0.6, (0..600u32, 22..=24usize)), 0..24),
    ) {
        let mut wire = Wire::up();
        wire.impairments = impairments;
        while !wire.impairments.is_empty() {
            wire.run(100);
        }
        wire.run(4000);
        prop_assert_eq!(wire.states(), [BfdState::Up; 2]);
    }

    #[test]
    fn any_packet_leaves_the_timers_sound(packets in vec(any::<[u8; 24]>(), 1..8)) {
        let (mut session, now) = (BfdSession::new(every(100), 1.try_into().unwrap()), Instant::now());
        for mut bytes in packets {
            (bytes[0], bytes[1], bytes[3]) = (0x20, bytes[1] & !5, 24);
            bytes[8..12].copy_from_slice(&[0, 0, 0, 1]);
            let Some(packet) = ControlPacket::decode(&bytes) else { continue };
            prop_assert_eq!(ControlPacket::decode(&packet.encode()), Some(packet));
            session.handle_packet(packet, now);
            prop_assert!(std::iter::from_fn(|| session.poll_transmit(now)).take(3).count() <= 2);
            prop_assert!(session.deadline(now).is_some_and(|deadline| deadline > now));
        }
    }
}
