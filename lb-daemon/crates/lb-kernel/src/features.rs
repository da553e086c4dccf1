//! What the programs need of a kernel. It is probed, since vendors backport features.

use std::io;

use anyhow::{Result, bail};
use aya::maps::MapType;
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported};

pub const REMEDY: &str = "use Linux 6.1 or later";
pub const COMPILER_IS_OFF: &str = "the kernel's BPF compiler is off";
pub const COMPILER_REMEDY: &str = "sysctl net.core.bpf_jit_enable=1";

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
        Ok(Some(lack)) => bail!("{lack}; {REMEDY}"),
        Ok(None) | Err(_) => Ok(()),
    }
}

/// The name of a loaded program, if this process may ask for it.
pub fn program_name(id: u32) -> Option<String> {
    let program = aya::programs::loaded_programs().flatten().find(|program| program.id() == id)?;
    program.name_as_str().filter(|name| !name.is_empty()).map(String::from)
}
