//! The receiver, which prepares a backend for the direct modes.

mod cluster;
mod config;
mod interface;
mod links;
mod program;
mod status;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use cluster::ClusterView;
use config::ReceiverConfig;
use lb_core::model::Config;
use lb_core::topology::{Host, Link};
use links::LinkPins;
use program::{Earlier, Loaded, is_for_node};
use rtnetlink::Handle;
pub use status::{ReceiverStatus, status};

use crate::sys;
use crate::tc::{Order, Side, TcHook};

const INGRESS: TcHook =
    TcHook { name: "fairlead_rx_in", side: Side::Ingress, order: Order::AfterBalancer };
const EGRESS: TcHook = TcHook { name: "fairlead_rx_out", side: Side::Egress, ..INGRESS };

/// Getting ahead of another tcx program takes a load, and that program's owner may insist too.
const OVERTAKING_PAUSE: Duration = Duration::from_secs(10);

fn named<'a>(host: &'a Host, name: &str) -> Result<&'a Link> {
    host.link(name).with_context(|| format!("interface {name} does not exist"))
}

/// Without them, the kernel would not tell the receiver's programs from others.
pub fn require_privileges() -> Result<()> {
    ensure!(sys::may_open_by_id(), "the receiver needs root, or CAP_SYS_ADMIN and CAP_NET_ADMIN");
    Ok(())
}

pub struct Receiver {
    pins: LinkPins,
    /// The index of its interface, and when it was loaded.
    running: Option<(u32, Instant, Loaded)>,
    alone_on: Option<u32>,
    /// The Services' addresses that an earlier process left in the kernel.
    inherited: Option<BTreeSet<IpAddr>>,
}

impl Receiver {
    /// `pin_dir` is the balancer's, beside which the receiver has a directory of its own.
    pub fn new(pin_dir: &Path) -> Self {
        Self { pins: LinkPins::beside(pin_dir), running: None, alone_on: None, inherited: None }
    }

    /// Makes this host serve the file's direct services and its pools, and says what it serves. Once
    /// that is so, it changes nothing.
    pub async fn up(
        &mut self,
        handle: &Handle,
        host: &Host,
        config: &Config,
        interface: Option<&str>,
        cluster: &ClusterView,
    ) -> Result<String> {
        let services = config::direct_services(config)?;
        let link = match interface {
            Some(name) => named(host, name)?,
            None => interface::choose(config, &services, host, cluster)?,
        };
        ensure!(link.mac.is_some(), "interface {} is not Ethernet", link.name);
        if self.inherited.is_none() && config.kubernetes.is_some() {
            let running = status(handle, host).await?.into_iter();
            self.inherited = Some(running.flat_map(|it| it.cluster.outside_pools).collect());
        }
        let none = BTreeSet::new();
        let served = cluster.addresses.as_ref().or(self.inherited.as_ref()).unwrap_or(&none);
        let wanted = ReceiverConfig::new(config, &services, served, host, link)?;
        let warnings = self.ensure(handle, link, &wanted).await;
        let warnings = warnings.with_context(|| format!("interface {}", link.name))?;
        let warnings = warnings.iter().map(|it| format!("warning: {it}"));
        let lines: Vec<_> = wanted.summary.iter().cloned().chain(warnings).collect();
        Ok(format!("The receiver is up on {}:\n{}", link.name, lines.join("\n")))
    }

    async fn ensure(
        &mut self,
        handle: &Handle,
        link: &Link,
        wanted: &ReceiverConfig,
    ) -> Result<Vec<String>> {
        if let Some((ifindex, since, loaded)) = &mut self.running
            && (*ifindex, loaded.settings) == (link.index, wanted.settings)
        {
            loaded.write(wanted)?;
            let warnings = self.pins.attach(handle, link.index, loaded).await?;
            if warnings.is_empty() || !self.pins.has_links() || since.elapsed() < OVERTAKING_PAUSE {
                return Ok(warnings);
            }
        }
        self.load_anew(handle, link, wanted).await
    }

    async fn load_anew(
        &mut self,
        handle: &Handle,
        link: &Link,
        wanted: &ReceiverConfig,
    ) -> Result<Vec<String>> {
        let earlier = match &self.running {
            Some((.., running)) => Some(running.id()?),
            None => INGRESS.find(handle, link.index).await?.map(|(program, _)| program),
        };
        let earlier = earlier.map(Earlier::of).unwrap_or_default();
        let mut loaded = Loaded::new(wanted.settings, &earlier)?;
        // For a moment a packet may pass through both loads.
        let mut meanwhile = wanted.clone();
        meanwhile.entries.retain(|it| !is_for_node(it));
        loaded.write(&meanwhile)?;
        let removed = earlier.remove_node_entries();
        let attached = self.pins.attach(handle, link.index, &loaded).await;
        let warnings = attached.inspect_err(|_| earlier.restore(&removed))?;
        // The interface that it is leaving may be a port of this one.
        if let Some((.., running)) = self.running.as_ref().filter(|it| it.0 != link.index) {
            running.serve_nothing()?;
        }
        loaded.write(wanted)?;
        self.running = Some((link.index, Instant::now(), loaded));
        sys::release_free_memory();
        Ok(warnings)
    }

    /// Removes any receiver from the other interfaces, if [`Self::up`] has chosen a new one.
    pub async fn leave_others(&mut self, handle: &Handle, host: &Host) -> Result<()> {
        let chosen = self.running.as_ref().map(|(ifindex, ..)| *ifindex);
        if chosen.is_some() && chosen != self.alone_on {
            for link in host.links.values().filter(|link| Some(link.index) != chosen) {
                self.detach(handle, link).await?;
            }
            self.alone_on = chosen;
        }
        Ok(())
    }

    async fn detach(&mut self, handle: &Handle, link: &Link) -> Result<bool> {
        let detached = self.pins.detach(handle, link.index).await;
        detached.with_context(|| format!("interface {}", link.name))
    }

    pub async fn down(
        &mut self,
        handle: &Handle,
        host: &Host,
        interface: Option<&str>,
    ) -> Result<String> {
        let links = match interface {
            Some(name) => vec![named(host, name)?],
            None => host.links.values().collect(),
        };
        self.running = None;
        let mut cleared = Vec::new();
        for link in links {
            if self.detach(handle, link).await? {
                cleared.push(link.name.as_str());
            }
        }
        Ok(if cleared.is_empty() {
            "The receiver was not up.".into()
        } else {
            format!("The receiver is down on {}.", cleared.join(", "))
        })
    }
}
