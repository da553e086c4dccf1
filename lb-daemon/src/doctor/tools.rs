//! Runs `ethtool` and `nft`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;

pub fn run(program: &str, arguments: &[&str]) -> Result<String, String> {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| OsString::from("/usr/bin"));
    path.push(":/usr/sbin:/sbin");
    let output = Command::new(program)
        .args(arguments)
        .env("PATH", path)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output();
    let output = output.map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!("{program} is not installed"),
        _ => format!("cannot run {program}: {error}"),
    })?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr)
            .lines()
            .next()
            .unwrap_or("it failed")
            .into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub fn json<T: DeserializeOwned>(program: &str, arguments: &[&str]) -> Result<T, String> {
    serde_json::from_str(&run(program, arguments)?)
        .map_err(|error| format!("cannot read {program}'s output: {error}"))
}
