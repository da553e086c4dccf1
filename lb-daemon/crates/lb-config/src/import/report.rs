//! What an import has to say, each thing with its file and line.

use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use crate::values::Problem;
use lb_core::diagnostic::{Diagnostic, printable};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub file: Rc<str>,
    pub line: Option<usize>,
}

impl Place {
    pub fn at(&self, line: usize) -> Self {
        Self { file: self.file.clone(), line: Some(line) }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.file))?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    pub place: Place,
    /// A whole service is missing from the result.
    pub left_out: bool,
    pub text: String,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.left_out { "left out" } else { "note" };
        write!(f, "{}: {kind}: {}", self.place, printable(&self.text))
    }
}

/// Notes name a line's keyword and never quote the rest, which may hold a password.
#[derive(Default)]
pub struct Report {
    pub notes: Vec<Note>,
    pub errors: Vec<Diagnostic>,
    /// A line under `defaults` is met once for each proxy, and told once.
    told: HashSet<(Place, String)>,
}

impl Report {
    fn is_new(&mut self, place: &Place, text: &str) -> bool {
        self.told.insert((place.clone(), text.into()))
    }

    fn add(&mut self, place: &Place, left_out: bool, text: String) {
        if self.is_new(place, &text) {
            self.notes.push(Note { place: place.clone(), left_out, text });
        }
    }

    pub fn note(&mut self, place: &Place, text: impl Into<String>) {
        self.add(place, false, text.into());
    }

    pub fn leave_out(&mut self, place: &Place, text: impl Into<String>) {
        self.add(place, true, text.into());
    }

    pub fn error(&mut self, place: &Place, message: impl Into<String>, help: impl Into<String>) {
        let error =
            Diagnostic { line: place.line, ..Diagnostic::error(&place.file, message, help) };
        if self.is_new(place, &error.message) {
            self.errors.push(error);
        }
    }

    /// The value, or else an error at `place`.
    pub fn take<T>(&mut self, place: &Place, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.error(place, problem.message, problem.help)).ok()
    }
}
