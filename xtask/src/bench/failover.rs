//! A pair of balancers under VRRP at 100 ms, whose master's cable is pulled.

use std::any::Any;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lb_tests::{Daemon, Family, Host, PATIENCE, Site, wait_until};

use super::Options;
use super::report::{FAIRLEAD, Report, alternate};

pub const GAP: &str = "gap in service";
pub const SURVIVORS: &str = "connections that survive";
pub const SYNC_DELAY: &str = "from connecting to the peer's table";
const RIVAL: &str = "HAProxy and keepalived";

fn fairlead(site: &Site, host: &Host, peer: &Host, priority: u8) -> Daemon {
    let (vip, peer) = (Site::vip(Family::V4), peer.v4());
    let config = format!(
        "{}vrrp: [{{id: 51, version: 3, vips: [{vip}], priority: {priority}, interval: 100ms}}]\n\
         sync: {{peers: [{peer}], key: the-key-of-a-benchmark}}\n",
        site.config(Family::V4, "forward: nat")
    );
    Daemon::start(host, &config)
}

fn synced_pair(site: &Site, standby: &Host) -> [Daemon; 2] {
    let master = &site.balancer;
    let pair = [fairlead(site, master, standby, 150), fairlead(site, standby, master, 100)];
    for daemon in &pair {
        daemon.wait_backends_up();
        daemon.wait_status("the pair is in sync", |status| status["sync"][0]["state"] == "synced");
    }
    pair
}

/// Milliseconds for each connection, with the time that it takes to ask the standby.
fn sync_delays(connections: u64) -> Result<Vec<f64>> {
    let site = Site::new();
    let [master, standby] = synced_pair(&site, &site.neighbour("standby", 3));
    master.wait_serving();
    let (mut held, mut delays) = (Vec::new(), Vec::new());
    for count in 1..=connections {
        let start = Instant::now();
        held.push(site.client.connect((Site::vip(Family::V4), 80))?);
        while standby.status()["flow_table"]["entries"].as_u64() < Some(count) {
            ensure!(start.elapsed() < PATIENCE, "a flow did not reach the standby");
        }
        delays.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(delays)
}

fn haproxy_and_keepalived(site: &Site, host: &Host, priority: u8) -> Box<dyn Any> {
    let servers =
        site.backends.iter().map(|it| format!(" server {} {}:80\n", it.name(), it.host.v4()));
    let haproxy = host.haproxy(&format!("listen web\n bind :80\n{}", servers.collect::<String>()));
    let config = format!(
        "vrrp_instance web {{\n version 3\n interface eth0\n virtual_router_id 51\n \
         priority {priority}\n advert_int 0.1\n virtual_ipaddress {{\n  {}\n }}\n}}\n",
        Site::vip(Family::V4)
    );
    let mut keepalived = host.command("keepalived");
    keepalived.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp"]);
    keepalived.arg("--use-file").arg(host.write("keepalived.conf", config));
    keepalived.arg("--pid").arg(host.dir().join("keepalived.pid"));
    keepalived.arg("--vrrp_pid").arg(host.dir().join("vrrp.pid"));
    Box::new((haproxy, host.spawn(&mut keepalived)))
}

/// The gap in milliseconds, and the survivors in per cent.
fn pull_the_cable(contestant: &str, connections: usize) -> Result<(f64, f64)> {
    let site = Site::new();
    let (master, standby) = (&site.balancer, &site.neighbour("standby", 3));
    let vip = Site::vip(Family::V4);
    let _running: Box<dyn Any> = if contestant == FAIRLEAD {
        Box::new(synced_pair(&site, standby))
    } else {
        Box::new(
            [(master, 150), (standby, 100)]
                .map(|(host, rank)| haproxy_and_keepalived(&site, host, rank)),
        )
    };
    wait_until("the master alone has the VIP", || {
        master.has_address(vip) && !standby.has_address(vip)
    });
    let mut held = site.client.hold((vip, 80), connections);
    // Only a connection older than 100 ms is promised to be on the peer.
    thread::sleep(Duration::from_millis(500));

    site.lan.cut(master);
    let pulled = Instant::now();
    let served = || site.client.connect_within((vip, 80), Duration::from_millis(5))?.ask();
    while served().is_err() {
        ensure!(pulled.elapsed() < PATIENCE, "{contestant} did not fail over");
    }
    let gap = pulled.elapsed().as_secs_f64() * 1e3;
    Ok((gap, 100.0 * held.survivors_within(Duration::from_secs(10)) as f64 / connections as f64))
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (contestants, connections) = ([FAIRLEAD, RIVAL], options.size(1000, 100));
    let results = alternate("failover", options.rounds().min(5), &contestants, |name, _| {
        pull_the_cable(name, connections)
    })?;
    for (name, results) in contestants.iter().zip(&results) {
        report.add(GAP, name, "ms", results.iter().map(|it| it.0).collect());
    }
    for (name, results) in contestants.iter().zip(&results) {
        let survivors = results.iter().map(|it| it.1).collect();
        report.add_noted(SURVIVORS, name, "%", survivors, format!("of {connections}"));
    }
    report.add(SYNC_DELAY, FAIRLEAD, "ms", sync_delays(options.size(200, 10))?);
    Ok(())
}
