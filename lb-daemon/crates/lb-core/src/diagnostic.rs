//! Errors and warnings that say what happened, where, and what to do.

use std::borrow::Cow;
use std::fmt;

/// Past this many, a list hides the first cause rather than showing it.
const MOST_SHOWN: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    pub file: String,
    /// Such as `services[0].port`; empty for the file as a whole.
    pub key: String,
    pub line: Option<usize>,
    pub help: String,
}

impl Diagnostic {
    /// An error about a file as a whole.
    pub fn error(file: &str, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            message: message.into(),
            file: file.into(),
            key: String::new(),
            line: None,
            help: help.into(),
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        write!(f, "{severity}: {}\n  --> {}", printable(&self.message), printable(&self.file))?;
        if !self.key.is_empty() {
            write!(f, ": {}", printable(&self.key))?;
        }
        if let Some(line) = self.line {
            write!(f, " (line {line})")?;
        }
        write!(f, "\n  help: {}", printable(&self.help))
    }
}

/// Every error of one input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, diagnostic) in self.0.iter().take(MOST_SHOWN).enumerate() {
            let gap = if index == 0 { "" } else { "\n\n" };
            write!(f, "{gap}{diagnostic}")?;
        }
        if self.0.len() > MOST_SHOWN {
            write!(f, "\n\nand {} more errors", self.0.len() - MOST_SHOWN)?;
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostics {}

/// Whether a character can move a terminal's cursor, start a line or reorder text.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

/// Escapes control characters, so that someone else's text stays on its line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if is_unprintable(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// The known word that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(128).collect::<String>().to_lowercase().replace('-', "_");
    let likeness = |other: &str| {
        let other = other.to_lowercase().replace('-', "_");
        let spelling = strsim::normalized_damerau_levenshtein(&word, &other);
        let contained = word.len() >= 3 && (other.contains(&word) || word.contains(&other));
        if contained { spelling.max(0.5 + spelling / 4.0) } else { spelling }
    };
    let scored = known.into_iter().map(|other| (likeness(other), other));
    scored
        .filter(|(score, _)| *score >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, other)| other)
}
