//! Keeps the schema, the manual and the examples true.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use super::*;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../..");

/// Each table's name in the schema, and its keys.
const TABLES: [(&str, &[&str]); 13] = [
    ("", KEYS),
    ("http", HTTP_KEYS),
    ("service", crate::service::KEYS),
    ("backend", crate::service::BACKEND_KEYS),
    ("check", check::KEYS),
    ("vrrp", vrrp::KEYS),
    ("track", vrrp::TRACK_KEYS),
    ("bgp", bgp::KEYS),
    ("neighbor", bgp::NEIGHBOR_KEYS),
    ("bfd", bgp::BFD_KEYS),
    ("route", ROUTE_KEYS),
    ("sync", SYNC_KEYS),
    ("dns", dns::KEYS),
];

pub fn contents(path: &str) -> String {
    fs::read_to_string(Path::new(WORKSPACE).join(path)).unwrap()
}

#[test]
fn schema_has_exactly_the_keys_that_are_read() {
    let schema: Value = serde_json::from_str(&contents("packaging/fairlead.schema.json")).unwrap();
    for (name, keys) in TABLES {
        let table = if name.is_empty() { &schema } else { &schema["definitions"][name] };
        let described: BTreeSet<_> =
            table["properties"].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(described, keys.iter().copied().collect(), "{name}");
    }
}

#[test]
fn manual_has_a_row_for_every_key_and_its_examples_are_valid() {
    let manual = contents("docs/configuration.md");
    let first_cells: String =
        manual.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next()).collect();
    for key in TABLES.iter().flat_map(|(_, keys)| *keys) {
        assert!(first_cells.contains(&format!("`{key}`")), "{key}");
    }
    for block in manual.split("```yaml\n").skip(1) {
        good(block.split("```").next().unwrap());
    }
}

#[test]
fn shipped_examples_are_valid_and_draw_no_warning() {
    for entry in fs::read_dir(Path::new(WORKSPACE).join("packaging/examples")).unwrap() {
        assert_eq!(load(&entry.unwrap().path()).unwrap().warnings, []);
    }
}
