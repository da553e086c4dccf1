//! Backends with no receiver: Linux's own tunnel devices, and the VIP on `lo`.

use lb_tests::Family::{V4, V6};
use lb_tests::{Daemon, address, pattern};

use crate::site::{self, COMMON, on_guest};

/// As in docs/kernels.md.
const DEVICES: &str = "\
    link set tunl0 up
    link set sit0 up
    link add ip6any up type ip6tnl external
    fou add port 6080 gue
    fou add port 6080 gue -6";

#[test]
fn linux_unwraps_ipip_and_gue_in_each_pair_of_families() {
    on_guest("modprobe --all ipip sit ip6_tunnel fou fou6");
    let site = site::new();
    let backend = &site.backends[0];
    backend.host.ip(DEVICES);

    let pairs = [(V4, V4), (V6, V6), (V4, V6), (V6, V4)];
    let cases = ["ipip", "gue"].into_iter().flat_map(|mode| pairs.map(|pair| (mode, pair)));
    let mut config = format!("interface: eth0\n{COMMON}\nservices:\n");
    let mut vips = Vec::new();
    for (number, (mode, (inner, outer))) in (100..).zip(cases) {
        let (name, vip) = (format!("{mode}-{inner:?}-in-{outer:?}"), address(inner, 0, number));
        let keys = format!("forward: {mode}, vips: '{vip}', backends: {}", site.pool(outer));
        config += &format!(
            "  - {{name: {name}, port: 80, {keys}}}\n  - {{name: {name}-udp, port: 53, \
             protocol: udp, check: {{port: 80}}, {keys}}}\n"
        );
        backend.host.hold_on_loopback(vip);
        backend.serve_udp_on(vip, 53);
        vips.push((name, vip, site.client.address(inner)));
    }
    let daemon = Daemon::start(&site.balancer, &config);
    daemon.wait_serving();

    // Nothing clamps the MSS here, so the upload depends on Fairlead's "too big".
    let data = pattern(16 << 10);
    for (name, vip, client) in vips {
        let exchange = site.client.connect((vip, 80)).and_then(|mut connection| {
            Ok((connection.ask()?, site.client.ask_udp((vip, 53))?, connection.echo(&data)?))
        });
        let (tcp, udp, echoed) = exchange.unwrap_or_else(|error| panic!("{name}: {error}"));
        for answer in [tcp, udp] {
            assert_eq!((answer.peer.ip(), answer.local.ip()), (client, vip), "{name}");
        }
        assert!(echoed == data, "{name} changed the data");
    }
    let status = daemon.status();
    assert!(status.all_up() && status.dropped("too_big") > 0, "{status:?}");
}
