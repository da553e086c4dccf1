//! A full disk, torn state files, a clock that jumps, and a shortage of descriptors.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::SystemTime;

use lb_tests::{Daemon, Family, Signal, Site, binary, wait_until, wait_until_within};
use nix::mount::{MsFlags, mount};

use super::{PROMPTLY, Running, config, config_with_api};
use crate::cases::{Case, used};

/// A site whose balancer knows b1 by a host name, so that both state files are in use.
pub(super) fn with_a_host_name(site: Site) -> Running {
    site.balancer.write("hosts", "198.18.0.11 b1.lab.test\n");
    let daemon = site.start(&config(Case::NAT, &site).replace("198.18.0.11", "b1.lab.test"));
    Running { held: site.client.hold(Case::NAT.web(), 9), daemon, case: Case::NAT, site }
}

#[test]
fn full_disk_refuses_only_run_time_changes_and_the_name_cache_catches_up() {
    let site = Site::new();
    let (state, host) = (site.balancer.state_dir(), site.balancer.clone());
    fs::create_dir(&state).unwrap();
    mount(Some("tmpfs"), &state, Some("tmpfs"), MsFlags::empty(), Some("size=64k")).unwrap();
    let fill = || {
        let error = fs::write(state.join("filler"), [0; 65 << 10]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    };
    fill();
    let mut run = with_a_host_name(site);
    fs::remove_file(state.join("filler")).unwrap();
    wait_until_within(PROMPTLY, "the name is saved", || state.join("names.json").exists());
    run.daemon.cli("backend drain web b2").success();

    fill();
    let refused = run.daemon.cli("backend drain web b3");
    assert_eq!(refused.code, Some(1));
    assert!(refused.stderr.contains("No space left on device"), "{}", refused.stderr);
    // The next daemon cannot write its log either.
    run.daemon.process.stop(Signal::SIGUSR2);
    let line = format!("exec {} run -c fairlead.yaml 2>>state/filler", binary().display());
    run.daemon.process = host.spawn(host.fairlead_command("sh".as_ref()).args(["-c", &line]));
    run.daemon.wait_ready();
    assert_eq!(run.daemon.status().backend("web", "b2")["state"], "draining");
    assert_eq!(run.daemon.status().backend("web", "b3")["state"], "up");

    fs::write(state.join("filler"), "").unwrap();
    run.daemon.cli("backend enable web b2").success();
    run.assert_recovers("a full disk");
}

#[test]
fn torn_state_files_are_set_aside_and_written_anew() {
    let mut run = with_a_host_name(Site::new());
    run.daemon.cli("backend drain web b2").success();
    run.daemon.process.stop(Signal::SIGKILL);
    let state = run.site.balancer.state_dir();
    let [_, names] = ["overrides.json", "names.json"].map(|name| {
        let whole = fs::read(state.join(name)).unwrap();
        fs::write(state.join(name), &whole[..whole.len() / 2]).unwrap();
        whole
    });
    run.daemon.restart(Signal::SIGKILL);
    run.daemon.wait_log("overrides.json is damaged");
    run.assert_recovers("torn files");
    assert!(state.join("overrides.json.damaged-1").exists());
    assert_eq!(fs::read(state.join("names.json")).unwrap(), names);
    run.daemon.cli("backend drain web b2").success();
}

fn libfaketime() -> PathBuf {
    let dirs = fs::read_dir("/usr/lib").unwrap().flatten().map(|entry| entry.path());
    let mut paths =
        dirs.chain(["/usr/lib64".into()]).map(|it| it.join("faketime/libfaketimeMT.so.1"));
    paths.find(|path| path.exists()).expect("libfaketime is installed")
}

/// A master with open connections, and a backup that has them too.
fn pair(site: Site) -> (Running, Daemon) {
    let rest = |priority| {
        format!(
            "vrrp: [{{id: 51, vips: [198.18.0.100], priority: {priority}, interval: 500ms}}]\n\
             sync: {{peers: [198.18.0.2, 198.18.0.3], key: at-least-sixteen-characters}}\n"
        )
    };
    let backup =
        Daemon::start(&site.neighbour("second", 3), &(config(Case::NAT, &site) + &rest(100)));
    let master = Running::on(site, Case::NAT, &rest(150));
    backup.wait_backends_up();
    backup.wait_flows("web", 9);
    (master, backup)
}

#[test]
fn clock_that_jumps_a_year_moves_no_vip_and_delays_no_check() {
    const YEAR: i64 = 365 * 86_400;
    let (mut run, backup) = pair(Site::new());
    let host = run.site.balancer.clone();
    let mut command = host.fairlead_command(&binary());
    command.args(["run", "-c", "fairlead.yaml"]).env("LD_PRELOAD", libfaketime());
    command.env("FAKETIME_TIMESTAMP_FILE", host.write("offset", "+0"));
    // Setting the time leaves the monotonic clock alone.
    command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
    run.daemon.process.stop(Signal::SIGUSR2);
    run.daemon.process = host.spawn(&mut command);
    run.daemon.wait_ready();
    let transitions = backup.status()["vrrp"][0]["transitions"].clone();

    for offset in [YEAR, -YEAR] {
        fs::rename(host.write("next", format!("{offset:+}")), host.dir().join("offset")).unwrap();
        run.site.backends[0].set_ready(false);
        let status = run.daemon.wait_state("web", "b1", "down");
        let logged = status["events"].as_array().unwrap().last().unwrap()["time"].as_i64().unwrap();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        assert!((logged - now - offset).abs() < 600, "the daemon's clock did not jump");
        assert!(status["uptime_seconds"].as_u64().unwrap() < 600);
        run.site.backends[0].set_ready(true);
        run.assert_recovers("a jump");
        run.held.0.extend(run.site.client.hold(Case::NAT.web(), 3).0);
        backup.wait_flows("web", run.held.count() as u64);
    }
    assert_eq!(backup.status()["vrrp"][0]["transitions"], transitions);
}

fn limit_descriptors(daemon: &Daemon, limit: u32) {
    daemon.host.run(&format!("prlimit --pid {} --nofile={limit}:", daemon.process.pid()));
}

#[test]
fn with_no_descriptor_to_spare_backends_stay_up_and_changes_wait() {
    let mut run = Running::new(Case::NAT);
    limit_descriptors(&run.daemon, 3);
    run.daemon.write_config(&config_with_api(Case::NAT, &run.site));
    run.daemon.signal(Signal::SIGHUP);
    run.daemon.wait_log("reload refused");
    run.site.balancer.ip("link set eth0 mtu 1450");
    run.site.balancer.remove_tc_programs("lo");
    run.daemon.wait_log("ip_local_port_range: Too many open files");
    assert_eq!(used(&run.site.client.spread(Case::NAT.web(), 12)), [true; 3]);

    limit_descriptors(&run.daemon, 1024);
    run.daemon.wait_status("the MTU is noticed", |status| status["interfaces"][0]["mtu"] == 1450);
    run.assert_recovers("a shortage");
    run.site.balancer.ask(Case::NAT.web()).unwrap();
    run.daemon.cli("reload").success();
    assert!(!run.daemon.log().contains("is down"), "{}", run.daemon.log());
}

#[test]
fn backup_with_no_descriptor_to_spare_takes_over_and_says_so() {
    let (mut run, mut backup) = pair(Site::new());
    // A daemon that has never announced anything.
    backup.restart(Signal::SIGUSR2);
    backup.wait_status("it is backup", |status| status["vrrp"][0]["state"] == "backup");
    limit_descriptors(&backup, 3);
    run.site.lan.cut(&run.site.balancer);
    let (vip, mac) = (Site::vip(Family::V4), backup.host.interface(0).mac_text());
    wait_until("the router is told", || {
        run.site.router.ip(&format!("neighbour show {vip}")).contains(&mac)
    });
    assert_eq!(run.held.survivors(), 9);
}
