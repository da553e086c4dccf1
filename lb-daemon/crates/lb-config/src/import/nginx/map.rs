//! A `map` of `$ssl_preread_server_name`, as routes by name.

use std::collections::HashMap;

use crate::import::report::{Findings, Loss, Place, Report};
use crate::import::server_names::{self, Mention, Pattern, Route, Shape, wildcards_over};
use crate::import::tree::Statement;
use crate::values::quote;

/// The name of the variable that a word starts with, and the rest of the word.
pub fn variable(word: &str) -> Option<(String, &str)> {
    let word = word.strip_prefix('$')?;
    let (name, rest) = match word.strip_prefix('{') {
        Some(braced) => braced.split_once('}')?,
        None => word.split_at(
            word.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(word.len()),
        ),
    };
    Some((name.to_ascii_lowercase(), rest))
}

pub fn is_by_name(map: &Statement) -> bool {
    variable(map.value())
        .is_some_and(|(name, rest)| name == "ssl_preread_server_name" && rest.is_empty())
}

#[derive(Default)]
struct Map<'a> {
    patterns: Vec<(Pattern, &'a Place)>,
    /// By name or wildcard.
    values: HashMap<String, &'a str>,
    regexes: Vec<(Pattern, &'a str)>,
    default: &'a str,
}

impl<'a> Map<'a> {
    fn read(map: &'a Statement, found: &mut Findings) -> Result<Self, (Place, String)> {
        let (mut read, mut has_wildcards, mut nameless) = (Self::default(), false, None);
        for line in &map.block {
            let refuse = |cause: &str| (line.place.clone(), format!("the `map` {cause}"));
            let (key, value) = match line.parts()[..] {
                ["hostnames"] => {
                    has_wildcards = true;
                    continue;
                }
                ["volatile"] => continue,
                [_, value] if value.contains('$') => {
                    return Err(refuse(
                        "builds its value from a variable, which Fairlead cannot do",
                    ));
                }
                [key, value] => (key, value),
                _ => return Err(refuse("has a line that is not a name and a value")),
            };
            if key == "default" {
                read.default = value;
            } else if key.is_empty() {
                nameless = Some((
                    value,
                    refuse(
                        "tells a client with no name from one with an unknown name, which Fairlead cannot do",
                    ),
                ));
            } else if !has_wildcards && key.starts_with(['*', '.']) {
                found.note(&line.place, "without `hostnames` above it, this wildcard matched no name, so it is not listed");
            } else if read.add(key, value, &line.place).is_none() {
                return Err(refuse(&format!(
                    "matches {}, which is neither a name nor all of a domain",
                    quote(key)
                )));
            }
        }
        match nameless {
            Some((value, refusal)) if value != read.default => Err(refusal),
            _ => Ok(read),
        }
    }

    fn add(&mut self, key: &str, value: &'a str, place: &'a Place) -> Option<()> {
        let patterns = if let Some(regex) = key.strip_prefix('~') {
            // Without the star it is matched by case, and Fairlead ignores case.
            let has_case = !regex.starts_with('*') && regex.contains(char::is_uppercase);
            let patterns = Pattern::from_regex(regex.strip_prefix('*').unwrap_or(regex))
                .filter(|_| !has_case)?;
            self.regexes.extend(patterns.iter().map(|pattern| (pattern.clone(), value)));
            patterns
        } else {
            let (shapes, domain): (&[Shape], _) =
                match (key.strip_prefix("*."), key.strip_prefix('.')) {
                    (Some(domain), _) => (&[Shape::Under], domain),
                    (_, Some(domain)) => (&[Shape::Exact, Shape::Under], domain),
                    _ => (&[Shape::Exact], key.strip_prefix('\\').unwrap_or(key)),
                };
            let patterns: Vec<_> =
                shapes.iter().map(|shape| Pattern::new(*shape, domain)).collect::<Option<_>>()?;
            for name in patterns.iter().flat_map(Pattern::server_names) {
                self.values.entry(name).or_insert(value);
            }
            patterns
        };
        self.patterns.extend(patterns.into_iter().map(|pattern| (pattern, place)));
        Some(())
    }

    /// nginx tries the name, the longest wildcard, and then each regular expression in order.
    fn value(&self, name: &str) -> &'a str {
        let listed = self
            .values
            .get(name)
            .or_else(|| wildcards_over(name).find_map(|it| self.values.get(&it)));
        let matched =
            || self.regexes.iter().find(|(it, _)| it.matches(name)).map(|(_, value)| value);
        listed.or_else(matched).unwrap_or(&self.default)
    }
}

/// Each target is a value with `suffix` after it, as in `proxy_pass $backend:443`.
pub fn routes(
    map: &Statement,
    suffix: &str,
    found: &mut Findings,
    report: &mut Report,
) -> Result<Vec<Route<String>>, (Place, String)> {
    let choices: usize = map.block.iter().map(|line| Pattern::cost_of_choices(&line.words)).sum();
    if !report.spend(&map.place, 10 * map.cost() + choices) {
        return Ok(Vec::new());
    }
    let read = Map::read(map, found)?;
    if !report
        .spend(&map.place, read.patterns.len() * (200 + suffix.len() + 2 * read.regexes.len()))
    {
        return Ok(Vec::new());
    }
    let mention = |(pattern, place)| Mention { pattern, place, loss: Loss::Harmless };
    let mentions: Vec<_> =
        read.patterns.iter().map(|(pattern, place)| (pattern, *place)).map(mention).collect();
    // With an empty value, nginx closes the connection.
    let target = |name: &str| {
        Ok(Some(read.value(name)).filter(|it| !it.is_empty()).map(|it| format!("{it}{suffix}")))
    };
    server_names::routes(&mentions, target, found)
}
