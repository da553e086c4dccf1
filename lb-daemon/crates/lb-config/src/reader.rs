//! Walks the tree of text, and gathers every error with its place.
//!
//! A value that cannot be read is reported and comes back as `None`, so reading goes on.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::values::{self, Problem};
use super::yaml::{Node, Value};
use lb_core::diagnostic::{Diagnostic, Severity, nearest};
use lb_core::limits::MAX_SECRET_BYTES;
use lb_core::model::{Choice, Secret};

/// Whether secret and CA files are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Files {
    Read,
    Skip,
}

pub struct Reader<'a> {
    file: &'a str,
    pub files: Files,
    found: RefCell<Vec<Diagnostic>>,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a str, files: Files) -> Self {
        Self { file, files, found: RefCell::default() }
    }

    pub fn root(&'a self, node: &'a Node) -> Field<'a> {
        Field { reader: self, node, key: String::new(), line: None }
    }

    pub fn errors(&self) -> usize {
        self.found.borrow().iter().filter(|found| found.severity == Severity::Error).count()
    }

    /// In the file's order. A fault under `defaults` is met once for each service, and told once.
    pub fn finish(&self) -> Vec<Diagnostic> {
        let mut found = self.found.take();
        let mut seen = HashSet::new();
        found.retain(|diagnostic| seen.insert(diagnostic.clone()));
        found.sort_by_key(|diagnostic| diagnostic.line);
        found
    }
}

/// One value, and where it stands.
#[derive(Clone)]
pub struct Field<'a> {
    pub reader: &'a Reader<'a>,
    node: &'a Node,
    key: String,
    line: Option<usize>,
}

impl<'a> Field<'a> {
    fn report(&self, severity: Severity, message: String, help: String) {
        let (file, key) = (self.reader.file.into(), self.key.clone());
        self.reader.found.borrow_mut().push(Diagnostic {
            severity,
            message,
            file,
            key,
            line: self.line,
            help,
        });
    }

    pub fn error(&self, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Error, message.into(), help.into());
    }

    pub fn warn(&self, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Warning, message.into(), help.into());
    }

    fn child(&self, key: String, node: &'a Node) -> Self {
        Self { reader: self.reader, node, key, line: node.line.or(self.line) }
    }

    fn entry(&self, key: &str, node: &'a Node) -> Self {
        self.child(
            if self.key.is_empty() { key.into() } else { format!("{}.{key}", self.key) },
            node,
        )
    }

    /// The last word of the key, for messages.
    fn word(&self) -> &str {
        let last = self.key.rsplit('.').next().unwrap_or_default();
        last.split('[').next().filter(|word| !word.is_empty()).unwrap_or("the file")
    }

    pub fn is_empty(&self) -> bool {
        match &self.node.value {
            Value::Empty => true,
            Value::Text(text) => text.trim().is_empty(),
            Value::List(_) | Value::Map(_) => false,
        }
    }

    /// As [`Node::size`].
    pub fn size(&self) -> (usize, usize) {
        self.node.size()
    }

    pub fn is_map(&self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    /// Whether this says `off` or `none`, which undoes a value under `defaults`.
    pub fn is_off(&self) -> bool {
        let off = |text: &str| {
            ["off", "none", "false"].iter().any(|word| text.trim().eq_ignore_ascii_case(word))
        };
        matches!(&self.node.value, Value::Text(text) if off(text))
    }

    /// The value exactly as it was typed.
    pub fn verbatim(&self) -> Option<&'a str> {
        let found = match &self.node.value {
            Value::Text(text) => return Some(text),
            Value::Empty => "nothing",
            Value::List(_) => "a list",
            Value::Map(_) => "keys",
        };
        let help = "give one value, in quotes if it starts with a bracket or ends with a colon";
        self.error(format!("{}: expected a single value, found {found}", self.word()), help);
        None
    }

    pub fn parse<T>(&self, parser: impl FnOnce(&str) -> Result<T, Problem>) -> Option<T> {
        let report = |problem: Problem| {
            self.error(format!("{}: {}", self.word(), problem.message), problem.help)
        };
        parser(self.verbatim()?.trim()).map_err(report).ok()
    }

    /// The items of a list, or a single value as a list of one.
    pub fn all_items(&self) -> Vec<Self> {
        let Value::List(nodes) = &self.node.value else { return vec![self.clone()] };
        nodes
            .iter()
            .enumerate()
            .map(|(index, node)| self.child(format!("{}[{index}]", self.key), node))
            .collect()
    }

    /// As `all_items`, less the empty ones that commenting out a value leaves behind.
    pub fn items(&self) -> Vec<Self> {
        self.all_items().into_iter().filter(|item| !item.is_empty()).collect()
    }

    /// Keys of the user's own choosing, with their values.
    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let Value::Map(entries) = &self.node.value else {
            let help = "write `name: value` on each line, with a space after the colon";
            self.error(format!("{}: expected names with values", self.word()), help);
            return Vec::new();
        };
        entries.iter().map(|(key, node)| (key.as_str(), self.entry(key, node))).collect()
    }

    /// A list in which no item may come twice.
    pub fn set<T: Clone + Eq + std::hash::Hash + Display>(
        &self,
        parser: impl Fn(&str) -> Result<T, Problem>,
    ) -> Vec<T> {
        let mut seen = HashSet::new();
        let read = |item: &Self| {
            let value = item.parse(&parser)?;
            if !seen.insert(value.clone()) {
                item.warn(
                    format!("{}: {value} is listed twice", item.word()),
                    "remove one, or correct it",
                );
                return None;
            }
            Some(value)
        };
        self.items().iter().filter_map(read).collect()
    }

    /// A relative path starts from the configuration file's directory.
    pub fn path(&self) -> Option<PathBuf> {
        let directory = Path::new(self.reader.file).parent().unwrap_or(Path::new(""));
        let path = directory.join(self.verbatim()?.trim());
        Some(std::path::absolute(&path).unwrap_or(path))
    }

    pub fn table(&self, keys: &'static [&'static str]) -> Table<'a> {
        match &self.node.value {
            Value::Map(entries) => self.check_keys(entries, keys),
            _ if self.is_empty() => {}
            _ => self.error(
                format!("{}: expected keys with values", self.word()),
                format!(
                    "write `key: value`, with a space after the colon; the keys here are {}",
                    keys.join(", ")
                ),
            ),
        }
        Table { keys, own: self.clone(), inherited: None }
    }

    fn check_keys(&self, entries: &'a [(String, Node)], keys: &[&str]) {
        let mut seen = HashSet::new();
        for (position, (key, node)) in entries.iter().enumerate() {
            // As in Compose files, `x-` keys at the top hold anchors.
            let holds_anchors = self.key.is_empty() && key.starts_with("x-");
            if let Some((word, _)) =
                key.split_once([':', '=', ' ', '\u{a0}']).filter(|_| !holds_anchors)
            {
                // What follows is a value that has run into its key, and may be a secret.
                let help = format!("write `{word}: VALUE`, with a colon and then a plain space");
                self.entry(word, node)
                    .error(format!("key {} runs into other text", values::quote(word)), help);
            } else if !seen.insert(key) {
                let help = "keep one of them; if this starts a new list item, put `- ` before it";
                self.entry(key, node)
                    .error(format!("key {} is given twice", values::quote(key)), help);
            } else if !keys.contains(&key.as_str()) && !holds_anchors {
                // Guessing is slow, and a table this long is no matter of spelling.
                let likely = keys.iter().copied().filter(|_| position < 100);
                let help = match nearest(key, likely) {
                    Some(known) => format!("did you mean `{known}`?"),
                    None => format!("check its indentation; the keys here are {}", keys.join(", ")),
                };
                self.entry(key, node).error(format!("unknown key {}", values::quote(key)), help);
            }
        }
    }

    fn lookup(&self, key: &str) -> Option<Self> {
        let Value::Map(entries) = &self.node.value else { return None };
        entries.iter().find(|(other, _)| other == key).map(|(_, node)| self.entry(key, node))
    }
}

/// Keys with values, over those of `defaults`. An empty key counts as absent.
#[derive(Clone)]
pub struct Table<'a> {
    keys: &'static [&'static str],
    pub own: Field<'a>,
    inherited: Option<Field<'a>>,
}

impl<'a> Table<'a> {
    pub fn over(self, defaults: Option<&Self>) -> Self {
        Self { inherited: defaults.map(|defaults| defaults.own.clone()), ..self }
    }

    fn layers(&self, key: &str) -> impl Iterator<Item = Field<'a>> {
        debug_assert!(self.keys.contains(&key), "{key} is not among this table's keys");
        self.own
            .lookup(key)
            .into_iter()
            .chain(self.inherited.as_ref().and_then(|field| field.lookup(key)))
    }

    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.layers(key).find(|field| !field.is_empty())
    }

    /// For the few keys whose being empty must not pass for their being absent.
    pub fn get_even_if_empty(&self, key: &str) -> Option<Field<'a>> {
        self.layers(key).next()
    }

    pub fn get_own(&self, key: &str) -> Option<Field<'a>> {
        self.own.lookup(key).filter(|field| !field.is_empty())
    }

    /// Where to report a fault with `key`, whether or not it was given.
    pub fn at(&self, key: &str) -> Field<'a> {
        self.get(key).unwrap_or_else(|| self.own.clone())
    }

    pub fn require(&self, key: &str, example: &str) -> Option<Field<'a>> {
        let field = self.get(key).filter(|field| !field.items().is_empty());
        if field.is_none() && (self.own.is_map() || self.own.is_empty()) {
            self.at(key)
                .error(format!("`{key}` is missing"), format!("add it, as in `{key}: {example}`"));
        }
        field
    }

    /// A nested table, merged key by key with the one under `defaults`.
    pub fn table(&self, key: &str, keys: &'static [&'static str]) -> Option<Self> {
        let mut tables =
            self.layers(key).filter(|field| !field.is_empty()).map(|field| field.table(keys));
        Some(tables.next()?.over(tables.next().as_ref()))
    }

    /// A nested table that has nothing in it when the key is absent.
    pub fn table_or_empty(&self, key: &str, keys: &'static [&'static str]) -> Self {
        static NOTHING: Node = Node { line: None, value: Value::Empty };
        self.table(key, keys).unwrap_or_else(|| self.own.entry(key, &NOTHING).table(keys))
    }

    pub fn items(&self, key: &str) -> Vec<Field<'a>> {
        self.get(key).map(|field| field.items()).unwrap_or_default()
    }

    pub fn parse<T>(
        &self,
        key: &str,
        parser: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Option<T> {
        self.get(key)?.parse(parser)
    }

    /// As `parse`, but `off` and `none` give `None`.
    pub fn optional<T>(
        &self,
        key: &str,
        parser: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Option<T> {
        self.get(key).filter(|field| !field.is_off())?.parse(parser)
    }

    pub fn set<T: Clone + Eq + std::hash::Hash + Display>(
        &self,
        key: &str,
        parser: impl Fn(&str) -> Result<T, Problem>,
    ) -> Vec<T> {
        self.get(key).map(|field| field.set(parser)).unwrap_or_default()
    }

    pub fn number<T: TryFrom<i64> + PartialOrd + Display>(
        &self,
        key: &str,
        range: RangeInclusive<T>,
    ) -> Option<T> {
        self.parse(key, |text| values::number(text, range))
    }

    pub fn duration(&self, key: &str, range: RangeInclusive<Duration>) -> Option<Duration> {
        self.parse(key, |text| values::duration(text, range))
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.parse(key, values::flag)
    }

    pub fn choice<T: Choice>(&self, key: &str) -> Option<T> {
        self.parse(key, values::choice)
    }

    /// Reads `key` or `key_file`. `vet` must not quote the secret.
    pub fn secret(&self, key: &str, vet: impl Fn(&str) -> Result<(), Problem>) -> Option<Secret> {
        let file_key = format!("{key}_file");
        let (field, text) = match (self.get(key), self.get(&file_key)) {
            (None, None) => return None,
            (Some(_), Some(file)) => {
                file.error(format!("both `{key}` and `{file_key}` are given"), "keep one of them");
                return None;
            }
            (Some(field), None) => {
                let text = field.verbatim()?.to_owned();
                (field, text)
            }
            (None, Some(_)) if self.own.reader.files == Files::Skip => {
                return Some(Secret::new(""));
            }
            (None, Some(file)) => {
                let text = read_secret(&file)?;
                (file, text)
            }
        };
        if text == super::HIDDEN {
            field.error(
                format!("{key} is the placeholder that `check --json` prints"),
                "put the real secret back",
            );
        } else if let Err(problem) = vet(&text) {
            field.error(format!("{key} {}", problem.message), problem.help);
        }
        Some(Secret::new(text))
    }
}

fn read_secret(field: &Field<'_>) -> Option<String> {
    let path = field.path()?;
    let cause = match super::file::read_text(&path, MAX_SECRET_BYTES) {
        Ok(text) => match text.trim() {
            "" => "it is empty".into(),
            secret => return Some(secret.into()),
        },
        Err(problem) => problem.message,
    };
    field.error(
        format!("cannot use {}: {cause}", path.display()),
        "name a readable file that holds only the secret",
    );
    None
}
