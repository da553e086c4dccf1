//! One group's raw socket.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::ha::datagram::{Receiver, mark_as_control};
use lb_proto::ip::IpHeader;
use lb_proto::vrrp::packet::{Advertisement, PROTOCOL};

const GROUP_V4: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 18);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub link: u32,
    pub source: IpAddr,
    pub multicast: bool,
}

pub struct VrrpSocket {
    pub attachment: Attachment,
    pub receiver: Receiver,
}

impl VrrpSocket {
    pub fn open(attachment: Attachment) -> io::Result<Self> {
        let Attachment { link, source, multicast } = attachment;
        let domain = if source.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
        let socket = Socket::new(domain, Type::RAW, Some(i32::from(PROTOCOL).into()))?;
        socket.bind_device_by_index_v4(NonZeroU32::new(link))?;
        mark_as_control(&socket, source.is_ipv4())?;
        if multicast && source.is_ipv4() {
            socket.set_multicast_ttl_v4(255)?;
            socket.set_multicast_loop_v4(false)?;
            socket.join_multicast_v4_n(&GROUP_V4, &InterfaceIndexOrAddress::Index(link))?;
        } else if multicast {
            socket.set_multicast_hops_v6(255)?;
            socket.set_multicast_loop_v6(false)?;
            socket.join_multicast_v6(&GROUP_V6, link)?;
        }
        Ok(Self { attachment, receiver: Receiver::new(socket, source.is_ipv4())? })
    }

    pub fn drain(&self, mut visit: impl FnMut(&[u8], IpHeader)) {
        self.receiver.drain(|bytes, ip_header| {
            // A raw IPv4 socket delivers the IP header too.
            let header = bytes
                .first()
                .filter(|_| ip_header.source.is_ipv4())
                .map_or(0, |first| 4 * (first & 0xf));
            if ip_header.source != self.attachment.source {
                visit(bytes.get(header.into()..).unwrap_or_default(), ip_header);
            }
        });
    }

    /// Tries every peer, and returns the last error.
    pub fn send(&self, advert: &Advertisement, peers: &[IpAddr]) -> io::Result<()> {
        let source = self.attachment.source;
        let group = [if source.is_ipv4() { GROUP_V4.into() } else { GROUP_V6.into() }];
        let mut outcome = Ok(());
        for &to in if self.attachment.multicast { &group } else { peers } {
            if to != source && to.is_ipv4() == source.is_ipv4() {
                outcome = self.send_to(&advert.encode(source, to), to).and(outcome);
            }
        }
        outcome
    }

    fn send_to(&self, bytes: &[u8], to: IpAddr) -> io::Result<()> {
        let (link, to) = (self.attachment.link, SockaddrStorage::from(SocketAddr::new(to, 0)));
        let fd = self.receiver.socket().as_raw_fd();
        let send =
            |from| sendmsg(fd, &[IoSlice::new(bytes)], &[from], MsgFlags::empty(), Some(&to));
        match self.attachment.source {
            IpAddr::V4(source) => send(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
                ipi_ifindex: link as i32,
                ipi_spec_dst: libc::in_addr { s_addr: u32::from_ne_bytes(source.octets()) },
                ipi_addr: libc::in_addr { s_addr: 0 },
            })),
            IpAddr::V6(source) => send(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                ipi6_ifindex: link,
                ipi6_addr: libc::in6_addr { s6_addr: source.octets() },
            })),
        }?;
        Ok(())
    }
}
