//! From the API's objects to the plan, with the test in the place of the API server.

mod addresses;
mod forwarding;
mod saved;

use std::net::IpAddr;
use std::sync::Arc;

use lb_core::cluster::{self, Claims, ClusterPlan, ClusterState, HostNetworks, Reason};
use lb_core::model::{Config, Service};
use serde_json::{Value, json};

use super::convert;

const POOL: &str = "{name: default, addresses: [198.18.0.200-198.18.0.202, '2001:db8::200/126']}";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A JSON merge patch.
fn merge(target: &mut Value, changes: &Value) {
    let Some(keys) = changes.as_object() else { return target.clone_from(changes) };
    keys.iter().for_each(|(key, value)| merge(&mut target[key], value));
    target.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn having(address: &str) -> Value {
    json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}})
}

pub struct FakeCluster {
    pub file: Config,
    pub state: ClusterState,
    claims: Claims,
    host: HostNetworks,
    objects: Vec<(String, Value)>,
    revision: u32,
}

impl FakeCluster {
    /// With the nodes `node1` to `node3`, on the balancer's segment.
    pub fn new(pools: &str, more: &str) -> Self {
        let host = HostNetworks {
            own: [ip("198.18.0.2")].into(),
            attached: vec!["198.18.0.2/24".parse().unwrap()],
        };
        let (file, (state, claims, objects)) = (Self::file(pools, more), Default::default());
        let mut cluster = Self { file, state, claims, host, objects, revision: 0 };
        (1..=3)
            .for_each(|n| cluster.node(&format!("node{n}"), &format!("198.18.0.1{n}"), json!({})));
        cluster
    }

    fn file(pools: &str, more: &str) -> Config {
        let text = format!("interface: eth0\nkubernetes: {{pools: [{pools}]}}\n{more}");
        lb_config::parse(&text, "test.yaml").unwrap_or_else(|errors| panic!("{errors}")).config
    }

    pub fn node(&mut self, name: &str, address: &str, changes: Value) {
        let mut node =
            json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        merge(&mut node, &changes);
        let node = convert::node(serde_json::from_value(node).unwrap());
        self.state.nodes.insert(name.into(), node.into());
    }

    /// Creates `NAMESPACE/NAME` with TCP port 80, or changes it.
    pub fn apply(&mut self, key: &str, changes: Value) {
        self.revision += 1;
        if !self.state.services.contains_key(key) {
            let (namespace, name) = key.split_once('/').unwrap();
            let created = k8s_openapi::jiff::Timestamp::from_second(self.revision.into()).unwrap();
            let object = json!({
                "metadata": {"namespace": namespace, "name": name, "uid": key, "creationTimestamp": created},
                "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": 80, "nodePort": 30080}]},
            });
            self.objects.push((key.into(), object));
        }
        let (_, object) = self.objects.iter_mut().rfind(|(name, _)| name == key).unwrap();
        merge(object, &changes);
        object["metadata"]["resourceVersion"] = self.revision.to_string().into();
        self.state.services.remove(key);
        let kept = convert::service(serde_json::from_value(object.clone()).unwrap());
        let kept = kept.map(|it| (key.into(), Arc::new(it)));
        self.state.services.extend(kept);
    }

    fn plan(&self) -> ClusterPlan {
        cluster::plan(&self.file, &self.state, &self.claims, &self.host).unwrap()
    }

    /// Makes the writes of the plan, after which none may be left.
    pub fn settle(&mut self) -> ClusterPlan {
        let class = self.file.kubernetes.as_ref().unwrap().class.clone();
        for update in self.plan().updates {
            self.apply(&update.service.key(), super::assigner::patch_for(class.as_ref(), &update));
        }
        let plan = self.plan();
        assert_eq!(plan.updates, []);
        self.state.records.clone_from(&plan.records);
        plan
    }

    /// Its addresses, once all is written.
    fn addresses(&mut self, key: &str) -> String {
        self.settle();
        let addresses = self.state.services.get(key).into_iter().flat_map(|it| &it.ingress);
        addresses.map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }

    fn reasons(&mut self, key: &str) -> Vec<Reason> {
        let warnings = self.settle().warnings.into_iter();
        warnings.filter(|it| it.service.key() == key).map(|it| it.problem.reason).collect()
    }

    fn service(&mut self, name: &str) -> Option<Service> {
        self.settle().config.service(name).cloned()
    }
}
