//! Turns YAML into a tree of text. The only file that names the YAML library.
//!
//! Scalars are kept exactly as they were typed, but the library turns the password `0x10` into 16,
//! and `1.10` into 1.1. If it meets a scalar whose spelling is lost in that way, the file is read
//! a second time, and those scalars are asked for as text.

mod guard;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use lb_core::diagnostic::Diagnostic;
use lb_core::limits::{MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_VALUES};

#[derive(Debug, Default)]
pub struct Node<'a> {
    pub line: Option<usize>,
    pub value: Value<'a>,
}

#[derive(Debug, Default)]
pub enum Value<'a> {
    #[default]
    Empty,
    Text(Cow<'a, str>),
    List(Vec<Node<'a>>),
    /// In the file's order, duplicates included, with merge keys applied.
    Map(Vec<Pair<'a>>),
}

pub type Pair<'a> = (Cow<'a, str>, Node<'a>);

impl Node<'_> {
    /// How many values, and how many bytes of text, it holds.
    pub fn size(&self) -> (usize, usize) {
        let add = |(values, bytes), (more, longer)| (values + more, bytes + longer);
        match &self.value {
            Value::Empty => (1, 0),
            Value::Text(text) => (1, text.len()),
            Value::List(items) => items.iter().map(Self::size).fold((1, 0), add),
            Value::Map(entries) => {
                entries.iter().map(|(key, node)| add((1, key.len()), node.size())).fold((1, 0), add)
            }
        }
    }
}

pub fn too_much(values: usize, bytes: usize) -> Option<String> {
    (values > MAX_VALUES || bytes > MAX_EXPANDED_BYTES).then(|| {
        format!("expands to more than {MAX_VALUES} values or {} MiB", MAX_EXPANDED_BYTES >> 20)
    })
}

pub fn parse<'a>(text: &'a str, file: &str) -> Result<Node<'a>, Diagnostic> {
    let mut documents = parse_all(text, file)?;
    if documents.len() > 1 {
        let help = "remove the `---` line between them, and join their keys";
        return Err(Diagnostic::error(file, "the file holds more than one YAML document", help));
    }
    Ok(documents.pop().unwrap_or_default())
}

/// Every document that is not empty.
pub fn parse_all<'a>(text: &'a str, file: &str) -> Result<Vec<Node<'a>>, Diagnostic> {
    guard::refuse_costly(text, file)?;
    let first = Pass::new(text, Vec::new());
    let documents = first.read(file)?;
    let lost = first.lost.take();
    if lost.is_empty() {
        return Ok(documents);
    }
    drop((documents, first));
    Pass::new(text, lost).read(file)
}

fn too_deep() -> String {
    format!("values are nested more than {MAX_DEPTH} deep")
}

fn explain(error: &serde_yaml::Error, text: &str, file: &str) -> Diagnostic {
    let line = error.location().map(|location| location.line());
    let typed = line.and_then(|line| text.lines().nth(line.saturating_sub(1))).unwrap_or_default();
    let cause = error.to_string();
    // The library puts the whole path first, which here says nothing.
    let cause = cause.find(&too_deep()).map_or(&*cause, |start| &cause[start..]);
    let help = if cause.contains("nested more") || cause.contains("recursion limit") {
        "look for an alias inside its own anchor, or for brackets left open"
    } else if cause.contains("expands to") || cause.contains("repetition limit") {
        "use fewer aliases, and put shared keys under `defaults`"
    } else if cause.contains("unknown anchor") {
        "define the anchor with `&name` above its use, and quote any value that starts with `*`"
    } else if cause.contains("scanning an alias") {
        "quote any value that starts with `*`, as in \"*.apps.lab.test\""
    } else if cause.contains("tags such as") {
        "remove the tag, or quote a value that starts with `!`"
    } else if text.contains("{{") || text.contains("{%") {
        "if this is a template, give the file that is rendered from it; if not, check this line's quotes"
    } else if text.lines().any(|line| line.starts_with("```")) {
        "remove the ``` lines that came with the pasted text"
    } else if text.contains('\u{a0}') {
        "replace the file's no-break spaces (U+00A0), which come with text pasted from a page, by plain ones"
    } else if typed.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes, which come with text pasted from a document, by straight ones"
    } else if text.lines().any(|line| line.trim_start().starts_with("//")) {
        "remove the `//` comments, or start them with #"
    } else if typed.chars().take_while(|c| c.is_whitespace()).any(|c| c != ' ') {
        "indent with plain spaces, not with tabs"
    } else if typed.contains("::") {
        "put IPv6 addresses in quotes, and check the indentation"
    } else {
        "check the indentation, brackets and quotes on this line and the one before"
    };
    Diagnostic { line, ..Diagnostic::error(file, format!("cannot read the YAML: {cause}"), help) }
}

/// One reading of the file. Keys and values are numbered in the order that they are met.
struct Pass<'a> {
    text: &'a str,
    line_starts: Vec<u32>,
    values: Cell<usize>,
    bytes: Cell<usize>,
    /// The scalars to ask for as text, in ascending order.
    as_text: Vec<usize>,
    /// The scalars whose spelling this pass has lost.
    lost: RefCell<Vec<usize>>,
}

impl<'a> Pass<'a> {
    fn new(text: &'a str, as_text: Vec<usize>) -> Self {
        let line_starts = std::iter::once(0)
            .chain(text.match_indices('\n').map(|(at, _)| at as u32 + 1))
            .collect();
        let (values, bytes, lost) = Default::default();
        Self { text, line_starts, values, bytes, as_text, lost }
    }

    fn read(&self, file: &str) -> Result<Vec<Node<'a>>, Diagnostic> {
        let mut found = Vec::new();
        for document in serde_yaml::Deserializer::from_str(self.text) {
            let node = NodeSeed { pass: self, depth: 0, role: Role::Item }
                .deserialize(document)
                .map_err(|error| explain(&error, self.text, file))?;
            found.extend(Some(node).filter(|node| !matches!(node.value, Value::Empty)));
        }
        Ok(found)
    }

    /// The library lends out slices of the input, whose address gives their place.
    fn offset_of(&self, slice: &str) -> Option<usize> {
        let offset = slice.as_ptr().addr().checked_sub(self.text.as_ptr().addr())?;
        (offset <= self.text.len()).then_some(offset)
    }

    fn line_of(&self, slice: &str) -> Option<usize> {
        let offset = self.offset_of(slice)?;
        Some(self.line_starts.partition_point(|start| *start as usize <= offset))
    }

    /// The word that follows `key` and its colon on the same line.
    fn word_after(&self, key: &str) -> Option<&'a str> {
        let rest = self.text.get(self.offset_of(key)? + key.len()..)?;
        let rest = rest.strip_prefix(['"', '\'']).unwrap_or(rest);
        rest.strip_prefix(':')?.trim_start_matches(' ').split([' ', '\n', ',', ']', '}']).next()
    }

    fn spend<E: de::Error>(&self, values: usize, bytes: usize) -> Result<(), E> {
        self.values.set(self.values.get() + values);
        self.bytes.set(self.bytes.get() + bytes);
        too_much(self.values.get(), self.bytes.get())
            .map_or(Ok(()), |excess| Err(E::custom(format!("the file {excess}"))))
    }
}

#[derive(Clone, Copy)]
enum Role<'p> {
    Item,
    Key,
    ValueOf(&'p str),
}

#[derive(Clone, Copy)]
struct NodeSeed<'p, 'a> {
    pass: &'p Pass<'a>,
    depth: usize,
    role: Role<'p>,
}

impl<'a> DeserializeSeed<'a> for NodeSeed<'_, 'a> {
    type Value = Node<'a>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Node<'a>, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(too_deep()));
        }
        self.pass.spend(1, 0)?;
        let inner = Self { depth: self.depth + 1, ..self };
        match self.pass.as_text.binary_search(&self.pass.values.get()) {
            Ok(_) => deserializer.deserialize_str(inner),
            Err(_) => deserializer.deserialize_any(inner),
        }
    }
}

impl<'a> NodeSeed<'_, 'a> {
    /// For a scalar that the library has converted. Mostly it stands right after its key, in its
    /// usual spelling.
    fn converted(self, value: impl ToString) -> Node<'a> {
        let typed = match self.role {
            Role::ValueOf(key) => self.pass.word_after(key),
            Role::Item | Role::Key => None,
        };
        let typed = typed.filter(|typed| *typed == value.to_string());
        if typed.is_none() {
            self.pass.lost.borrow_mut().push(self.pass.values.get());
        }
        Node { line: None, value: Value::Text(typed.unwrap_or_default().into()) }
    }
}

macro_rules! visit_converted {
    ($($method:ident: $type:ty),+) => {
        $(fn $method<E>(self, value: $type) -> Result<Node<'a>, E> {
            Ok(self.converted(value))
        })+
    };
}

impl<'a> Visitor<'a> for NodeSeed<'_, 'a> {
    type Value = Node<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or keys")
    }

    visit_converted!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_borrowed_str<E: de::Error>(self, text: &'a str) -> Result<Node<'a>, E> {
        self.pass.spend(0, text.len())?;
        Ok(Node { line: self.pass.line_of(text), value: Value::Text(text.into()) })
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node<'a>, E> {
        self.pass.spend(0, text.len())?;
        Ok(Node { line: None, value: Value::Text(text.to_owned().into()) })
    }

    fn visit_unit<E>(self) -> Result<Node<'a>, E> {
        Ok(match self.role {
            Role::Key => self.converted("null"),
            Role::Item | Role::ValueOf(_) => Node::default(),
        })
    }

    fn visit_none<E>(self) -> Result<Node<'a>, E> {
        Ok(Node::default())
    }

    fn visit_enum<A: de::EnumAccess<'a>>(self, _: A) -> Result<Node<'a>, A::Error> {
        Err(de::Error::custom("tags such as `!vault` are not supported"))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Node<'a>, A::Error> {
        let mut nodes = Vec::new();
        while let Some(node) = items.next_element_seed(Self { role: Role::Item, ..self })? {
            nodes.push(node);
        }
        nodes.shrink_to_fit();
        Ok(Node { line: nodes.first().and_then(|node| node.line), value: Value::List(nodes) })
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<Node<'a>, A::Error> {
        let (mut own, mut merged) = (Vec::new(), Vec::new());
        while let Some(key) = entries.next_key_seed(Self { role: Role::Key, ..self })? {
            let Node { line, value: Value::Text(key) } = key else {
                return Err(de::Error::custom(
                    "a key must be a word; is this a template that was never filled in?",
                ));
            };
            let seed = NodeSeed { pass: self.pass, depth: self.depth, role: Role::ValueOf(&key) };
            let value = entries.next_value_seed(seed)?.value;
            match (&*key, value) {
                ("<<", Value::List(sources)) => {
                    merged.extend(sources.into_iter().map(|source| source.value))
                }
                ("<<", source) => merged.push(source),
                (_, value) => own.push((key, Node { line, value })),
            }
        }
        let mut taken = HashSet::new();
        let mut noted = 0;
        for source in merged {
            let Value::Map(inherited) = source else {
                return Err(de::Error::custom(
                    "`<<` takes an alias of keys, or a list of such aliases",
                ));
            };
            taken.extend(own[noted..].iter().map(|(key, _)| key.clone()));
            noted = own.len();
            own.extend(inherited.into_iter().filter(|(key, _)| !taken.contains(key)));
        }
        own.shrink_to_fit();
        Ok(Node { line: own.first().and_then(|(_, node)| node.line), value: Value::Map(own) })
    }
}
