//! A host with a Node object and a kube-proxy.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU8, Ordering};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::api::Api;
use super::control_plane::{API_CLUSTER_IP, ControlPlane, SLOW_START, go_command};
use crate::host::Host;
use crate::network::{Family, Interface, address};
use crate::process::Process;
use crate::wait::wait_until_within;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    Nftables,
    Iptables,
}

/// A Node that is ready. With no host behind it, it serves to make a cluster large.
pub fn node_object(name: &str, addresses: &[IpAddr]) -> Value {
    let addresses: Vec<_> =
        addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name},
        "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

pub struct Node {
    pub host: Host,
    pub proxy: Process,
    mode: ProxyMode,
    api: Api,
    /// The lab network of its pods, in which it has address 1.
    pod_network: u8,
    next_pod: AtomicU8,
}

fn kube_proxy(host: &Host, mode: ProxyMode, flags: &[&str]) -> Process {
    let mut proxy = go_command(host, "kube-proxy");
    proxy.args([
        "--kubeconfig=kube-proxy",
        &format!("--proxy-mode={}", format!("{mode:?}").to_lowercase()),
        &format!("--hostname-override={}", host.name()),
        "--cluster-cidr=198.18.128.0/17,2001:db8:100::/40",
        // The size of the conntrack table belongs to the whole machine.
        "--conntrack-max-per-core=0",
    ]);
    host.spawn(proxy.args(flags)).terse()
}

impl Node {
    pub(super) fn start(control_plane: &ControlPlane, host: &Host, mode: ProxyMode) -> Self {
        host.sysctl("net.ipv4.ip_forward", "1");
        host.sysctl("net.ipv6.conf.all.forwarding", "1");
        let api = control_plane.api.clone();
        api.create(&node_object(host.name(), &[host.v4(), host.v6()]));
        let server = control_plane.host.v4();
        control_plane.credentials.admin_kubeconfig(host, "kube-proxy", server);
        Self {
            host: host.clone(),
            proxy: kube_proxy(host, mode, &[]),
            mode,
            api,
            pod_network: 128 + host.interface(0).mac[5],
            next_pod: AtomicU8::new(2),
        }
    }

    /// Its rules stay meanwhile. It does not wait.
    pub fn restart_proxy(&mut self, flags: &[&str]) {
        self.proxy.stop(Signal::SIGKILL);
        self.proxy = kube_proxy(&self.host, self.mode, flags);
    }

    pub fn name(&self) -> &str {
        self.host.name()
    }

    /// The path of its Node object.
    pub fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name())
    }

    #[track_caller]
    pub fn patch(&self, patch: &Value) {
        self.api.patch(&self.path(), patch);
    }

    pub(super) fn wait_ready(&self) {
        let what = format!("kube-proxy on {} leads to the API", self.name());
        let to = (API_CLUSTER_IP, 443);
        wait_until_within(SLOW_START, &what, || self.host.connect_within(to, Host::GLANCE).is_ok());
    }

    pub(super) fn is_next_to(&self, other: &Self) -> bool {
        self.host.interface(0).mac[4] == other.host.interface(0).mac[4]
    }

    pub(super) fn route_pods_from(&self, neighbour: &Host) {
        let [v4, v6] = Family::BOTH.map(|family| address(family, self.pod_network, 0));
        let (via4, via6) = (self.host.v4(), self.host.v6());
        neighbour.ip(&format!("route add {v4}/24 via {via4}\nroute add {v6}/64 via {via6}"));
    }

    /// A new host behind a veth of this node, routed as Calico does it. It keeps its offloads.
    pub(super) fn add_pod_host(&self) -> Host {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        assert!(number < u8::MAX, "{} has no address left for a pod", self.name());
        let pod = self.host.sibling(&format!("{}-pod{number}", self.name()));
        let [v4, v6] = Family::BOTH.map(|family| address(family, self.pod_network, number));
        let [via4, via6] = Family::BOTH.map(|family| address(family, self.pod_network, 1));
        let mac = [2, 0, 0, 0, self.pod_network, number];
        let interface = Interface { name: "eth0".to_owned(), mac, v4, v6 };
        // With an index of its own, the kernel notices the carrier at once.
        self.host.ip(&format!(
            "link add pod{number} index {} up type veth peer name eth0 address {} netns {}",
            100 + u32::from(number),
            interface.mac_text(),
            pod.namespace()
        ));
        pod.ip(&format!(
            "link set lo up\nlink set eth0 up\n\
             address add {v4}/32 dev eth0\naddress add {v6}/128 dev eth0 nodad\n\
             route add default via {via4} dev eth0 onlink\nroute add ::/0 via {via6} dev eth0 onlink"
        ));
        self.host.ip(&format!(
            "address add {via4}/32 dev pod{number}\naddress add {via6}/128 dev pod{number} nodad\n\
             route add {v4} dev pod{number}\nroute add {v6} dev pod{number}"
        ));
        pod.record(interface);
        pod
    }
}
