//! The handshake and frame authentication.
//!
//! Each direction's key depends on both sides' random nonces, and each tag on the frame's place in
//! the stream. So nothing recorded can be played again, and no clock is needed.

use ring::hmac;

const MAGIC: [u8; 4] = *b"FLSY";
const VERSION: u8 = 1;
pub const HELLO_LENGTH: usize = 30;
pub const TAG_LENGTH: usize = 32;
pub const MAX_PAYLOAD: usize = 1 << 17;

/// Tells one daemon from another, and so a node from its own address in `peers`.
pub type NodeId = [u8; 8];
pub type Hello = [u8; HELLO_LENGTH];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncRole {
    /// Connects, and receives flows.
    Subscriber = 0,
    Publisher = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolError {
    Malformed,
    Version,
    Authentication,
    /// The other end is this daemon.
    SameNode,
}

/// Offers a range of versions, so that a later release can still speak to this one.
pub fn hello(node: NodeId, nonce: [u8; 16]) -> Hello {
    let mut hello = [0; HELLO_LENGTH];
    hello.copy_from_slice(&[&MAGIC[..], &[VERSION, VERSION], &node, &nonce].concat());
    hello
}

/// The authenticators for sending and for receiving.
pub fn derive_keys(
    secret: &str,
    side: SyncRole,
    ours: &Hello,
    theirs: &Hello,
) -> Result<(FrameAuthenticator, FrameAuthenticator), ProtocolError> {
    if theirs[..4] != MAGIC {
        return Err(ProtocolError::Malformed);
    } else if !(theirs[4]..=theirs[5]).contains(&VERSION) {
        return Err(ProtocolError::Version);
    }
    let (subscriber, publisher, other) = match side {
        SyncRole::Subscriber => (ours, theirs, SyncRole::Publisher),
        SyncRole::Publisher => (theirs, ours, SyncRole::Subscriber),
    };
    let secret = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    let authenticator = |sender: SyncRole| {
        let key = hmac::sign(&secret, &[&[sender as u8][..], subscriber, publisher].concat());
        FrameAuthenticator { key: hmac::Key::new(hmac::HMAC_SHA256, key.as_ref()), sequence: 0 }
    };
    Ok((authenticator(side), authenticator(other)))
}

/// To be believed only once a frame from the other end has been verified.
pub fn is_same_node(ours: &Hello, theirs: &Hello) -> bool {
    ours[6..14] == theirs[6..14]
}

pub struct FrameAuthenticator {
    key: hmac::Key,
    sequence: u64,
}

impl FrameAuthenticator {
    /// The whole frame: length, payload and tag.
    pub fn sign(&mut self, payload: &[u8]) -> Vec<u8> {
        let signed = self.next(payload);
        [&(payload.len() as u32).to_be_bytes(), payload, hmac::sign(&self.key, &signed).as_ref()]
            .concat()
    }

    /// The length of what follows a frame's first four bytes.
    pub fn remainder(length: [u8; 4]) -> Result<usize, ProtocolError> {
        let length = u32::from_be_bytes(length) as usize;
        if length <= MAX_PAYLOAD { Ok(length + TAG_LENGTH) } else { Err(ProtocolError::Malformed) }
    }

    pub fn verify<'a>(&mut self, remainder: &'a [u8]) -> Result<&'a [u8], ProtocolError> {
        let (payload, tag) =
            remainder.split_last_chunk::<TAG_LENGTH>().ok_or(ProtocolError::Malformed)?;
        let signed = self.next(payload);
        hmac::verify(&self.key, &signed, tag)
            .map(|()| payload)
            .map_err(|_| ProtocolError::Authentication)
    }

    fn next(&mut self, payload: &[u8]) -> Vec<u8> {
        self.sequence += 1;
        [&self.sequence.to_be_bytes(), payload].concat()
    }
}
