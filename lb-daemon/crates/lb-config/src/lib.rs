//! Configuration files: parsing, linting and writing ours, and importing those of other tools.

mod config;
pub mod import;
pub mod init;
pub mod lint;
pub mod writer;

pub use config::*;
