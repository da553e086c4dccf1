//! Clusters that are installed behind the file that `init` prints, unchanged.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use lb_tests::{Backend, Daemon, Family, Host, Site, wait_until};

const CONTROL_PLANE: [u16; 2] = [6443, 22623];
const ROUTER: [u16; 3] = [80, 443, 1936];
const API: &str = "https://api.ocp4.lab.test:6443/version";
const IGNITION: &str = "https://api-int.ocp4.lab.test:22623/config/master";
const INIT: &str = "init openshift --interface eth0 --domain ocp4.lab.test \
    --api-vip 198.18.0.100 --ingress-vip 198.18.0.101 --machine-network 198.18.0.0/24 \
    --bootstrap 198.18.0.10 --control-plane 198.18.0.11,198.18.0.12,198.18.0.13 \
    --worker 198.18.0.32/29";

fn use_cluster_dns(host: &Host) {
    host.write("resolv.conf", "nameserver 198.18.0.100\n");
}

/// The name of the backend that answers, by the host's own resolver.
#[track_caller]
fn fetch(host: &Host, url: &str) -> String {
    let body = host.run(&format!("curl -q -sS --fail --insecure --noproxy * -m 20 {url}"));
    body.split(' ').next().unwrap().into()
}

#[test]
fn openshift_install_fails_no_request_once_a_backend_is_up() {
    let site = Site::without_backends();
    let (client, api) = (&site.client, (Site::vip(Family::V4), 6443));
    let config = site.balancer.fairlead(INIT).success();
    let daemon = Daemon::start(&site.balancer, &config);
    let boot = |name: &str, number| {
        let node = site.neighbour(name, number);
        use_cluster_dns(&node);
        node
    };
    let wait_up = |services: [&str; 2], node: &Host| {
        for service in services {
            daemon.wait_state(service, &node.v4().to_string(), "up");
        }
    };
    [client, &site.balancer].into_iter().for_each(use_cluster_dns);

    // With no node, names resolve and clients are refused at once, not left hanging.
    daemon.wait_status("the VIP is present", |status| status.has_vip(api.0));
    daemon.wait_state("api", "bootstrap", "down");
    assert_eq!(client.run("dig -r +short api-int.ocp4.lab.test"), "198.18.0.100\n");
    assert_eq!(client.ask(api).unwrap_err().kind(), ErrorKind::ConnectionRefused);

    let bootstrap = Backend::start(&boot("bootstrap", 10), &CONTROL_PLANE);
    wait_up(["api", "machine-config"], &bootstrap.host);
    assert_eq!(fetch(&site.balancer, API), "bootstrap");
    let outsider = client.connect_within((api.0, 22623), Duration::from_secs(1));
    assert!(outsider.is_err(), "22623 is open beyond the machine network");

    let install = || {
        let nodes = [0, 1, 2].map(|number| boot(&format!("master-{number}"), 11 + number));
        for node in &nodes {
            let own_name = node.run(&format!("dig -r +short -x {}", node.v4()));
            assert_eq!(own_name, format!("{}.ocp4.lab.test.\n", node.name()));
            assert_eq!(fetch(node, IGNITION), "bootstrap");
        }
        let masters = nodes.each_ref().map(|node| Backend::start(node, &CONTROL_PLANE));
        nodes.iter().for_each(|node| wait_up(["api", "machine-config"], node));
        for node in &nodes {
            assert!(fetch(node, API).starts_with("master-"));
        }
        let mut watches = client.hold(api, 6);
        assert!(!watches.spread().contains_key("bootstrap"));

        wait_until("bootstrap has no clients", || bootstrap.open_connections() == 0);
        drop(bootstrap);
        let lines = config.lines().filter(|line| !line.contains("name: bootstrap"));
        daemon.reload(&lines.collect::<Vec<_>>().join("\n"));
        assert!(daemon.status().find_backend("api", "bootstrap").is_none());

        let workers = [0, 1].map(|number| boot(&format!("worker-{number}"), 33 + number));
        for worker in &workers {
            assert!(fetch(worker, IGNITION).starts_with("master-"));
        }
        let _routers = workers.each_ref().map(|worker| Backend::start(worker, &ROUTER));
        workers.iter().for_each(|worker| wait_up(["ingress-http", "ingress-https"], worker));
        for host in [client, &nodes[0], &workers[0], &workers[1]] {
            for url in ["http://web.apps.ocp4.lab.test", "https://console.apps.ocp4.lab.test"] {
                assert!(fetch(host, url).starts_with("worker-"));
            }
        }
        assert_eq!(watches.survivors(), 6);
        masters
    };
    thread::scope(|scope| {
        let install = scope.spawn(install);
        let mut answered = Vec::new();
        while !install.is_finished() {
            answered.push(client.ask_tls(api).expect("a request during the install").backend);
            thread::sleep(Duration::from_millis(50));
        }
        install.join().unwrap();
        answered.dedup_by_key(|name| name.starts_with("master-"));
        assert!(matches!(&answered[..], [first, _] if first == "bootstrap"), "{answered:?}");
    });
}

#[test]
fn dual_stack_compact_cluster_serves_every_port_in_both_families() {
    let site = Site::new();
    let init = "init openshift --interface eth0 --api-vip 198.18.0.100,2001:db8::100 \
        --control-plane 198.18.0.11,198.18.0.12,2001:db8::11,2001:db8::12 --vrrp-id 51";
    let _daemon = site.start(&site.balancer.fairlead(init).success());
    for vip in Family::BOTH.map(Site::vip) {
        for (port, backends) in [(6443, 2), (22623, 2), (80, 1), (443, 1)] {
            let spread = site.backends[0].host.spread((vip, port), 8);
            assert_eq!(spread.len(), backends, "port {port} of {vip}: {spread:?}");
        }
    }
}

#[test]
fn kubeadm_cluster_gets_its_api_and_node_ports() {
    let site = Site::new();
    let vip = Site::vip(Family::V4);
    for port in [10256, 30080] {
        site.backends[2].serve_tcp(port);
    }
    let init = "init kubeadm --interface eth0 --api-vip 198.18.0.100 --port 8443 \
        --control-plane 198.18.0.11,198.18.0.12 --worker 198.18.0.13";
    let _daemon = site.start(&site.balancer.fairlead(init).success());
    let spread = site.client.spread((vip, 8443), 8);
    assert_eq!(spread.keys().collect::<Vec<_>>(), ["b1", "b2"]);
    assert_eq!(site.client.ask((vip, 30080)).unwrap().local.to_string(), "198.18.0.13:30080");
}
