//! Pods: a [`Backend`] behind a node, and the Pod object that a kubelet would keep.

use serde_json::json;

use super::Namespace;
use super::api::Api;
use super::node::Node;
use crate::backend::Backend;
use crate::host::Host;

/// Dropping it stops its server and leaves its object.
pub struct Pod {
    pub backend: Backend,
    pub host: Host,
    api: Api,
    path: String,
}

impl Namespace {
    /// A ready pod on `node` with the label `app`, named as `node1-pod2` is.
    #[track_caller]
    pub fn pod(&self, app: &str, node: &Node) -> Pod {
        let host = node.add_pod_host();
        let backend = Backend::start(&host, &[Pod::PORT]);
        backend.serve_udp(Pod::PORT);
        self.api.create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": self.name, "name": host.name(), "labels": {"app": app}},
            "spec": {"nodeName": node.name(), "containers": [{"name": "server", "image": "none"}]},
        }));
        let path = format!("/api/v1/namespaces/{}/pods/{}", self.name, host.name());
        let pod = Pod { backend, host, api: self.api.clone(), path };
        pod.set_ready(true);
        pod
    }
}

impl Pod {
    /// What it serves over TCP and UDP.
    pub const PORT: u16 = 8080;

    /// As in its answers.
    pub fn name(&self) -> &str {
        self.host.name()
    }

    #[track_caller]
    pub fn set_ready(&self, ready: bool) {
        let status = json!({
            "phase": "Running",
            "podIP": self.host.v4(),
            "podIPs": [{"ip": self.host.v4()}, {"ip": self.host.v6()}],
            "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}],
        });
        self.api.patch(&format!("{}/status", self.path), &json!({"status": status}));
    }

    /// Begins its grace period, in which it is terminating and still serves.
    #[track_caller]
    pub fn terminate(&self) {
        self.api.delete(&format!("{}?gracePeriodSeconds=3600", self.path));
    }

    /// Stops its server and deletes its object.
    #[track_caller]
    pub fn remove(self) {
        drop(self.backend);
        self.api.delete(&format!("{}?gracePeriodSeconds=0", self.path));
    }
}
