//! A digest of all that the BPF objects are made from. The daemon's build script compares it with
//! the one that `cargo xtask build-ebpf` stored, as file times mean nothing in a checkout.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Relative to the workspace.
pub const INPUTS: [&str; 4] =
    ["lb-common/src", "lb-ebpf/src", "lb-ebpf/Cargo.toml", "lb-ebpf/Cargo.lock"];
pub const STORED: &str = "lb-ebpf/object/sources.digest";

pub fn digest(workspace: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    for input in INPUTS {
        collect(workspace.join(input), &mut files)?;
    }
    files.sort();
    // FNV-1a, blind to the line ends that a checkout may have changed.
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for file in files {
        for byte in fs::read(file)?.into_iter().filter(|&byte| byte != b'\r') {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    Ok(format!("{hash:016x}"))
}

fn collect(path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| collect(entry?.path(), files));
    }
    if path
        .extension()
        .is_some_and(|extension| extension == "rs" || extension == "toml" || extension == "lock")
    {
        files.push(path);
    }
    Ok(())
}
