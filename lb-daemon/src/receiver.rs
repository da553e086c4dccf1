//! `fairlead receiver run`: keeps a backend prepared as its devices, its addresses, the file and its
//! cluster's Services change.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use lb_core::cluster::NODE_IP_VARIABLE;
use lb_core::model::{Config, Kubernetes};
use lb_core::topology::Host;
use lb_kernel::receiver::{ClusterView, Receiver};
use rtnetlink::Handle;
use rtnetlink::MulticastGroup as Group;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::netlink::{Connection, EventSocket, query};
use crate::sources::kubernetes::served_addresses;

/// How often to look at the Services, and at the file and the tcx links, which change with no event.
const AUDIT: Duration = Duration::from_secs(1);
/// Events come in bursts, as when a container starts.
const SETTLE: Duration = Duration::from_millis(50);

type ServedAddresses = watch::Receiver<Option<BTreeSet<IpAddr>>>;

struct Watcher<'a> {
    file: &'a Path,
    interface: Option<&'a str>,
    receiver: Receiver,
    netlink: Connection,
    /// The last file that could be used.
    config: Config,
    /// The bytes that were last read from the file, usable or not.
    contents: Option<Vec<u8>>,
    /// `None` once an event has made it stale.
    host: Option<Host>,
    cluster: ClusterView,
    /// The watch of the cluster's Services, with the section that it was started from.
    services: Option<(Kubernetes, ServedAddresses)>,
    /// The last outcome, which is logged only when it changes.
    said: String,
}

/// Runs until a signal ends it. SIGUSR2 leaves the receiver in place, and so does any if `keep`.
pub async fn run(file: &Path, interface: Option<&str>, pin_dir: &Path, keep: bool) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut restart = signal(SignalKind::user_defined2())?;
    let listen = || {
        let groups = [Group::Link, Group::Ipv4Ifaddr, Group::Ipv6Ifaddr, Group::Tc];
        EventSocket::of(&groups).context("cannot listen to netlink")
    };
    let mut events = listen()?;
    lb_kernel::receiver::require_privileges()?;
    let mut watcher = Watcher {
        file,
        interface,
        receiver: Receiver::new(pin_dir),
        netlink: Connection::default(),
        contents: None,
        config: lb_config::load_for_receiver(file)?.config,
        host: None,
        cluster: ClusterView::default(),
        services: None,
        said: String::new(),
    };
    watcher.pass().await;
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let mut due = Instant::now() + AUDIT;
    let leaves_it = loop {
        tokio::select! {
            _ = terminate.recv() => break keep,
            _ = interrupt.recv() => break keep,
            _ = restart.recv() => break true,
            _ = hangup.recv() => due = Instant::now(),
            event = events.next() => {
                let payload = event.map(|it| it.payload);
                if payload.is_err() {
                    events = listen()?;
                }
                if !payload.is_ok_and(|it| is_about_tc(&it)) {
                    watcher.host = None;
                }
                due = due.min(Instant::now() + SETTLE);
            }
            () = sleep_until(due) => {
                watcher.pass().await;
                due = Instant::now() + AUDIT;
            }
        }
    };
    if leaves_it {
        tracing::info!("exiting, and leaving the receiver in place");
        return Ok(());
    }
    let handle = watcher.netlink.handle()?;
    let removed = watcher.receiver.down(&handle, &query::host(&handle).await?, None).await?;
    tracing::info!("{removed}");
    Ok(())
}

/// Fills in what leads to a node's interface.
pub async fn locate_node(cluster: &mut ClusterView, handle: &Handle, config: &Config) {
    cluster.node_ip = std::env::var(NODE_IP_VARIABLE).ok().and_then(|it| it.trim().parse().ok());
    let pools = config.kubernetes.iter().flat_map(|it| &it.pools);
    let ranges = pools.flat_map(|pool| &pool.addresses);
    // A node may have a route for only one family, and may itself hold a pool's first address.
    let of_family = |ipv4| ranges.clone().find(|range| range.first.is_ipv4() == ipv4);
    for range in [true, false].map(of_family).into_iter().flatten() {
        if let Ok(Some(route)) = query::route(handle, range.last).await
            && !route.local
        {
            cluster.link_to_pools = Some(route.link);
            return;
        }
    }
}

fn is_about_tc(payload: &NetlinkPayload<Message>) -> bool {
    matches!(
        payload,
        NetlinkPayload::InnerMessage(Message::NewTrafficFilter(_) | Message::DelTrafficFilter(_))
    )
}

impl Watcher<'_> {
    async fn pass(&mut self) {
        self.read_file();
        self.read_services();
        let outcome = self.apply().await;
        let text = outcome.as_ref().map_or_else(|error| format!("{error:#}"), Clone::clone);
        if text != self.said {
            for line in text.lines().map(str::trim) {
                match line.strip_prefix("warning: ") {
                    _ if outcome.is_err() => tracing::error!("{line}"),
                    Some(warning) => tracing::warn!("{warning}"),
                    None => tracing::info!("{line}"),
                }
            }
            self.said = text;
        }
    }

    /// By its contents, since Kubernetes replaces a ConfigMap's file by moving a link above it.
    fn read_file(&mut self) {
        let contents = std::fs::read(self.file).ok();
        if std::mem::replace(&mut self.contents, contents) == self.contents {
            return;
        }
        match lb_config::load_for_receiver(self.file) {
            Ok(loaded) => self.config = loaded.config,
            Err(errors) => {
                tracing::error!("keeping the last services, as the file cannot be used:");
                errors.to_string().lines().for_each(|line| tracing::error!("{line}"));
            }
        }
    }

    fn read_services(&mut self) {
        let Some(wanted) = &self.config.kubernetes else {
            self.services = None;
            return;
        };
        self.services
            .take_if(|(it, _)| (&it.kubeconfig, &it.class) != (&wanted.kubeconfig, &wanted.class));
        let (_, served) =
            self.services.get_or_insert_with(|| (wanted.clone(), served_addresses(wanted)));
        // A watch that has had no answer yet says nothing about the addresses in use.
        if let Some(addresses) = &*served.borrow() {
            self.cluster.addresses = Some(addresses.clone());
        }
    }

    async fn apply(&mut self) -> Result<String> {
        let handle = self.netlink.handle()?;
        let host = match self.host.take() {
            Some(host) => host,
            None => query::host(&handle).await?,
        };
        let host = self.host.insert(host);
        let config = &self.config;
        if config.kubernetes.is_some() || config.services.iter().any(|it| it.forward.is_direct()) {
            locate_node(&mut self.cluster, &handle, config).await;
            let served =
                self.receiver.up(&handle, host, config, self.interface, &self.cluster).await?;
            return self.receiver.leave_others(&handle, host).await.map(|()| served);
        }
        const IDLE: &str =
            "No service has `forward: dsr`, `ipip` or `gue`, so the receiver is down.";
        if self.said != IDLE {
            self.receiver.down(&handle, host, None).await?;
        }
        Ok(IDLE.into())
    }
}
