//! One BFD session in asynchronous mode (RFC 5880, section 6.8), with no socket and no clock.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use super::packet::{Control, State};
use lb_core::model::Bfd;

/// The shortest interval while a session is not up (section 6.8.3).
const SLOW: Duration = Duration::from_secs(1);
const DETECTION_EXPIRED: u8 = 1;
const NEIGHBOR_SIGNALED_DOWN: u8 = 3;
const ADMINISTRATIVELY_DOWN: u8 = 7;

#[derive(Debug)]
pub struct Session {
    settings: Bfd,
    discriminator: u32,
    state: State,
    diagnostic: u8,
    /// The neighbour's last packet and when it came, until the detection time passes.
    remote: Option<(Control, Instant)>,
    /// The interval in force until the neighbour answers our poll.
    polling: Option<Duration>,
    owes_final: bool,
    /// `None` sends at once.
    last_sent: Option<Instant>,
    jitter: u32,
    failures: u64,
}

impl Session {
    pub fn new(settings: Bfd, discriminator: NonZeroU32) -> Self {
        Self {
            settings,
            discriminator: discriminator.get(),
            state: State::Down,
            diagnostic: 0,
            remote: None,
            polling: None,
            owes_final: false,
            last_sent: None,
            jitter: discriminator.get(),
            failures: 0,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// How often the path has failed. A neighbour's AdminDown is no failure (RFC 5882, section 3.2).
    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn configure(&mut self, settings: Bfd) {
        if settings.interval != self.settings.interval && self.state == State::Up {
            self.polling.get_or_insert(self.settings.interval);
            self.last_sent = None;
        }
        self.settings = settings;
    }

    pub fn handle_packet(&mut self, packet: Control, now: Instant) {
        if ![0, self.discriminator].contains(&packet.your_discriminator) {
            return;
        }
        self.remote = Some((packet, now));
        self.owes_final |= packet.poll;
        if packet.is_final {
            self.polling = None;
        }
        match (self.state, packet.state) {
            (State::Init | State::Up, State::AdminDown) => {
                self.enter(State::Down, NEIGHBOR_SIGNALED_DOWN)
            }
            (State::Down, State::Down) => self.enter(State::Init, self.diagnostic),
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => {
                self.enter(State::Up, 0)
            }
            (State::Up, State::Down) => {
                self.failures += 1;
                self.enter(State::Down, NEIGHBOR_SIGNALED_DOWN);
            }
            _ => {}
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.detection().is_some_and(|deadline| deadline <= now) {
            self.remote = None;
            self.failures += u64::from(self.state == State::Up);
            if self.state != State::Down {
                self.enter(State::Down, DETECTION_EXPIRED);
            }
        }
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<Control> {
        if std::mem::take(&mut self.owes_final) {
            return Some(Control { is_final: true, ..self.packet() });
        }
        self.next_packet(now).filter(|due| *due <= now)?;
        self.last_sent = Some(now);
        self.jitter = self.jitter.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        Some(Control { poll: self.polling.is_some(), ..self.packet() })
    }

    /// Tells the neighbour that the silence to come is not a failure.
    pub fn admin_down(&self) -> Control {
        let desired_tx = self.settings.interval.max(SLOW);
        Control {
            state: State::AdminDown,
            diagnostic: ADMINISTRATIVELY_DOWN,
            desired_tx,
            ..self.packet()
        }
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        [self.detection(), self.next_packet(now)].into_iter().flatten().min()
    }

    fn enter(&mut self, state: State, diagnostic: u8) {
        (self.state, self.diagnostic, self.last_sent) = (state, diagnostic, None);
        self.polling = (state == State::Up).then_some(self.settings.interval);
    }

    fn desired_tx(&self) -> Duration {
        if self.state == State::Up {
            self.settings.interval
        } else {
            self.settings.interval.max(SLOW)
        }
    }

    fn detection(&self) -> Option<Instant> {
        let (remote, heard) = self.remote?;
        let interval =
            self.settings.interval.max(self.polling.unwrap_or_default()).max(remote.desired_tx);
        Some(heard + interval * remote.multiplier.into())
    }

    fn next_packet(&self, now: Instant) -> Option<Instant> {
        let Some(last_sent) = self.last_sent else { return Some(now) };
        let mut interval = self.desired_tx().min(self.polling.unwrap_or(Duration::MAX));
        if let Some((remote, _)) = self.remote {
            let on_demand = remote.demand && (self.state, remote.state) == (State::Up, State::Up);
            if remote.required_rx.is_zero() || on_demand && self.polling.is_none() {
                return None;
            }
            interval = interval.max(remote.required_rx);
        }
        // From 75 to 90%, which suits any multiplier (section 6.8.7).
        Some(last_sent + interval * (75 + (self.jitter >> 28)) / 100)
    }

    fn packet(&self) -> Control {
        Control {
            diagnostic: self.diagnostic,
            state: self.state,
            poll: false,
            is_final: false,
            demand: false,
            multiplier: self.settings.multiplier,
            my_discriminator: self.discriminator,
            your_discriminator: self.remote.map_or(0, |(remote, _)| remote.my_discriminator),
            desired_tx: self.desired_tx(),
            required_rx: self.settings.interval,
        }
    }
}
