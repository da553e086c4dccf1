//! Real servers read the header, through loss and across a failover.

use lb_tests::{Daemon, Family, Site};

use super::{PORT, assert_is_known};
use crate::ha::{SYNC, wait_role, wait_synced};

#[test]
fn nginx_and_haproxy_report_the_client_through_loss_and_a_failover() {
    let site = Site::without_backends();
    let hosts = [site.neighbour("nginx", 11), site.neighbour("haproxy", 12)];
    let answer = |open, close| {
        format!(
            "http-request return status 200 content-type text/plain lf-string \"haproxy {open}%[src]{close}:%[src_port] {open}%[dst]{close}:%[dst_port]\""
        )
    };
    let _servers = [
        hosts[0].nginx(1),
        hosts[1].haproxy(&format!(
            "frontend web\n mode http\n bind :::{PORT} v4v6 accept-proxy\n {} if {{ src 2001:db8::/32 }}\n {}",
            answer("[", "]"),
            answer("", "")
        )),
    ];
    let vips = [Family::V4, Family::V6].map(Site::vip);
    let backends: Vec<_> =
        hosts.iter().flat_map(|it| [it.v4(), it.v6()]).map(|it| it.to_string()).collect();
    let config = |priority| {
        format!(
            "interface: eth0\nmax_flows: 65536\n{SYNC}\
             vrrp: [{{id: 51, vips: {vips:?}, priority: {priority}, interval: 500ms}}]\n\
             defaults: {{vips: {vips:?}, backends: {backends:?}, backend_port: {PORT}, balance: roundrobin,\
               check: {{type: http, timeout: 5s, fall: 10}}}}\n\
             services: [{{name: v1, port: 81, send_proxy: v1}}, {{name: v2, port: 82, send_proxy: v2}}]\n",
            vips = vips.map(|vip| vip.to_string())
        )
    };
    let backup = Daemon::start(&site.neighbour("second", 3), &config(100));
    let master = site.start(&config(150));
    wait_role(&backup, "backup");
    wait_synced(&backup, 1);
    backup.wait_backends_up();
    // No segment is lost twice. The checks share the count, and can fall in step with retransmissions.
    for host in &hosts {
        host.nft(&format!(
            "table inet loss {{ set lost {{ typeof tcp sequence; flags dynamic; size 65535; }}
               chain c {{ type filter hook input priority 0; tcp sequence @lost accept;
                 tcp dport {PORT} tcp flags != syn numgen inc mod 5 0 add @lost {{ tcp sequence }} counter drop; }}; }}"
        ));
    }
    let open = || {
        let ends = vips.into_iter().flat_map(|vip| [(vip, 81), (vip, 82)]).map(Into::into);
        let each = |to| {
            let mut connection = site.client.connect(to).unwrap();
            assert_is_known(&mut connection, to);
            (connection, to)
        };
        ends.flat_map(|to| [to; 4]).map(each).collect::<Vec<_>>()
    };
    let mut held = open();
    ["v1", "v2"].into_iter().for_each(|service| backup.wait_flows(service, 8));

    site.lan.cut(&master.host);
    held.iter_mut().for_each(|(connection, to)| assert_is_known(connection, *to));
    assert_eq!(open().len(), 16);
    for host in &hosts {
        assert!(!host.run("nft list chain inet loss c").contains("packets 0 "));
    }
    let status = backup.status();
    assert!(status.backends("v2").iter().all(|it| it["connections"].as_u64() > Some(0)));
}
