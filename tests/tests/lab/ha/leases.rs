//! The lifetimes of VRRP addresses: quiet while all is well, and short once the daemon is not.

use std::fs;
use std::thread;
use std::time::Duration;

use lb_tests::{Daemon, Family, Signal, Site, wait_for, wait_until};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::{seconds_left, service, small_site};

fn start() -> (Site, Daemon) {
    let (site, vips) = (small_site(), "198.18.0.100, '2001:db8::100'");
    let groups = "vrrp: [{id: 51, vips: 198.18.0.100}, {id: 52, vips: '2001:db8::100'}]";
    let daemon = site.start(&(service(&site, vips, "") + groups));
    wait_leases(&site, "long", |seconds| seconds > 20);
    (site, daemon)
}

#[track_caller]
fn wait_leases(site: &Site, what: &str, holds: fn(u32) -> bool) {
    wait_until(&format!("both leases are {what}"), || {
        Family::BOTH.iter().all(|&family| holds(seconds_left(&site.balancer, Site::vip(family))))
    });
}

/// The waits give up before a long lease would end.
#[track_caller]
fn wait_vips_go(site: &Site) {
    wait_leases(site, "short", |seconds| seconds <= 1);
    wait_until("the VIPs and their routes go", || {
        !site.balancer.run("ip route get 2001:db8::100").contains("local")
            && Family::BOTH.iter().all(|&it| !site.balancer.has_address(Site::vip(it)))
    });
}

#[track_caller]
fn guard_of(daemon: &Daemon) -> Pid {
    let children = || {
        let threads = fs::read_dir(format!("/proc/{}/task", daemon.process.pid())).unwrap();
        let lists = threads.flatten().flat_map(|it| fs::read_to_string(it.path().join("children")));
        lists.collect::<String>().trim().parse().ok()
    };
    Pid::from_raw(wait_for("the daemon has one child", children))
}

#[test]
fn master_raises_no_address_or_route_event_for_seconds_on_end() {
    let (site, _daemon) = start();
    let host = &site.balancer;
    let monitor = host.spawn(host.command("ip").args(["monitor", "address", "route"]));
    wait_until("the monitor listens", || {
        host.ip("route add 198.19.0.0/24 dev eth0\nroute del 198.19.0.0/24");
        monitor.log().contains("198.19.0.0")
    });
    // A busy machine may look like a hang, after which the leases are renewed.
    wait_until("two seconds pass with no event", || {
        let before = monitor.log();
        thread::sleep(Duration::from_secs(2));
        monitor.log() == before
    });
    for family in Family::BOTH {
        site.client.ask((Site::vip(family), 80)).unwrap();
    }
}

#[test]
fn vips_go_when_the_daemon_hangs_or_dies() {
    let (site, mut daemon) = start();
    daemon.signal(Signal::SIGSTOP);
    wait_vips_go(&site);
    daemon.signal(Signal::SIGCONT);
    wait_leases(&site, "long again", |seconds| seconds > 20);
    let guard = guard_of(&daemon);
    daemon.process.stop(Signal::SIGKILL);
    wait_vips_go(&site);
    wait_until("the guard has ended", || {
        let stat = fs::read_to_string(format!("/proc/{guard}/stat"));
        stat.map_or(true, |stat| stat.contains(") Z"))
    });
}

#[test]
fn dead_guard_is_replaced_and_a_hung_one_is_not_trusted() {
    let (site, mut daemon) = start();
    kill(guard_of(&daemon), Signal::SIGKILL).unwrap();
    daemon.wait_log("the VIP guard has ended");
    wait_leases(&site, "long again", |seconds| seconds > 20);

    let guard = guard_of(&daemon);
    kill(guard, Signal::SIGSTOP).unwrap();
    wait_leases(&site, "short", |seconds| seconds <= 1);
    assert!(daemon.stop().success());
    assert!(kill(guard, None).is_err(), "the guard has outlived a stop");
}

#[test]
fn command_cleans_up_after_a_daemon_that_died_with_its_guard() {
    let (site, mut daemon) = start();
    let guard = guard_of(&daemon);
    kill(guard, Signal::SIGSTOP).unwrap();
    daemon.process.stop(Signal::SIGKILL);
    let _ = kill(guard, Signal::SIGKILL);
    site.balancer.fairlead("vip-guard").success();
    wait_vips_go(&site);
}
