//! A backend's health check, from its options and rules and each server's settings.

mod http;
mod pool;
mod tcp;

use std::time::Duration;

use super::sections::Proxy;
use super::server::Settings;
use super::syntax::{self, Line};
use crate::import::among;
use crate::import::report::{Findings, Loss, Place, Report, lost};
use crate::writer;
use lb_core::model::{Check, CheckKind, Sni};

const KINDS: &str = "httpchk ssl-hello-chk tcp-check external-check ldap-check mysql-check \
    pgsql-check redis-check smtpchk spop-check";

/// What a proxy says of its servers' checks.
pub struct Rules {
    /// Of kind `Tcp` or `Http`, with no timing.
    check: Check,
    /// A `connect` rule that does not say `default` sets the servers' `check-ssl` aside.
    ssl: Option<bool>,
    /// A `connect` rule decides on the PROXY header too, unless it says `default`.
    header: Option<bool>,
    connect_timeout: Option<Duration>,
    read_timeout: Option<Duration>,
    /// The line that asks for a method other than GET, and that method.
    method: Option<(Place, String)>,
    pub found: Findings,
}

/// `timeout NAME`, or its form from before version 1.4. Zero is no limit.
pub fn timeout(proxy: &Proxy, name: &str, old: &str, report: &mut Report) -> Option<Duration> {
    let line =
        proxy.lines().rfind(|line| line.words[0] == old || line.starts_with(&["timeout", name]))?;
    let value = line.words.get(if line.words[0] == old { 1 } else { 2 });
    report
        .take(&line.place, syntax::time(value.map_or("", String::as_str)))
        .filter(|time| !time.is_zero())
}

impl Rules {
    pub fn read(proxy: &Proxy, report: &mut Report) -> Self {
        let mut rules = Self {
            check: writer::check(CheckKind::Tcp),
            ssl: None,
            header: None,
            connect_timeout: timeout(proxy, "connect", "contimeout", report),
            read_timeout: timeout(proxy, "check", "", report),
            method: None,
            found: Findings::default(),
        };
        let is_kind = |line: &&Line| line.words[0] == "option" && among(&line.words[1], KINDS);
        let Some(option) = proxy.lines().rfind(is_kind) else { return rules };
        if proxy.last(&["option", &option.words[1]]).is_none() {
            return rules;
        }
        for replaced in
            proxy.own.iter().filter(is_kind).filter(|line| line.words[1] != option.words[1])
        {
            let text = format!(
                "HAProxy ignores this check: `option {}` below replaces it",
                option.words[1]
            );
            rules.found.note(&replaced.place, text);
        }
        match option.words[1].as_str() {
            "httpchk" => rules.read_set(proxy, "httpchk", "http-check", report),
            "tcp-check" => rules.read_set(proxy, "tcp-check", "tcp-check", report),
            "ssl-hello-chk" => rules.read_ssl_hello(option),
            _ => rules.read_protocol(option),
        }
        rules
    }

    fn note(&mut self, line: &Line, what: &str, consequence: &str) {
        self.found.note(&line.place, lost(what, consequence));
    }

    fn leave_out(&mut self, line: &Line, what: &str, consequence: &str) {
        self.found.add(Loss::Setting, &line.place, lost(what, consequence));
    }

    /// The steps of one call of [`Self::for_server`].
    pub fn cost(&self) -> usize {
        let Check { path, send, expect, expect_body, host, expect_status, .. } = &self.check;
        let texts = [Some(path), Some(send), Some(expect), expect_body.as_ref(), host.as_ref()];
        100 + 20 * self.found.0.len()
            + expect_status.len()
            + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }

    /// A proxy's own option or rules set aside the rules under `defaults`.
    fn read_set(&mut self, proxy: &Proxy, option: &str, keyword: &str, report: &mut Report) {
        let belongs = |line: &&Line| match &line.words[..] {
            [first, name, ..] if first == "option" => name == option,
            [first, rule, ..] => first == keyword && !among(rule, "disable-on-404 send-state"),
            _ => false,
        };
        let own = proxy.own.iter().any(|line| belongs(&line));
        let lines = if own { &proxy.own } else { &*proxy.inherited };
        if option == "httpchk" {
            self.check.kind = CheckKind::Http;
            self.method = Some((proxy.place.clone(), "OPTIONS".into()));
        }
        let (mut sent, mut connected, mut status_given) = (false, false, false);
        let mut exchange = Vec::new();
        let rules = lines.iter().filter(belongs).filter(|line| line.words[0] != "option");
        for line in proxy.last(&["option", option]).into_iter().chain(rules) {
            match *line.parts().as_slice() {
                ["option", "httpchk", ref request @ ..] => self.read_request(line, request),
                ["option", ..] | [_, "comment", ..] => {}
                [_, "connect", ref rest @ ..] if !connected && !sent && exchange.is_empty() => {
                    connected = true;
                    self.read_connect(line, rest, report);
                }
                ["tcp-check", ..] => exchange.push(line),
                ["http-check", "send", ref rest @ ..] if !sent => {
                    sent = true;
                    self.read_send(line, rest);
                }
                ["http-check", "expect", ref rest @ ..] => {
                    // Its pattern is tried on every status.
                    let rate =
                        if rest.iter().any(|it| it.ends_with("rstatus")) { 2000 } else { 100 };
                    if !report.spend(&line.place, rate * rest.concat().len()) {
                        return;
                    }
                    self.read_expect(line, rest, &mut status_given);
                }
                _ => {
                    let consequence = "a check is one request, so it stops before this step";
                    self.leave_out(line, &line.words[..2].join(" "), consequence);
                    break;
                }
            }
        }
        self.read_exchange(&exchange);
        let inherits_request =
            !sent && !proxy.own.iter().any(|line| line.starts_with(&["option", option]));
        if let Some(line) =
            proxy.own.iter().find(belongs).filter(|_| inherits_request && option == "httpchk")
        {
            let text = "the check sends the request under `defaults`; with this rule, HAProxy 2.6 sent none and every check failed";
            self.found.note(&line.place, text);
        }
        if let Some(line) = proxy.last(&["http-check", "disable-on-404"]) {
            let consequence = "a 404 marks the backend down, which keeps its connections";
            self.note(line, "disable-on-404", consequence);
        }
        if let Some(line) = proxy.last(&["http-check", "send-state"]) {
            self.note(line, "send-state", "the check has no X-Haproxy-Server-State header");
        }
        let Some((place, method)) = self.method.take() else { return };
        if method != "GET" {
            let loss = if among(&method, "HEAD OPTIONS") { Loss::Harmless } else { Loss::Setting };
            self.found.add(
                loss,
                &place,
                format!("the check sends GET, where HAProxy sent {method}"),
            );
        }
        if self.check.host.is_none() {
            let text = "the check has a Host header, where HAProxy sent none; if the servers refuse it, set the check's `host`";
            self.found.note(&place, text);
        }
    }

    fn read_connect(&mut self, line: &Line, mut words: &[&str], report: &mut Report) {
        let asks_ssl = words.contains(&"ssl");
        self.ssl = (asks_ssl || !words.contains(&"default")).then_some(asks_ssl);
        let asks_header = words.contains(&"send-proxy");
        self.header = (asks_header || !words.contains(&"default")).then_some(asks_header);
        while let [word, rest @ ..] = words {
            words = rest;
            if among(word, "ssl default linger send-proxy") {
                continue;
            }
            let value = if *word == "via-socks4" { None } else { words.split_off_first() };
            match (*word, value.copied()) {
                ("port", Some(port)) => {
                    self.check.port = report.take(&line.place, syntax::port(port))
                }
                ("sni", Some(name)) => self.check.sni = Some(Sni::Name(name.into())),
                ("comment", _) | ("proto", Some("h1")) => {}
                ("alpn", Some(protocols)) if protocols.contains("http/1") => {}
                _ => self.leave_out(
                    line,
                    word,
                    "the check connects plainly to the server, and may fail",
                ),
            }
        }
    }

    pub fn uses_tls(&self, server: &Settings) -> bool {
        self.ssl.unwrap_or(server.check_ssl)
    }

    /// A server's `port` or `addr` keeps its `send-proxy` out of the check.
    pub fn sends_header(&self, server: &Settings) -> bool {
        let follows_traffic = server.check_port.is_none() && server.check_address.is_none();
        self.header.unwrap_or(
            server.header.in_checks || follows_traffic && server.header.version().is_some(),
        )
    }

    /// Its `ca_file` is the one that the server names, and may not exist.
    pub fn for_server(&self, server: &Settings) -> Check {
        if !server.check {
            return writer::check(CheckKind::None);
        }
        let ssl = self.uses_tls(server);
        let mut check = self.check.clone();
        check.kind = match check.kind {
            CheckKind::Http if ssl => CheckKind::Https,
            CheckKind::Tcp if ssl => CheckKind::Tls,
            kind => kind,
        };
        if ssl && check.send == tcp::SSL_HELLO {
            // The handshake says all that the hello would.
            (check.send, check.expect) = Default::default();
        }
        let name = server.check_sni.as_ref().map(|name| Sni::Name(name.to_string()));
        check.sni = check.sni.or(name).filter(|_| ssl);
        // HAProxy tests a certificate's name only if it is told one, and Fairlead always does.
        if ssl && !server.skip_verify && (check.sni.is_some() || server.verify_host.is_some()) {
            check.ca_file = server.ca_file.as_deref().map(Into::into);
            let name = server.verify_host.as_ref().filter(|_| check.ca_file.is_some());
            check.sni = check.sni.or(name.map(|name| Sni::Name(name.to_string())));
        }
        if let (CheckKind::Https, None, Some(Sni::Name(name))) =
            (check.kind, &check.host, &check.sni)
        {
            check.host = Some(name.clone());
        }
        check.port = check.port.or(server.check_port);
        if server.cannot_be_checked(ssl) {
            check = writer::check(CheckKind::Tcp);
        }
        let fit = |time: Duration| time.clamp(Duration::from_millis(10), Duration::from_secs(3600));
        let interval = server.inter.unwrap_or(Duration::from_secs(2));
        // `timeout check` starts once connected. Without it, the interval bounds the whole check.
        let timeout = self.read_timeout.map_or(interval, |read| {
            let connect = self.connect_timeout.map_or(interval, |connect| connect.min(interval));
            let only_connects = check.kind == CheckKind::Tcp && check.expect.is_empty();
            if only_connects { connect } else { connect + read }
        });
        Check {
            interval: fit(interval),
            down_interval: fit(server.downinter.unwrap_or(interval)),
            timeout: fit(timeout),
            rise: server.rise.unwrap_or(2),
            fall: server.fall.unwrap_or(3),
            ..check
        }
    }
}

/// The words of an `expect` rule from its match on. Those before it only change the log.
fn without_expect_options<'a, 'b>(mut words: &'a [&'b str]) -> &'a [&'b str] {
    let skipped =
        "min-recv comment ok-status error-status tout-status on-success on-error status-code";
    while words.len() > 2 && among(words[0], skipped) {
        words = &words[2..];
    }
    words
}
