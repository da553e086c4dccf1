//! Finds the server's name in the first bytes that a client sends.

mod http;
#[cfg(test)]
mod tests;
mod tls;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Search {
    /// In lower case, with no port and no final dot.
    Found(String),
    /// More bytes would not change that.
    Absent,
    Incomplete,
}

/// By the ClientHello's SNI, or else by the first request's Host.
pub fn find(start: &[u8]) -> Search {
    match start.first() {
        None => Search::Incomplete,
        Some(&tls::HANDSHAKE) => tls::find(start),
        Some(_) => http::find(start),
    }
}

impl Search {
    pub fn of_name(name: &[u8]) -> Self {
        match str::from_utf8(name.strip_suffix(b".").unwrap_or(name)) {
            Ok(name) if !name.is_empty() => Self::Found(name.to_ascii_lowercase()),
            _ => Self::Absent,
        }
    }
}
