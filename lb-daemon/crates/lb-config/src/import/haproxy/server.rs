//! `server`, `server-template` and `default-server` lines (the manual, section 5.2).

use std::time::Duration;

use super::keywords::lost;
use super::sections::Proxy;
use super::syntax::{self, Host, Line, malformed};
use crate::import::among;
use crate::import::report::{Place, Report};
use crate::values::{Problem, quote};
use lb_core::limits::MAX_SERVICE_BACKENDS;

/// Only of use with a setting that is reported, or about HAProxy's own connections.
const HARMLESS_VALUES: &str = "agent-addr agent-inter agent-port agent-send alpn check-alpn \
    check-pool-conn-name check-proto ciphers ciphersuites client-sigalgs crl-file curves \
    error-limit guid id init-state log-bufsize log-proto max-reuse npn on-error \
    pool-conn-name pool-low-conn pool-max-conn pool-purge-delay proxy-v2-options resolve-opts \
    resolvers shard sigalgs sni ssl-max-ver ssl-min-ver ws";
const HARMLESS_FLAGS: &str = "allow-0rtt check-reuse-pool force-sslv3 force-tlsv10 force-tlsv11 \
    force-tlsv12 force-tlsv13 no-agent-check no-check-reuse-pool no-ssl-reuse no-sslv3 no-tfo \
    no-tls-tickets no-tlsv10 no-tlsv11 no-tlsv12 no-tlsv13 non-stick ssl-reuse stick \
    strict-maxconn tfo tls-tickets";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Fixed(u16),
    /// Added to the client's.
    Offset(i32),
}

#[derive(Clone, Default)]
pub struct Settings {
    pub check: bool,
    pub check_ssl: bool,
    pub check_port: Option<u16>,
    pub check_name: Option<String>,
    pub ca_file: Option<String>,
    pub skip_verify: bool,
    pub inter: Option<Duration>,
    pub downinter: Option<Duration>,
    pub fastinter: Option<Duration>,
    pub rise: Option<u32>,
    pub fall: Option<u32>,
    pub track: Option<String>,
    pub weight: Option<u16>,
    pub maxconn: Option<u32>,
    pub slowstart: Option<Duration>,
    pub backup: bool,
    pub disabled: bool,
    pub shutdown_sessions: bool,
    pub cookie: bool,
    /// Each with its line: by kind, so that a `no-` form can take it back.
    pub breaks: Vec<(&'static str, Place, String)>,
    pub lost: Vec<(Place, String)>,
}

#[derive(Clone)]
pub struct Server {
    pub place: Place,
    pub name: String,
    pub host: Host,
    pub port: Port,
    pub settings: Settings,
}

/// A `default-server` line counts for the servers below it only.
pub fn read_all(proxy: &Proxy, report: &mut Report) -> Vec<Server> {
    let (mut defaults, mut servers) = (Settings::default(), Vec::new());
    for line in proxy.lines() {
        let read = match *line.parts().as_slice() {
            ["default-server", ref rest @ ..] => defaults.apply(line, rest).map(|()| None),
            ["server", name, address, ref rest @ ..] => {
                server(line, name, address, rest, &defaults)
            }
            // Fairlead uses every address of a name, however many places the template has.
            ["server-template", name, count, address, ref rest @ ..] => count
                .split('-')
                .try_for_each(|number| syntax::number(number).map(drop))
                .and_then(|()| server(line, name, address, rest, &defaults)),
            ["dispatch", address] => server(line, "dispatch", address, &[], &Settings::default()),
            ["server" | "server-template", ..] => {
                Err(Problem::new("the server has no address", "write `server NAME ADDRESS:PORT`"))
            }
            _ => continue,
        };
        servers.extend(report.take(&line.place, read).flatten());
        if servers.len() > MAX_SERVICE_BACKENDS {
            let message =
                format!("there are more than the limit of {MAX_SERVICE_BACKENDS} servers");
            report.error(&proxy.place, message, "split them between services");
            return Vec::new();
        }
    }
    servers
}

fn server(
    line: &Line,
    name: &str,
    address: &str,
    parameters: &[&str],
    defaults: &Settings,
) -> Result<Option<Server>, Problem> {
    if among(address, "check backup weight ssl") {
        return Err(Problem::new(
            "the server lacks its name or its address",
            "write `server NAME ADDRESS:PORT`",
        ));
    }
    let (host, port) = syntax::address(address)?;
    let port = match port {
        "" | "0" => Port::Offset(0),
        _ if port.starts_with(['+', '-']) => Port::Offset(
            port.parse()
                .ok()
                .filter(|offset: &i32| offset.unsigned_abs() < 65536)
                .ok_or_else(|| malformed(port, "a port offset", "write a sign and a number"))?,
        ),
        _ => Port::Fixed(syntax::port(port)?),
    };
    let mut settings = defaults.clone();
    settings.apply(line, parameters)?;
    if line.words[0] == "server-template" {
        let text =
            "`server-template` becomes one entry, with a backend for every address of the name";
        settings.lost.push((line.place.clone(), text.into()));
    }
    Ok(Some(Server { place: line.place.clone(), name: name.into(), host, port, settings }))
}

impl Settings {
    fn apply(&mut self, line: &Line, parameters: &[&str]) -> Result<(), Problem> {
        let mut words = parameters.iter().copied();
        while let Some(word) = words.next() {
            if !self.apply_flag(&line.place, word) {
                self.apply_value(&line.place, word, words.next())?;
            }
        }
        Ok(())
    }

    fn lose(&mut self, place: &Place, word: &str, consequence: &str) {
        let text = lost(word, consequence);
        self.lost.retain(|(_, other)| *other != text);
        self.lost.push((place.clone(), text));
    }

    fn set_break(&mut self, kind: &'static str, place: &Place, cause: Option<String>) {
        self.breaks.retain(|(other, ..)| *other != kind);
        self.breaks.extend(cause.map(|cause| (kind, place.clone(), cause)));
    }

    fn apply_flag(&mut self, place: &Place, word: &str) -> bool {
        let (on, flag) = word.strip_prefix("no-").map_or((true, word), |flag| (false, flag));
        match flag {
            "check" => self.check = on,
            "check-ssl" => self.check_ssl = on,
            "backup" => self.backup = on,
            "enabled" | "disabled" => self.disabled = flag == "disabled",
            "verifyhost" if !on => self.check_name = None,
            "ssl" => {
                let cause = "`ssl` makes HAProxy start TLS to the servers, and Fairlead cannot";
                self.set_break("ssl", place, on.then(|| cause.into()));
            }
            _ if flag.starts_with("send-proxy") => {
                let cause = format!(
                    "the servers expect the PROXY header of `{flag}`; `forward: dsr` keeps the client's address without one"
                );
                self.set_break("proxy", place, on.then_some(cause));
            }
            "check-send-proxy" | "check-via-socks4" => {
                self.lose(place, word, "checks connect directly, with no header");
            }
            "agent-check" if on => {
                self.lose(place, word, "no agent sets weights; use `fairlead backend set`")
            }
            _ => return among(word, HARMLESS_FLAGS),
        }
        true
    }

    fn apply_value(
        &mut self,
        place: &Place,
        word: &str,
        value: Option<&str>,
    ) -> Result<(), Problem> {
        let value =
            || value.ok_or_else(|| Problem::new(format!("`{word}` has no value"), "add one"));
        match word {
            "inter" => self.inter = Some(syntax::time(value()?)?),
            "downinter" => self.downinter = Some(syntax::time(value()?)?),
            "fastinter" => self.fastinter = Some(syntax::time(value()?)?),
            "slowstart" => {
                self.slowstart = Some(syntax::time(value()?)?).filter(|time| !time.is_zero())
            }
            "rise" => self.rise = Some(syntax::number(value()?)?),
            "fall" => self.fall = Some(syntax::number(value()?)?),
            "port" => self.check_port = Some(syntax::port(value()?)?),
            "maxconn" => self.maxconn = Some(syntax::number(value()?)?).filter(|limit| *limit > 0),
            "weight" => {
                let text = value()?;
                let weight = text.parse().ok().filter(|weight| *weight <= 256);
                self.weight =
                    Some(weight.ok_or_else(|| malformed(text, "a weight", "use 0 to 256"))?);
            }
            "check-sni" | "verifyhost" => self.check_name = Some(value()?.into()),
            "ca-file" => self.ca_file = Some(value()?.into()),
            "verify" => self.skip_verify = value()? == "none",
            "track" => self.track = Some(value()?.into()),
            "cookie" => self.cookie = value().is_ok(),
            "on-marked-down" => self.shutdown_sessions = value()? == "shutdown-sessions",
            "proto" | "redir" | "socks4" | "namespace" => {
                let cause =
                    format!("a server's `{word}` needs a proxy that makes its own connections");
                self.set_break("other", place, value().map(|_| Some(cause))?);
            }
            _ => {
                let consequence = match word {
                    "addr" => "the server's own address is checked",
                    "crt" => "checks show no client certificate",
                    "minconn" | "maxqueue" => "`maxconn` is fixed, and there is no queue",
                    "observe" => "only checks mark a server down",
                    "on-marked-up" => "a backup keeps its connections when the others return",
                    "resolve-prefer" | "resolve-net" => "every address of the name is a backend",
                    "source" | "usesrc" | "interface" => {
                        "backends see `nat_sources`, the VIP or this host"
                    }
                    "init-addr" if !value()?.contains(['.', ':']) => return Ok(()),
                    "init-addr" => "the server is down until its name resolves",
                    "tcp-ut" | "hash-key" => "Fairlead has nothing like it",
                    _ if among(word, HARMLESS_VALUES) => return value().map(drop),
                    _ => {
                        let help = "correct it, or remove it in a copy of the file";
                        return Err(Problem::new(
                            format!("{} is not a server option", quote(word)),
                            help,
                        ));
                    }
                };
                value()?;
                self.lose(place, word, consequence);
            }
        }
        Ok(())
    }
}
