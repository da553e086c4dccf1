//! A target for each parser. The tests here feed them seeded damage, and `cargo xtask fuzz` runs
//! them under libFuzzer. A release has none of this.

#[cfg(test)]
mod tests;

use crate::{admin, config, dns, doctor, health, import, known_names, overrides, presence, sync};

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was accepted, and panics if a promise was broken.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are accepted.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: &[Target] = &[
    config::fuzz::CONFIG,
    config::fuzz::VALUES,
    import::fuzz::HAPROXY,
    import::fuzz::KEEPALIVED,
    import::fuzz::ROUTED_LB,
    import::fuzz::INSTALL_CONFIG,
    overrides::fuzz::OVERRIDES,
    known_names::FUZZ,
    admin::fuzz::REQUEST,
    health::fuzz::CHECK_REPLY,
    presence::VRRP,
    presence::BFD,
    presence::BGP,
    sync::fuzz::RECORDS,
    sync::fuzz::FRAMES,
    dns::fuzz::QUERY,
    dns::fuzz::UPSTREAM,
    dns::fuzz::RESOLV_CONF,
    doctor::fuzz::RULESET,
    doctor::fuzz::NEIGHBOUR,
];

pub fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().into()).collect()
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

/// The target that `FAIRLEAD_FUZZ` names, once its seeds are in the current directory. With no
/// such target, it lists them all and exits.
#[cfg(fuzzing)]
pub fn prepare() -> &'static Target {
    let name = std::env::var("FAIRLEAD_FUZZ").unwrap_or_default();
    let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        std::process::exit(0);
    };
    for (number, seed) in (target.seeds)().iter().enumerate() {
        std::fs::write(format!("seed-{number}"), seed).unwrap();
    }
    target
}
