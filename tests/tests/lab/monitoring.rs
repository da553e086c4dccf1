//! What the HTTP listener and the monitor ports serve, judged by the tools that read it.

use std::collections::BTreeMap;
use std::fs::File;
use std::process::Command;

use lb_tests::Family::{V4, V6};
use lb_tests::{Host, Lab, Outcome, Site, wait_equal, wait_until};
use serde_json::{Value, json};

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/monitoring");

fn curl(host: &Host, arguments: &[&str]) -> (u16, String) {
    let mut command = host.command("curl");
    let output = Outcome::of(
        command.args(["-sg", "--noproxy", "*", "-m", "20", "-w", "%{http_code}"]).args(arguments),
    )
    .stdout;
    let (body, code) = output.split_at(output.len() - 3);
    (code.parse().unwrap(), body.into())
}

#[test]
fn metrics_count_traffic_and_pass_promtool() {
    let site = Site::new();
    let config =
        site.config(V4, "balance: roundrobin").replace("name: b3", r#"name: '<script>"\'"#);
    let _daemon = site.start(&format!("{config}vrrp: [{{id: 51, vips: 198.18.0.100, interval: 100ms}}]\nsync: {{peers: 198.18.0.3, key: sixteen-characters}}"));
    site.client.spread((Site::vip(V4), 80), 9);
    let metrics = || curl(&site.balancer, &["http://127.0.0.1:8404/metrics"]).1;
    let counted = r#"fairlead_backend_connections_total{service="web",backend="<script>\"\\"} 3"#;
    wait_until("the connections are counted", || metrics().lines().any(|line| line == counted));
    let file = File::open(site.balancer.write("metrics.txt", metrics())).unwrap();
    Outcome::of(Command::new("promtool").args(["check", "metrics"]).stdin(file)).success();
}

#[test]
fn alert_rules_and_dashboard_queries_pass_promtool() {
    Outcome::of(Command::new("promtool").args([
        "test",
        "rules",
        &format!("{MONITORING}/alerts.test.yaml"),
    ]))
    .success();
    let dashboard: Value =
        serde_json::from_reader(File::open(format!("{MONITORING}/dashboard.json")).unwrap())
            .unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(index, target): (usize, &Value)| json!({"record": format!("panel{index}"), "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let rules = json!({"groups": [{"name": "dashboard", "rules": targets.enumerate().map(rule).collect::<Value>()}]});
    let host = Lab::new().host("prometheus");
    Outcome::of(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(host.write("rules.json", rules.to_string())),
    )
    .success();
}

/// The columns that scripts read, by the row's name.
fn essentials(csv: &str) -> BTreeMap<String, String> {
    let columns: Vec<_> = csv.lines().next().unwrap_or_default().split(',').collect();
    let rows = csv.lines().filter(|line| line.starts_with("web,")).map(|line| {
        let row: BTreeMap<_, _> = columns.iter().copied().zip(line.split(',')).collect();
        let wanted = [
            "status",
            "type",
            "scur",
            "stot",
            "lbtot",
            "weight",
            "act",
            "bck",
            "check_status",
            "check_code",
            "mode",
        ];
        (row["svname"].to_owned(), wanted.map(|column| row[column]).join(","))
    });
    rows.collect()
}

#[test]
fn csv_reads_as_haproxys_does_for_the_same_pool_and_traffic() {
    let site = Site::new();
    let daemon = site.start(&site.config(V4, "balance: roundrobin"));
    let rival = site.neighbour("haproxy", 3);
    // With no `timeout check`, `inter` would also be the time that a check has.
    let server = |n| format!("  server b{n} 198.18.0.1{n}:80 weight 100 check port 1936\n");
    let _haproxy = rival.haproxy(&format!(
        "listen web\n  bind :80\n  option httpchk GET /readyz\n  timeout check 5s\n  \
         default-server inter 500 rise 1 fall 1\n{}",
        [1, 2, 3].map(server).concat()
    ));
    let ours = || curl(&site.balancer, &["http://127.0.0.1:8404/stats;csv"]).1;
    // HAProxy marks a check in progress with a star.
    let theirs = || rival.ask_haproxy("show stat").replace(",* ", ",");
    // Each has its own schedule of checks, so one look may find either in the middle of a change.
    let wait_alike = || wait_equal("both agree", || (essentials(&ours()), essentials(&theirs())));

    site.backends[2].set_ready(false);
    daemon.wait_state("web", "b3", "down");
    wait_until("HAProxy sees b3 down", || theirs().contains(",DOWN,"));
    wait_alike();
    let _held = [site.client.hold((Site::vip(V4), 80), 4), site.client.hold((rival.v4(), 80), 4)];
    daemon.wait_flows("web", 4);
    wait_alike();
    let (ours, theirs) = (ours(), theirs());
    assert!(theirs.starts_with(ours.lines().next().unwrap()), "{theirs}");
    assert_eq!(essentials(&ours).len(), 5, "{ours}");
}

#[test]
fn monitor_port_follows_min_backends_and_serves_nothing_else() {
    let site = Site::new();
    let daemon = site.start(&site.config(V4, "monitor_port: 8081, min_backends: 3"));
    let ask = |url: &str| curl(&site.client, &[url]).0;
    let v6 = format!("http://[{}]:8081/check_web", site.balancer.address(V6));
    let v4 = "http://198.18.0.2:8081/check_web";
    assert_eq!([ask(v4), ask(&v6), ask("http://198.18.0.2:8081/api/v1/status")], [200, 200, 404]);
    site.backends[0].set_ready(false);
    wait_until("the monitor port says so", || ask(v4) == 503);
    assert_eq!(curl(&site.balancer, &["http://127.0.0.1:8404/healthz"]).0, 200);
    assert_eq!(ask("http://198.18.0.2:8404/healthz"), 0, "the listener is on loopback by default");
    daemon.reload(&site.config(V4, ""));
    assert_eq!(ask(v4), 0);
}

#[test]
fn automation_adds_and_removes_a_node_with_the_token_and_no_output_shows_it() {
    let mut site = Site::new();
    let http = "http: {listen: '198.18.0.2:8404', token: hunter2}";
    let daemon = site.start(&format!("{}{http}", site.config(V4, "balance: roundrobin")));
    site.add_backend(4);
    let url = "http://198.18.0.2:8404/api/v1/services/web/backends/b4";
    let call = |method, token, body| {
        curl(&site.client, &["-X", method, "--oauth2-bearer", token, "-d", body, url]).0
    };
    let body = r#"{"address": "198.18.0.14"}"#;
    assert_eq!(
        [call("PUT", "wrong", body), call("PUT", "hunter2", body), call("PUT", "hunter2", "{}")],
        [401, 200, 409]
    );
    daemon.wait_state("web", "b4", "up");
    assert!(site.client.spread((Site::vip(V4), 80), 12).contains_key("b4"));
    assert_eq!([call("DELETE", "hunter2", ""), call("DELETE", "hunter2", "")], [200, 404]);
    assert!(!site.client.spread((Site::vip(V4), 80), 12).contains_key("b4"));
    let pages = ["api/v1/status", "metrics", "stats;csv"]
        .map(|path| curl(&site.client, &[&format!("http://198.18.0.2:8404/{path}")]));
    assert!(
        pages.iter().all(|(code, body)| *code == 200 && !body.contains("hunter2"))
            && !daemon.log().contains("hunter2")
    );
}
