//! Parsers for single values. None of them guesses: what has two readings is refused.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use lb_core::diagnostic::{is_unprintable, nearest};
use lb_core::limits::{MAX_NAME_CHARS, MAX_SERVICE_BACKENDS};
use lb_core::model::{AddressRange, Choice, Forward, Location, PortRange};

#[derive(Debug)]
pub struct Problem {
    pub message: String,
    pub help: String,
}

impl Problem {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { message: message.into(), help: help.into() }
    }

    fn with(text: &str, fault: impl Display, help: impl Into<String>) -> Self {
        Self::new(format!("{} {fault}", quote(text)), help)
    }
}

impl From<Problem> for String {
    fn from(problem: Problem) -> Self {
        format!("{}: {}", problem.message, problem.help)
    }
}

pub fn quote(text: &str) -> String {
    let shown: String = text.chars().take(80).collect();
    format!("\"{shown}{}\"", if shown.len() < text.len() { "..." } else { "" })
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn number<T: TryFrom<i64> + PartialOrd + Display>(
    text: &str,
    range: RangeInclusive<T>,
) -> Result<T, Problem> {
    let help = || format!("use a whole number from {} to {}", range.start(), range.end());
    let whole = text.strip_suffix(".0").unwrap_or(text);
    let digits = whole.strip_prefix(['-', '+']).unwrap_or(whole);
    if !is_digits(digits) {
        return Err(Problem::with(text, "is not a whole number", help()));
    }
    if digits.len() > 1 && digits.starts_with('0') {
        return Err(Problem::with(text, "could be octal or decimal", "remove the leading zero"));
    }
    let value = whole.parse::<i64>().ok().and_then(|value| T::try_from(value).ok());
    value
        .filter(|value| range.contains(value))
        .ok_or_else(|| Problem::with(text, "is out of range", help()))
}

pub fn port(text: &str) -> Result<u16, Problem> {
    number(text, 1..=u16::MAX)
}

pub fn ports(text: &str) -> Result<PortRange, Problem> {
    let (first, last) =
        text.split_once('-').filter(|(first, _)| !first.is_empty()).unwrap_or((text, text));
    let range = PortRange { first: port(first.trim())?, last: port(last.trim())? };
    if range.first > range.last {
        return Err(Problem::with(
            text,
            "runs backwards",
            format!("write {}-{}", range.last, range.first),
        ));
    }
    Ok(range)
}

pub fn flag(text: &str) -> Result<bool, Problem> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(Problem::with(text, "is neither true nor false", "write `true` or `false`")),
    }
}

pub fn choice<T: Choice>(text: &str) -> Result<T, Problem> {
    let words = || T::ALL.iter().map(|choice| choice.word());
    T::ALL.iter().copied().find(|choice| choice.word().eq_ignore_ascii_case(text)).ok_or_else(
        || {
            let all = words().collect::<Vec<_>>().join(", ");
            let help = match nearest(text, words()) {
                _ if !text.is_ascii() => {
                    format!("it has letters that are not ASCII; retype one of {all}")
                }
                Some(word) => format!("did you mean `{word}`? The choices are {all}"),
                None => format!("use one of {all}"),
            };
            Problem::with(text, "is not one of the choices", help)
        },
    )
}

const UNITS: [(&[&str], u64); 5] = [
    (&["d", "day", "days"], 86_400_000),
    (&["h", "hr", "hour", "hours"], 3_600_000),
    (&["m", "min", "mins", "minute", "minutes"], 60_000),
    (&["s", "sec", "secs", "second", "seconds"], 1000),
    (&["ms", "msec"], 1),
];

/// Reads `500ms`, `1.5s` or `1h 30m`.
pub fn duration(text: &str, range: RangeInclusive<Duration>) -> Result<Duration, Problem> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    if !text.is_empty() && text != "0" && text.chars().all(is_numeric) {
        return Err(Problem::with(
            text,
            "has no unit",
            format!("write {text}s for seconds or {text}ms for milliseconds"),
        ));
    }
    let malformed =
        || Problem::with(text, "is not a duration", "write a number and a unit: ms, s, m, h or d");
    let mut milliseconds = 0.0;
    let mut rest = if text == "0" { "0s" } else { text };
    loop {
        let (amount, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or_else(malformed)?);
        let tail = tail.trim_start();
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
        let unit = unit.to_ascii_lowercase();
        let (_, scale) =
            UNITS.iter().find(|(names, _)| names.contains(&unit.as_str())).ok_or_else(malformed)?;
        milliseconds += amount.parse::<f64>().map_err(|_| malformed())? * *scale as f64;
        rest = tail.trim_start();
        if rest.is_empty() {
            break;
        }
    }
    let value = Duration::from_millis(milliseconds.round() as u64);
    if !range.contains(&value) {
        let help =
            format!("use {} to {}", show_duration(*range.start()), show_duration(*range.end()));
        return Err(Problem::with(text, "is out of range", help));
    }
    Ok(value)
}

/// In the largest unit, up to hours, that loses nothing.
pub fn show_duration(duration: Duration) -> String {
    let milliseconds = duration.as_millis() as u64;
    match UNITS[1..]
        .iter()
        .find(|(_, scale)| milliseconds >= *scale && milliseconds.is_multiple_of(*scale))
    {
        Some((names, scale)) => format!("{}{}", milliseconds / scale, names[0]),
        None => "0s".into(),
    }
}

pub fn address(text: &str) -> Result<IpAddr, Problem> {
    let address: IpAddr = text.parse().map_err(|_| {
        let help = if text.parse::<SocketAddr>().is_ok() {
            "leave the port out; a service has `port`"
        } else if text.parse::<IpNet>().is_ok() {
            "remove the prefix length"
        } else if text.contains([',', ' ']) {
            "write several addresses as a list: [first, second]"
        } else if text
            .split('.')
            .any(|part| is_digits(part) && part.len() > 1 && part.starts_with('0'))
        {
            "remove the leading zeros, which some programs read as octal"
        } else {
            "write an address such as 198.18.0.100 or \"2001:db8::100\""
        };
        Problem::with(text, "is not an IP address", help)
    })?;
    if address.to_canonical() != address {
        return Err(Problem::with(
            text,
            "is an IPv4 address in IPv6 form",
            format!("write {}", address.to_canonical()),
        ));
    }
    Ok(address)
}

/// The address of one other machine.
pub fn peer(text: &str) -> Result<IpAddr, Problem> {
    let address = address(text)?;
    let kind = match address {
        _ if address.is_unspecified() => "a wildcard",
        _ if address.is_multicast() => "a multicast address",
        IpAddr::V4(Ipv4Addr::BROADCAST) => "the broadcast address",
        _ => return Ok(address),
    };
    Err(Problem::with(text, format!("is {kind}"), "use the address of one host"))
}

/// An address that can be a VIP, a backend or a NAT source.
pub fn routable(text: &str) -> Result<IpAddr, Problem> {
    let address = peer(text)?;
    let kind = match address {
        _ if address.is_loopback() => "a loopback address",
        IpAddr::V6(address) if address.is_unicast_link_local() => "a link-local address",
        _ => return Ok(address),
    };
    Err(Problem::with(text, format!("is {kind}"), "use an address that other hosts can reach"))
}

fn with_prefix(text: &str, parser: fn(&str) -> Result<IpAddr, Problem>) -> Result<IpNet, Problem> {
    let Some((host, length)) = text.split_once('/') else { return parser(text).map(IpNet::from) };
    let host = parser(host)?;
    let network = length
        .parse()
        .ok()
        .filter(|_| is_digits(length))
        .and_then(|length| IpNet::new(host, length).ok());
    let help = format!("put a number up to {} after the slash", IpNet::from(host).max_prefix_len());
    network.ok_or_else(|| Problem::with(text, "has no valid prefix length", help))
}

/// A VIP, and the prefix length to add it with.
pub fn interface_address(text: &str) -> Result<IpNet, Problem> {
    let network = with_prefix(text, routable)?;
    if network.prefix_len() == 0 {
        return Err(Problem::with(
            text,
            "would put every address on the link",
            "use the subnet's prefix length",
        ));
    }
    Ok(network)
}

/// A network, or one address.
pub fn network(text: &str) -> Result<IpNet, Problem> {
    let network = with_prefix(text, address)?;
    if network != network.trunc() {
        let help = format!(
            "write {} for the network, or {} for the one address",
            network.trunc(),
            network.addr()
        );
        return Err(Problem::with(text, "could be a network or one address in it", help));
    }
    if network.addr().is_unspecified() && !text.contains('/') {
        return Err(Problem::with(
            text,
            "matches no host",
            format!("write {text}/0 for every address"),
        ));
    }
    Ok(network)
}

pub fn is_loopback(location: &Location) -> bool {
    match location {
        Location::Address(address) => address.is_loopback(),
        Location::Host(name) => name.trim_end_matches('.') == "localhost",
        Location::Subnet(_) => false,
    }
}

/// Only the proxy reaches a backend on loopback.
pub fn reachable(location: &Location, forward: Forward) -> Result<(), Problem> {
    if forward.is_proxied() || !is_loopback(location) {
        return Ok(());
    }
    let kind = if matches!(location, Location::Host(_)) { "name" } else { "address" };
    let help = "use an address that this host has on the network, or `forward: proxy`";
    Err(Problem::with(&show_location(location), format!("is a loopback {kind}"), help))
}

/// A name that clients send by SNI or as the Host, or `*.` and the end of such names.
pub fn server_name(text: &str) -> Result<String, Problem> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let domain = name.strip_prefix("*.").unwrap_or(&name);
    let help = match domain {
        _ if name.len() <= 253 && domain.split('.').all(is_label) => return Ok(name),
        "*" => "the service without `server_names` takes every other name".into(),
        _ if domain.contains('*') => "a star can only be the whole first label".into(),
        _ if domain.starts_with('.') => format!("write \"*{domain}\" for every name under it"),
        _ if domain.contains([':', '/']) => "write the name alone, with no port or scheme".into(),
        _ if domain.contains([',', ' ']) => "write several names as a list: [first, second]".into(),
        _ if !domain.is_ascii() => "write it as clients send it, in its xn-- form".into(),
        _ => "write a name such as api.lab.test or \"*.apps.lab.test\"".into(),
    };
    Err(Problem::with(text, "is not a server name", help))
}

/// A backend that packets can be forwarded to.
pub fn location(text: &str) -> Result<Location, Problem> {
    let location = location_or_loopback(text)?;
    reachable(&location, Forward::Nat).map(|()| location)
}

pub fn location_or_loopback(text: &str) -> Result<Location, Problem> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return if address.is_loopback() { Ok(address) } else { routable(text) }
            .map(Location::Address);
    }
    if text.contains('/') && !text.contains("://") {
        let subnet = network(text)?;
        if subnet.prefix_len() == subnet.max_prefix_len() {
            return routable(&subnet.addr().to_string()).map(Location::Address);
        }
        let bits = MAX_SERVICE_BACKENDS.ilog2() as u8;
        if subnet.max_prefix_len() - subnet.prefix_len() > bits {
            let help = format!("use a /{} or smaller", subnet.max_prefix_len() - bits);
            return Err(Problem::with(
                text,
                format!("has more than {MAX_SERVICE_BACKENDS} addresses"),
                help,
            ));
        }
        routable(&subnet.addr().to_string())?;
        return Ok(Location::Subnet(subnet));
    }
    let name = text.to_ascii_lowercase();
    let labels = || name.strip_suffix('.').unwrap_or(&name).split('.');
    if text.rsplit_once(':').is_some_and(|(host, port)| !host.contains(':') && is_digits(port)) {
        return Err(Problem::with(
            text,
            "has a port in it",
            "give the port apart: {address: HOST, port: PORT} or backend_port in the file, or --port",
        ));
    }
    // The C library would read 10.1 or 0x7f.1 as an address, and 198.18.0.11-13 is a range at best.
    let numeric = |label: &str| {
        label.starts_with("0x") || label.bytes().all(|b| b.is_ascii_digit() || b == b'-')
    };
    if text.contains(':')
        || labels().next_back().is_some_and(numeric)
        || labels().take(3).filter(|l| is_digits(l)).count() == 3 && labels().count() == 4
    {
        return routable(text).map(Location::Address);
    }
    let is_label = |label: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        (1..=63).contains(&label.len()) && label.bytes().all(allowed) && !label.starts_with('-')
    };
    if text.len() > 253 || !labels().all(is_label) {
        let help = "write one address, subnet or host name for each backend";
        return Err(Problem::with(text, "is not an address, a subnet or a host name", help));
    }
    Ok(Location::Host(name))
}

pub fn show_location(location: &Location) -> String {
    match location {
        Location::Address(address) => address.to_string(),
        Location::Subnet(subnet) => subnet.to_string(),
        Location::Host(name) => name.clone(),
    }
}

/// The name of a service or a backend.
pub fn name(text: &str) -> Result<String, Problem> {
    let (fault, help) = if text.is_empty() || text == "." || text == ".." {
        ("is not a name", "use a word such as api".into())
    } else if text.chars().count() > MAX_NAME_CHARS {
        ("is too long", format!("use at most {MAX_NAME_CHARS} characters"))
    } else if text.contains(is_unprintable) {
        ("has a control character in it", "remove it".into())
    } else if text.contains('@') {
        (
            "has an @ in it",
            "remove it: NAME@ADDRESS stands for one address of a subnet or host name".into(),
        )
    } else {
        return Ok(text.into());
    };
    Err(Problem::with(text, fault, help))
}

pub fn namespace(text: &str) -> Result<String, Problem> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let help = "write each whole name, in lower case; for all namespaces, remove the key";
    let problem = || Problem::new(format!("{} is not a namespace", quote(text)), help);
    ((1..=63).contains(&text.len()) && text.chars().all(is_allowed))
        .then(|| text.into())
        .ok_or_else(problem)
}

pub fn interface(text: &str) -> Result<String, Problem> {
    let forbidden =
        |c: char| c.is_whitespace() || is_unprintable(c) || matches!(c, '/' | ':' | ',');
    if text.is_empty() || text.len() > 15 || text.contains(forbidden) || text == "." || text == ".."
    {
        let help = "use a name that `ip link` shows, and write several as a list: [eth0, eth1]";
        return Err(Problem::with(text, "cannot be the name of an interface", help));
    }
    Ok(text.into())
}

pub fn listen_address(text: &str) -> Result<SocketAddr, Problem> {
    let address = text.parse::<SocketAddr>().ok().filter(|address| address.port() != 0);
    let help = "write 127.0.0.1:8404 for this host only, \"[::]:8404\" for every address, or `off`";
    address.ok_or_else(|| Problem::with(text, "is not an address and a port", help))
}

/// An address, a network, or `FIRST-LAST`.
pub fn address_range(text: &str) -> Result<AddressRange, Problem> {
    let range = match text.split_once('-') {
        Some((first, last)) => {
            let help = "write both addresses in full, as in 198.18.0.200-198.18.0.220";
            if last.trim().parse::<u16>().is_ok() {
                return Err(Problem::with(text, "does not end in an address", help));
            }
            AddressRange { first: address(first.trim())?, last: address(last.trim())? }
        }
        None => network(text)?.into(),
    };
    if range.first.is_ipv4() != range.last.is_ipv4() {
        return Err(Problem::with(text, "mixes IPv4 and IPv6", "give each family its own range"));
    } else if range.first > range.last {
        return Err(Problem::with(text, "runs backwards", "write the lower address first"));
    }
    routable(&range.first.to_string()).and(routable(&range.last.to_string())).map(|_| range)
}
