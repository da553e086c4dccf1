//! Starts the daemon, and runs it until a signal ends it.

use std::path::PathBuf;

pub struct Options {
    pub config: PathBuf,
    pub socket: PathBuf,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
}

pub fn run(_options: Options) -> anyhow::Result<()> {
    anyhow::bail!("this build cannot forward yet")
}
