//! Looks things up in another tool's YAML.

use super::Input;
use super::report::{Place, Report};
use crate::values::Problem;
use crate::yaml::{self, Node, Value};

pub fn parse<'a>(input: &'a Input, report: &mut Report) -> Option<Node<'a>> {
    yaml::parse(&input.text, &input.place.file).map_err(|error| report.errors.push(error)).ok()
}

/// A value with its key and place. One that is absent is empty, and has its parent's place.
#[derive(Clone)]
pub struct Item<'a> {
    pub key: &'a str,
    pub place: Place,
    value: &'a Value<'a>,
}

impl<'a> Item<'a> {
    pub fn root(input: &Input, node: &'a Node<'a>) -> Self {
        Self { key: "", place: input.place.clone(), value: &node.value }
    }

    fn child(&self, key: &'a str, node: &'a Node<'a>) -> Self {
        let place = node.line.map_or_else(|| self.place.clone(), |line| self.place.at(line));
        Self { key, place, value: &node.value }
    }

    pub fn entries(&self) -> Vec<Self> {
        let Value::Map(entries) = self.value else { return Vec::new() };
        entries.iter().map(|(key, node)| self.child(key, node)).collect()
    }

    /// Of a key that is given twice, Ansible and the installer both keep the last.
    pub fn get(&self, key: &'a str) -> Self {
        static NOTHING: Value<'_> = Value::Empty;
        let entries = if let Value::Map(entries) = self.value { &entries[..] } else { &[] };
        let found = entries.iter().rfind(|(other, _)| other == key);
        let found = found.map(|(_, node)| self.child(key, node));
        found.unwrap_or_else(|| Self { key, place: self.place.clone(), value: &NOTHING })
    }

    /// The items of a list, or a single value as a list of one.
    pub fn items(&self) -> Vec<Self> {
        let all = match self.value {
            Value::List(nodes) => nodes.iter().map(|node| self.child(self.key, node)).collect(),
            _ => vec![self.clone()],
        };
        all.into_iter().filter(|item| !item.is_empty()).collect()
    }

    /// The Kubernetes objects of a document, which may be a list of them.
    pub fn objects(&self) -> Vec<Self> {
        let with_members = |object: Self| object.get("items").items().into_iter().chain([object]);
        self.items().into_iter().flat_map(with_members).collect()
    }

    /// The entries of a ConfigMap or a Secret.
    pub fn data(&self) -> Vec<Self> {
        ["data", "stringData"].iter().flat_map(|key| self.get(key).entries()).collect()
    }

    /// Every value under `key`, at any depth.
    pub fn search(&self, key: &str) -> Vec<Self> {
        let inner = match self.value {
            Value::List(_) => self.items(),
            Value::Map(_) => self.entries(),
            Value::Text(_) | Value::Empty => return Vec::new(),
        };
        let look = |item: Self| if item.key == key { vec![item] } else { item.search(key) };
        inner.into_iter().flat_map(look).collect()
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.value, Value::Empty) || self.text().is_some_and(|text| text.trim().is_empty())
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    /// Whether it is more than empty lists and maps.
    pub fn has_text(&self) -> bool {
        match self.value {
            Value::List(_) => self.items().iter().any(Self::has_text),
            Value::Map(_) => self.entries().iter().any(|it| it.text().is_some() || it.has_text()),
            Value::Text(_) | Value::Empty => !self.is_empty(),
        }
    }

    pub fn text(&self) -> Option<&'a str> {
        if let Value::Text(text) = self.value { Some(text) } else { None }
    }

    pub fn optional<T>(
        &self,
        report: &mut Report,
        parser: impl FnOnce(&'a str) -> Result<T, Problem>,
    ) -> Option<T> {
        let read = match self.text() {
            _ if self.is_empty() => return None,
            Some(text) if text.contains("{{") => Err(Problem::new(
                "this is a template",
                "put the value itself in a copy of the file",
            )),
            Some(text) => parser(text.trim()),
            None => Err(Problem::new("expected a single value", "check the indentation")),
        };
        let named = |problem: Problem| Problem {
            message: format!("{}: {}", self.key, problem.message),
            ..problem
        };
        report.take(&self.place, read.map_err(named))
    }

    pub fn required<T>(
        &self,
        report: &mut Report,
        parser: impl FnOnce(&'a str) -> Result<T, Problem>,
    ) -> Option<T> {
        if self.is_empty() {
            let help = "add it, and check that the file is whole and rightly indented";
            report.error(&self.place, format!("`{}` is missing", self.key), help);
        }
        self.optional(report, parser)
    }
}
