//! Chooses between node ports and the direct modes. The choice is written to the status as `ipMode`, which
//! both kube-proxy and every balancer then follow.

use super::nodes::Nodes;
use super::request::Request;
use super::warning::Reason::NoNodePort;
use super::warning::{Problem, Warnings};
use crate::model::{ClusterDefaults, Forward, Protocol, SendProxy};

pub struct ModeChoice {
    /// What the status should say.
    pub is_proxied: bool,
    /// What the status says now leads to this.
    pub forward: Forward,
    pub send_proxy: Option<SendProxy>,
    /// The pods expect a header that cannot be sent, and would believe a client's own.
    pub lacks_header: bool,
    /// For [`super::Record::mode_request`].
    pub request: String,
}

/// The choice stands until the Service or `defaults` changes. Otherwise one node that comes or goes, or
/// two balancers on different segments, could change the mode of every Service.
pub fn choose(
    request: &Request<'_>,
    defaults: &ClusterDefaults,
    nodes: &Nodes<'_>,
    warnings: &mut Warnings,
) -> ModeChoice {
    let service = request.service;
    let (asked, send_proxy) = asked_for(request, defaults);
    let (has_node_ports, has_nodes) = (request.has_node_ports(), nodes.eligible > 0);
    let by_node_port = asked.filter(|forward| !forward.is_direct());
    if let Some(forward) = by_node_port.filter(|_| !has_node_ports) {
        warnings.add(service, no_node_port(forward, send_proxy));
    }
    let policy = if service.is_local { "Local" } else { "Cluster" };
    let mode = asked.map_or("auto".into(), |forward| forward.to_string());
    let text = format!("{mode} {policy} {has_node_ports} {has_nodes}");
    let earlier = request.record.map(|record| &record.mode_request);
    let is_open = request.forward.is_some()
        || send_proxy.is_some()
        || !service.has_finalizer()
        || earlier.is_some_and(|it| *it != text);
    let is_proxied = has_node_ports
        && match asked {
            _ if !is_open => service.is_proxied,
            Some(forward) => !forward.is_direct(),
            None => has_nodes && !nodes.any_is_near && !service.is_local,
        };
    let direct = asked.filter(|forward| forward.is_direct()).unwrap_or(Forward::Dsr);
    let forward = match service.is_proxied && has_node_ports {
        true => by_node_port.unwrap_or(Forward::Nat),
        false => direct,
    };
    ModeChoice {
        is_proxied,
        forward,
        send_proxy: send_proxy.filter(|_| !forward.is_direct()),
        lacks_header: request.has_unreadable_send_proxy
            || send_proxy.is_some() && forward.is_direct(),
        request: earlier.filter(|_| is_proxied != service.is_proxied).cloned().unwrap_or(text),
    }
}

/// The mode and the header, by the Service's annotations and then by `defaults`.
fn asked_for(
    request: &Request<'_>,
    defaults: &ClusterDefaults,
) -> (Option<Forward>, Option<SendProxy>) {
    let has_tcp = request.ports.iter().any(|&(protocol, _)| protocol == Protocol::Tcp);
    let by_default =
        defaults.service.send_proxy.filter(|_| !request.forward.is_some_and(Forward::is_direct));
    let send_proxy = request.send_proxy.unwrap_or(by_default).filter(|_| has_tcp);
    // Only a Service's own word keeps it from a mode that can send the header.
    let default = match defaults.forward.filter(|it| !it.is_direct()) {
        None if send_proxy.is_some() => Some(Forward::Nat),
        _ => defaults.forward,
    };
    (request.forward.or(default), send_proxy)
}

fn no_node_port(forward: Forward, send_proxy: Option<SendProxy>) -> Problem {
    let loss = match send_proxy {
        Some(_) => ". Its TCP ports let nobody in, as they would have no PROXY header",
        None => "",
    };
    NoNodePort.because(format!(
        "`{forward}` needs node ports, and the Service has none, so it is served by a direct mode{loss}."
    ))
}
