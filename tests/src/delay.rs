//! A long cable. Not every kernel has netem, so frames are relayed by packet sockets.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

use crate::host::Host;
use crate::network::Segment;

/// Delays the frames between a host and its segment, in both directions, until it is dropped.
pub struct Delay {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    /// The least delay, and the most that is added at random.
    delay: Mutex<(Duration, Duration)>,
    doubles: AtomicBool,
    stopped: AtomicBool,
}

impl Segment {
    /// It starts with no delay.
    pub fn delay(&self, host: &Host) -> Delay {
        let (switch, port) = (self.switch(), self.port_of(host));
        switch.ip(&format!(
            "link set {port} nomaster\nlink add {port}a up type veth peer name {port}b\n\
             link set {port}b master {} up",
            self.bridge()
        ));
        let sockets = [port.clone(), format!("{port}a")].map(|name| switch.enter(|| open(&name)));
        let (sockets, shared) = (Arc::new(sockets), Arc::<Shared>::default());
        let threads = [0, 1].map(|from| {
            let (sockets, shared) = (sockets.clone(), shared.clone());
            thread::spawn(move || relay(&sockets[from], &sockets[1 - from], &shared))
        });
        Delay { shared, threads: threads.into() }
    }
}

impl Delay {
    /// For each direction. Any `jitter` reorders frames.
    pub fn set(&self, delay: Duration, jitter: Duration) {
        *self.shared.delay.lock().expect("the delay") = (delay, jitter);
    }

    /// From now on each frame arrives twice, each time with its own jitter.
    pub fn double_frames(&self) {
        self.shared.doubles.store(true, Ordering::Relaxed);
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn open(name: &str) -> Socket {
    let all = i32::from((libc::ETH_P_ALL as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(all.into()));
    let socket = socket.expect("open a packet socket");
    let mut addresses = nix::ifaddrs::getifaddrs().expect("list interfaces");
    let link = addresses
        .find_map(|it| it.address.filter(|_| it.interface_name == name)?.as_link_addr().copied());
    nix::sys::socket::bind(socket.as_raw_fd(), &link.expect("the interface")).expect("bind");
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(16 << 20))
        .expect("enlarge a buffer");
    socket
}

fn relay(mut from: &Socket, to: &Socket, shared: &Shared) {
    let (mut queue, mut buffer) = (BTreeMap::new(), vec![0; 1 << 16]);
    let (mut random, mut count) = (fastrand::Rng::with_seed(1), 0_u64);
    while !shared.stopped.load(Ordering::Relaxed) {
        let wait: u8 = if queue.is_empty() { 50 } else { 1 };
        let _ = poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], wait);
        let (delay, jitter) = *shared.delay.lock().expect("the delay");
        while let Ok(length) = from.read(&mut buffer) {
            for _ in 0..=u8::from(shared.doubles.load(Ordering::Relaxed)) {
                count += 1;
                let due = Instant::now() + delay + jitter.mul_f32(random.f32());
                queue.insert((due, count), buffer[..length].to_vec());
            }
        }
        while let Some(frame) = queue.first_entry().filter(|it| it.key().0 <= Instant::now()) {
            let _ = to.send(&frame.remove());
        }
    }
}
