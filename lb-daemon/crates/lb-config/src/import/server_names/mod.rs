//! Turns another proxy's routing by name into `server_names`.
//!
//! That proxy may take the first rule that matches, where Fairlead takes the most specific name.
//! So no rule is translated. The old rules are asked where each name that they mention goes, and
//! a wildcard stands for the names under it that nothing else mentions.

mod pattern;

use std::collections::HashMap;
use std::hash::Hash;

pub use pattern::{Pattern, Shape};

use super::report::{Findings, Loss, Place};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route<T> {
    /// Empty for the route that takes every other name.
    pub names: Vec<String>,
    pub target: T,
}

/// A pattern in the old rules.
pub struct Mention<'a> {
    pub pattern: &'a Pattern,
    pub place: &'a Place,
    /// What it means that the pattern is only nearly followed.
    pub loss: Loss,
}

/// `target` says where a name went, with `None` if it was refused. It is asked about the empty
/// name for all that no pattern matches. The error says why the port cannot be carried over.
pub fn routes<T: Clone + Eq + Hash, E: From<(Place, String)>>(
    mentions: &[Mention<'_>],
    mut target: impl FnMut(&str) -> Result<Option<T>, E>,
    found: &mut Findings,
) -> Result<Vec<Route<T>>, E> {
    let rest = target("")?;
    let (mut targets, mut order) = (HashMap::new(), Vec::new());
    for Mention { pattern, place, loss } in mentions {
        for name in pattern.server_names() {
            if !targets.contains_key(&name) {
                targets.insert(name.clone(), target(&name)?);
                order.push((name, *place));
            }
        }
        if pattern.shape == Shape::OneUnder {
            let domain = &pattern.domain;
            let deeper = target(&format!("*.*.{domain}"))?;
            if Some(&deeper) != targets.get(&format!("*.{domain}")) {
                // Names that had a rule of their own are in use.
                let loss = if deeper == rest { *loss } else { Loss::Setting };
                let text = format!(
                    "*.{domain} also takes deeper names such as a.b.{domain}, which this pattern did not"
                );
                found.add(loss, place, text);
            }
        }
    }
    let is_redundant = |name: &String| {
        targets[name] == *wildcards_over(name).find_map(|it| targets.get(&it)).unwrap_or(&rest)
    };
    for Mention { pattern, place, loss } in mentions {
        let has_effect = !pattern.server_names().all(|name| is_redundant(&name));
        if let Some(text) = pattern.remainder().filter(|_| has_effect) {
            found.add(*loss, place, text);
        }
    }
    let (mut routes, mut indexes) = (Vec::<Route<T>>::new(), HashMap::new());
    for (name, place) in order.into_iter().filter(|(name, _)| !is_redundant(name)) {
        let Some(target) = &targets[&name] else {
            let cause = format!(
                "{name} is refused while the names around it are served, and `server_names` has no exceptions"
            );
            return Err((place.clone(), cause).into());
        };
        let index = *indexes.entry(target).or_insert(routes.len());
        if index == routes.len() {
            routes.push(Route { names: Vec::new(), target: target.clone() });
        }
        routes[index].names.push(name);
    }
    routes.extend(rest.map(|target| Route { names: Vec::new(), target }));
    Ok(routes)
}

/// The wildcards that cover a name or another wildcard, longest first.
pub fn wildcards_over(name: &str) -> impl Iterator<Item = String> {
    let name = name.strip_prefix("*.").unwrap_or(name);
    name.match_indices('.').map(move |(at, _)| format!("*{}", &name[at..]))
}
