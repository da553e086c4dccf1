//! Tells a client that its connection was killed, or learns whether it still has it.
//!
//! A reset needs a sequence number that the balancer does not keep. So the client is sent a stray
//! ACK, which it answers, and that answer is reset like any packet of an unknown connection.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use etherparse::PacketBuilder;
use socket2::{Domain, Socket, Type};

pub struct AckProber {
    v4: Socket,
    /// `None` on a host without IPv6.
    v6: Option<Socket>,
}

impl AckProber {
    pub fn open() -> Result<Self> {
        let open =
            |domain| Socket::new(domain, Type::RAW.nonblocking(), Some(libc::IPPROTO_RAW.into()));
        Ok(Self {
            v4: open(Domain::IPV4).context("cannot open a raw socket, which needs CAP_NET_RAW")?,
            v6: open(Domain::IPV6).ok(),
        })
    }

    /// At worst the client learns with its next packet, so nothing here is an error.
    pub fn probe(&self, vip: SocketAddr, client: SocketAddr, acknowledged: u32) {
        // Half of all numbers are old to any client, which must then answer.
        for sequence in [1, 1 << 31] {
            let (socket, ip) = match (vip.ip(), client.ip(), &self.v6) {
                (IpAddr::V4(from), IpAddr::V4(to), _) => {
                    (&self.v4, PacketBuilder::ipv4(from.octets(), to.octets(), 64))
                }
                (IpAddr::V6(from), IpAddr::V6(to), Some(v6)) => {
                    (v6, PacketBuilder::ipv6(from.octets(), to.octets(), 64))
                }
                _ => return,
            };
            let mut packet = Vec::new();
            if ip
                .tcp(vip.port(), client.port(), sequence, 0)
                .ack(acknowledged)
                .write(&mut packet, &[])
                .is_ok()
            {
                let _ = socket.send_to(&packet, &SocketAddr::new(client.ip(), 0).into());
            }
        }
    }
}
