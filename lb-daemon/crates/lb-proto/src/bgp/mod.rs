//! BGP-4 (RFC 4271), for a speaker that only advertises.

pub mod machine;
pub mod packet;
#[cfg(test)]
mod tests;
