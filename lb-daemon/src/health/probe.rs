//! One probe of one backend.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::pin;
use std::time::Duration;

use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use nix::errno::Errno;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::state::Finding;
use super::tls;
use lb_config::values::show_duration;
use lb_core::limits::{MAX_CHECK_BYTES, MAX_REPLY_BYTES};
use lb_core::model::{Check, CheckKind};
use lb_core::probe::CheckTarget;

/// Keeps the datapath from balancing a probe whose backend is also a VIP.
const UNBALANCED_MARK: u32 = 0x464c;
/// How long a backend gets to finish a body that we do not need, so that it logs no error.
const COURTESY: Duration = Duration::from_millis(100);

/// `Err` is a shortage on this host, which says nothing about the backend.
pub async fn probe(target: &CheckTarget, settings: &tls::ClientConfigs) -> Result<Finding, String> {
    let check = &*target.check;
    let deadline = Instant::now() + check.timeout;
    let port = target.address.port();
    let stream = match timeout_at(deadline, connect(target.address)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) => return unconnected(target.address, &error),
        Err(_) => return Ok(too_slow("L4TOUT", &format!("no answer on port {port}"), check)),
    };
    let connector = match check.kind {
        CheckKind::Tcp | CheckKind::None => {
            return Ok(Finding::pass("L4OK", format!("port {port} accepts connections")));
        }
        CheckKind::Http => None,
        CheckKind::Tls | CheckKind::Https => {
            Some(settings.for_ca(check.ca_file.as_deref())?.into())
        }
    };
    // Boxed, so that a task at rest, or one that only connects, stays small.
    Ok(Box::pin(converse(stream, connector, target, deadline)).await)
}

async fn converse(
    mut stream: TcpStream,
    connector: Option<tokio_rustls::TlsConnector>,
    target: &CheckTarget,
    deadline: Instant,
) -> Finding {
    let (reader, writer) = stream.split();
    let mut stream = tokio::io::join(reader.take(MAX_CHECK_BYTES as u64), writer);
    let finding = match connector {
        Some(connector) => shake_hands(&mut stream, connector, target, deadline).await,
        None => fetch(&mut stream, target, deadline).await,
    };
    if stream.reader().limit() == 0 && finding.code.ends_with("RSP") {
        let (port, size) = (target.address.port(), MAX_CHECK_BYTES >> 10);
        return Finding::fail(finding.code, format!("port {port} sent {size} KiB and no answer"));
    }
    finding
}

fn too_slow(code: &'static str, what: &str, check: &Check) -> Finding {
    Finding::fail(code, format!("{what} within {}", show_duration(check.timeout)))
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Refused without CAP_NET_ADMIN, and then there is no datapath to avoid.
    let _ = SockRef::from(&socket).set_mark(UNBALANCED_MARK);
    // Closing with a reset leaves no TIME_WAIT entry to hold a port.
    SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    socket.set_nodelay(true)?;
    socket.connect(address).await
}

fn unconnected(address: SocketAddr, error: &io::Error) -> Result<Finding, String> {
    let port = address.port();
    let reason = match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
        Errno::EMFILE | Errno::ENFILE => return Err("this host is out of file descriptors".into()),
        Errno::ENOMEM | Errno::ENOBUFS | Errno::ENOSPC => {
            return Err("this host is out of memory or neighbour entries".into());
        }
        Errno::EADDRNOTAVAIL if lacks_source_address(address) => {
            "this host has no IPv6 address to reach it from".into()
        }
        Errno::EADDRNOTAVAIL | Errno::EADDRINUSE | Errno::EAGAIN => {
            return Err("this host is out of local ports".into());
        }
        Errno::ECONNREFUSED => format!("connection refused on port {port}"),
        Errno::ECONNRESET => format!("connection reset on port {port}"),
        Errno::EHOSTUNREACH => {
            "host unreachable: it is off, or a firewall rejects the check".into()
        }
        Errno::ENETUNREACH => "no route to its network".into(),
        Errno::EPERM | Errno::EACCES => {
            format!("a firewall or SELinux forbids connecting to port {port}")
        }
        _ => format!("cannot connect to port {port}: {error}"),
    };
    Ok(Finding::fail("L4CON", reason))
}

/// IPv6 gives one error for "no port" and "no address". A UDP socket needs no TCP port, and sends nothing.
fn lacks_source_address(address: SocketAddr) -> bool {
    let connected = || UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?.connect(address);
    address.is_ipv6()
        && connected().is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// The value of the Host header.
fn authority(target: &CheckTarget) -> String {
    match (&target.check.host, &target.server_name) {
        (Some(host), _) => host.clone(),
        (None, Some(name)) => format!("{}:{}", name.trim_end_matches('.'), target.address.port()),
        (None, None) => target.address.to_string(),
    }
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connector: tokio_rustls::TlsConnector,
    target: &CheckTarget,
    deadline: Instant,
) -> Finding {
    let host = authority(target).parse::<hyper::http::uri::Authority>().ok();
    let name = host.and_then(|host| {
        ServerName::try_from(host.host().trim_matches(['[', ']']).to_owned()).ok()
    });
    let name = name.unwrap_or_else(|| target.address.ip().into());
    let port = target.address.port();
    match timeout_at(deadline, connector.connect(name, stream)).await {
        Err(_) => too_slow("L6TOUT", &format!("no TLS handshake on port {port}"), &target.check),
        Ok(Err(error)) => {
            Finding::fail("L6RSP", format!("TLS failed on port {port}: {}", tls::explain(&error)))
        }
        Ok(Ok(stream)) if target.check.kind == CheckKind::Https => {
            fetch(stream, target, deadline).await
        }
        Ok(Ok(_)) => Finding::pass("L6OK", format!("port {port} completes a TLS handshake")),
    }
}

pub async fn fetch(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    target: &CheckTarget,
    deadline: Instant,
) -> Finding {
    let path = &target.check.path;
    let request = Request::get(path)
        .header(header::HOST, authority(target))
        .header(header::USER_AGENT, "fairlead")
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new());
    let Ok(request) = request else {
        return Finding::fail("L7RSP", format!("{path} cannot be requested"));
    };
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .max_buf_size(MAX_REPLY_BYTES)
            .title_case_headers(true)
            .ignore_invalid_headers_in_responses(true)
            .handshake(TokioIo::new(stream))
            .await?;
        let mut exchange = pin!(async {
            read_reply(sender.send_request(request).await?, &target.check, deadline).await
        });
        tokio::select! {
            finding = &mut exchange => finding,
            _ = connection => exchange.await,
        }
    };
    match timeout_at(deadline, exchange).await {
        Ok(Ok(finding)) => finding,
        Ok(Err(error)) => Finding::fail("L7RSP", format!("{path} {}", explain(&error))),
        Err(_) => too_slow("L7TOUT", &format!("{path} did not answer"), &target.check),
    }
}

fn explain(error: &hyper::Error) -> String {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    if error.is_parse_too_large() {
        "answered with too many headers".into()
    } else if error.is_parse() {
        "did not answer in HTTP; is the check's type or port wrong?".into()
    } else if let Some(cause) = cause.filter(|cause| cause.kind() == io::ErrorKind::InvalidData) {
        format!("failed: {cause}")
    } else {
        "was cut off: the backend closed the connection".into()
    }
}

async fn read_reply(
    response: hyper::Response<Incoming>,
    check: &Check,
    deadline: Instant,
) -> hyper::Result<Finding> {
    let status = response.status().as_u16();
    let answered = format!("{} answered {status}", check.path);
    let expected =
        check.expect_status.iter().any(|(first, last)| (*first..=*last).contains(&status));
    let finding = match check.expect_body.as_deref().filter(|_| expected) {
        Some(wanted) => match contains(response.into_body(), Some(wanted)).await? {
            true => Finding::pass("L7OK", answered),
            false => Finding::fail("L7RSP", format!("{answered} without \"{wanted}\"")),
        },
        None => {
            let spare = deadline.saturating_duration_since(Instant::now()) / 2;
            let _ = timeout(COURTESY.min(spare), contains(response.into_body(), None)).await;
            if expected {
                Finding::pass("L7OK", answered)
            } else {
                Finding::fail("L7STS", answered)
            }
        }
    };
    Ok(Finding { http_status: Some(status), ..finding })
}

/// Reads until `wanted` is seen, the body ends or the limit is reached.
async fn contains(mut body: Incoming, wanted: Option<&str>) -> hyper::Result<bool> {
    let mut seen = Vec::<u8>::new();
    while seen.len() < MAX_REPLY_BYTES
        && let Some(frame) = body.frame().await
    {
        let searched = seen.len();
        seen.extend(frame?.data_ref().into_iter().flatten().take(MAX_REPLY_BYTES - searched));
        if let Some(wanted) = wanted.map(str::as_bytes)
            && seen[searched.saturating_sub(wanted.len())..]
                .windows(wanted.len().max(1))
                .any(|part| part == wanted)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
