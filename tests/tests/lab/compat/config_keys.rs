//! Every key of a release's JSON Schema, with the values that the schema gives for it.

use std::collections::BTreeSet;
use std::fs;

use lb_tests::{Backend, releases};
use serde_json::{Value, json};

use super::assert_none_lost;
use super::config_files::Comparison;
use super::schema::{Fields, fields};

const SCHEMA: &str = "packaging/fairlead.schema.json";

/// Valid files that between them give every key a value other than its default.
fn files() -> [Value; 3] {
    let service = json!({
        "name": "api", "vips": ["198.18.0.100"], "port": 6443, "protocol": "udp", "forward": "nat",
        "balance": "leastconn", "backend_port": 8443, "allow": ["198.18.0.0/16"], "min_backends": 2,
        "monitor_port": 8081, "idle_timeout": "90m", "slowstart": "60s", "on_down": "reset",
        "all_backups": true, "log_connections": true, "weight": 10, "maxconn": 250,
        "exclude": ["198.18.1.1"],
        "check": {
            "type": "https", "port": 9000, "path": "/readyz", "host": "api.lab.test",
            "expect_status": [200, "401-403"], "expect_body": "ok", "verify": true,
            "ca_file": "ca.pem", "interval": "1s", "down_interval": "7s", "timeout": "3s",
            "rise": 5, "fall": 4,
        },
        "backends": [
            {"name": "b", "address": "198.18.1.0/28", "port": 9443, "weight": 1, "maxconn": 3, "backup": true},
        ],
    });
    let inline_secrets = json!({
        "version": 1, "interface": ["eth0", "eth1"], "xdp": "generic", "vip_gate": "all",
        "nat_sources": ["198.18.0.50"], "gue_port": 6081, "max_flows": 65536,
        "services": [service],
        "http": {"listen": "127.0.0.1:9000", "token": "t", "admin_from": ["127.0.0.1"], "hosts": ["lb.lab.test"]},
        "vrrp": [{
            "id": 51, "vips": ["198.18.0.100/24"], "interface": "eth1", "version": 2, "priority": 150,
            "preempt": false, "interval": "2s", "peers": ["198.18.0.3"], "password": "p", "notify": ["/bin/true"],
            "track": [{"command": ["/bin/true", "x"], "weight": -20, "interval": "3s", "timeout": "2s", "rise": 2, "fall": 4}],
        }],
        "bgp": {
            "asn": 64512, "router_id": "198.18.0.2", "hold_time": "9s", "graceful_restart": "1m",
            "communities": ["64512:100", "no-export"], "med": 5, "local_pref": 200, "reply_via_gateway": true,
            "neighbors": [{
                "address": "198.18.0.1", "port": 1179, "asn": 64513, "password": "p",
                "bfd": {"interval": "500ms", "multiplier": 10},
            }],
        },
        "routes": [{"vip": "198.18.0.100", "to": "198.19.1.0/24", "via": "198.18.0.1", "interface": "eth0", "table": 168, "metric": 7}],
        "sync": {"peers": ["198.18.0.3"], "port": 9405, "key": "at-least-sixteen-characters"},
        "dns": {
            "listen": ["198.18.0.100:53"], "domain": "lab.test", "records": {"*.apps": "198.18.0.100"},
            "upstreams": ["198.18.0.1"], "allow": ["198.18.0.0/24"],
        },
    });
    let secrets_in_files = json!({
        "interface": "eth0", "defaults": service, "services": [{}],
        "http": {"token_file": "secret"},
        "vrrp": [{"id": 51, "vips": ["198.18.0.100"], "password_file": "secret"}],
        "bgp": {"asn": 64512, "neighbors": [{"address": "198.18.0.1", "password_file": "secret"}]},
        "sync": {"peers": ["198.18.0.3"], "key_file": "secret"},
    });
    // Few keys, so that none stands in the way of another's values.
    let sparse = json!({
        "interface": "eth0",
        "bgp": {"external": true},
        "vrrp": [{"id": 51, "vips": ["198.18.0.100"], "version": 3}],
        "services": [{
            "name": "api", "vips": ["198.18.0.100"], "port": 6443, "forward": "gue",
            "check": {"type": "tls"}, "backends": ["198.18.0.11"],
        }],
    });
    [inline_secrets, secrets_in_files, sparse]
}

/// The value at a path of [`Fields`], in the first item of each list on the way.
fn at<'a>(file: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('/').skip(1).try_fold(file, |value, key| match value {
        Value::Array(items) => items.first_mut()?.get_mut(key),
        other => other.get_mut(key),
    })
}

/// The choices and the bounds that a key's schemas give, and other ways to write `usual`.
fn variants(schemas: &[&Value], usual: &Value) -> Vec<Value> {
    let choices = schemas.iter().filter_map(|it| it["enum"].as_array()).flatten();
    let bounds = schemas.iter().flat_map(|it| [it.get("minimum"), it.get("maximum")]).flatten();
    let mut values: Vec<_> = choices.chain(bounds).filter(|it| !it.is_null()).cloned().collect();
    values.push(Value::Null);
    match usual {
        Value::Array(items) => values.extend(items.first().cloned()),
        Value::Number(number) => values.push(number.to_string().into()),
        _ => {}
    }
    values
}

#[test]
fn every_key_is_still_read_with_the_same_meaning() {
    for release in releases() {
        let mut comparison = Comparison::new(&release);
        fs::write(comparison.dir.path().join("secret"), "at-least-sixteen-characters").unwrap();
        fs::write(comparison.dir.path().join("ca.pem"), Backend::certificate_pem()).unwrap();
        for file in files() {
            comparison.compare("every key", file.to_string()).unwrap();
        }
        let schema = serde_json::from_str(&release.read(SCHEMA)).unwrap();
        for (path, schemas) in fields(&schema, &schema) {
            let usual = files().iter_mut().find_map(|file| at(file, &path).cloned());
            let usual = usual.unwrap_or_else(|| panic!("`files` lacks the key {path}"));
            // One reader serves both `defaults` and `services`.
            if path.starts_with("/defaults/") {
                continue;
            }
            for value in variants(&schemas, &usual) {
                // The release may refuse a value beside the other keys of a file.
                for mut file in files() {
                    let Some(place) = at(&mut file, &path) else { continue };
                    *place = value.clone();
                    if comparison.compare(&format!("{path}: {value}"), file.to_string()).is_ok() {
                        break;
                    }
                }
            }
        }
        comparison.assert_same();
    }
}

#[test]
fn every_key_is_still_in_the_schema_for_editors() {
    let keys = |text: &str| -> BTreeSet<String> {
        let schema = serde_json::from_str(text).unwrap();
        let fields: Fields = fields(&schema, &schema);
        fields.into_keys().collect()
    };
    let current = fs::read_to_string(format!("{}/../{SCHEMA}", env!("CARGO_MANIFEST_DIR")));
    let current = keys(&current.unwrap());
    for release in releases() {
        assert_none_lost("keys", &keys(&release.read(SCHEMA)), &current);
    }
}
