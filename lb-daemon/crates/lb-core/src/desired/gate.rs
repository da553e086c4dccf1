//! Which VIPs must not be announced.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::backends::{Family, Roster};
use crate::model::{Config, Location, VipGate};
use crate::topology::Host;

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

/// Announcing a backend's address would cut that server off. Only this host can be both.
pub fn refuse_backends_as_vips(config: &Config, host: &Host) -> anyhow::Result<()> {
    let (vips, own) = (config.vips(), host.own_addresses());
    for service in &config.services {
        for backend in &service.backends {
            if let Location::Address(address) = backend.location
                && vips.contains(&address)
                && !own.contains(&address)
            {
                anyhow::bail!(
                    "service \"{}\": backend {address} is also a VIP, and is not this host's own \
                     address; choose an unused address as the VIP, and list each backend by its own",
                    service.name
                );
            }
        }
    }
    Ok(())
}
