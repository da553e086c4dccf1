//! A netlink socket for requests, which is replaced when it fails.

use std::io;

use rtnetlink::Handle;
use tokio::task::JoinHandle;

/// The task serves the handle, and ends at its socket's first error.
#[derive(Default)]
pub struct Connection(Option<(Handle, JoinHandle<()>)>);

impl Connection {
    pub fn handle(&mut self) -> io::Result<Handle> {
        if let Some((handle, _)) = self.0.as_ref().filter(|_| self.check().is_ok()) {
            return Ok(handle.clone());
        }
        // Strict checking makes the kernel filter dumps, and the host may hold a full BGP table.
        let (connection, handle, _) =
            rtnetlink::new_connection_with_strict_check().map_err(|error| {
                io::Error::new(error.kind(), format!("cannot open a netlink socket: {error}"))
            })?;
        self.0 = Some((handle.clone(), tokio::spawn(connection)));
        Ok(handle)
    }

    /// An answer that a failed socket cut short looks like a complete one, so check after each.
    pub fn check(&self) -> io::Result<()> {
        let is_alive = self.0.as_ref().is_some_and(|(_, task)| !task.is_finished());
        if is_alive { Ok(()) } else { Err(io::Error::other("the netlink socket failed")) }
    }
}
