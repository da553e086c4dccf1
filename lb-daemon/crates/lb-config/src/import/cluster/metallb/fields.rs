//! One reader for a resource's `spec` and for its counterpart in the old ConfigMap.

use crate::import::among;
use crate::import::cluster::objects;
use crate::import::document::Item;
use crate::import::report::{Place, Report, unknown};
use crate::values::{self, quote};

/// Each is a resource's field, with other capitals and dashes.
const OLD_KEYS: &str = "auto-assign avoid-buggy-ips bgp-advertisements aggregation-length \
    aggregation-length-v6 localpref my-asn peer-asn peer-address source-address peer-port hold-time \
    keepalive-time router-id node-selectors bfd-profile ebgp-multihop receive-interval \
    transmit-interval detect-multiplier echo-interval echo-mode passive-mode minimum-ttl";

#[derive(Clone)]
pub struct Fields<'a> {
    pub place: Place,
    pub name: Item<'a>,
    pub namespace: Option<&'a str>,
    pub labels: Item<'a>,
    spec: Item<'a>,
    is_old: bool,
}

impl<'a> Fields<'a> {
    pub fn of_resource(object: &Item<'a>, report: &mut Report) -> Self {
        report_unknown(object, |key| among(key, "apiVersion kind metadata spec status"), report);
        let (metadata, spec) = (object.get("metadata"), object.get("spec"));
        if !spec.is_empty() && !spec.is_map() {
            report.error(&spec.place, "spec: expected keys with values", "check the indentation");
        }
        // A `spec` that is indented too far would select every pool.
        let is_known = |key: &str| key != "spec" && !key.starts_with("ipAddressPool");
        report_unknown(&metadata, is_known, report);
        Self {
            place: object.place.clone(),
            name: metadata.get("name"),
            namespace: objects::namespace(object),
            labels: metadata.get("labels"),
            spec,
            is_old: false,
        }
    }

    pub fn of_old_entry(entry: &Item<'a>) -> Self {
        Self {
            place: entry.place.clone(),
            name: entry.get("name"),
            namespace: None,
            labels: entry.get("labels"),
            spec: entry.clone(),
            is_old: true,
        }
    }

    /// The fields of `item`, which is one of these fields' values.
    pub fn within(&self, item: Item<'a>) -> Self {
        Self { place: item.place.clone(), spec: item, ..self.clone() }
    }

    pub fn name(&self) -> &'a str {
        self.name.text().unwrap_or_default()
    }

    pub fn title(&self) -> String {
        quote(self.name())
    }

    fn spelling(&self, field: &'static str) -> &'static str {
        let is_same = |old: &&str| {
            let letters = old.bytes().filter(|byte| *byte != b'-');
            self.is_old && letters.eq(field.bytes().map(|byte| byte.to_ascii_lowercase()))
        };
        OLD_KEYS.split_ascii_whitespace().find(is_same).unwrap_or(field)
    }

    pub fn get(&self, field: &'static str) -> Item<'a> {
        self.spec.get(self.spelling(field))
    }

    /// The field, if it says anything. `kubectl` prints some that are unset as `{}`.
    pub fn given(&self, field: &'static str) -> Option<Item<'a>> {
        Some(self.get(field)).filter(Item::has_text)
    }

    pub fn flag(&self, field: &'static str, report: &mut Report) -> Option<bool> {
        self.get(field).optional(report, values::flag)
    }

    /// MetalLB takes 0 for unset.
    pub fn number(&self, field: &'static str, most: u32, report: &mut Report) -> Option<u32> {
        self.get(field).optional(report, |text| values::number(text, 0..=most)).filter(|n| *n != 0)
    }

    /// Reports each field that is not among `known`.
    pub fn expect(&self, known: &'static str, report: &mut Report) {
        let known: Vec<_> = known.split_ascii_whitespace().map(|it| self.spelling(it)).collect();
        report_unknown(
            &self.spec,
            |key| known.contains(&key) || self.is_old && key == "name",
            report,
        );
    }
}

pub fn report_unknown(item: &Item<'_>, is_known: impl Fn(&str) -> bool, report: &mut Report) {
    for entry in item.entries().iter().filter(|entry| !is_known(entry.key)) {
        report.leave_out(&entry.place, unknown(entry.key, "MetalLB"));
    }
}
