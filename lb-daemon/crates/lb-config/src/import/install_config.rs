//! OpenShift's `install-config.yaml`. Only addresses and names are read, so no secret can leak.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::addresses::{Families, Role};
use super::document::{self, Item};
use super::report::{Place, Report};
use super::{Import, Input};
use crate::dns;
use crate::init::{self, Node, Openshift};
use crate::lint::{self, API_PORT};
use crate::values::{self, Problem};
use crate::writer;
use lb_core::limits::MAX_SERVICE_BACKENDS;
use lb_core::model::{Dns, Location, PortRange};

/// The keys whose values are compared with each other.
const LISTS: [&str; 8] = [
    "apiVIP",
    "apiVIPs",
    "ingressVIP",
    "ingressVIPs",
    "machineCIDR",
    "machineNetwork",
    "ip",
    "bootstrapExternalStaticIP",
];

pub struct Cluster {
    place: Place,
    networks_place: Place,
    domain: String,
    networks: Vec<IpNet>,
    bootstrap: Vec<Node>,
    /// Empty unless every host has a static address.
    masters: Vec<Node>,
    workers: Vec<Node>,
}

pub fn read(input: &Input, import: &mut Import<'_>) -> Option<Cluster> {
    let report = &mut import.report;
    let tree = document::parse(input, report)?;
    let root = Item::root(input, &tree);
    let base = root.get("baseDomain").required(report, dns::domain);
    let name = root.get("metadata").get("name").required(report, dns::domain);
    let platform = root.get("platform");
    for key in LISTS {
        let count: usize = root.search(key).iter().map(|list| list.items().len()).sum();
        if count > MAX_SERVICE_BACKENDS {
            report.give_up(&input.place, MAX_SERVICE_BACKENDS, &format!("values of `{key}`"));
            return None;
        }
    }
    import.vips.api = vips(&root, ["apiVIPs", "apiVIP", "lbFloatingIP"], report);
    import.vips.ingress = vips(&root, ["ingressVIPs", "ingressVIP", "ingressFloatingIP"], report);
    note_managed(&root, report);

    let networking = root.get("networking");
    let listed = networking.get("machineNetwork").items().into_iter().map(|item| item.get("cidr"));
    let old = networking.get("machineCIDR").items();
    let mut networks: Vec<_> =
        listed.chain(old).filter_map(|item| item.required(report, network)).collect();
    networks.dedup();

    let (masters, workers) = hosts(&platform, &networks, report).unwrap_or_default();
    let bootstrap = platform.search("bootstrapExternalStaticIP");
    let bootstrap =
        bootstrap.iter().filter_map(|item| item.optional(report, Node::parse)).collect();
    Some(Cluster {
        place: platform.place,
        networks_place: networking.get("machineNetwork").place,
        domain: format!("{}.{}", name?, base?),
        networks,
        bootstrap,
        masters,
        workers,
    })
}

fn network(text: &str) -> Result<IpNet, Problem> {
    text.parse().map(|network: IpNet| network.trunc()).or_else(|_| values::network(text))
}

/// The plural key replaced the singular, which may still stand beside it.
fn vips(
    root: &Item<'_>,
    [plural, singular, floating]: [&str; 3],
    report: &mut Report,
) -> Vec<IpAddr> {
    let mut found = Vec::new();
    for item in
        [plural, singular].iter().flat_map(|key| root.search(key)).flat_map(|key| key.items())
    {
        found.extend(item.optional(report, values::routable).filter(|vip| !found.contains(vip)));
    }
    for item in root.search(floating).iter().filter(|item| !item.is_empty()) {
        report.note(&item.place, format!("`{floating}` stays with OpenStack: point it at the VIP"));
    }
    found
}

fn note_managed(root: &Item<'_>, report: &mut Report) {
    for platform in root.get("platform").entries() {
        let vips = ["apiVIPs", "apiVIP"].map(|key| platform.get(key));
        let is_ours = platform.get("loadBalancer").get("type").text() == Some("UserManaged");
        if let Some(vip) = vips.iter().find(|vip| !vip.is_empty() && !is_ours) {
            let text = format!(
                "the cluster's own keepalived will claim these VIPs too: set platform.{}.loadBalancer.type to UserManaged before installing",
                platform.key
            );
            report.note(&vip.place, text);
        }
    }
    for item in root.search("inClusterLoadBalancer") {
        let text = "an in-cluster balancer would claim these VIPs too: only one of the two may run";
        report.note(&item.place, text);
    }
}

/// Bare-metal hosts with NMState addresses, as masters and workers.
fn hosts(
    platform: &Item<'_>,
    networks: &[IpNet],
    report: &mut Report,
) -> Option<(Vec<Node>, Vec<Node>)> {
    let (mut masters, mut workers) = (Vec::new(), Vec::new());
    for host in platform.get("baremetal").get("hosts").items() {
        let name = host.get("name").optional(report, dns::domain);
        let name = name.and_then(|name| name.split('.').next().map(String::from));
        let listed = host.get("networkConfig").get("interfaces").search("ip");
        let addresses = listed.iter().filter_map(|item| values::routable(item.text()?).ok());
        let nodes: Vec<_> = addresses
            .filter(|address| networks.iter().any(|network| network.contains(address)))
            .map(|address| Node { name: name.clone(), location: Location::Address(address) })
            .collect();
        match host.get("role").text()? {
            _ if nodes.is_empty() => return None,
            "worker" => workers.extend(nodes),
            "master" => masters.extend(nodes),
            _ => {}
        }
    }
    Some((masters, workers))
}

impl Cluster {
    /// With no balancer to import, makes what `init openshift` would.
    pub fn start(mut self, import: &mut Import<'_>) {
        let mut find = |port, role| {
            let ports = PortRange { first: port, last: port };
            import.vips.find(ports, Some(role), Families::BOTH)
        };
        let api_vips = find(API_PORT, Role::Api);
        let ingress_vips = find(443, Role::Ingress);
        if api_vips.is_empty() {
            return import.vips.ask(&self.place, PortRange { first: API_PORT, last: API_PORT });
        }
        if self.networks.is_empty() {
            let help = "add networking.machineNetwork, or use `fairlead init openshift`";
            return import.report.error(&self.networks_place, "there is no machine network", help);
        }
        if self.masters.is_empty() {
            self.masters = self.search_networks(&mut import.report);
        }
        let named = self.masters.iter().any(|node| node.name.is_some());
        let cluster = init::Cluster {
            dns: Some(writer::dns(&self.domain)),
            api_vips,
            masters: self.masters,
            workers: self.workers,
            ..Default::default()
        };
        let (bootstrap, machine_networks) = (self.bootstrap, self.networks);
        if named && bootstrap.is_empty() {
            let text = "no bootstrap address is given: add it to the first two services with `backup: true`";
            import.report.note(&self.place, text);
        }
        let plan = Openshift {
            cluster,
            ingress_vips,
            bootstrap,
            machine_networks,
            ..Openshift::default()
        };
        let Some(mut writer) = import.report.take(&self.place, init::openshift(plan)) else {
            return;
        };
        if !named {
            writer.replace_comment(
                "ingress-http",
                "name",
                "The routers, wherever the checks find them.",
            );
        }
        let config = &mut import.writer.config;
        (writer.config.vrrp, writer.config.routes) =
            (std::mem::take(&mut config.vrrp), std::mem::take(&mut config.routes));
        writer.heading = std::mem::take(&mut import.writer.heading);
        import.writer = writer;
    }

    fn search_networks(&self, report: &mut Report) -> Vec<Node> {
        let text = "the file has no node addresses, so the checks look for nodes in the machine network; list the nodes if another cluster shares it, and bootstrap with `backup: true`";
        report.note(&self.networks_place, text);
        let mut room = MAX_SERVICE_BACKENDS - self.bootstrap.len().min(MAX_SERVICE_BACKENDS);
        let mut nodes = Vec::new();
        for network in &self.networks {
            let node = Node::parse(&network.to_string()).ok();
            match node.filter(|_| network.hosts().count() <= room) {
                Some(node) => {
                    room -= network.hosts().count();
                    nodes.push(node);
                }
                None => {
                    let text = format!(
                        "{network} is too large to search: add its nodes to each `backends`"
                    );
                    report.note(&self.networks_place, text);
                }
            }
        }
        nodes
    }

    /// Adds what it knows to a balancer that was imported.
    pub fn complete(self, import: &mut Import<'_>) {
        let services = import.writer.config.services.iter_mut();
        for service in services.filter(|each| lint::is_machine_config(each) && each.allow.is_none())
        {
            if !self.networks.is_empty() {
                service.allow = Some(self.networks.clone());
                let text =
                    format!("service \"{}\" now lets in the machine network only", service.name);
                import.report.note(&self.networks_place, text);
            }
        }
        let services = &import.writer.config.services;
        let api = services.iter().find(|service| lint::is_api(service));
        let ingress = services.iter().find(|service| service.ports.first == 443);
        let [api, ingress] =
            [api, ingress].map(|found| found.map_or(&[][..], |service| &service.vips));
        let Some(first) = api.first() else { return };
        let (listen, records) =
            (vec![SocketAddr::new(*first, 53)], init::openshift_records(api, ingress));
        import.writer.config.dns = Some(Dns { listen, records, ..writer::dns(&self.domain) });
        import.writer.dns_is_an_offer = true;
        import.writer.comment(
            "dns",
            "To serve the cluster's DNS from here too, add the nodes and uncomment:",
        );
    }
}
