//! Gathers the status.

use std::io;

use super::Controller;
use super::backends::is_vacant;
use crate::runtime::logging;
use lb_core::backends::{Member, WEIGHT_SCALE};
use lb_core::model::{BackendState, Service};
use lb_core::status::{BackendStatus, InterfaceStatus, ServiceStatus, Status};
use lb_kernel::Usage;

fn count_up(members: &[Member]) -> u32 {
    members.iter().filter(|member| member.state == BackendState::Up).count() as u32
}

impl Controller {
    pub(super) fn snapshot(&self) -> io::Result<Status> {
        let (readings, counts) = (self.datapath.table.readings()?, self.datapath.service_counts());
        let presence = self.presence.report();
        let service = |(index, service): (usize, &Service)| {
            let members = self.roster.pool(index);
            let usage = |member: &Member| {
                member.key.and_then(|key| readings.backends.get(&key).copied()).unwrap_or_default()
            };
            let counts = counts.get(&service.name).copied().unwrap_or_default();
            ServiceStatus {
                name: service.name.clone(),
                vips: service.vips.clone(),
                port: service.ports.to_string(),
                protocol: service.protocol,
                forward: service.forward,
                balance: service.balance,
                check: service.check.kind,
                up: count_up(members),
                min_backends: self.min_backends(service),
                monitor_port: service.monitor_port,
                refused: counts.refused,
                denied: counts.denied,
                removed: self.overrides.removed(&service.name),
                backends: members
                    .iter()
                    .map(|member| self.backend_status(service, member, usage(member)))
                    .collect(),
                error: None,
            }
        };
        let services = self.config.services.iter().enumerate().map(service).collect();
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().as_secs(),
            config_file: self.config_file.display().to_string(),
            problems: [self.problems.clone(), presence.problems].concat(),
            interfaces: self
                .config
                .interfaces
                .iter()
                .map(|name| self.interface_status(name))
                .collect(),
            vips: presence.vips,
            services,
            flow_table: readings.flow_table,
            drops: readings.drops,
            counters: readings.counters,
            vrrp: presence.vrrp,
            bgp: presence.bgp,
            sync: self.sync.report(),
            events: logging::recent_events(),
        })
    }

    /// Tells the admin thread what `/healthz` and the monitor ports should answer.
    pub(super) fn publish_summary(&self) {
        let is_attached = |name: &String| self.interface_status(name).xdp != "detached";
        self.admin.publish(|summary| {
            summary.attached = self.config.interfaces.iter().all(is_attached);
            summary.retain_services(|_| false);
            let services = self.config.services.iter().enumerate();
            for (index, service) in services.filter(|(_, each)| each.monitor_port.is_some()) {
                let up = count_up(self.roster.pool(index));
                summary.set_service(service, up, self.min_backends(service));
            }
        });
    }

    fn min_backends(&self, service: &Service) -> u32 {
        let on = |&vip| service.min_backends_on(self.config.placement(vip));
        service.vips.iter().map(on).max().unwrap_or(0)
    }

    fn interface_status(&self, name: &str) -> InterfaceStatus {
        let link = self.network.host.link(name);
        InterfaceStatus {
            name: name.into(),
            xdp: link
                .and_then(|link| self.datapath.xdp_mode(link.index))
                .unwrap_or("detached")
                .into(),
            up: link.is_some_and(|link| link.up),
            mtu: link.map_or(0, |link| link.mtu),
        }
    }

    fn backend_status(
        &self,
        service: &Service,
        member: &Member,
        Usage { load, traffic_in, traffic_out, weight }: Usage,
    ) -> BackendStatus {
        let (said, checks) = self
            .monitor
            .report(member.id)
            .map(|report| (report.reason, report.checks))
            .unwrap_or_default();
        let single_port =
            (service.ports.first == service.ports.last).then_some(service.ports.first);
        BackendStatus {
            name: member.name.clone(),
            address: member.key.map(|key| key.address),
            port: member.key.and_then(|key| key.port).or(single_port),
            state: member.state,
            reason: member.reason.clone().unwrap_or(said),
            state_seconds: member.since.elapsed().as_secs(),
            flows: load.open().into(),
            weight: member.weight,
            effective_weight: weight.div_ceil(WEIGHT_SCALE),
            backup: member.backup,
            maxconn: member.maxconn,
            vacant: is_vacant(member),
            overrides: member.adjustment.labels.clone(),
            connections: load.connections,
            redispatches: load.redispatches,
            packets_in: traffic_in.packets,
            bytes_in: traffic_in.bytes,
            packets_out: traffic_out.packets,
            bytes_out: traffic_out.bytes,
            checks,
        }
    }
}
