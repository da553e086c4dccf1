//! A kernel that lacks something is named in one sentence, and left as it was.

use std::fs;
use std::path::Path;

use lb_tests::{Host, Lab, Outcome, binary};

use crate::site::on_guest;

/// Writes a file of the guest's own, until it is dropped.
struct Setting {
    path: &'static str,
    before: String,
}

impl Setting {
    fn new(path: &'static str, value: &str) -> Self {
        let before = fs::read_to_string(path).unwrap_or_default();
        fs::write(path, value).unwrap();
        Self { path, before }
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        fs::write(self.path, &self.before).unwrap();
    }
}

fn balancer() -> Host {
    on_guest("modprobe veth");
    let host = Lab::new().host("balancer");
    host.ip("link add eth0 up type veth\naddress add 198.18.0.2/24 dev eth0");
    host.write(
        "fairlead.yaml",
        "interface: eth0\nmax_flows: 1024\n\
         services: [{name: web, vips: 198.18.0.100, port: 80, forward: dsr, backends: 198.18.0.2}]",
    );
    host
}

/// Runs `fairlead`, under `wrapper` and a time limit, in case it should start after all.
fn fairlead(host: &Host, wrapper: &str, command: &str) -> Outcome {
    let line = format!("600 {wrapper} {} {command} -c fairlead.yaml", binary().display());
    Outcome::of(host.fairlead_command(Path::new("timeout")).args(line.split_whitespace()))
}

#[track_caller]
fn assert_refused(host: &Host, wrapper: &str, command: &str, feature: &str) {
    let outcome = fairlead(host, wrapper, &format!("--log-level error {command}"));
    let lines: Vec<_> = outcome.stderr.lines().collect();
    assert!(matches!(lines[..], [line] if line.contains(feature)), "{outcome:#?}");
    assert_eq!(outcome.code, Some(1));
    assert!(!host.run("ip link show eth0").contains("xdp") && !host.pin_dir().exists());
    assert!(!host.run("tc qdisc show").contains("clsact"));
}

#[test]
fn missing_tc_module_is_named() {
    let host = balancer();
    // With tcx, only a receiver that has nowhere to pin its links needs the modules.
    const RECEIVER: &str = "receiver up --pin-dir not-bpf";
    let has_tcx = host.add_accepting_links("eth0").is_some();
    for (module, command) in
        [("sch_ingress", if has_tcx { RECEIVER } else { "run" }), ("cls_bpf", RECEIVER)]
    {
        let _hidden =
            Setting::new("/etc/modprobe.d/hide.conf", &format!("install {module} /bin/false\n"));
        assert_refused(&host, "", command, &format!("lacks the module {module}"));
    }
}

#[test]
fn compiler_that_is_off_is_named() {
    let host = balancer();
    let _off = Setting::new("/proc/sys/net/core/bpf_jit_enable", "0");
    assert_refused(&host, "", "run", "net.core.bpf_jit_enable=1");
}

#[test]
fn missing_system_call_and_helpers_are_named() {
    let host = balancer();
    // A kernel answers EINVAL for a kind of program or map that it does not know.
    for (error, feature) in [("ENOSYS", "CONFIG_BPF_SYSCALL"), ("EINVAL", "bpf_loop")] {
        let strace =
            format!("strace -f --seccomp-bpf -o /dev/null -e bpf -e inject=bpf:error={error}");
        assert_refused(&host, &strace, "run", feature);
        let doctor = fairlead(&host, &strace, "doctor").stdout;
        let named = |line: &str| line.starts_with("FAIL") && line.contains(feature);
        assert!(doctor.lines().any(named), "{doctor}");
    }
}
