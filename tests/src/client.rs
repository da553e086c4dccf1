//! Clients of a [`crate::Backend`].

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use socket2::{Domain, SockRef, Socket, Type};

use crate::guest::scaled;
use crate::host::Host;
use crate::http::{self, Stream};
use crate::tls::{SERVER_NAME, TLS};
use crate::wait::uninterrupted;

/// Allows for three retransmissions of a SYN.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Who answered, and the addresses that it saw.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub backend: String,
    pub peer: SocketAddr,
    pub local: SocketAddr,
}

impl Answer {
    fn parse(body: &[u8]) -> io::Result<Self> {
        let text = String::from_utf8_lossy(body);
        let mut words = text.split_whitespace();
        let mut parse = || {
            Some(Self {
                backend: words.next()?.to_owned(),
                peer: words.next()?.parse().ok()?,
                local: words.next()?.parse().ok()?,
            })
        };
        parse().ok_or_else(|| io::Error::other(format!("not a backend's answer: {text:?}")))
    }
}

/// How many each backend got, by name.
pub type Spread = BTreeMap<String, usize>;

pub fn tally(backends: impl IntoIterator<Item = String>) -> Spread {
    let mut spread = Spread::new();
    for backend in backends {
        *spread.entry(backend).or_default() += 1;
    }
    spread
}

/// One kept-alive HTTP or HTTPS connection.
pub struct Connection {
    socket: Arc<TcpStream>,
    stream: BufReader<Box<dyn Stream>>,
}

/// Lets the TLS layer and its owner use one descriptor.
pub(crate) struct Shared(pub Arc<TcpStream>);

impl io::Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        uninterrupted(|| (&*self.0).read(buffer))
    }
}

impl io::Write for Shared {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        uninterrupted(|| (&*self.0).write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Connection {
    pub fn over(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(scaled(TIMEOUT)))?;
        socket.set_write_timeout(Some(scaled(TIMEOUT)))?;
        let socket = Arc::new(socket);
        Ok(Self { stream: BufReader::new(Box::new(Shared(Arc::clone(&socket)))), socket })
    }

    /// Connects from the calling thread's namespace.
    pub fn between(from: SocketAddr, to: SocketAddr) -> io::Result<Self> {
        Self::between_within(from, to, scaled(TIMEOUT))
    }

    fn between_within(from: SocketAddr, to: SocketAddr, limit: Duration) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&from.into())?;
        socket.connect_timeout(&to.into(), limit)?;
        Self::over(socket.into())
    }

    /// Speaks TLS from here on, and verifies the backend's certificate.
    pub fn tls(self) -> io::Result<Self> {
        let socket = Arc::clone(&self.socket);
        self.tls_with_hello(|hello| io::Write::write_all(&mut Shared(socket), hello))
    }

    /// Like [`Self::tls`], and `send` sends the ClientHello.
    pub fn tls_with_hello(self, send: impl FnOnce(&[u8]) -> io::Result<()>) -> io::Result<Self> {
        let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
        let session = rustls::ClientConnection::new(Arc::clone(&TLS.client), name);
        let (mut session, mut hello) = (session.map_err(io::Error::other)?, Vec::new());
        session.write_tls(&mut hello)?;
        send(&hello)?;
        let stream = rustls::StreamOwned::new(session, self.stream.into_inner());
        Ok(Self { socket: self.socket, stream: BufReader::new(Box::new(stream)) })
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.socket.local_addr().expect("a socket's own address")
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.socket.set_read_timeout(Some(timeout)).expect("set a time-out");
    }

    pub fn ask(&mut self) -> io::Result<Answer> {
        Answer::parse(&self.request("GET", "/", &[])?.1)
    }

    /// Reads an answer that nothing has asked for.
    pub fn hear(&mut self) -> io::Result<Answer> {
        Answer::parse(&self.receive()?.1)
    }

    /// Sends `data` up, and returns what came down.
    pub fn echo(&mut self, data: &[u8]) -> io::Result<Vec<u8>> {
        Ok(self.request("POST", "/echo", data)?.1)
    }

    /// Should return [`crate::pattern`] of that length.
    pub fn download(&mut self, length: usize) -> io::Result<Vec<u8>> {
        Ok(self.request("GET", &format!("/bytes/{length}"), &[])?.1)
    }

    /// The status and the body, from any server that sends a `Content-Length`.
    pub fn request(&mut self, method: &str, path: &str, body: &[u8]) -> io::Result<(u16, Vec<u8>)> {
        self.send(method, path, body)?;
        self.receive()
    }

    fn send(&mut self, method: &str, path: &str, body: &[u8]) -> io::Result<()> {
        let head = format!("{method} {path} HTTP/1.1\r\nHost: {}", self.socket.peer_addr()?);
        http::write(self.stream.get_mut(), &head, body)
    }

    /// The status and the body of the next response.
    pub fn receive(&mut self) -> io::Result<(u16, Vec<u8>)> {
        let response = http::read(&mut self.stream)?;
        Ok((response.second_word().parse().map_err(io::Error::other)?, response.body))
    }

    /// Sends nothing, and waits for the other side's FIN. A reset or a time-out is an error.
    pub fn wait_closed(&self) -> io::Result<()> {
        match io::Read::read(&mut Shared(Arc::clone(&self.socket)), &mut [0])? {
            0 => Ok(()),
            _ => Err(io::Error::other("data came where the end was due")),
        }
    }

    /// Closes with a reset in place of a FIN.
    pub fn reset(self) {
        SockRef::from(&*self.socket).set_linger(Some(Duration::ZERO)).expect("set SO_LINGER");
    }
}

/// Long-lived connections, each with the first answer that it got.
pub struct Connections(pub Vec<(Connection, Answer)>);

impl Connections {
    pub fn spread(&self) -> Spread {
        tally(self.0.iter().map(|(_, first)| first.backend.clone()))
    }

    /// Asks on all at once, and counts those that their own backend answers within `limit`.
    pub fn survivors_within(&mut self, limit: Duration) -> usize {
        self.count() - self.lost_when_asked(limit).len()
    }

    pub(crate) fn lost_when_asked(&mut self, limit: Duration) -> Vec<String> {
        let sent = self.0.iter_mut().map(|(it, _)| it.send("GET", "/", &[])).collect();
        self.lost(sent, limit)
    }

    /// Describes each connection that does not get its first answer again. `sent` says, for each,
    /// how prompting that answer went.
    pub(crate) fn lost(&mut self, sent: Vec<io::Result<()>>, limit: Duration) -> Vec<String> {
        let deadline = Instant::now() + scaled(limit);
        let mut lost = Vec::new();
        for ((connection, first), sent) in self.0.iter_mut().zip(sent) {
            let left = deadline.saturating_duration_since(Instant::now());
            connection.set_timeout(left.max(Duration::from_micros(1)));
            let answer = sent.and_then(|()| Answer::parse(&connection.receive()?.1));
            if answer.as_ref().ok() != Some(first) {
                lost.push(format!("from {}, after {first:?}: {answer:?}", connection.local_addr()));
            }
            connection.set_timeout(scaled(TIMEOUT));
        }
        lost
    }

    pub fn survivors(&mut self) -> usize {
        self.survivors_within(crate::PATIENCE)
    }

    /// Splits off the connections to one backend.
    pub fn take(&mut self, backend: &str) -> Self {
        Self(self.0.extract_if(.., |(_, first)| first.backend == backend).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

fn any_address(to: SocketAddr) -> IpAddr {
    if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

impl Host {
    /// How long to wait on an attempt that will be repeated.
    pub const GLANCE: Duration = Duration::from_millis(250);

    pub fn connect(&self, to: impl Into<SocketAddr>) -> io::Result<Connection> {
        self.connect_within(to, scaled(TIMEOUT))
    }

    pub fn connect_within(
        &self,
        to: impl Into<SocketAddr>,
        limit: Duration,
    ) -> io::Result<Connection> {
        Connection::over(self.enter(|| TcpStream::connect_timeout(&to.into(), limit))?)
    }

    /// Port 0 in `from` leaves the choice to the kernel.
    pub fn connect_from(
        &self,
        from: impl Into<SocketAddr>,
        to: impl Into<SocketAddr>,
    ) -> io::Result<Connection> {
        self.enter(|| Connection::between(from.into(), to.into()))
    }

    /// One request, on a connection of its own.
    pub fn ask(&self, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        self.connect(to)?.ask()
    }

    /// One request that gives up early. A SYN that reaches a node before kube-proxy's rule can leave a
    /// conntrack entry that spoils its source port for minutes, unless it comes straight back to the
    /// balancer. So each glance has a new port, from a range that no other connection uses.
    pub fn glance(&self, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (to, port) = (to.into(), 11000 + COUNT.fetch_add(1, Ordering::Relaxed) % 9000);
        let from = SocketAddr::new(any_address(to), port as u16);
        let mut connection = self.enter(|| Connection::between_within(from, to, Self::GLANCE))?;
        connection.set_timeout(4 * Self::GLANCE);
        connection.ask()
    }

    pub fn ask_tls(&self, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        self.connect(to)?.tls()?.ask()
    }

    /// A connected UDP socket, for [`Self::ask_on`].
    pub fn udp(&self, to: impl Into<SocketAddr>) -> io::Result<UdpSocket> {
        let to = to.into();
        let socket = self.enter(|| UdpSocket::bind((any_address(to), 0)))?;
        socket.connect(to)?;
        socket.set_read_timeout(Some(scaled(TIMEOUT)))?;
        Ok(socket)
    }

    pub fn ask_on(socket: &UdpSocket) -> io::Result<Answer> {
        let mut buffer = [0; 256];
        socket.send(b"who?")?;
        let length = uninterrupted(|| socket.recv(&mut buffer))?;
        Answer::parse(&buffer[..length])
    }

    pub fn ask_udp(&self, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        Self::ask_on(&self.udp(to)?)
    }

    /// Makes `count` requests in turn, each on a new connection. All must succeed.
    #[track_caller]
    pub fn spread(&self, to: impl Into<SocketAddr>, count: usize) -> Spread {
        let to = to.into();
        let mut backends = Vec::new();
        for number in 1..=count {
            match self.ask(to) {
                Ok(answer) => backends.push(answer.backend),
                Err(error) => panic!("request {number} from {} to {to}: {error}", self.name()),
            }
        }
        tally(backends)
    }

    /// Opens `count` connections in turn, and keeps them. All must succeed.
    #[track_caller]
    pub fn hold(&self, to: impl Into<SocketAddr>, count: usize) -> Connections {
        let to = to.into();
        let mut held = Vec::new();
        for number in 1..=count {
            match self.connect(to).and_then(|mut it| it.ask().map(|first| (it, first))) {
                Ok(pair) => held.push(pair),
                Err(error) => panic!("connection {number} from {} to {to}: {error}", self.name()),
            }
        }
        Connections(held)
    }
}
