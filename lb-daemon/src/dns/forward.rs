//! Queries the upstreams in order, and moves on from one that fails or is slow.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::tcp::{read_message, write_message};
use lb_proto::dns::packet::{ClientQuery, Transport, UpstreamResponse};

/// The head start of each upstream over the next. A late answer still counts.
const HEAD_START: Duration = Duration::from_millis(400);
/// Under the 5 s that the C library waits.
const TIMEOUT: Duration = Duration::from_secs(4);
/// How long an upstream that was passed over goes to the back of the queue.
const PENALTY: Duration = Duration::from_secs(10);
const MAX_IN_FLIGHT: usize = 256;

pub struct Forwarder {
    in_flight: Semaphore,
    passed_over: Mutex<HashMap<SocketAddr, Instant>>,
    /// When the log last said that no upstream answers, unless one has since.
    warned_at: Mutex<Option<Instant>>,
}

impl Default for Forwarder {
    fn default() -> Self {
        Self {
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            passed_over: Mutex::default(),
            warned_at: Mutex::default(),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Forwarder {
    /// The reply for the client, which is SERVFAIL if no upstream gives one.
    pub async fn forward(&self, query: &ClientQuery, upstreams: &[SocketAddr]) -> Vec<u8> {
        let Ok(_permit) = self.in_flight.try_acquire() else { return query.failure() };
        let outcome = timeout(TIMEOUT, self.race(query, upstreams)).await;
        let mut warned_at = lock(&self.warned_at);
        match outcome {
            Ok(Some(answer)) => {
                if warned_at.take_if(|at| at.elapsed() > PENALTY).is_some() {
                    info!("a DNS upstream answers again");
                }
                return query.relay(answer);
            }
            Err(_) if warned_at.is_none() => {
                warn!("a forwarded DNS query timed out; the upstreams are {upstreams:?}");
                *warned_at = Some(Instant::now());
            }
            _ => {}
        }
        query.failure()
    }

    async fn race(&self, query: &ClientQuery, upstreams: &[SocketAddr]) -> Option<Vec<u8>> {
        let mut order = upstreams.to_vec();
        {
            let mut passed_over = lock(&self.passed_over);
            passed_over.retain(|_, at| at.elapsed() < PENALTY);
            order.sort_by_key(|upstream| passed_over.contains_key(upstream));
        }
        let mut waiting = order.iter().copied();
        let mut attempts = FuturesUnordered::new();
        let mut silent = Vec::new();
        loop {
            if let Some(upstream) = waiting.next() {
                silent.push(upstream);
                attempts.push(async move { (upstream, exchange(query, upstream).await) });
            }
            let (upstream, outcome) = tokio::select! {
                finished = attempts.next() => finished?,
                () = sleep(HEAD_START), if waiting.len() > 0 => continue,
            };
            match outcome {
                Ok(answer) => {
                    // Only silence costs time, and a refusal may be about this name alone.
                    let slow = silent.iter().take_while(|other| **other != upstream);
                    lock(&self.passed_over).extend(slow.map(|slow| (*slow, Instant::now())));
                    return Some(answer);
                }
                Err(error) => {
                    debug!("DNS upstream {upstream}: {error}");
                    silent.retain(|other| *other != upstream);
                }
            }
        }
    }
}

/// A fresh port and a random id for each query make a forged answer hard to aim (RFC 5452).
async fn exchange(query: &ClientQuery, upstream: SocketAddr) -> io::Result<Vec<u8>> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let id = u16::from_be_bytes(random.map_err(|_| io::Error::other("no randomness"))?.expose());
    let request = query.with_id(id);
    let any = if upstream.is_ipv4() {
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))
    } else {
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0))
    };
    let socket = UdpSocket::bind(any).await?;
    socket.connect(upstream).await?;
    socket.send(&request).await?;
    let mut buffer = vec![0; 4096];
    loop {
        let length = socket.recv(&mut buffer).await?;
        let truncated = match query.classify(id, &buffer[..length]) {
            UpstreamResponse::Unrelated => continue,
            UpstreamResponse::Failed(code) => return Err(io::Error::other(code.to_string())),
            UpstreamResponse::Truncated => true,
            UpstreamResponse::Answer => length == buffer.len(),
        };
        if truncated && query.transport == Transport::Tcp {
            break;
        }
        buffer.truncate(length);
        return Ok(buffer);
    }
    let mut stream = TcpStream::connect(upstream).await?;
    write_message(&mut stream, &request).await?;
    let answer = read_message(&mut stream, u16::MAX).await?;
    match query.classify(id, &answer) {
        UpstreamResponse::Answer => Ok(answer),
        other => Err(io::Error::other(format!("over TCP: {other:?}"))),
    }
}
