//! The configuration as JSON, and the schema of its file.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::sections::FileSection;
use crate::syntax::{Form, Section};
use lb_core::model::Config;

/// The configuration with every default filled in, in the file's own keys, and with no secret.
pub fn to_json(config: &Config) -> Value {
    json!(FileSection::show(&with_implied_values(config), &(), Form::Full))
}

/// Fills in the values that the model leaves to each connection or VIP, where they are all alike.
fn with_implied_values(config: &Config) -> Config {
    let (placement, mut config) = (config.placements(), config.clone());
    for service in &mut config.services {
        let mut needs = service.vips.iter().map(|vip| service.min_backends_on(placement(*vip)));
        service.min_backends = needs.next().filter(|first| needs.all(|other| other == *first));

        let only_port = service.ports.single();
        service.backend_port = service.backend_port.or(only_port);
        service.backends.iter_mut().for_each(|backend| backend.port = backend.port.or(only_port));
        if service.backends.iter().all(|backend| backend.port == service.backend_port) {
            service.check.port = service.check.port.or(service.backend_port);
        }
    }
    config
}

/// The text of `packaging/fairlead.schema.json`.
pub fn schema() -> String {
    let schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<FileSection>();
    format!("{:#}\n", json!(schema))
}
