//! Prepares a backend for the direct modes.

use crate::model::Config;

pub fn up(_config: &Config, _interface: Option<&str>) -> anyhow::Result<String> {
    anyhow::bail!("this build has no receiver yet")
}

pub fn down(_config: Option<&Config>, _interface: Option<&str>) -> anyhow::Result<String> {
    anyhow::bail!("this build has no receiver yet")
}
