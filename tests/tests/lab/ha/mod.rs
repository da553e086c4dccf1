//! VIPs and connections that survive: addresses, VRRP, BGP, flow sync and restarts.

mod bgp;
pub mod failover;
mod imported;
mod leases;
mod own_clients;
pub mod peers;
mod restart;
mod slow_sync;
mod vips;
mod vrrp;

use std::net::IpAddr;

use lb_tests::{Daemon, Family, Host, Site, Status, wait_until};

/// For tests in which nothing may move: a busy machine does not miss three of these.
const STEADY: &str = "interval: 500ms";
pub const SYNC: &str =
    "sync: {peers: [198.18.0.2, 198.18.0.3], key: at-least-sixteen-characters}\n";

/// One service on port 80 of each of `vips`, with the site's backends in the VIPs' families.
fn service(site: &Site, vips: &str, keys: &str) -> String {
    let addresses = site.backends.iter().flat_map(|it| [it.host.v4(), it.host.v6()]);
    let served =
        addresses.filter(|address| vips.contains(if address.is_ipv4() { '.' } else { ':' }));
    let backends: Vec<_> = served.map(|address| address.to_string()).collect();
    format!(
        "interface: eth0\nmax_flows: 65536\nservices:\n  - {{name: web, vips: [{vips}], port: 80, check: {}, backends: {backends:?}, {keys}}}\n",
        Site::CHECK
    )
}

/// A site with one backend, for tests of where a VIP is.
fn small_site() -> Site {
    let mut site = Site::without_backends();
    site.add_backend(1);
    site
}

/// How long until the kernel removes the address; 0 if it is gone.
fn seconds_left(host: &Host, address: IpAddr) -> u32 {
    let shown = host.run(&format!("ip -o address show to {address}"));
    let lifetime = shown.split_whitespace().skip_while(|word| *word != "valid_lft").nth(1);
    lifetime.map_or(0, |it| it.trim_end_matches("sec").parse().expect("a limited lifetime"))
}

#[track_caller]
pub fn wait_role(daemon: &Daemon, role: &str) -> Status {
    daemon.wait_status(&format!("{} is {role}", daemon.host.name()), |status| {
        status["vrrp"][0]["state"] == role
    })
}

#[track_caller]
pub fn wait_synced(daemon: &Daemon, peers: usize) {
    daemon.wait_status(&format!("{} is synced", daemon.host.name()), |status| {
        status["sync"]
            .as_array()
            .is_some_and(|all| all.iter().filter(|peer| peer["state"] == "synced").count() == peers)
    });
}

/// Waits until the site's VIP is on one host and not on the other.
#[track_caller]
pub fn wait_vip_moves(family: Family, to: &Host, from: &Host) {
    let vip = Site::vip(family);
    wait_until(&format!("{vip} is on {} alone", to.name()), || {
        to.has_address(vip) && !from.has_address(vip)
    });
}

/// Whether the router's neighbour entry for `vip` has the MAC of `host`.
fn router_sends_to(site: &Site, vip: IpAddr, host: &Host) -> bool {
    site.router.run(&format!("ip neigh show {vip}")).contains(&host.interface(0).mac_text())
}

/// A new master has its VIP a moment before it announces it.
#[track_caller]
pub fn wait_announced(site: &Site, vip: IpAddr, master: &Host) {
    wait_until(&format!("the router sends {vip} to {}", master.name()), || {
        router_sends_to(site, vip, master)
    });
}

/// Everything on a host that the VIP manager may change.
fn network_state(host: &Host) -> String {
    host.wait_link_local_routes();
    let commands = [
        "ip -o address",
        "ip -4 route show table all",
        "ip -6 route show table all",
        "ip -4 rule",
        "ip -6 rule",
    ];
    commands.map(|command| host.run(command)).concat()
        + &host.run("cat /proc/sys/net/ipv4/conf/eth0/promote_secondaries")
}
