//! Routes, JSON fields, CSV columns and metrics: the same requests to a release and to the current
//! build, each with something in every list.

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;

use lb_tests::{Daemon, Reply, Site, binary, releases, wait_for};
use serde_json::Value;

use super::assert_none_lost;
use super::schema::{fields, resolve};
use crate::cases::Case;

/// The last four are refused.
const REQUESTS: &[(&str, &str, &str)] = &[
    ("GET", "/api/v1/status", ""),
    ("GET", "/api/v1/access", ""),
    ("GET", "/api/v1/services/{service}", ""),
    ("GET", "/api/v1/flows", ""),
    (
        "GET",
        "/api/v1/flows?service=web&backend=b1&client=198.18.1.0/24&vip=198.18.0.100&state=established&limit=1",
        "",
    ),
    ("GET", "/api/v1/trace?client=198.18.1.20&vip=198.18.0.100:80", ""),
    ("GET", "/api/v1/trace?client=198.18.1.20:9&vip=198.18.0.100:80&protocol=udp", ""),
    ("GET", "/api/v1/services/{service}/backends/{backend}", ""),
    (
        "PATCH",
        "/api/v1/services/{service}/backends/{backend}",
        r#"{"weight": 5, "force_up": true}"#,
    ),
    ("POST", "/api/v1/services/{service}/backends/{backend}/drain", ""),
    ("POST", "/api/v1/services/{service}/backends/{backend}/disable", ""),
    ("POST", "/api/v1/services/{service}/backends/{backend}/enable", ""),
    ("DELETE", "/api/v1/services/{service}/backends/{backend}", ""),
    ("POST", "/api/v1/services/{service}/backends/{backend}/reset", ""),
    (
        "PUT",
        "/api/v1/services/{service}/backends/b4",
        r#"{"address": "198.18.0.11", "port": 443, "weight": 1, "maxconn": 2, "backup": true}"#,
    ),
    ("POST", "/api/v1/reload", ""),
    ("GET", "/", ""),
    ("GET", "/stats", ""),
    ("GET", "/stats/", ""),
    ("GET", "/stats;csv", ""),
    ("GET", "/stats?stats;csv;norefresh", ""),
    ("GET", "/;csv", ""),
    ("HEAD", "/metrics", ""),
    ("GET", "/healthz", ""),
    ("OPTIONS", "/healthz", ""),
    ("PUT", "/api/v1/services/{service}/backends/{backend}", r#"{"address": "198.18.0.19"}"#),
    ("PATCH", "/api/v1/services/{service}/backends/{backend}", r#"{"weight": 999}"#),
    ("GET", "/api/v1/services/absent", ""),
    ("GET", "/api/v1/reload", ""),
];

const COMMANDS: &[&str] = &[
    "status",
    "flows",
    "trace 198.18.1.20 198.18.0.100:80",
    "doctor",
    "reload",
    "backend drain web b2",
];

/// Adds the path of each field. A field that the release gave as null may now have any type, so
/// only other values add theirs.
fn describe_json(path: &str, value: &Value, facts: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "fraction",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| describe_json(&format!("{path}[]"), item, facts));
            "list"
        }
        Value::Object(fields) => {
            for (name, value) in fields {
                facts.insert(format!("{path}.{name}"));
                describe_json(&format!("{path}.{name}"), value, facts);
            }
            "object"
        }
    };
    facts.insert(format!("{path}: {kind}"));
}

fn describe_reply(request: &str, reply: &Reply, facts: &mut BTreeSet<String>) {
    facts.insert(format!("{request} gives {} {}", reply.status, reply.content_type));
    if let Ok(value) = serde_json::from_str(&reply.body) {
        describe_json(&format!("{request} "), &value, facts);
    } else if let Some(csv) = reply.body.strip_prefix("# ") {
        let mut rows = csv.lines().map(|line| line.split(','));
        let columns: Vec<_> = rows.next().unwrap().filter(|name| !name.is_empty()).collect();
        facts.extend((0..).zip(&columns).map(|(n, name)| format!("{request} column {n}: {name}")));
        for row in rows {
            let cells: Vec<_> = row.collect();
            let filled = columns.iter().zip(&cells).filter(|(_, cell)| !cell.is_empty());
            facts.extend(filled.map(|(name, _)| format!("{request} row {} has {name}", cells[1])));
        }
    }
}

/// Adds each metric's type, and each series with its labels.
fn describe_metrics(text: &str, facts: &mut BTreeSet<String>) {
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        if line.starts_with('#') {
            facts.insert(line.to_owned());
        } else if let Some((series, _value)) = line.rsplit_once(' ') {
            let (name, labels) =
                series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
            let labels =
                labels.split(',').map(|it| if it.starts_with("version=") { "version" } else { it });
            facts.insert(format!("{name} {:?}", BTreeSet::from_iter(labels)));
        }
    }
}

/// Adds each operation, with its parameters and the fields of its request and its reply.
fn describe_openapi(document: &Value, facts: &mut BTreeSet<String>) {
    let base = document["servers"][0]["url"].as_str().unwrap_or_default();
    for (path, item) in document["paths"].as_object().unwrap() {
        let operations = item.as_object().unwrap().iter();
        for (method, operation) in operations.filter(|(_, it)| it.get("responses").is_some()) {
            let name = format!("OpenAPI {} {base}{path}", method.to_uppercase());
            let parameters = [item, operation].map(|it| it["parameters"].as_array());
            for parameter in parameters.into_iter().flatten().flatten() {
                facts.insert(format!("{name} takes {}", resolve(document, parameter)["name"]));
            }
            let reply = &operation["responses"]["200"];
            for (part, body) in [("request", &operation["requestBody"]), ("reply", reply)] {
                let schema = &resolve(document, body)["content"]["application/json"]["schema"];
                let fields = fields(document, schema).into_keys();
                facts.extend(fields.map(|field| format!("{name} {part} has {field}")));
            }
            facts.insert(name);
        }
    }
}

/// A line for each thing that a client of `program` may rely on.
fn facts(program: &Path) -> BTreeSet<String> {
    let site = Site::new();
    // Nothing answers at the BGP neighbor or the sync peer.
    let config = Case::NAT.config(
        &site,
        "balance: roundrobin, maxconn: 99, monitor_port: 8081, log_connections: true",
    ) + "max_flows: 4096\n\
           vrrp: [{id: 51, vips: 198.18.0.100, interval: 100ms}]\n\
           bgp: {asn: 64512, neighbors: [{address: 198.18.0.1, bfd: true}]}\n\
           sync: {peers: 198.18.0.3, key: at-least-sixteen-characters}\n";
    let mut daemon = Daemon::spawn(&site.balancer, &config, program, &["--log-format", "json"]);
    daemon.wait_ready();
    daemon.wait_serving();
    let _held = site.client.hold(Case::NAT.web(), 3);
    site.client.ask(Case::NAT.web()).unwrap();

    let mut facts = BTreeSet::new();
    let logged = wait_for("the connection is logged", || {
        let log = daemon.log();
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.find(|line| line["target"] == "connection")
    });
    describe_json("the connection log ", &logged, &mut facts);
    describe_metrics(&daemon.request("GET", "/metrics", "").body, &mut facts);
    describe_openapi(&daemon.request("GET", "/api/v1/openapi.json", "").json(), &mut facts);
    let mut monitor = site.client.connect((site.balancer.v4(), 8081)).unwrap();
    facts.insert(format!(
        "/check_web gives {}",
        monitor.request("GET", "/check_web", &[]).unwrap().0
    ));

    // Reading comes first, since a backend that has just changed has no check result.
    let (reads, changes): (Vec<_>, Vec<_>) = REQUESTS.iter().partition(|it| it.0 == "GET");
    let ask = |requests: Vec<&(&str, &str, &str)>, facts: &mut BTreeSet<String>| {
        for (method, path, body) in requests {
            let target = path.replace("{service}", "web").replace("{backend}", "b3");
            let reply = daemon.request(method, &target, body);
            describe_reply(&format!("{method} {path}"), &reply, facts);
        }
    };
    ask(reads, &mut facts);
    for command in COMMANDS {
        let outcome = daemon.cli(&format!("{command} --json"));
        let value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
        describe_json(&format!("fairlead {command} "), &value, &mut facts);
    }
    let mut after_changes = BTreeSet::new();
    ask(changes, &mut after_changes);
    // Whether a changed backend has been checked yet is a matter of timing.
    facts.extend(
        after_changes.into_iter().filter(|it| !it.contains(".checks.") || !it.contains(": ")),
    );
    facts
}

#[test]
fn every_route_json_field_csv_column_and_metric_is_still_there() {
    for release in releases() {
        let (released, current) = thread::scope(|scope| {
            let released = scope.spawn(|| facts(&release.binary));
            let current = facts(&binary());
            (released.join().unwrap(), current)
        });

        // The requests must bring out all that the release documents.
        let has = |start: &str| released.iter().any(|fact| fact.starts_with(start));
        let operations = released.iter().filter_map(|fact| fact.strip_prefix("OpenAPI "));
        for operation in operations.filter(|it| it.split(' ').count() == 2) {
            assert!(has(operation) || operation.ends_with("openapi.json"), "no {operation}");
        }
        let documented = release.read("docs/metrics.md");
        for metric in documented.split('`').filter(|word| word.starts_with("fairlead_")) {
            assert!(has(&format!("# TYPE {metric} ")), "the release did not show {metric}");
        }
        assert!(has("GET /stats;csv column 17: status") && has("OpenAPI GET /api/v1/status reply"));

        assert_none_lost("routes, fields, columns and metrics", &released, &current);
    }
}
