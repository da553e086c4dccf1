//! The processors that Fairlead is built for, and building for one that is not this machine's.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::setup::{self, tool};
use crate::shell;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub const fn debian_name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As `uname -m`, rpm, QEMU and Rust have it.
    pub const fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// `None` for this machine's, which cargo builds without being told.
    fn rust_target(self) -> Option<String> {
        (self != Self::NATIVE).then(|| format!("{}-unknown-linux-gnu", self.machine()))
    }

    /// The name of `gcc` or `strip` for this processor's programs.
    pub fn tool(self, name: &str) -> String {
        if self == Self::NATIVE {
            name.to_owned()
        } else {
            format!("{}-linux-gnu-{name}", self.machine())
        }
    }

    pub fn target_dir(self) -> Result<PathBuf> {
        let mut dir = shell::target_dir()?;
        dir.extend(self.rust_target());
        Ok(dir)
    }

    /// Installs the cross compiler and its C library, if this is not the machine's processor.
    pub fn install_tools(self) -> Result<()> {
        let tools = match self {
            _ if self == Self::NATIVE => return Ok(()),
            Self::Amd64 => [
                tool("gcc-x86-64-linux-gnu", "x86_64-linux-gnu-gcc"),
                tool("libc6-dev-amd64-cross", "/usr/x86_64-linux-gnu/lib/libc.so"),
            ],
            Self::Arm64 => [
                tool("gcc-aarch64-linux-gnu", "aarch64-linux-gnu-gcc"),
                tool("libc6-dev-arm64-cross", "/usr/aarch64-linux-gnu/lib/libc.so"),
            ],
        };
        setup::install(&[&tools])
    }

    /// [`shell::cargo`], for this processor. If Rust's standard library for it is missing, cargo
    /// names the `rustup target add` that installs it.
    pub fn cargo(self, arguments: &str) -> Result<Command> {
        let mut cargo = shell::cargo(arguments);
        if let Some(target) = self.rust_target() {
            self.install_tools()?;
            let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
            if env::var_os(&linker).is_none() {
                cargo.env(linker, self.tool("gcc"));
            }
            cargo.args(["--target", &target]);
        }
        Ok(cargo)
    }
}
