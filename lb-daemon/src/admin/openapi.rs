//! Generates the OpenAPI document from the operations and their Rust types.

use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::input::InputSchema;
use super::operation::{Operation, PREFIX, Permission, placeholder};
use super::reply::ErrorBody;

/// `path_parameters` has the name and the description of each placeholder.
pub fn document(operations: &[Operation], path_parameters: &[(&str, &str)]) -> Map<String, Value> {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    // A response has every field, while a request may leave out those that have a default.
    let mut requests = settings.clone().for_deserialize().into_generator();
    let mut responses = settings.for_serialize().into_generator();

    let mut paths = json!({});
    for operation in operations {
        let item = &mut paths[operation.path];
        let names = operation.path.split('/').filter_map(placeholder);
        let references: Vec<_> =
            names.map(|name| json!({"$ref": format!("#/components/parameters/{name}")})).collect();
        if !references.is_empty() {
            item["parameters"] = references.into();
        }
        item[operation.method.as_str().to_lowercase()] =
            describe(operation, &mut requests, &mut responses);
    }
    let parameter = |&(name, description): &(&str, &str)| {
        let parameter = json!({
            "name": name, "in": "path", "required": true, "description": description,
            "schema": {"type": "string"},
        });
        (name.to_owned(), parameter)
    };
    let refused = response(
        "Nothing was changed, unless the error of a 503 says that the change is in force or saved.",
        responses.subschema_for::<ErrorBody>(),
    );
    let mut schemas = responses.take_definitions(true);
    schemas.extend(requests.take_definitions(true));
    schemas.sort_keys();

    let info = json!({
        "title": "Fairlead",
        "version": "1",
        "description": "Operations that list the token need it, or a client in `http.admin_from`, \
                        or the admin socket. Later versions may add fields.",
    });
    let components = json!({
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        "parameters": path_parameters.iter().map(parameter).collect::<Map<_, _>>(),
        "responses": {"Refused": refused},
        "schemas": schemas,
    });
    let sections = [
        ("openapi", json!("3.1.0")),
        ("info", info),
        ("servers", json!([{"url": PREFIX}])),
        ("paths", paths),
        ("components", components),
    ];
    sections.into_iter().map(|(name, section)| (name.to_owned(), section)).collect()
}

fn describe(
    operation: &Operation,
    requests: &mut SchemaGenerator,
    responses: &mut SchemaGenerator,
) -> Value {
    let mut entry = json!({"operationId": operation.id, "summary": operation.summary});
    match operation.permission {
        Permission::Read => {}
        Permission::Admin => entry["security"] = json!([{"token": []}, {}]),
    }
    match (operation.input)(requests) {
        InputSchema::Nothing => {}
        InputSchema::Query(schema) => entry["parameters"] = query_parameters(schema.as_value()),
        InputSchema::Body(schema) => {
            // No body reads as `{}`, so one is required only if `{}` is not valid.
            let name = schema.get("$ref").and_then(Value::as_str).unwrap_or_default();
            let object = name.rsplit('/').next().and_then(|name| requests.definitions().get(name));
            let required = object.is_some_and(|object| object.get("minProperties").is_some());
            entry["requestBody"] = json!({"required": required, "content": content(schema)});
        }
    }
    entry["responses"] = json!({
        "200": response("Done.", (operation.output)(responses)),
        "default": {"$ref": "#/components/responses/Refused"},
    });
    entry
}

fn content(schema: Schema) -> Value {
    json!({"application/json": {"schema": schema}})
}

fn response(description: &str, schema: Schema) -> Value {
    json!({"description": description, "content": content(schema)})
}

fn query_parameters(object: &Value) -> Value {
    let required = object["required"].as_array().map_or(&[][..], Vec::as_slice);
    let parameter = |(name, schema): (&String, &Value)| {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let description = schema.shift_remove("description");
        // A parameter can be left out, but never null.
        if let Some(Value::Array(types)) = schema.get("type") {
            schema.insert("type".into(), types.first().cloned().into());
        }
        if let Some(Value::Array(choices)) = schema.get_mut("enum") {
            choices.retain(|choice| !choice.is_null());
        }
        json!({
            "name": name, "in": "query", "required": required.contains(&json!(name)),
            "description": description, "schema": schema,
        })
    };
    object["properties"].as_object().into_iter().flatten().map(parameter).collect()
}
