//! `fairlead check`.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use super::table::{self, counted, joined, mode_text};
use super::{note, print, print_json};
use lb_config::Loaded;
use lb_core::model::{AddressPool, Config, Placement, VrrpGroup};

/// Over all rows. Aliases can put thousands of services on each of hundreds of VIPs.
const MAX_LISTED: usize = 50_000;
/// Of a pool's ranges or namespaces.
const MAX_IN_CELL: usize = 3;
const FOUND_AT_START: &str = "interface found at start";

pub fn run(path: &Path, json: bool) -> anyhow::Result<()> {
    let Loaded { config, mut warnings } = lb_config::load(path)?;
    warnings.extend(lb_config::lint::on(&config, &path.to_string_lossy()));
    warnings.iter().for_each(|warning| note(&format!("{warning}\n")));
    if json {
        return print_json(&lb_config::to_json(&config));
    }
    let vips = config.vips();
    let placement = config.placements();
    let mut served: HashMap<_, Vec<_>> = HashMap::new();
    for service in &config.services {
        service.vips.iter().for_each(|vip| served.entry(vip).or_default().push(service));
    }
    let most = MAX_LISTED / vips.len().max(1);
    let rows = vips.iter().map(|vip| {
        let all = served.get(vip).map_or(&[][..], Vec::as_slice);
        let more = (all.len() > most).then(|| format!("and {} more", all.len() - most));
        let services = all.iter().take(most).map(|service| {
            let mode = mode_text(service.forward, service.send_proxy);
            format!("{} ({}/{}, {mode})", service.name, service.ports, service.protocol)
        });
        [vip.to_string(), home(&config, *vip, placement(*vip)), joined(services.chain(more))]
    });
    let pools = config.kubernetes.as_ref().map_or(&[][..], |it| &it.pools);
    let headings = ["POOL", "ADDRESSES", ">SIZE", "LIVES", "FOR"];
    let tables = [
        table::render("", ["VIP", "LIVES", "SERVICES"], rows),
        table::render("", headings, pools.iter().map(|pool| pool_row(&config, pool))),
    ];
    let tables: String =
        tables.into_iter().filter(|it| !it.is_empty()).map(|it| it + "\n").collect();
    let mut counts = vec![(config.services.len(), "service"), (vips.len(), "VIP")];
    counts.extend(config.kubernetes.is_some().then_some((pools.len(), "pool")));
    counts.push((warnings.len(), "warning"));
    let summary = joined(counts.into_iter().map(|(count, noun)| counted(count as u64, noun)));
    print(&format!("{tables}{} is valid: {summary}\n", path.display()))
}

fn pool_row(config: &Config, pool: &AddressPool) -> [String; 5] {
    let group = config.vrrp.iter().find(|group| Some(group.id) == pool.vrrp);
    let lives = group.map_or_else(|| ungrouped_home(config), |it| on_master(it, &it.interface));
    let size = match pool.size() {
        size if size > u32::MAX.into() => format!("2^{}", size.ilog2()),
        size => size.to_string(),
    };
    let users = if pool.auto_assign { "any Service" } else { "Services that ask" };
    let users = match &pool.namespaces[..] {
        [] => users.into(),
        namespaces => format!("{users} in {}", abridged(namespaces)),
    };
    [pool.name.clone(), abridged(&pool.addresses), size, lives, users]
}

fn abridged(all: &[impl ToString]) -> String {
    let more = (all.len() > MAX_IN_CELL).then(|| format!("and {} more", all.len() - MAX_IN_CELL));
    joined(all.iter().take(MAX_IN_CELL).map(ToString::to_string).chain(more))
}

fn home(config: &Config, vip: IpAddr, placement: Placement) -> String {
    let Placement::Vrrp(index) = placement else { return ungrouped_home(config) };
    let group = &config.vrrp[index];
    let listed = group.vips.iter().find(|listed| listed.addr() == vip);
    on_master(group, listed.map_or(&group.interface, |vip| group.interface_of(vip)))
}

fn on_master(group: &VrrpGroup, interface: &str) -> String {
    let interface = if interface.is_empty() { FOUND_AT_START } else { interface };
    format!("on the master of VRRP group {} ({interface})", group.id)
}

fn ungrouped_home(config: &Config) -> String {
    match &config.bgp {
        Some(bgp) if bgp.speaker.is_some() => "routed: announced by BGP".into(),
        Some(_) => "routed: on lo, for the host's BGP daemon".into(),
        None if config.interfaces.is_empty() => format!("on the {FOUND_AT_START}"),
        None => format!("on interface {}", config.interfaces.join(" or ")),
    }
}
