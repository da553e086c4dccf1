//! A child process that makes the VRRP addresses expire if the daemon dies or hangs.
//!
//! The kernel can do that alone, but only for a lifetime that is renewed several times a second, and
//! every renewal is an event that NetworkManager and its like wake up for.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::reconcile::VRRP_LIFETIME;
use crate::netlink::{Connection, HostChange, query};

/// Two missed beats.
const SILENCE: Duration = Duration::from_millis(500);
const RESPAWN: Duration = Duration::from_secs(10);

/// The daemon's side. Dropping it leaves the process to act, as a crash does.
#[derive(Default)]
pub struct Guard {
    running: Option<(Child, UnixStream)>,
    spawned: Option<Instant>,
    told: Option<Instant>,
    answered: Option<Instant>,
}

impl Guard {
    /// Tells it that the daemon lives. Returns whether it can be relied on.
    pub fn beat(&mut self) -> bool {
        if self.running.is_none() && self.spawned.is_none_or(|at| at.elapsed() >= RESPAWN) {
            self.spawned = Some(Instant::now());
            let warn = |error: &_| tracing::warn!("cannot start the VIP guard: {error}");
            self.running = can_outlive_daemon().then(|| spawn().inspect_err(warn).ok()).flatten();
        }
        let Some((_, stream)) = &mut self.running else { return false };
        match stream.read(&mut [0; 64]) {
            Ok(1..) => self.answered = Some(Instant::now()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => {
                tracing::warn!("the VIP guard has ended, and will be started again");
                self.dismiss();
                return false;
            }
        }
        self.keep_awake();
        self.answered.is_some_and(|at| at.elapsed() < 4 * SILENCE)
    }

    /// Comes before each write of a lease, as the process acts only once for each silence.
    pub fn keep_awake(&mut self) {
        if let Some((_, stream)) = &mut self.running
            && self.told.is_none_or(|at| at.elapsed() >= SILENCE / 5)
        {
            let _ = stream.write(&[0]);
            self.told = Some(Instant::now());
        }
    }

    /// Ends it, so that it does nothing more.
    pub fn dismiss(&mut self) {
        self.answered = None;
        if let Some((mut child, _stream)) = self.running.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// A container's processes all die when its first does, which is the daemon or waits for it. Only
/// systemd as the first goes on.
fn can_outlive_daemon() -> bool {
    const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == FIRST_PID_NAMESPACE)
        || std::env::var_os("INVOCATION_ID").is_some()
}

fn spawn() -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // This path holds even when an upgrade has replaced the file. A terminal's signals go to a group.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fairlead").arg("vip-guard").process_group(0);
    Ok((command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?, ours))
}

/// The process's side. With no daemon on its standard input it acts at once.
pub fn run() -> Result<()> {
    let _ = nix::sys::prctl::set_name(c"vip-guard");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut patience = Some(SILENCE);
    loop {
        match daemon.set_read_timeout(patience).and_then(|()| daemon.read(&mut [0; 64])) {
            Ok(1..) => {
                let _ = daemon.write(&[0]);
                patience = Some(SILENCE);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                runtime.block_on(shorten_leases())?;
                patience = None;
            }
            Ok(0) | Err(_) => return runtime.block_on(shorten_leases()),
        }
    }
}

/// They are not removed, so that a daemon which comes back at once goes on as the master.
async fn shorten_leases() -> Result<()> {
    let handle = Connection::default().handle()?;
    let host = query::interfaces(&handle).await?;
    for address in host.ours.iter().filter(|it| it.lifetime > Some(VRRP_LIFETIME)) {
        let (link, net, peer, lifetime) = (address.link, address.net, address.peer, VRRP_LIFETIME);
        let renewal = HostChange::RenewAddress { link, net, peer, lifetime: Some(lifetime) };
        let route = HostChange::leased_local_route(link, net.addr(), None, lifetime);
        // The address is last, as its event tells a daemon that lives to renew both.
        for change in route.into_iter().chain([renewal]) {
            // One may have gone meanwhile, and the others must still be done.
            let _ = change.send(&handle).await;
        }
    }
    Ok(())
}
