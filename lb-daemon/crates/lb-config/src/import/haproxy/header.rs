//! The PROXY header, which HAProxy sets for each server and Fairlead for a whole service.

use super::server::{Port, Server};
use crate::import::among;
use crate::import::report::{Findings, Loss, lost};
use crate::values::quote;
use crate::writer;
use lb_core::model::{Check, CheckKind, PortRange, SendProxy};

/// Each `no-` keyword takes back its own version only.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub v1: bool,
    pub v2: bool,
    /// `check-send-proxy`.
    pub in_checks: bool,
}

impl Header {
    pub fn version(self) -> Option<SendProxy> {
        self.v2.then_some(SendProxy::V2).or(self.v1.then_some(SendProxy::V1))
    }
}

/// These fields describe TLS that HAProxy ends, and a port where it does is left out anyway.
pub fn without_tls_fields(keyword: &str) -> String {
    format!(
        "`{keyword}` adds no TLS fields to the header; they were empty, since HAProxy ended no TLS on this port"
    )
}

/// For the options that add TLVs to a header of version 2.
pub fn without_fields(keyword: &str, list: &str) -> (Loss, String) {
    let is_of_tls = |field| among(field, "authority cert-cn cert-key cert-sig ssl ssl-cipher");
    if keyword == "proxy-v2-options" && list.split(',').all(is_of_tls) {
        return (Loss::Harmless, without_tls_fields(keyword));
    }
    (Loss::Setting, lost(keyword, "the header has only addresses and ports, and no TLV"))
}

/// The version that the servers share. A backup that differs is dropped.
pub fn agree(servers: &mut Vec<Server>, found: &mut Findings) -> Option<SendProxy> {
    let enabled = servers.iter().filter(|server| !server.settings.disabled);
    let first = enabled.min_by_key(|server| server.settings.backup)?;
    let version = first.settings.header.version();
    let cause = format!(
        "the PROXY header is the same for a whole service, and this server's differs from that of {}",
        quote(&first.name)
    );
    let differs =
        |it: &mut Server| !it.settings.disabled && it.settings.header.version() != version;
    for Server { place, settings, .. } in servers.extract_if(.., differs) {
        match settings.backup {
            true => found.add(Loss::Setting, &place, format!("this backup is not listed: {cause}")),
            false => found.add(Loss::Port, &place, &cause),
        }
    }
    version
}

/// Fairlead's check has the header exactly when it goes to a port whose traffic has it.
pub fn fit_check(
    check: &mut Check,
    had_header: bool,
    server: &Server,
    ports: PortRange,
    found: &mut Findings,
) {
    let has_traffic = check.port.is_none_or(|port| match server.port {
        Port::Fixed(own) => port == own,
        Port::Offset(offset) => {
            (i32::from(ports.first)..=ports.last.into()).contains(&(i32::from(port) - offset))
        }
    });
    let has_header = has_traffic && server.settings.header.version().is_some();
    if has_header && !had_header {
        let text = "the check sends the PROXY header, as the traffic to its port does; HAProxy's check sent none";
        found.note(&server.place, text);
    } else if had_header && !has_header {
        let Check { port, interval, down_interval, timeout, rise, fall, .. } = *check;
        let bare = Check {
            port,
            interval,
            down_interval,
            timeout,
            rise,
            fall,
            ..writer::check(CheckKind::Tcp)
        };
        let loss = if *check == bare { Loss::Harmless } else { Loss::Setting };
        let text = "a check sends the PROXY header only to a port whose traffic has it, so this one only connects";
        found.add(loss, &server.place, text);
        *check = bare;
    }
}
