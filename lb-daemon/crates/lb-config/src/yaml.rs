//! Turns YAML into a tree of text. The only file that names the YAML library.
//!
//! The document is read twice: once for its shape, then for each scalar exactly as it was typed.
//! A single pass would turn the password `0x10` into 16, and `1.10` into 1.1.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use lb_core::diagnostic::Diagnostic;
use lb_core::limits::{MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_VALUES};

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub line: Option<usize>,
    pub value: Value,
}

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Empty,
    Text(String),
    List(Vec<Node>),
    /// In the file's order, duplicates included, with merge keys applied.
    Map(Vec<(String, Node)>),
}

impl Node {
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

pub fn parse(text: &str, file: &str) -> Result<Node, Diagnostic> {
    refuse_runaway_brackets(text, file)?;
    let source = Source::new(text);
    let explain = |error| explain(&error, text, file);
    let mut found = None;
    let documents =
        serde_yaml::Deserializer::from_str(text).zip(serde_yaml::Deserializer::from_str(text));
    for (first, second) in documents {
        let shape = ShapeOf { source: &source, depth: 0 }.deserialize(first).map_err(explain)?;
        if matches!(shape, Shape::Empty) {
            continue;
        }
        if found.is_some() {
            let help = "remove the `---` line between them, and join their keys";
            return Err(Diagnostic::error(
                file,
                "the file holds more than one YAML document",
                help,
            ));
        }
        found = Some(Fill { source: &source, shape: &shape }.deserialize(second).map_err(explain)?);
    }
    Ok(found.unwrap_or_default())
}

/// The library's time grows with the square of bracket depth, before it reports anything. Plain
/// text may hold brackets too, hence the margin.
fn refuse_runaway_brackets(text: &str, file: &str) -> Result<(), Diagnostic> {
    let (mut depth, mut previous, mut bytes) = (0_usize, b' ', text.bytes());
    // The byte that ends the quotes or the comment that we are in.
    let mut closer = None;
    while let Some(byte) = bytes.next() {
        let starts_word = previous.is_ascii_whitespace();
        match (closer, byte) {
            (Some(b'"'), b'\\') => _ = bytes.next(),
            (Some(_), _) => closer = closer.filter(|closer| *closer != byte),
            (None, b'"' | b'\'') if starts_word || b"[{,:'".contains(&previous) => {
                closer = Some(byte);
            }
            (None, b'#') if starts_word => closer = Some(b'\n'),
            (None, b'[' | b'{') => depth += 1,
            (None, b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        previous = byte;
        if depth > MAX_DEPTH * 2 {
            return Err(Diagnostic::error(
                file,
                too_deep(),
                "close the brackets that are left open",
            ));
        }
    }
    Ok(())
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
    } else if cause.contains("tags such as") {
        "remove the tag, or quote a value that starts with `!`"
    } else if text.lines().any(|line| line.starts_with("```")) {
        "remove the ``` lines that came with the pasted text"
    } else if text.contains('\u{a0}') {
        "replace the file's no-break spaces (U+00A0), which come with text pasted from a page, by plain ones"
    } else if typed.chars().take_while(|c| c.is_whitespace()).any(|c| c != ' ') {
        "indent with plain spaces, not with tabs"
    } else if typed.contains("::") {
        "put IPv6 addresses in quotes, and check the indentation"
    } else {
        "check the indentation, brackets and quotes on this line and the one before"
    };
    Diagnostic { line, ..Diagnostic::error(file, format!("cannot read the YAML: {cause}"), help) }
}

struct Source<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
    values: Cell<usize>,
    bytes: Cell<usize>,
}

impl<'a> Source<'a> {
    fn new(text: &'a str) -> Self {
        let line_starts =
            std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { text, line_starts, values: Cell::new(0), bytes: Cell::new(0) }
    }

    /// The library lends out slices of the input, whose address gives their place.
    fn line_of(&self, slice: &str) -> Option<usize> {
        let offset = slice.as_ptr().addr().checked_sub(self.text.as_ptr().addr())?;
        (offset <= self.text.len())
            .then(|| self.line_starts.partition_point(|start| *start <= offset))
    }

    fn spend<E: de::Error>(&self, values: usize, bytes: usize) -> Result<(), E> {
        self.values.set(self.values.get() + values);
        self.bytes.set(self.bytes.get() + bytes);
        too_much(self.values.get(), self.bytes.get())
            .map_or(Ok(()), |excess| Err(E::custom(format!("the file {excess}"))))
    }
}

enum Shape {
    Empty,
    Scalar,
    List(Vec<Shape>),
    Map(Vec<Shape>),
}

#[derive(Clone, Copy)]
struct ShapeOf<'a> {
    source: &'a Source<'a>,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for ShapeOf<'_> {
    type Value = Shape;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Shape, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(too_deep()));
        }
        self.source.spend(1, 0)?;
        deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),+) => {
        $(fn $method<E>(self, _: $type) -> Result<Shape, E> {
            Ok(Shape::Scalar)
        })+
    };
}

impl<'de> Visitor<'de> for ShapeOf<'_> {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or keys")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Shape, E> {
        self.source.spend(0, text.len()).map(|()| Shape::Scalar)
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Empty)
    }

    fn visit_none<E>(self) -> Result<Shape, E> {
        Ok(Shape::Empty)
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<Shape, A::Error> {
        Err(de::Error::custom("tags such as `!vault` are not supported"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some(shape) = items.next_element_seed(self)? {
            shapes.push(shape);
        }
        Ok(Shape::List(shapes))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some(key) = entries.next_key_seed(self)? {
            if matches!(key, Shape::List(_) | Shape::Map(_)) {
                return Err(de::Error::custom(
                    "a key must be a word; is this a template that was never filled in?",
                ));
            }
            shapes.push(entries.next_value_seed(self)?);
        }
        Ok(Shape::Map(shapes))
    }
}

#[derive(Clone, Copy)]
struct Fill<'a> {
    source: &'a Source<'a>,
    shape: &'a Shape,
}

impl<'a> Fill<'a> {
    fn children(self) -> impl Iterator<Item = Self> {
        let shapes = match self.shape {
            Shape::List(shapes) | Shape::Map(shapes) => shapes.as_slice(),
            Shape::Empty | Shape::Scalar => &[],
        };
        shapes.iter().map(move |shape| Self { shape, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Fill<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        match self.shape {
            Shape::Scalar => deserializer.deserialize_str(self),
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Fill<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or keys")
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node { line: self.source.line_of(text), value: Value::Text(text.into()) })
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let mut nodes = Vec::new();
        for child in self.children() {
            nodes.extend(items.next_element_seed(child)?);
        }
        Ok(Node { line: nodes.first().and_then(|node| node.line), value: Value::List(nodes) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let mut own = Vec::new();
        let mut merged = Vec::new();
        for child in self.children() {
            let Some(Node { line, value: Value::Text(key) }) =
                entries.next_key_seed(Fill { shape: &Shape::Scalar, ..self })?
            else {
                break;
            };
            let value = entries.next_value_seed(child)?.value;
            match (key.as_str(), value) {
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
        Ok(Node { line: own.first().and_then(|(_, node)| node.line), value: Value::Map(own) })
    }
}
