//! The server name of a ClientHello (RFC 8446, sections 4.1.2 and 5.1, and RFC 6066, section 3).
//!
//! A TLS library would refuse the hellos that it could not answer, and a backend may answer those.

use super::Search;

pub const HANDSHAKE: u8 = 22;
const MAJOR_VERSION: u8 = 3;
const CLIENT_HELLO: usize = 1;
const SERVER_NAME: usize = 0;
const HOST_NAME: usize = 0;

pub fn find(start: &[u8]) -> Search {
    let (message, may_go_on) = join_records(start);
    let mut message = Fields(&message);
    match message.number(1) {
        Some(CLIENT_HELLO) | None => {}
        Some(_) => return Search::Absent,
    }
    // The name is used as soon as it is there, since the rest may be long.
    let length = message.number(3).unwrap_or(usize::MAX);
    let is_whole = message.0.len() >= length;
    match server_name(Fields(&message.0[..message.0.len().min(length)])) {
        Some(name) => Search::of_name(name),
        None if may_go_on && !is_whole => Search::Incomplete,
        None => Search::Absent,
    }
}

/// The contents of the handshake records so far, and whether nothing else has followed them.
fn join_records(mut rest: &[u8]) -> (Vec<u8>, bool) {
    let mut message = Vec::with_capacity(rest.len());
    while let [HANDSHAKE, MAJOR_VERSION, _, high, low, tail @ ..] = rest {
        let length = usize::from(u16::from_be_bytes([*high, *low]));
        let (contents, next) = tail.split_at(length.min(tail.len()));
        message.extend_from_slice(contents);
        rest = next;
    }
    (message, matches!(rest, [] | [HANDSHAKE] | [HANDSHAKE, MAJOR_VERSION, ..]))
}

fn server_name(mut hello: Fields<'_>) -> Option<&[u8]> {
    const VERSION_AND_RANDOM: usize = 2 + 32;
    hello.take(VERSION_AND_RANDOM)?;
    let (_session, _ciphers, _compression) = (hello.vector(1)?, hello.vector(2)?, hello.vector(1)?);
    let _length_of_extensions = hello.number(2)?;
    loop {
        let (kind, mut extension) = (hello.number(2)?, hello.vector(2)?);
        if kind == SERVER_NAME {
            let mut names = extension.vector(2)?;
            return (names.number(1)? == HOST_NAME).then_some(names.vector(2)?.0);
        }
    }
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Its length comes first, in `width` bytes.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let length = self.number(width)?;
        self.take(length).map(Self)
    }
}
