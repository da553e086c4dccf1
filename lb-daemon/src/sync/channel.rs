//! An authenticated connection to a peer.

use std::time::Duration;
use std::{fmt, io};

use ring::rand::{SystemRandom, generate};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use lb_core::model::Secret;
use lb_proto::sync::auth::{self, HELLO_LENGTH, NodeId, Reject, Seal, Side};

/// Each side sends a frame at least this often, if only an empty one.
pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A peer that is silent for this long is down.
pub const SILENCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Failure {
    Io(io::Error),
    Rejected(Reject),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Reject> for Failure {
    fn from(reject: Reject) -> Self {
        Self::Rejected(reject)
    }
}

impl Failure {
    /// The name under which it is counted.
    pub fn rejection(&self) -> Option<&'static str> {
        match self {
            Self::Rejected(Reject::Malformed) => Some("malformed"),
            Self::Rejected(Reject::Version) => Some("version"),
            Self::Rejected(Reject::Authentication) => Some("authentication"),
            Self::Rejected(Reject::Ourselves) | Self::Io(_) => None,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Io(error) => match error.kind() {
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
                    "it closed the connection: it has stopped, or this node's address is not in its `peers`"
                }
                io::ErrorKind::TimedOut => "no answer",
                _ => return error.fmt(f),
            },
            Self::Rejected(Reject::Malformed) => "what it sent is not Fairlead's sync protocol",
            Self::Rejected(Reject::Version) => "it speaks no version of the sync protocol that this release does",
            Self::Rejected(Reject::Authentication) => "a message failed authentication: is its `key` the same?",
            Self::Rejected(Reject::Ourselves) => "it is this node",
        })
    }
}

pub struct Sender(OwnedWriteHalf, Seal);
pub struct Receiver(OwnedReadHalf, Seal);

/// Returns once the other end has proved that it has the key.
pub async fn handshake(
    stream: TcpStream,
    side: Side,
    node: NodeId,
    key: &Secret,
) -> Result<(Sender, Receiver), Failure> {
    stream.set_nodelay(true)?;
    let (mut read, mut write) = stream.into_split();
    let (ours, mut theirs) = (auth::hello(node, random()?), [0; HELLO_LENGTH]);
    write.write_all(&ours).await?;
    promptly(read.read_exact(&mut theirs)).await?;
    let (sending, receiving) = auth::agree(key.expose(), side, &ours, &theirs)?;
    let (mut sender, mut receiver) = (Sender(write, sending), Receiver(read, receiving));
    sender.send(&[]).await?;
    receiver.receive().await?;
    if auth::is_same_node(&ours, &theirs) {
        Err(Reject::Ourselves.into())
    } else {
        Ok((sender, receiver))
    }
}

impl Sender {
    pub async fn send(&mut self, payload: &[u8]) -> Result<(), Failure> {
        Ok(self.0.write_all(&self.1.close(payload)).await?)
    }
}

impl Receiver {
    pub async fn receive(&mut self) -> Result<Vec<u8>, Failure> {
        let mut length = [0; 4];
        promptly(self.0.read_exact(&mut length)).await?;
        let mut remainder = vec![0; Seal::remainder(length)?];
        promptly(self.0.read_exact(&mut remainder)).await?;
        Ok(self.1.open(&remainder)?.into())
    }
}

pub async fn promptly<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(SILENCE, work).await?
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    generate(&SystemRandom::new())
        .map(|bytes| bytes.expose())
        .map_err(|_| io::Error::other("no random numbers"))
}
