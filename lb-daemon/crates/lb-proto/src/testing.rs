//! What the protocols' tests share.

use std::net::IpAddr;

use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        cases: 512,
        ..Config::default()
    }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}
