//! MetalLB's resources, and the ConfigMap that came before them.

mod advertisement;
mod fields;
mod peer;
mod pool;
mod selector;

use std::collections::HashMap;

use super::objects::Objects;
use super::{Announcement, SourcePool};
use crate::import::among;
use crate::import::document::Item;
use crate::import::report::Report;
use crate::values::{Problem, quote};
use advertisement::Advertisement;
use fields::{Fields, report_unknown};
use lb_core::limits::MAX_POOLS;
use lb_core::model::Speaker;

/// What both forms have.
struct Resources<'a> {
    pools: Vec<Fields<'a>>,
    peers: Vec<Fields<'a>>,
    bfd_profiles: Vec<Fields<'a>>,
    /// The values of communities, by alias.
    aliases: HashMap<&'a str, &'a str>,
    layer2: Vec<Advertisement<'a>>,
    bgp: Vec<Advertisement<'a>>,
}

/// The pools, in the order in which MetalLB tries them, and a speaker if one is routed.
pub fn read<'a>(
    objects: &Objects<'a>,
    configs: &[Item<'a>],
    report: &mut Report,
) -> (Vec<SourcePool>, Option<Speaker>) {
    let mut all = Resources::of_objects(objects, report);
    configs.iter().for_each(|config| all.add_config(config, report));
    if let Some(extra) = all.pools.get(MAX_POOLS) {
        report.give_up(&extra.place, MAX_POOLS, "pools");
        return (Vec::new(), None);
    }
    for each in all.layer2.iter().chain(&all.bgp) {
        each.report_absent_pools(&all.pools, report);
    }
    let mut speaker = peer::speaker(&all.peers, &all.bfd_profiles, objects.of("Secret"), report);
    let (mut pools, mut routed) = (Vec::new(), Vec::new());
    for fields in &all.pools {
        let Some((rank, pool)) = pool::read(fields, objects.of("Namespace"), report) else {
            continue;
        };
        let [layer2, bgp] = [&all.layer2, &all.bgp].map(|list| {
            list.iter().filter(|each| each.selects(fields, report)).collect::<Vec<_>>()
        });
        let is_routed = layer2.is_empty() && speaker.is_some();
        if let Some(fault) = fault(!layer2.is_empty(), !bgp.is_empty(), speaker.is_some()) {
            report.leave_out(&fields.place, format!("pool {} {fault}", fields.title()));
        }
        let announcement = if is_routed {
            routed.push((fields, bgp));
            Announcement::Bgp
        } else {
            Announcement::Layer2 { interface: advertisement::interface(fields, &layer2, report) }
        };
        pools.push((rank, SourcePool { place: fields.place.clone(), pool, announcement }));
    }
    if let Some(first) = all.peers.first().filter(|_| routed.is_empty() && speaker.is_some()) {
        if pools.is_empty() {
            report
                .leave_out(&first.place, "the BGP peers are not imported, since no pool is given");
        } else {
            report.note(&first.place, "no pool is routed, so the BGP peers are not imported");
        }
        speaker = None;
    }
    if let Some(speaker) = &mut speaker {
        advertisement::set_attributes(speaker, &routed, &all.peers, &all.aliases, report);
    }
    pools.sort_by_key(|(rank, _)| *rank);
    (pools.into_iter().map(|(_, pool)| pool).collect(), speaker)
}

/// How a pool will be announced otherwise than it was.
fn fault(has_layer2: bool, has_bgp: bool, has_peers: bool) -> Option<&'static str> {
    Some(match (has_layer2, has_bgp, has_peers) {
        (true, true, true) => {
            "was announced by both ARP and BGP, and now only by ARP; remove its `vrrp` and add `bgp` to route it instead"
        }
        (false, true, false) => {
            "is for BGP, but there is no peer that can be imported, so it follows a VRRP group; give the BGPPeers too"
        }
        (false, false, false) => {
            "has no advertisement, so MetalLB does not announce it, but Fairlead will, by ARP; give its advertisement too, or remove the pool"
        }
        (false, false, true) => {
            "has no advertisement, so MetalLB does not announce it, but Fairlead will, by BGP; give its advertisement too, or remove the pool"
        }
        _ => return None,
    })
}

impl<'a> Resources<'a> {
    fn of_objects(objects: &Objects<'a>, report: &mut Report) -> Self {
        let kinds = [
            "IPAddressPool",
            "AddressPool",
            "BGPPeer",
            "BFDProfile",
            "Community",
            "L2Advertisement",
            "BGPAdvertisement",
        ];
        let [pools, old_pools, peers, bfd_profiles, communities, layer2, bgp] = kinds.map(|kind| {
            objects.of(kind).iter().map(|it| Fields::of_resource(it, report)).collect::<Vec<_>>()
        });
        pools.iter().for_each(|pool| pool.expect(pool::FIELDS, report));
        communities.iter().for_each(|each| each.expect("communities", report));
        let aliases = communities.iter().flat_map(|each| each.get("communities").items());
        let aliases = aliases.filter_map(|it| it.get("name").text().zip(it.get("value").text()));
        let mut all = Self {
            pools,
            peers,
            bfd_profiles,
            aliases: aliases.collect(),
            layer2: layer2.into_iter().map(|it| Advertisement::layer2(it, report)).collect(),
            bgp: bgp.into_iter().map(|it| Advertisement::bgp(it, report)).collect(),
        };
        old_pools.into_iter().for_each(|pool| all.add_old_pool(pool, report));
        all
    }

    fn add_config(&mut self, root: &Item<'a>, report: &mut Report) {
        // The old chart's values have it under this key.
        let config = root.search("configInline").pop().unwrap_or_else(|| root.clone());
        let known = "address-pools peers bfd-profiles bgp-communities";
        report_unknown(&config, |key| among(key, known), report);
        let entries = |key| config.get(key).items().into_iter().map(|it| Fields::of_old_entry(&it));
        self.peers.extend(entries("peers"));
        self.bfd_profiles.extend(entries("bfd-profiles"));
        let aliases = config.get("bgp-communities").entries();
        self.aliases.extend(aliases.iter().filter_map(|it| Some((it.key, it.text()?))));
        entries("address-pools").for_each(|pool| self.add_old_pool(pool, report));
    }

    /// Such a pool holds its own advertisements.
    fn add_old_pool(&mut self, pool: Fields<'a>, report: &mut Report) {
        pool.expect("protocol addresses autoAssign avoidBuggyIPs bgpAdvertisements", report);
        let is_bgp = pool.get("protocol").required(report, |text| match text {
            "bgp" => Ok(true),
            "layer2" => Ok(false),
            _ => Err(Problem::new(format!("{} is not known", quote(text)), "use layer2 or bgp")),
        });
        let listed = pool.get("bgpAdvertisements");
        let mut own = listed.items();
        if own.is_empty() || is_bgp != Some(true) {
            own = vec![listed.get("none")];
        }
        let own = own.into_iter().map(|item| Advertisement::of_pool(&pool, item, report));
        if is_bgp == Some(true) {
            self.bgp.extend(own)
        } else {
            self.layer2.extend(own)
        }
        self.pools.push(pool);
    }
}
