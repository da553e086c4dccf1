//! `forward: proxy`.

mod balancing;
mod endings;
mod failover;
mod load;
mod names;
mod restart;

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};

use lb_tests::{Backend, Connection, Daemon, Family, Site, pattern};

use crate::cases::{Case, assert_megabyte_echoes, cases};
use crate::send_proxy::{PORT, assert_is_known, serve_with_header};

const PROXY: Case = Case { mode: "proxy", ..Case::NAT };

/// It must come with no word from the client.
#[track_caller]
fn assert_reset(connection: &Connection) {
    assert_eq!(connection.wait_closed().map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset));
}

cases!(backend_of_either_family_is_reached_and_learns_the_client: proxy_v4 proxy_v6 proxy_4in6 proxy_6in4);
fn backend_of_either_family_is_reached_and_learns_the_client(case: Case) {
    let site = Site::new();
    site.backends.iter().for_each(serve_with_header);
    let services = [
        "name: plain, port: 80".into(),
        format!("name: v1, port: 81, backend_port: {PORT}, send_proxy: v1"),
        format!("name: v2, port: 82-83, backend_port: {PORT}, send_proxy: v2"),
    ];
    let config = case.services(&site, &services.each_ref().map(String::as_str));
    let _daemon = site.start(&format!("xdp: native\n{config}"));
    for client in [&site.client, &site.balancer] {
        assert_eq!(client.ask(case.web()).unwrap().peer.ip(), site.balancer.address(case.backends));
        for to in [81, 82, 83].map(|port| case.at(port)) {
            assert_is_known(&mut client.connect(to).unwrap(), to);
            assert_megabyte_echoes(client, to);
        }
    }
}

#[test]
fn backend_may_be_on_loopback_even_with_the_vips_port() {
    let site = Site::without_backends();
    let backend = Backend::start(&site.balancer, &[]);
    backend.serve_tcp_on((Ipv4Addr::LOCALHOST, 80).into());
    backend.serve_tcp_on((Ipv6Addr::LOCALHOST, 81).into());
    let daemon = site.start(&format!(
        "interface: eth0\ndefaults: {{vips: {}, forward: proxy}}\nservices:
  - {{name: four, port: 80, backends: 127.0.0.1}}
  - {{name: six, port: 81, backends: '::1'}}
  - {{name: later, port: 82, backend_port: 80}}\n",
        Site::vip(Family::V4)
    ));
    daemon.cli("backend add later localhost").success();
    daemon.wait_state("later", "127.0.0.1", "up");
    for port in 80..=82 {
        assert!(site.client.ask(PROXY.at(port)).unwrap().local.ip().is_loopback());
    }
}

#[test]
fn bulk_data_is_whole_with_default_offloads_and_loss() {
    let site = Site::new();
    site.use_default_offloads();
    let daemon = site.start(&format!("xdp: off\n{}", PROXY.config(&site, "")));
    site.router.nft(
        "table inet loss { chain c { type filter hook forward priority 0; numgen inc mod 97 0 drop; }; }",
    );
    let data = pattern(16 << 20);
    assert!(site.client.connect(PROXY.web()).unwrap().echo(&data).unwrap() == data);
    let status = daemon.status();
    for direction in ["bytes_in", "bytes_out"] {
        let bytes = status.total("web", direction) as usize;
        assert!((data.len()..data.len() + 200).contains(&bytes), "{direction} is {bytes}");
    }
}

#[test]
fn bulk_data_is_spliced_only_where_the_card_does_the_checksums() {
    let (site, daemon) = PROXY.start("");
    let pipes = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap();
        let targets = descriptors.filter_map(|it| fs::read_link(it.ok()?.path()).ok());
        targets.filter(|it| it.to_string_lossy().starts_with("pipe:")).count()
    };
    let download = || {
        let mut connection = site.client.connect(PROXY.web()).unwrap();
        assert!(connection.request("GET", "/bytes/8000000", &[]).unwrap().1 == pattern(8_000_000));
    };
    let before = pipes();
    download();
    assert_eq!(pipes(), before);
    site.use_default_offloads();
    daemon.reload(&PROXY.config(&site, "idle_timeout: 1h"));
    download();
    assert!(pipes() > before);
}

#[test]
fn flows_trace_log_and_metrics_show_a_proxied_connection() {
    let (site, daemon) = PROXY.start("log_connections: true");
    let mut connection = site.client.connect(PROXY.web()).unwrap();
    let (answer, client) = (connection.ask().unwrap(), connection.local_addr());
    let flows = daemon.document(&format!("flows --backend {}", answer.backend));
    let flow = &flows["flows"][0];
    assert_eq!(
        [&flow["service"], &flow["client"], &flow["nat_source"], &flow["state"]]
            .map(|it| it.as_str().unwrap()),
        ["web", &client.to_string(), &answer.peer.to_string(), "established"]
    );
    assert_eq!(daemon.document("flows --state closing")["total"], 0);
    let trace = daemon.document(&format!("trace {client} {}", PROXY.web()));
    assert!(trace["existing"] == true && trace["backend"] == *answer.backend, "{trace}");
    let metrics =
        site.balancer.connect(([127, 0, 0, 1], 8404)).unwrap().request("GET", "/metrics", &[]);
    let metrics = String::from_utf8(metrics.unwrap().1).unwrap();
    let is_open = |line: &&str| line.starts_with("fairlead_backend_flows{") && line.ends_with(" 1");
    assert_eq!(metrics.lines().filter(is_open).count(), 1, "{metrics}");
    assert!(metrics.contains("reason=\"unknown_name\"} 0"));

    drop(connection);
    daemon.wait_log("client_closed");
    assert!(daemon.log().contains(&client.to_string()));
    let trace = daemon.document(&format!("trace {client} {}", PROXY.web()));
    assert!(trace["existing"] == false && trace["backend"] == *answer.backend, "{trace}");
}

#[test]
fn port_that_another_program_has_refuses_the_start_and_the_reload() {
    let site = Site::new();
    let _other = Backend::start(&site.balancer, &[81]);
    let clashing = PROXY.services(&site, &["name: web, port: 80", "name: other, port: 81"]);
    let mut refused = Daemon::spawn(&site.balancer, &clashing, &lb_tests::binary(), &[]);
    assert!(!refused.process.wait().success());
    assert!(refused.log().contains("the proxy cannot listen on 198.18.0.100:81"));
    let report = site.balancer.fairlead("doctor -c fairlead.yaml").stdout;
    assert!(report.contains("another program listens on 198.18.0.100:81"), "{report}");

    let daemon = site.start(&PROXY.config(&site, ""));
    daemon.write_config(&clashing);
    assert!(daemon.cli("reload").stderr.contains("ss -ltnp sport :81"));
    site.client.ask(PROXY.web()).unwrap();
}
