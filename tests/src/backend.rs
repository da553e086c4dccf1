//! A server that tells each client who answered and what it saw.

use std::io::{self, BufReader};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use crate::client::Answer;
use crate::host::Host;
use crate::http::{self, Stream};
use crate::proxy_header;
use crate::tls::TLS;

/// Every TCP port speaks both HTTP and HTTPS, to both families:
///
/// | Path | Answer |
/// |---|---|
/// | `/readyz`, `/healthz`, `/healthz/ready` | 200, or 500 while not ready |
/// | `/bytes/N` | N bytes of [`crate::pattern`] |
/// | `/echo` | the request's body |
/// | any other, and any UDP datagram | `NAME PEER LOCAL`, which is a [`crate::Answer`] |
///
/// Dropping it closes its ports and its connections.
pub struct Backend {
    pub host: Host,
    state: Arc<State>,
}

/// How a port's connections begin.
#[derive(Clone, Copy, Default)]
pub struct Opening {
    /// The client must send a PROXY header, and answers then have its addresses.
    pub needs_header: bool,
    /// The server sends an answer at once, before it reads anything.
    pub speaks_first: bool,
}

struct State {
    name: String,
    ready: AtomicBool,
    stopped: AtomicBool,
    check_delay: Mutex<Duration>,
    checks: AtomicUsize,
    answers: AtomicUsize,
    /// Each is owned by the thread that serves it.
    listeners: Mutex<Vec<Weak<Socket>>>,
    connections: Mutex<Vec<Weak<TcpStream>>>,
}

impl Backend {
    /// A server with the host's name, on TCP `ports` of every address.
    pub fn start(host: &Host, ports: &[u16]) -> Self {
        let state = Arc::new(State {
            name: host.name().to_owned(),
            ready: AtomicBool::new(true),
            stopped: AtomicBool::new(false),
            check_delay: Mutex::default(),
            checks: AtomicUsize::new(0),
            answers: AtomicUsize::new(0),
            listeners: Mutex::default(),
            connections: Mutex::default(),
        });
        let backend = Self { host: host.clone(), state };
        for &port in ports {
            backend.serve_tcp(port);
        }
        backend
    }

    /// The certificate that all backends show. It is for `api.lab.test`, and signed by itself.
    pub fn certificate_pem() -> &'static str {
        &TLS.pem
    }

    pub fn name(&self) -> &str {
        &self.state.name
    }

    pub fn serve_tcp(&self, port: u16) {
        self.serve_tcp_on((Ipv6Addr::UNSPECIFIED, port).into());
    }

    pub fn serve_tcp_on(&self, address: SocketAddr) {
        self.serve_as(address, Opening::default());
    }

    /// Serves a port whose connections begin otherwise than with a request.
    pub fn serve_opening(&self, port: u16, opening: Opening) {
        self.serve_as((Ipv6Addr::UNSPECIFIED, port).into(), opening);
    }

    fn serve_as(&self, address: SocketAddr, opening: Opening) {
        let socket = self.bind(Type::STREAM, address);
        socket.listen(4096).expect("listen");
        let listener = TcpListener::from(socket.try_clone().expect("share a socket"));
        let state = Arc::clone(&self.state);
        thread::spawn(move || {
            let _registered = socket;
            while !state.stopped.load(Ordering::SeqCst) {
                let Ok((stream, _)) = listener.accept() else { continue };
                let (state, stream) = (Arc::clone(&state), Arc::new(stream));
                state.connections.lock().expect("connections").push(Arc::downgrade(&stream));
                let small = thread::Builder::new().stack_size(256 << 10);
                small.spawn(move || state.converse(&stream, opening)).expect("start a thread");
            }
        });
    }

    /// Serves UDP on each address of `eth0`.
    pub fn serve_udp(&self, port: u16) {
        self.serve_udp_on(self.host.v4(), port);
        self.serve_udp_on(self.host.v6(), port);
    }

    pub fn serve_udp_on(&self, address: IpAddr, port: u16) {
        let local = SocketAddr::new(address, port);
        let socket = self.bind(Type::DGRAM, local);
        let udp = UdpSocket::from(socket.try_clone().expect("share a socket"));
        let state = Arc::clone(&self.state);
        thread::spawn(move || {
            let _registered = socket;
            while let Ok(Some(peer)) = next_sender(&udp) {
                let _ = udp.send_to(&state.answer(peer, local), peer);
            }
        });
    }

    fn bind(&self, kind: Type, address: SocketAddr) -> Arc<Socket> {
        let open = || {
            let socket = Socket::new(Domain::for_address(address), kind, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            io::Result::Ok(Arc::new(socket))
        };
        let socket = self.host.enter(open).unwrap_or_else(|error| panic!("{address}: {error}"));
        self.state.listeners.lock().expect("listeners").push(Arc::downgrade(&socket));
        socket
    }

    /// Whether the health paths pass. Other requests are served either way.
    pub fn set_ready(&self, ready: bool) {
        self.state.ready.store(ready, Ordering::SeqCst);
    }

    /// Makes the health paths take this long to answer.
    pub fn set_check_delay(&self, delay: Duration) {
        *self.state.check_delay.lock().expect("the delay") = delay;
    }

    /// Answers new connections to `port` with a reset. Open ones live on.
    pub fn refuse(&self, port: u16) {
        self.filter(port, "reject with tcp reset");
    }

    /// Leaves new connections to `port` unanswered. Open ones live on.
    pub fn ignore(&self, port: u16) {
        self.filter(port, "drop");
    }

    /// Undoes [`Self::refuse`] and [`Self::ignore`].
    pub fn accept(&self, port: u16) {
        self.filter(port, "accept");
    }

    fn filter(&self, port: u16, verdict: &str) {
        self.host.nft(&format!(
            "add table inet backend
             add chain inet backend port{port} {{ type filter hook input priority 0; }}
             flush chain inet backend port{port}
             add rule inet backend port{port} tcp dport {port} tcp flags == syn {verdict}"
        ));
    }

    /// Requests for the health paths so far.
    pub fn checks(&self) -> usize {
        self.state.checks.load(Ordering::SeqCst)
    }

    /// [`crate::Answer`]s given so far.
    pub fn answers(&self) -> usize {
        self.state.answers.load(Ordering::SeqCst)
    }

    /// Connections open now, those of checks included.
    pub fn open_connections(&self) -> usize {
        let mut connections = self.state.connections.lock().expect("connections");
        connections.retain(|connection| connection.strong_count() > 0);
        connections.len()
    }

    /// Repeats an answer unasked, on the connection that got it.
    pub(crate) fn repeat(&self, answer: &Answer) -> io::Result<()> {
        let ends = |socket: &TcpStream| {
            Some((canonical(socket.peer_addr().ok()?), canonical(socket.local_addr().ok()?)))
        };
        let connections = self.state.connections.lock().expect("connections");
        let mut sockets = connections.iter().filter_map(Weak::upgrade);
        let socket = sockets.find(|socket| ends(socket) == Some((answer.peer, answer.local)));
        let socket = socket.ok_or(io::ErrorKind::NotConnected)?;
        http::write(&mut &*socket, "HTTP/1.1 200 OK", &self.state.answer(answer.peer, answer.local))
    }

    /// Sends a FIN on every open connection.
    pub fn close_connections(&self) {
        let connections = self.state.connections.lock().expect("connections");
        for connection in connections.iter().filter_map(Weak::upgrade) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        let listeners = self.state.listeners.lock().expect("listeners");
        for listener in listeners.iter().filter_map(Weak::upgrade) {
            let _ = listener.shutdown(Shutdown::Both);
        }
        self.close_connections();
    }
}

/// `None` once the socket has been shut down.
fn next_sender(socket: &UdpSocket) -> io::Result<Option<SocketAddr>> {
    let (_, sender) = SockRef::from(socket).recv_from(&mut [std::mem::MaybeUninit::uninit()])?;
    Ok(sender.as_socket())
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl State {
    fn answer(&self, peer: SocketAddr, local: SocketAddr) -> Vec<u8> {
        self.answers.fetch_add(1, Ordering::SeqCst);
        format!("{} {} {}\n", self.name, canonical(peer), canonical(local)).into_bytes()
    }

    fn converse(&self, mut socket: &TcpStream, opening: Opening) -> io::Result<()> {
        const TLS_HANDSHAKE: u8 = 0x16;
        let (mut peer, mut local) = (socket.peer_addr()?, socket.local_addr()?);
        socket.set_nodelay(true)?;
        if opening.speaks_first {
            http::write(&mut socket, "HTTP/1.1 200 OK", &self.answer(peer, local))?;
        }
        if opening.needs_header {
            (peer, local) = proxy_header::read(socket)?.unwrap_or((peer, local));
        }
        let mut first = [0];
        socket.peek(&mut first)?;
        let stream: Box<dyn Stream> = if first == [TLS_HANDSHAKE] {
            let session = rustls::ServerConnection::new(Arc::clone(&TLS.server));
            Box::new(rustls::StreamOwned::new(session.map_err(io::Error::other)?, socket))
        } else {
            Box::new(socket)
        };
        let mut stream = BufReader::new(stream);
        loop {
            let request = http::read(&mut stream)?;
            let path = request.second_word();
            let (status, body) = match path {
                "/readyz" | "/healthz" | "/healthz/ready" => self.health(),
                "/echo" => ("200 OK", request.body.clone()),
                _ => match path.strip_prefix("/bytes/").and_then(|count| count.parse().ok()) {
                    Some(count) => ("200 OK", http::pattern(count)),
                    None => ("200 OK", self.answer(peer, local)),
                },
            };
            http::write(stream.get_mut(), &format!("HTTP/1.1 {status}"), &body)?;
            if request.wants_close {
                return Ok(());
            }
        }
    }

    fn health(&self) -> (&'static str, Vec<u8>) {
        self.checks.fetch_add(1, Ordering::SeqCst);
        let delay = *self.check_delay.lock().expect("the delay");
        thread::sleep(delay);
        if self.ready.load(Ordering::SeqCst) {
            ("200 OK", b"ok".to_vec())
        } else {
            ("500 Internal Server Error", b"not ready".to_vec())
        }
    }
}
