//! Refuses to build with BPF objects that are older than their sources.

#[path = "../../../lb-ebpf/sources.rs"]
mod sources;

use std::path::Path;

fn main() -> std::io::Result<()> {
    let workspace = Path::new("../../..");
    for input in sources::INPUTS.into_iter().chain([sources::STORED]) {
        println!("cargo::rerun-if-changed=../../../{input}");
    }
    let stored = std::fs::read_to_string(workspace.join(sources::STORED)).unwrap_or_default();
    if stored.trim() != sources::digest(workspace)? {
        println!(
            "cargo::error=the BPF objects are older than their sources: run `cargo xtask build-ebpf`"
        );
    }
    Ok(())
}
