//! `cargo xtask vm`: tests on Debian's kernels, each in a QEMU guest of its own.

mod guest;
mod kernel;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::setup::{self, tool};
use crate::{package, shell};
use kernel::Kernel;

const TOOLS: &[setup::Package] = &[
    tool("qemu-system-x86", "qemu-system-x86_64"),
    tool("kmod", "depmod"),
    tool("strace", "strace"),
    tool("systemd", "/lib/systemd/systemd"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// A series that apt has, or a Debian kernel package's file
    #[arg(long, value_name = "SERIES|FILE", default_values = ["6.1", "6.12"])]
    kernel: Vec<String>,
}

/// One run of a test program in the guest.
struct Round {
    program: &'static str,
    takes: fn(&str) -> bool,
    threads: u32,
}

const ROUNDS: [Round; 3] = [
    // These take features from the whole kernel, and so go alone, before any module is in use.
    Round { program: "vm", takes: |name| name.starts_with("lacking::"), threads: 1 },
    Round { program: "lab", takes: is_packet_table, threads: 1 },
    // The others run while one waits for the watchdog.
    Round { program: "vm", takes: |name| !name.starts_with("lacking::"), threads: 2 },
];

/// These can take turns on one daemon. The 65,536 sums would take minutes to emulate.
fn is_packet_table(name: &str) -> bool {
    let modules = ["packets::forwarded::", "packets::icmp::", "packets::odd::"];
    modules.iter().any(|module| name.starts_with(module)) && !name.contains("every_sum")
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guests run this machine's programs, so need x86-64");
    ensure!(Path::new("/lib").is_symlink(), "the guests see only /usr, so /lib must be part of it");
    setup::install(&[setup::LAB, TOOLS])?;
    let work = shell::target_dir()?.join("vm");
    if work.exists() {
        fs::remove_dir_all(&work)?;
    }
    let payload = work.join("payload");
    fill(&payload, options.filter.as_deref().unwrap_or_default())?;
    let busybox = kernel::busybox()?;

    let test = |choice: &str| {
        let kernel = Kernel::get(choice)?;
        guest::run(&kernel, &busybox, &payload, &work.join(&kernel.release))?;
        anyhow::Ok(format!("Linux {} passed", kernel.release))
    };
    let outcomes: Vec<_> = thread::scope(|scope| {
        let guests: Vec<_> = options.kernel.iter().map(|it| scope.spawn(|| test(it))).collect();
        guests.into_iter().map(|guest| guest.join().expect("a guest's thread")).collect()
    });
    for outcome in &outcomes {
        println!("{}", outcome.as_ref().map_or_else(|error| format!("{error:#}"), Clone::clone));
    }
    ensure!(outcomes.iter().all(Result::is_ok), "not every kernel passed");
    Ok(())
}

/// Builds what becomes the guest's `/root`: the programs, the package and the script `run`.
fn fill(payload: &Path, filter: &str) -> Result<()> {
    fs::create_dir_all(payload)?;
    for program in build()? {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let copy = payload.join(name.split('-').next().unwrap_or_default());
        shell::run(Command::new("strip").arg("-o").arg(copy).arg(&program))?;
    }
    let package = package::deb_only(&payload.join("fairlead"), &payload.with_file_name("package"))?;
    fs::rename(package, payload.join("fairlead.deb"))?;

    let mut script = String::new();
    for Round { program, takes, threads } in ROUNDS {
        let list = shell::output(Command::new(payload.join(program)).arg("--list"))?;
        let all = list.lines().filter_map(|line| line.strip_suffix(": test"));
        let mut names: Vec<_> = all.filter(|name| takes(name)).collect();
        ensure!(!names.is_empty(), "a round of the {program} tests has none");
        names.retain(|name| name.contains(filter));
        if !names.is_empty() {
            let names = names.join(" ");
            script += &format!("/root/{program} --test-threads={threads} --exact {names} || ok=\n");
        }
    }
    ensure!(!script.is_empty(), "no test's name contains {filter:?}");
    let script = format!("ok='{}'\n{script}echo \"$ok\"\n", guest::PASSED);
    Ok(fs::write(payload.join("run"), script)?)
}

/// The daemon and the two test programs.
fn build() -> Result<Vec<PathBuf>> {
    let targets = "--bins --test lab --test vm --message-format json-render-diagnostics";
    let mut cargo = shell::cargo(&format!("build --workspace {targets}"));
    let messages = shell::output(cargo.stderr(Stdio::inherit()))?;
    let messages: Vec<Value> = messages.lines().flat_map(serde_json::from_str).collect();
    let find = |name: &str| {
        let built = messages.iter().filter(|message| message["target"]["name"] == name);
        let path = built.filter_map(|message| message["executable"].as_str()).next_back();
        path.map(PathBuf::from).with_context(|| format!("cargo did not build {name}"))
    };
    ["fairlead", "lab", "vm"].into_iter().map(find).collect()
}
