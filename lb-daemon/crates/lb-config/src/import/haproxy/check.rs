//! A backend's health check, from its options and rules and each server's settings.

use std::path::Path;
use std::time::Duration;

use super::keywords::lost;
use super::sections::Proxy;
use super::server::Settings;
use super::syntax::{self, Line};
use crate::import::among;
use crate::import::report::{Place, Report};
use crate::values;
use crate::writer;
use lb_core::model::{Check, CheckKind};

const KINDS: &str = "httpchk ssl-hello-chk tcp-check external-check ldap-check mysql-check \
    pgsql-check redis-check smtpchk spop-check";

/// What a proxy says of its servers' checks.
pub struct Rules {
    /// Of kind `Tcp`, `Tls` or `Http`, with no timing.
    check: Check,
    /// A `connect` rule that does not say `default` sets the servers' `check-ssl` aside.
    ssl: Option<bool>,
    connect_timeout: Option<Duration>,
    read_timeout: Option<Duration>,
    /// The line that asks for a method other than GET, and that method.
    method: Option<(Place, String)>,
    pub notes: Vec<(Place, String)>,
}

/// `timeout NAME`, or its form from before version 1.4. Zero is no limit.
pub fn timeout(proxy: &Proxy, name: &str, old: &str, report: &mut Report) -> Option<Duration> {
    let line = proxy
        .lines()
        .rfind(|line| line.words[0] == old || line.parts().starts_with(&["timeout", name]))?;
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
            connect_timeout: timeout(proxy, "connect", "contimeout", report),
            read_timeout: timeout(proxy, "check", "", report),
            method: None,
            notes: Vec::new(),
        };
        let is_kind = |line: &&Line| line.words[0] == "option" && among(&line.words[1], KINDS);
        let Some(option) = proxy.lines().rfind(is_kind) else { return rules };
        for replaced in
            proxy.own.iter().filter(is_kind).filter(|line| line.words[1] != option.words[1])
        {
            let text = format!(
                "HAProxy ignores this check: `option {}` below replaces it",
                option.words[1]
            );
            rules.notes.push((replaced.place.clone(), text));
        }
        match option.words[1].as_str() {
            "httpchk" => rules.read_set(proxy, "httpchk", "http-check", report),
            "tcp-check" => rules.read_set(proxy, "tcp-check", "tcp-check", report),
            "ssl-hello-chk" => {
                rules.check.kind = CheckKind::Tls;
                let text = "`option ssl-hello-chk` passed on any TLS answer, even an alert; `type: tls` needs a handshake";
                rules.notes.push((option.place.clone(), text.into()));
            }
            other => rules.lose(option, &format!("option {other}"), "the check only connects"),
        }
        rules
    }

    fn lose(&mut self, line: &Line, what: &str, consequence: &str) {
        self.notes.push((line.place.clone(), lost(what, consequence)));
    }

    /// A proxy's own option or rules set aside the rules under `defaults`.
    fn read_set(&mut self, proxy: &Proxy, option: &str, keyword: &str, report: &mut Report) {
        let belongs = |line: &&Line| match *line.parts().as_slice() {
            ["option", name, ..] => name == option,
            [_, "disable-on-404" | "send-state", ..] => false,
            _ => line.words[0] == keyword,
        };
        let own = proxy.own.iter().any(|line| belongs(&line));
        let lines = if own { &proxy.own } else { &*proxy.inherited };
        if option == "httpchk" {
            self.check.kind = CheckKind::Http;
            self.method = Some((proxy.place.clone(), "OPTIONS".into()));
        }
        let (mut sent, mut connected, mut status_given) = (false, false, false);
        let rules = lines.iter().filter(belongs).filter(|line| line.words[0] != "option");
        for line in proxy.last(&["option", option]).into_iter().chain(rules) {
            match *line.parts().as_slice() {
                ["option", "httpchk", ref request @ ..] => self.read_request(line, request),
                ["option", ..] | [_, "comment", ..] => {}
                [_, "connect", ref rest @ ..] if !connected && !sent => {
                    connected = true;
                    self.read_connect(line, rest, report);
                }
                ["http-check", "send", ref rest @ ..] if !sent => {
                    sent = true;
                    self.read_send(line, rest);
                }
                ["http-check", "expect", ref rest @ ..] => {
                    self.read_expect(line, rest, &mut status_given)
                }
                [_, "connect", ..] | ["http-check", "send", ..] => {
                    self.lose(
                        line,
                        keyword,
                        "a check is one request, so it stops before this step",
                    );
                    break;
                }
                _ => self.lose(line, &line.parts()[..2].join(" "), "the check goes on without it"),
            }
        }
        let inherits_request =
            !sent && !proxy.own.iter().any(|line| line.parts().starts_with(&["option", option]));
        if let Some(line) =
            proxy.own.iter().find(belongs).filter(|_| inherits_request && option == "httpchk")
        {
            let text = "the check sends the request under `defaults`; with this rule, HAProxy 2.6 sent none and every check failed";
            self.notes.push((line.place.clone(), text.into()));
        }
        if let Some(line) = proxy.last(&["http-check", "disable-on-404"]) {
            self.lose(
                line,
                "disable-on-404",
                "a 404 marks the backend down, which keeps its connections",
            );
        }
        if let Some(line) = proxy.last(&["http-check", "send-state"]) {
            self.lose(line, "send-state", "the check has no X-Haproxy-Server-State header");
        }
        if let Some((place, method)) = self.method.take().filter(|(_, method)| method != "GET") {
            self.notes.push((place, format!("the check sends GET, where HAProxy sent {method}")));
        }
    }

    fn read_request(&mut self, line: &Line, request: &[&str]) {
        let (method, uri) = match *request {
            [] => ("OPTIONS", "/"),
            [uri] => ("OPTIONS", uri),
            [method, uri, ..] => (method, uri),
        };
        self.method = Some((line.place.clone(), method.into()));
        self.set_uri(uri);
        // Old files put headers after the version; from 3.1 the host may follow it.
        let version = request.get(2).copied().unwrap_or_default();
        for header in version.lines().skip(1).filter(|header| !header.is_empty()) {
            let (name, value) = header.split_once(':').unwrap_or((header, ""));
            self.set_header(line, name, value);
        }
        if let Some(host) = request.get(3) {
            self.set_header(line, "host", host);
        }
    }

    fn set_uri(&mut self, uri: &str) {
        let absolute = uri.strip_prefix("http://").or(uri.strip_prefix("https://"));
        let (host, path) =
            absolute.map_or(("", uri), |rest| rest.split_at(rest.find('/').unwrap_or(rest.len())));
        self.check.path = if path.is_empty() || path == "*" { "/".into() } else { path.into() };
        self.check.host = self.check.host.take().or((!host.is_empty()).then(|| host.into()));
    }

    fn set_header(&mut self, line: &Line, name: &str, value: &str) {
        if name.eq_ignore_ascii_case("host") && !value.contains('%') && !value.trim().is_empty() {
            self.check.host = Some(value.trim().into());
        } else {
            let text = format!("the check is sent without its {} header", values::quote(name));
            self.notes.push((line.place.clone(), text));
        }
    }

    fn read_connect(&mut self, line: &Line, mut words: &[&str], report: &mut Report) {
        let asks_ssl = words.contains(&"ssl");
        self.ssl = (asks_ssl || !words.contains(&"default")).then_some(asks_ssl);
        while let [word, rest @ ..] = words {
            words = rest;
            if among(word, "ssl default linger") {
                continue;
            }
            let value =
                if among(word, "send-proxy via-socks4") { None } else { words.split_off_first() };
            match (*word, value) {
                ("port", Some(port)) => {
                    self.check.port = report.take(&line.place, syntax::port(port))
                }
                ("sni", Some(name)) => self.check.host = Some(name.to_string()),
                ("comment" | "alpn", _) => {}
                _ => self.lose(line, word, "the check connects directly to the server"),
            }
        }
    }

    fn read_send(&mut self, line: &Line, mut words: &[&str]) {
        while let [word, value, rest @ ..] = words {
            words = rest;
            match *word {
                "meth" => self.method = Some((line.place.clone(), value.to_string())),
                "uri" => self.set_uri(value),
                "hdr" => self.set_header(line, value, words.split_off_first().unwrap_or(&"")),
                "ver" | "comment" => {}
                _ => self.lose(line, word, "the check is sent without it"),
            }
        }
    }

    fn read_expect(&mut self, line: &Line, mut words: &[&str], status_given: &mut bool) {
        let skipped =
            "min-recv comment ok-status error-status tout-status on-success on-error status-code";
        while words.len() > 2 && among(words[0], skipped) {
            words = &words[2..];
        }
        let negated = words.first().is_some_and(|word| word.starts_with('!'));
        let words = words.strip_prefix(&["!"]).unwrap_or(words);
        let (kind, pattern) = match *words {
            [kind, pattern, ..] => (kind.trim_start_matches('!'), pattern),
            _ => ("", ""),
        };
        let is_literal = kind == "string"
            || kind == "rstring" && !pattern.contains(|c| "^$.*+?()[]{}|\\".contains(c));
        if is_literal && !negated && self.check.expect_body.is_none() && !pattern.trim().is_empty()
        {
            self.check.expect_body = Some(pattern.into());
            // With any rule of its own, HAProxy no longer looks at the status.
            if !*status_given {
                self.check.expect_status = vec![(200, 599)];
            }
            return;
        }
        let earlier = std::mem::take(&mut self.check.expect_status);
        let was_met =
            |status| !*status_given || earlier.iter().any(|(a, b)| (*a..=*b).contains(&status));
        let judged: Option<Vec<_>> = (200..600)
            .map(|status| {
                Some((status, status_matches(kind, pattern, status)? != negated && was_met(status)))
            })
            .collect();
        for (status, _) in judged.into_iter().flatten().filter(|(_, passes)| *passes) {
            match self.check.expect_status.last_mut() {
                Some((_, last)) if *last + 1 == status => *last = status,
                _ => self.check.expect_status.push((status, status)),
            }
        }
        if self.check.expect_status.is_empty() {
            self.check.expect_status = earlier;
            self.lose(
                line,
                "http-check expect",
                "only `expect_status` and a plain `expect_body` are tested",
            );
        } else {
            *status_given = true;
        }
    }

    pub fn for_server(&self, server: &Settings) -> Check {
        if !server.check {
            return writer::check(CheckKind::None);
        }
        let ssl = self.ssl.unwrap_or(server.check_ssl);
        let kind = match self.check.kind {
            CheckKind::Http if ssl => CheckKind::Https,
            CheckKind::Tcp if ssl => CheckKind::Tls,
            kind => kind,
        };
        let fit = |time: Duration| time.clamp(Duration::from_millis(10), Duration::from_secs(3600));
        let interval = server.inter.unwrap_or(Duration::from_secs(2));
        // `timeout check` starts once connected. Without it, the interval bounds the whole check.
        let timeout = self.read_timeout.map_or(interval, |read| {
            let connect = self.connect_timeout.map_or(interval, |connect| connect.min(interval));
            if kind == CheckKind::Tcp { connect } else { connect + read }
        });
        let host = self.check.host.clone().or(server.check_name.clone().filter(|_| ssl));
        // HAProxy tests a certificate's name only if it is told one, and Fairlead always does.
        let verifies = ssl && !server.skip_verify && server.check_name.is_some();
        let ca_file = server.ca_file.as_deref().map(Path::new).filter(|path| {
            verifies && path.is_absolute() && path.is_file() && crate::load_ca(path).is_ok()
        });
        Check {
            kind,
            port: self.check.port.or(server.check_port),
            host: host.filter(|_| kind != CheckKind::Tcp),
            ca_file: ca_file.map(Into::into),
            interval: fit(interval),
            down_interval: fit(server.downinter.unwrap_or(interval)),
            timeout: fit(timeout),
            rise: server.rise.unwrap_or(2),
            fall: server.fall.unwrap_or(3),
            ..self.check.clone()
        }
    }
}

/// `None` for what is not about the status, or is too intricate a pattern.
fn status_matches(kind: &str, pattern: &str, status: u16) -> Option<bool> {
    let listed = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse().ok()?..=last.parse().ok()?).contains(&status))
    };
    match kind {
        "status" => {
            pattern.split(',').try_fold(false, |found, range| Some(listed(range)? || found))
        }
        "rstatus" if pattern.len() < 128 => {
            expand(pattern)?.iter().try_fold(false, |found, plain| {
                Some(plain_match(plain, &status.to_string())? || found)
            })
        }
        _ => None,
    }
}

/// Writes out the alternatives of a pattern with at most one group, such as `^(2|3)[0-9][0-9]`.
fn expand(pattern: &str) -> Option<Vec<String>> {
    let Some((before, rest)) = pattern.split_once('(') else {
        return Some(pattern.split('|').map(String::from).collect());
    };
    let (group, after) = rest.split_once(')')?;
    Some(group.split('|').map(|choice| format!("{before}{choice}{after}")).collect())
}

/// Digits, `.`, classes, `{2}` and anchors.
fn plain_match(pattern: &str, status: &str) -> Option<bool> {
    let mut chars = pattern.trim_start_matches('^').trim_end_matches('$').chars();
    let mut places: Vec<Vec<char>> = Vec::new();
    while let Some(c) = chars.next() {
        places.push(match c {
            '0'..='9' => vec![c],
            '.' => ('0'..='9').collect(),
            '\\' if chars.next() == Some('d') => ('0'..='9').collect(),
            '{' if chars.next() == Some('2') && chars.next() == Some('}') => places.last()?.clone(),
            '[' => match *chars.by_ref().take_while(|c| *c != ']').collect::<Vec<_>>() {
                [first, '-', last] if last.is_ascii_digit() => (first..=last).collect(),
                ref class if class.iter().all(char::is_ascii_digit) => class.into(),
                _ => return None,
            },
            _ => return None,
        });
    }
    let fits_at = |start: usize| {
        let end = start + places.len();
        (start == 0 || !pattern.starts_with('^'))
            && (end == status.len() || end < status.len() && !pattern.ends_with('$'))
            && places.iter().zip(status[start..].chars()).all(|(place, c)| place.contains(&c))
    };
    Some((0..status.len()).any(fits_at))
}
