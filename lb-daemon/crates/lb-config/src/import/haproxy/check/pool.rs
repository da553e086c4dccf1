//! A service has one check, where HAProxy has one for each server.

use std::time::Duration;

use crate::import::haproxy::backend::{Backend, commonest};
use crate::import::haproxy::server::{Port, Server};
use crate::import::haproxy::syntax::Host;
use crate::import::haproxy::{File, header};
use crate::import::report::{Findings, Loss, lost};
use crate::writer;
use lb_core::model::{Check, CheckKind, PortRange, Sni};

impl Backend<'_> {
    pub fn check(
        &self,
        servers: &[&Server],
        ports: PortRange,
        file: &File<'_>,
        found: &mut Findings,
    ) -> Check {
        let (mut checked, mut checks, mut unchecked) = (Vec::new(), Vec::new(), Vec::new());
        let mut told = Vec::new();
        for &server in servers {
            let (owner, probed, mut check) = self
                .tracked(server, file)
                .unwrap_or_else(|| (self, server, self.rules.for_server(&server.settings)));
            if check.kind == CheckKind::None {
                unchecked.push(server);
                continue;
            }
            let had_header = owner.rules.sends_header(&probed.settings);
            header::fit_check(&mut check, had_header, server, ports, found);
            if !told.contains(&&owner.proxy.name) {
                told.push(&owner.proxy.name);
                found.extend(&owner.rules.found);
            }
            if server.settings.fastinter.is_some_and(|fast| fast != check.interval) {
                let consequence = "a change of state takes `interval` for each check";
                found.note(&server.place, lost("fastinter", consequence));
            }
            checked.push(server);
            checks.push(check);
        }
        let is_usual = |(server, check): (&&Server, &Check)| match server.port {
            _ if check.port.is_none() => true,
            Port::Fixed(port) => check.port == Some(port),
            Port::Offset(offset) => offset == 0 && check.port == ports.single(),
        };
        if checked.iter().zip(&checks).all(is_usual) {
            checks.iter_mut().for_each(|check| check.port = None);
        }
        let asks_alike = checks.windows(2).all(|pair| question(&pair[0]) == question(&pair[1]));
        let loss = if asks_alike { Loss::Harmless } else { Loss::Setting };
        let mut checks = checks.into_iter();
        let chosen = commonest(&checked, |_| checks.next(), "the check", loss, found).flatten();
        let mut check = chosen.unwrap_or_else(|| writer::check(CheckKind::None));

        for server in unchecked {
            if server.settings.track.is_some() {
                let text = lost("track", "it names no checked server at this address");
                found.add(Loss::Setting, &server.place, text);
            } else if check.kind != CheckKind::None {
                // A server that takes connections passes a bare connect.
                let is_bare = question(&check) == question(&writer::check(CheckKind::Tcp));
                let loss = if is_bare { Loss::Harmless } else { Loss::Setting };
                let text = "this server had no check, and now has the same one as the others";
                found.add(loss, &server.place, text);
            }
        }
        check.ca_file = check.ca_file.filter(|path| file.can_load_ca(path));
        for server in checked.iter().filter(|_| check.ca_file.is_none()) {
            let settings = &server.settings;
            if self.rules.uses_tls(settings) && !settings.skip_verify && settings.ca_file.is_some()
            {
                let consequence =
                    "any certificate passes; set the check's `verify`, `ca_file` and `sni`";
                found.note(&server.place, lost("ca-file", consequence));
            }
        }
        // Before it had `check-sni-auto`, HAProxy sent a server name only when told to.
        let has_name =
            check.host.is_some() || servers.iter().any(|it| matches!(it.host, Host::Name(_)));
        let makes_handshake = checked.iter().any(|server| self.rules.uses_tls(&server.settings));
        if has_name && makes_handshake && matches!(check.kind, CheckKind::Tls | CheckKind::Https) {
            let is_automatic = check.host.is_some() && check.sni.is_none();
            match checked[0].settings.check_sni_auto.filter(|_| is_automatic) {
                Some(true) => return check,
                None if is_automatic => {
                    let text = "the check sends no SNI; recent HAProxy sends the Host header as one, so remove `sni: off` if the servers need it";
                    found.note(&self.proxy.place, text);
                }
                _ => {}
            }
            check.sni.get_or_insert(Sni::Off);
        }
        check
    }

    /// The server that this one tracks, between its backend and its check.
    fn tracked<'a>(
        &self,
        server: &Server,
        file: &'a File<'a>,
    ) -> Option<(&'a Backend<'a>, &'a Server, Check)> {
        let target = server.settings.track.as_deref()?;
        let (backend, name) = target.split_once('/').unwrap_or((&self.proxy.name, target));
        let (backend, other) =
            file.server(backend, name).filter(|(_, it)| it.host == server.host)?;
        let settings = &other.settings;
        if settings.cannot_be_checked(backend.rules.uses_tls(settings)) {
            return None;
        }
        let check = backend.rules.for_server(settings);
        let port = if let Port::Fixed(port) = other.port { Some(port) } else { None };
        Some((backend, other, Check { port: check.port.or(port), ..check }))
    }
}

/// What a check asks, without how often.
fn question(check: &Check) -> Check {
    let (interval, down_interval, timeout) = (Duration::ZERO, Duration::ZERO, Duration::ZERO);
    Check { interval, down_interval, timeout, rise: 0, fall: 0, ..check.clone() }
}
