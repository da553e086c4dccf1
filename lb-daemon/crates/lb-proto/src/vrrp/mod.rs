//! VRRP, versions 2 (RFC 3768) and 3 (RFC 9568).

pub mod machine;
pub mod packet;
#[cfg(test)]
mod tests;
