//! The embedded BPF objects, and loading their programs with errors that a person can read.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::Map as AnyMap;
use aya::programs::{Program, ProgramError};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel, include_bytes_aligned};
use bytemuck::Pod;

use super::features::{COMPILER_IS_OFF, COMPILER_REMEDY};
use crate::sys::{self, Map};

pub static BALANCER: &[u8] = include_bytes_aligned!("../../../../lb-ebpf/object/balancer.o");
pub static RECEIVER: &[u8] = include_bytes_aligned!("../../../../lb-ebpf/object/receiver.o");

/// A key of a longest-prefix trie.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
pub struct Prefix<K> {
    pub bits: u32,
    pub data: K,
}

pub fn loader<'a>() -> EbpfLoader<'a> {
    let mut loader = EbpfLoader::new();
    // The programs read no kernel struct, so they need none of the kernel's BTF.
    loader.btf(None).verifier_log_level(VerifierLogLevel::default());
    loader
}

pub fn map_fd<'a>(object: &'a Ebpf, name: &str) -> Option<BorrowedFd<'a>> {
    match object.map(name)? {
        AnyMap::Array(data)
        | AnyMap::ArrayOfMaps(data)
        | AnyMap::PerCpuArray(data)
        | AnyMap::ProgramArray(data)
        | AnyMap::HashMap(data)
        | AnyMap::LruHashMap(data)
        | AnyMap::LpmTrie(data)
        | AnyMap::RingBuf(data) => Some(data.fd().as_fd()),
        _ => None,
    }
}

pub fn map<K: Pod, V: Pod>(object: &Ebpf, name: &str) -> Result<Map<K, V>> {
    let fd = map_fd(object, name).with_context(|| format!("the BPF object has no map {name}"))?;
    Map::new(fd.try_clone_to_owned()?)
        .with_context(|| format!("the BPF map {name} is not as expected"))
}

/// Makes the programs that are not yet loaded use `map` in place of their own. aya takes a map only
/// by a pin, but the programs name each map by its descriptor. libbpf reuses a map in this way too.
pub fn reuse_map(object: &Ebpf, name: &str, map: BorrowedFd<'_>) -> Result<()> {
    let own = map_fd(object, name).with_context(|| format!("the BPF object has no map {name}"))?;
    sys::replace_map(own, map).with_context(|| format!("cannot reuse the BPF map {name}"))
}

pub fn program(object: &mut Ebpf, name: &str) -> Result<OwnedFd> {
    let program = object
        .program_mut(name)
        .with_context(|| format!("the BPF object has no program {name}"))?;
    let loaded = match program {
        Program::Xdp(xdp) => xdp.load(),
        Program::SchedClassifier(filter) => filter.load(),
        _ => bail!("the BPF program {name} is of an unexpected kind"),
    };
    match loaded {
        Ok(()) => Ok(program.fd()?.as_fd().try_clone_to_owned()?),
        Err(ProgramError::LoadError { io_error, verifier_log }) => {
            let log = verifier_log.to_string();
            for line in log.lines().rev().take(400).collect::<Vec<_>>().into_iter().rev() {
                tracing::debug!("verifier: {line}");
            }
            Err(anyhow!("the kernel refused the BPF program {name}: {}", refusal(&io_error, &log)))
        }
        Err(error) => Err(error).with_context(|| format!("cannot load the BPF program {name}")),
    }
}

/// One sentence for why a load failed.
fn refusal(error: &std::io::Error, log: &str) -> String {
    let last = log.lines().rev().find(|line| {
        !line.is_empty()
            && !["processed ", "verification time", "stack depth", "subprog "]
                .iter()
                .any(|summary| line.starts_with(summary))
    });
    match last {
        _ if error.raw_os_error() == Some(libc::EPERM) => {
            "it needs root, or CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN and CAP_NET_RAW".into()
        }
        None => error.to_string(),
        Some(line) if line.contains("non-JITed") => {
            format!("{COMPILER_IS_OFF}; run `{COMPILER_REMEDY}`")
        }
        Some(line) => format!("its verifier says \"{line}\"; `--log-level debug` shows more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_one_sentence_of_the_verifiers_log() {
        let invalid = std::io::Error::from_raw_os_error(libc::EINVAL);
        let odd = refusal(&invalid, "0: (95) exit\nR0 !read_ok\nprocessed 1 insns\n");
        assert_eq!(odd, "its verifier says \"R0 !read_ok\"; `--log-level debug` shows more");
    }
}
