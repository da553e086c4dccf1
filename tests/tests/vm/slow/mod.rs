//! What takes too long to emulate for CI. `cargo xtask vm --slow` runs these, one at a time.

mod bonds;
mod cards;
mod services;
