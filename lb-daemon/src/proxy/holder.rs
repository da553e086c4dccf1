//! Keeps the proxy's bundle of sockets open while no daemon runs.
//!
//! systemd kills what a daemon leaves behind, and has a store for descriptors. Anywhere else, a
//! child process waits for the next daemon.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use sd_notify::NotifyState;

use super::handover::send_descriptors;

const STORED_NAME: &str = "proxy";
/// Then the connections are reset, so that their clients stop waiting.
const HOLD_TIME: Duration = Duration::from_secs(60);

/// Where the child process listens.
pub fn path_beside(admin_socket: &Path) -> PathBuf {
    admin_socket.with_extension("held")
}

pub fn leave(bundle: OwnedFd, path: &Path) -> io::Result<()> {
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        let states = [NotifyState::FdStore, NotifyState::FdName(STORED_NAME)];
        return sd_notify::notify_with_fds(&states, &[bundle.as_fd()]);
    }
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    // This path holds even when an upgrade has replaced the file. A terminal's signals go to a group.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fairlead").arg("proxy-holder").process_group(0);
    command.stdin(OwnedFd::from(listener)).stdout(bundle).stderr(Stdio::null()).spawn().map(drop)
}

/// What the last daemon left, if anything.
pub fn take(path: &Path) -> Option<OwnedFd> {
    if let Some(bundle) = lb_kernel::stored_descriptor(STORED_NAME) {
        let _ = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(STORED_NAME)]);
        return Some(bundle);
    }
    let holder = UnixStream::connect(path);
    let _ = fs::remove_file(path);
    let holder = holder.ok().filter(is_same_user)?;
    holder.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    lb_kernel::receive_descriptors(holder.as_fd()).ok()?.pop()
}

fn is_same_user(peer: &UnixStream) -> bool {
    getsockopt(peer, sockopt::PeerCredentials)
        .is_ok_and(|it| it.uid() == nix::unistd::geteuid().as_raw())
}

/// The child process. Its standard input is the listener, and its standard output is the bundle.
pub fn run() -> Result<()> {
    let _ = nix::sys::prctl::set_name(c"proxy-holder");
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let deadline = Instant::now() + HOLD_TIME;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let mut polled = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        if poll(&mut polled, PollTimeout::try_from(left)?) == Ok(1) {
            let (daemon, _) = listener.accept()?;
            if is_same_user(&daemon) {
                return Ok(send_descriptors(daemon.as_fd(), &[io::stdout().as_fd()])?);
            }
        }
    }
    Ok(())
}
