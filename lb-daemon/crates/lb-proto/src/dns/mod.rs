//! DNS (RFC 1034 and 1035), for an authoritative server that also forwards.

pub mod machine;
pub mod packet;
pub mod resolv_conf;
#[cfg(test)]
mod tests;
pub mod zone;
