//! `overrides.json`.

use std::path::PathBuf;

use super::{Overrides, store};
use crate::fuzz::{Target, texts};
use lb_config::values;
use lb_core::limits::MAX_WEIGHT;

const SEED: &str = r#"{"version":1,"services":{"api":{"a":{"removed":true},"b":{"mode":"drain",
"weight":25,"force_up":true},"c":{"added":{"address":"198.18.1.0/30","port":1,"weight":25,"maxconn":1,
"backup":false}}}}}"#;

pub const OVERRIDES: Target = Target { name: "overrides", run: state, seeds: || texts(&[SEED]) };

fn state(bytes: &[u8]) -> bool {
    let Ok(services) = store::decode(bytes) else { return false };
    let file = "interface: e\nservices: [{name: api, vips: 198.18.0.1, port: 1, backends: [a, b]}]";
    let service = lb_config::parse(file, "f").unwrap().config.services.remove(0);
    let overrides = Overrides { path: PathBuf::new(), services };
    for backend in overrides.backends(&service) {
        let set = overrides.adjustment("api", &backend.name, &backend.name).weight;
        assert!(backend.weight.max(set.unwrap_or(0)) <= MAX_WEIGHT, "{backend:?}");
        assert!(backend.port != Some(0) && backend.maxconn != Some(0), "{backend:?}");
        assert!(values::name(&backend.name).is_ok(), "{backend:?}");
    }
    true
}
