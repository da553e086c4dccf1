//! Receives a datagram with the parts of its IP header that VRRP and BFD check.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;

use lb_proto::ip::IpHeader;
use nix::sys::socket::{
    ControlMessageOwned as Control, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt,
};
use socket2::Socket;
use tokio::io::Interest;
use tokio::net::UdpSocket;

/// The DSCP of routing protocols (class selector 6), as a whole TOS byte.
const NETWORK_CONTROL: u32 = 0xc0;

/// Sends with a TTL of 255, which proves to a neighbour that the packet crossed no router.
pub fn mark_as_control(socket: &Socket, ipv4: bool) -> io::Result<()> {
    if ipv4 {
        socket.set_ttl_v4(255)?;
        socket.set_tos_v4(NETWORK_CONTROL)
    } else {
        socket.set_unicast_hops_v6(255)?;
        socket.set_tclass_v6(NETWORK_CONTROL)
    }
}

/// Tokio has no type for a raw socket, and its UDP socket serves for one.
pub struct Receiver(UdpSocket);

impl Receiver {
    pub fn new(socket: Socket, ipv4: bool) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        if ipv4 {
            setsockopt(&socket, sockopt::Ipv4RecvTtl, &true)?;
            setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)?;
            setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        Ok(Self(UdpSocket::from_std(socket.into())?))
    }

    pub fn socket(&self) -> &UdpSocket {
        &self.0
    }

    /// Never returns without a receiver, so that an absent one can stand in a `select!`.
    pub async fn readable(receiver: Option<&Self>) {
        match receiver {
            Some(receiver) if receiver.0.readable().await.is_ok() => {}
            _ => std::future::pending().await,
        }
    }

    /// Visits what has arrived, up to a limit that keeps a flood from delaying timers.
    ///
    /// Call it before acting on a time-out: after a pause, the packet that was due may be waiting.
    pub fn drain(&self, mut visit: impl FnMut(&[u8], IpHeader)) {
        let mut buffer = [0; 4200];
        for _ in 0..256 {
            // The second attempt, through tokio, is what clears its readiness flag.
            let received = self
                .receive(&mut buffer)
                .or_else(|_| self.0.try_io(Interest::READABLE, || self.receive(&mut buffer)));
            let Ok((length, ip_header)) = received else { return };
            visit(&buffer[..length], ip_header);
        }
    }

    fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, IpHeader)> {
        let (mut slices, mut space) =
            ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::in6_pktinfo, libc::c_int));
        let message = recvmsg::<SockaddrStorage>(
            self.0.as_raw_fd(),
            &mut slices,
            Some(&mut space),
            MsgFlags::empty(),
        )?;
        let source = message.address.and_then(|address| {
            let ipv4 = address.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
            ipv4.or(address.as_sockaddr_in6().map(|address| IpAddr::V6(address.ip())))
        });
        let source = source.ok_or(io::ErrorKind::InvalidData)?;
        let mut ip_header = IpHeader { source, destination: source, ttl: 0 };
        for control in message.cmsgs()? {
            match control {
                Control::Ipv4Ttl(ttl) | Control::Ipv6HopLimit(ttl) => ip_header.ttl = ttl as u8,
                Control::Ipv4PacketInfo(info) => {
                    ip_header.destination =
                        Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes()).into()
                }
                Control::Ipv6PacketInfo(info) => {
                    ip_header.destination = info.ipi6_addr.s6_addr.into()
                }
                _ => {}
            }
        }
        Ok((message.bytes, ip_header))
    }
}
