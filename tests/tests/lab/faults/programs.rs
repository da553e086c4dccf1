//! Programs that are taken off their hooks, and pins that are deleted.

use std::collections::BTreeSet;
use std::fs;

use lb_tests::bpf::{Verdict, detach_link, verdict_only};
use lb_tests::{Host, Signal, wait_until_within};

use super::{PROMPTLY, Running, config_with_api};
use crate::cases::Case;

fn detach_xdp(host: &Host) {
    detach_link(&host.pin_dir().join(format!("link_{}", host.ifindex("eth0")))).unwrap();
}

fn has_xdp(host: &Host) -> bool {
    host.ip("link show eth0").contains(" xdp ")
}

fn pins(host: &Host) -> BTreeSet<std::ffi::OsString> {
    fs::read_dir(host.pin_dir()).into_iter().flatten().flatten().map(|it| it.file_name()).collect()
}

#[test]
fn detached_xdp_link_is_attached_again_unless_another_program_has_the_hook() {
    let mut run = Running::new(Case::NAT);
    let host = run.site.balancer.clone();
    detach_xdp(&host);
    wait_until_within(PROMPTLY, "XDP is attached again", || has_xdp(&host));
    run.daemon.wait_log("something else detached");
    run.assert_recovers("a detached link");

    let foreign = verdict_only(Verdict::Pass).unwrap();
    run.daemon.signal(Signal::SIGSTOP);
    detach_xdp(&host);
    let attached = foreign.attach(&host, "eth0").unwrap();
    run.daemon.signal(Signal::SIGCONT);
    run.daemon.wait_status("tc forwards, with the reason", |status| {
        status["interfaces"][0]["reason"].to_string().contains("another XDP program")
    });
    assert!(host.ip("link show eth0").contains(&format!("id {}", foreign.id().unwrap())));
    run.assert_recovers("another program");
    drop(attached);
    run.daemon.cli("reload").success();
    run.daemon.wait_status("XDP is back", |status| status["interfaces"][0]["xdp"] == "native");
}

#[test]
fn removed_tc_programs_are_put_back() {
    let mut run = Running::new(Case::NAT);
    let host = run.site.balancer.clone();
    let mut local = host.hold(Case::NAT.web(), 3);
    let hooks = ["eth0 ingress", "eth0 egress", "lo ingress", "lo egress"];
    for device in ["eth0", "lo"] {
        host.remove_tc_programs(device);
        wait_until_within(PROMPTLY, &format!("{device} has its programs again"), || {
            hooks.iter().all(|hook| host.tc_programs(hook).len() == 1)
        });
    }
    run.assert_recovers("removed programs");
    assert_eq!(local.survivors(), 3);
}

#[test]
fn deleted_pins_come_back_and_no_reload_or_restart_loses_a_flow() {
    let mut run = Running::new(Case::NAT);
    let host = run.site.balancer.clone();
    let before = pins(&host);
    let delete_all_and = |run: &Running, signal| {
        run.daemon.signal(Signal::SIGSTOP);
        fs::remove_dir_all(host.pin_dir()).unwrap();
        run.daemon.signal(signal);
        run.daemon.signal(Signal::SIGCONT);
    };
    fs::remove_file(host.pin_dir().join("flow_index")).unwrap();
    wait_until_within(PROMPTLY, "the pin is back", || pins(&host) == before);

    run.daemon.write_config(&config_with_api(Case::NAT, &run.site));
    delete_all_and(&run, Signal::SIGHUP);
    run.daemon.wait_log("reloaded");
    run.assert_recovers("a reload with no pins");
    assert!(fs::File::open(host.pin_dir()).unwrap().try_lock().is_err(), "the lock was lost");

    delete_all_and(&run, Signal::SIGUSR2);
    assert!(run.daemon.process.wait().success());
    assert_eq!((pins(&host), run.held.survivors()), (before, 9));
    run.daemon.restart(Signal::SIGUSR2);
    run.assert_recovers("a restart with no pins");
}

#[test]
fn map_deleted_while_no_daemon_runs_costs_the_flows_but_leaves_the_counts_true() {
    let mut run = Running::new(Case::NAT);
    run.daemon.process.stop(Signal::SIGKILL);
    fs::remove_file(run.site.balancer.pin_dir().join("flow_index")).unwrap();
    run.daemon.restart(Signal::SIGKILL);
    run.daemon.wait_log("flow_index is missing");
    run.daemon.wait_serving();
    assert_eq!((run.held.survivors(), run.daemon.status().flows("web")), (0, 0));
    run.held = run.site.client.hold(Case::NAT.web(), 9);
    run.assert_recovers("a missing map");
    run.daemon.wait_flows("web", 9);
}
