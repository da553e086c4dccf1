//! Forwarding from tc on this kernel, which may have only classic filters.

use lb_tests::{Daemon, Family, Signal, Site, binary, wait_until};

use crate::site::{self, MODES, assert_bulk_passes, assert_xdp_is};

#[test]
fn default_offloads_and_an_agents_filters_are_no_obstacle() {
    let site = site::new();
    site.use_default_offloads();
    let (config, backend) = (site::config(&site, "eth0"), &site.backends[0].host);
    let hosts = [&site.balancer, backend];
    hosts.iter().for_each(|host| host.add_accepting_filters("eth0"));
    backend.write("receiver.yaml", &config);
    let mut receiver = backend.fairlead_command(&binary());
    let _receiver = backend.spawn(receiver.args(["receiver", "run", "-c", "receiver.yaml"]));
    let mut daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_serving();
    assert_xdp_is(&daemon, "tc");
    assert_bulk_passes(&site.client);

    let mut held = MODES.map(|(_, port)| site.client.hold((Site::vip(Family::V6), port), 1));
    for host in hosts {
        host.clear_filters("eth0");
        host.add_accepting_filters("eth0");
        wait_until(&format!("ours are first again on {}", host.name()), || {
            let is_first = |hook| host.tc_programs(hook).get(1..).is_some_and(|it| it == ["other"]);
            is_first("eth0 ingress") && is_first("eth0 egress")
        });
    }
    let [nat, ..] = &mut held;
    nat.busy_during(|| daemon.restart(Signal::SIGUSR2));
    assert_eq!(held.each_mut().map(|it| it.survivors()), [1; 4]);
    assert!(daemon.stop().success());
    assert_eq!(site.balancer.tc_programs("eth0 ingress"), ["other"]);
}
