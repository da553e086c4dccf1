//! The `fairlead` binaries that one run compares.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use lb_tests::{Daemon, Host};

/// Ends the name of each contestant that runs the binary of `--against`.
const OTHER: &str = ", other build";

pub struct Build {
    pub path: PathBuf,
    is_other: bool,
}

/// Why a binary would not take a configuration, in its own words.
#[derive(Clone, Debug)]
pub struct Refused(pub String);

impl Refused {
    pub fn from_output(output: &str) -> Self {
        let error = output.lines().find(|line| line.starts_with("error"));
        Self(error.or(output.lines().last()).unwrap_or_default().to_owned())
    }
}

pub fn of_other_build(contestant: &str) -> String {
    format!("{contestant}{OTHER}")
}

impl Build {
    pub fn measured() -> Self {
        Self { path: lb_tests::binary(), is_other: false }
    }

    pub fn other(path: PathBuf) -> Self {
        Self { path, is_other: true }
    }

    pub fn name(&self, contestant: &str) -> String {
        if self.is_other { of_other_build(contestant) } else { contestant.to_owned() }
    }

    pub fn spawn(&self, host: &Host, config: &str) -> Daemon {
        Daemon::spawn(host, config, &self.path, &[])
    }
}

/// `None` while the daemon runs. Only exit status 1 is a refusal: a crash is an error.
pub fn refusal_at_start(daemon: &mut Daemon) -> Result<Option<Refused>> {
    let Some(status) = daemon.process.exit_status() else { return Ok(None) };
    ensure!(status.code() == Some(1), "the daemon ended with {status}:\n{}", daemon.log());
    Ok(Some(Refused::from_output(&daemon.log())))
}
