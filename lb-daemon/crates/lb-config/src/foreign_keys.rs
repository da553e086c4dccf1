//! Keys that people bring from other balancers' files.

/// The key that has the same meaning here.
pub fn synonym(key: &str) -> Option<&'static str> {
    match key {
        "proxy_protocol" => Some("send_proxy"),
        "sni" => Some("server_names"),
        _ => None,
    }
}

/// For a key that has no counterpart.
pub fn advice(key: &str) -> Option<&'static str> {
    matches!(key, "accept_proxy" | "accept-proxy")
        .then_some("remove it, as Fairlead reads no PROXY header from clients")
}
