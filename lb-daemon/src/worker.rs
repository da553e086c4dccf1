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
        let runtime =
            Builder::new_current_thread().enable_io().enable_time().thread_name(name).build();
        let runtime = runtime.expect("the host has a descriptor to spare at start");
        let (stop, stopped) = oneshot::channel();
        let worker = Self { runtime: runtime.handle().clone(), _stop: stop };
        let run = move || {
            let _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        };
        std::thread::Builder::new()
            .name(name.into())
            .spawn(run)
            .expect("the host has a thread to spare at start");
        worker
    }
}
