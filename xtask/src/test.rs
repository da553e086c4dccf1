//! `cargo xtask test`: the plain tests as the user, then the lab's as root.

use std::env;

use anyhow::Result;

use crate::{setup, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// More arguments for the lab's test harness, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::install(&[setup::LAB, setup::PEERS, setup::TESTS])?;
    let kubernetes = match setup::kubernetes() {
        Err(error) if env::var_os("CI").is_some() => return Err(error),
        outcome => outcome,
    };

    shell::run(&mut shell::cargo("build --workspace --bins --tests"))?;
    shell::run(shell::cargo("test --workspace --quiet").args(&options.filter))?;

    let binary = shell::target_dir()?.join("debug/fairlead");
    let mut variables = vec![("FAIRLEAD_BIN", binary.as_path())];
    variables.extend(kubernetes.iter().map(|dir| ("FAIRLEAD_KUBERNETES", dir.as_path())));
    let runner = serde_json::to_string(&shell::root_prefix(&variables)?)?;
    let mut lab = shell::cargo("test --workspace --test lab --config");
    lab.arg(format!("target.'cfg(all())'.runner = {runner}")).arg("--").args(&options.filter);
    if !options.harness.iter().any(|word| word.starts_with("--test-threads")) {
        // The tests mostly wait, so even a small machine runs several.
        lab.arg("--test-threads=4");
    }
    if kubernetes.is_err() {
        lab.args(["--skip", "kubernetes::"]);
    }
    let outcome = shell::run(lab.args(&options.harness));
    if let Err(why) = kubernetes {
        eprintln!("Left out the test with real Kubernetes: {why:#}");
    }
    outcome
}
