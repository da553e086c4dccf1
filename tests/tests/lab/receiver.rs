//! `receiver run` and `receiver status`.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;

use lb_tests::{
    Backend, Connection, Daemon, Family, Host, Process, Signal, Site, address, binary,
    repeat_during, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::cases::{Case, assert_megabyte_echoes, cases};

fn run(host: &Host, arguments: &str) -> Process {
    let line = format!("receiver run -c receiver.yaml {arguments}");
    host.spawn(host.fairlead_command(&binary()).args(line.split_whitespace()))
}

fn status(host: &Host) -> Value {
    let outcome = host.fairlead("receiver status --json");
    serde_json::from_str::<Value>(&outcome.stdout).expect(&outcome.stderr)["interfaces"].take()
}

#[track_caller]
fn wait_up_on(host: &Host, interface: &str) {
    wait_until(&format!("the receiver is up on {interface} alone"), || {
        let all = status(host);
        all[0]["name"] == interface && all[0]["problems"] == json!([]) && all[1].is_null()
    });
}

/// One backend, whose receiver runs from a file that has only the services.
fn start(case: Case, arguments: &str) -> (Site, Daemon, Process) {
    let mut site = Site::without_backends();
    let backend = site.add_backend(1).host.clone();
    let config = case.config(&site, "");
    backend.write("receiver.yaml", config.replace("interface: eth0\n", ""));
    let receiver = run(&backend, arguments);
    wait_up_on(&backend, "eth0");
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_serving();
    (site, daemon, receiver)
}

cases!(receiver_follows_its_address_into_a_bridge: dsr_v4 gue_v6);
fn receiver_follows_its_address_into_a_bridge(case: Case) {
    let (site, daemon, _receiver) = start(case, "");
    let backend = &site.backends[0].host;
    let mut held = site.client.hold(case.web(), 3);
    backend.put_in_bridge(&backend.interface(0), "br-ex");
    backend.default_via(&site.router.interface(0));
    wait_up_on(backend, "br-ex");
    daemon.wait_state("web", "b1", "up");
    assert_eq!(held.survivors(), 3);
    assert_megabyte_echoes(&site.client, case.web());
}

#[test]
fn receiver_follows_a_new_device_mtu_and_address() {
    let case = Case::named("ipip_v4");
    let (site, daemon, _receiver) = start(case, "");
    let backend = &site.backends[0].host;
    backend.ip("link del eth0");
    site.lan.plug_in(backend, &backend.interface(0));
    backend.default_via(&site.router.interface(0));
    wait_up_on(backend, "eth0");
    daemon.wait_state("web", "b1", "up");

    backend.ip("link set eth0 mtu 1400");
    wait_until("the segments fit the new MTU", || {
        let connection = site.client.connect(case.web());
        connection.is_ok_and(|it| socket2::SockRef::from(it.socket()).tcp_mss().unwrap() <= 1340)
    });
    backend.ip("address del 198.18.0.11/24 dev eth0\naddress add 198.18.0.21/24 dev eth0");
    wait_until("it delivers to the new address", || {
        status(backend)[0]["services"][0]["arrives_at"] == "198.18.0.21"
    });
}

#[test]
fn receiver_follows_the_file_and_outlasts_a_broken_one() {
    let (site, _daemon, receiver) = start(Case::DSR, "");
    let backend = &site.backends[0].host;
    let mut held = site.client.hold(Case::DSR.web(), 3);
    // As Kubernetes replaces the file of a ConfigMap.
    let replace = |name: &str, text: &str| {
        symlink(backend.write(name, text), backend.dir().join("next")).unwrap();
        fs::rename(backend.dir().join("next"), backend.dir().join("receiver.yaml")).unwrap();
    };
    let more = "name: range, port: 30000-32767, forward: gue, protocol: udp, vips: '2001:db8::100'";
    replace("wider", &Case::DSR.services(&site, &["name: web, port: 80", more]));
    let served = json!([
        {"vip": "198.18.0.100", "port": "80", "protocol": "tcp", "forward": "dsr", "arrives_at": "198.18.0.11"},
        {"vip": "2001:db8::100", "port": "30000-32767", "protocol": "udp", "forward": "gue", "arrives_at": "2001:db8::11"},
    ]);
    wait_until("it serves both", || status(backend)[0]["services"] == served);
    let text = backend.fairlead("receiver status").success();
    assert!(text.contains("up on eth0") && text.contains("30000-32767/udp"), "{text}");

    replace("broken", "services: [");
    wait_until("it says why", || receiver.log().contains("keeping the last services"));
    assert_eq!((&status(backend)[0]["services"], held.survivors()), (&served, 3));

    replace("narrow", &Case::DSR.config(&site, ""));
    wait_until("it serves one", || status(backend)[0]["services"] == json!([served[0]]));
    assert_eq!(held.survivors(), 3);
    replace("nat", &Case::NAT.config(&site, ""));
    wait_until("it is down", || status(backend) == json!([]));
    assert_eq!(backend.fairlead("receiver status").code, Some(1));
}

#[test]
fn restart_on_another_interface_leaves_the_first() {
    let (site, _daemon, mut receiver) = start(Case::DSR, "");
    let backend = &site.backends[0].host;
    site.lab.segment(2).join(backend, 11);
    receiver.stop(Signal::SIGUSR2);
    let _receiver = run(backend, "--interface eth1");
    wait_up_on(backend, "eth1");
}

#[test]
fn stop_removes_the_receiver_unless_it_is_to_be_kept() {
    let (site, _daemon, mut receiver) = start(Case::DSR, "--keep");
    let backend = &site.backends[0].host;
    let mut held = site.client.hold(Case::DSR.web(), 3);
    for (signal, arguments) in [(Signal::SIGTERM, ""), (Signal::SIGUSR2, ""), (Signal::SIGKILL, "")]
    {
        held.busy_during(|| {
            receiver.stop(signal);
            wait_up_on(backend, "eth0");
            receiver = run(backend, arguments);
            wait_until("it has taken over", || receiver.log().contains("is up on eth0"));
        });
    }
    assert!(receiver.stop(Signal::SIGTERM).success());
    assert_eq!(backend.tc_programs("eth0 ingress"), [""; 0]);
    let pins = fs::read_dir(backend.bpf_dir()).unwrap().flatten();
    assert!(!pins.into_iter().any(|it| it.file_name() == "fairlead_receiver"));
}

cases!(connections_that_open_while_the_receiver_is_replaced_hear_only_the_vip: dsr_v4 gue_4in6);
fn connections_that_open_while_the_receiver_is_replaced_hear_only_the_vip(case: Case) {
    let mut site = Site::without_backends();
    let backend = site.add_backend(1).host.clone();
    let config = case.config(&site, "");
    backend.write("receiver.yaml", &config);
    backend.fairlead("receiver up -c receiver.yaml --pin-dir not-bpf").success();
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_serving();
    // The client would reset such a packet, and so end its connection on the backend.
    site.client.nft(&format!(
        "table ip strays {{ chain input {{ type filter hook input priority 0;
           ip saddr {} counter
         }}; }}",
        backend.v4()
    ));
    repeat_during(
        || drop(site.client.spread(case.web(), 100)),
        // The first puts links before the filters, and both run for a moment.
        || (0..6).for_each(|_| backend.receiver_up(&config)),
    );
    let strays = site.client.run("nft list table ip strays");
    assert!(strays.contains("packets 0 "), "{strays}");
}

#[test]
fn run_takes_its_place_back_from_a_receiver_up_with_all_its_entries() {
    let (site, _daemon, _receiver) = start(Case::DSR, "");
    let backend = &site.backends[0].host;
    let mut held = site.client.hold(Case::DSR.web(), 3);
    backend.write("other.yaml", Case::named("ipip_v6").config(&site, ""));
    backend.fairlead("receiver up -c other.yaml").success();
    wait_until("it is back", || status(backend)[0]["services"][0]["vip"] == "198.18.0.100");
    assert_eq!(held.survivors(), 3);

    // Only the entry for the node's own address tells these two apart.
    let from = SocketAddr::new(site.client.v4(), 5000);
    let open = |to| site.client.enter(|| Connection::between(from, to)).unwrap();
    let mut both = [Case::DSR.web(), (backend.v4(), 80).into()].map(open);
    both.iter_mut().for_each(|it| drop(it.ask().unwrap()));
}

#[test]
fn with_no_bpf_filesystem_it_uses_filters_and_keeps_them_first() {
    let (site, daemon, _receiver) = start(Case::DSR, "--pin-dir not-bpf");
    let backend = &site.backends[0].host;
    assert_eq!(status(backend)[0]["hook"], "filter");
    for clears in [false, true] {
        if clears {
            backend.clear_filters("eth0");
        }
        backend.add_accepting_filters("eth0");
        wait_until("its filters are first", || {
            backend.tc_programs("eth0 ingress") == ["fairlead_rx_in", "other"]
                && backend.tc_programs("eth0 egress") == ["fairlead_rx_out", "other"]
        });
        daemon.wait_state("web", "b1", "up");
        wait_for("it serves", || site.client.ask(Case::DSR.web()).ok());
    }
}

#[test]
fn receiver_reads_no_secret_and_finds_its_interface_by_the_vip() {
    let site = Site::new();
    let backend = &site.backends[0].host;
    let file = format!(
        "sync: {{peers: 198.18.0.3, key_file: missing.key}}\n\
         services: [{{name: web, vips: {}, port: 80, forward: dsr, backends: b1.lab.test}}]",
        Site::vip(Family::V4)
    );
    backend.write("receiver.yaml", file);
    assert!(backend.fairlead("receiver up -c receiver.yaml").success().contains("up on eth0"));
}

const POOLS: &str = "kubernetes: {kubeconfig: absent, pools: [\
    {name: default, addresses: [198.18.0.90-198.18.0.110, '2001:db8::100/120']}]}\n";

/// A node behind the router, whose rules send the VIP's ports to a pod as kube-proxy's do.
fn node_with_a_pod() -> (Site, Backend) {
    let mut site = Site::without_backends();
    let rack = site.lab.segment(2);
    let (node, pod) = (rack.host("b1", 11), site.lab.host("pod"));
    node.default_via(&rack.join(&site.router, 1));
    site.serve_on(&node);
    node.sysctl("net.ipv4.conf.all.forwarding", "1");
    node.sysctl("net.ipv6.conf.all.forwarding", "1");
    pod.default_via(&site.lab.link(11, (&node, 1), (&pod, 2)).0);
    let [v4, v6] = Family::BOTH.map(|family| address(family, 11, 2));
    node.nft(&format!(
        "table inet services {{ chain prerouting {{ type nat hook prerouting priority dstnat;
           ip daddr 198.18.0.100 dnat ip to {v4}
           ip6 daddr 2001:db8::100 dnat ip6 to {v6}
         }}; }}"
    ));
    let pod = Backend::start(&pod, &[80]);
    pod.serve_udp(Site::UDP_PORT);
    (site, pod)
}

cases!(pools_packets_keep_the_vip_for_kube_proxy: tunnels);
fn pools_packets_keep_the_vip_for_kube_proxy(case: Case) {
    let (site, _pod) = node_with_a_pod();
    let node = &site.backends[0].host;
    node.write("receiver.yaml", POOLS);
    let _receiver = run(node, "");
    wait_up_on(node, "eth0");
    assert_eq!(status(node)[0]["pools"], json!(["198.18.0.90-198.18.0.110", "2001:db8::100/120"]));

    // The path probe of the UDP service is a ping.
    let udp = format!("name: dns, protocol: udp, port: {}", Site::UDP_PORT);
    let daemon =
        Daemon::start(&site.balancer, &case.services(&site, &["name: web, port: 80", &udp]));
    daemon.wait_serving();
    let answers = [site.client.ask(case.web()), site.client.ask_udp(case.at(Site::UDP_PORT))];
    for answer in answers.map(Result::unwrap) {
        assert_eq!(
            (answer.backend.as_str(), answer.peer.ip()),
            ("pod", site.client.address(case.vip))
        );
    }
    let connection = site.client.connect(case.web()).unwrap();
    let mss = socket2::SockRef::from(connection.socket()).tcp_mss().unwrap();
    assert!(mss <= 1440, "a segment of {mss} bytes does not fit the tunnel");
    assert_megabyte_echoes(&site.client, case.web());
}

#[test]
fn files_service_wins_inside_a_pool_and_no_tunnel_opens_another_address() {
    let (site, _pod) = node_with_a_pod();
    let (node, case) = (&site.backends[0].host, Case::named("ipip_v4"));
    let udp = |name: &str, host: u8| {
        format!("name: {name}, protocol: udp, port: {}, vips: 198.18.0.{host}", Site::UDP_PORT)
    };
    let own = "name: own, port: 80, vips: 198.18.0.101";
    node.receiver_up(&(case.services(&site, &[own]) + POOLS));
    let text = node.fairlead("receiver status").success();
    assert!(text.contains("Pools: 198.18.0.90-198.18.0.110, 2001:db8::100/120"), "{text}");

    let (other_port, last, beyond) =
        ("name: other, port: 22623, vips: 198.18.0.101", udp("last", 110), udp("beyond", 111));
    let daemon =
        Daemon::start(&site.balancer, &case.services(&site, &[own, other_port, &last, &beyond]));
    for (service, state) in [("own", "up"), ("last", "up"), ("other", "down"), ("beyond", "down")] {
        daemon.wait_state(service, "b1", state);
    }
    let answer = site.client.ask((site.lan.address(Family::V4, 101), 80)).unwrap();
    assert_eq!(answer.local.ip(), node.v4());
}

#[test]
fn node_takes_the_interface_of_its_address_or_else_of_a_pools_subnet() {
    let (site, _pod) = node_with_a_pod();
    let node = &site.backends[0].host;
    let up = |node_ip: &str| {
        let mut command = node.fairlead_command(&binary());
        command.args(["receiver", "up", "-c", "receiver.yaml"]).env("FAIRLEAD_NODE_IP", node_ip);
        lb_tests::Outcome::of(&mut command).success()
    };
    node.write("receiver.yaml", POOLS);
    site.lan.join(node, 11);
    assert!(up("").contains("up on eth2"));
    assert!(up(&address(Family::V4, 11, 1).to_string()).contains("up on eth1"));
}
