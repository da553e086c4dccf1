//! The cluster: whether its API answers, and what keeps a Service from being served.

use std::env;

use lb_core::cluster::{NODE_IP_VARIABLE, choose_interface};
use lb_core::model::{BackendSharing, ClusterService, Config, Kubernetes, Service};
use lb_core::status::{KubernetesStatus, ServiceStatus, Status};
use tokio::runtime::Builder;

use super::host::HostReader;
use super::{Findings, Level, Subject};
use crate::admin::NodeSets;
use crate::sources;

const TOPIC: &str = "kubernetes";
const MOST_NAMED: usize = 10;
const API_FIX: &str = "check the API server, the credentials, and the RBAC of packaging/kubernetes";

/// Fills in an `interface` that the file leaves out, as the daemon does.
pub fn interface(
    findings: &mut Findings,
    config: &mut Config,
    status: Option<&Status>,
    host: &HostReader,
) {
    // The daemon may have had the variable, and this process not.
    let running = status.and_then(|it| host.view.link(&it.interfaces.first()?.name));
    let address = running.and_then(|link| host.view.own.iter().find(|own| own.link == link.index));
    let node_ip = address.map(|own| own.net.addr().to_string()).or(env::var(NODE_IP_VARIABLE).ok());
    if let Err(cause) =
        host.topology().and_then(|host| choose_interface(config, &host, node_ip.as_deref()))
    {
        let fix = format!("set `interface`, or {NODE_IP_VARIABLE} to the node's address");
        findings.add(Level::Fail, "interface", format!("{cause:#}"), fix);
    }
}

pub fn examine(findings: &mut Findings, subject: &Subject<'_>) {
    let Some(kubernetes) = &subject.config.kubernetes else { return };
    let is_readable = kubeconfig(findings, kubernetes);
    match subject.status.map(|status| &status.kubernetes) {
        Some(Some(cluster)) => running(findings, cluster),
        Some(None) => {
            let message = "the file has a `kubernetes` section, and the daemon runs without one";
            findings.add(Level::Warn, TOPIC, message, "fairlead reload");
        }
        None if kubernetes.kubeconfig.is_none()
            && env::var_os("KUBERNETES_SERVICE_HOST").is_none() =>
        {
            let message = "the file names no kubeconfig, and this is no pod with a service account";
            let fix =
                "run doctor in Fairlead's pod; outside the cluster, set `kubernetes.kubeconfig`";
            findings.add(Level::Skip, TOPIC, message, fix);
        }
        None if is_readable => probe(findings, kubernetes),
        None => {}
    }
}

fn kubeconfig(findings: &mut Findings, kubernetes: &Kubernetes) -> bool {
    let Some(path) = &kubernetes.kubeconfig else { return true };
    let outcome = std::fs::read(path);
    let path = path.display();
    match &outcome {
        Ok(_) => findings.ok(TOPIC, format!("{path} can be read")),
        Err(error) => {
            let (level, fix) = match error.kind() {
                std::io::ErrorKind::PermissionDenied => (Level::Skip, "run this as root"),
                std::io::ErrorKind::NotFound => (
                    Level::Warn,
                    "make it as packaging/kubernetes/external.yaml says; before an install there is none, and that is normal",
                ),
                _ => (Level::Fail, "correct `kubernetes.kubeconfig`"),
            };
            findings.add(level, TOPIC, format!("cannot read the kubeconfig {path}: {error}"), fix);
        }
    }
    outcome.is_ok()
}

fn probe(findings: &mut Findings, kubernetes: &Kubernetes) {
    let outcome = Builder::new_current_thread().enable_all().build().map_err(anyhow::Error::from);
    match outcome.and_then(|runtime| runtime.block_on(sources::kubernetes::probe(kubernetes))) {
        Ok(summary) => findings.ok(TOPIC, summary),
        Err(cause) => findings.add(Level::Fail, TOPIC, format!("{cause:#}"), API_FIX),
    }
}

fn running(findings: &mut Findings, cluster: &KubernetesStatus) {
    let KubernetesStatus { state, reason, services, pending, nodes, warnings, .. } = cluster;
    if state != "synced" {
        let level = if state == "connecting" { Level::Warn } else { Level::Fail };
        let separator = if reason.is_empty() { "" } else { ": " };
        findings.add(level, TOPIC, format!("the daemon is {state}{separator}{reason}"), API_FIX);
    } else if reason.is_empty() {
        findings.ok(TOPIC, format!("the API is followed; Services: {services}, nodes: {nodes}"));
    } else {
        findings.add(Level::Fail, TOPIC, reason, API_FIX);
    }
    if *pending > 0 {
        let message = format!("Services with no address: {pending} of {services}");
        findings.add(Level::Warn, TOPIC, message, "`kubectl describe service NAME` says why");
    }
    for warning in warnings.iter().take(MOST_NAMED) {
        let message =
            format!("Service {}: {}: {}", warning.service, warning.reason, warning.message);
        let fix = match warning.reason.as_str() {
            "PoolExhausted" | "NoPool" | "OutsidePools" => {
                "add addresses to `kubernetes.pools`, or change what the Service asks for"
            }
            "NoNodes" => "make a node eligible, as the message says",
            _ => "correct the Service",
        };
        findings.add(Level::Warn, TOPIC, message, fix);
    }
    if warnings.len() > MOST_NAMED {
        let message = format!("more warnings about Services: {}", warnings.len() - MOST_NAMED);
        findings.add(Level::Warn, TOPIC, message, "`fairlead status` lists them");
    }
}

/// The cluster's services that have backends of their own, as far as the status describes them.
pub fn services(config: &Config, status: Option<&Status>) -> Vec<Service> {
    let Some((kubernetes, status)) = config.kubernetes.as_ref().zip(status) else {
        return Vec::new();
    };
    let sets = NodeSets::of(status);
    let describe = |running: &ServiceStatus| {
        let is_set = sets.users(running).is_some();
        let is_clusters = (is_set || running.name.contains('/'))
            && config.services.iter().all(|it| it.name != running.name);
        let sharing = if is_set { BackendSharing::NodeSet } else { BackendSharing::None };
        is_clusters.then(|| Service {
            name: running.name.clone(),
            vips: running.vips.clone(),
            forward: running.forward,
            min_backends: Some(running.min_backends),
            cluster: Some(ClusterService { on_node: false, sharing }),
            ..(*kubernetes.defaults.service).clone()
        })
    };
    let owners = status.services.iter().filter(|it| it.shares_backends.is_none());
    let mut services: Vec<_> = owners.filter_map(describe).collect();
    // Only the first few in trouble are named, and a node set stands for many.
    services.sort_by_key(|it| !it.is_node_set());
    services
}

#[cfg(test)]
mod tests {
    use super::super::backends;
    use super::*;

    /// Each finding's level and message.
    fn examined(edit: impl FnOnce(&mut Status)) -> Vec<String> {
        let file = "kubernetes: {kubeconfig: /nonexistent/kubeconfig, pools: [{name: default, addresses: 198.18.0.200}]}";
        let config = &lb_config::parse(file, "f").unwrap().config;
        let mut status = serde_json::from_str(include_str!("../admin/tests/status.json")).unwrap();
        edit(&mut status);
        let status = Some(&status);
        let cluster_services = &services(config, status);
        let subject =
            Subject { config, cluster_services, status, has_pins: true, addresses: [].into() };
        let mut findings = Findings::default();
        examine(&mut findings, &subject);
        backends::examine(&mut findings, &subject, &backends::endpoints(&subject));
        findings.0.iter().map(|it| format!("{:?} {}", it.level, it.message)).collect()
    }

    #[test]
    fn daemons_view_of_the_cluster_is_reported_and_a_sharing_service_is_no_fault() {
        let found = examined(|_| {});
        assert!(found[0].starts_with("Warn cannot read the kubeconfig /nonexistent/"), "{found:?}");
        assert_eq!(
            found[1..],
            [
                "Fail the daemon is disconnected: connection refused",
                "Warn Services with no address: 1 of 2",
                "Warn Service default/shop: NoPool: there is no pool \"<b>\n\"",
                "Ok service nodes:dsr:udp:hash: 1 of 1 up",
            ]
        );
    }

    #[test]
    fn service_in_trouble_is_named_among_thousands() {
        let found = examined(|status| {
            let model = status.services[0].clone();
            let copy = |n| ServiceStatus { name: format!("default/s{n}:80"), ..model.clone() };
            status.services.extend((0..3000).map(copy));
            status.services[2500].backends[0].state = lb_core::model::BackendState::Down;
        });
        assert!(found.contains(&"Fail service default/s2497:80: 0 of 1 up".into()), "{found:?}");
        assert!(found.len() < 30, "{found:?}");
    }
}
