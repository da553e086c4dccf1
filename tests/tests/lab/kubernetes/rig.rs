//! A cluster with its balancers, and the running of scenarios in it.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{env, thread};

use lb_tests::cluster::{Cluster, Namespace, Pod, Service};
use lb_tests::{Daemon, Host, Signal, Status, wait_equal, wait_for, wait_until};
use serde_json::Value;

use super::list;

/// A scenario that shares the cluster with others, and one that has it to itself.
pub type Shared = fn(&Rig, &Namespace);
pub type Exclusive = fn(&mut Rig, &Namespace);

macro_rules! scenarios {
    ($($scenario:path),* $(,)?) => { &[$((stringify!($scenario), $scenario)),*] };
}
pub(super) use scenarios;

pub struct Rig {
    pub balancers: Vec<Daemon>,
    pub cluster: Cluster,
    failures: Vec<String>,
}

impl Deref for Rig {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Rig {
    pub fn new(cluster: Cluster, mut balancers: Vec<Daemon>) -> Self {
        balancers.iter_mut().for_each(Daemon::wait_ready);
        let rig = Self { balancers, cluster, failures: Vec::new() };
        rig.wait_cluster_state("synced");
        rig
    }

    /// A balancer outside the cluster for each configuration, at `198.18.0.2` and up. Its file
    /// `kubeconfig` leads to the API at `server`.
    pub fn outside(cluster: Cluster, server: IpAddr, configs: &[String]) -> Self {
        cluster.install_external();
        let start = |(config, number): (&String, u8)| {
            let host = match number {
                2 => cluster.site.balancer.clone(),
                _ => cluster.site.neighbour(&format!("balancer{number}"), number),
            };
            cluster.spawn_outside(&host, server, config)
        };
        let balancers = configs.iter().zip(2..).map(start).collect();
        Self::new(cluster, balancers)
    }

    /// Runs the scenarios side by side.
    pub fn together(&mut self, scenarios: &[(&str, Shared)]) {
        /// They mostly wait, but with more a small machine would keep each waiting for too long.
        const AT_ONCE: usize = 8;
        let (rig, next, failures) = (&*self, AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            while let Some((name, scenario)) = scenarios.get(next.fetch_add(1, Ordering::Relaxed)) {
                let failure = attempt(name, |namespace| scenario(rig, &rig.namespace(namespace)));
                failures.lock().unwrap().extend(failure);
            }
        };
        thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
        self.failures.extend(failures.into_inner().unwrap());
    }

    /// Runs the scenarios one by one. A failure leaves the cluster in any state, so it ends them.
    pub fn in_turn(&mut self, scenarios: &[(&str, Exclusive)]) {
        let failure = scenarios.iter().find_map(|(name, scenario)| {
            attempt(name, |namespace| {
                let namespace = self.namespace(namespace);
                scenario(self, &namespace);
            })
        });
        self.failures.extend(failure);
    }

    /// Fails if a scenario did, or if the shipped RBAC denied Fairlead anything.
    pub fn finish(mut self) {
        let mut denied = self.control_plane.requests();
        // An API server that has just started denies everything until it has read the roles.
        let allowed: Vec<_> = denied.extract_if(.., |it| it.status != 403).collect();
        denied.retain(|it| {
            !allowed.iter().any(|ok| (&ok.verb, &ok.resource) == (&it.verb, &it.resource))
        });
        self.failures.extend(denied.first().map(|it| format!("RBAC denied {it:?}")));
        let failures = self.failures.join("\n");
        if !failures.is_empty() {
            // The logs are shown as the cluster is dropped, and the summary belongs after them.
            let _ = catch_unwind(AssertUnwindSafe(move || {
                let _dropped = self;
                panic!("the logs follow");
            }));
            panic!("these scenarios failed:\n{failures}");
        }
    }

    pub fn client(&self) -> &Host {
        &self.site.client
    }

    /// A pod on each of the nodes with these indexes.
    pub fn pods(&self, namespace: &Namespace, app: &str, nodes: &[usize]) -> Vec<Pod> {
        nodes.iter().map(|&node| namespace.pod(app, &self.nodes[node])).collect()
    }

    pub fn pod_on_each_node(&self, namespace: &Namespace, app: &str) -> Vec<Pod> {
        self.nodes.iter().map(|node| namespace.pod(app, node)).collect()
    }

    /// The indexes of the balancers that have `address`.
    pub fn holders(&self, address: IpAddr) -> Vec<usize> {
        (0..self.balancers.len())
            .filter(|&it| self.balancers[it].host.has_address(address))
            .collect()
    }

    /// Waits until exactly one balancer has `address`.
    #[track_caller]
    pub fn holder(&self, address: IpAddr) -> usize {
        wait_for(&format!("one balancer has {address}"), || match self.holders(address)[..] {
            [holder] => Some(holder),
            _ => None,
        })
    }

    #[track_caller]
    pub fn wait_cluster_state(&self, state: &str) {
        for daemon in &self.balancers {
            wait_equal(&format!("{} is {state}", daemon.host.name()), || {
                (status(daemon)["kubernetes"]["state"].clone(), state.into())
            });
        }
    }

    /// Waits until each balancer copies connections from all the others.
    #[track_caller]
    pub fn wait_peers_synced(&self) {
        for daemon in &self.balancers {
            wait_equal(&format!("{} has its peers", daemon.host.name()), || {
                let states =
                    list(&status(daemon)["sync"]).iter().map(|it| it["state"].clone()).collect();
                (states, vec![Value::from("synced"); self.balancers.len() - 1])
            });
        }
    }

    /// Waits until every balancer has the service `name`, with a status that meets `condition`.
    #[track_caller]
    pub fn wait_service(&self, name: &str, what: &str, condition: impl Fn(&Value) -> bool) {
        for daemon in &self.balancers {
            wait_equal(&format!("{name} {what} on {}", daemon.host.name()), || {
                let shown = service_status(daemon, name);
                let met = !shown.is_null() && condition(&shown);
                (if met { what.to_owned() } else { shown.to_string() }, what.to_owned())
            });
        }
    }

    /// Waits until the backends of the service `name` that are up are these nodes.
    #[track_caller]
    pub fn wait_nodes_up(&self, name: &str, nodes: &[&str]) {
        self.wait_service(name, &format!("has {nodes:?} up"), |service| {
            let up = list(&service["backends"]).iter().filter(|it| it["state"] == "up");
            let mut up: Vec<_> = up.filter_map(|it| it["name"].as_str()).collect();
            up.sort_unstable();
            up == nodes
        });
    }

    #[track_caller]
    pub fn wait_service_gone(&self, name: &str) {
        wait_until(&format!("no balancer has {name}"), || {
            self.balancers.iter().all(|daemon| service_status(daemon, name).is_null())
        });
    }

    /// The addresses of every Service in the cluster that has any.
    pub fn assignments(&self) -> BTreeMap<String, Vec<IpAddr>> {
        let entry = |it: &Value| {
            let name = ["namespace", "name"].map(|key| it["metadata"][key].as_str().unwrap());
            (name.join("/"), Service::addresses_in(it))
        };
        let services = self.api.list("/api/v1/services");
        services.iter().map(entry).filter(|(_, addresses)| !addresses.is_empty()).collect()
    }

    pub fn stop_balancers(&mut self) {
        for daemon in &mut self.balancers {
            assert!(daemon.stop().success());
        }
    }

    pub fn start_balancers(&mut self) {
        self.balancers.iter_mut().for_each(|daemon| daemon.restart(Signal::SIGTERM));
    }
}

/// Runs a scenario with the name of its namespace, and describes its failure.
fn attempt(name: &str, scenario: impl FnOnce(&str)) -> Option<String> {
    if env::var("FAIRLEAD_SCENARIO").is_ok_and(|wanted| !name.contains(&wanted)) {
        return None;
    }
    let words = name.rsplit("::").next().unwrap().split('_');
    let (namespace, start) = (words.take(7).collect::<Vec<_>>().join("-"), Instant::now());
    let failure = catch_unwind(AssertUnwindSafe(|| scenario(&namespace))).err();
    println!("{name} took {:.1?}", start.elapsed());
    failure.map(|panic| format!("- {name}: {}", message(&*panic)))
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default()
}

/// What `fairlead status --json` prints, without the cost of a process.
#[track_caller]
pub fn status(daemon: &Daemon) -> Status {
    Status(daemon.request("GET", "/api/v1/status", "").json())
}

/// Null if the daemon has no such service.
#[track_caller]
pub fn service_status(daemon: &Daemon, name: &str) -> Value {
    list(&status(daemon)["services"])
        .iter()
        .find(|it| it["name"] == name)
        .cloned()
        .unwrap_or_default()
}
