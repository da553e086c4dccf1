//! Services, and what a load balancer writes about them.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::Namespace;
use super::api::Api;
use super::pod::Pod;
use crate::wait::{PATIENCE, poll};

/// A Service of type LoadBalancer, whose port 80 leads to the pods with the label `app: NAME`.
/// `changes` are merged into it, as in `{"spec": {"externalTrafficPolicy": "Local"}}`.
pub fn service_object(namespace: &str, name: &str, changes: &Value) -> Value {
    let mut service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "type": "LoadBalancer",
            "selector": {"app": name},
            "ports": [{"port": 80, "targetPort": Pod::PORT}],
        },
    });
    merge(&mut service, changes);
    service
}

fn merge(target: &mut Value, changes: &Value) {
    match changes.as_object() {
        Some(keys) => keys.iter().for_each(|(key, value)| merge(&mut target[key], value)),
        None => *target = changes.clone(),
    }
}

#[derive(Clone)]
pub struct Service {
    api: Api,
    pub namespace: String,
    pub name: String,
}

impl Namespace {
    /// Creates a [`service_object`].
    #[track_caller]
    pub fn service(&self, name: &str, changes: &Value) -> Service {
        self.api.create(&service_object(&self.name, name, changes));
        self.existing_service(name)
    }

    pub fn existing_service(&self, name: &str) -> Service {
        Service { api: self.api.clone(), namespace: self.name.clone(), name: name.to_owned() }
    }
}

impl Service {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/services/{}", self.namespace, self.name)
    }

    /// What Fairlead calls one of its TCP ports.
    pub fn port_name(&self, port: u16) -> String {
        format!("{}/{}:{port}", self.namespace, self.name)
    }

    #[track_caller]
    pub fn get(&self) -> Value {
        self.api.get(&self.path())
    }

    #[track_caller]
    pub fn exists(&self) -> bool {
        self.api.exists(&self.path())
    }

    #[track_caller]
    pub fn patch(&self, patch: &Value) -> Value {
        self.api.patch(&self.path(), patch)
    }

    /// Writes its status, as another load balancer would.
    #[track_caller]
    pub fn set_addresses(&self, addresses: &[IpAddr]) {
        let ingress: Vec<_> = addresses.iter().map(|it| json!({"ip": it})).collect();
        let patch = json!({"status": {"loadBalancer": {"ingress": ingress}}});
        self.api.patch(&format!("{}/status", self.path()), &patch);
    }

    /// Asks for its deletion, which a finalizer may hold up.
    #[track_caller]
    pub fn delete(&self) {
        self.api.delete(&self.path());
    }

    /// The addresses in the status of a Service object.
    pub fn addresses_in(object: &Value) -> Vec<IpAddr> {
        let ingress = object["status"]["loadBalancer"]["ingress"].as_array();
        ingress.into_iter().flatten().filter_map(|it| it["ip"].as_str()?.parse().ok()).collect()
    }

    #[track_caller]
    pub fn addresses(&self) -> Vec<IpAddr> {
        Self::addresses_in(&self.get())
    }

    /// Waits until it has an address, and returns the first with its first port.
    #[track_caller]
    pub fn wait_address(&self) -> SocketAddr {
        let object = self.wait("has an address", |it| !Self::addresses_in(it).is_empty());
        let port = object["spec"]["ports"][0]["port"].as_u64().expect("a port");
        (Self::addresses_in(&object)[0], port as u16).into()
    }

    /// The first version of the object that meets `condition`.
    #[track_caller]
    pub fn wait(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        match poll(PATIENCE, || Some(self.get()).filter(&condition)) {
            Some(object) => object,
            None => self.give_up(what),
        }
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let Self { api, namespace, name } = self;
        let selector = format!("involvedObject.kind=Service,involvedObject.name={name}");
        api.list(&format!("/api/v1/namespaces/{namespace}/events?fieldSelector={selector}"))
    }

    /// Waits for an Event with this reason, and returns it.
    #[track_caller]
    pub fn wait_event(&self, reason: &str) -> Value {
        match poll(PATIENCE, || self.events().into_iter().find(|it| it["reason"] == reason)) {
            Some(event) => event,
            None => self.give_up(&format!("has the Event {reason}")),
        }
    }

    #[track_caller]
    fn give_up(&self, what: &str) -> ! {
        let describe = |it: &Value| format!("{}: {}", it["reason"], it["message"]);
        let events: Vec<_> = self.events().iter().map(describe).collect();
        panic!(
            "gave up waiting until {}/{} {what}. Its status is {}, and its Events are: {}",
            self.namespace,
            self.name,
            self.get()["status"],
            events.join("; ")
        );
    }
}
