//! libFuzzer's way into `lb_daemon::fuzz`, which holds the targets.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
static TARGET: std::sync::LazyLock<&lb_daemon::fuzz::Target> =
    std::sync::LazyLock::new(lb_daemon::fuzz::prepare);

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: _ = TARGET.name, |bytes: &[u8]| _ = (TARGET.run)(bytes));

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("run `cargo xtask fuzz`")
}
