//! An `IPAddressPool`, or an older pool.

use super::fields::Fields;
use super::selector::Selectors;
use crate::import::cluster::{objects, ranges};
use crate::import::document::Item;
use crate::import::report::{Report, lost};
use crate::{values, writer};
use lb_core::model::AddressPool;

pub const FIELDS: &str = "addresses autoAssign avoidBuggyIPs serviceAllocation";

/// The order in which MetalLB tries pools.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Priority(u32),
    Allocated,
    General,
}

pub fn read<'a>(
    fields: &Fields<'a>,
    namespaces: &[Item<'a>],
    report: &mut Report,
) -> Option<(Rank, AddressPool)> {
    let listed = fields.get("addresses");
    if listed.items().is_empty() {
        let help = "add it, and check that the file is whole and rightly indented";
        report.error(&listed.place, "`addresses` is missing", help);
    }
    let range = |item: &Item<'_>| ranges::read(item.optional(report, Ok)?, &item.place, report);
    let mut addresses = ranges::merged(listed.items().iter().filter_map(range).collect());
    if fields.flag("avoidBuggyIPs", report) == Some(true) {
        addresses = ranges::without_0_and_255(&addresses, &listed.place, report);
    }
    let mut pool = writer::pool(&fields.name.required(report, values::name)?, addresses);
    pool.auto_assign = fields.flag("autoAssign", report).unwrap_or(true);
    let allocation = fields.get("serviceAllocation");
    if allocation.is_empty() {
        return Some((Rank::General, pool));
    }
    if !allocation.is_map() {
        let message = "serviceAllocation: expected keys with values";
        report.error(&allocation.place, message, "check the indentation");
    }
    let allocation = fields.within(allocation);
    allocation.expect("priority namespaces namespaceSelectors serviceSelectors", report);
    restrict(&mut pool, &allocation, namespaces, report);
    let priority = allocation.number("priority", u32::MAX, report);
    Some((priority.map_or(Rank::Allocated, Rank::Priority), pool))
}

fn restrict<'a>(
    pool: &mut AddressPool,
    allocation: &Fields<'a>,
    namespaces: &[Item<'a>],
    report: &mut Report,
) {
    let listed = allocation.get("namespaces").items();
    pool.namespaces =
        listed.iter().filter_map(|it| it.optional(report, values::namespace)).collect();
    if let Some(item) = allocation.given("namespaceSelectors") {
        let selectors = Selectors::read(&item, report);
        for each in namespaces {
            if selectors.matches(&each.get("metadata").get("labels"), report) {
                let name = values::namespace(objects::name(each));
                pool.namespaces.extend(report.take(&each.place, name));
            }
        }
        if pool.namespaces.is_empty() {
            pool.auto_assign = false;
            let text = "no given Namespace matches, so the pool is open to any Service that asks for it, and to no other; give `kubectl get namespaces -o yaml` too";
            report.leave_out(&item.place, lost(item.key, text));
        } else if namespaces.is_empty() {
            let text = "only the namespaces that are named may use the pool; give `kubectl get namespaces -o yaml` too";
            report.leave_out(&item.place, lost(item.key, text));
        } else {
            report.note(
                &item.place,
                "the pool lists the namespaces that match now; add later ones to it",
            );
        }
    }
    pool.namespaces.sort_unstable();
    pool.namespaces.dedup();
    if let Some(item) = allocation.given("serviceSelectors") {
        pool.auto_assign = false;
        let text =
            "the pool is now for any Service that asks for it by the annotation `fairlead/pool`";
        report.leave_out(&item.place, lost(item.key, text));
    }
}
