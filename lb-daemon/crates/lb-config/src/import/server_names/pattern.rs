//! The patterns that other proxies match a name against, as far as `server_names` can follow them.

use crate::values;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Exact,
    /// Any name under the domain.
    Under,
    /// One label, and then the domain.
    OneUnder,
    /// Any name that ends in the text, even within a label.
    Suffix,
    /// Any name that has these whole labels anywhere.
    Labels,
}

#[derive(Clone, Debug)]
pub struct Pattern {
    pub shape: Shape,
    /// A valid name, in lower case.
    pub domain: String,
    /// A regular expression had a bare dot, which matches any character.
    has_bare_dot: bool,
}

/// What stands before the dot of a domain in a regular expression, for any number of labels.
const ANY_LABELS: [&str; 4] = [".*", ".+", "(.*)", "(.+)"];
const ONE_LABEL: [&str; 6] = ["[^.]+", r"[^\.]+", "[^.]*", r"[^\.]*", "([^.]+)", r"([^\.]+)"];
/// What stands before a domain for the domain itself and every name under it.
const OPTIONAL_LABELS: [&str; 5] =
    [r"^(.*\.)?", r"^(.+\.)?", r"^(?:.*\.)?", r"^(?:.+\.)?", r"(^|\.)"];

/// Each choice copies the rest of its expression.
const MAX_CHOICES: usize = 32;

impl Pattern {
    pub fn new(shape: Shape, text: &str) -> Option<Self> {
        let domain = values::server_name(text).ok().filter(|name| !name.starts_with('*'))?;
        // Such a text stands for a part of many names, and not for a domain.
        let is_fragment = match shape {
            Shape::Suffix | Shape::Labels => {
                domain.starts_with(['-', '_']) || !domain.contains('.')
            }
            _ => false,
        };
        (!is_fragment).then_some(Self { shape, domain, has_bare_dot: false })
    }

    /// For the end of a name, with or without a dot before it.
    pub fn ending(text: &str) -> Option<Self> {
        match text.strip_prefix('.') {
            Some(domain) => Self::new(Shape::Under, domain),
            None => Self::new(Shape::Suffix, text),
        }
    }

    /// For a regular expression that ends in `$`, and spells out names or a domain.
    pub fn from_regex(regex: &str) -> Option<Vec<Self>> {
        let regex = regex.strip_suffix('$')?;
        if let Some(domain) = OPTIONAL_LABELS.iter().find_map(|start| regex.strip_prefix(start)) {
            return [Shape::Exact, Shape::Under]
                .map(|shape| Self::literal(shape, domain))
                .into_iter()
                .collect();
        }
        let (is_anchored, rest) = regex.strip_prefix('^').map_or((false, regex), |it| (true, it));
        let one = if is_anchored { Shape::OneUnder } else { Shape::Under };
        for (starts, shape) in [(&ANY_LABELS[..], Shape::Under), (&ONE_LABEL[..], one)] {
            let Some(rest) = starts.iter().find_map(|start| rest.strip_prefix(start)) else {
                continue;
            };
            let pattern = match rest.strip_prefix(r"\.") {
                Some(domain) => Self::literal(shape, domain)?,
                None => {
                    Self { has_bare_dot: true, ..Self::literal(shape, rest.strip_prefix('.')?)? }
                }
            };
            return Some(vec![pattern]);
        }
        if !is_anchored {
            let under = rest.strip_prefix(r"\.").map(|domain| (Shape::Under, domain));
            let (shape, text) = under.unwrap_or((Shape::Suffix, rest));
            return Some(vec![Self::literal(shape, text)?]);
        }
        // One group of choices, as in `^(api|api-int)\.lab\.test$` or `^(www\.)?lab\.test$`.
        let Some((before, rest)) = rest.split_once('(') else {
            return Some(vec![Self::literal(Shape::Exact, rest)?]);
        };
        let (group, after) = rest.strip_prefix("?:").unwrap_or(rest).split_once(')')?;
        let (nothing, after) = after.strip_prefix('?').map_or((None, after), |it| (Some(""), it));
        let choices: Vec<_> = group.split('|').chain(nothing).collect();
        let name = |choice: &&str| Self::literal(Shape::Exact, &format!("{before}{choice}{after}"));
        (choices.len() <= MAX_CHOICES).then(|| choices.iter().map(name).collect())?
    }

    /// The steps that the choices in these words can take, if they are regular expressions.
    pub fn cost_of_choices(words: &[String]) -> usize {
        words.iter().map(|word| 200 * word.matches('|').count()).sum()
    }

    fn literal(shape: Shape, regex: &str) -> Option<Self> {
        let has_bare_dot = regex.matches('.').count() > regex.matches(r"\.").count();
        let pattern = Self::new(shape, &regex.replace(r"\.", ".").replace(r"\-", "-"))?;
        Some(Self { has_bare_dot, ..pattern })
    }

    /// As the old proxy judged it.
    pub fn matches(&self, name: &str) -> bool {
        let start = name.strip_suffix(&self.domain);
        let labels = start.and_then(|start| start.strip_suffix('.'));
        match self.shape {
            Shape::Exact => start == Some(""),
            Shape::Under => labels.is_some(),
            Shape::OneUnder => labels.is_some_and(|labels| !labels.contains('.')),
            Shape::Suffix => start.is_some(),
            Shape::Labels => {
                let mut rests = std::iter::successors(Some(name), |it| Some(it.split_once('.')?.1));
                rests.any(|rest| {
                    rest.strip_prefix(&self.domain)
                        .is_some_and(|end| end.is_empty() || end.starts_with('.'))
                })
            }
        }
    }

    /// The entries of `server_names` that come nearest to it.
    pub fn server_names(&self) -> impl Iterator<Item = String> {
        let exact = !matches!(self.shape, Shape::Under | Shape::OneUnder);
        let wildcard = (self.shape != Shape::Exact).then(|| format!("*.{}", self.domain));
        exact.then(|| self.domain.clone()).into_iter().chain(wildcard)
    }

    /// What it matched that [`Self::server_names`] do not.
    pub fn remainder(&self) -> Option<String> {
        let domain = &self.domain;
        let others = match self.shape {
            Shape::Suffix => format!("such as x{domain}, where a label only ends in the pattern"),
            Shape::Labels => format!("such as {domain}.example, which go on after the pattern"),
            _ if self.has_bare_dot => format!("with another character for a dot of {domain}"),
            _ => return None,
        };
        Some(format!("names {others}, no longer match"))
    }
}
