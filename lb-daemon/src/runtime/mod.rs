//! Threads and the log, which every other layer may use.

pub mod logging;
pub mod worker;
