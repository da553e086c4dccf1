//! Every test that needs root, a module for each topic. `cargo xtask test [FILTER]` runs them.

mod harness;
