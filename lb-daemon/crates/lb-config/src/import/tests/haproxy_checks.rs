//! What a HAProxy check asks, and the settings that make the exit status 1.

use serde_json::json;

use super::haproxy::{SERVER, listen, read};
use super::*;

#[test]
fn check_asks_what_haproxy_asked() {
    let redis = r"option tcp-check; tcp-check connect; tcp-check send PING\r\n; tcp-check expect string +PONG;\
        tcp-check send info\ replication\r\n; tcp-check expect string role:master;\
        tcp-check send QUIT\r\n; tcp-check expect string +OK".replace("\\\n", "");
    let host = r"option httpchk GET / HTTP/1.1\r\nHost:\ www.lab.test";
    let cases = [
        (
            r"option tcp-check; tcp-check send ruok\n; tcp-check expect string imok",
            "",
            json!({"send": "ruok\n", "expect": "imok"}),
        ),
        (
            "option tcp-check; tcp-check expect rstring SSH-2",
            "",
            json!({"send": "", "expect": "SSH-2"}),
        ),
        (
            "option tcp-check; tcp-check send-binary 0001; tcp-check expect binary 4f4b",
            "check-ssl",
            json!({"type": "tls", "send": "\0\x01", "expect": "OK"}),
        ),
        (
            &redis,
            "",
            json!({"send": "PING\r\ninfo replication\r\nQUIT\r\n", "expect": "role:master"}),
        ),
        ("option redis-check", "", json!({"send": "*1\r\n$4\r\nPING\r\n", "expect": "+PONG\r\n"})),
        (
            "option pgsql-check user lb",
            "",
            json!({"send": "\0\0\0\x11\0\x03\0\0user\0lb\0\0", "expect": "R\0\0\0"}),
        ),
        ("option smtpchk", "", json!({"expect": "220"})),
        (
            host,
            "check-ssl check-sni api.lab.test",
            json!({"host": "www.lab.test", "sni": "api.lab.test"}),
        ),
        (host, "check-ssl", json!({"host": "www.lab.test", "sni": "off"})),
        (
            "option httpchk GET /",
            "check-ssl check-alpn h2,http/1.1 addr 198.18.0.11",
            json!({"type": "https"}),
        ),
        (host, "check-ssl check-sni-auto", json!({"host": "www.lab.test", "sni": null})),
        ("option ssl-hello-chk", "check-ssl", json!({"type": "tls", "send": "", "expect": ""})),
        ("option forwardfor", "", json!({"type": "tcp"})),
        ("option httpchk GET /", "force-tlsv10", json!({"type": "http"})),
    ];
    for (lines, options, expected) in cases {
        let outcome = listen(&format!("{lines};{SERVER} {options}"));
        assert!(outcome.whole, "{lines} {options}: {}", outcome.said);
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(
                &outcome.json["services"][0]["check"][key], value,
                "{key} of {lines} {options}"
            );
        }
    }
    listen(&format!("option httpchk GET /;{SERVER}"))
        .says("a:3: note: the check has a Host header");
}

#[test]
fn check_that_a_sound_server_would_fail_only_connects() {
    for options in [
        "check-proto h2",
        "check-ssl check-alpn h2",
        "check-ssl force-tlsv10",
        "check-ssl ssl-max-ver TLSv1.1",
        "check-ssl ciphers AES128-SHA",
        "check-ssl crt /etc/client.pem",
        "check-send-proxy",
        "addr 198.18.0.12 port 9200",
    ] {
        let outcome = listen(&format!("option httpchk GET /;{SERVER} {options}"));
        let check = (outcome.services("check.type"), outcome.services("check.port"));
        assert_eq!((outcome.whole, check), (false, (json!(["tcp"]), json!([80]))), "{options}");
        outcome.says("a:4: left out: ").says("only connects");
    }
}

#[test]
fn setting_that_traffic_depends_on_is_left_out_and_its_service_is_printed() {
    let cases = [
        ("option mysql-check user lb", "MySQL blocks"),
        ("option external-check", "only connects"),
        ("tcp-check expect ! string slave; option tcp-check", "stops before"),
        ("tcp-check expect string b; option tcp-check; tcp-check expect string a", ""),
        ("http-check expect rstring ^ok; option httpchk GET /", "plain `expect_body`"),
        ("http-check send meth GET hdr Authorization SECRET; option httpchk", "Authorization"),
        ("option httpchk OPTIONS *", "asks for /"),
        (
            "option tcp-check; tcp-check send a; tcp-check expect string OK; tcp-check send b; tcp-check expect string OK",
            "",
        ),
        ("option forwardfor; mode http", "no header is added"),
        ("option forwarded; mode http", "no header is added"),
        ("http-request set-header X-Real-IP %[src]; mode http", "no header is added"),
        ("option httpchk POST /", "HAProxy sent POST"),
        ("server b 198.18.0.12:80 check port 81", ""),
        ("server b 198.18.0.12:80; option httpchk GET /", "had no check"),
        ("server b 198.18.0.12:80 track nobody", "`track`"),
        ("server b 198.18.0.12:80 check agent-check", "no agent"),
        ("server b /run/sorry.sock backup", "backup is not listed"),
        ("server b [2001:db8::12]:80 check", ""),
        ("source 0.0.0.0 usesrc clientip", "another address"),
        ("http-request set-header Host a.lab.test; mode http", "unchanged"),
        ("http-response del-header Server; mode http", "unchanged"),
        ("tcp-response content reject if { res.len gt 9 }", "unchanged"),
        ("monitor-uri /up; mode http", "probes reach"),
        ("bind 198.18.0.101:80 interface eth1", "every listed interface"),
        ("bind quic4@:443", "only TCP ports"),
        ("balance first; default-server maxconn 5", "every server is used"),
    ];
    for (lines, cause) in cases {
        let outcome = listen(&format!("{lines};{SERVER}"));
        assert_eq!((outcome.whole, outcome.services("port")), (false, json!([80])), "{lines}");
        outcome.says(if cause.is_empty() { "left out: " } else { "a:3: left out: " }).says(cause);
        assert!(!format!("{outcome:?}").contains("SECRET"));
    }
    let resolved = |source| {
        read(&format!("resolvers r; {source}; listen a; bind :80; server a a.lab.test resolvers r"))
            .whole
    };
    assert_eq!(
        [resolved("nameserver n 198.18.0.53:8600"), resolved("parse-resolv-conf")],
        [false, true]
    );
}

#[test]
fn unknown_keyword_never_passes() {
    for lines in [
        "option zzz",
        "no option zzz",
        "timeout zzz 1s",
        "stats zzz",
        "bind :81 zzz",
        "tcp-request content zzz",
        "http-request zzz",
        "global; zzz 1",
        "listen page; bind :9000; mode http; stats enable; option zzz",
    ] {
        let outcome = listen(&format!("{SERVER};{lines}"));
        assert!(!outcome.says("zzz\" is not known as a HAProxy keyword").whole, "{lines}");
    }
    assert_refused(&["listen a\n.zzz"], &flags(&[]), &["is not a HAProxy keyword"]);
}

#[test]
fn maxconn_is_dropped_where_it_counted_requests() {
    let outcome = listen(&format!("mode http;{SERVER} maxconn 32"));
    assert_eq!((outcome.whole, outcome.backends("maxconn")), (true, json!([null])));
    outcome.says("a:4: note: `maxconn`");
    assert_eq!(listen(&format!("{SERVER} maxconn 32")).backends("maxconn"), json!([32]));
}

#[test]
fn balance_first_uses_one_server_at_a_time() {
    let outcome = listen(
        "balance first; server c 198.18.0.13 backup; server a 198.18.0.11; server b 198.18.0.12",
    );
    assert_eq!(outcome.backends("name"), json!(["a", "b", "c"]));
    assert_eq!((outcome.whole, outcome.backends("backup")), (true, json!([false, true, true])));
}

#[test]
fn family_that_no_rule_lets_in_stays_shut() {
    let outcome = read(
        "listen a; bind 198.18.0.100:80,[2001:db8::100]:80; server a a.lab.test;\
         tcp-request connection reject unless { src 0.0.0.0/0 2001:db8::/64 }",
    );
    assert_eq!(outcome.services("allow"), json!([["0.0.0.0/0", "2001:db8::/64"]]));
}

#[test]
fn ssl_hello_check_passes_on_the_alert_of_a_tls_server() {
    let outcome = listen(&format!("option ssl-hello-chk;{SERVER}"));
    let config = crate::parse(&outcome.text, "a").unwrap().config;
    let check = &config.services[0].check;
    assert_eq!((outcome.whole, outcome.services("check.type")), (true, json!(["tcp"])));

    let (mut server, mut answer) = (rustls::server::Acceptor::default(), Vec::new());
    server.read_tls(&mut check.send.as_bytes()).unwrap();
    let Err((error, mut alert)) = server.accept() else { panic!("the hello is not refused") };
    assert!(matches!(error, rustls::Error::PeerIncompatible(_)), "{error}");
    alert.write_all(&mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains(&check.expect));
    assert!(!"HTTP/1.1 400 Bad Request\r\n\r\n".contains(&check.expect));
}

#[test]
fn global_tls_settings_count_for_every_check() {
    let checked = |global: &str, options: &str| {
        read(&format!("global; {global}; listen a; bind :80; {SERVER} {options}"))
    };
    for global in
        ["ssl-default-server-options ssl-max-ver TLSv1.1", "ssl-default-server-ciphers AES128-SHA"]
    {
        assert!(!checked(global, "check-ssl").says("a:2: left out: ").whole, "{global}");
        assert_eq!(checked(global, "").said, "");
    }
    let usual = "ssl-default-server-options ssl-min-ver TLSv1.2 no-sslv3 no-tls-tickets";
    assert!(checked(usual, "check-ssl").whole);

    let ca = tempfile::NamedTempFile::new().unwrap();
    let certificate = rcgen::generate_simple_self_signed(["a.test".into()]).unwrap().cert;
    std::fs::write(&ca, certificate.pem()).unwrap();
    let options = format!("check-ssl check-sni a.test ca-file {}", ca.path().display());
    let verifies = |global| checked(global, &options).text.contains("ca_file");
    assert_eq!([verifies("daemon"), verifies("ssl-server-verify none")], [true, false]);
}
