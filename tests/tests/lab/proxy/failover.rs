//! No proxied connection survives a failover, so its client must learn at once.

use lb_tests::{Signal, Site, wait_until};

use super::assert_reset;
use crate::cases::{Case, cases};
use crate::ha::failover::pair;
use crate::ha::{SYNC, wait_announced, wait_synced};

cases!(quiet_clients_are_reset_when_the_master_is_lost: proxy_v4 proxy_v6);
fn quiet_clients_are_reset_when_the_master_is_lost(case: Case) {
    let site = Site::new();
    let [mut master, backup] = pair(&site, case.vip, "proxy", SYNC);
    assert!(master.cli("check -c fairlead.yaml").stderr.contains("a failover resets"));
    wait_synced(&backup, 1);
    let received = || backup.status()["sync"][0]["flows_received"].as_u64().unwrap();
    let (before, mut held) = (received(), site.client.hold(case.web(), 20));
    wait_until("the backup knows of them", || received() >= before + 20);
    master.restart(Signal::SIGUSR2);
    assert_eq!(held.survivors(), 20);

    site.lan.cut(&master.host);
    held.0.iter().for_each(|(connection, _)| assert_reset(connection));
    site.client.ask(case.web()).unwrap();
    master.wait_flows("web", 0);
}

cases!(master_resets_its_clients_when_it_gives_the_vip_up: proxy_v4 proxy_v6);
fn master_resets_its_clients_when_it_gives_the_vip_up(case: Case) {
    let site = Site::new();
    let [mut master, backup] = pair(&site, case.vip, "proxy", "");
    let held = site.client.hold(case.web(), 5);
    assert!(master.stop().success());
    held.0.iter().for_each(|(connection, _)| assert_reset(connection));

    wait_announced(&site, Site::vip(case.vip), &backup.host);
    let held = site.client.hold(case.web(), 5);
    master.restart(Signal::SIGTERM);
    held.0.iter().for_each(|(connection, _)| assert_reset(connection));
}
