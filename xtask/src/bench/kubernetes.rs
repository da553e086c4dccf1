//! A real cluster's Services: how soon one answers, a rolling update, a failover, and the largest size.

use std::io::ErrorKind::ConnectionRefused;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lb_tests::cluster::{Cluster, Namespace, ProxyMode, Service, node_object, service_object};
use lb_tests::{Backend, Connections, Daemon, Host, PATIENCE, repeat_during, wait_until_within};
use serde_json::{Value, json};

use super::Options;
use super::report::{FAIRLEAD, Report, progress, thousands};
use super::usage::{self, MEBIBYTE};

pub const FIRST_ANSWER: &str = "Service created to first answer";
const ANNOUNCED: &str = "Service created to address announced";
const NODE_PORT: &str = "Service created to node ports answering";
const UNTHROTTLED: &str = "first answer, kube-proxy's minSyncPeriod 1 ms";
pub const FAILED_REQUESTS: &str = "requests that fail in a rolling update";
pub const GAP: &str = "cable pulled to every address serving";
pub const SURVIVORS: &str = "connections to Services that survive";
pub const MEMORY: &str = "largest cluster: memory with all maps";
pub const IDLE: &str = "largest cluster: idle CPU";
pub const WRITES: &str = "largest cluster: API writes at rest";
const COLD_START: &str = "largest cluster: start to serving, with no API";

pub const POLICIES: [&str; 2] = ["Cluster", "Local"];
pub const MANY_SERVICES: usize = 5000;

const CONFIG: &str = "interface: eth0
kubernetes:
  kubeconfig: kubeconfig
  pools: [{name: default, addresses: 198.19.128.0/17, vrrp: 51}]
vrrp: [{id: 51, interval: 100ms, preempt: false}]
sync: {key: the-key-of-a-benchmark}";

/// Thousands of objects take the control plane a while on a small machine.
const SLOW: Duration = Duration::from_secs(300);
/// A client's patience, so that each attempt has a new port and none waits for a retransmission.
const ATTEMPT: Duration = Duration::from_millis(10);
/// Longer than kube-proxy's least time between two syncs.
const QUIET: Duration = Duration::from_millis(2500);

pub fn label(services: usize) -> String {
    format!("{} Service{}", thousands(services as i64), if services == 1 { "" } else { "s" })
}

fn to_web() -> Value {
    json!({"spec": {"selector": {"app": "web"}}})
}

struct Bench {
    /// The master is first.
    daemons: Vec<Daemon>,
    namespace: Namespace,
    /// The Services that [`Self::fill`] has made.
    services: usize,
    cluster: Cluster,
}

impl Bench {
    fn new() -> Self {
        let cluster = Cluster::with_nodes(&[ProxyMode::Nftables; 2]);
        cluster.install_external();
        // The pool is a second subnet of the segment.
        for host in cluster.nodes.iter().map(|node| &node.host).chain([&cluster.site.router]) {
            host.ip("route add 198.19.128.0/17 dev eth0");
        }
        // One client makes more connections in a minute than it has ports.
        cluster.site.client.sysctl("net.ipv4.tcp_tw_reuse", "1");
        let namespace = cluster.namespace("bench");
        let mut bench = Self { daemons: Vec::new(), namespace, services: 0, cluster };
        let standby = bench.cluster.site.neighbour("standby", 3);
        for (host, role) in [(bench.cluster.site.balancer.clone(), "master"), (standby, "backup")] {
            let daemon = bench.start(&host);
            daemon.wait_status("it has its role", |status| status["vrrp"][0]["state"] == role);
            bench.daemons.push(daemon);
        }
        bench
    }

    fn start(&self, host: &Host) -> Daemon {
        self.cluster.spawn_outside(host, self.cluster.control_plane.host.v4(), CONFIG)
    }

    fn client(&self) -> &Host {
        &self.cluster.site.client
    }

    /// A Service with a name of its own, which leads to the pods of `web`.
    fn new_service(&self) -> Service {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        self.namespace.service(&format!("new{}", COUNT.fetch_add(1, Ordering::Relaxed)), &to_web())
    }

    fn answers(&self, address: SocketAddr) -> bool {
        self.client().connect_within(address, ATTEMPT).and_then(|mut it| it.ask()).is_ok()
    }

    /// Waits for so many answers in a row, as each node gets its rules in its own time.
    fn wait_answers(&self, address: SocketAddr, count: usize) {
        wait_until_within(SLOW, "a Service answers", || (0..count).all(|_| self.answers(address)));
    }

    /// Adds Services that lead to the pods of `web`, and waits until every balancer serves all.
    fn fill(&mut self, count: usize) {
        progress(&format!("kubernetes: making {}", label(count)));
        let changes = to_web();
        let object = |number| service_object(&self.namespace.name, &format!("s{number}"), &changes);
        self.cluster.api.create_all(&(self.services..count).map(object).collect::<Vec<_>>());
        self.services = count;
        self.daemons.iter().for_each(|daemon| self.wait_serving_all(daemon));
    }

    fn wait_serving_all(&self, daemon: &Daemon) {
        wait_until_within(SLOW, "every Service has its address", || {
            // Reading a large status is work for the daemon too.
            thread::sleep(Duration::from_millis(250));
            daemon.try_status().is_some_and(|status| {
                let vips = status["vips"].as_array().map_or(&[][..], Vec::as_slice);
                let is_backup = status["vrrp"][0]["state"] == "backup";
                vips.len() == self.services
                    && status.all_up()
                    && (is_backup || vips.iter().all(|vip| vip["present"] == true))
            })
        });
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        let path = format!("/api/v1/namespaces/{}/services", self.namespace.name);
        let objects = self.cluster.api.list(&path);
        let mut all: Vec<_> = objects.iter().flat_map(Service::addresses_in).collect();
        all.sort_unstable();
        all.into_iter().map(|address| (address, 80).into()).collect()
    }

    /// Waits until the nodes have every rule, as the newest addresses show.
    fn wait_rules(&self) {
        self.addresses().into_iter().rev().take(20).for_each(|it| self.wait_answers(it, 8));
    }

    /// Milliseconds until the master answers for a new Service's address, until a pod answers
    /// there, and until a pod answers at a node port, where Fairlead has no part.
    fn create_one(&self) -> Result<(f64, f64, f64)> {
        thread::sleep(QUIET);
        let start = Instant::now();
        let service = self.new_service();
        let spin = |done: &dyn Fn() -> bool| {
            while !done() {
                ensure!(start.elapsed() < PATIENCE, "a new Service does not answer");
                thread::sleep(Duration::from_millis(2));
            }
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        let node_port = service.get()["spec"]["ports"][0]["nodePort"].as_u64().unwrap_or(0) as u16;
        let nodes = &self.cluster.nodes;
        let times = thread::scope(|scope| {
            let direct = scope.spawn(|| {
                spin(&|| nodes.iter().any(|it| self.answers((it.host.v4(), node_port).into())))
            });
            spin(&|| !service.addresses().is_empty())?;
            let address = service.addresses()[0];
            // The master's own stack refuses a port that no service has.
            let connect = || self.client().connect_within((address, 9), ATTEMPT);
            let announced = spin(&|| connect().is_err_and(|it| it.kind() == ConnectionRefused))?;
            let answered = spin(&|| self.answers((address, 80).into()))?;
            Ok((announced, answered, direct.join().expect("the node ports' client")?))
        });
        service.delete();
        wait_until_within(SLOW, "the Service is gone", || !service.exists());
        times
    }

    fn first_answers(&mut self, options: &Options, report: &mut Report) -> Result<()> {
        let label = label(self.services + 1);
        let measure = |bench: &Self| -> Result<(Vec<_>, Vec<_>, Vec<_>)> {
            (0..options.rounds()).map(|_| bench.create_one()).collect()
        };
        let (announced, answered, direct) = measure(self)?;
        report.add(ANNOUNCED, &label, "ms", announced);
        report.add(FIRST_ANSWER, &label, "ms", answered);
        report.add(NODE_PORT, &label, "ms", direct);
        if !options.short {
            // The flag counts in nftables mode too.
            self.restart_proxies(&["--iptables-min-sync-period=1ms"]);
            report.add(UNTHROTTLED, &label, "ms", measure(self)?.1);
            self.restart_proxies(&[]);
        }
        Ok(())
    }

    fn restart_proxies(&mut self, flags: &[&str]) {
        thread::sleep(QUIET);
        self.cluster.nodes.iter_mut().for_each(|node| node.restart_proxy(flags));
        thread::sleep(QUIET);
        // A new rule shows that each has caught up.
        let service = self.new_service();
        self.wait_answers(service.wait_address(), 40);
        let is_up = |daemon: &Daemon| daemon.try_status().is_some_and(|status| status.all_up());
        wait_until_within(SLOW, "every node is up", || self.daemons.iter().all(is_up));
        service.delete();
        wait_until_within(SLOW, "the Service is gone", || !service.exists());
    }

    /// Replaces a Service's only pod again and again, each time on the other node. Returns how many
    /// requests failed, and how many were made.
    fn rolling_update(&self, policy: &str, steps: usize) -> (usize, usize) {
        /// How long a pod serves on after it has been told to stop.
        const GRACE: Duration = Duration::from_secs(3);
        let (name, nodes) = (policy.to_lowercase(), &self.cluster.nodes);
        let mut pod = self.namespace.pod(&name, &nodes[0]);
        let service =
            self.namespace.service(&name, &json!({"spec": {"externalTrafficPolicy": policy}}));
        let address = service.wait_address();
        // The address may be one that has just been freed, whose rules still lead to another pod.
        wait_until_within(SLOW, "the Service answers", || {
            (0..20).all(|_| self.client().glance(address).is_ok_and(|it| it.backend == pod.name()))
        });
        let (failed, made) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let request = || {
            made.fetch_add(1, Ordering::Relaxed);
            // A lost SYN counts as a failure too.
            let answer = self.client().connect_within(address, Duration::from_millis(900));
            if let Err(error) = answer.and_then(|mut it| it.ask())
                && failed.fetch_add(1, Ordering::Relaxed) < 3
            {
                eprintln!("policy {policy}, request {}: {error}", made.load(Ordering::Relaxed));
            }
        };
        let roll = || {
            for step in 1..=steps {
                let new = self.namespace.pod(&name, &nodes[step % nodes.len()]);
                pod.terminate();
                thread::sleep(GRACE);
                std::mem::replace(&mut pod, new).remove();
            }
        };
        repeat_during(request, || repeat_during(request, roll));
        service.delete();
        wait_until_within(SLOW, "the Service is gone", || !service.exists());
        (failed.into_inner(), made.into_inner())
    }

    /// The gap in milliseconds, and the survivors in per cent.
    fn pull_the_cable(&mut self) -> Result<(f64, f64)> {
        // Every fourth address and the last, as all namespaces share one table of 1,024 neighbours.
        let addresses: Vec<_> = self.addresses().into_iter().rev().step_by(4).collect();
        addresses.iter().for_each(|&address| self.wait_answers(address, 8));
        let held = addresses.iter().flat_map(|&address| self.client().hold(address, 4).0);
        let mut held = Connections(held.collect());
        thread::sleep(Duration::from_millis(500));

        // A stall of a third of a second swaps the roles.
        self.daemons.sort_by_cached_key(|it| it.status()["vrrp"][0]["state"] != "master");
        let (lan, master) = (&self.cluster.site.lan, &self.daemons[0].host);
        lan.cut(master);
        let pulled = Instant::now();
        for &address in &addresses {
            while !self.answers(address) {
                ensure!(pulled.elapsed() < PATIENCE, "{address} did not fail over");
            }
        }
        let gap = pulled.elapsed().as_secs_f64() * 1e3;
        let survivors = held.survivors_within(Duration::from_secs(10));
        lan.reconnect(master);
        self.daemons[0].wait_status("the old master is a backup again", |status| {
            let is_ready = status["sync"][0]["state"] == "synced" && status.all_up();
            is_ready
                && status["vrrp"][0]["state"] == "backup"
                && status["kubernetes"]["state"] == "synced"
        });
        self.daemons.reverse();
        Ok((gap, 100.0 * survivors as f64 / held.count() as f64))
    }

    /// Leaves one balancer, and in place of the nodes one host that answers the checks of `count`.
    fn replace_nodes(&mut self, count: u32) -> Backend {
        for mut daemon in self.daemons.split_off(1) {
            daemon.stop();
        }
        self.cluster.nodes.drain(..).for_each(|node| self.cluster.api.delete(&node.path()));
        let host = self.cluster.site.neighbour("nodes", 4);
        let first = Ipv4Addr::new(198, 18, 64, 10).to_bits();
        let addresses: Vec<IpAddr> =
            (first..first + count).map(|it| Ipv4Addr::from_bits(it).into()).collect();
        let lines: Vec<_> =
            addresses.iter().map(|it| format!("address add {it}/22 dev eth0")).collect();
        host.ip(&lines.join("\n"));
        self.daemons[0].host.ip("address add 198.18.64.2/22 dev eth0");
        let server = Backend::start(&host, &[10256]);
        let object =
            |(number, address): (usize, &IpAddr)| node_object(&format!("n{number}"), &[*address]);
        self.cluster.api.create_all(&addresses.iter().enumerate().map(object).collect::<Vec<_>>());
        server
    }

    fn largest(&mut self, options: &Options, report: &mut Report) -> Result<()> {
        let (services, nodes) = options.size((10_000, 500), (100, 50));
        let _nodes = self.replace_nodes(nodes);
        self.fill(services);
        thread::sleep(options.size(Duration::from_secs(20), Duration::from_secs(1)));

        // A whole round of the leases' renewals, and three of the watches'.
        let rest = options.size(Duration::from_secs(65), Duration::from_secs(1));
        let (daemon, control_plane) = (&self.daemons[0], &self.cluster.control_plane);
        let writes = control_plane.writes().len();
        let cpu = usage::cpu_time(daemon, || thread::sleep(rest))?;
        let note = format!("{} and {nodes} nodes", label(services));
        let mut add =
            |work, unit, value| report.add_noted(work, FAIRLEAD, unit, vec![value], note.clone());
        add(WRITES, "writes", (control_plane.writes().len() - writes) as f64);
        add(IDLE, "% of a core", 100.0 * cpu.div_duration_f64(rest));
        let maps = usage::map_bytes(daemon)? + usage::flow_table_bytes(daemon)?;
        add(MEMORY, "MiB", (usage::resident_bytes(&daemon.process)? + maps) / MEBIBYTE);

        let host = daemon.host.clone();
        self.daemons[0].stop();
        let (start, daemon) = (Instant::now(), {
            self.cluster.control_plane.block(&[host.v4()]);
            self.start(&host)
        });
        self.wait_serving_all(&daemon);
        add(COLD_START, "s", start.elapsed().as_secs_f64());
        Ok(())
    }
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let mut bench = Bench::new();
    let _pod = bench.namespace.pod("web", &bench.cluster.nodes[0]);
    bench.first_answers(options, report)?;
    for policy in POLICIES {
        let (failed, made) = bench.rolling_update(policy, options.size(10, 1));
        report.add_noted(
            FAILED_REQUESTS,
            policy,
            "requests",
            vec![failed as f64],
            format!("of {made}"),
        );
    }

    bench.fill(options.size(1000, 40));
    bench.wait_rules();
    let rounds = (0..options.rounds().min(5)).map(|_| bench.pull_the_cable());
    let (gaps, survivors) = rounds.collect::<Result<_>>()?;
    report.add_noted(GAP, FAIRLEAD, "ms", gaps, label(bench.services));
    report.add_noted(SURVIVORS, FAIRLEAD, "%", survivors, label(bench.services));

    if !options.short {
        bench.fill(MANY_SERVICES - 1);
        bench.wait_rules();
        bench.first_answers(options, report)?;
    }
    bench.largest(options, report)
}
