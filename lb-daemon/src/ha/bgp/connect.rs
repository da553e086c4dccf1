//! The TCP connection to a neighbour.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt::SetStruct};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};

use crate::ha::datagram::mark_as_control;
use lb_core::model::Secret;
use lb_proto::ip::octets;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Ends a session whose neighbour has stopped reading, and so cannot hear of a withdrawal.
const SEND_TIMEOUT: Duration = Duration::from_secs(240);

/// The kernel's `struct tcp_md5sig`: a socket address, the key's length, and the key.
type Md5Sig = [u8; KEY_AT + libc::TCP_MD5SIG_MAXKEYLEN];
const KEY_LENGTH_AT: usize = 130;
const KEY_AT: usize = 136;

#[derive(Clone, Copy)]
struct TcpMd5Sig;
nix::setsockopt_impl!(TcpMd5Sig, libc::IPPROTO_TCP, libc::TCP_MD5SIG, Md5Sig, SetStruct<Md5Sig>);

/// The error is in words for the operator.
pub async fn connect(address: SocketAddr, password: Option<&Secret>) -> Result<TcpStream, String> {
    let socket = open(address).map_err(|error| format!("cannot open a socket: {error}"))?;
    if let Some(password) = password {
        sign(&socket, address, password)
            .map_err(|error| format!("cannot set the TCP MD5 password: {error}"))?;
    }
    match tokio::time::timeout(
        CONNECT_TIMEOUT,
        TcpSocket::from_std_stream(socket.into()).connect(address),
    )
    .await
    {
        Ok(connected) => connected.map_err(|error| format!("cannot connect: {error}")),
        Err(_) => Err("no answer; the neighbour is unreachable, or the passwords differ".into()),
    }
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    mark_as_control(&socket, address.is_ipv4())?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_user_timeout(Some(SEND_TIMEOUT))?;
    Ok(socket)
}

/// RFC 2385.
fn sign(socket: &Socket, peer: SocketAddr, password: &Secret) -> io::Result<()> {
    let key = password.expose().as_bytes();
    let (family, address_at) =
        if peer.is_ipv4() { (libc::AF_INET, 4) } else { (libc::AF_INET6, 8) };
    let mut option: Md5Sig = [0; _];
    for (at, value) in [
        (0, &(family as u16).to_ne_bytes()[..]),
        (address_at, &octets(peer.ip())),
        (KEY_LENGTH_AT, &(key.len() as u16).to_ne_bytes()),
        (KEY_AT, key),
    ] {
        let place = option
            .get_mut(at..at + value.len())
            .ok_or(io::Error::other("it is longer than 80 bytes"))?;
        place.copy_from_slice(value);
    }
    Ok(setsockopt(socket, TcpMd5Sig, &option)?)
}
