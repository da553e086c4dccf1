//! Flow sync between balancers.

pub mod auth;
pub mod merge;
pub mod outbox;
pub mod packet;
#[cfg(test)]
mod tests;
