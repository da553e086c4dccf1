//! The PROXY header under `nat`.

mod forgery;
mod loss;
mod peers;

use std::net::{Shutdown, SocketAddr};

use lb_tests::{Backend, Connection, Daemon, Family, Host, Opening, Signal, Site};

use crate::cases::{Case, assert_megabyte_echoes, cases};

/// The backends' port that needs the header, and the one that also speaks first.
pub const PORT: u16 = 8080;
pub const GREETING_PORT: u16 = 8025;

pub fn serve_with_header(backend: &Backend) {
    backend.serve_opening(PORT, Opening { needs_header: true, speaks_first: false });
    backend.serve_opening(GREETING_PORT, Opening { needs_header: true, speaks_first: true });
}

fn site() -> Site {
    let site = Site::new();
    site.backends.iter().for_each(serve_with_header);
    site
}

/// Version 1 on port 81, version 2 on port 82, and a server that speaks first on port 25.
fn config(case: Case, site: &Site) -> String {
    let services = [
        format!("name: v1, port: 81, backend_port: {PORT}, send_proxy: v1"),
        format!("name: v2, port: 82, backend_port: {PORT}, send_proxy: v2"),
        format!("name: mail, port: 25, backend_port: {GREETING_PORT}, send_proxy: v1"),
    ];
    case.services(site, &services.each_ref().map(String::as_str))
}

#[track_caller]
pub fn assert_is_known(connection: &mut Connection, to: SocketAddr) {
    let answer = connection.ask().unwrap();
    assert_eq!((answer.peer, answer.local), (connection.local_addr(), to));
}

#[track_caller]
fn assert_all_ports_work(client: &Host, case: Case) {
    for to in [case.at(81), case.at(82)] {
        (0..6).for_each(|_| assert_is_known(&mut client.connect(to).unwrap(), to));
        assert_megabyte_echoes(client, to);
    }
    let mut mail = client.connect(case.at(25)).unwrap();
    mail.hear().unwrap();
    assert_is_known(&mut mail, case.at(25));
}

fn assert_nothing_is_left(daemon: &Daemon) {
    ["v1", "v2", "mail"].into_iter().for_each(|service| daemon.wait_flows(service, 0));
    let status = daemon.status();
    assert_eq!([status.dropped("no_room"), status.dropped("malformed")], [0, 0]);
}

cases!(backend_learns_the_client_in_xdp_and_in_tc: nat_v4 nat_v6);
fn backend_learns_the_client_in_xdp_and_in_tc(case: Case) {
    let site = site();
    let daemon = site.start(&config(case, &site));
    assert_all_ports_work(&site.client, case);
    daemon.reload(&format!("xdp: generic\n{}", config(case, &site)));
    assert_all_ports_work(&site.client, case);
    site.use_default_offloads();
    daemon.reload(&format!("xdp: off\n{}", config(case, &site)));
    assert_all_ports_work(&site.client, case);
    assert_nothing_is_left(&daemon);
}

cases!(client_and_backend_may_be_on_the_balancer: nat_v4 nat_v6);
fn client_and_backend_may_be_on_the_balancer(case: Case) {
    let mut site = Site::without_backends();
    let balancer = site.balancer.clone();
    serve_with_header(site.serve_on(&balancer));
    let daemon = site.start(&config(case, &site));
    assert_all_ports_work(&site.client, case);
    assert_all_ports_work(&site.balancer, case);

    serve_with_header(site.add_backend(1));
    site.backends[0].set_ready(false);
    daemon.reload(&config(case, &site));
    daemon.wait_state("v1", "balancer", "down");
    daemon.wait_state("v1", "b1", "up");
    assert_all_ports_work(&site.balancer, case);
    assert_nothing_is_left(&daemon);
}

#[test]
fn clients_with_any_tcp_options_and_backends_with_syn_cookies_are_served() {
    let site = site();
    let daemon = site.start(&config(Case::NAT, &site));
    site.backends.iter().for_each(|it| it.host.sysctl("net.ipv4.tcp_syncookies", "2"));
    site.client.sysctl("net.ipv4.tcp_ecn", "1");
    assert_all_ports_work(&site.client, Case::NAT);
    for option in ["timestamps", "sack", "window_scaling"] {
        site.client.sysctl(&format!("net.ipv4.tcp_{option}"), "0");
        assert_all_ports_work(&site.client, Case::NAT);
    }
    assert_nothing_is_left(&daemon);
}

#[test]
fn connection_that_a_backend_refuses_or_ignores_has_its_header_at_the_next() {
    let (site, to) = (site(), Case::NAT.at(81));
    let daemon =
        site.start(&config(Case::NAT, &site).replace("name: v1", "balance: roundrobin, name: v1"));
    site.backends[0].refuse(PORT);
    site.backends[1].ignore(PORT);
    (0..3).for_each(|_| assert_is_known(&mut site.client.connect(to).unwrap(), to));
    assert!(daemon.status().total("v1", "redispatches") >= 2);

    site.backends.iter().for_each(|backend| backend.refuse(PORT));
    let refusal = site.client.connect(to).err().map(|error| error.kind());
    assert_eq!(refusal, Some(std::io::ErrorKind::ConnectionRefused));
}

#[test]
fn icmp_error_of_the_only_backend_reaches_the_client() {
    let mut site = Site::without_backends();
    serve_with_header(site.add_backend(1));
    let _daemon = site.start(&config(Case::NAT, &site));
    site.backends[0].host.nft(&format!(
        "table ip t {{ chain input {{ type filter hook input priority 0; tcp dport {PORT} reject; }}; }}"
    ));
    let refusal = site.client.connect(Case::NAT.at(81)).err().map(|error| error.kind());
    assert_eq!(refusal, Some(std::io::ErrorKind::ConnectionRefused));
}

#[test]
fn client_that_closes_or_resets_at_once_leaves_nothing_open() {
    let (site, to) = (site(), Case::NAT.at(82));
    let daemon = site.start(&config(Case::NAT, &site));
    for _ in 0..5 {
        site.client.connect(to).unwrap().reset();
        let half_closed = site.client.connect(to).unwrap();
        half_closed.socket().shutdown(Shutdown::Write).unwrap();
        half_closed.wait_closed().unwrap();
    }
    assert_nothing_is_left(&daemon);
}

#[test]
fn connections_outlast_a_crash_and_a_change_of_the_header() {
    let (site, to) = (site(), Case::NAT.at(81));
    let mut daemon = site.start(&config(Case::NAT, &site));
    let mut held = site.client.hold(to, 9);
    daemon.process.stop(Signal::SIGKILL);
    assert_is_known(&mut site.client.connect(to).unwrap(), to);
    daemon.restart(Signal::SIGKILL);
    daemon.reload(&config(Case::NAT, &site).replace("send_proxy: v1", "send_proxy: v2"));
    assert_is_known(&mut site.client.connect(to).unwrap(), to);
    assert_eq!(held.survivors(), 9);
}

#[test]
fn only_a_check_of_the_traffic_port_sends_the_header() {
    let site = site();
    let check = |kind| format!("check: {{type: {kind}, port: off, path: /readyz}}");
    let services = [
        format!("name: http, port: 81, backend_port: {PORT}, send_proxy: v1, {}", check("http")),
        format!("name: https, port: 82, backend_port: {PORT}, send_proxy: v2, {}", check("https")),
        format!("name: elsewhere, port: 83, backend_port: {PORT}, send_proxy: v2"),
        format!("name: without, port: 84, backend_port: {PORT}, {}", check("http")),
    ];
    let config = Case::NAT.services(&site, &services.each_ref().map(String::as_str));
    let daemon = Daemon::start(&site.balancer, &config);
    for service in ["http", "https", "elsewhere"] {
        daemon.wait_state(service, "b1", "up");
    }
    daemon.wait_state("without", "b1", "down");
    daemon.wait_status("the VIP is present", |status| status.has_vip(Site::vip(Family::V4)));
    assert_eq!(site.client.ask_tls(Case::NAT.at(82)).unwrap().peer.ip(), site.client.v4());
}
