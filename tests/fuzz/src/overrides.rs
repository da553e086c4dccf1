//! `overrides.json`.

use std::sync::LazyLock;

use crate::{Target, texts};
use lb_config::values;
use lb_core::limits::MAX_WEIGHT;
use lb_core::model::Config;
use lb_daemon::fuzz_api::overridden_backends;

const SEED: &str = r#"{"version":1,"services":{"api":{"a":{"removed":true},"b":{"mode":"drain",
"weight":25,"force_up":true},"c":{"added":{"address":"198.18.1.0/30","port":1,"weight":25,"maxconn":1,
"backup":false}}}}}"#;

pub const OVERRIDES: Target = Target { name: "overrides", run: state, seeds: || texts(&[SEED]) };

fn state(bytes: &[u8]) -> bool {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| {
        let file =
            "interface: e\nservices: [{name: api, vips: 198.18.0.1, port: 1, backends: [a, b]}]";
        lb_config::parse(file, "f").unwrap().config
    });
    let Some(backends) = overridden_backends(bytes, &CONFIG.services[0]) else { return false };
    for (backend, set) in backends {
        assert!(backend.weight.max(set.unwrap_or(0)) <= MAX_WEIGHT, "{backend:?}");
        assert!(backend.port != Some(0) && backend.maxconn != Some(0), "{backend:?}");
        assert!(values::name(&backend.name).is_ok(), "{backend:?}");
    }
    true
}
