//! ACLs on the name that a client asks for, by SNI or as the Host.

use super::sections::Proxy;
use crate::import::server_names::{Pattern, Shape};
use crate::values::quote;

/// The converters that take the port off a Host.
const STRIP_PORT: [&str; 6] = [
    ",host_only",
    ",field(1,:)",
    ",word(1,:)",
    ",regsub(:[0-9]+$,)",
    r",regsub(:\d+$,)",
    ",regsub(:.*$,)",
];
const OPTIONAL_PORT: [&str; 3] = ["(:[0-9]+)?$", r"(:\d+)?$", "(:[0-9]*)?$"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fetch {
    Sni,
    Host,
}

/// A name as a client sends it.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub fetch: Fetch,
    /// Empty for one that no pattern matches.
    pub host: &'a str,
    pub port: Option<u16>,
}

/// The port that must follow a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HostPort {
    Any,
    Exactly(Option<u16>),
}

#[derive(Clone, Debug)]
pub struct NameTest {
    pub fetch: Fetch,
    pub patterns: Vec<(Pattern, HostPort)>,
}

impl NameTest {
    pub fn matches(&self, name: Name<'_>) -> bool {
        let fits = |port: &HostPort| [HostPort::Any, HostPort::Exactly(name.port)].contains(port);
        name.fetch == self.fetch
            && self.patterns.iter().any(|(pattern, port)| fits(port) && pattern.matches(name.host))
    }

    /// The ports that its patterns name.
    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.patterns.iter().filter_map(|(_, port)| match port {
            HostPort::Exactly(port) => *port,
            HostPort::Any => None,
        })
    }
}

/// `None` for an ACL on something else. The error is what it decides by, for a message.
pub fn read(expression: &str, words: &[&str], proxy: &Proxy) -> Option<Result<NameTest, String>> {
    let (keyword, converters) =
        expression.split_at(expression.find(',').unwrap_or(expression.len()));
    let (fetch, method) = match keyword.to_ascii_lowercase().as_str() {
        "req.ssl_sni" | "req_ssl_sni" => (Fetch::Sni, "str"),
        "hdr(host)" | "req.hdr(host)" | "req.fhdr(host)" => (Fetch::Host, "str"),
        "hdr_end(host)" => (Fetch::Host, "end"),
        "hdr_dom(host)" => (Fetch::Host, "dom"),
        "hdr_reg(host)" => (Fetch::Host, "reg"),
        _ => return None,
    };
    if fetch == Fetch::Sni && proxy.mode() == "http" {
        return Some(Err(format!("{keyword} in HTTP mode")));
    }
    // After a converter, HAProxy forgets the method that the keyword stands for.
    let method = if converters.is_empty() { method } else { "str" };
    let patterns = patterns(fetch, method, converters, words);
    Some(
        patterns
            .map(|patterns| NameTest { fetch, patterns })
            .map_err(|how| format!("{keyword} {how}")),
    )
}

fn patterns<'a>(
    fetch: Fetch,
    mut method: &'a str,
    mut converters: &str,
    mut words: &[&'a str],
) -> Result<Vec<(Pattern, HostPort)>, String> {
    let (mut ignores_case, mut ignores_port) = (false, false);
    while !converters.is_empty() {
        let stripped = STRIP_PORT.iter().find_map(|it| converters.strip_prefix(it));
        ignores_port |= stripped.is_some();
        let rest = stripped.or(converters.strip_prefix(",lower"));
        converters =
            rest.ok_or_else(|| format!("with the converter {}", quote(&converters[1..])))?;
    }
    loop {
        match *words {
            ["-i", ..] => ignores_case = true,
            ["-m", given, ..] => (method, words) = (given, &words[1..]),
            ["--", ..] => break words = &words[1..],
            [flag, ..] if flag.starts_with('-') => return Err(flag.into()),
            _ => break,
        }
        words = &words[1..];
    }
    if !["str", "end", "dom", "reg"].contains(&method) || words.is_empty() {
        return Err(format!("-m {method}"));
    }
    let mut patterns = Vec::new();
    for word in words {
        let refuse = || format!("matching {}", quote(word));
        let (read, port) = pattern(method, word).ok_or_else(refuse)?;
        // Fairlead ignores case, and neither an SNI nor a stripped Host has a port.
        let has_case = !ignores_case && word.contains(char::is_uppercase);
        let has_port = matches!(port, HostPort::Exactly(Some(_)));
        if has_case || has_port && (ignores_port || fetch == Fetch::Sni) {
            return Err(refuse());
        }
        let port = if ignores_port { HostPort::Any } else { port };
        patterns.extend(read.into_iter().map(|pattern| (pattern, port)));
    }
    Ok(patterns)
}

fn pattern(method: &str, word: &str) -> Option<(Vec<Pattern>, HostPort)> {
    if method == "reg" {
        return match OPTIONAL_PORT.iter().find_map(|end| word.strip_suffix(end)) {
            Some(start) => Some((Pattern::from_regex(&format!("{start}$"))?, HostPort::Any)),
            None => Some((Pattern::from_regex(word)?, HostPort::Exactly(None))),
        };
    }
    let (text, port) = match word.split_once(':') {
        Some((text, port)) => (text, Some(port.parse().ok()?)),
        None => (word, None),
    };
    let pattern = match method {
        "str" => Pattern::new(Shape::Exact, text)?,
        "end" => Pattern::ending(text)?,
        // A colon ends a label here, and dots around the pattern do not count.
        _ if port.is_none() => {
            return Some((
                vec![Pattern::new(Shape::Labels, text.trim_matches('.'))?],
                HostPort::Any,
            ));
        }
        _ => Pattern::new(Shape::Labels, text.trim_matches('.'))?,
    };
    Some((vec![pattern], HostPort::Exactly(port)))
}
