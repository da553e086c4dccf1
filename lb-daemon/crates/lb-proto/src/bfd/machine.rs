//! One BFD session in asynchronous mode (RFC 5880, section 6.8), with no socket and no clock.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use super::packet::{BfdState, ControlPacket};
use lb_core::model::Bfd;

/// The shortest interval while a session is not up (section 6.8.3).
const SLOW: Duration = Duration::from_secs(1);
const DETECTION_EXPIRED: u8 = 1;
const NEIGHBOR_SIGNALED_DOWN: u8 = 3;
const ADMINISTRATIVELY_DOWN: u8 = 7;

#[derive(Debug)]
pub struct BfdSession {
    parameters: Bfd,
    discriminator: u32,
    state: BfdState,
    diagnostic: u8,
    /// The neighbour's last packet and when it came, until the detection time passes.
    remote: Option<(ControlPacket, Instant)>,
    /// The interval in force until the neighbour answers our poll.
    polling: Option<Duration>,
    owes_final: bool,
    /// `None` sends at once.
    last_sent: Option<Instant>,
    jitter: u32,
    failures: u64,
}

impl BfdSession {
    pub fn new(parameters: Bfd, discriminator: NonZeroU32) -> Self {
        Self {
            parameters,
            discriminator: discriminator.get(),
            state: BfdState::Down,
            diagnostic: 0,
            remote: None,
            polling: None,
            owes_final: false,
            last_sent: None,
            jitter: discriminator.get(),
            failures: 0,
        }
    }

    pub fn state(&self) -> BfdState {
        self.state
    }

    /// How often the path has failed. A neighbour's AdminDown is no failure (RFC 5882, section 3.2).
    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn configure(&mut self, parameters: Bfd) {
        if parameters.interval != self.parameters.interval && self.state == BfdState::Up {
            self.polling.get_or_insert(self.parameters.interval);
            self.last_sent = None;
        }
        self.parameters = parameters;
    }

    pub fn handle_packet(&mut self, packet: ControlPacket, now: Instant) {
        if ![0, self.discriminator].contains(&packet.your_discriminator) {
            return;
        }
        self.remote = Some((packet, now));
        self.owes_final |= packet.poll;
        if packet.is_final {
            self.polling = None;
        }
        match (self.state, packet.state) {
            (BfdState::Init | BfdState::Up, BfdState::AdminDown) => {
                self.enter(BfdState::Down, NEIGHBOR_SIGNALED_DOWN)
            }
            (BfdState::Down, BfdState::Down) => self.enter(BfdState::Init, self.diagnostic),
            (BfdState::Down, BfdState::Init) | (BfdState::Init, BfdState::Init | BfdState::Up) => {
                self.enter(BfdState::Up, 0)
            }
            (BfdState::Up, BfdState::Down) => {
                self.failures += 1;
                self.enter(BfdState::Down, NEIGHBOR_SIGNALED_DOWN);
            }
            _ => {}
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.detection().is_some_and(|deadline| deadline <= now) {
            self.remote = None;
            self.failures += u64::from(self.state == BfdState::Up);
            if self.state != BfdState::Down {
                self.enter(BfdState::Down, DETECTION_EXPIRED);
            }
        }
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<ControlPacket> {
        if std::mem::take(&mut self.owes_final) {
            return Some(ControlPacket { is_final: true, ..self.packet() });
        }
        self.next_packet(now).filter(|due| *due <= now)?;
        self.last_sent = Some(now);
        self.jitter = self.jitter.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        Some(ControlPacket { poll: self.polling.is_some(), ..self.packet() })
    }

    /// Tells the neighbour that the silence to come is not a failure.
    pub fn admin_down(&self) -> ControlPacket {
        let desired_tx = self.parameters.interval.max(SLOW);
        ControlPacket {
            state: BfdState::AdminDown,
            diagnostic: ADMINISTRATIVELY_DOWN,
            desired_tx,
            ..self.packet()
        }
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        [self.detection(), self.next_packet(now)].into_iter().flatten().min()
    }

    fn enter(&mut self, state: BfdState, diagnostic: u8) {
        (self.state, self.diagnostic, self.last_sent) = (state, diagnostic, None);
        self.polling = (state == BfdState::Up).then_some(self.parameters.interval);
    }

    fn desired_tx(&self) -> Duration {
        if self.state == BfdState::Up {
            self.parameters.interval
        } else {
            self.parameters.interval.max(SLOW)
        }
    }

    fn detection(&self) -> Option<Instant> {
        let (remote, heard) = self.remote?;
        let interval =
            self.parameters.interval.max(self.polling.unwrap_or_default()).max(remote.desired_tx);
        Some(heard + interval * remote.multiplier.into())
    }

    fn next_packet(&self, now: Instant) -> Option<Instant> {
        let Some(last_sent) = self.last_sent else { return Some(now) };
        let mut interval = self.desired_tx().min(self.polling.unwrap_or(Duration::MAX));
        if let Some((remote, _)) = self.remote {
            let on_demand =
                remote.demand && (self.state, remote.state) == (BfdState::Up, BfdState::Up);
            if remote.required_rx.is_zero() || on_demand && self.polling.is_none() {
                return None;
            }
            interval = interval.max(remote.required_rx);
        }
        // From 75 to 90%, which suits any multiplier (section 6.8.7).
        Some(last_sent + interval * (75 + (self.jitter >> 28)) / 100)
    }

    fn packet(&self) -> ControlPacket {
        ControlPacket {
            diagnostic: self.diagnostic,
            state: self.state,
            poll: false,
            is_final: false,
            demand: false,
            multiplier: self.parameters.multiplier,
            my_discriminator: self.discriminator,
            your_discriminator: self.remote.map_or(0, |(remote, _)| remote.my_discriminator),
            desired_tx: self.desired_tx(),
            required_rx: self.parameters.interval,
        }
    }
}
