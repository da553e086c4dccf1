//! One probe of one backend.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use nix::errno::Errno;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::sockets::{self, SpareSockets};
use super::state::Finding;
use super::{http, text, tls};
use lb_common::TCP;
use lb_common::address::Tuple;
use lb_common::proxy_header::ProxyHeader;
use lb_config::values::show_duration;
use lb_core::limits::MAX_CHECK_BYTES;
use lb_core::model::{Check, CheckKind, SendProxy, Sni};
use lb_core::probe::CheckTarget;

/// `Err` is a shortage on this host, which says nothing about the backend.
pub async fn probe(
    target: &CheckTarget,
    settings: &tls::ClientConfigs,
    spare: &SpareSockets,
) -> Result<Finding, String> {
    let check = &*target.check;
    let deadline = Instant::now() + check.timeout;
    let only_connects =
        check.kind == CheckKind::None || is_met_by_handshake(check) && target.send_proxy.is_none();
    if !only_connects {
        // Boxed, so that a task at rest, or one that only connects, stays small.
        return Box::pin(connect_and_converse(target, settings, deadline)).await;
    }
    match sockets::connect_and_reset(target.address, spare, deadline).await {
        Ok(()) => Ok(accepts(target)),
        Err(error) => unconnected(target, &error),
    }
}

fn is_met_by_handshake(check: &Check) -> bool {
    check.kind == CheckKind::Tcp && !text::is_wanted(check)
}

fn accepts(target: &CheckTarget) -> Finding {
    Finding::pass("L4OK", format!("port {} accepts connections", target.address.port()))
}

async fn send_header(stream: &mut TcpStream, version: SendProxy) -> io::Result<()> {
    let ends = Tuple::new(TCP, stream.local_addr()?, stream.peer_addr()?);
    stream.write_all(ProxyHeader::for_check(version.into(), &ends).as_bytes()).await
}

async fn connect_and_converse(
    target: &CheckTarget,
    settings: &tls::ClientConfigs,
    deadline: Instant,
) -> Result<Finding, String> {
    let check = &*target.check;
    let mut connected = sockets::connect(target.address, deadline).await;
    if let Some(fallback) = target.fallback
        && connected.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        let address = SocketAddr::new(fallback, target.address.port());
        connected = sockets::connect(address, deadline).await.or(connected);
    }
    let mut stream = match connected {
        Ok(stream) => stream,
        Err(error) => return unconnected(target, &error),
    };
    if let Some(version) = target.send_proxy {
        // If the backend has closed already, the rest of the check says so.
        let _ = send_header(&mut stream, version).await;
        if is_met_by_handshake(check) {
            return Ok(accepts(target));
        }
    }
    let connector = match check.kind {
        CheckKind::Tcp | CheckKind::None | CheckKind::Http => None,
        CheckKind::Tls | CheckKind::Https => {
            let mut config = settings.for_ca(check.ca_file.as_deref())?;
            if check.sni == Some(Sni::Off) {
                Arc::make_mut(&mut config).enable_sni = false;
            }
            Some(config.into())
        }
    };
    let mut finding = converse(stream, connector, target, deadline).await;
    // A server that does not expect the header takes it for a bad request.
    let is_misread = finding.http_status.map_or(finding.code.ends_with("RSP"), |it| it == 400);
    if target.send_proxy.is_some() && !finding.passed && is_misread {
        finding.reason += " (does it expect the PROXY header?)";
    }
    Ok(finding)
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
        None if target.check.kind == CheckKind::Http => {
            http::fetch(&mut stream, target, deadline).await
        }
        None => text::exchange(&mut stream, target, deadline).await,
    };
    if stream.reader().limit() == 0 && finding.code.ends_with("RSP") {
        let (port, size) = (target.address.port(), MAX_CHECK_BYTES >> 10);
        return Finding::fail(finding.code, format!("port {port} sent {size} KiB and no answer"));
    }
    finding
}

pub(super) fn too_slow(code: &'static str, what: &str, check: &Check) -> Finding {
    Finding::fail(code, format!("{what} within {}", show_duration(check.timeout)))
}

fn unconnected(target: &CheckTarget, error: &io::Error) -> Result<Finding, String> {
    let (address, port) = (target.address, target.address.port());
    if error.kind() == io::ErrorKind::TimedOut && error.raw_os_error().is_none() {
        return Ok(too_slow("L4TOUT", &format!("no answer on port {port}"), &target.check));
    }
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
        Errno::ECONNREFUSED => match target.fallback {
            Some(other) => format!("connection refused on port {port}, and none made at {other}"),
            None => format!("connection refused on port {port}"),
        },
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

/// What SNI carries, and what a verified certificate must name.
fn server_name(target: &CheckTarget) -> ServerName<'static> {
    let name = match &target.check.sni {
        Some(Sni::Name(name)) => Some(name.clone()),
        Some(Sni::Off) | None => {
            let host = http::authority(target).parse::<hyper::http::uri::Authority>().ok();
            host.map(|host| host.host().trim_matches(['[', ']']).to_owned())
        }
    };
    name.and_then(|name| name.try_into().ok()).unwrap_or_else(|| target.address.ip().into())
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connector: tokio_rustls::TlsConnector,
    target: &CheckTarget,
    deadline: Instant,
) -> Finding {
    let port = target.address.port();
    match timeout_at(deadline, connector.connect(server_name(target), stream)).await {
        Err(_) => too_slow("L6TOUT", &format!("no TLS handshake on port {port}"), &target.check),
        Ok(Err(error)) => {
            Finding::fail("L6RSP", format!("TLS failed on port {port}: {}", tls::explain(&error)))
        }
        Ok(Ok(stream)) if target.check.kind == CheckKind::Https => {
            http::fetch(stream, target, deadline).await
        }
        Ok(Ok(stream)) if text::is_wanted(&target.check) => {
            text::exchange(stream, target, deadline).await
        }
        Ok(Ok(_)) => Finding::pass("L6OK", format!("port {port} completes a TLS handshake")),
    }
}
