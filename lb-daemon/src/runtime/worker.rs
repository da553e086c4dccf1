//! A tokio runtime on a thread of its own, for work that must not delay the controller.

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Its tasks end when it is dropped.
pub struct Worker {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl Worker {
    /// # Panics
    /// If the host cannot give one thread and two descriptors. Only start-up calls this.
    pub fn start(name: &str) -> Self {
        Self::try_start(name).expect("the host has a thread and descriptors to spare at start")
    }

    pub fn try_start(name: &str) -> std::io::Result<Self> {
        let runtime =
            Builder::new_current_thread().enable_io().enable_time().thread_name(name).build()?;
        let (stop, stopped) = oneshot::channel();
        let worker = Self { runtime: runtime.handle().clone(), _stop: stop };
        let run = move || {
            let _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        };
        std::thread::Builder::new().name(name.into()).spawn(run)?;
        Ok(worker)
    }
}
