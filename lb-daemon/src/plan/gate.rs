//! Which VIPs have too few backends to stay.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::model::{Config, VipGate};
use crate::roster::{Family, Roster};

pub fn withheld(config: &Config, roster: &Roster) -> BTreeMap<IpAddr, String> {
    // For each VIP, how many services have a say, and what those that fall short lack.
    let mut gates: BTreeMap<IpAddr, (usize, Vec<String>)> = BTreeMap::new();
    for (index, service) in config.services.iter().enumerate() {
        for &vip in &service.vips {
            let needed = service.min_backends_on(config.placement(vip)) as usize;
            if needed == 0 {
                continue;
            }
            let up =
                roster.pool(index).iter().filter(|member| member.serves(Family::of(vip))).count();
            let (services, short) = gates.entry(vip).or_default();
            *services += 1;
            if up < needed {
                short.push(format!(
                    "service \"{}\" has {up} up, and min_backends is {needed}",
                    service.name
                ));
            }
        }
    }
    let fails = |services, short: &[String]| match config.vip_gate {
        VipGate::Any => short.len() == services,
        VipGate::All => !short.is_empty(),
    };
    gates
        .into_iter()
        .filter(|(_, (services, short))| fails(*services, short))
        .map(|(vip, (_, short))| (vip, short.join("; ")))
        .collect()
}
