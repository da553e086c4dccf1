//! A service's `check`.

use std::path::PathBuf;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::reader::{Field, Files, Table};
use super::values::{self, Problem};
use lb_core::limits::MAX_FILE_BYTES;
use lb_core::model::{Check, CheckKind, Protocol, Service};

pub const KEYS: &[&str] = &[
    "type",
    "port",
    "path",
    "host",
    "expect_status",
    "expect_body",
    "verify",
    "ca_file",
    "interval",
    "down_interval",
    "timeout",
    "rise",
    "fall",
];

pub fn read(table: &Table<'_>) -> Check {
    let time = |key| table.duration(key, Duration::from_millis(10)..=Duration::from_secs(3600));
    let interval = time("interval").unwrap_or(Duration::from_secs(2));
    let mut expect_status: Vec<_> =
        table.items("expect_status").iter().filter_map(|item| item.parse(statuses)).collect();
    if expect_status.is_empty() {
        expect_status.push((200, 399));
    }
    Check {
        kind: table.choice("type").unwrap_or(CheckKind::Tcp),
        port: table.optional("port", values::port),
        path: table.parse("path", path).unwrap_or_else(|| "/".into()),
        host: table.parse("host", host),
        expect_status,
        expect_body: table.get("expect_body").and_then(|field| field.verbatim()).map(String::from),
        ca_file: read_ca_file(table),
        interval,
        down_interval: time("down_interval").unwrap_or(interval),
        timeout: time("timeout").unwrap_or(Duration::from_secs(5)),
        rise: table.number("rise", 1..=1000).unwrap_or(3),
        fall: table.number("fall", 1..=1000).unwrap_or(3),
    }
}

fn statuses(text: &str) -> Result<(u16, u16), Problem> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let status = |text: &str| values::number(text.trim(), 100..=599).ok();
    status(first).zip(status(last)).filter(|(first, last)| first <= last).ok_or_else(|| {
        let help = "write 200, a range such as 200-399, or a list such as [200, 401]";
        Problem::new(format!("{} is not an HTTP status", values::quote(text)), help)
    })
}

fn path(text: &str) -> Result<String, Problem> {
    if !text.starts_with('/')
        || text.len() > 2048
        || text.contains('#')
        || !text.bytes().all(|b| b.is_ascii_graphic())
    {
        let help =
            "start it with a slash, as in /readyz, and percent-encode spaces and other characters";
        return Err(Problem::new(format!("{} is not a URL path", values::quote(text)), help));
    }
    Ok(text.into())
}

fn host(text: &str) -> Result<String, Problem> {
    let authority = text.parse::<http::uri::Authority>().ok().filter(|_| !text.contains('@'));
    let name =
        authority.as_ref().map_or(text, |authority| authority.host().trim_matches(['[', ']']));
    if rustls::pki_types::ServerName::try_from(name).is_err() {
        return Err(Problem::new(
            format!("{} is not a host name", values::quote(text)),
            "write one such as api.lab.test",
        ));
    }
    Ok(if text.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{text}]") } else { text.into() })
}

fn read_ca_file(table: &Table<'_>) -> Option<PathBuf> {
    if table.flag("verify") != Some(true) {
        return None;
    }
    let field = table.get("ca_file")?;
    let path = field.path()?;
    if field.reader.files == Files::Read
        && let Err(cause) = super::load_ca(&path)
    {
        field.error(cause, "name a readable file of PEM certificates");
    }
    Some(path)
}

/// Reads the certificates that a check trusts.
pub fn load_ca(path: &std::path::Path) -> Result<rustls::RootCertStore, String> {
    let fault = |cause: &dyn std::fmt::Display| {
        format!("cannot use the CA file {}: {cause}", path.display())
    };
    let text =
        super::file::read_text(path, MAX_FILE_BYTES).map_err(|problem| fault(&problem.message))?;
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(text.as_bytes()).flatten());
    if roots.is_empty() { Err(fault(&"it holds no certificate")) } else { Ok(roots) }
}

/// Reports a check that cannot work for this service, or that ignores what it was given.
pub fn suits_service(service_table: &Table<'_>, service: &Service) {
    let table = service_table.table_or_empty("check", KEYS);
    let Service { name, check, ports, .. } = service;
    let error = |field: Field<'_>, fault: &str, help| {
        field.error(format!("service \"{name}\": {fault}"), help)
    };
    let typed = table.get("type").is_some();
    if typed && table.choice::<CheckKind>("type").is_none() {
        return;
    }

    let own_ports = !service.backends.is_empty()
        && service.backends.iter().all(|backend| backend.port.is_some());
    let has_port = table.get("port").is_some_and(|port| !port.is_off())
        || service.backend_port.is_some()
        || own_ports;
    if ports.first != ports.last && check.kind != CheckKind::None && !has_port {
        let help = "write `check: {port: PORT}` with a port that every backend answers on, or `check: {type: none}`";
        error(service_table.at("port"), "a port range must say which port to check", help);
    } else if service.protocol == Protocol::Udp && !typed && check.port.is_none() {
        let help = "write `check: {type: tcp, port: PORT}` with a TCP port of the backends, or `check: {type: none}`";
        error(service_table.at("protocol"), "a UDP service must name its check", help);
    }

    let speaks_tls = matches!(check.kind, CheckKind::Tls | CheckKind::Https);
    match (table.flag("verify"), table.get("ca_file")) {
        (Some(true), None) if speaks_tls => {
            error(table.at("verify"), "`verify` needs a CA", "add `ca_file`")
        }
        (None, Some(ca_file)) if speaks_tls && table.get("verify").is_none() => {
            error(
                ca_file,
                "`ca_file` is given but `verify` is not",
                "add `verify: true`, or `verify: false` to ignore it",
            );
        }
        _ => {}
    }

    let speaks_http = matches!(check.kind, CheckKind::Http | CheckKind::Https);
    let unused = [
        ("path", !speaks_http && check.path != "/"),
        ("expect_status", !speaks_http && check.expect_status != [(200, 399)]),
        ("expect_body", !speaks_http),
        ("host", !speaks_http && !speaks_tls),
        ("verify", !speaks_tls && table.flag("verify") == Some(true)),
    ];
    for (key, _) in unused.iter().filter(|(_, unused)| *unused) {
        let message = format!("service \"{name}\": a {} check does not use `{key}`", check.kind);
        let help = format!("set the check's `type` to http or https, or remove `{key}`");
        // A default that only some services' checks use is no fault.
        match table.get_own(key).filter(|_| service_table.get_own("check").is_some()) {
            Some(field) if typed => field.warn(message, help),
            Some(field) => field.error(message, help),
            None if !typed => {
                table.get(key).into_iter().for_each(|field| field.warn(&message, &help))
            }
            None => {}
        }
    }
}
