//! Balancers that are each other's backends.

use lb_common::probe;
use lb_tests::bpf::Verdict;
use lb_tests::packet::{Frame, Packet, RST, SYN};
use lb_tests::{Backend, Daemon, Host, Signal, Site, repeat_during, wait_until};

use crate::cases::{Case, assert_megabyte_echoes, cases, used};

const SERVICES: [&str; 2] = ["name: web, port: 80", "name: dns, port: 5353, protocol: udp"];

/// The site's two backends, each a balancer. The first has the VIP.
fn mutual(case: Case, pools: impl Fn(&Site, usize) -> String) -> (Site, Vec<Daemon>) {
    let mut site = Site::without_backends();
    (1..=2).for_each(|number| _ = site.add_backend(number));
    let start = |(number, backend): (usize, &Backend)| {
        let services =
            SERVICES.map(|keys| format!("{keys}, balance: roundrobin, {}", pools(&site, number)));
        let config = case.services(&site, &services.each_ref().map(String::as_str))
            + &format!(
                "max_flows: 4096\nvrrp: [{{id: 51, version: 3, interval: 500ms, priority: {}, vips: ['{}']}}]\n\
                 sync: {{peers: [198.18.0.11, 198.18.0.12], key: at-least-sixteen-characters}}",
                200 - number,
                Site::vip(case.vip)
            );
        backend.host.receiver_up(&config);
        Daemon::start(&backend.host, &config)
    };
    let daemons: Vec<_> = site.backends.iter().enumerate().map(start).collect();
    daemons[0].wait_serving();
    wait_until("the second stands by", || !daemons[1].host.has_address(Site::vip(case.vip)));
    (site, daemons)
}

fn forwarded(daemons: &[Daemon]) -> u64 {
    daemons.iter().map(|daemon| daemon.status().total("dns", "packets_in")).sum()
}

cases!(peers_packet_is_delivered_once: dsr_v4 dsr_v6);
fn peers_packet_is_delivered_once(case: Case) {
    let (site, daemons) = mutual(case, |_, _| String::new());
    daemons[1].wait_backends_up();
    let asked: Vec<_> =
        (0..4).map(|_| site.client.ask_udp(case.at(5353)).unwrap().backend).collect();
    assert_eq!(lb_tests::tally(asked).into_values().collect::<Vec<_>>(), [2, 2]);
    assert_eq!(forwarded(&daemons), 6, "each by the first node, and its own two by the second");
    for client in [&site.client, &daemons[0].host, &daemons[1].host] {
        let mut held = client.hold(case.web(), 8);
        assert_eq!(held.spread().into_values().collect::<Vec<_>>(), [4, 4], "{}", client.name());
        (0..2).for_each(|_| assert_megabyte_echoes(client, case.web()));
        assert_eq!(held.survivors(), 8);
    }
}

#[test]
fn overtaken_reset_reaches_a_peers_connection_to_this_host_untranslated() {
    let case = Case::DSR;
    let (site, mut daemons) = mutual(case, |_, _| String::new());
    // While it runs, it makes a NAT flow of its own for the connection.
    let second = &mut daemons[1];
    second.stop();
    let held = site.client.hold(case.web(), 2).take("b2");
    second.restart(Signal::SIGTERM);
    second.wait_backends_up();
    wait_until("the flow is synced", || second.status().backend("web", "b2")["flows"] == 1);
    let (program, ifindex) = (second.program(), second.host.ifindex("eth0"));
    for (flags, sequence) in [(SYN, 1 << 30), (RST, 1 << 29)] {
        let packet =
            Packet::tcp(held.0[0].0.local_addr(), case.web(), flags).with_sequence(sequence);
        let macs = [&site.router, &second.host].map(|host| host.interface(0).mac);
        let frame = Frame::new(macs[0], macs[1], packet).bytes();
        let outcome = second.host.enter(|| program.run(ifindex, &frame)).unwrap();
        assert_eq!(outcome, (Verdict::Pass, frame));
    }
}

cases!(peers_connection_to_this_host_survives_a_start_here: dsr_v4 dsr_v6);
fn peers_connection_to_this_host_survives_a_start_here(case: Case) {
    let (site, mut daemons) = mutual(case, |_, _| String::new());
    // While it runs, it makes a NAT flow of its own for the connection.
    daemons[1].stop();
    let (mut connection, _) = site.client.hold(case.web(), 2).take("b2").0.remove(0);
    // Its many routes delay that of the peer, and the packets come with hardly a pause.
    let more = "  - {name: many, port: 81, backends: [192.0.2.0/24]}\n";
    let config = std::fs::read_to_string(daemons[1].host.dir().join("fairlead.yaml")).unwrap();
    daemons[1].write_config(&config.replace("services:\n", &format!("services:\n{more}")));
    let mut ask = || (0..100).for_each(|_| drop(connection.ask().unwrap()));
    for _ in 0..2 {
        repeat_during(&mut ask, || daemons[1].restart(Signal::SIGTERM));
        assert_eq!(daemons[1].status().service("web")["refused"], 0);
    }
}

cases!(reset_that_ends_a_peers_probe_reaches_this_host_without_a_flow: dsr_v4 dsr_v6);
fn reset_that_ends_a_peers_probe_reaches_this_host_without_a_flow(case: Case) {
    let (_site, daemons) = mutual(case, |_, _| String::new());
    let (peer, second) = (&daemons[0].host, &daemons[1]);
    second.wait_backends_up();
    let (program, ifindex) = (second.program(), second.host.ifindex("eth0"));
    let from = (peer.address(case.vip), probe::DIRECT_PORTS.start).into();
    let is_passed = |ttl| {
        let packet = Packet::tcp(from, case.web(), RST).with_sequence(probe::sequence(1));
        let macs = [peer, &second.host].map(|host| host.interface(0).mac);
        let frame = Frame::new(macs[0], macs[1], Packet { ttl, ..packet }).bytes();
        second.host.enter(|| program.run(ifindex, &frame)).unwrap() == (Verdict::Pass, frame)
    };
    assert!(is_passed(probe::HOP_LIMIT));
    assert!(!is_passed(probe::HOP_LIMIT - 1), "it has been routed");
}

#[test]
fn node_that_lists_only_its_peer_delivers_what_the_peer_sends() {
    let case = Case::DSR;
    let only_peer = |site: &Site, number: usize| {
        format!("check: {{type: none}}, backends: [{}]", site.backends[1 - number].host.v4())
    };
    let (site, daemons) = mutual(case, only_peer);
    daemons[1].wait_backends_up();
    site.backends[1].serve_udp_on(std::net::Ipv4Addr::UNSPECIFIED.into(), 5353);
    assert_eq!(site.client.spread(case.web(), 4).into_keys().collect::<Vec<_>>(), ["b2"]);
    assert_megabyte_echoes(&site.client, case.web());
    (0..4).for_each(|_| assert_eq!(site.client.ask_udp(case.at(5353)).unwrap().backend, "b2"));
    assert_eq!(forwarded(&daemons), 4);
}

cases!(ring_of_balancers_with_no_server_forwards_a_packet_a_bounded_number_of_times: dsr_v4 dsr_v6 nat_v4);
fn ring_of_balancers_with_no_server_forwards_a_packet_a_bounded_number_of_times(case: Case) {
    let site = Site::without_backends();
    let hosts = [site.balancer.clone(), site.neighbour("second", 3), site.neighbour("third", 4)];
    let start = |number: usize| {
        let (host, next): (&Host, &Host) = (&hosts[number], &hosts[(number + 1) % 3]);
        // Under NAT each has a VIP of its own. Under DSR the router's table picks the first.
        let vip = if case.is_nat() { host.address(case.vip) } else { Site::vip(case.vip) };
        let config = format!(
            "interface: eth0\nmax_flows: 4096\nservices: [{{name: dns, vips: ['{vip}'], port: 53, \
             protocol: udp, forward: {}, check: {{type: none}}, backends: ['{}']}}]",
            case.mode,
            next.address(case.vip)
        );
        let daemon = Daemon::start(host, &config);
        daemon.wait_serving();
        (daemon, vip)
    };
    let (daemons, vips): (Vec<_>, Vec<_>) = (0..3).map(start).unzip();
    let socket = site.client.udp((vips[0], 53)).unwrap();
    socket.send(b"round and round").unwrap();
    wait_until("it is dropped", || daemons.iter().any(|it| it.status().dropped("looped") == 1));
    assert!(forwarded(&daemons) <= 64);
}

#[test]
fn router_in_front_of_a_misplaced_backend_is_not_taken_for_a_peer() {
    let (site, case) = (Site::new(), Case::DSR);
    let _local = Backend::start(&site.balancer, &[80]);
    site.client.ip("address add 198.18.1.21/24 dev eth0");
    let _far = Backend::start(&site.client, &[1936]);
    let pool = site.pool(case.backends).replace(']', ", {name: far, address: 198.18.1.21}]");
    let config = case.config(&site, &format!("balance: roundrobin, backends: {pool}"));
    site.backends.iter().for_each(|backend| backend.host.receiver_up(&config));
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_status("three are up", |status| status.service("web")["up"] == 3);
    daemon.wait_state("web", "far", "down");
    assert_eq!(used(&site.client.spread(case.web(), 6)), [true; 3]);
}
