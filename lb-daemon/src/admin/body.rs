//! Response bodies, and the limit on how much of them slow clients can keep in memory.
//!
//! A pool renders one body at a time, and clients that ask for the same thing share it. When the
//! pool is full, it evicts the body that was read least recently, which ends those downloads.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Bytes, Frame, SizeHint};
use tokio::sync::OwnedMutexGuard;

use crate::command::Refusal;

/// A body of one chunk costs no more than its connection's buffer, so pools do not count it.
const CHUNK_BYTES: usize = 64 << 10;
/// A pool is full once it is over both of these.
pub const POOL_BYTES: usize = 32 << 20;
pub const POOL_BODIES: usize = 3;
/// A body that nobody has read for this long may be evicted.
const STALLED: Duration = Duration::from_secs(1);
/// A request that has waited this long evicts even a body that is being read. Prometheus gives up
/// after ten seconds by default.
const MAX_WAIT: Duration = Duration::from_secs(5);
const RECHECK: Duration = Duration::from_millis(20);

struct Buffer {
    /// `None` once evicted.
    bytes: Option<Bytes>,
    last_read: Instant,
}

fn lock(buffer: &Mutex<Buffer>) -> MutexGuard<'_, Buffer> {
    buffer.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One client's position in a buffer.
#[derive(Clone)]
pub struct Body {
    buffer: Arc<Mutex<Buffer>>,
    sent: usize,
    length: usize,
}

impl Body {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        let length = bytes.len();
        let buffer = Buffer { bytes: Some(bytes), last_read: Instant::now() };
        Self { buffer: Arc::new(Mutex::new(buffer)), sent: 0, length }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let range = self.sent..self.length.min(self.sent + CHUNK_BYTES);
        self.sent = range.end;
        let mut buffer = lock(&self.buffer);
        buffer.last_read = Instant::now();
        // A copy, since a slice would keep the whole buffer alive after its eviction.
        let chunk = buffer.bytes.as_ref().map(|bytes| Bytes::copy_from_slice(&bytes[range]));
        Poll::Ready(Some(chunk.map(Frame::data).ok_or(io::ErrorKind::TimedOut.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.sent == self.length
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact((self.length - self.sent) as u64)
    }
}

/// Bodies with equal keys are equal.
#[derive(PartialEq)]
pub struct BodyKey {
    pub snapshot: u64,
    pub view: String,
}

struct Download {
    key: Option<BodyKey>,
    length: usize,
    buffer: Weak<Mutex<Buffer>>,
}

#[derive(Default)]
pub struct BodyPool(Arc<tokio::sync::Mutex<Vec<Download>>>);

impl BodyPool {
    /// Waits in line. Fetch the data only afterwards, so that waiting requests hold none.
    pub async fn permit(&self) -> RenderPermit {
        let arrived = Instant::now();
        RenderPermit { downloads: self.0.clone().lock_owned().await, arrived }
    }
}

/// The right to render a pool's next body.
pub struct RenderPermit {
    downloads: OwnedMutexGuard<Vec<Download>>,
    pub arrived: Instant,
}

impl RenderPermit {
    /// Shares the body that has this key, or else renders one off the admin thread.
    pub async fn render<E: From<Refusal> + Send + 'static>(
        self,
        key: Option<BodyKey>,
        render: impl FnOnce() -> Result<Vec<u8>, E> + Send + 'static,
    ) -> Result<Body, E> {
        let same = self.downloads.iter().filter(|other| key.is_some() && other.key == key);
        if let Some((buffer, length)) =
            same.filter_map(|other| Some((other.buffer.upgrade()?, other.length))).next()
        {
            return Ok(Body { buffer, sent: 0, length });
        }
        // The permit goes along, so that a client that hangs up cannot let a second render start.
        let (mut permit, rendered) = tokio::task::spawn_blocking(move || (self, render()))
            .await
            .map_err(|error| Refusal::Failed(format!("cannot render the response: {error}")))?;
        let bytes = rendered?.into_boxed_slice();
        if bytes.len() <= CHUNK_BYTES {
            return Ok(Body::new(bytes));
        }
        while !permit.make_room(bytes.len()) {
            tokio::time::sleep(RECHECK).await;
        }
        let body = Body::new(bytes);
        let buffer = Arc::downgrade(&body.buffer);
        permit.downloads.push(Download { key, length: body.length, buffer });
        Ok(body)
    }

    /// Evicts what it may, and returns whether `length` more bytes now fit.
    fn make_room(&mut self, length: usize) -> bool {
        let downloads = &mut *self.downloads;
        loop {
            downloads.retain(|download| download.buffer.strong_count() > 0);
            let held: usize = downloads.iter().map(|download| download.length).sum();
            if downloads.len() < POOL_BODIES || held + length <= POOL_BYTES {
                return true;
            }
            let buffers = downloads.iter().enumerate();
            let buffers = buffers.filter_map(|(index, each)| Some((index, each.buffer.upgrade()?)));
            if let Some((index, buffer)) = buffers.min_by_key(|(_, each)| lock(each).last_read) {
                let mut buffer = lock(&buffer);
                if buffer.last_read.elapsed() < STALLED && self.arrived.elapsed() < MAX_WAIT {
                    return false;
                }
                buffer.bytes = None;
                downloads.swap_remove(index);
            }
        }
    }
}
