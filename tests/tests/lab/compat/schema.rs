//! Reading JSON Schemas, however they are factored, and comparing JSON values.

use std::collections::BTreeMap;

use serde_json::Value;

/// The schemas that apply to each field, by a path such as `/services/check/port`. A list and its
/// items have the same path.
pub type Fields<'a> = BTreeMap<String, Vec<&'a Value>>;

/// `document` is what references point into.
pub fn fields<'a>(document: &'a Value, schema: &'a Value) -> Fields<'a> {
    let mut fields = Fields::new();
    let mut pending = vec![(String::new(), schema)];
    while let Some((path, schema)) = pending.pop() {
        let schema = resolve(document, schema);
        let branches = ["anyOf", "oneOf", "allOf"].iter().filter_map(|it| schema[it].as_array());
        pending.extend(branches.flatten().chain(schema.get("items")).map(|it| (path.clone(), it)));
        let properties = schema["properties"].as_object().into_iter().flatten();
        pending.extend(properties.map(|(name, it)| (format!("{path}/{name}"), it)));
        fields.entry(path).or_default().push(schema);
    }
    fields.remove("");
    fields
}

pub fn resolve<'a>(document: &'a Value, value: &'a Value) -> &'a Value {
    match value["$ref"].as_str() {
        Some(target) => {
            let found = document.pointer(target.trim_start_matches('#'));
            resolve(document, found.unwrap_or_else(|| panic!("{target} leads nowhere")))
        }
        None => value,
    }
}

/// Where `current` departs from `released`, to which it may only add fields.
pub fn differences(path: &str, released: &Value, current: &Value) -> Vec<String> {
    match (released, current) {
        (Value::Object(released), Value::Object(current)) => released
            .iter()
            .flat_map(|(name, was)| match current.get(name) {
                Some(is) => differences(&format!("{path}/{name}"), was, is),
                None => vec![format!("{path}/{name} is gone")],
            })
            .collect(),
        (Value::Array(released), Value::Array(current)) if released.len() == current.len() => (0..)
            .zip(released.iter().zip(current))
            .flat_map(|(index, (was, is))| differences(&format!("{path}/{index}"), was, is))
            .collect(),
        _ if released == current => Vec::new(),
        _ => vec![format!("{path} was {released}, and is {current}")],
    }
}
