//! Configurations near the limits. Their many backends are behind the router, and are neither
//! checked nor sent anything.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use lb_tests::{Daemon, OpenConnections, Site, binary, wait_until, wait_until_within};
use serde_json::{Value, json};

use crate::cases::{Case, used};

/// A debug build takes a while over these, on a busy machine.
const SLOW: Duration = Duration::from_secs(180);

/// A service for each of the subnets, on ports from 1000, and `web` on the site's backends.
fn file(site: &Site, subnets: &[String], keys: &str) -> String {
    let service = |(port, subnet)| {
        format!("name: s{port}, port: {port}, check: {{type: none}}, backends: [{subnet}], {keys}")
    };
    let mut services: Vec<_> = (1000..).zip(subnets).map(service).collect();
    services.push("name: web, port: 80, balance: roundrobin".into());
    let services: Vec<_> = services.iter().map(String::as_str).collect();
    format!("max_flows: 4096\n{}", Case::NAT.services(site, &services))
}

/// Each has 4,094 backends.
fn slash_20s(numbers: Range<u8>) -> Vec<String> {
    numbers.map(|number| format!("198.19.{}.0/20", 16 * number)).collect()
}

/// Never asks for the whole status, which is as large as the configuration.
fn start(site: &Site, file: &str) -> Daemon {
    let mut daemon = Daemon::spawn(&site.balancer, file, &binary(), &[]);
    wait_until_within(SLOW, "the daemon serves", || {
        assert_eq!(daemon.process.exit_status(), None, "the daemon exited");
        let web = daemon.try_request("GET", "/api/v1/services/web", "");
        web.is_ok_and(|reply| reply.status == 200 && reply.json()["up"] == 3)
            && site.balancer.has_address(Case::NAT.web().ip())
    });
    daemon
}

fn trace(site: &Site, daemon: &Daemon, port: u16) -> Value {
    daemon.trace("tcp", (site.client.v4(), 5000).into(), Case::NAT.at(port))
}

#[test]
fn backend_add_past_the_limit_is_refused_and_later_changes_take_effect() {
    let site = Site::new();
    // With `web`, 29,683 backends. The last service is empty.
    let subnets = [slash_20s(0..7), vec!["198.19.128.0/22".into(), String::new()]].concat();
    let daemon = start(&site, &file(&site, &subnets, ""));

    let added = daemon.cli("backend add s1008 198.19.240.0/20");
    daemon.cli("backend remove web b1").success();
    let spread = used(&site.client.spread(Case::NAT.web(), 6));
    assert_eq!((added.code, spread), (Some(1), [false, true, true]), "{}", added.stderr);
    assert!(added.stderr.replace(',', "").contains("30000"), "{}", added.stderr);
    let saved = fs::read_to_string(site.balancer.state_dir().join("overrides.json")).unwrap();
    assert!(saved.contains("b1") && !saved.contains("198.19.240.0"), "{saved}");
    assert_eq!(trace(&site, &daemon, 1008)["verdict"], "refuse");

    daemon.cli("backend add s1008 198.19.240.0/24").success();
    wait_until("what fits is added", || trace(&site, &daemon, 1008)["verdict"] == "forward");
}

#[test]
fn port_of_20_000_backends_can_change_and_change_again() {
    let site = Site::new();
    let file = |port| file(&site, &slash_20s(0..5), &format!("backend_port: {port}"));
    let daemon = start(&site, &file(8080));
    let mut open = OpenConnections::new(&site.client, Case::NAT.web(), 1);
    for port in [8081, 8082] {
        daemon.write_config(&file(port));
        open.assert_survive(&site.backends, || daemon.request("POST", "/api/v1/reload", "").json());
        wait_until_within(SLOW, &format!("every service forwards to port {port}"), || {
            (1000..1005).all(|service| {
                let backend = &trace(&site, &daemon, service)["backend_address"];
                backend.as_str().is_some_and(|it| it.ends_with(&format!(":{port}")))
            })
        });
    }
}

#[test]
fn backends_with_ids_past_32_768_forward_and_are_counted() {
    let site = Site::new();
    let file = |port| file(&site, &slash_20s(0..5), &format!("backend_port: {port}"));
    let daemon = start(&site, &file(8080));
    // `web` is last, so its new backends come after both generations of the others.
    daemon.write_config(&file(8081).replace("name: web,", "name: web, backend_port: 6443,"));
    daemon.request("POST", "/api/v1/reload", "").json();
    let mut held = site.client.hold(Case::NAT.web(), 3);
    assert_eq!(held.survivors(), 3);
    let web = daemon.request("GET", "/api/v1/services/web", "").json();
    for backend in web["backends"].as_array().unwrap() {
        assert_eq!((&backend["port"], &backend["flows"]), (&json!(6443), &json!(1)), "{backend}");
        assert!(backend["packets_in"] != 0 && backend["packets_out"] != 0, "{backend}");
    }
}

fn resident_mib(daemon: &Daemon) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

/// Hundredths of a second.
fn cpu_ticks(daemon: &Daemon) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", daemon.process.pid())).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn clients_that_ask_for_metrics_and_do_not_read_take_bounded_memory() {
    /// About ten copies of the reply.
    const MOST_MIB: u64 = 200;
    let site = Site::new();
    let subnets = [slash_20s(0..3), vec!["198.19.128.0/21".into(), "198.19.136.0/22".into()]];
    let daemon = start(&site, &file(&site, &subnets.concat(), ""));
    let series =
        || daemon.request("GET", "/metrics", "").body.matches("\nfairlead_backend_up{").count();
    assert_eq!(series(), 15_353);

    let before = resident_mib(&daemon);
    let stall = |_| {
        let mut client = TcpStream::connect("127.0.0.1:8404").unwrap();
        client.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        client.set_nonblocking(true).unwrap();
        client
    };
    let stalled: Vec<_> = site.balancer.enter(|| (0..128).map(stall).collect());
    // The daemon may answer them all, or keep some waiting. Then it has done its worst once it idles.
    let mut busy = (Instant::now(), cpu_ticks(&daemon));
    wait_until_within(SLOW, "the daemon has done all that it will for them", || {
        let answered = stalled.iter().all(|client| client.peek(&mut [0]).is_ok());
        let now = resident_mib(&daemon);
        assert!(now <= before + MOST_MIB, "{before} MiB became {now}");
        if cpu_ticks(&daemon) > busy.1 + 30 {
            busy = (Instant::now(), cpu_ticks(&daemon));
        }
        answered || busy.0.elapsed() > Duration::from_secs(3)
    });

    let mut probe = site.balancer.connect(([127, 0, 0, 1], 8404)).unwrap();
    assert_eq!(probe.request("GET", "/healthz", &[]).unwrap().0, 200);
    drop(stalled);
    assert_eq!(series(), 15_353);
}

#[test]
fn ten_thousand_services_of_three_backends_all_forward() {
    let site = Site::new();
    let mut file = Case::NAT.config(&site, "");
    for port in 10_001..20_000 {
        file += &format!("  - {{name: s{port}, port: {port}, backend_port: 80}}\n");
    }
    let daemon = start(&site, &format!("max_flows: 4096\n{file}"));
    wait_until_within(SLOW, "the last service forwards", || {
        trace(&site, &daemon, 19_999)["verdict"] == "forward"
    });
    for port in (10_001..20_000).step_by(101).chain([19_999]) {
        site.client.ask(Case::NAT.at(port)).unwrap();
    }
}

#[test]
fn limits_are_10_000_services_and_10_000_vips() {
    let host = Site::without_backends().balancer;
    let check = |services: Vec<Value>| {
        host.write("large.yaml", json!({"interface": "eth0", "services": services}).to_string());
        host.fairlead("check -c large.yaml")
    };
    let services = |count: u16| {
        let service =
            |port| json!({"name": format!("s{port}"), "vips": "198.18.0.100", "port": port});
        check((1..=count).map(service).collect())
    };
    let vips = |count: u16| {
        let vips: Vec<_> = (1..=count).map(|n| format!("2001:db8:9::{n:x}")).collect();
        check(vec![json!({"name": "web", "vips": vips, "port": 80})])
    };
    for (what, at_limit, past_it) in
        [("services", services(10_000), services(10_001)), ("VIPs", vips(10_000), vips(10_001))]
    {
        at_limit.success();
        let error = past_it.stderr.replace(',', "");
        assert!(
            past_it.code == Some(1) && error.contains(what) && error.contains("10000"),
            "{error}"
        );
    }
}
