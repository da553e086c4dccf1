//! The `fairlead` binary. Nothing here is a public interface; `docs/architecture.md` maps the code.

mod admin;

mod cli;

mod config;

mod control;

mod daemon;

mod diagnostic;

mod dns;

mod doctor;

mod health;

mod logging;

mod model;

mod overrides;

mod presence;

mod receiver;

mod resolver;

mod status;

mod sync;

mod worker;

/// Runs the command line.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
