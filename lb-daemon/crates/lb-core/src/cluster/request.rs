//! What a Service asks for, by its fields and annotations.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::objects::{CLASS_ANNOTATION, Record, Records, ServiceObject, ServicePort};
use super::warning::Reason::{InvalidAnnotation, LimitReached, UnsupportedProtocol};
use super::warning::{Problem, Warnings, quote};
use crate::backends::Family;
use crate::limits::{MAX_PORTS_OF_SERVICE, MAX_PORTS_TIMES_RANGES, MAX_SOURCE_RANGES};
use crate::model::{Balance, Choice, Forward, Protocol, SendProxy};

/// Each in its order of precedence.
type Annotation = &'static [&'static str];
const POOL: Annotation =
    &["fairlead/pool", "metallb.io/address-pool", "metallb.universe.tf/address-pool"];
const ADDRESSES: Annotation = &[
    "fairlead/addresses",
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "kube-vip.io/loadbalancerIPs",
];
const SHARE: Annotation =
    &["fairlead/share", "metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];
const FORWARD: Annotation = &["fairlead/forward"];
const BALANCE: Annotation = &["fairlead/balance"];
const SEND_PROXY: Annotation = &["fairlead/send-proxy"];
const SOURCE_RANGES: Annotation = &["service.beta.kubernetes.io/load-balancer-source-ranges"];
const ALL: [Annotation; 8] =
    [POOL, ADDRESSES, SHARE, FORWARD, BALANCE, SEND_PROXY, SOURCE_RANGES, &[CLASS_ANNOTATION]];

/// Whether an annotation matters to Fairlead. Any under its prefix does, as it may be misspelt.
pub fn is_read(annotation: &str) -> bool {
    ["fairlead/", "fairlead.io/"].iter().any(|prefix| annotation.starts_with(prefix))
        || ALL.iter().any(|names| names.contains(&annotation))
}

fn find(service: &ServiceObject, names: Annotation) -> Option<(&'static str, &str)> {
    let value = |&name: &&'static str| Some((name, service.annotations.get(name)?.trim()));
    names.iter().filter_map(value).find(|(_, value)| !value.is_empty())
}

fn asked_addresses(service: &ServiceObject) -> Option<(&'static str, &str)> {
    let field = service.load_balancer_ip.as_deref().map(str::trim).filter(|it| !it.is_empty());
    find(service, ADDRESSES).or(field.map(|value| ("spec.loadBalancerIP", value)))
}

pub struct Request<'a> {
    pub service: &'a Arc<ServiceObject>,
    pub record: Option<&'a Record>,
    pub pool: Option<&'a str>,
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    pub share: Option<&'a str>,
    pub forward: Option<Forward>,
    pub balance: Option<Balance>,
    /// `Some(None)` turns off the header of `defaults`.
    pub send_proxy: Option<Option<SendProxy>>,
    pub has_unreadable_send_proxy: bool,
    pub allow: Option<Vec<IpNet>>,
    pub ports: Vec<(Protocol, &'a ServicePort)>,
    /// Otherwise it keeps the addresses that it has, and gets no other.
    pub is_valid: bool,
}

impl<'a> Request<'a> {
    pub fn read(
        service: &'a Arc<ServiceObject>,
        records: &'a Records,
        warnings: &mut Warnings,
    ) -> Self {
        let mut problems = Vec::from_iter(unknown_annotation(service));
        let send_proxy = send_proxy(service);
        let mut request = Self {
            service,
            record: records.get(&service.uid),
            pool: find(service, POOL).map(|(_, name)| name),
            addresses: addresses(service).map_err(|it| problems.push(it)).unwrap_or_default(),
            share: find(service, SHARE).map(|(_, key)| key),
            forward: choice(service, FORWARD).map_err(|it| problems.push(it)).unwrap_or_default(),
            balance: choice(service, BALANCE).map_err(|it| problems.push(it)).unwrap_or_default(),
            has_unreadable_send_proxy: send_proxy.is_err(),
            send_proxy: send_proxy.map_err(|it| problems.push(it)).unwrap_or_default(),
            // A list that cannot be read lets nobody in.
            allow: source_ranges(service).map_err(|it| problems.push(it)).unwrap_or(Some(vec![])),
            ports: Vec::new(),
            is_valid: false,
        };
        if let Some(forward) = request.forward.filter(|forward| forward.is_direct())
            && request.send_proxy.flatten().is_some()
        {
            problems.push(InvalidAnnotation.because(format!(
                "{} is {forward}, which cannot send the PROXY header that {} asks for.",
                FORWARD[0], SEND_PROXY[0]
            )));
        }
        request.is_valid = problems.is_empty();
        // Each port has a copy of the source ranges.
        let ranges = request.allow.as_ref().map_or(0, Vec::len).max(1);
        let most = MAX_PORTS_OF_SERVICE.min(MAX_PORTS_TIMES_RANGES / ranges);
        if service.ports.len() > most {
            problems.push(LimitReached.because(format!("Only its first {most} ports are served.")));
        }
        for port in service.ports.iter().take(most) {
            match port.protocol.as_str() {
                "TCP" => request.ports.push((Protocol::Tcp, port)),
                "UDP" => request.ports.push((Protocol::Udp, port)),
                other => problems.push(UnsupportedProtocol.because(format!(
                    "Port {} is {other}, and Fairlead forwards only TCP and UDP.",
                    port.port
                ))),
            }
        }
        request.is_valid &= !request.ports.is_empty();
        problems.into_iter().for_each(|problem| warnings.add(service, problem));
        request
    }

    pub fn address_of(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| Family::of(address) == family)
    }

    /// Changes when the user asks for another pool or address.
    pub fn address_text(&self) -> String {
        let addresses = asked_addresses(self.service).map_or("", |(_, list)| list);
        format!("{} {addresses}", self.pool.unwrap_or_default())
    }

    pub fn has_node_ports(&self) -> bool {
        self.ports.iter().all(|(_, port)| port.node_port.is_some())
    }
}

fn unknown_annotation(service: &ServiceObject) -> Option<Problem> {
    let is_known = |name: &&String| ALL.iter().any(|names| names.contains(&name.as_str()));
    let name = service.annotations.keys().find(|name| !is_known(name))?;
    let known =
        [POOL, ADDRESSES, SHARE, FORWARD, BALANCE, SEND_PROXY].map(|names| names[0]).join(", ");
    let message = format!("The annotation {} is unknown. Fairlead reads {known}.", quote(name));
    Some(InvalidAnnotation.because(message))
}

fn send_proxy(service: &ServiceObject) -> Result<Option<Option<SendProxy>>, Problem> {
    match find(service, SEND_PROXY) {
        Some((_, value)) if ["off", "none"].iter().any(|it| it.eq_ignore_ascii_case(value)) => {
            Ok(Some(None))
        }
        _ => Ok(choice(service, SEND_PROXY)?.map(Some)),
    }
}

fn choice<T: Choice>(service: &ServiceObject, names: Annotation) -> Result<Option<T>, Problem> {
    let Some((name, value)) = find(service, names) else { return Ok(None) };
    let found = T::ALL.iter().find(|choice| choice.word().eq_ignore_ascii_case(value));
    found.map(|&choice| Some(choice)).ok_or_else(|| {
        let words = T::ALL.iter().map(|choice| choice.word()).collect::<Vec<_>>().join(", ");
        InvalidAnnotation
            .because(format!("{name} is {}, and must be one of {words}.", quote(value)))
    })
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn addresses(service: &ServiceObject) -> Result<Vec<IpAddr>, Problem> {
    let Some((name, list)) = asked_addresses(service) else { return Ok(Vec::new()) };
    let mut addresses: Vec<IpAddr> = Vec::new();
    for item in items(list) {
        let refuse = |fault: &str| {
            Err(InvalidAnnotation.because(format!("{name} has {}, which {fault}.", quote(item))))
        };
        let Ok(address) = item.parse() else { return refuse("is not an IP address") };
        let family = Family::of(address);
        if !service.families.contains(&family) {
            return refuse("is of a family that is not in spec.ipFamilies");
        } else if addresses.iter().any(|&other| Family::of(other) == family) {
            return refuse("is the second address of its family");
        }
        addresses.push(address);
    }
    Ok(addresses)
}

fn source_ranges(service: &ServiceObject) -> Result<Option<Vec<IpNet>>, Problem> {
    let (name, ranges): (_, Vec<_>) = match find(service, SOURCE_RANGES) {
        Some((name, list)) if service.source_ranges.is_empty() => (name, items(list).collect()),
        _ => (
            "spec.loadBalancerSourceRanges",
            service.source_ranges.iter().map(|it| it.trim()).collect(),
        ),
    };
    let refuse =
        |fault| InvalidAnnotation.because(format!("{name} has {fault}, so no client is let in."));
    if ranges.len() > MAX_SOURCE_RANGES {
        return Err(refuse(format!("more than {MAX_SOURCE_RANGES} networks")));
    }
    let parse = |range: &&str| match range.parse::<IpNet>() {
        Ok(net) => Ok(net.trunc()),
        Err(_) => Err(refuse(format!("{}, which is not a network", quote(range)))),
    };
    let networks = ranges.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    Ok((!networks.is_empty()).then_some(networks))
}
