//! The `fairlead` binary. Nothing here is a public interface; `docs/architecture.md` maps the code.

mod admin;
mod cli;
mod command;
mod controller;
mod daemon;
mod dns;
mod doctor;
#[cfg(feature = "fuzz-api")]
#[doc(hidden)]
pub mod fuzz_api;
mod ha;
mod health;
mod netlink;
mod proxy;
mod receiver;
mod runtime;
mod sources;
mod sync;

/// Runs the command line.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
