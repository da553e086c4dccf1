//! Finds the interface by which the balancers' packets come.

use std::net::IpAddr;

use anyhow::{Result, bail};
use ipnet::IpNet;
use lb_core::model::{AddressRange, Config, Service};
use lb_core::topology::{Host, Link};

use super::ClusterView;
use super::config::lists;

/// Takes the first rule that leaves one Ethernet interface.
pub fn choose<'a>(
    config: &Config,
    services: &[&Service],
    host: &'a Host,
    cluster: &ClusterView,
) -> Result<&'a Link> {
    let ethernet = || host.links.values().filter(|link| link.mac.is_some());
    let having = |test: &dyn Fn(&IpNet) -> bool| -> Vec<_> {
        let has = |link: &&Link| host.addresses.iter().any(|it| it.0 == link.index && test(&it.1));
        ethernet().filter(has).collect()
    };
    let is_backend = |address: IpAddr| services.iter().any(|service| lists(service, address));
    let mut rules = vec![
        ethernet().filter(|link| host.addresses_on(link.index).any(is_backend)).collect(),
        config.interfaces.iter().filter_map(|name| host.link(name)).collect(),
        having(&|net| services.iter().flat_map(|it| &it.vips).any(|vip| net.contains(vip))),
    ];
    if let Some(kubernetes) = &config.kubernetes {
        let has_pool = |net: &IpNet| {
            let subnet = AddressRange::from(*net);
            let mut ranges = kubernetes.pools.iter().flat_map(|pool| &pool.addresses);
            // kube-proxy's IPVS mode puts each Service's address on a dummy device.
            subnet.size() > 1 && ranges.any(|it| it.first <= subnet.last && subnet.first <= it.last)
        };
        rules.splice(..0, [having(&|net| Some(net.addr()) == cluster.node_ip), having(&has_pool)]);
        rules.push(ethernet().filter(|it| host.addresses_on(it.index).next().is_some()).collect());
        rules.push(ethernet().filter(|it| Some(it.index) == cluster.link_to_pools).collect());
    }
    let mut rules = rules.iter().filter(|found| !found.is_empty());
    // A node has many devices, so there a later rule may settle what an earlier one leaves open.
    let settled = rules.clone().find(|found| found.len() == 1 && config.kubernetes.is_some());
    match settled.or(rules.next()).map_or(&[][..], Vec::as_slice) {
        [link] => Ok(link),
        [] => bail!(
            "no interface here has the address of a backend, a name that the file lists, or the subnet of a VIP\n  help: give --interface NAME"
        ),
        several => {
            let names: Vec<_> = several.iter().map(|link| link.name.as_str()).collect();
            bail!(
                "the balancer's packets could come by {}\n  help: give --interface NAME",
                names.join(" or ")
            )
        }
    }
}
