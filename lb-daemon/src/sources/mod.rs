//! Where services come from, besides the file: run-time changes and DNS names.

pub mod disk;
pub mod known_names;
pub mod overrides;
pub mod resolver;
pub mod state_file;
