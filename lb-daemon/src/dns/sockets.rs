//! Binds the UDP and TCP sockets of one address.
//!
//! A wildcard and an address under it cannot be bound at once, unless both sockets allow it. Ours
//! allow it only for the moment of such a bind, so that no other program can share the port.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};

use super::host;
use lb_core::model::Dns;

pub struct UnboundSockets {
    pub address: SocketAddr,
    udp: Socket,
    tcp: Socket,
}

pub struct BoundSockets {
    pub address: SocketAddr,
    pub udp: UdpSocket,
    pub tcp: TcpListener,
}

/// Whether a listener on `wide` takes every query that one on `narrow` would.
pub fn covers(wide: SocketAddr, narrow: SocketAddr) -> bool {
    let is_wider = wide.is_ipv6() || !narrow.ip().is_unspecified();
    wide.ip().is_unspecified() && is_wider && Dns::overlap(wide, narrow)
}

impl UnboundSockets {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let open = |kind: Type| {
            let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
            // A VIP may be on another balancer for now. IPv6 sockets obey this option too.
            socket.set_freebind_v4(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            io::Result::Ok(socket)
        };
        let (udp, tcp) = (open(Type::DGRAM)?, open(Type::STREAM)?);
        if address.is_ipv4() {
            setsockopt(&udp, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            setsockopt(&udp, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        tcp.set_reuse_address(true)?;
        Ok(Self { address, udp, tcp })
    }

    /// Finds an address that the kernel refuses whatever the port, such as a link-local one with no
    /// scope.
    pub fn check_address(mut address: SocketAddr) -> io::Result<()> {
        address.set_port(0);
        Self::open(address)?.udp.bind(&address.into())
    }

    /// Binds beside any of `ours` that overlap, and registers with the current runtime.
    pub fn bind(self, ours: &[Arc<BoundSockets>]) -> io::Result<BoundSockets> {
        let Self { address, udp, tcp } = self;
        let overlapping: Vec<_> =
            ours.iter().filter(|other| Dns::overlap(other.address, address)).collect();
        // Few programs set both options, so another's socket still refuses one of the two binds.
        let share = |allowed: bool| {
            udp.set_reuse_address(allowed)?;
            tcp.set_reuse_port(allowed)?;
            overlapping.iter().try_for_each(|other| {
                SockRef::from(&other.udp).set_reuse_address(allowed)?;
                SockRef::from(&other.tcp).set_reuse_port(allowed)
            })
        };
        let bound = share(!overlapping.is_empty())
            .and_then(|()| udp.bind(&address.into()))
            .and_then(|()| tcp.bind(&address.into()))
            .and_then(|()| tcp.listen(128));
        share(false).and(bound)?;
        let (udp, tcp) = (UdpSocket::from_std(udp.into())?, TcpListener::from_std(tcp.into())?);
        Ok(BoundSockets { address, udp, tcp })
    }
}

/// Finds a program that has an address of the host under `wildcard`, even one that shares its port.
pub fn check_unshared(wildcard: SocketAddr, ours: &[Arc<BoundSockets>]) -> io::Result<()> {
    let is_ours = |address| ours.iter().any(|own| Dns::overlap(own.address, address));
    let addresses = host::addresses()?.into_iter();
    let addresses = addresses.map(|network| SocketAddr::new(network.addr(), wildcard.port()));
    let in_use = addresses
        .filter(|address| covers(wildcard, *address) && !is_ours(*address))
        .filter_map(|address| std::net::UdpSocket::bind(address).err())
        .find(|error| error.kind() == io::ErrorKind::AddrInUse);
    in_use.map_or(Ok(()), Err)
}
