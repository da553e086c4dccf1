//! Too many clients take nothing from the rest of the daemon.

use lb_tests::{Connection, Daemon, Family, Site, wait_until};

use super::names::{clusters, request_for, send};
use super::{PROXY, assert_reset};
use crate::ha::wait_role;

#[test]
fn silent_clients_give_way_to_one_that_says_its_name() {
    let site = Site::new();
    let daemon = site.start(&clusters(&site, "server_names: other.lab.test"));
    let silent: Vec<_> = site.client.enter(|| {
        let connect = |_| Connection::over(std::net::TcpStream::connect(PROXY.web())?);
        (0..4300).map(connect).collect::<std::io::Result<_>>().unwrap()
    });
    assert_eq!(send(&site, 80, &request_for("api.lab.test")).hear().unwrap().backend, "b1");
    assert_reset(&silent[0]);
    let status = daemon.status();
    // On a slow machine, the oldest have run out of time instead.
    assert!(status.dropped("too_many_waiting") + status.dropped("unknown_name") > 200);
}

#[test]
fn proxy_that_is_out_of_descriptors_leaves_the_vip_the_checks_and_the_api_alone() {
    let site = Site::new();
    let vip = Site::vip(Family::V4);
    let config =
        PROXY.config(&site, "") + &format!("vrrp: [{{id: 51, vips: [{vip}], interval: 200ms}}]\n");
    let launcher = ["prlimit", "--nofile=1024:1024"].map(String::from).into();
    let mut daemon =
        Daemon::spawn_under(launcher, &site.balancer, &config, &lb_tests::binary(), &[]);
    daemon.wait_ready();
    daemon.wait_serving();
    let transitions = wait_role(&daemon, "master")["vrrp"][0]["transitions"].clone();

    let open = |_| site.client.connect(PROXY.web()).and_then(|mut it| it.ask().map(|_| it)).ok();
    let held: Vec<_> = (0..600).filter_map(open).collect();
    let checks = site.backends[0].checks();
    wait_until("checks go on", || site.backends[0].checks() > checks + 2);
    daemon.reload(&config);
    let status = daemon.status();
    assert!(held.len() >= 64 && status.all_up(), "{} were served", held.len());
    assert_eq!(status.dropped("proxy_full"), 600 - held.len() as u64);
    assert!(status["warnings"].to_string().contains("LimitNOFILE"));
    assert_eq!(status["vrrp"][0]["transitions"], transitions);

    drop(held);
    daemon.wait_flows("web", 0);
    site.client.ask(PROXY.web()).unwrap();
}

#[test]
fn service_with_a_full_queue_leaves_room_for_another() {
    let site = Site::new();
    let stalled = "name: stalled, port: 81, backend_port: 80, maxconn: 1";
    let daemon = site.start(&PROXY.services(&site, &["name: web, port: 80", stalled]));
    let _waiting: Vec<_> = site
        .client
        .enter(|| (0..4300).flat_map(|_| std::net::TcpStream::connect(PROXY.at(81))).collect());
    daemon.wait_status("the queue is full", |it| it.dropped("too_many_waiting") > 100);
    site.client.ask(PROXY.web()).unwrap();
}

#[test]
fn lack_of_ports_to_a_backend_is_counted() {
    let mut site = Site::new();
    site.backends.truncate(1);
    let daemon = site.start(&PROXY.config(&site, "check: {type: none}"));
    site.balancer.sysctl("net.ipv4.ip_local_port_range", "40000 40003");
    let _held = site.client.hold(PROXY.web(), 4);
    site.client.ask(PROXY.web()).unwrap_err();
    assert_eq!(daemon.status().dropped("proxy_no_port"), 1);
}
