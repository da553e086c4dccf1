//! A target for each parser. The tests here feed them seeded damage, and `cargo xtask fuzz` runs
//! them under libFuzzer. A release has none of this.

mod config;
mod import;
#[cfg(test)]
mod tests;

use crate::admin;
use crate::dns;
use crate::doctor;
use crate::ha;
use crate::health;
use crate::sources::known_names;
use crate::sources::overrides;
use crate::sync;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was accepted, and panics if a promise was broken.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are accepted.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: &[Target] = &[
    config::CONFIG,
    config::VALUES,
    import::HAPROXY,
    import::KEEPALIVED,
    import::ROUTED_LB,
    import::INSTALL_CONFIG,
    overrides::fuzz::OVERRIDES,
    known_names::FUZZ,
    admin::fuzz::REQUEST,
    health::fuzz::CHECK_REPLY,
    ha::VRRP,
    ha::BFD,
    ha::BGP,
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
