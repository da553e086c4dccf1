//! Reads the PROXY header, with none of the product's code.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

/// The client and the address that it connected to, or `None` for a check. It reads nothing more.
pub fn read(mut stream: impl Read) -> io::Result<Option<(SocketAddr, SocketAddr)>> {
    let mut take = |count: usize| {
        let mut bytes = vec![0; count];
        stream.read_exact(&mut bytes).map(|()| bytes)
    };
    let invalid = || io::Error::other("not a PROXY header");
    let mut start = take(16)?;
    if let Some(&[command, family, high, low]) = start.strip_prefix(b"\r\n\r\n\0\r\nQUIT\n") {
        let body = take(u16::from_be_bytes([high, low]).into())?;
        return match (command, family, body.len()) {
            (0x20, 0, 0) => Ok(None),
            (0x21, 0x11, 12) => Ok(Some(binary::<4>(&body))),
            (0x21, 0x21, 36) => Ok(Some(binary::<16>(&body))),
            _ => Err(invalid()),
        };
    }
    while start.starts_with(b"PROXY ") && !start.ends_with(b"\r\n") && start.len() < 107 {
        start.extend(take(1)?);
    }
    text(&String::from_utf8_lossy(&start)).map(Some).ok_or_else(invalid)
}

fn binary<const N: usize>(body: &[u8]) -> (SocketAddr, SocketAddr)
where
    IpAddr: From<[u8; N]>,
{
    let (addresses, ports) = body.split_at(2 * N);
    let (addresses, ports) = (addresses.as_chunks::<N>().0, ports.as_chunks::<2>().0);
    let end =
        |side: usize| SocketAddr::new(addresses[side].into(), u16::from_be_bytes(ports[side]));
    (end(0), end(1))
}

fn text(line: &str) -> Option<(SocketAddr, SocketAddr)> {
    let words: Vec<_> = line.strip_suffix("\r\n")?.split(' ').collect();
    let ["PROXY", family, from, to, from_port, to_port] = words[..] else { return None };
    let from = SocketAddr::new(from.parse().ok()?, from_port.parse().ok()?);
    let to = SocketAddr::new(to.parse().ok()?, to_port.parse().ok()?);
    (family == if from.is_ipv4() { "TCP4" } else { "TCP6" }).then_some((from, to))
}
