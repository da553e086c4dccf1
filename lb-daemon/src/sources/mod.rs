//! Where services come from, besides the file: run-time changes, DNS names and Kubernetes.

pub mod disk;
pub mod known_names;
pub mod kubernetes;
pub mod overrides;
pub mod resolver;
pub mod state_file;
