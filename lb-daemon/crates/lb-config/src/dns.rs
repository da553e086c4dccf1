//! Parsers for DNS names and endpoints.

use std::net::SocketAddr;

use crate::values::{self, Problem, quote};

/// An address, with port 53 unless another is given.
pub fn endpoint(text: &str) -> Result<SocketAddr, Problem> {
    let bare = text.parse().ok().map(|address| SocketAddr::new(address, 53));
    let found = bare.or(text.parse().ok()).filter(|found| found.port() != 0);
    let found = found.filter(|found| !found.ip().is_multicast()).ok_or_else(|| {
        let help = "write 198.18.0.2, 198.18.0.2:53 or \"[2001:db8::2]:53\"";
        Problem::new(format!("{} is not a host's address and port", quote(text)), help)
    })?;
    values::address(&found.ip().to_string()).map(|_| found)
}

pub(crate) fn upstream(text: &str) -> Result<SocketAddr, Problem> {
    let found = endpoint(text)?;
    values::peer(&found.ip().to_string()).map(|_| found)
}

/// In lower case, without the final dot.
pub fn domain(text: &str) -> Result<String, Problem> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        (1..=63).contains(&label.len()) && label.bytes().all(allowed) && !label.starts_with('-')
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        let help = "use letters, digits and hyphens: 63 at most between dots, and 253 in all";
        return Err(Problem::new(format!("{} is not a DNS name", quote(text)), help));
    }
    Ok(name.to_ascii_lowercase())
}

/// A name relative to `zone`; `@` is the zone itself.
pub fn record_name(text: &str, zone: &str) -> Result<String, Problem> {
    let name = text.to_ascii_lowercase();
    if name == "@" {
        return Ok(name);
    }
    let plain = name.strip_suffix('.').unwrap_or(&name);
    if plain == zone || plain.ends_with(&format!(".{zone}")) || plain != name {
        let relative = plain.strip_suffix(zone).map_or(plain, |rest| rest.trim_end_matches('.'));
        let relative = if relative.is_empty() { "@" } else { relative };
        let help = format!("names are relative to {zone}: write \"{relative}\"");
        return Err(Problem::new(format!("{} is a full name", quote(text)), help));
    }
    let concrete = match name.strip_prefix('*') {
        Some(rest) if rest.is_empty() || rest.starts_with('.') => format!("x{rest}"),
        _ => name.clone(),
    };
    match domain(&format!("{concrete}.{zone}")) {
        Ok(_) => Ok(name),
        Err(problem) => {
            Err(Problem::new(format!("{} is not a DNS name", quote(text)), problem.help))
        }
    }
}
