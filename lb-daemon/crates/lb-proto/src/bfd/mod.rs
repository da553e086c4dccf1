//! BFD in asynchronous mode (RFC 5880).

pub mod machine;
pub mod packet;
#[cfg(test)]
mod tests;
