//! Decides which addresses, routes and rules this node should hold, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::DesiredVips;
use crate::netlink::change::GATEWAY_TABLE;
use crate::netlink::view::{Host, LOOPBACK, Route, Rule, is_link_local};
use lb_core::model::{self, Config, Placement};
use lb_core::status::VipStatus;

/// This node's part in one VRRP group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    pub holds: bool,
    /// It holds them beyond doubt, and so may draw their traffic here.
    pub announces: bool,
    /// How often another node has claimed the VIPs meanwhile.
    pub contests: u64,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub link: u32,
    pub net: IpNet,
    /// The index of its VRRP group. Such an address expires unless it is renewed.
    pub group: Option<usize>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub addresses: BTreeMap<IpAddr, Wanted>,
    pub routes: BTreeSet<Route>,
    pub rules: BTreeSet<Rule>,
    pub vips: Vec<VipStatus>,
    pub problems: Vec<String>,
}

impl Plan {
    /// `roles` has an entry for each of the configuration's VRRP groups.
    pub fn new(desired: &DesiredVips, host: &Host, roles: &[Role]) -> Self {
        let config = &*desired.config;
        let own: BTreeMap<_, _> = host.own.iter().map(|own| (own.net.addr(), own)).collect();
        let inherited: BTreeSet<_> = host.ours.iter().map(|ours| ours.net.addr()).collect();
        let vips = config.vips();
        let mut plan = Self::default();

        for &vip in &vips {
            let placement = config.placement(vip);
            let mut verdict = match placement {
                Placement::Vrrp(group) if roles[group].holds => Ok(roles[group].reason.clone()),
                Placement::Vrrp(group) => Err(roles[group].reason.clone()),
                _ => {
                    objection(desired, vip, inherited.contains(&vip)).map_or(Ok(String::new()), Err)
                }
            };
            if let Some(found) = own.get(&vip) {
                let (net, name) = (found.net, host.link_name(found.link));
                if let Placement::Vrrp(group) = placement {
                    plan.problems.push(format!(
                        "VIP {vip} of VRRP group {} is on {name} and Fairlead did not add it, so it cannot move; stop \
                         keepalived on this host, or run `ip address del {net} dev {name}`",
                        config.vrrp[group].id
                    ));
                } else if placement == Placement::Interface || verdict.is_ok() {
                    verdict = Ok(format!("the host's own address on {name}"));
                }
            } else if let Ok(reason) = &verdict {
                verdict = match place(vip, placement, config, host) {
                    Some(wanted) => {
                        plan.addresses.insert(vip, wanted);
                        Ok(if reason.is_empty() {
                            format!("on {}", host.link_name(wanted.link))
                        } else {
                            reason.clone()
                        })
                    }
                    None => Err("its interface is missing".into()),
                };
            }
            let placement = match placement {
                Placement::Vrrp(_) => "vrrp",
                Placement::Routed => "routed",
                Placement::Interface if own.contains_key(&vip) => "host",
                Placement::Interface => "interface",
            };
            let present = verdict.is_ok();
            let (Ok(reason) | Err(reason)) = verdict;
            plan.vips.push(VipStatus {
                address: vip,
                present,
                placement: placement.into(),
                reason,
            });
        }

        for &source in &config.nat_sources {
            if !own.contains_key(&source) && vips.binary_search(&source).is_err() {
                plan.addresses.extend(
                    place(source, Placement::Interface, config, host)
                        .map(|wanted| (source, wanted)),
                );
            }
        }
        let present: BTreeSet<_> = plan.present().collect();
        for route in config.routes.iter().filter(|route| present.contains(&route.vip)) {
            plan.add_route(route, config, host);
        }
        if config.bgp.as_ref().is_some_and(|bgp| bgp.reply_via_gateway) {
            let routed =
                present.into_iter().filter(|vip| config.placement(*vip) == Placement::Routed);
            routed.for_each(|vip| plan.reply_via_gateway(vip, config, host));
        }
        plan.problems.dedup();
        plan
    }

    pub fn present(&self) -> impl Iterator<Item = IpAddr> {
        self.vips.iter().filter(|vip| vip.present).map(|vip| vip.address)
    }

    fn add_route(&mut self, route: &model::Route, config: &Config, host: &Host) {
        let names_its_link = route.via.is_some_and(|via| !is_link_local(via));
        let interface =
            route.interface.as_ref().or(config.interfaces.first().filter(|_| !names_its_link));
        let link = interface.and_then(|name| host.link(name));
        if let (Some(name), None) = (interface, link) {
            self.problems
                .push(format!("cannot add the route to {}: interface {name} is missing", route.to));
            return;
        }
        self.routes.insert(Route {
            table: route.table,
            to: route.to.trunc(),
            metric: route.metric.filter(|metric| *metric != 0).unwrap_or(default_metric(route.to)),
            via: route.via,
            link: link.map(|link| link.index),
        });
    }

    fn reply_via_gateway(&mut self, vip: IpAddr, config: &Config, host: &Host) {
        let served = host.served(&config.interfaces);
        let listed = |index| served.iter().any(|link| link.index == index);
        let subnets: Vec<_> = host
            .own
            .iter()
            .filter(|own| own.net.addr().is_ipv4() == vip.is_ipv4() && listed(own.link))
            .filter(|own| {
                !is_link_local(own.net.addr()) && own.net.prefix_len() < own.net.max_prefix_len()
            })
            .collect();
        if subnets.is_empty() {
            return;
        }
        let speaker = config.bgp.iter().filter_map(|bgp| bgp.speaker.as_ref());
        let neighbors = speaker.flat_map(|speaker| &speaker.neighbors).filter_map(|neighbor| {
            subnets
                .iter()
                .find(|own| own.net.contains(&neighbor.address))
                .map(|own| (neighbor.address, own.link))
        });
        let mut gateways = host.gateways.iter().copied().chain(neighbors);
        let Some((gateway, link)) =
            gateways.find(|(gateway, _)| gateway.is_ipv4() == vip.is_ipv4())
        else {
            let family = if vip.is_ipv4() { "IPv4" } else { "IPv6" };
            self.problems.push(format!(
                "reply_via_gateway needs an {family} default route or BGP neighbour"
            ));
            return;
        };
        let to = IpNet::new_assert(vip, 0).trunc();
        let metric = default_metric(to);
        self.routes.insert(Route {
            table: GATEWAY_TABLE,
            to,
            metric,
            via: Some(gateway),
            link: Some(link),
        });
        self.rules.extend(subnets.iter().map(|own| Rule { from: vip, to: own.net.trunc() }));
    }
}

/// Why a VIP outside VRRP should not be here.
fn objection(desired: &DesiredVips, vip: IpAddr, inherited: bool) -> Option<String> {
    if desired.fault.is_some() {
        desired.fault.clone()
    } else if desired.waiting {
        (!inherited).then(|| "waiting for flow sync and the first checks".into())
    } else {
        desired.withdrawn.get(&vip).cloned()
    }
}

fn place(address: IpAddr, placement: Placement, config: &Config, host: &Host) -> Option<Wanted> {
    let alone = |link| Wanted { link, net: address.into(), group: None };
    match placement {
        Placement::Interface => Some(alone(host.home_of(address, &config.interfaces)?.index)),
        Placement::Routed => Some(alone(LOOPBACK)),
        Placement::Vrrp(index) => {
            let group = &config.vrrp[index];
            let net = *group.vips.iter().find(|net| net.addr() == address)?;
            Some(Wanted { link: host.link(&group.interface)?.index, net, group: Some(index) })
        }
    }
}

/// What the kernel gives a route that names none.
fn default_metric(to: IpNet) -> u32 {
    if to.addr().is_ipv4() { 0 } else { 1024 }
}
