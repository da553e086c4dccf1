//! Walks the tree of text, and gathers every error with its place.
//!
//! A value that cannot be read is reported and comes back as `None`, so reading goes on.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::file;
use crate::foreign_keys;
use crate::values::{self, Problem};
use crate::yaml::{Node, Pair, Value};
use lb_core::diagnostic::{Diagnostic, Severity, nearest};
use lb_core::limits::{MAX_DIAGNOSTICS, MAX_NAME_CHARS};

/// Whether secret and CA files are read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Files {
    #[default]
    Read,
    Skip,
}

pub struct Reader<'a> {
    file: &'a str,
    pub files: Files,
    /// Each with its place in the order of finding. A fault under `defaults` is met once for each
    /// service, and told once.
    found: RefCell<HashMap<Diagnostic, usize>>,
    errors: Cell<usize>,
    warnings: Cell<usize>,
    /// The addresses of the list items that could not be read.
    skipped: RefCell<HashSet<usize>>,
    ca_faults: RefCell<HashMap<PathBuf, Option<String>>>,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a str, files: Files) -> Self {
        let (found, errors, warnings, skipped, ca_faults) = Default::default();
        Self { file, files, found, errors, warnings, skipped, ca_faults }
    }

    pub fn root(&'a self, node: &'a Node<'a>) -> Field<'a> {
        Field { reader: self, node, parent: None, line: None }
    }

    pub fn has_errors(&self) -> bool {
        self.errors.get() > 0
    }

    /// Whether so many errors are known that the rest of the file need not be read.
    pub fn has_given_up(&self) -> bool {
        self.errors.get() >= MAX_DIAGNOSTICS
    }

    /// Why a CA file cannot be used. It is read once, however many checks name it.
    pub fn ca_fault(&self, path: &Path) -> Option<String> {
        let mut faults = self.ca_faults.borrow_mut();
        let read = || (self.files == Files::Read).then(|| file::load_ca(path).err()).flatten();
        faults.entry(path.into()).or_insert_with(read).clone()
    }

    /// In the file's order.
    pub fn finish(&self) -> Vec<Diagnostic> {
        let mut found: Vec<_> = self.found.take().into_iter().collect();
        found.sort_unstable_by_key(|(diagnostic, order)| (diagnostic.line, *order));
        found.into_iter().map(|(diagnostic, _)| diagnostic).collect()
    }
}

/// One value, and where it stands.
#[derive(Clone)]
pub struct Field<'a> {
    pub reader: &'a Reader<'a>,
    node: &'a Node<'a>,
    parent: Option<(Rc<Field<'a>>, Step<'a>)>,
    line: Option<usize>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> Field<'a> {
    /// Such as `services[0].port`. It is spelled out only for a diagnostic.
    fn key(&self) -> String {
        let Some((parent, step)) = &self.parent else { return String::new() };
        match (parent.key(), *step) {
            (above, Step::Key(key)) if above.is_empty() => format!("{key:.MAX_NAME_CHARS$}"),
            (above, Step::Key(key)) => format!("{above}.{key:.MAX_NAME_CHARS$}"),
            (above, Step::Index(index)) => format!("{above}[{index}]"),
        }
    }

    fn report(&self, severity: Severity, message: String, help: String) {
        let Reader { errors, warnings, .. } = self.reader;
        let count = if severity == Severity::Error { errors } else { warnings };
        if count.get() >= MAX_DIAGNOSTICS {
            return;
        }
        let (file, key, line) = (self.reader.file.into(), self.key(), self.line);
        let mut found = self.reader.found.borrow_mut();
        let order = found.len();
        found.entry(Diagnostic { severity, message, file, key, line, help }).or_insert(order);
        count.set(count.get() + found.len() - order);
    }

    pub fn error(&self, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Error, message.into(), help.into());
    }

    pub fn warn(&self, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Warning, message.into(), help.into());
    }

    pub fn at_most(&self, count: usize, limit: usize, things: &str) {
        if count > limit {
            self.error(
                format!("{count} {things} are more than the limit of {limit}"),
                format!("list at most {limit}"),
            );
        }
    }

    /// Notes that this list item has no counterpart in the model.
    pub fn skip(&self) {
        self.reader.skipped.borrow_mut().insert(self.address());
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self.node).addr()
    }

    fn child(self: &Rc<Self>, step: Step<'a>, node: &'a Node<'a>) -> Self {
        let (parent, line) = (Some((self.clone(), step)), node.line.or(self.line));
        Self { reader: self.reader, node, parent, line }
    }

    /// The last word of the key, for messages.
    fn word(&self) -> String {
        let key = self.key();
        let last = key.rsplit('.').next().unwrap_or_default();
        last.split('[').next().filter(|word| !word.is_empty()).unwrap_or("the file").into()
    }

    pub fn is_empty(&self) -> bool {
        is_empty(self.node)
    }

    /// Whether `items` would give any.
    pub fn has_items(&self) -> bool {
        match &self.node.value {
            Value::List(nodes) => !nodes.iter().all(is_empty),
            _ => !self.is_empty(),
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
        if self.reader.has_given_up() {
            return None;
        }
        parser(self.verbatim()?.trim()).map_err(report).ok()
    }

    /// The items of a list, or a single value as a list of one.
    pub fn all_items(&self) -> Vec<Self> {
        let Value::List(nodes) = &self.node.value else { return vec![self.clone()] };
        let list = Rc::new(self.clone());
        nodes.iter().enumerate().map(|(index, node)| list.child(Step::Index(index), node)).collect()
    }

    /// As `all_items`, less the empty ones that commenting out a value leaves behind.
    pub fn items(&self) -> Vec<Self> {
        let mut items = self.all_items();
        items.retain(|item| !item.is_empty());
        items
    }

    /// Keys of the user's own choosing, with their values.
    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let Value::Map(entries) = &self.node.value else {
            let help = "write `name: value` on each line, with a space after the colon";
            self.error(format!("{}: expected names with values", self.word()), help);
            return Vec::new();
        };
        let map = Rc::new(self.clone());
        entries.iter().map(|(key, node)| (&**key, map.child(Step::Key(key), node))).collect()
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

    /// Reports any key that is not among `keys`.
    pub fn table(&self, keys: &'static [&'static str]) -> Table<'a> {
        let table = self.unchecked_table(keys);
        match &self.node.value {
            Value::Map(entries) => table.check_keys(entries),
            _ if self.is_empty() => {}
            _ => self.error(
                format!("{}: expected keys with values", self.word()),
                format!(
                    "write `key: value`, with a space after the colon; the keys here are {}",
                    keys.join(", ")
                ),
            ),
        }
        table
    }

    fn unchecked_table(&self, keys: &'static [&'static str]) -> Table<'a> {
        Table { keys, own: Rc::new(self.clone()), inherited: None }
    }

    fn lookup(self: &Rc<Self>, key: &str) -> Option<Self> {
        let Value::Map(entries) = &self.node.value else { return None };
        let (key, node) = entries.iter().find(|(other, _)| other == key)?;
        Some(self.child(Step::Key(key), node))
    }
}

fn is_empty(node: &Node<'_>) -> bool {
    match &node.value {
        Value::Empty => true,
        Value::Text(text) => text.trim().is_empty(),
        Value::List(_) | Value::Map(_) => false,
    }
}

/// Keys with values, over those of `defaults`. An empty key counts as absent.
pub struct Table<'a> {
    keys: &'static [&'static str],
    pub own: Rc<Field<'a>>,
    inherited: Option<Rc<Field<'a>>>,
}

impl<'a> Table<'a> {
    pub fn over(self, defaults: Option<&Self>) -> Self {
        Self { inherited: defaults.map(|defaults| defaults.own.clone()), ..self }
    }

    fn check_keys(&self, entries: &'a [Pair<'a>]) {
        let mut seen = HashSet::new();
        for (position, (key, node)) in entries.iter().enumerate() {
            if self.own.reader.has_given_up() {
                return;
            }
            let place = |key| self.own.child(Step::Key(key), node);
            // As in Compose files, `x-` keys at the top hold anchors.
            let holds_anchors = self.own.parent.is_none() && key.starts_with("x-");
            let known = holds_anchors || self.keys.contains(&&**key);
            if !known && let Some((word, _)) = key.split_once([':', '=', ' ', '\u{a0}']) {
                // What follows is a value that has run into its key, and may be a secret.
                let help = format!("write `{word}: VALUE`, with a colon and then a plain space");
                place(word)
                    .error(format!("key {} runs into other text", values::quote(word)), help);
            } else if !seen.insert(key) {
                let help = "keep one of them; if this starts a new list item, put `- ` before it";
                place(key).error(format!("key {} is given twice", values::quote(key)), help);
            } else if !known {
                // Guessing is slow, and a table this long is no matter of spelling.
                let likely = self.keys.iter().copied().filter(|_| position < 100);
                let known = foreign_keys::synonym(key).filter(|ours| self.keys.contains(ours));
                let help = match (foreign_keys::advice(key), known.or_else(|| nearest(key, likely)))
                {
                    (Some(advice), _) => advice.into(),
                    (None, Some(known)) => format!("did you mean `{known}`?"),
                    (None, None) => {
                        format!("check its indentation; the keys here are {}", self.keys.join(", "))
                    }
                };
                place(key).error(format!("unknown key {}", values::quote(key)), help);
            }
        }
    }

    fn layers(&self, key: &str) -> impl Iterator<Item = Field<'a>> {
        debug_assert!(self.keys.contains(&key), "{key} is not among this table's keys");
        std::iter::once(&self.own).chain(&self.inherited).filter_map(move |map| map.lookup(key))
    }

    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.layers(key).find(|field| !field.is_empty())
    }

    /// For the few keys whose being empty must not pass for their being absent.
    pub fn get_even_if_empty(&self, key: &str) -> Option<Field<'a>> {
        self.layers(key).next()
    }

    /// For the keys in which white space and `""` are values too.
    pub fn get_even_if_blank(&self, key: &str) -> Option<Field<'a>> {
        self.layers(key).find(|field| !matches!(field.node.value, Value::Empty))
    }

    pub fn get_own(&self, key: &str) -> Option<Field<'a>> {
        self.own.lookup(key).filter(|field| !field.is_empty())
    }

    /// Where to report a fault with `key`, whether or not it was given.
    pub fn at(&self, key: &str) -> Field<'a> {
        self.get(key).unwrap_or_else(|| Field::clone(&self.own))
    }

    /// Whether `key` has a value. It is an error if not.
    pub fn require(&self, key: &str, example: &str) -> bool {
        let given = self.get(key).is_some_and(|field| field.has_items());
        if !given && (self.own.is_map() || self.own.is_empty()) {
            self.at(key)
                .error(format!("`{key}` is missing"), format!("add it, as in `{key}: {example}`"));
        }
        given
    }

    /// A nested table, merged key by key with the one under `defaults`. That one's keys are
    /// checked when `defaults` itself is read.
    pub fn table(&self, key: &str, keys: &'static [&'static str]) -> Option<Self> {
        let inherited = self.inherited.as_ref().and_then(|map| map.lookup(key));
        let inherited = inherited.filter(|field| !field.is_empty());
        let inherited = inherited.map(|field| field.unchecked_table(keys));
        match self.get_own(key) {
            Some(own) => Some(own.table(keys).over(inherited.as_ref())),
            None => inherited,
        }
    }

    /// A nested table that has nothing in it when the key is absent.
    pub fn table_or_empty(&self, key: &'static str, keys: &'static [&'static str]) -> Self {
        static NOTHING: Node<'_> = Node { line: None, value: Value::Empty };
        let empty = || self.own.child(Step::Key(key), &NOTHING).unchecked_table(keys);
        self.table(key, keys).unwrap_or_else(empty)
    }

    /// The tables that the model's list under `key` was read from, in the same order.
    pub fn places(&self, key: &str, keys: &'static [&'static str]) -> Vec<Self> {
        let skipped = self.own.reader.skipped.borrow();
        let items = self.items(key).into_iter().filter(|item| !skipped.contains(&item.address()));
        items.map(|item| item.unchecked_table(keys)).collect()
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
}
