//! Sorts a cluster's objects by kind.

use std::collections::HashMap;

use super::kube_vip;
use crate::import::among;
use crate::import::document::Item;
use crate::import::report::Report;
use crate::values::quote;

pub const METALLB_KINDS: &str =
    "IPAddressPool AddressPool L2Advertisement BGPAdvertisement BGPPeer BFDProfile Community";
/// They hold no setting.
const METALLB_STATES: &str = "ServiceL2Status ServiceBGPStatus ConfigurationState";

fn kind<'a>(object: &Item<'a>) -> &'a str {
    object.get("kind").text().unwrap_or_default().trim()
}

fn is_metallb(object: &Item<'_>) -> bool {
    match object.get("apiVersion").text() {
        Some(version) if version.contains("metallb.") => true,
        // Other projects have kinds of these names.
        Some(version) if version.contains('.') => false,
        _ => among(kind(object), METALLB_KINDS),
    }
}

fn is_list(object: &Item<'_>) -> bool {
    kind(object).ends_with("List")
}

/// Whether the object's file is one for this module. `kubectl` prints an empty list for a kind
/// that the cluster has none of.
pub fn is_read(object: &Item<'_>) -> bool {
    is_metallb(object)
        || among(kind(object), "Namespace Service")
        || is_list(object) && object.get("items").items().is_empty()
        || object.data().iter().map(|entry| entry.key).any(takes_key(object))
}

/// Tells which keys under the object's `data` are settings, and so are not files.
pub fn takes_key(object: &Item<'_>) -> impl Fn(&str) -> bool + use<> {
    let (takes_all, is_secret) = (kube_vip::is_config_map(object), kind(object) == "Secret");
    move |key| takes_all || is_secret && among(key, "username password")
}

pub fn name<'a>(object: &Item<'a>) -> &'a str {
    object.get("metadata").get("name").text().unwrap_or_default()
}

pub fn namespace<'a>(object: &Item<'a>) -> Option<&'a str> {
    object.get("metadata").get("namespace").text()
}

#[derive(Default)]
pub struct Objects<'a> {
    by_kind: HashMap<&'a str, Vec<Item<'a>>>,
    pub kube_vip: Vec<Item<'a>>,
}

impl<'a> Objects<'a> {
    pub fn sort(all: impl Iterator<Item = Item<'a>>, report: &mut Report) -> Self {
        let (mut objects, mut unread) = (Self::default(), Vec::new());
        for mut object in all.filter(|object| !is_list(object)) {
            let kinds: Vec<_> =
                object.entries().into_iter().filter(|it| it.key == "kind").collect();
            if let [_, second, ..] = &kinds[..] {
                let help = "put a `---` line between the objects";
                report.error(&second.place, "this object has a second `kind`", help);
            }
            let kind = kind(&object);
            object.place = object.get("kind").place;
            if kube_vip::is_config_map(&object) {
                objects.kube_vip.push(object);
            } else if among(kind, "Namespace Service Secret ConfigMap")
                || is_metallb(&object) && among(kind, METALLB_KINDS)
            {
                objects.by_kind.entry(kind).or_default().push(object);
            } else if !is_metallb(&object) || kind == "MetalLB" {
                unread.push((kind, object.place));
            } else if !among(kind, METALLB_STATES) {
                let text = format!("{} is not known as a kind of MetalLB's", quote(kind));
                report.leave_out(&object.place, text);
            }
        }
        unread.sort_by_key(|(kind, _)| *kind);
        unread.dedup_by_key(|(kind, _)| *kind);
        for (kind, place) in unread {
            report.note(&place, format!("objects of kind {} are not read", quote(kind)));
        }
        objects
    }

    pub fn of(&self, kind: &str) -> &[Item<'a>] {
        self.by_kind.get(kind).map_or(&[], Vec::as_slice)
    }
}
