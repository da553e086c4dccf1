//! `cargo xtask lint`: every check that needs no test to run.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{ebpf, setup, shell};

pub fn run() -> Result<()> {
    setup::install(&[&[setup::tool("shellcheck", "shellcheck"), setup::tool("git", "git")]])?;
    shell::run(&mut shell::cargo("fmt --all --check"))?;
    dependencies()?;
    // `--all-targets` leaves out the lab's tests, which plain `cargo test` must not run.
    for targets in ["--all-targets", "--test lab --test vm"] {
        let clippy = format!("clippy --workspace --locked {targets} -- -D warnings");
        shell::run(&mut shell::cargo(&clippy))?;
    }
    ebpf::lint()?;
    page()?;
    shell::run(Command::new("shellcheck").current_dir(shell::workspace()).args(shell_scripts()?))
}

/// Licences, duplicates and sources, by `deny.toml`.
fn dependencies() -> Result<()> {
    let program = setup::cargo_deny()?;
    for manifest in ["Cargo.toml", "lb-ebpf/Cargo.toml"] {
        let mut deny = Command::new(&program);
        deny.current_dir(shell::workspace()).args(["--locked", "--manifest-path", manifest]);
        deny.args(["check", "--config", "deny.toml", "licenses", "bans", "sources"]);
        // lb-ebpf has few of the crates that the shared file excuses.
        let excuses = if manifest == "Cargo.toml" { "--deny" } else { "--allow" };
        deny.args([excuses, "unmatched-skip", excuses, "unnecessary-skip"]);
        shell::run(&mut deny)?;
    }
    Ok(())
}

/// The stats page's script: eslint, and TypeScript's check of its annotations.
fn page() -> Result<()> {
    setup::install(&[&[setup::tool("npm", "npm")]])?;
    for task in [&["ci", "--silent", "--no-audit", "--no-fund"][..], &["run", "lint"]] {
        let dir = shell::workspace().join("lb-daemon/src/admin/page");
        shell::run(Command::new("npm").current_dir(dir).args(task))?;
    }
    Ok(())
}

fn shell_scripts() -> Result<Vec<String>> {
    let files = Command::new("git").current_dir(shell::workspace()).arg("ls-files").output()?;
    ensure!(files.status.success(), "`git ls-files` failed: lint needs a git checkout");
    let is_script = |file: &&str| {
        let text = fs::read_to_string(shell::workspace().join(file)).unwrap_or_default();
        text.lines().next().is_some_and(|line| line.starts_with("#!") && line.ends_with("sh"))
    };
    Ok(String::from_utf8(files.stdout)?.lines().filter(is_script).map(str::to_owned).collect())
}
