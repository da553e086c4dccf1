//! Path probes that the wrong host answers, that block each other, or that a stranger sends.

use lb_common::probe;
use lb_tests::bpf::Verdict;
use lb_tests::packet::{ACK, Frame, Packet, SYN};
use lb_tests::{Backend, Daemon, Signal, Site, address, wait_until};

use crate::cases::{Case, cases};

cases!(backend_that_routes_the_probe_to_an_older_balancer_is_down: dsr_v4 dsr_v6);
fn backend_that_routes_the_probe_to_an_older_balancer_is_down(case: Case) {
    let (site, vip) = (Site::new(), Site::vip(case.vip));
    let older = Backend::start(&site.neighbour("older", 3), &[80]);
    older.host.hold_on_loopback(vip);
    let config = case.config(&site, "check: {interval: 200ms, timeout: 1s, rise: 1}");
    let router = &site.backends[0].host;
    router.sysctl("net.ipv4.conf.all.forwarding", "1");
    router.sysctl("net.ipv6.conf.all.forwarding", "1");
    router.ip(&format!("route add {vip} via {}", older.host.address(case.vip)));
    site.backends[1..].iter().for_each(|it| it.host.receiver_up(&config));
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_state("web", "b2", "up");
    daemon.wait_status("it names the cure", |it| it.is_down_for("web", "b1", "receiver up"));

    router.receiver_up(&config);
    daemon.wait_state("web", "b1", "up");
}

#[test]
fn backend_that_answers_from_its_second_nic_is_up() {
    let (mut site, case) = (Site::without_backends(), Case::DSR);
    let backend = site.add_backend(1).host.clone();
    backend.hold_on_loopback(Site::vip(case.vip));
    site.lan.join(&backend, 21);
    backend.sysctl("net.ipv4.conf.all.arp_ignore", "1");
    backend.sysctl("net.ipv4.conf.all.rp_filter", "2");
    backend.ip(&format!("route add {} dev eth1", site.balancer.v4()));
    Daemon::start(&site.balancer, &case.config(&site, "")).wait_serving();
}

#[test]
fn forged_probe_opens_no_connection_past_allow() {
    let (mut site, case) = (Site::without_backends(), Case::NAT);
    let balancer = site.balancer.clone();
    site.serve_on(&balancer);
    let daemon = site.start(&case.config(&site, "allow: [198.18.1.0/24]"));
    let stranger = (address(case.vip, 0, 30), probe::DIRECT_PORTS.start).into();
    let (macs, ifindex) =
        ((site.router.interface(0), balancer.interface(0)), balancer.ifindex("eth0"));
    let send = |flags, sequence| {
        let mut packet = Packet::tcp(stranger, case.web(), flags).with_sequence(sequence);
        packet.ttl = probe::HOP_LIMIT;
        let frame = Frame::new(macs.0.mac, macs.1.mac, packet).bytes();
        balancer.enter(|| daemon.program().run(ifindex, &frame)).unwrap().0
    };
    assert_eq!(send(SYN, probe::sequence(1)), Verdict::Pass);
    assert_eq!(send(ACK, probe::sequence(2)), Verdict::Drop);
}

cases!(half_open_probes_of_the_last_daemon_keep_no_backend_down: dsr_v4 gue_v6);
fn half_open_probes_of_the_last_daemon_keep_no_backend_down(case: Case) {
    let mut site = Site::without_backends();
    let backend = site.add_backend(1).host.clone();
    // The probes of a machine's two addresses arrive with the same addresses and ports.
    let backends = format!("backends: [{}, '{}']", backend.v4(), backend.v6());
    let check =
        "check: {type: http, port: 1936, path: /readyz, interval: 200ms, timeout: 1s, rise: 1}";
    let mut daemon = site.start(&case.config(&site, &format!("{backends}, {check}")));

    backend.nft(
        "add table inet loss
         add chain inet loss out { type filter hook output priority 0; }
         add rule inet loss out tcp sport 80 drop",
    );
    daemon.wait_state("web", &backend.v4().to_string(), "down");
    // What the two left of each other's connections is a matter of chance, so only one goes on.
    daemon.reload(&case.config(&site, &format!("backends: [{}], {check}", backend.v4())));
    wait_until("each port of the probes has a half-open connection", || {
        backend.run("ss -Htn state syn-recv sport = 80").lines().count() >= 3
    });
    daemon.process.stop(Signal::SIGKILL);
    backend.nft("delete table inet loss");
    daemon.write_config(&case.config(&site, &format!("{backends}, {check}")));
    daemon.restart(Signal::SIGKILL);
    // The backend would keep them for 63 s.
    daemon.wait_backends_up();
}
