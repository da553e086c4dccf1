//! Looks through a cluster's Services for those that would not be served as before.

use std::collections::{BTreeSet, HashMap};

use super::objects::{name, namespace};
use crate::import::document::Item;
use crate::import::report::Report;
use crate::values::quote;

fn class<'a>(service: &Item<'a>) -> Option<&'a str> {
    service.get("spec").get("loadBalancerClass").text()
}

fn sharing_key<'a>(service: &Item<'a>) -> Option<&'a str> {
    let annotations = service.get("metadata").get("annotations");
    ["fairlead/share", "metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"]
        .into_iter()
        .find_map(|name| annotations.get(name).text())
}

/// Returns the class that all the Services with an address have.
pub fn review(services: &[Item<'_>], report: &mut Report) -> Option<String> {
    let ingress = |service: &Item<'_>| -> Vec<String> {
        let entries = service.get("status").get("loadBalancer").get("ingress").items();
        entries.iter().filter_map(|entry| Some(entry.get("ip").text()?.into())).collect()
    };
    let served: Vec<_> = services.iter().filter(|service| !ingress(service).is_empty()).collect();
    let classes: BTreeSet<_> = served.iter().map(|service| class(service)).collect();
    let ours = classes.first().copied().flatten();
    let mut owners = HashMap::new();
    for service in served {
        let home = namespace(service).unwrap_or("default");
        let title = quote(&format!("{home}/{}", name(service)));
        let mut tell = |text| report.leave_out(&service.place, format!("Service {title} {text}"));
        if class(service) != ours {
            let class = quote(class(service).unwrap_or_default());
            tell(format!("has class {class} and will not be served, since a file has one `class`"));
            continue;
        }
        let ports = service.get("spec").get("ports").items();
        if ports.iter().any(|port| port.get("protocol").text() == Some("SCTP")) {
            tell("has an SCTP port, which Fairlead does not forward".into());
        }
        for address in ingress(service) {
            let key = sharing_key(service);
            let (owner, owners_key) = *owners.entry(address.clone()).or_insert((home, key));
            if owner != home && (key.is_none() || key != owners_key) {
                let (address, owner) = (quote(&address), quote(owner));
                tell(format!(
                    "shares {address} with namespace {owner}, and keeps it only if both have the same `fairlead/share`"
                ));
            }
        }
    }
    ours.map(String::from)
}
