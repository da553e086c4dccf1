//! A file's text, and which tool it belongs to.

use super::among;
use super::report::Place;
use crate::file;
use crate::values::Problem;
use lb_core::diagnostic::Diagnostic;
use lb_core::limits::MAX_FILE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Haproxy,
    Keepalived,
    RoutedLb,
    InstallConfig,
}

pub struct Input {
    pub(super) place: Place,
    pub(super) format: Format,
    /// With `\n` ending each line.
    pub text: String,
}

impl Input {
    pub fn new(name: &str, bytes: &[u8]) -> Result<Self, Diagnostic> {
        let refuse = |Problem { message, help }| {
            Diagnostic::error(name, format!("cannot import the file: {message}"), help)
        };
        if bytes.len() > MAX_FILE_BYTES {
            return Err(refuse(file::too_big(MAX_FILE_BYTES)));
        }
        // Comments come in every old encoding, and all that matters here is ASCII.
        let (text, damage) = file::decode_lossy(bytes);
        if let Some(problem) = damage.filter(|_| bytes.contains(&0)) {
            return Err(refuse(problem));
        }
        // Joining files leaves byte order marks within, and DOS ends a file with Ctrl-Z.
        let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
        let text = text.replace('\u{feff}', "").trim_end_matches(['\x1a', '\0']).to_owned();
        let format = recognise(&text).map_err(refuse)?;
        Ok(Self { place: Place { file: name.into(), line: None }, format, text })
    }
}

fn recognise(text: &str) -> Result<Format, Problem> {
    let lines = || text.lines().map(str::trim).filter(|line| !line.starts_with(['#', '!']));
    let starts = |words: &str| {
        let first = |line| str::split(line, |c: char| c.is_whitespace() || "{#".contains(c)).next();
        lines().filter_map(first).any(|word| among(word, words))
    };
    let has_key = |key: &str| {
        let is_key = |part: &str| part.trim().trim_matches(['"', '\'']) == key;
        let parts = lines().flat_map(|line| line.split(['{', ',']));
        parts.filter_map(|part| part.split_once(':')).any(|(before, _)| is_key(before))
    };
    if has_key("baseDomain") {
        Ok(Format::InstallConfig)
    } else if has_key("configs") || has_key("backend_hosts") {
        Ok(Format::RoutedLb)
    } else if starts("vrrp_instance global_defs vrrp_script vrrp_sync_group virtual_server") {
        Ok(Format::Keepalived)
    } else if starts("global defaults frontend backend listen") {
        Ok(Format::Haproxy)
    } else if has_key("services") && has_key("vips") {
        Err(Problem::new("it is a Fairlead configuration already", "use `fairlead check -c FILE`"))
    } else if lines().all(str::is_empty) {
        Err(Problem::new("it is empty, or all comments", "check that this is the right file"))
    } else {
        let help =
            "give haproxy.cfg, keepalived.conf, routed-lb's `configs` or install-config.yaml";
        Err(Problem::new("it is of no kind that Fairlead knows", help))
    }
}
