//! What the programs need of a kernel. It is probed, since vendors backport features.

use std::io;

use anyhow::{Result, bail};
use aya::maps::MapType;
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported};

pub const COMPILER_IS_OFF: &str = "the kernel's BPF compiler is off";
pub const COMPILER_REMEDY: &str = "sysctl net.core.bpf_jit_enable=1";

/// For a kernel that lacks something.
pub fn remedy() -> &'static str {
    let read =
        |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    remedy_for(&read("osrelease"), &read("version"))
}

fn remedy_for(release: &str, build: &str) -> &'static str {
    if release.starts_with("5.15.") && build.contains("Ubuntu") {
        "use Linux 6.1 or later, such as Ubuntu 22.04's HWE kernel: `apt install linux-generic-hwe-22.04`"
    } else if release.contains(".el8") || release.contains(".el9") {
        "use RHEL 9.2 or later"
    } else {
        "use Linux 6.1 or later"
    }
}

/// Says what the kernel lacks, if anything. An error means that it would not tell.
pub fn lack() -> Result<Option<String>> {
    let program = |kind| is_program_supported(kind).map_err(anyhow::Error::from);
    let map = |kind| is_map_supported(kind).map_err(anyhow::Error::from);
    let helper = |name| is_helper_supported(ProgramType::Xdp, name).map_err(anyhow::Error::from);
    // A kernel with the last two also has the older helpers, atomics and global functions.
    let probes = [
        ("XDP programs", program(ProgramType::Xdp)),
        ("tc programs", program(ProgramType::SchedClassifier)),
        ("BPF prefix maps", map(MapType::LpmTrie)),
        ("BPF ring buffers", map(MapType::RingBuf)),
        ("the bpf_loop helper", helper(BpfHelper::BPF_FUNC_loop)),
        ("multi-buffer XDP", helper(BpfHelper::BPF_FUNC_xdp_load_bytes)),
    ];
    let mut missing = Vec::new();
    for (feature, outcome) in probes {
        match outcome {
            Ok(present) => missing.extend((!present).then_some(feature)),
            Err(error) if is_unknown_call(&error) => {
                missing = vec!["the bpf system call (CONFIG_BPF_SYSCALL)"];
                break;
            }
            Err(error) => return Err(error.context(format!("the probe for {feature} is refused"))),
        }
    }
    Ok(missing.split_last().map(|(last, others)| match others {
        [] => format!("this kernel lacks {last}"),
        _ => format!("this kernel lacks {} and {last}", others.join(", ")),
    }))
}

fn is_unknown_call(error: &anyhow::Error) -> bool {
    let cause = error.root_cause().downcast_ref::<io::Error>();
    cause.and_then(io::Error::raw_os_error) == Some(libc::ENOSYS)
}

/// A refused probe passes, as the step that is refused next says more.
pub fn require() -> Result<()> {
    match lack() {
        Ok(Some(lack)) => bail!("{lack}; {}", remedy()),
        Ok(None) | Err(_) => Ok(()),
    }
}

#[test]
fn remedy_names_the_kernel_that_the_distribution_offers() {
    for (release, build, named) in [
        ("5.15.0-119-generic\n", "#129-Ubuntu SMP Fri Aug 2 2024\n", "linux-generic-hwe-22.04"),
        ("4.18.0-553.el8_10.x86_64\n", "#1 SMP Fri May 10 2024\n", "RHEL 9.2"),
        ("5.10.0-32-amd64\n", "#1 SMP Debian 5.10.223-1\n", "Linux 6.1"),
    ] {
        assert!(remedy_for(release, build).contains(named), "{release}");
    }
}
