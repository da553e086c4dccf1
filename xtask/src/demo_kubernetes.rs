//! `cargo xtask demo --kubernetes`: a Service gets its address, and lives through a failover.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lb_tests::cluster::{Cluster, Pod, ProxyMode};
use lb_tests::{Daemon, PATIENCE, tally, wait_until};
use serde_json::json;

use crate::demo::{DIM, bar, good, heading, paint, report_survivors, say};

const HELD: usize = 100;
const SERVICE: &str = "demo/web:80";

const MAP: &str = "\
client ────── router ──┬── balancer  198.18.0.2   ┐ share the pool
198.18.1.20            ├── standby   198.18.0.3   ┘ 198.18.0.200 to 220
                       ├── control   198.18.0.10    etcd and kube-apiserver
                       ├── node1     198.18.0.11    kube-proxy and two pods
                       └── node2     198.18.0.12    kube-proxy and one pod";

fn config(priority: u8) -> String {
    format!(
        "interface: eth0
vrrp: [{{id: 51, priority: {priority}, interval: 100ms}}]
sync: {{key: only-for-the-demo}}
kubernetes:
  kubeconfig: kubeconfig
  pools: [{{name: default, addresses: [198.18.0.200-198.18.0.220], vrrp: 51}}]"
    )
}

pub fn run(keep: bool) -> Result<()> {
    heading(
        "1. A Kubernetes cluster in network namespaces, with no link to this machine's network",
    );
    say(MAP);
    let cluster = Cluster::with_nodes(&[ProxyMode::Nftables; 2]);
    let namespace = cluster.namespace("demo");
    let pods = [0, 0, 1].map(|node| namespace.pod("web", &cluster.nodes[node]));

    heading("2. Fairlead on both balancers, with the RBAC of packaging/kubernetes/external.yaml");
    say(&paint(DIM, &config(150)));
    cluster.install_external();
    let hosts = [(cluster.site.balancer.clone(), 150), (cluster.site.neighbour("standby", 3), 100)];
    let [master, standby] = hosts.map(|(host, priority)| {
        cluster.spawn_outside(&host, cluster.control_plane.host.v4(), &config(priority))
    });
    for (daemon, role) in [(&master, "master"), (&standby, "backup")] {
        daemon.wait_status("the balancer has the cluster and its peer", |status| {
            let states = [&status["kubernetes"], &status["sync"][0], &status["vrrp"][0]];
            states.map(|it| it["state"].as_str()) == ["synced", "synced", role].map(Some)
        });
    }
    println!();
    good("Both watch the cluster, and have found each other through it.");

    heading("3. A Service of type LoadBalancer, with externalTrafficPolicy: Local");
    let created = Instant::now();
    let web = namespace.service("web", &json!({"spec": {"externalTrafficPolicy": "Local"}}));
    let address = web.wait_address();
    good(&format!("It has {} after {} ms.\n", address.ip(), created.elapsed().as_millis()));
    show_spread(&cluster, &pods, address)?;

    heading(&format!("4. With {HELD} connections open, the balancer's cable is pulled"));
    let mut held = cluster.site.client.hold(address, HELD);
    standby.wait_flows(SERVICE, HELD as u64);
    cluster.site.lan.cut(&master.host);
    let cut = Instant::now();
    let served = || cluster.site.client.connect_within(address, Duration::from_millis(10))?.ask();
    while served().is_err() {
        ensure!(cut.elapsed() < PATIENCE, "the standby did not take over");
    }
    good(&format!(
        "The standby has the address, and answers after {} ms.",
        cut.elapsed().as_millis()
    ));
    report_survivors(&mut held, "that were open through the old balancer")?;

    if keep {
        cluster.site.lan.reconnect(&master.host);
        invite(&cluster, &master);
        loop {
            thread::park();
        }
    }
    Ok(())
}

fn show_spread(cluster: &Cluster, pods: &[Pod], address: SocketAddr) -> Result<()> {
    let client = &cluster.site.client;
    wait_until("every pod answers", || {
        (0..20).all(|_| client.glance(address).is_ok())
            && pods.iter().all(|it| it.backend.answers() > 0)
    });
    let answers = (0..90).map(|_| client.ask(address)).collect::<Result<Vec<_>, _>>()?;
    ensure!(answers.iter().all(|it| it.peer.ip() == client.v4()), "a pod did not see the client");
    for (pod, count) in tally(answers.into_iter().map(|it| it.backend)) {
        say(&format!("{pod:12}{}", bar(count)));
    }
    println!();
    good("Each node gets traffic for its pods, and the pods see the client's address.");
    Ok(())
}

fn invite(cluster: &Cluster, master: &Daemon) {
    heading("The cable is back in, and the lab is yours. In another terminal, as root:");
    let (client, control_plane) = (&cluster.site.client, &cluster.control_plane);
    let kubeconfig =
        control_plane.credentials.admin_kubeconfig(client, "admin", control_plane.host.v4());
    let (enter, kubectl) =
        (format!("ip netns exec {}", client.namespace()), lb_tests::cluster::program("kubectl"));
    say(&format!(
        "alias kubectl='{enter} {} --kubeconfig {}'",
        kubectl.display(),
        kubeconfig.display()
    ));
    say("kubectl --namespace demo describe service web");
    say(&format!("{enter} curl http://198.18.0.200/"));
    say(&format!(
        "{} --socket {} status",
        lb_tests::binary().display(),
        master.host.admin_socket().display()
    ));
    println!();
    say("Ctrl-C here removes it all.");
}
