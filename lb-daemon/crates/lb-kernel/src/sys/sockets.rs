//! Descriptors that come from another process, and the state of a socket's queue.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

/// The descriptors of the next message, which has one byte.
pub fn receive_descriptors(socket: BorrowedFd<'_>) -> io::Result<Vec<OwnedFd>> {
    // `SCM_MAX_FD`.
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 253]));
    let mut data = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), flags)?;
    let numbers = message.cmsgs()?.flat_map(|part| match part {
        ControlMessageOwned::ScmRights(numbers) => numbers,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just made each descriptor, and nothing else knows its number.
    Ok(numbers.map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect())
}

/// The descriptor that systemd has kept for this service under `name`. Only the first call gets it.
pub fn stored_descriptor(name: &str) -> Option<OwnedFd> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    let (number, _) = sd_notify::listen_fds_with_names().ok()?.find(|(_, it)| it == name)?;
    // SAFETY: systemd passed it open, no other code takes such descriptors, and this does so once.
    (!IS_TAKEN.swap(true, Ordering::Relaxed)).then(|| unsafe { OwnedFd::from_raw_fd(number) })
}

/// How much of what was written to a TCP socket its peer has yet to acknowledge.
pub fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(count as usize) }
}
