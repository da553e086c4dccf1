//! Forwarding that outlives its daemon.

use std::fs;

use aya::maps::{Array, Map, MapData};
use lb_tests::{Daemon, Family, Signal, Site, binary, repeat_during};

use super::{STEADY, SYNC, wait_announced, wait_role, wait_synced, wait_vip_moves};

/// Makes new connections without pause while `work` runs. All must succeed.
fn under_traffic(site: &Site, work: impl FnOnce()) {
    repeat_during(|| drop(site.client.spread((Site::vip(Family::V4), 80), 1)), work);
}

fn connections_and_health_outlive_the_daemon(forward: &str) {
    let site = Site::new();
    let config = site.config(Family::V4, &format!("forward: {forward}, balance: roundrobin"));
    let mut daemon = site.start(&config);
    let mut held = site.client.hold((Site::vip(Family::V4), 80), 60);
    site.backends[2].set_ready(false);
    daemon.wait_state("web", "b3", "down");
    let answers = site.backends[2].answers();
    // Checks this slow cannot be what makes the next daemon's backends up or down.
    let config = config
        .replace("interval: 200ms", "interval: 60s")
        .replace("rise: 1, fall: 1", "rise: 5, fall: 5");
    daemon.write_config(&config);
    let upgraded = site.balancer.dir().join("fairlead-new");
    // Copied by another process, since a file that this one has had open may be busy.
    site.balancer.run(&format!("cp {} {}", binary().display(), upgraded.display()));

    under_traffic(&site, || {
        for (signal, program) in
            [(Signal::SIGUSR2, binary()), (Signal::SIGKILL, binary()), (Signal::SIGUSR2, upgraded)]
        {
            let (old, forwarding) = (site.balancer.xdp_program_id("eth0"), daemon.program());
            daemon.process.stop(signal);
            assert_eq!(
                (site.balancer.xdp_program_id("eth0"), held.survivors()),
                (old, 60),
                "after {signal}"
            );
            daemon = Daemon::spawn(&site.balancer, &config, &program, &[]);
            daemon.wait_ready();
            let status = daemon.status();
            assert_eq!(
                ["b1", "b2", "b3"].map(|name| status.backend("web", name)["state"].clone()),
                ["up", "up", "down"]
            );
            assert_ne!(daemon.program().id().unwrap(), forwarding.id().unwrap());
            // Some drivers reset the card when their program is swapped.
            assert_eq!(site.balancer.xdp_program_id("eth0"), old, "the driver saw a swap");
            assert_eq!(held.survivors(), 60, "after {signal} and a new daemon");
        }
    });
    assert_eq!(
        site.backends[2].answers(),
        answers + 6 * 20,
        "the failed backend got a new connection"
    );
    daemon.wait_flows("web", 60);
    drop(held);
    daemon.wait_flows("web", 0);
}

#[test]
fn nat_connections_and_health_outlive_the_daemon() {
    connections_and_health_outlive_the_daemon("nat");
}

#[test]
fn direct_connections_and_health_outlive_the_daemon() {
    connections_and_health_outlive_the_daemon("dsr");
}

/// Without preemption, a VIP that moved would not come back.
fn master_resumes_its_role(interval: &str) {
    let site = Site::new();
    let config = site.config(Family::V4, "min_backends: 1")
        + SYNC
        + &format!("vrrp: [{{id: 51, vips: [198.18.0.100], preempt: false, {interval}}}]");
    let mut master = site.start(&config);
    let backup = Daemon::start(&site.neighbour("second", 3), &config);
    wait_role(&backup, "backup");
    let mut held = site.client.hold((Site::vip(Family::V4), 80), 30);
    under_traffic(&site, || {
        master.restart(Signal::SIGUSR2);
        wait_role(&master, "master");
        wait_synced(&master, 1);
    });
    assert_eq!(held.survivors(), 30);
    assert_eq!(backup.status()["vrrp"][0]["transitions"], 0);
    [&master, &backup].iter().for_each(|daemon| daemon.wait_flows("web", 30));
}

#[test]
fn version_3_master_resumes_its_role() {
    master_resumes_its_role(STEADY);
}

#[test]
fn version_2_master_resumes_its_role() {
    master_resumes_its_role("version: 2, interval: 2s");
}

#[test]
fn crashed_master_that_finds_its_vip_still_there_does_not_draw_its_successors_traffic() {
    let (site, vip) = (Site::new(), Site::vip(Family::V4));
    let config = site.config(Family::V4, "")
        + &format!("vrrp: [{{id: 51, vips: [{vip}], preempt: false, {STEADY}}}]");
    let mut master = site.start(&config);
    let backup = Daemon::start(&site.neighbour("second", 3), &config);
    wait_role(&backup, "backup");
    site.client.spread((vip, 80), 1);
    master.process.stop(Signal::SIGKILL);
    wait_vip_moves(Family::V4, &backup.host, &master.host);
    wait_announced(&site, vip, &backup.host);

    let monitor = site.router.spawn(site.router.command("ip").args(["monitor", "neigh"]));
    // The last of its lease, with Fairlead's mark.
    master
        .host
        .ip(&format!("address add {vip}/32 dev eth0 metric 17996 valid_lft 1 preferred_lft 1"));
    master.restart(Signal::SIGKILL);
    wait_role(&master, "backup");
    let (log, mac) = (monitor.log(), master.host.interface(0).mac_text());
    assert!(!log.lines().any(|it| it.starts_with(&vip.to_string()) && it.contains(&mac)), "{log}");
}

#[test]
fn pins_of_another_layout_are_refused_and_go_on_forwarding() {
    let site = Site::new();
    let config = site.config(Family::V4, "");
    let mut daemon = site.start(&config);
    let mut held = site.client.hold((Site::vip(Family::V4), 80), 10);
    daemon.process.stop(Signal::SIGUSR2);
    let meta = MapData::from_pin(site.balancer.pin_dir().join("meta")).unwrap();
    let mut meta =
        Array::<_, [u32; size_of::<lb_common::Meta>() / 4]>::try_from(Map::Array(meta)).unwrap();
    let mut value = meta.get(&0, 0).unwrap();
    value[0] += 1000;
    meta.set(0, value, 0).unwrap();

    let refused = site.balancer.fairlead("run -c fairlead.yaml");
    assert_eq!(refused.code, Some(1));
    assert!(
        refused.stderr.contains("layout") && refused.stderr.contains(&value[0].to_string()),
        "{}",
        refused.stderr
    );
    assert_eq!(held.survivors(), 10);
    assert!(site.balancer.has_address(Site::vip(Family::V4)));
}

#[test]
fn second_daemon_on_the_same_pins_or_interface_is_refused_and_disturbs_nothing() {
    let site = Site::new();
    let daemon = site.start(&(site.config(Family::V4, "") + "http: {listen: off}"));
    let mut held = site.client.hold((Site::vip(Family::V4), 80), 10);
    let (program, other_pins) =
        (site.balancer.xdp_program_id("eth0"), site.balancer.bpf_dir().join("other"));
    site.balancer.write(
        "other.yaml",
        site.config(Family::V4, "").replace("0.100", "0.101") + "http: {listen: off}",
    );
    for pins in [site.balancer.pin_dir(), other_pins.clone()] {
        let arguments = format!(
            "run -c other.yaml --socket other.sock --state-dir other --pin-dir {}",
            pins.display()
        );
        let refused = site.balancer.fairlead(&arguments);
        assert_eq!(refused.code, Some(1), "{}", refused.stderr);
        assert!(refused.stderr.contains("another"), "{}", refused.stderr);
    }
    assert_eq!((site.balancer.xdp_program_id("eth0"), held.survivors()), (program, 10));
    assert!(
        !daemon.log().contains("removed 198.18.0.100")
            && daemon.log().matches("added 198.18.0.100").count() == 1
    );
    assert_eq!(fs::read_dir(other_pins).map_or(0, Iterator::count), 0);
}
