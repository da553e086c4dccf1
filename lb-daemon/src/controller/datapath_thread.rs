//! The thread that loads and attaches the programs, and puts back whatever is removed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lb_core::model::Config;
use lb_core::topology::{Host, Link};
use lb_kernel::{Attachments, Datapath, PreparedPrograms};
use tokio::sync::{mpsc, oneshot, watch};

use crate::ha::Shutdown;
use crate::netlink::Connection;
use crate::runtime::worker::Worker;

/// How often to look for the faults that raise no event.
const AUDIT: Duration = Duration::from_secs(1);

pub struct DatapathThread {
    commands: mpsc::UnboundedSender<Command>,
    _worker: Worker,
}

enum Command {
    HostChanged(Arc<Host>),
    LinkChanged(u32, Option<Link>),
    HooksSuspect,
    Step(Step, oneshot::Sender<Result<()>>),
}

enum Step {
    Prepare(Arc<Config>),
    Commit,
    Stop(Shutdown),
}

struct Task {
    datapath: Datapath,
    host: Arc<Host>,
    netlink: Connection,
    /// `None` until the first commit.
    config: Option<Arc<Config>>,
    prepared: Option<(PreparedPrograms, Arc<Config>)>,
    suspect: bool,
    attachments: watch::Sender<Attachments>,
}

impl DatapathThread {
    pub fn start(datapath: Datapath, host: Arc<Host>) -> (Self, watch::Receiver<Attachments>) {
        let ((commands, inbox), (attachments, outbox)) =
            (mpsc::unbounded_channel(), watch::channel(Attachments::default()));
        let netlink = Connection::default();
        let task = Task {
            datapath,
            host,
            netlink,
            config: None,
            prepared: None,
            suspect: false,
            attachments,
        };
        let worker = Worker::start("datapath");
        worker.runtime.spawn(task.run(inbox));
        (Self { commands, _worker: worker }, outbox)
    }

    pub fn host_changed(&self, host: Arc<Host>) {
        let _ = self.commands.send(Command::HostChanged(host));
    }

    pub fn link_changed(&self, ifindex: u32, link: Option<Link>) {
        let _ = self.commands.send(Command::LinkChanged(ifindex, link));
    }

    pub fn hooks_suspect(&self) {
        let _ = self.commands.send(Command::HooksSuspect);
    }

    /// On success, [`Self::commit`] or [`Self::stop`] must follow.
    pub fn prepare(&self, config: Arc<Config>) -> impl Future<Output = Result<()>> + use<> {
        self.step(Step::Prepare(config))
    }

    /// What it cannot attach shows in the attachments, and is tried again.
    pub fn commit(&self) -> impl Future<Output = Result<()>> + use<> {
        self.step(Step::Commit)
    }

    pub fn stop(&self, shutdown: Shutdown) -> impl Future<Output = Result<()>> + use<> {
        self.step(Step::Stop(shutdown))
    }

    fn step(&self, step: Step) -> impl Future<Output = Result<()>> + use<> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.commands.send(Command::Step(step, reply));
        async { outcome.await.context("the datapath's thread has ended")? }
    }
}

impl Task {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            match tokio::time::timeout(AUDIT, commands.recv()).await {
                Ok(None) => return,
                Ok(Some(Command::HostChanged(host))) => {
                    self.datapath.host_changed(&host);
                    self.host = host;
                }
                Ok(Some(Command::LinkChanged(index, link))) => {
                    self.datapath.link_changed(index, link)
                }
                Ok(Some(Command::HooksSuspect)) => self.suspect = true,
                Ok(Some(Command::Step(step, reply))) => drop(reply.send(self.step(step).await)),
                Err(_elapsed) => {}
            }
            if commands.is_empty() {
                self.repair().await;
            }
        }
    }

    async fn step(&mut self, step: Step) -> Result<()> {
        let (handle, host) = (self.netlink.handle(), &self.host);
        match step {
            Step::Prepare(config) => {
                self.prepared =
                    Some((self.datapath.prepare(&config, host, &handle?).await?, config));
            }
            Step::Commit => {
                if self.config.is_none() {
                    self.datapath.commit_layout()?;
                }
                let Some((prepared, config)) = self.prepared.take() else {
                    bail!("nothing is prepared")
                };
                // From here, a repair finishes whatever this cannot.
                let config = self.config.insert(config);
                self.attachments
                    .send_replace(self.datapath.commit(prepared, config, host, &handle?).await);
            }
            Step::Stop(shutdown) => {
                if let (Some((prepared, _)), Ok(handle)) = (self.prepared.take(), &handle) {
                    self.datapath.abandon(prepared, handle).await;
                }
                match (shutdown, self.config.take()) {
                    (Shutdown::Stop, _) => self.datapath.remove(&handle?).await?,
                    (Shutdown::Restart, Some(_)) => self.datapath.persist_pins()?,
                    // The pins are still the last daemon's.
                    (Shutdown::Restart, None) => {}
                }
            }
        }
        Ok(())
    }

    async fn repair(&mut self) {
        let Some(config) = self.config.as_ref().filter(|_| self.prepared.is_none()) else { return };
        let Ok(handle) = self.netlink.handle() else { return };
        let suspect = std::mem::take(&mut self.suspect);
        let attachments = self.datapath.repair(config, &self.host, &handle, suspect).await;
        if attachments != *self.attachments.borrow() {
            self.attachments.send_replace(attachments);
        }
    }
}
