//! Backends' health: the daemon's view of it, or else one round of checks.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Findings, Level, Patient};
use crate::health::{Monitor, Target};
use lb_core::model::{BackendState, CheckKind, Location, Service};

/// The most backends of one service that are named.
const MOST_NAMED: usize = 10;

pub struct Member<'a> {
    pub service: &'a Service,
    name: String,
    pub address: Option<IpAddr>,
    state: BackendState,
    reason: String,
    /// An address of a subnet that does not answer.
    pub vacant: bool,
}

pub fn members<'a>(patient: &Patient<'a>) -> Vec<Member<'a>> {
    let Some(status) = patient.status else { return check_once(patient) };
    let mut members = Vec::new();
    for running in &status.services {
        let Some(service) = patient.config.service(&running.name) else { continue };
        members.extend(running.backends.iter().map(|backend| Member {
            service,
            name: backend.name.clone(),
            address: backend.address,
            state: backend.state,
            reason: backend.reason.clone(),
            vacant: backend.vacant,
        }));
    }
    members
}

fn check_once<'a>(patient: &Patient<'a>) -> Vec<Member<'a>> {
    let (monitor, mut changes) = Monitor::start();
    let (mut members, mut waiting, mut longest) = (Vec::new(), 0, Duration::ZERO);
    for service in &patient.config.services {
        // One result each: nothing rises or falls while the slowest is awaited.
        let check = Arc::new(lb_core::model::Check {
            rise: u32::MAX,
            fall: u32::MAX,
            ..service.check.clone()
        });
        longest = longest.max(check.timeout);
        for backend in &service.backends {
            let (addresses, server_name): (Vec<_>, _) = match &backend.location {
                Location::Address(address) => (vec![*address], None),
                Location::Subnet(subnet) => {
                    let excluded = |address: &IpAddr| {
                        patient.holds(*address)
                            || service.exclude.iter().any(|net| net.contains(address))
                    };
                    (subnet.hosts().filter(|address| !excluded(address)).collect(), None)
                }
                Location::Host(name) => (
                    (name.as_str(), 0)
                        .to_socket_addrs()
                        .into_iter()
                        .flatten()
                        .map(|found| found.ip())
                        .collect(),
                    Some(name.clone()),
                ),
            };
            let member = |name, address, state, reason: &str| {
                let vacant = matches!(backend.location, Location::Subnet(_));
                Member { service, name, address, state, reason: reason.into(), vacant }
            };
            if addresses.is_empty() {
                members.push(member(
                    backend.name.clone(),
                    None,
                    BackendState::Down,
                    "the name does not resolve",
                ));
            }
            for address in addresses {
                let single = matches!(backend.location, Location::Address(_));
                let name = if single {
                    backend.name.clone()
                } else {
                    format!("{}@{address}", backend.name)
                };
                if check.kind == CheckKind::None {
                    members.push(Member {
                        vacant: false,
                        ..member(name, Some(address), BackendState::Up, "no check")
                    });
                    continue;
                }
                let to = SocketAddr::new(
                    address,
                    check.port.or(backend.port).unwrap_or(service.ports.first),
                );
                let target = Target {
                    address: to,
                    server_name: server_name.clone(),
                    check: check.clone(),
                    initial: None,
                };
                monitor.watch(members.len() as u64, target);
                members.push(member(
                    name,
                    Some(address),
                    BackendState::Unknown,
                    "the check did not finish",
                ));
                waiting += 1;
            }
        }
    }
    let deadline = Instant::now() + 2 * longest + Duration::from_secs(10);
    while waiting > 0 && Instant::now() < deadline {
        let Ok(change) = changes.try_recv() else {
            std::thread::sleep(Duration::from_millis(10));
            continue;
        };
        monitor.forget(change.id);
        let member = &mut members[change.id as usize];
        member.state = if change.up { BackendState::Up } else { BackendState::Down };
        member.vacant &= !change.up;
        member.reason = change.reason;
        waiting -= 1;
    }
    members
}

pub fn examine(findings: &mut Findings, patient: &Patient<'_>, members: &[Member<'_>]) {
    for service in &patient.config.services {
        let name = &service.name;
        if patient
            .status
            .is_some_and(|status| !status.services.iter().any(|running| running.name == *name))
        {
            findings.add(
                Level::Warn,
                "backends",
                format!("service {name} is in the file but not running"),
                "fairlead reload",
            );
            continue;
        }
        let members: Vec<_> = members
            .iter()
            .filter(|member| member.service.name == *name && !member.vacant)
            .collect();
        let up = members.iter().filter(|member| member.state == BackendState::Up).count();
        let summary = format!("service {name}: {up} of {} up", members.len());
        if up >= service.min_backends.unwrap_or(1).max(1) as usize {
            findings.ok("backends", summary);
        } else {
            findings.add(
                Level::Fail,
                "backends",
                summary,
                "bring backends up; before an install there are none, and that is normal",
            );
        }
        for member in
            members.iter().filter(|member| member.state != BackendState::Up).take(MOST_NAMED)
        {
            let fix = match member.state {
                BackendState::Draining | BackendState::Disabled => {
                    format!("when it is ready: fairlead backend enable {name} {}", member.name)
                }
                _ if member.address.is_none() => "add the name to DNS or /etc/hosts".into(),
                _ => "fix the backend, or the service's `check` if the backend is well".into(),
            };
            let message =
                format!("service {name}: {} is {}: {}", member.name, member.state, member.reason);
            findings.add(Level::Warn, "backends", message, fix);
        }
    }
}
