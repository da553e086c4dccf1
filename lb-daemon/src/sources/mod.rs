//! Where services come from, besides the file: run-time changes and DNS names.

pub mod known_names;
pub mod overrides;
pub mod resolver;
