//! `server`, `server-template` and `default-server` lines (the manual, section 5.2).

use std::rc::Rc;
use std::time::Duration;

use super::header::{self, Header};
use super::sections::Proxy;
use super::server_options::{HARMLESS_FLAGS, OLD_TLS, flaw};
use super::syntax::{self, Host, Line, malformed};
use crate::import::among;
use crate::import::report::{Loss, Place, Report, lost};
use crate::values::Problem;
use lb_core::limits::MAX_SERVICE_BACKENDS;
use lb_core::model::SendProxy;

/// When a setting has any effect.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Always,
    Check,
    TlsCheck,
    HeaderV2,
}

/// A setting that is not carried over.
#[derive(Clone)]
pub struct Flaw {
    /// A later setting of the same kind takes it back.
    kind: Rc<str>,
    pub scope: Scope,
    pub loss: Loss,
    pub place: Place,
    pub text: Rc<str>,
}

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
    pub check_address: Option<(Place, Host)>,
    pub check_sni: Option<Rc<str>>,
    pub check_sni_auto: Option<bool>,
    pub verify_host: Option<Rc<str>>,
    pub ca_file: Option<Rc<str>>,
    pub resolvers: Option<Rc<str>>,
    pub skip_verify: bool,
    pub inter: Option<Duration>,
    pub downinter: Option<Duration>,
    pub fastinter: Option<Duration>,
    pub rise: Option<u32>,
    pub fall: Option<u32>,
    pub track: Option<Rc<str>>,
    pub weight: Option<u16>,
    pub maxconn: Option<u32>,
    pub slowstart: Option<Duration>,
    pub backup: bool,
    pub disabled: bool,
    pub shutdown_sessions: bool,
    pub cookie: bool,
    pub header: Header,
    pub flaws: Vec<Flaw>,
}

#[derive(Clone)]
pub struct Server {
    pub place: Place,
    pub name: String,
    pub host: Host,
    pub port: Port,
    pub settings: Settings,
}

impl Server {
    /// The steps that it takes to make a backend of it, apart from its proxy's check.
    pub fn cost(&self) -> usize {
        let Settings { check_sni, verify_host, ca_file, flaws, .. } = &self.settings;
        let texts = [check_sni, verify_host, ca_file].into_iter().flatten();
        100 + 50 * flaws.len() + texts.map(|text| text.len()).sum::<usize>()
    }
}

/// What `global` says of every server's TLS.
pub fn global_settings(global: &[Line], report: &mut Report) -> Settings {
    let mut settings = Settings::default();
    for line in global {
        let applied = match line.parts()[..] {
            ["ssl-server-verify", value] => settings.apply(line, &["verify", value]),
            ["ssl-default-server-ciphers", list] => settings.apply(line, &["ciphers", list]),
            ["ssl-default-server-options", ref options @ ..] => settings.apply(line, options),
            _ => continue,
        };
        report.take(&line.place, applied);
    }
    settings
}

/// A `default-server` line counts for the servers below it only.
pub fn read_all(proxy: &Proxy, global: &Settings, report: &mut Report) -> Vec<Server> {
    let (mut defaults, mut servers) = (global.clone(), Vec::new());
    let is_ours = |line: &&Line| line.words[0].contains("server") || line.words[0] == "dispatch";
    for line in proxy.lines().filter(is_ours) {
        if !report.spend(&line.place, 40 * line.words.len()) {
            break;
        }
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
        settings.set("template", &line.place, Some((Scope::Always, Loss::Harmless, text.into())));
    }
    if let Some((place, _)) = settings.check_address.clone().filter(|(_, other)| *other != host) {
        let text = lost("addr", "the check only connects, to the server's own address");
        settings.set("addr", &place, Some((Scope::Check, Loss::Setting, text)));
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

    pub fn flaws(&self, tls: bool) -> impl Iterator<Item = &Flaw> {
        self.flaws.iter().filter(move |flaw| match flaw.scope {
            Scope::Always => true,
            Scope::Check => self.check,
            Scope::TlsCheck => self.check && tls,
            Scope::HeaderV2 => self.header.version() == Some(SendProxy::V2),
        })
    }

    /// Whether Fairlead's form of the check would fail on a sound server.
    pub fn cannot_be_checked(&self, tls: bool) -> bool {
        self.flaws(tls).any(|flaw| {
            matches!(flaw.scope, Scope::Check | Scope::TlsCheck) && flaw.loss == Loss::Setting
        })
    }

    fn set(&mut self, kind: &str, place: &Place, flaw: Option<(Scope, Loss, String)>) {
        self.flaws.retain(|flaw| *flaw.kind != *kind);
        self.flaws.extend(flaw.map(|(scope, loss, text)| Flaw {
            kind: kind.into(),
            scope,
            loss,
            place: place.clone(),
            text: text.into(),
        }));
    }

    fn apply_flag(&mut self, place: &Place, word: &str) -> bool {
        let (on, flag) = word.strip_prefix("no-").map_or((true, word), |flag| (false, flag));
        let mut set =
            |kind, scope, loss, text| self.set(kind, place, on.then_some((scope, loss, text)));
        match flag {
            "ssl" => {
                let cause = "`ssl` makes HAProxy start TLS to the servers, and Fairlead cannot";
                set(flag, Scope::Always, Loss::Port, cause.into());
            }
            "send-proxy" => self.header.v1 = on,
            "send-proxy-v2" => self.header.v2 = on,
            "send-proxy-v2-ssl" | "send-proxy-v2-ssl-cn" => {
                set("ssl-tlv", Scope::HeaderV2, Loss::Harmless, header::without_tls_fields(word));
                self.header.v2 = on;
            }
            "check-send-proxy" => self.header.in_checks = on,
            "check-via-socks4" => {
                set(flag, Scope::Check, Loss::Setting, lost(word, "the check only connects"));
            }
            "agent-check" => {
                let consequence =
                    "no agent takes a server out or sets its weight; use `fairlead backend`";
                set(flag, Scope::Always, Loss::Setting, lost(word, consequence));
            }
            "force-sslv3" | "force-tlsv10" | "force-tlsv11" => {
                set(flag, Scope::TlsCheck, Loss::Setting, lost(word, OLD_TLS));
            }
            "tlsv12" if !on => {
                self.set(flag, place, Some((Scope::TlsCheck, Loss::Setting, lost(word, OLD_TLS))));
            }
            "check" => self.check = on,
            "check-ssl" => self.check_ssl = on,
            "check-sni-auto" => self.check_sni_auto = Some(on),
            "backup" => self.backup = on,
            "enabled" | "disabled" => self.disabled = flag == "disabled",
            "verifyhost" if !on => self.verify_host = None,
            _ => return among(flag, HARMLESS_FLAGS),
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
            "addr" => self.check_address = Some((place.clone(), check_host(value()?)?)),
            "check-sni" => self.check_sni = Some(value()?.into()),
            "verifyhost" => self.verify_host = Some(value()?.into()),
            "ca-file" => self.ca_file = Some(value()?.into()),
            "verify" => self.skip_verify = value()? == "none",
            "resolvers" => self.resolvers = Some(value()?.into()),
            "track" => self.track = Some(value()?.into()),
            "cookie" => self.cookie = value().is_ok(),
            "on-marked-down" => self.shutdown_sessions = value()? == "shutdown-sessions",
            _ => {
                let flaw = flaw(word, value().unwrap_or_default())?;
                value()?;
                // HAProxy adds up the lists of `proxy-v2-options`.
                let adds_up = matches!(flaw, Some((Scope::HeaderV2, Loss::Setting, _)));
                self.set(if adds_up { "tlv" } else { word }, place, flaw);
            }
        }
        Ok(())
    }
}

/// A bare IPv6 address has no port here.
fn check_host(text: &str) -> Result<Host, Problem> {
    text.parse().map(Host::Address).or_else(|_| Ok(syntax::address(text)?.0))
}
