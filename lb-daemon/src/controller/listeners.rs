//! The listening sockets of the admin API, DNS, sync and the proxy, as one part of a reload.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use lb_core::listener;
use lb_core::model::Config;

use super::Controller;
use crate::{admin, dns, proxy, sync};

/// How often, and how far apart, to try a port that another of our threads is closing.
const ATTEMPTS: u32 = 40;
const PAUSE: Duration = Duration::from_millis(50);

/// Sockets that are bound and not yet served.
pub struct PreparedListeners {
    admin: admin::Prepared,
    dns: dns::Prepared,
    sync: sync::Prepared,
    _proxy: proxy::Prepared,
    /// Some were left out, as another of our listeners has their port until the commit.
    is_partial: bool,
}

/// The ports of the admin API, of DNS and of sync.
fn ports(config: &Config) -> [BTreeSet<u16>; 3] {
    let monitors = config.services.iter().filter_map(|service| service.monitor_port);
    [
        monitors.chain(config.http.listen.map(|address| address.port())).collect(),
        config.dns.iter().flat_map(|dns| &dns.listen).map(|address| address.port()).collect(),
        config.sync.iter().map(|sync| sync.port).collect(),
    ]
}

/// `new` without the listeners whose port another listener is giving up, if it has any.
fn without_moving_ports(old: &Config, new: &Config) -> Option<Config> {
    let (before, after) = (ports(old), ports(new));
    let freed: BTreeSet<_> = before.iter().zip(&after).flat_map(|(old, new)| old - new).collect();
    let moving = [0, 1, 2].map(|owner| &(&after[owner] - &before[owner]) & &freed);
    if moving.iter().all(BTreeSet::is_empty) {
        return None;
    }
    let ([of_admin, of_dns, of_sync], mut config) = (moving, new.clone());
    config.http.listen.take_if(|address| of_admin.contains(&address.port()));
    for service in &mut config.services {
        service.monitor_port.take_if(|port| of_admin.contains(port));
    }
    if let Some(dns) = &mut config.dns {
        dns.listen.retain(|address| !of_dns.contains(&address.port()));
    }
    config.sync.take_if(|sync| of_sync.contains(&sync.port));
    Some(config)
}

impl Controller {
    pub(super) async fn prepare_listeners(&mut self, config: &Config) -> Result<PreparedListeners> {
        let partial = without_moving_ports(self.reconciler.table.config(), config);
        let config = partial.as_ref().unwrap_or(config);
        Ok(PreparedListeners {
            admin: self.admin.prepare(config).await?,
            dns: self.dns.prepare(config).await?,
            sync: self.sync.prepare(config).await?,
            _proxy: self.proxy.prepare(config)?,
            is_partial: partial.is_some(),
        })
    }

    /// The services must be in the maps by now, as sync stores replicas for them. Only a port that
    /// moves between listeners can make this fail.
    pub(super) async fn commit_listeners(
        &mut self,
        mut listeners: PreparedListeners,
    ) -> Result<()> {
        let config = self.reconciler.table.config().clone();
        self.sync.follow_idle_timeouts(&config);
        loop {
            self.admin.commit(listeners.admin);
            self.dns.commit(listeners.dns);
            self.sync.commit(listeners.sync);
            if !listeners.is_partial {
                // The peers that were prepared may be out of date.
                self.sync_is_behind |= config.kubernetes.is_some();
                self.absent_addresses().iter().for_each(|problem| tracing::warn!("{problem}"));
                return Ok(());
            }
            listeners = self.prepare_freed_ports(&config).await?;
        }
    }

    /// These refuse no start and no reload, as an address may come later.
    pub(super) fn listener_problems(&self) -> Vec<String> {
        [self.admin.failures(), &self.absent_addresses()].concat()
    }

    fn absent_addresses(&self) -> Vec<String> {
        let table = &self.reconciler.table;
        listener::absent_addresses(table.config(), &table.host().own_addresses())
    }

    async fn prepare_freed_ports(&mut self, config: &Config) -> Result<PreparedListeners> {
        for _ in 1..ATTEMPTS {
            if let Ok(listeners) = self.prepare_listeners(config).await {
                return Ok(listeners);
            }
            self.serve_during(tokio::time::sleep(PAUSE)).await;
        }
        self.prepare_listeners(config).await
    }
}
