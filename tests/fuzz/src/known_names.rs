//! `names.json`.

use serde_json::json;

use crate::{Target, texts};
use lb_daemon::fuzz_api::decode_known_names;

pub const NAMES: Target = Target {
    name: "names",
    run: |bytes| {
        let Some(names) = decode_known_names(bytes) else { return false };
        let again = json!({"version": 1, "names": names}).to_string();
        assert_eq!(decode_known_names(again.as_bytes()), Some(names));
        true
    },
    seeds: || texts(&[r#"{"version":1,"names":{"master-0":["198.18.0.11","2001:db8::1"]}}"#]),
};
