//! The `fairlead` binary. Nothing here is a public interface; `docs/architecture.md` maps the code.

mod admin;
mod advice;
mod cli;
mod config;
mod control;
mod controller;
mod daemon;
mod datapath;
mod diagnostic;
mod dns;
mod doctor;
mod draft;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod health;
mod import;
mod init;
mod known_names;
mod logging;
mod maglev;
mod model;
mod network;
mod overrides;
mod path_probe;
mod plan;
mod presence;
mod receiver;
mod resolver;
mod roster;
mod rotation;
mod status;
mod sync;
mod sys;
mod topology;
mod worker;

/// Runs the command line.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
