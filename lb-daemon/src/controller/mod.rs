//! Owns the daemon's state. Whatever happens marks it stale, and one pass then makes the kernel
//! right: configuration, health, ways and roles give a plan, and the plan is applied.

mod backends;
mod reconcile;
mod requests;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};

use crate::admin;
use crate::command::{Handle, Request};
use crate::daemon::Options;
use crate::dns;
use crate::ha::{DesiredVips, Shutdown, VipManager};
use crate::health::path_probe::Prober;
use crate::health::{Change, Monitor};
use crate::netlink::Network;
use crate::sources::known_names::KnownNames;
use crate::sources::overrides::Overrides;
use crate::sources::resolver::{Resolution, Resolver};
use crate::sync;
use lb_core::backends::{BackendKey, Roster};
use lb_core::desired::gate;
use lb_core::model::Config;
use lb_kernel::{Datapath, Notice};

/// The longest that a starting daemon waits for its first checks before it takes a role.
const FIRST_CHECKS: Duration = Duration::from_secs(6);
/// How often to look for the faults that raise no event.
const AUDIT: Duration = Duration::from_secs(1);

pub struct Controller {
    config: Arc<Config>,
    config_file: PathBuf,
    started: Instant,

    network: Network,
    datapath: Datapath,
    presence: VipManager,
    sync: sync::Service,
    admin: admin::Server,
    dns: dns::Server,
    overrides: Overrides,
    monitor: Monitor,
    resolver: Resolver,
    names: KnownNames,
    prober: Prober,
    inbox: Inbox,

    roster: Roster,
    /// What the monitor was last told of each member.
    watched: HashMap<u64, backends::Watch>,
    /// The backends whose flows the datapath is ending.
    cut: HashSet<BackendKey>,
    /// The roster must be listed anew.
    relist: bool,
    /// When the next pass is due even if nothing happens.
    next_pass: Instant,
    next_audit: Instant,
    waiting: bool,
    problems: Vec<String>,
}

struct Inbox {
    requests: mpsc::Receiver<Request>,
    checks: mpsc::UnboundedReceiver<Change>,
    names: mpsc::UnboundedReceiver<Resolution>,
    notices: mpsc::Receiver<Notice>,
    synced: watch::Receiver<bool>,
}

/// What woke the controller.
pub enum Wake {
    Request(Request),
    Check(Change),
    Name(Resolution),
    Notice(Notice),
    Stale,
    Timer,
}

impl Controller {
    /// Adopts or makes the datapath and attaches it. On failure, what an earlier daemon left is
    /// still forwarding, and nothing else is left.
    pub async fn start(options: &Options, config: Config) -> Result<Self> {
        let config = Arc::new(config);
        let (handle, requests) = Handle::channel();
        let mut network = Network::start().await?;
        let mut datapath = Datapath::open(&options.pin_dir, config.max_flows, &network.host)?;
        let parts = (|| {
            check_fit(&config, &datapath, &network)?;
            let admin = admin::Server::start(&options.socket, handle)?;
            let overrides = Overrides::open(&options.state_dir)?;
            let presence = VipManager::start()?;
            let sync = sync::Service::start(datapath.table.clone(), presence.held());
            let notices = datapath.start_keeper(Box::new(sync.feed()))?;
            anyhow::Ok((
                admin,
                overrides,
                presence,
                sync,
                notices,
                Prober::open(lb_kernel::random())?,
                dns::Server::start()?,
            ))
        })();
        let (admin, overrides, presence, sync, notices, prober, dns) = match parts {
            Ok(parts) => parts,
            Err(error) => {
                if !datapath.was_adopted() {
                    let _ = remove(datapath, &mut network).await;
                }
                return Err(error);
            }
        };
        // A role that a restart left in place must be resumed before its peers give up on it.
        presence.update(DesiredVips {
            config: config.clone(),
            withdrawn: Default::default(),
            fault: None,
            waiting: true,
            draining_nat_sources: Vec::new(),
        });
        let ((monitor, checks), (resolver, names)) = (Monitor::start(), Resolver::start());
        let mut controller = Self {
            config,
            config_file: std::path::absolute(&options.config)
                .unwrap_or_else(|_| options.config.clone()),
            started: Instant::now(),
            inbox: Inbox { requests, checks, names, notices, synced: sync.ready() },
            network,
            datapath,
            presence,
            sync,
            admin,
            dns,
            overrides,
            monitor,
            resolver,
            names: KnownNames::open(&options.state_dir),
            prober,
            roster: Roster::default(),
            watched: HashMap::new(),
            cut: HashSet::new(),
            relist: true,
            next_pass: Instant::now(),
            next_audit: Instant::now() + AUDIT,
            waiting: true,
            problems: Vec::new(),
        };
        match controller.take_over().await {
            Ok(()) => Ok(controller),
            Err(error) => {
                let leave = if controller.datapath.was_adopted() {
                    Shutdown::Restart
                } else {
                    Shutdown::Stop
                };
                let _ = controller.stop(leave).await;
                Err(error)
            }
        }
    }

    async fn take_over(&mut self) -> Result<()> {
        let admin = self.admin.prepare(&self.config).await?;
        self.admin.commit(admin);
        self.dns.commit(self.dns.prepare(&self.config).await?);
        let sync = self.sync.prepare(&self.config).await.context("cannot start sync")?;
        for (name, addresses) in self.names.load() {
            self.roster.remember(&name, addresses);
        }
        if self.datapath.was_adopted() {
            tracing::info!("adopting the flows and health that the last daemon left");
            self.adopt();
        }
        if let Some(warning) = self.datapath.size_warning(self.config.max_flows) {
            tracing::warn!("{warning}");
        }
        if let Some(failure) = self.program_kernel().await.into_iter().next() {
            return Err(failure);
        }
        self.commit_sync(sync);
        Ok(())
    }

    fn commit_sync(&mut self, prepared: sync::Prepared) {
        if let Some(shortest) =
            self.config.services.iter().map(|service| service.idle_timeout).min()
        {
            self.sync.set_idle_timeout(shortest);
        }
        self.sync.commit(prepared);
    }

    /// Waits for something to do. It loses nothing when it is cancelled.
    pub async fn wait(&mut self) -> Wake {
        let due = self.next_pass.min(self.next_audit);
        let deadline = self.prober.deadline(Instant::now()).map_or(due, |probe| probe.min(due));
        let inbox = &mut self.inbox;
        tokio::select! {
            Some(request) = inbox.requests.recv() => Wake::Request(request),
            Some(change) = inbox.checks.recv() => Wake::Check(change),
            Some(resolution) = inbox.names.recv() => Wake::Name(resolution),
            Some(notice) = inbox.notices.recv() => Wake::Notice(notice),
            Ok(()) = inbox.synced.changed() => Wake::Stale,
            () = self.datapath.table.needs_ways.notified() => Wake::Stale,
            () = self.network.changed() => Wake::Stale,
            () = tokio::time::sleep_until(deadline.into()) => Wake::Timer,
        }
    }

    pub async fn handle(&mut self, wake: Wake) {
        let mut stale = match wake {
            Wake::Request(request) => return self.answer(request).await,
            Wake::Check(change) => self.check_changed(&change),
            Wake::Name(resolution) => self.name_resolved(resolution),
            Wake::Notice(notice) => self.noticed(notice),
            Wake::Stale => true,
            Wake::Timer => self.send_probes() | self.audit(),
        };
        // One pass serves a whole burst.
        while let Ok(change) = self.inbox.checks.try_recv() {
            stale |= self.check_changed(&change);
        }
        while let Ok(resolution) = self.inbox.names.try_recv() {
            stale |= self.name_resolved(resolution);
        }
        while let Ok(notice) = self.inbox.notices.try_recv() {
            stale |= self.noticed(notice);
        }
        if stale || Instant::now() >= self.next_pass {
            self.reconcile().await;
        }
    }

    /// Returns whether a pass is needed.
    fn audit(&mut self) -> bool {
        if Instant::now() < self.next_audit {
            return false;
        }
        self.next_audit = Instant::now() + AUDIT;
        self.names.save();
        self.admin.repair();
        self.datapath.audit() | self.network.is_cut_off()
    }

    pub async fn stop(mut self, leave: Shutdown) -> Result<()> {
        self.presence.stop(leave).await;
        self.datapath.stop_keeper();
        self.sync.stop().await;
        match leave {
            Shutdown::Stop => remove(self.datapath, &mut self.network).await,
            Shutdown::Restart => self.datapath.bequeath(),
        }
    }
}

async fn remove(datapath: Datapath, network: &mut Network) -> Result<()> {
    network.invalidate();
    let _ = network.read_host().await;
    datapath.remove(&network.host, &network.handle).await
}

/// Refuses a configuration that is valid, but not for this host.
fn check_fit(config: &Config, datapath: &Datapath, network: &Network) -> Result<()> {
    datapath.check_interfaces(config, &network.host)?;
    gate::refuse_backends_as_vips(config, &network.host)
}
