//! etcd, kube-apiserver and kube-controller-manager.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::api::Api;
use super::program;
use crate::host::Host;
use crate::network::Family;
use crate::process::Process;
use crate::site::Site;
use crate::tls::{self, Tls};
use crate::wait::wait_until_within;

pub(super) const ADMIN_TOKEN: &str = "a-token-for-this-lab";
pub(super) const PORT: u16 = 6443;
/// The address of the Service `kubernetes`, by which pods reach the API.
pub(super) const API_CLUSTER_IP: [u8; 4] = [198, 19, 0, 1];
/// Several clusters may be starting on two cores.
pub(super) const SLOW_START: Duration = Duration::from_secs(120);

/// Records what service accounts ask for. Only Fairlead has one.
const AUDIT_POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ['system:serviceaccounts']}]
";

/// A program of the cluster. Collecting less garbage saves much of the CPU that its start takes.
pub(super) fn go_command(host: &Host, name: &str) -> Command {
    let mut command = host.command(program(name));
    command.current_dir(host.dir()).env("HOME", host.dir());
    command.env("GOGC", "400").env("GOMEMLIMIT", "2GiB").env("NO_PROXY", "*").env("no_proxy", "*");
    command
}

pub fn etcd(host: &Host) -> Process {
    let url = format!("http://{}:2379", host.v4());
    let mut etcd = go_command(host, "etcd");
    etcd.args(["--data-dir=etcd", "--unsafe-no-fsync"]);
    etcd.args(["--heartbeat-interval=20", "--election-timeout=100"]);
    host.spawn(etcd.args(["--listen-client-urls", &url, "--advertise-client-urls", &url])).terse()
}

/// The keys that a cluster's API servers share.
pub struct Credentials {
    tls: Tls,
    signing: rcgen::KeyPair,
}

impl Credentials {
    /// The certificate is for `servers`, the site's VIP and the API's cluster IP.
    pub fn new(servers: &[IpAddr]) -> Self {
        let addresses = [servers, &[Site::vip(Family::V4), API_CLUSTER_IP.into()]].concat();
        Self {
            tls: tls::generate(&addresses).expect("make a certificate"),
            signing: rcgen::KeyPair::generate().expect("make a key"),
        }
    }

    pub fn certificate_pem(&self) -> &str {
        &self.tls.pem
    }

    /// Writes the file `name` on `host`, for an administrator of the API at `server`.
    pub fn admin_kubeconfig(&self, host: &Host, name: &str, server: IpAddr) -> PathBuf {
        self.kubeconfig(host, name, server, (ADMIN_TOKEN, "default"))
    }

    pub(super) fn kubeconfig(
        &self,
        host: &Host,
        name: &str,
        server: IpAddr,
        (token, namespace): (&str, &str),
    ) -> PathBuf {
        let authority = host.write(&format!("{name}.crt"), &self.tls.pem);
        let cluster = json!({"server": format!("https://{server}:{PORT}"), "certificate-authority": authority});
        let context = json!({"cluster": "lab", "user": "lab", "namespace": namespace});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": context}],
            "current-context": "lab",
        });
        host.write(name, config.to_string())
    }
}

/// Starts an API server on port 6443 with more `flags`, and does not wait.
pub fn api_server(host: &Host, etcd: &Host, credentials: &Credentials, flags: &[&str]) -> Process {
    host.write("tokens.csv", format!("{ADMIN_TOKEN},admin,admin,system:masters\n"));
    host.write("signing.pem", credentials.signing.serialize_pem());
    host.write("public.pem", credentials.signing.public_key_pem());
    host.write("tls.crt", &credentials.tls.pem);
    host.write("tls.key", &credentials.tls.key_pem);
    host.write("audit.yaml", AUDIT_POLICY);
    let mut server = go_command(host, "kube-apiserver");
    server.args([
        &format!("--etcd-servers=http://{}:2379", etcd.v4()),
        &format!("--advertise-address={}", host.v4()),
        "--tls-cert-file=tls.crt",
        "--tls-private-key-file=tls.key",
        "--token-auth-file=tokens.csv",
        // As in a real cluster, this is also what lets anyone read /readyz.
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://api.lab.test",
        "--service-account-signing-key-file=signing.pem",
        "--service-account-key-file=public.pem",
        "--service-cluster-ip-range=198.19.0.0/17,2001:db8:ffff::/112",
        // Room for 10,000 Services, below the ports that the kernel gives to clients.
        "--service-node-port-range=20000-32767",
        "--allow-privileged",
        "--shutdown-watch-termination-grace-period=1s",
        // Each waits for a controller that the lab does not run.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        "--audit-policy-file=audit.yaml",
        "--audit-log-path=audit.log",
    ]);
    host.spawn(server.args(flags)).terse()
}

/// A request that Fairlead made, from the audit log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiRequest {
    pub from: IpAddr,
    pub verb: String,
    /// Such as `leases` or `services/status`.
    pub resource: String,
    pub uri: String,
    pub status: u16,
}

impl ApiRequest {
    fn parse(line: &str) -> Option<Self> {
        let event: Value = serde_json::from_str(line).ok()?;
        let (verb, object) = (event["verb"].as_str()?, &event["objectRef"]);
        let status = event["responseStatus"]["code"].as_u64()? as u16;
        // A watch is logged again when it ends.
        if verb == "watch" && status == 200 && event["stage"] != "ResponseStarted" {
            return None;
        }
        let parts = ["resource", "subresource"].iter().filter_map(|key| object[key].as_str());
        Some(Self {
            from: event["sourceIPs"][0].as_str()?.parse().ok()?,
            verb: verb.to_owned(),
            resource: parts.collect::<Vec<_>>().join("/"),
            uri: event["requestURI"].as_str()?.to_owned(),
            status,
        })
    }

    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&self.verb.as_str())
    }
}

fn controllers(host: &Host, credentials: &Credentials) -> Process {
    let mut controllers = go_command(host, "kube-controller-manager");
    controllers.arg("--kubeconfig").arg(credentials.admin_kubeconfig(host, "admin", host.v4()));
    controllers.args([
        "--controllers=endpointslice-controller,serviceaccount-token-controller",
        "--service-account-private-key-file=signing.pem",
        "--root-ca-file=tls.crt",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=1000",
        "--kube-api-burst=1000",
    ]);
    host.spawn(&mut controllers).terse()
}

/// All three programs, on one host.
pub struct ControlPlane {
    pub host: Host,
    pub credentials: Credentials,
    pub(super) api: Api,
    server: Mutex<Process>,
    controllers: Process,
    _etcd: Process,
}

impl ControlPlane {
    pub(super) fn start(host: &Host) -> Self {
        let credentials = Credentials::new(&[host.v4()]);
        let api = Api::new(host, &credentials.tls.client);
        let etcd = etcd(host);
        let mut server = api_server(host, host, &credentials, &[]);
        wait_ready(&api, &mut server);
        let controllers = controllers(host, &credentials);
        Self {
            host: host.clone(),
            credentials,
            api,
            server: Mutex::new(server),
            controllers,
            _etcd: etcd,
        }
    }

    /// Ends the API server. On SIGTERM it first ends its watches in good order.
    pub fn stop_api(&self, signal: Signal) {
        self.server.lock().expect("the API server").stop(signal);
    }

    /// Starts it again, and waits until it is ready. etcd has kept the objects, but the history of
    /// changes is gone, so every earlier watch has expired.
    pub fn start_api(&self) {
        let mut server = self.server.lock().expect("the API server");
        *server = api_server(&self.host, &self.host, &self.credentials, &[]);
        wait_ready(&self.api, &mut server);
    }

    pub fn restart_controllers(&mut self) {
        self.controllers.stop(Signal::SIGKILL);
        self.controllers = controllers(&self.host, &self.credentials);
    }

    /// Resets every connection between the API and `clients`, at its next packet, until the next
    /// call. An empty list lets everyone in again.
    pub fn block(&self, clients: &[IpAddr]) {
        let rule = |client| {
            format!(
                "add rule ip blocked input ip saddr {client} tcp dport {PORT} reject with tcp reset\n"
            )
        };
        self.host.nft(&format!(
            "add table ip blocked
             add chain ip blocked input {{ type filter hook input priority 0; }}
             flush chain ip blocked input
             {}",
            clients.iter().map(rule).collect::<String>()
        ));
    }

    /// Every request of Fairlead's so far, oldest first.
    pub fn requests(&self) -> Vec<ApiRequest> {
        let log = fs::read_to_string(self.host.dir().join("audit.log")).expect("an audit log");
        log.lines().filter_map(ApiRequest::parse).collect()
    }

    /// Those of [`Self::requests`] that are not reads, whether or not they succeeded.
    pub fn writes(&self) -> Vec<ApiRequest> {
        self.requests().into_iter().filter(ApiRequest::is_write).collect()
    }
}

fn wait_ready(api: &Api, server: &mut Process) {
    wait_until_within(SLOW_START, "the API server is ready", || {
        assert!(server.is_running(), "the API server exited:\n{}", server.log());
        matches!(api.request("GET", "/readyz", &Value::Null), Ok((200, _)))
    });
}
