//! Sockets, and the limits on their connections.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::AbortHandle;

use super::access::Client;
use super::{Role, Shared, routes};
use lb_core::limits::{MAX_HTTP_CONNECTIONS, MAX_REQUEST_BYTES};

/// For a request's head, and again for its body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// For a whole exchange, a client that reads slowly included.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(120);
const BACKLOG: i32 = 256;
/// The pause when `accept` fails, as it does without a free descriptor.
const RETRY: Duration = Duration::from_millis(100);

pub fn bind_unix(path: &Path) -> anyhow::Result<UnixListener> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    let address = SockAddr::unix(path)?;
    let new_socket = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(
            existing.file_type().is_socket(),
            "it exists and is not a socket; pass another --socket"
        );
        match new_socket()?.connect(&address).map_err(|error| error.kind()) {
            Err(io::ErrorKind::ConnectionRefused) => fs::remove_file(path)?,
            Err(io::ErrorKind::PermissionDenied) => {
                bail!("it belongs to another user; run this as root")
            }
            _ => bail!("another daemon is running there; stop it, or pass another --socket"),
        }
    }
    let socket = new_socket()?;
    socket.bind(&address)?;
    // No one can connect before `listen`, so the umask opens no gap.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    Ok(UnixListener::from_std(socket.into())?)
}

pub fn bind_tcp(address: SocketAddr, role: Role) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
        Err(error)
            if address.is_ipv6()
                && error.raw_os_error() == Some(libc::EAFNOSUPPORT)
                && role != Role::Http =>
        {
            return bind_tcp((Ipv4Addr::UNSPECIFIED, address.port()).into(), role);
        }
        other => other?,
    };
    socket.set_reuse_address(true)?;
    // The address may be a VIP that another balancer holds for now.
    socket.set_freebind_v4(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub async fn serve_unix(listener: UnixListener, shared: Arc<Shared>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(serve(stream, Client::Root, Role::Http, shared.clone())))
            }
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
}

pub async fn serve_tcp(listener: TcpListener, role: Role, shared: Arc<Shared>) {
    let mut open: VecDeque<(IpAddr, AbortHandle)> = VecDeque::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        open.retain(|(_, task)| !task.is_finished());
        if open.len() >= MAX_HTTP_CONNECTIONS {
            // The greediest client loses its oldest connection, so holding them open locks no one out.
            let held = |client: IpAddr| open.iter().filter(|(other, _)| *other == client).count();
            let oldest = (0..open.len()).rev().max_by_key(|index| held(open[*index].0));
            oldest.and_then(|index| open.remove(index)).inspect(|(_, task)| task.abort());
        }
        let client = peer.ip().to_canonical();
        open.push_back((
            client,
            tokio::spawn(serve(stream, Client::Network(client), role, shared.clone()))
                .abort_handle(),
        ));
    }
}

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    client: Client,
    role: Role,
    shared: Arc<Shared>,
) {
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(routes::answer(&shared, client, role, request).await)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_buf_size(MAX_REQUEST_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    // A client that breaks off or runs out of time has only itself to tell.
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}
