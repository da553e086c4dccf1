//! Giving Fairlead its place in a cluster, from the files that the project ships.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

use super::control_plane::API_CLUSTER_IP;
use super::{Cluster, Node, program};
use crate::daemon::{Daemon, binary};
use crate::host::Host;
use crate::process::{Outcome, Process};
use crate::wait::wait_for;

/// The name of both the namespace and the service account.
const FAIRLEAD: &str = "fairlead";

fn packaging() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../packaging")
}

/// The objects in a YAML stream.
#[track_caller]
pub fn parse_objects(yaml: &str) -> Vec<Value> {
    let documents = serde_yaml_ng::Deserializer::from_str(yaml);
    let objects = documents.map(|it| Value::deserialize(it).expect("a manifest is YAML"));
    objects.filter(|object| !object.is_null()).collect()
}

/// The objects in a file of `packaging/kubernetes`.
#[track_caller]
pub fn manifest(name: &str) -> Vec<Value> {
    let path = packaging().join("kubernetes").join(name);
    parse_objects(&fs::read_to_string(path).expect("read a manifest"))
}

/// The objects that the chart makes of `values`, in the namespace `fairlead`.
#[track_caller]
pub fn helm_template(values: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().expect("make a file");
    fs::write(&file, values).expect("write the values");
    let mut helm = Command::new(program("helm"));
    helm.args(["template", FAIRLEAD]).arg(packaging().join("helm/fairlead"));
    helm.args(["--namespace", FAIRLEAD, "--values"]).arg(file.path());
    parse_objects(&Outcome::of(&mut helm).success())
}

impl Cluster {
    /// Creates the objects in turn.
    #[track_caller]
    pub fn install(&self, objects: &[Value]) {
        for object in objects {
            self.api.create(object);
        }
    }

    /// Installs the RBAC for balancers outside the cluster.
    #[track_caller]
    pub fn install_external(&self) {
        self.install(&manifest("external.yaml"));
    }

    /// The token that `external.yaml` has the cluster make.
    fn lasting_token(&self) -> String {
        let path = format!("/api/v1/namespaces/{FAIRLEAD}/secrets/fairlead-token");
        let encoded = wait_for("the Secret has its token", || {
            self.api.get(&path)["data"]["token"].as_str().map(str::to_owned)
        });
        let mut decode = Command::new("sh");
        Outcome::of(decode.args(["-c", "echo $0 | base64 --decode", &encoded])).success()
    }

    /// A token such as a kubelet asks for.
    fn pod_token(&self, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{FAIRLEAD}/serviceaccounts/{account}/token");
        let reply = self.api.call("POST", &path, &json!({"spec": {"expirationSeconds": 86400}}));
        reply["status"]["token"].as_str().expect("a token").to_owned()
    }

    /// Writes the file `kubeconfig` on `host`, beside its `fairlead.yaml`, for Fairlead's service
    /// account. It needs [`Self::install_external`].
    pub fn write_kubeconfig(&self, host: &Host) -> PathBuf {
        self.write_kubeconfig_for(host, self.control_plane.host.v4())
    }

    /// Like [`Self::write_kubeconfig`], for an API that is reached at another address.
    pub fn write_kubeconfig_for(&self, host: &Host, server: IpAddr) -> PathBuf {
        let account = (&*self.lasting_token(), FAIRLEAD);
        self.control_plane.credentials.kubeconfig(host, "kubeconfig", server, account)
    }

    /// Starts Fairlead on a host outside the cluster, whose `config` names the file `kubeconfig`.
    /// That leads to the API at `server`. It does not wait.
    pub fn spawn_outside(&self, host: &Host, server: IpAddr, config: &str) -> Daemon {
        self.write_kubeconfig_for(host, server);
        Daemon::spawn_under(with_host_name(host), host, config, &binary(), &[])
    }

    /// Starts the balancer of a rendered `daemon_set` on a node, and does not wait.
    pub fn spawn_in_pod(&self, node: &Node, daemon_set: &Value, config: &str) -> Daemon {
        Daemon::spawn_under(self.pod_launcher(node, daemon_set), &node.host, config, &binary(), &[])
    }

    /// Like [`Self::spawn_in_pod`], for the receiver's DaemonSet.
    pub fn spawn_receiver_in_pod(&self, node: &Node, daemon_set: &Value, config: &str) -> Process {
        let launcher = self.pod_launcher(node, daemon_set);
        let arguments = &daemon_set["spec"]["template"]["spec"]["containers"][0]["args"];
        let arguments = Vec::<String>::deserialize(arguments).expect("the receiver's arguments");
        let mut command = node.host.fairlead_command(Path::new(&launcher[0]));
        command.args(&launcher[1..]).arg(binary()).args(arguments);
        node.host.spawn(command.arg("-c").arg(node.host.write("receiver.yaml", config)))
    }

    /// Gives a program what a kubelet would: its service account's files, the API's cluster IP and
    /// the variables that describe its node. Its paths stay the lab's.
    fn pod_launcher(&self, node: &Node, daemon_set: &Value) -> Vec<String> {
        // Each command of a host has mounts of its own, so the machine's /var/run is left alone.
        const MOUNT: &str = "to=/var/run/secrets/kubernetes.io/serviceaccount
            mount -n -t tmpfs tmpfs /var/run && mkdir -p $to && cp ca.crt namespace token $to &&
            exec env \"$@\"";
        let pod = &daemon_set["spec"]["template"]["spec"];
        let account = pod["serviceAccountName"].as_str().expect("a service account");
        node.host.write("ca.crt", self.control_plane.credentials.certificate_pem());
        node.host.write("namespace", FAIRLEAD);
        node.host.write("token", self.pod_token(account));
        let api = format!("KUBERNETES_SERVICE_HOST={}", IpAddr::from(API_CLUSTER_IP));
        let mut launcher = with_host_name(&node.host);
        launcher.extend(
            ["sh", "-c", MOUNT, "sh", &api, "KUBERNETES_SERVICE_PORT=443"].map(str::to_owned),
        );
        for variable in pod["containers"][0]["env"].as_array().into_iter().flatten() {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("status.hostIP") => node.host.v4().to_string(),
                Some(field) => panic!("the lab cannot fill in {field}"),
                None => continue,
            };
            launcher.push(format!("{}={value}", variable["name"].as_str().expect("a name")));
        }
        launcher
    }
}

/// A launcher. Balancers know each other's Leases by their host names, which a lab's hosts share.
fn with_host_name(host: &Host) -> Vec<String> {
    const RENAME: &str = "hostname $0 && exec \"$@\"";
    ["unshare", "--uts", "sh", "-c", RENAME, host.name()].map(str::to_owned).into()
}
