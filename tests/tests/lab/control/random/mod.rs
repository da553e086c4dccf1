//! Whatever a reload changes, it keeps every connection of a service that remains.
//!
//! `FAIRLEAD_SEED` gives another series of files, and `FAIRLEAD_RELOADS` a longer one.

mod file;

use std::env;

use lb_tests::{Daemon, Family, OpenConnections, Site};

use self::file::{File, Generator, frontends};

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

/// Prepares the backends for every frontend, whichever of its modes a file gives it.
fn receivers_up(site: &Site, file: &File) {
    let mut config = format!("interface: eth0\ngue_port: {}\nservices:\n", file.gue_port);
    for (number, frontend) in frontends().iter().enumerate() {
        let (vip, port, tunnel) = (frontend.address.ip(), frontend.address.port(), frontend.tunnel);
        let backends = site.pool(Family::of(vip));
        let spare = site.lan.address(Family::of(vip), 102);
        config += &format!(
            "  - {{name: s{number}, vips: ['{vip}', '{spare}'], port: {}-{}, forward: {tunnel}, check: {{port: 1936}}, backends: {backends}}}\n",
            port - 3,
            port + 9
        );
    }
    site.backends.iter().for_each(|backend| backend.host.receiver_up(&config));
}

#[test]
fn reload_between_any_two_files_keeps_the_connections_of_services_that_remain() {
    let seed = setting("FAIRLEAD_SEED", 1);
    let site = Site::new();
    for network in [2, 3] {
        site.lab.segment(network).join(&site.balancer, 2);
    }
    // A VIP that `bgp` puts on `lo` is reached by a route.
    let hosts = site.backends.iter().map(|backend| &backend.host).chain([&site.router]);
    for host in hosts {
        let vip = Site::vip(Family::V6);
        host.ip(&format!("route add {vip} via {}", site.balancer.v6()));
    }

    let mut generator = Generator::new(seed);
    let mut file = generator.next();
    println!("FAIRLEAD_SEED={seed}, starting with:\n{}", file.text);
    receivers_up(&site, &file);
    let daemon = Daemon::start(&site.balancer, &file.text);
    let mut open = OpenConnections::new(&site.client, file.frontends[0], 0);
    for number in 1..=setting("FAIRLEAD_RELOADS", 20) {
        daemon.wait_serving();
        // Connections pile up, so that each meets every later file.
        for &frontend in &file.frontends {
            open.extend(OpenConnections::new(&site.client, frontend, 2));
        }
        let next = generator.next();
        println!("FAIRLEAD_SEED={seed}, reload {number}:\n{}", next.text);
        open.retain(|frontend| next.frontends.contains(&frontend));
        open.assert_survive(&site.backends, || {
            daemon.reload(&next.text);
            if next.gue_port != file.gue_port {
                receivers_up(&site, &next);
            }
            daemon.wait_serving();
        });
        file = next;
    }
    drop(open);
    daemon.wait_status("no connection is counted, and nothing is amiss", |status| {
        let services = status["services"].as_array().unwrap().iter();
        let flows: u64 = services.map(|it| status.flows(it["name"].as_str().unwrap())).sum();
        flows == 0 && status["problems"] == serde_json::json!([])
    });
}
