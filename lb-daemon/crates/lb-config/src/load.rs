//! Reads and validates the configuration file, whole, without touching the network.

use std::borrow::Cow;
use std::path::Path;

use crate::reader::{Field, Files, Reader};
use crate::values::{self, Problem};
use crate::{file, sections, yaml};
use lb_core::diagnostic::{Diagnostic, Diagnostics, Severity};
use lb_core::limits::MAX_FILE_BYTES;
use lb_core::model::{Config, Forward, Location};

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<Diagnostic>,
}

pub fn load(path: &Path) -> Result<Loaded, Diagnostics> {
    parse(&read_file(path)?, &path.to_string_lossy())
}

/// As [`load`], for a backend. It has neither the balancer's interfaces nor its secret and CA files.
pub fn load_for_receiver(path: &Path) -> Result<Loaded, Diagnostics> {
    parse_by(&read_file(path)?, &path.to_string_lossy(), Files::Skip, sections::read_for_receiver)
}

/// Relative paths in `text` start from the directory of `file_name`.
pub fn parse(text: &str, file_name: &str) -> Result<Loaded, Diagnostics> {
    parse_with(text, file_name, Files::Read)
}

/// Reads a backend's address, subnet or host name.
pub fn parse_location(text: &str, forward: Forward) -> Result<Location, String> {
    let location = values::location_or_loopback(text.trim())?;
    values::reachable(&location, forward)?;
    Ok(location)
}

fn unreadable(file: &str, problem: Problem) -> Diagnostic {
    Diagnostic::error(
        file,
        format!("cannot read the configuration: {}", problem.message),
        problem.help,
    )
}

fn read_file(path: &Path) -> Result<String, Diagnostic> {
    file::read_text(path, MAX_FILE_BYTES)
        .map_err(|problem| unreadable(&path.to_string_lossy(), problem))
}

pub fn parse_with(text: &str, file_name: &str, files: Files) -> Result<Loaded, Diagnostics> {
    parse_by(text, file_name, files, sections::read)
}

fn parse_by(
    text: &str,
    file_name: &str,
    files: Files,
    read: fn(&Field<'_>) -> Config,
) -> Result<Loaded, Diagnostics> {
    if text.len() > MAX_FILE_BYTES {
        return Err(unreadable(file_name, file::too_big(MAX_FILE_BYTES)).into());
    }
    let mut text = Cow::from(text.trim_start_matches('\u{feff}'));
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").into();
    }
    let tree = yaml::parse(&text, file_name)?;
    let reader = Reader::new(file_name, files);
    let root = reader.root(&tree);
    if root.is_empty() {
        // A reload that caught the file half written would otherwise remove every service.
        let help = "add `interface` and `services`, or write `services: []` to run with none";
        return Err(Diagnostic::error(file_name, "the configuration is empty", help).into());
    }
    if matches!(tree.value, yaml::Value::Text(_)) {
        let help = "write `key: value`, with a space after the colon; `fairlead import` reads HAProxy's and keepalived's files";
        return Err(Diagnostic::error(file_name, "expected keys with values", help).into());
    }
    let config = read(&root);
    let (errors, warnings): (Vec<_>, _) =
        reader.finish().into_iter().partition(|d| d.severity == Severity::Error);
    if errors.is_empty() { Ok(Loaded { config, warnings }) } else { Err(Diagnostics(errors)) }
}
