//! Writes the frames that leave, and sends them.

pub mod direct;
pub mod generate;
pub mod link;
pub mod proxy_header;
