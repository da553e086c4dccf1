//! `receiver run` and `receiver status`.

use std::fs;
use std::os::unix::fs::symlink;

use lb_tests::{Daemon, Family, Host, Process, Signal, Site, binary, wait_for, wait_until};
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
