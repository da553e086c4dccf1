//! The UDP and TCP sockets of one address.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::responder::Responder;
use lb_proto::dns::packet::{Step, Transport};

const MAX_QUERY_BYTES: u16 = 4096;
/// Past this, the oldest connection makes way.
const MAX_CONNECTIONS: usize = 128;
/// For a whole query to arrive and its answer to leave.
const TCP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Sockets {
    address: SocketAddr,
    udp: UdpSocket,
    tcp: TcpListener,
}

pub struct Listener {
    pub address: SocketAddr,
    tasks: JoinSet<()>,
}

impl Listener {
    /// The address is free again when this returns.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
    }
}

impl Sockets {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let open = |kind: Type| {
            let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
            // A VIP may be on another balancer for now. IPv6 sockets obey this option too.
            socket.set_freebind_v4(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            io::Result::Ok(socket)
        };
        let udp = open(Type::DGRAM)?;
        if address.is_ipv4() {
            setsockopt(&udp, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            setsockopt(&udp, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        udp.bind(&address.into())?;
        let tcp = open(Type::STREAM)?;
        tcp.set_reuse_address(true)?;
        tcp.bind(&address.into())?;
        tcp.listen(128)?;
        let (udp, tcp) = (UdpSocket::from_std(udp.into())?, TcpListener::from_std(tcp.into())?);
        Ok(Self { address, udp, tcp })
    }

    pub fn serve(self, responder: &Arc<Responder>) -> Listener {
        let mut tasks = JoinSet::new();
        tasks.spawn(serve_udp(self.udp, responder.clone()));
        tasks.spawn(serve_tcp(self.tcp, responder.clone()));
        Listener { address: self.address, tasks }
    }
}

/// Who asked, and at which of our addresses.
struct Route {
    client: SockaddrStorage,
    asked: Option<ControlMessageOwned>,
}

impl Route {
    fn client(&self) -> Option<IpAddr> {
        let ipv4 = self.client.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
        ipv4.or(self.client.as_sockaddr_in6().map(|address| IpAddr::V6(address.ip())))
    }

    /// An answer that cannot leave at once is dropped, and the client asks again.
    fn reply(&self, socket: &UdpSocket, bytes: &[u8]) {
        let send = |source: &[ControlMessage<'_>]| {
            let data = [IoSlice::new(bytes)];
            let _ =
                sendmsg(socket.as_raw_fd(), &data, source, MsgFlags::empty(), Some(&self.client));
        };
        // With no interface named, the routing table chooses the way back.
        match self.asked {
            Some(ControlMessageOwned::Ipv4PacketInfo(info)) => {
                let from = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: info.ipi_addr, ..info };
                send(&[ControlMessage::Ipv4PacketInfo(&from)]);
            }
            Some(ControlMessageOwned::Ipv6PacketInfo(info)) => {
                let from = libc::in6_pktinfo { ipi6_ifindex: 0, ..info };
                send(&[ControlMessage::Ipv6PacketInfo(&from)]);
            }
            _ => send(&[]),
        }
    }
}

fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<(usize, Route)> {
    let (mut data, mut space) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::in6_pktinfo));
    let message = recvmsg(socket.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::empty())?;
    let client = message.address.ok_or(io::ErrorKind::InvalidData)?;
    Ok((message.bytes, Route { client, asked: message.cmsgs()?.next() }))
}

async fn serve_udp(socket: UdpSocket, responder: Arc<Responder>) {
    let (socket, responder) = (&socket, &responder);
    let mut buffer = vec![0; MAX_QUERY_BYTES.into()];
    let mut forwarded = FuturesUnordered::new();
    loop {
        // Under a flood the socket is always ready, and the other listeners need their turn.
        tokio::task::consume_budget().await;
        let received = tokio::select! {
            biased;
            Some(()) = forwarded.next() => continue,
            received = socket.async_io(Interest::READABLE, || receive(socket, &mut buffer)) => received,
        };
        let Ok((length, route)) = received else { continue };
        let Some(client) = route.client() else { continue };
        match responder.handle(&buffer[..length], client, Transport::Udp) {
            (Step::Ignore, _) => {}
            (Step::Reply(reply), _) => route.reply(socket, &reply),
            (Step::Forward(question), upstreams) => forwarded.push(async move {
                route.reply(socket, &responder.forwarder.ask(&question, &upstreams).await);
            }),
        }
    }
}

async fn serve_tcp(listener: TcpListener, responder: Arc<Responder>) {
    let mut tasks = JoinSet::new();
    let mut open: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let Ok((mut stream, client)) = listener.accept().await else {
            // Short of descriptors: the connection stays queued, so trying again at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let responder = responder.clone();
        open.push_back(tasks.spawn(async move {
            while let Ok(Ok(())) =
                timeout(TCP_TIMEOUT, answer_one(&mut stream, client.ip(), &responder)).await
            {
            }
        }));
    }
}

async fn answer_one(
    stream: &mut TcpStream,
    client: IpAddr,
    responder: &Responder,
) -> io::Result<()> {
    let query = read_message(stream, MAX_QUERY_BYTES).await?;
    let reply = match responder.handle(&query, client, Transport::Tcp) {
        (Step::Ignore, _) => return Err(io::ErrorKind::InvalidData.into()),
        (Step::Reply(reply), _) => reply,
        (Step::Forward(question), upstreams) => {
            responder.forwarder.ask(&question, &upstreams).await
        }
    };
    write_message(stream, &reply).await
}

pub async fn read_message(stream: &mut TcpStream, limit: u16) -> io::Result<Vec<u8>> {
    let length = stream.read_u16().await?;
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub async fn write_message(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    let length = u16::try_from(bytes.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), bytes].concat()).await
}
