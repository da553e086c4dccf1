//! Which interfaces the result lists.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use lb_core::limits::MAX_INTERFACES;
use lb_core::model::{Config, Location};

use super::Import;
use super::report::Place;

impl Import<'_> {
    pub(super) fn choose_interfaces(&mut self, place: &Place) {
        let (config, given) = (&mut self.writer.config, &self.options.interfaces);
        let elsewhere: Vec<_> = config
            .vrrp
            .iter()
            .flat_map(|group| &group.vips)
            .flat_map(|vip| vip.interface.clone())
            .collect();
        let on_one = elsewhere.is_empty()
            && config.vrrp.windows(2).all(|pair| pair[0].interface == pair[1].interface);
        for group in config.vrrp.iter_mut().filter(|group| !given.contains(&group.interface)) {
            if let Some(first) = given.first().filter(|_| on_one || group.interface.is_empty()) {
                let text =
                    format!("VRRP group {} runs on {first}, as `--interface` says", group.id);
                self.report.note(place, text);
                group.interface.clone_from(first);
            }
        }
        let mut seen = HashSet::new();
        let of_vips =
            config.vrrp.iter().flat_map(|it| it.vips.iter().map(|vip| it.interface_of(vip)));
        let pools = config.kubernetes.iter().flat_map(|it| &it.pools);
        let followed: HashSet<_> = pools.filter_map(|pool| pool.vrrp).collect();
        // A link that only carries adverts may still lead to the backends, unless the user knows better.
        let of_adverts =
            config.vrrp.iter().filter(|it| given.is_empty() || followed.contains(&it.id));
        let of_adverts = of_adverts.map(|group| &group.interface);
        let named = given.iter().chain(of_vips).chain(of_adverts);
        config.interfaces = named.filter(|name| seen.insert(*name)).cloned().collect();
        for name in towards_backends(config, &self.options.networks) {
            self.report
                .note(place, format!("{name} is listed too, since backends are on its network"));
            config.interfaces.push(name.clone());
        }
        if config.interfaces.len() > MAX_INTERFACES {
            self.report.give_up(place, MAX_INTERFACES, "interfaces");
        }
        let needed = !config.services.is_empty() || self.vips.is_asking();
        let only_pools = !needed && config.vrrp.iter().all(|group| group.vips.is_empty());
        if config.kubernetes.is_some()
            && only_pools
            && config.interfaces.iter().all(String::is_empty)
        {
            config.interfaces.clear();
            let text = "With no `interface`, Fairlead takes the node's own, or else the one on a pool's subnet.";
            self.writer.comment("kubernetes", text);
            return;
        }
        let lacking =
            needed && config.interfaces.is_empty() || config.interfaces.contains(&String::new());
        if lacking && self.vips.may_ask && self.report.errors.is_empty() {
            let help = "add `--interface NAME`, as `ip link` shows it on the balancer";
            self.report.error(
                place,
                "the files do not say which interface traffic arrives on",
                help,
            );
        }
    }
}

/// A proxy reaches its servers by any interface, and Fairlead only by a listed one. This host is
/// taken for the balancer if a listed interface is on a VIP's network.
fn towards_backends<'a>(config: &Config, networks: &'a [(String, IpNet)]) -> BTreeSet<&'a String> {
    let (listed, others): (Vec<_>, Vec<_>) =
        networks.iter().partition(|(name, _)| config.interfaces.contains(name));
    let is_near = |address: &IpAddr| listed.iter().any(|(_, network)| network.contains(address));
    if !config.vips().iter().any(is_near) {
        return BTreeSet::new();
    }
    let is_own = |address: &IpAddr| networks.iter().any(|(_, own)| own.addr() == *address);
    // The connections of `forward: proxy` follow the host's routes.
    let forwarded = config.services.iter().filter(|service| !service.forward.is_proxied());
    let backends = forwarded.flat_map(|service| &service.backends);
    let addresses = backends.filter_map(|backend| match backend.location {
        Location::Address(address) => Some(address),
        _ => None,
    });
    let far: BTreeSet<_> = addresses.collect();
    let far: BTreeSet<_> = far.into_iter().filter(|it| !is_near(it) && !is_own(it)).collect();
    let has_any =
        |network: &IpNet| far.range(network.network()..=network.broadcast()).next().is_some();
    others.into_iter().filter(|(_, network)| has_any(network)).map(|(name, _)| name).collect()
}
