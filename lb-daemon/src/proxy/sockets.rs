//! The proxy's listening sockets, and those to its backends.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use anyhow::{Result, anyhow};
use lb_common::UNBALANCED_MARK;
use socket2::{Domain, Socket, Type};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// Every listening socket that anything still holds, so that a port is never bound twice.
#[derive(Default)]
pub struct ListeningSockets(HashMap<SocketAddr, Weak<Socket>>);

impl ListeningSockets {
    pub fn get(&mut self, address: SocketAddr) -> Result<Arc<Socket>> {
        if let Some(socket) = self.0.get(&address).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let socket = listen(address).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrInUse => {
                    format!("; `ss -ltnp sport :{}` names the program that has it", address.port())
                }
                _ => String::new(),
            };
            anyhow!("the proxy cannot listen on {address}: {error}{advice}")
        })?;
        let socket = Arc::new(socket);
        self.add(address, &socket);
        Ok(socket)
    }

    pub fn add(&mut self, address: SocketAddr, socket: &Arc<Socket>) {
        self.0.insert(address, Arc::downgrade(socket));
    }

    pub fn open(&mut self) -> Vec<(SocketAddr, Arc<Socket>)> {
        self.0.retain(|_, socket| socket.strong_count() > 0);
        self.0.iter().filter_map(|(&address, socket)| Some((address, socket.upgrade()?))).collect()
    }
}

/// Accepted sockets inherit its options.
fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = open(address)?;
    socket.set_reuse_address(true)?;
    // It binds a VIP that is elsewhere, and can still reset its clients once the VIP has left.
    match address {
        SocketAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
        SocketAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// Sends the SYN, and does not wait.
pub fn connect(address: SocketAddr) -> io::Result<Socket> {
    let socket = open(address)?;
    // It then reaches what the backend's check reaches, even if that address is also a VIP.
    socket.set_mark(UNBALANCED_MARK)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
