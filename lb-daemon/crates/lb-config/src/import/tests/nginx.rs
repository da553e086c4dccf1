use serde_json::json;

use super::*;

#[track_caller]
fn read(upstream: &str, server: &str) -> Outcome {
    let file = format!(
        "events {{}}\nstream {{\nupstream pool {{ server 198.18.0.11:8080; server b.lab.test:8080; {upstream} }}\n\
         server {{ listen 80; proxy_pass pool; {server} }}\n}}"
    );
    import(&[&file], &flags(&["198.18.0.100"]))
}

#[test]
fn stream_server_becomes_a_service() {
    let cases = [
        (
            "",
            "",
            json!({"name": "pool", "port": 80, "backend_port": 8080, "balance": "roundrobin", "idle_timeout": "10m", "check.type": "tcp"}),
        ),
        (
            "least_conn; zone z 64k;",
            "proxy_timeout '1h 30m'; # a } in a comment\n",
            json!({"balance": "leastconn", "idle_timeout": "90m"}),
        ),
        (
            "hash $remote_addr consistent;",
            "access_log /dev/stdout basic;",
            json!({"balance": "source", "log_connections": true}),
        ),
        (
            "server 198.18.0.11:81 weight=512 max_conns=9 max_fails=3; server 198.18.0.13:80 down;",
            "",
            json!({"backends.2.name": "198.18.0.11:81", "backends.2.weight": 256, "backends.2.maxconn": 9, "backends.0.weight": 1}),
        ),
        (
            "server 198.18.0.13:80 backup; server 198.18.0.14:80 backup;",
            "",
            json!({"all_backups": true}),
        ),
        (
            "",
            "deny 198.18.0.0/25; allow 198.18.0.0/24; deny all;",
            json!({"allow": ["198.18.0.128/25"]}),
        ),
        ("", "proxy_timeout 1M;", json!({"idle_timeout": "144h"})),
        ("", "proxy_timeout 1w; proxy_socket_rcvbuf 1m;", json!({"idle_timeout": "144h"})),
        ("", "proxy_timeout 1m30;", json!({"idle_timeout": "90s"})),
        ("resolver 198.18.0.53;", "", json!({"port": 80})),
        ("", "listen 198.18.0.101:80;", json!({"vips": ["198.18.0.100", "198.18.0.101"]})),
    ];
    for (upstream, server, expected) in cases {
        let outcome = read(upstream, server);
        assert!(outcome.whole, "{upstream}{server}: {}", outcome.said);
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&outcome.services(key)[0], value, "{key} of {upstream}{server}");
        }
    }
    let dns = import(
        &["server { listen 53; listen 53 udp; proxy_pass 198.18.0.11:53; }"],
        &flags(&["198.18.0.100"]),
    );
    assert_eq!((dns.whole, dns.services("name")), (true, json!(["tcp-53", "udp-53"])));
}

#[test]
fn what_needs_a_proxy_is_left_to_nginx() {
    for (upstream, server, services) in [
        ("", "server_name a.lab.test;", 0),
        ("", "listen 443 proxy_protocol;", 1),
        ("", "proxy_ssl on;", 0),
        ("", "proxy_pass $name;", 0),
        ("server unix:/run/a.sock;", "", 0),
        ("hash $ssl_preread_server_name;", "", 0),
        ("", "listen 443 ssl;", 1),
        ("", "proxy_bind $remote_addr transparent;", 1),
        ("", "listen 53 udp;", 2),
        ("server c.lab.test:80 resolve; resolver 198.18.0.53;", "", 1),
        ("server c.lab.test:80 resolve; } resolver 198.18.0.53; upstream other {", "", 1),
        ("", "zzz;", 1),
        ("zzz;", "", 1),
        ("", "}} http { server { listen [::]:8080; location / {} ", 1),
    ] {
        let outcome = read(upstream, server);
        let found = outcome.json["services"].as_array().unwrap().len();
        assert_eq!((outcome.whole, found), (false, services), "{upstream}{server}");
    }
}

#[test]
fn damaged_file_gets_the_line_and_the_cause() {
    for (line, cause) in [
        ("proxy_pass a:1 }", "never ends"),
        ("proxy_pass gone;", "no upstream is named"),
        ("proxy_pass a:http;", "http"),
        ("include /nowhere/*.conf;", "matches no file"),
    ] {
        let file = format!("stream {{\nserver {{ listen 80;\n{line}\n}}}}");
        assert_refused(&[&file], &flags(&["198.18.0.100"]), &["(line 3)", cause]);
    }
}
