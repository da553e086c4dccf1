//! libFuzzer's way into the targets.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
use std::sync::LazyLock;

#[cfg(fuzzing)]
static TARGET: LazyLock<&lb_fuzz::Target> = LazyLock::new(lb_fuzz::prepare);

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |bytes: &[u8]| {
    (TARGET.run)(bytes);
});

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("run `cargo xtask fuzz`")
}
