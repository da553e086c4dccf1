//! `cargo xtask fuzz`: each parser under libFuzzer, on stable Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{setup, shell};

/// What cargo-fuzz passes, less the sanitizers, which need nightly and find nothing in safe code.
const INSTRUMENTED: &str = "--cfg fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Options {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    setup::install(&[&[setup::tool("g++", "c++")]])?;
    let fuzzer = build()?;
    let listing = String::from_utf8(Command::new(&fuzzer).output()?.stdout)?;
    let mut names: Vec<_> = listing.lines().collect();
    ensure!(!names.is_empty(), "{} lists no target", fuzzer.display());
    for name in &options.targets {
        ensure!(names.contains(&&**name), "there is no target {name}; use {}", names.join(", "));
    }
    names.retain(|name| options.targets.is_empty() || options.targets.iter().any(|it| it == name));
    let mut failed = Vec::new();
    for name in names {
        if !fuzz(&fuzzer, name, options.seconds)? {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these targets failed: {}", failed.join(", "));
    Ok(())
}

fn build() -> Result<PathBuf> {
    let host = Command::new("rustc").args(["--print", "host-tuple"]).output()?;
    let host = String::from_utf8(host.stdout)?;
    // With a target named, the flags spare build scripts, which could not link with them.
    let build = format!("build --package lb-fuzz --profile fuzz --target {host}");
    shell::run(shell::cargo(&build).env("RUSTFLAGS", INSTRUMENTED))?;
    Ok(shell::target_dir()?.join(host.trim()).join("fuzz/lb-fuzz"))
}

/// Returns whether the target survived. Its corpus stays for the next run, and so does any input
/// that failed, which that run tries first.
fn fuzz(fuzzer: &Path, name: &str, seconds: u32) -> Result<bool> {
    let dir = shell::target_dir()?.join("corpus").join(name);
    fs::create_dir_all(&dir)?;
    let output = Command::new(fuzzer)
        .current_dir(&dir)
        .env("FAIRLEAD_FUZZ", name)
        .args([".", "-max_len=8192", "-timeout=20", "-print_final_stats=1", "-verbosity=0"])
        .arg(format!("-max_total_time={seconds}"))
        .output()
        .context("cannot run the fuzzer")?;
    let log = String::from_utf8_lossy(&output.stderr);
    let runs = log.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
    println!("{name:<16} {:>10} runs", runs.unwrap_or("0").trim());
    if !output.status.success() {
        eprintln!("{log}\nThe input is in {}.", dir.display());
    }
    Ok(output.status.success())
}
