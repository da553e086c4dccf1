//! An `L2Advertisement` or a `BGPAdvertisement`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::fields::Fields;
use super::selector::Selectors;
use crate::import::document::Item;
use crate::import::report::{Place, Report, lost};
use crate::sections;
use crate::values::{self, quote};
use lb_core::model::Speaker;

const LAYER2_FIELDS: &str = "ipAddressPools ipAddressPoolSelectors nodeSelectors serviceSelectors \
    interfaces preferredNodeSelectors";
const BGP_FIELDS: &str = "ipAddressPools ipAddressPoolSelectors nodeSelectors serviceSelectors \
    peers aggregationLength aggregationLengthV6 localPref communities";

pub struct Advertisement<'a> {
    fields: Fields<'a>,
    pools: Vec<Item<'a>>,
    selectors: Selectors<'a>,
    /// About the steps that it takes to read it for one more pool.
    cost: usize,
}

impl<'a> Advertisement<'a> {
    pub fn layer2(fields: Fields<'a>, report: &mut Report) -> Self {
        if let Some(item) = fields.given("preferredNodeSelectors") {
            report.note(&item.place, lost(item.key, "the VRRP `priority` chooses the master"));
        }
        Self::new(fields, LAYER2_FIELDS, report)
    }

    pub fn bgp(fields: Fields<'a>, report: &mut Report) -> Self {
        Self::new(fields, BGP_FIELDS, report)
    }

    pub fn of_pool(pool: &Fields<'a>, item: Item<'a>, report: &mut Report) -> Self {
        let known = "aggregationLength aggregationLengthV6 localPref communities";
        Self { pools: vec![pool.name.clone()], ..Self::new(pool.within(item), known, report) }
    }

    fn new(fields: Fields<'a>, known: &'static str, report: &mut Report) -> Self {
        fields.expect(known, report);
        if let Some(item) = fields.given("nodeSelectors") {
            let text = "every balancer announces the pools, so run Fairlead only on those nodes";
            report.leave_out(&item.place, lost(item.key, text));
        }
        if let Some(item) = fields.given("serviceSelectors") {
            report
                .leave_out(&item.place, lost(item.key, "every Service of the pools is announced"));
        }
        let mut pools = fields.get("ipAddressPools").items();
        pools.retain(|item| item.optional(report, Ok).is_some());
        let lists = ["interfaces", "peers", "communities"].map(|key| fields.get(key).items().len());
        let selectors = Selectors::read(&fields.get("ipAddressPoolSelectors"), report);
        Self { cost: 500 + 50 * lists.iter().sum::<usize>(), pools, selectors, fields }
    }

    pub fn selects(&self, pool: &Fields<'a>, report: &mut Report) -> bool {
        report.spend(&self.fields.place, 20 + self.pools.len())
            && (self.pools.is_empty() && self.selectors.is_empty()
                || self.pools.iter().any(|item| item.text() == Some(pool.name()))
                || self.selectors.matches(&pool.labels, report))
            && report.spend(&self.fields.place, self.cost)
    }

    pub fn report_absent_pools(&self, pools: &[Fields<'_>], report: &mut Report) {
        if pools.is_empty() {
            let text = "this advertisement is not imported, since no IPAddressPool is given";
            return report.leave_out(&self.fields.place, text);
        }
        for (item, name) in self.pools.iter().filter_map(|item| Some((item, item.text()?))) {
            if report.spend(&item.place, pools.len()) && pools.iter().all(|it| it.name() != name) {
                report.leave_out(&item.place, format!("no pool named {} is given", quote(name)));
            }
        }
    }

    fn aggregates(&self, report: &mut Report) -> bool {
        let lengths =
            [("aggregationLength", 32), ("aggregationLengthV6", 128)].map(|(key, host)| {
                let is_short = self.fields.number(key, host, report).is_some_and(|it| it < host);
                if is_short {
                    let item = self.fields.get(key);
                    let text =
                        "each address is announced as a host route, which the routers must accept";
                    report.leave_out(&item.place, lost(item.key, text));
                }
                is_short
            });
        lengths.contains(&true)
    }
}

/// The one interface that a pool's advertisements are limited to.
pub fn interface(
    pool: &Fields<'_>,
    advertisements: &[&Advertisement<'_>],
    report: &mut Report,
) -> Option<String> {
    let lists: Vec<_> =
        advertisements.iter().map(|it| it.fields.get("interfaces").items()).collect();
    if lists.iter().any(Vec::is_empty) {
        return None;
    }
    let names = lists.iter().flatten().filter_map(|it| it.optional(report, values::interface));
    let mut names: BTreeSet<_> = names.collect();
    if names.len() > 1 {
        let text = format!(
            "pool {} was announced on several interfaces, and now only on its VRRP group's",
            pool.title()
        );
        report.leave_out(&lists[0][0].place, text);
        return None;
    }
    names.pop_first()
}

/// Fairlead gives all its routes the same attributes, so it takes those that all the pools have.
pub fn set_attributes(
    speaker: &mut Speaker,
    routed: &[(&Fields<'_>, Vec<&Advertisement<'_>>)],
    peers: &[Fields<'_>],
    aliases: &HashMap<&str, &str>,
    report: &mut Report,
) {
    let mut communities: BTreeMap<u32, (usize, Place)> = BTreeMap::new();
    let (mut preferences, mut count) = (BTreeMap::new(), 0);
    for (pool, all) in routed.iter().filter(|(_, all)| !all.is_empty()) {
        count += 1;
        report_other_peers(pool, all, peers, report);
        let (aggregates, hosts): (Vec<&Advertisement<'_>>, _) =
            all.iter().partition(|each| each.aggregates(report));
        let mut own = HashSet::new();
        for Advertisement { fields, .. } in if hosts.is_empty() { aggregates } else { hosts } {
            let preference = fields.number("localPref", u32::MAX, report);
            let place = fields.get("localPref").place;
            preferences.entry(preference.unwrap_or(speaker.local_pref)).or_insert(place);
            for item in fields.get("communities").items() {
                if let Some(value) = community(&item, aliases, report).filter(|it| own.insert(*it))
                {
                    communities.entry(value).or_insert((0, item.place)).0 += 1;
                }
            }
        }
    }
    for (value, (pools, place)) in communities {
        if pools == count {
            speaker.communities.push(value);
        } else {
            let text = "this community is not carried over: only some pools have it, and `communities` is for every route";
            report.leave_out(&place, text);
        }
    }
    speaker.local_pref = preferences.pop_first().map_or(speaker.local_pref, |(lowest, _)| lowest);
    for (preference, place) in preferences {
        let text = format!(
            "the local preference {preference} is not carried over: every route has {}",
            speaker.local_pref
        );
        report.leave_out(&place, text);
    }
}

fn report_other_peers(
    pool: &Fields<'_>,
    advertisements: &[&Advertisement<'_>],
    peers: &[Fields<'_>],
    report: &mut Report,
) {
    let lists: Vec<_> = advertisements.iter().map(|it| it.fields.get("peers").items()).collect();
    let named: HashSet<_> = lists.iter().flatten().filter_map(Item::text).collect();
    if !lists.iter().any(Vec::is_empty) && peers.iter().any(|peer| !named.contains(peer.name())) {
        let text = format!("pool {} is now announced to every neighbour", pool.title());
        report.leave_out(&lists[0][0].place, lost("peers", &text));
    }
}

fn community(item: &Item<'_>, aliases: &HashMap<&str, &str>, report: &mut Report) -> Option<u32> {
    let written = item.optional(report, Ok)?;
    let text = aliases.get(written).copied().unwrap_or(written);
    let cause = match text.matches(':').count() {
        0 => "no given Community defines it",
        1 => return report.take(&item.place, sections::community(text)),
        _ => "Fairlead sends no large communities",
    };
    report.leave_out(
        &item.place,
        format!("community {} is not carried over: {cause}", quote(written)),
    );
    None
}
