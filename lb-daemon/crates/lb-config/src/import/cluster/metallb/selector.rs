//! Kubernetes' label selectors.

use super::fields::report_unknown;
use crate::import::among;
use crate::import::document::Item;
use crate::import::report::Report;
use crate::values::{Problem, quote};

struct Requirement<'a> {
    key: &'a str,
    /// `None` takes any value.
    values: Option<Vec<&'a str>>,
    is_negated: bool,
}

/// Matches what any one of its selectors matches.
pub struct Selectors<'a>(Vec<Vec<Requirement<'a>>>);

impl<'a> Selectors<'a> {
    pub fn read(list: &Item<'a>, report: &mut Report) -> Self {
        Self(list.items().iter().map(|selector| requirements(selector, report)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Item<'a>, report: &mut Report) -> bool {
        let count = labels.entries().len();
        let mut holds = |Requirement { key, values, is_negated }: &Requirement<'a>| {
            let steps = 20 + count + values.as_ref().map_or(0, Vec::len);
            report.spend(&labels.place, steps) && {
                let is_listed = |value| values.as_ref().is_none_or(|all| all.contains(&value));
                labels.get(key).text().is_some_and(is_listed) != *is_negated
            }
        };
        self.0.iter().any(|selector| selector.iter().all(&mut holds))
    }
}

fn requirements<'a>(selector: &Item<'a>, report: &mut Report) -> Vec<Requirement<'a>> {
    report_unknown(selector, |key| among(key, "matchLabels matchExpressions"), report);
    let labels = selector.get("matchLabels");
    if !selector.is_map() || !labels.is_empty() && !labels.is_map() {
        let help = "write `matchLabels: {KEY: VALUE}`";
        report.error(&selector.place, "this is not a label selector", help);
    }
    let equal = |label: Item<'a>| Requirement {
        key: label.key,
        values: Some(vec![label.text().unwrap_or_default()]),
        is_negated: false,
    };
    let expression = |item: Item<'a>| {
        let (has_values, is_negated) =
            item.get("operator").required(report, |text| match text {
                "In" => Ok((true, false)),
                "NotIn" => Ok((true, true)),
                "Exists" => Ok((false, false)),
                "DoesNotExist" => Ok((false, true)),
                _ => Err(Problem::new(
                    format!("{} is not an operator", quote(text)),
                    "use In, NotIn, Exists or DoesNotExist",
                )),
            })?;
        let values = item.get("values").items().iter().filter_map(Item::text).collect();
        let key = item.get("key").required(report, Ok)?;
        Some(Requirement { key, values: has_values.then_some(values), is_negated })
    };
    let expressions = selector.get("matchExpressions").items().into_iter().filter_map(expression);
    labels.entries().into_iter().map(equal).chain(expressions).collect()
}
