//! The ConfigMap of kube-vip's cloud provider.

use std::collections::HashMap;

use super::{Announcement, SourcePool, ranges};
use crate::import::among;
use crate::import::document::Item;
use crate::import::report::{Report, lost, unknown};
use crate::values::{self, quote};
use crate::writer;
use lb_core::limits::MAX_POOLS;
use lb_core::model::AddressRange;

const GLOBAL: &str = "global";

/// Splits a key such as `range-web` into its setting and its namespace.
fn split(key: &str) -> Option<(&'static str, &str)> {
    ["cidr", "range", "interface", "allow-share"].into_iter().find_map(|setting| {
        let scope = key.strip_prefix(setting)?.strip_prefix('-')?;
        values::namespace(scope).is_ok().then_some((setting, scope))
    })
}

pub fn is_config_map(object: &Item<'_>) -> bool {
    let is_pool = |entry: &Item<'_>| matches!(split(entry.key), Some(("cidr" | "range", _)));
    object.get("kind").text() != Some("Secret") && object.get("data").entries().iter().any(is_pool)
}

pub fn read(object: &Item<'_>, report: &mut Report) -> Vec<SourcePool> {
    let data = object.get("data");
    let entries = data.entries();
    let settings: HashMap<_, _> =
        entries.iter().filter_map(|entry| Some((split(entry.key)?, entry))).collect();
    let find =
        |setting, scope| [scope, GLOBAL].into_iter().find_map(|it| settings.get(&(setting, it)));
    let skips_ends = data.get("skip-end-ips-in-cidr").text() == Some("true");
    let mut pools: Vec<SourcePool> = Vec::new();
    for entry in &entries {
        let Some((setting @ ("cidr" | "range"), scope)) = split(entry.key) else {
            report_other(entry, report);
            continue;
        };
        // Even the global network wins over a namespace's own range.
        let used = find("cidr", scope).or(find("range", scope));
        if let Some(used) = used.filter(|used| !std::ptr::eq(**used, entry)) {
            let text = format!("kube-vip uses `{}` instead, so this is not imported", used.key);
            report.note(&entry.place, text);
            continue;
        }
        let addresses = addresses(entry, skips_ends && setting == "cidr", report);
        let interface =
            find("interface", scope).and_then(|it| it.optional(report, values::interface));
        let is_twin = |other: &&mut SourcePool| {
            other.pool.addresses == addresses && other.pool.name != GLOBAL && scope != GLOBAL
        };
        if let Some(twin) = pools.iter_mut().find(is_twin) {
            twin.pool.namespaces.push(scope.into());
        } else if pools.len() > MAX_POOLS {
            break;
        } else if !addresses.is_empty() {
            let mut pool = writer::pool(scope, addresses);
            pool.namespaces.extend((scope != GLOBAL).then(|| scope.into()));
            let announcement = Announcement::Layer2 { interface };
            pools.push(SourcePool { place: entry.place.clone(), pool, announcement });
        }
    }
    pools.sort_by_key(|each| each.pool.namespaces.is_empty());
    if let [_, .., global] = &pools[..]
        && global.pool.namespaces.is_empty()
    {
        let text = "a namespace whose own pool is full now takes addresses from this one";
        report.note(&global.place, text);
    }
    let text = "the ConfigMap does not say how kube-vip announces, so ARP is assumed; for BGP, add `bgp` and remove each pool's `vrrp`";
    report.note(&object.place, text);
    pools
}

fn addresses(entry: &Item<'_>, skips_ends: bool, report: &mut Report) -> Vec<AddressRange> {
    let mut found = Vec::new();
    for text in entry.required(report, Ok).into_iter().flat_map(|list| list.split(',')) {
        if among(text.trim(), "0.0.0.0/32 ::/128") {
            let text = "addresses by DHCP are not carried over: give these Services a pool";
            report.leave_out(&entry.place, text);
        } else {
            found.extend(ranges::read(text.trim(), &entry.place, report));
        }
    }
    let mut found = ranges::merged(found);
    if skips_ends {
        found = ranges::without_network_ends(&found);
    }
    ranges::without_0_and_255(&found, &entry.place, report)
}

fn report_other(entry: &Item<'_>, report: &mut Report) {
    let (place, value) = (&entry.place, entry.text().unwrap_or_default());
    match (entry.key, split(entry.key)) {
        ("search-order", _) if value == "desc" => {
            report.note(place, lost(entry.key, "a new Service gets the lowest free address"));
        }
        (_, Some(("allow-share", scope))) if among(value, "1 t T true True TRUE") => {
            let text = "new Services share an address only by the annotation `fairlead/share`";
            report.note(place, lost(entry.key, text));
            if scope == GLOBAL {
                let text = format!(
                    "with {}, two namespaces may have one address, and both keep it only with the same `fairlead/share`",
                    quote(entry.key)
                );
                report.leave_out(place, text);
            }
        }
        ("search-order" | "skip-end-ips-in-cidr", _) | (_, Some(_)) => {}
        (key, None) => report.leave_out(place, unknown(key, "kube-vip")),
    }
}
