//! Privileges and kernel features.

use std::fs;
use std::path::Path;

use super::{Findings, Level};
use lb_kernel::features;

const SYS_ADMIN: u32 = 21;
/// Each with its bit, and whether CAP_SYS_ADMIN stands in for it.
const CAPABILITIES: [(&str, u32, bool); 4] = [
    ("CAP_NET_ADMIN", 12, false),
    ("CAP_NET_RAW", 13, false),
    ("CAP_PERFMON", 38, true),
    ("CAP_BPF", 39, true),
];

pub fn examine(findings: &mut Findings, pin_dir: &Path) {
    let missing = missing_capabilities();
    if missing.is_empty() {
        findings.ok("privileges", "this process has the capabilities that the daemon needs");
        probe(findings);
    } else {
        findings.add(
            Level::Fail,
            "privileges",
            format!("this process lacks {}", missing.join(", ")),
            "run it as root",
        );
        findings.add(
            Level::Skip,
            "kernel",
            "features cannot be probed without privileges",
            "run it as root",
        );
    }
    if fs::read_to_string("/proc/sys/net/core/bpf_jit_enable")
        .is_ok_and(|value| value.trim() == "0")
    {
        findings.add(Level::Fail, "kernel", features::COMPILER_IS_OFF, features::COMPILER_REMEDY);
    }
    if lb_kernel::is_on_bpf_filesystem(pin_dir) {
        findings.ok("pins", format!("{} is on a BPF filesystem", pin_dir.display()));
    } else {
        let message = format!("{} is not on a BPF filesystem", pin_dir.display());
        findings.add(
            Level::Fail,
            "pins",
            message,
            "mount -t bpf bpf /sys/fs/bpf, or pass another --pin-dir",
        );
    }
}

fn missing_capabilities() -> Vec<&'static str> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let held = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let has = |bit: u32| held.unwrap_or(0) >> bit & 1 == 1;
    let lacking =
        CAPABILITIES.iter().filter(|(_, bit, covered)| !(has(*bit) || *covered && has(SYS_ADMIN)));
    lacking.map(|(name, ..)| *name).collect()
}

fn probe(findings: &mut Findings) {
    match features::lack() {
        Ok(None) => {
            let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
            findings.ok("kernel", format!("Linux {} has the BPF features needed", release.trim()));
        }
        Ok(Some(lack)) => findings.add(Level::Fail, "kernel", lack, features::remedy()),
        Err(cause) => {
            let fix = "look for SELinux, a seccomp profile or kernel lockdown forbidding bpf()";
            findings.add(Level::Fail, "kernel", format!("{cause:#}"), fix);
        }
    }
}
