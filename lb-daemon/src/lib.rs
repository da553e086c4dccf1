//! The `fairlead` binary. Nothing here is a public interface; `docs/architecture.md` maps the code.

mod control;

mod model;

mod presence;

mod status;

/// Runs the command line.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::SUCCESS
}
