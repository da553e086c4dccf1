//! From the API's objects to the little that Fairlead keeps of each.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use lb_core::backends::Family;
use lb_core::cluster::{
    EndpointCounts, LocalEndpoints, NodeObject, ServiceObject, ServicePort, is_read_annotation,
};

const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

fn port(number: Option<i32>) -> Option<u16> {
    number?.try_into().ok().filter(|&port| port != 0)
}

fn is(field: &Option<String>, value: &str) -> bool {
    field.as_deref() == Some(value)
}

/// `None` for a Service that no balancer is concerned with.
pub fn service(Service { metadata, spec, status }: Service) -> Option<ServiceObject> {
    let (spec, balancer) = (spec?, status.and_then(|status| status.load_balancer));
    let ingress = balancer.and_then(|it| it.ingress).unwrap_or_default();
    let ports = spec.ports.into_iter().flatten().filter_map(|it| {
        let protocol = it.protocol.unwrap_or_else(|| "TCP".into());
        Some(ServicePort { protocol, port: port(Some(it.port))?, node_port: port(it.node_port) })
    });
    let family = |name: String| if name == "IPv6" { Family::V6 } else { Family::V4 };
    let annotations = metadata.annotations.into_iter().flatten();
    let object = ServiceObject {
        namespace: metadata.namespace?,
        name: metadata.name?,
        uid: metadata.uid?,
        resource_version: metadata.resource_version?,
        created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
        deleting: metadata.deletion_timestamp.is_some(),
        finalizers: metadata.finalizers.unwrap_or_default(),
        annotations: annotations.filter(|(name, _)| is_read_annotation(name)).collect(),
        is_load_balancer: is(&spec.type_, "LoadBalancer"),
        class: spec.load_balancer_class,
        families: spec.ip_families.into_iter().flatten().map(family).collect(),
        requires_all_families: is(&spec.ip_family_policy, "RequireDualStack"),
        load_balancer_ip: spec.load_balancer_ip,
        external_ips: spec.external_ips.iter().flatten().filter_map(|it| it.parse().ok()).collect(),
        source_ranges: spec.load_balancer_source_ranges.unwrap_or_default(),
        ports: ports.collect(),
        is_local: is(&spec.external_traffic_policy, "Local"),
        health_check_node_port: port(spec.health_check_node_port),
        has_affinity: is(&spec.session_affinity, "ClientIP"),
        ingress: ingress.iter().filter_map(|it| it.ip.as_ref()?.parse().ok()).collect(),
        is_proxied: ingress.iter().any(|it| is(&it.ip_mode, "Proxy")),
    };
    let matters =
        object.is_load_balancer || object.has_finalizer() || !object.external_ips.is_empty();
    matters.then_some(object)
}

/// Readiness is left out, as the checks decide.
pub fn node(Node { metadata, spec, status }: Node) -> NodeObject {
    let listed = status.and_then(|status| status.addresses).unwrap_or_default();
    let of_type = |kind| listed.iter().filter(move |it| it.type_ == kind);
    let addresses = of_type("InternalIP").chain(of_type("ExternalIP"));
    let label = metadata.labels.as_ref().and_then(|labels| labels.get(EXCLUDE_LABEL));
    // The spellings that Go takes for false.
    let is_false = |value: &String| ["0", "f", "F", "false", "False", "FALSE"].contains(&&**value);
    let mut taints = spec.and_then(|spec| spec.taints).into_iter().flatten();
    NodeObject {
        addresses: addresses.filter_map(|it| it.address.parse().ok()).collect(),
        is_excluded: metadata.deletion_timestamp.is_some()
            || label.is_some_and(|value| !is_false(value))
            || taints.any(|taint| taint.key == AUTOSCALER_TAINT),
    }
}

#[derive(PartialEq)]
pub struct SliceObject {
    /// `NAMESPACE/NAME`.
    pub service: String,
    pub is_ipv6: bool,
    pub endpoints: LocalEndpoints,
}

pub fn slice(slice: EndpointSlice) -> Option<SliceObject> {
    let name = slice.metadata.labels.as_ref()?.get(SERVICE_NAME_LABEL)?;
    let service = format!("{}/{name}", slice.metadata.namespace?);
    let mut endpoints: BTreeMap<_, EndpointCounts> = BTreeMap::new();
    for endpoint in slice.endpoints {
        let (Some(node), conditions) =
            (endpoint.node_name, endpoint.conditions.unwrap_or_default())
        else {
            continue;
        };
        if conditions.ready.unwrap_or(true) {
            endpoints.entry(node).or_default().ready += 1;
        } else if conditions.serving.unwrap_or(true) && conditions.terminating == Some(true) {
            endpoints.entry(node).or_default().terminating += 1;
        }
    }
    let is_ipv6 = slice.address_type == "IPv6";
    (slice.address_type != "FQDN").then_some(SliceObject { service, is_ipv6, endpoints })
}

/// A pod with both families is in a slice of each, and counts once.
pub fn add_up(slices: &[&SliceObject]) -> LocalEndpoints {
    let mut by_family = [LocalEndpoints::new(), LocalEndpoints::new()];
    for slice in slices {
        for (node, counts) in &slice.endpoints {
            let sum = by_family[usize::from(slice.is_ipv6)].entry(node.clone()).or_default();
            sum.ready += counts.ready;
            sum.terminating += counts.terminating;
        }
    }
    let [mut endpoints, ipv6] = by_family;
    for (node, counts) in ipv6 {
        let most = endpoints.entry(node).or_default();
        most.ready = most.ready.max(counts.ready);
        most.terminating = most.terminating.max(counts.terminating);
    }
    endpoints
}
