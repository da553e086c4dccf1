//! Starts the daemon, and runs it until a signal ends it.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use sd_notify::NotifyState;
use socket2::{Domain, Socket, Type};
use tokio::signal::unix::{SignalKind, signal};

use crate::controller::Controller;
use crate::ha::Shutdown;
use crate::runtime::DaemonPaths;

pub fn run(paths: DaemonPaths) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2)
        .build()?;
    let result = runtime.block_on(serve(&paths));
    runtime.shutdown_background();
    result
}

async fn serve(paths: &DaemonPaths) -> Result<()> {
    // From here a signal waits its turn, so none leaves a start half done.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut restart = signal(SignalKind::user_defined2())?;

    let loaded = lb_config::load(&paths.config)?;
    for warning in &loaded.warnings {
        tracing::warn!("{}", warning.to_string().trim_start_matches("warning: "));
    }
    let _only_one = claim_namespace()?;
    let mut controller = Controller::start(paths, loaded.config).await?;
    tracing::info!("fairlead {} is running", env!("CARGO_PKG_VERSION"));
    notify(&[NotifyState::Ready]);
    // On the controller's thread, so that it falls silent if that is stuck.
    tokio::spawn(feed_watchdog());

    let shutdown = loop {
        tokio::select! {
            _ = terminate.recv() => break Shutdown::Stop,
            _ = interrupt.recv() => break Shutdown::Stop,
            _ = restart.recv() => break Shutdown::Restart,
            _ = hangup.recv() => {
                if let Ok(now) = NotifyState::monotonic_usec_now() {
                    notify(&[NotifyState::Reloading, now]);
                }
                // It has logged the outcome.
                let _ = controller.reload().await;
                notify(&[NotifyState::Ready]);
            }
            change = controller.next_change() => controller.carry_out(change).await,
        }
    };
    notify(&[NotifyState::Stopping]);
    match shutdown {
        Shutdown::Stop => tracing::info!("stopping"),
        Shutdown::Restart => {
            tracing::info!("exiting, and leaving forwarding in place for the next daemon")
        }
    }
    controller.stop(shutdown).await
}

async fn feed_watchdog() {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 3).await;
    }
}

/// Without systemd there is nobody to tell.
fn notify(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}

/// Two daemons in one network namespace would fight over `lo` and the VIPs. A bound port is a lock
/// that is one for each namespace, that only root can take, and that dies with its holder. It never
/// listens, and IANA has not assigned it.
fn claim_namespace() -> Result<Socket> {
    const PORT: u16 = 4;
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    match socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)).into()) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            bail!(
                "another daemon is already running in this network namespace (it holds TCP port {PORT} as a lock)"
            )
        }
        // Without the privilege, the locks on the pins and the XDP hook remain.
        _ => Ok(socket),
    }
}
