//! The container image, run as the manifests in `packaging/container` say.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lb_tests::{Family, Host, Outcome, Process, Site, Status, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;

use super::installed;

fn manifest(file: &str, kind: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../packaging/container").join(file);
    let text = fs::read_to_string(path).unwrap();
    let documents = serde_yaml_ng::Deserializer::from_str(&text);
    documents.map(|it| Value::deserialize(it).unwrap()).find(|it| it["kind"] == kind).unwrap()
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().map(|it| it.as_str().unwrap()).collect()
}

/// A pod with one container. bubblewrap stands in for the runtime.
struct Pod<'a> {
    host: &'a Host,
    spec: Value,
    bundle: &'a Path,
}

impl Pod<'_> {
    fn command(&self, arguments: &[&str]) -> Command {
        let container = &self.spec["containers"][0];
        let mut bwrap = self.host.command("bwrap");
        bwrap.args("--unshare-pid --as-pid-1 --die-with-parent --clearenv --ro-bind".split(' '));
        bwrap.arg(self.bundle.join("rootfs")).args("/ --proc /proc --dev /dev".split(' '));
        bwrap.args(["--ro-bind", "/sys", "/sys"]);
        let security = &container["securityContext"];
        if security["privileged"] == true {
            bwrap.args("--cap-add ALL --bind /proc/sys /proc/sys".split(' '));
        } else {
            bwrap.args(["--cap-drop", "ALL"]);
        }
        for capability in words(&security["capabilities"]["add"]) {
            bwrap.args(["--cap-add", &format!("CAP_{capability}")]);
        }
        for variable in container["env"].as_array().into_iter().flatten() {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("status.hostIP") => self.host.v4().to_string(),
                _ => variable["value"].as_str().unwrap().to_owned(),
            };
            bwrap.args(["--setenv", variable["name"].as_str().unwrap(), &value]);
        }
        for mount in container["volumeMounts"].as_array().unwrap() {
            let source = match mount["name"].as_str().unwrap() {
                "pins" => self.host.bpf_dir(),
                name => self.host.dir().join(name),
            };
            fs::create_dir_all(&source).unwrap();
            bwrap.arg(if mount["readOnly"] == true { "--ro-bind" } else { "--bind" });
            bwrap.arg(source).arg(mount["mountPath"].as_str().unwrap());
        }
        bwrap.args(arguments);
        bwrap
    }

    fn start(&self, config: &str) -> Process {
        let image = fs::read(self.bundle.join("config.json")).unwrap();
        let image: Value = serde_json::from_slice(&image).unwrap();
        let mut arguments = words(&image["process"]["args"]);
        let own = words(&self.spec["containers"][0]["args"]);
        if !own.is_empty() {
            arguments.splice(1.., own);
        }
        let mut command = self.command(&arguments);
        self.host.write("config/fairlead.yaml", config);
        self.host.spawn(&mut command)
    }

    fn exec(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    fn wait_ready(&self) {
        let probe = words(&self.spec["containers"][0]["readinessProbe"]["exec"]["command"]);
        wait_until("the pod is ready", || self.exec(&probe).succeeded());
    }
}

/// As the kubelet does, to the container's first process.
fn terminate(mut runtime: Process) {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", runtime.pid()));
    kill(Pid::from_raw(children.unwrap().trim().parse().unwrap()), Signal::SIGTERM).unwrap();
    assert!(runtime.wait().success());
}

/// umoci checks each digest.
fn unpack(host: &Host, name: &str) -> PathBuf {
    let (layout, bundle) = (host.dir().join("layout"), host.dir().join("bundle"));
    fs::create_dir(&layout).unwrap();
    host.run(&format!(
        "tar -xf {} -C {}",
        installed("image/fairlead.tar").display(),
        layout.display()
    ));
    host.run(&format!("umoci unpack --image {}:{name} {}", layout.display(), bundle.display()));
    bundle
}

#[test]
fn static_pod_balances_to_the_daemon_sets_receiver_whose_pod_can_be_replaced() {
    let mut site = Site::without_backends();
    site.add_backend(1);
    let spec = manifest("receiver.yaml", "DaemonSet")["spec"]["template"]["spec"].take();
    let bundle = &unpack(&site.client, spec["containers"][0]["image"].as_str().unwrap());
    let services = manifest("receiver.yaml", "ConfigMap")["data"]["fairlead.yaml"].take();
    let services = services.as_str().unwrap();
    let node = Pod { host: &site.backends[0].host, spec, bundle };
    let receiver = node.start(services);
    node.wait_ready();

    let spec = manifest("static-pod.yaml", "Pod")["spec"].take();
    let balancer = Pod { host: &site.balancer, spec, bundle };
    let daemon = balancer.start(&format!("interface: eth0\nmax_flows: 4096\n{services}"));
    wait_until("the backend is up", || {
        let status = balancer.exec(&["/usr/bin/fairlead", "status", "--json"]).stdout;
        serde_json::from_str(&status).map(Status).is_ok_and(|status| {
            status.service("ingress-http")["up"] == 1 && status.has_vip(Site::vip(Family::V4))
        })
    });
    let vip = (Site::vip(Family::V4), 80);
    assert_eq!(wait_for("it serves", || site.client.ask(vip).ok()).peer.ip(), site.client.v4());
    let doctor = balancer.exec(&["/bin/sh", "-c", "/usr/bin/fairlead doctor"]).stdout;
    assert!(doctor.contains("firewall") && !doctor.contains("not installed"), "{doctor}");

    let _receiver = site.client.hold(vip, 5).busy_during(|| {
        terminate(receiver);
        let next = node.start(services);
        wait_until("the next pod has taken over", || next.log().contains("is up on eth0"));
        next
    });
    terminate(daemon);
    assert!(!site.balancer.has_address(vip.0));
}

#[test]
fn scc_allows_what_the_daemon_set_asks_for() {
    let (scc, set) = (
        manifest("receiver-scc.yaml", "SecurityContextConstraints"),
        manifest("receiver.yaml", "DaemonSet"),
    );
    let pod = &set["spec"]["template"]["spec"];
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let (namespace, account) =
        (text(&set["metadata"]["namespace"]), text(&pod["serviceAccountName"]));
    assert_eq!(words(&scc["users"]), [format!("system:serviceaccount:{namespace}:{account}")]);
    let security = &pod["containers"][0]["securityContext"];
    assert_eq!(scc["allowedCapabilities"], security["capabilities"]["add"]);
    assert_eq!(scc["allowHostNetwork"], pod["hostNetwork"]);
    for volume in pod["volumes"].as_array().unwrap() {
        assert!(words(&scc["volumes"]).iter().any(|kind| volume[kind].is_object()), "{volume}");
    }
}
