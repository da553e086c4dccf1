//! Whatever the daemon owns outside itself comes back if it is removed.
//!
//! Pins, the XDP link and tc filters are in `programs`, and VIPs on an interface and their routes
//! in `ha::vips`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use lb_tests::{Backend, Signal, Site, wait_until, wait_until_within};

use super::resources::with_a_host_name;
use super::{PROMPTLY, Running, config};
use crate::cases::Case;

fn is_private(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.permissions().mode() & 0o077 == 0)
}

#[test]
fn accept_local_is_set_again_and_still_undone_on_stop() {
    let site = Site::without_backends();
    let host = &site.balancer;
    let _own = Backend::start(host, &Site::PORTS);
    let mut daemon = site.start(&Case::NAT.config(&site, "backends: [198.18.0.2]"));
    let is_set = || host.run("cat /proc/sys/net/ipv4/conf/lo/accept_local").trim() == "1";
    assert!(is_set());
    host.sysctl("net.ipv4.conf.lo.accept_local", "0");
    wait_until_within(PROMPTLY, "accept_local is set again", is_set);
    assert_eq!(site.client.ask(Case::NAT.web()).unwrap().backend, "balancer");
    assert!(daemon.stop().success() && !is_set());
}

#[test]
fn deleted_admin_socket_comes_back() {
    let mut run = Running::new(Case::NAT);
    let socket = run.site.balancer.admin_socket();
    for _ in 0..2 {
        fs::remove_file(&socket).unwrap();
        wait_until_within(PROMPTLY, "the daemon answers again", || {
            run.daemon.try_status().is_some()
        });
        assert!(is_private(&socket));
    }
    run.assert_recovers("a deleted socket");
    assert!(run.daemon.stop().success() && !socket.exists());
}

#[test]
fn deleted_state_files_come_back_and_serve_the_next_daemon() {
    let mut run = with_a_host_name(Site::new());
    run.daemon.cli("backend drain web b2").success();
    let state = run.site.balancer.state_dir();
    let paths = ["overrides.json", "names.json"].map(|name| state.join(name));
    let contents = || paths.each_ref().map(|path| fs::read(path).ok());
    wait_until("both files are written", || contents().iter().all(Option::is_some));
    let before = contents();
    for path in &paths {
        fs::remove_file(path).unwrap();
        wait_until_within(PROMPTLY, &format!("{} is back", path.display()), || {
            contents() == before
        });
    }
    fs::rename(&state, state.with_extension("gone")).unwrap();
    wait_until_within(PROMPTLY, "the directory is back", || contents() == before);
    assert!(is_private(&paths[0]));

    run.site.balancer.write("hosts", "");
    run.daemon.restart(Signal::SIGTERM);
    run.daemon.wait_state("web", "198.18.0.11", "up");
    run.daemon.wait_state("web", "b2", "draining");
}

#[test]
fn routed_vip_its_rule_and_its_table_and_a_nat_source_come_back() {
    let site = Site::new();
    let rest = "bgp: {external: true, reply_via_gateway: true}\nnat_sources: [198.18.0.50]";
    let _daemon = site.start(&(config(Case::NAT, &site) + rest));
    let host = &site.balancer;
    let found = || {
        let (addresses, rules) = (host.run("ip -4 address"), host.run("ip -4 rule"));
        let table = host.try_run("ip -4 route show table 17996").stdout;
        [
            addresses.contains("198.18.0.100/"),
            addresses.contains("198.18.0.50/"),
            rules.contains("198.18.0.100"),
            table.contains("via 198.18.0.1"),
        ]
    };
    wait_until("all is in place", || found() == [true; 4]);
    for removal in [
        "address flush to 198.18.0.100",
        "address flush to 198.18.0.50",
        "rule del priority 17996",
        "route flush table 17996",
    ] {
        host.run(&format!("ip {removal}"));
        wait_until_within(PROMPTLY, &format!("`{removal}` is undone"), || found() == [true; 4]);
    }
}
