//! The PROXY header, in traffic and in checks.

use serde_json::json;

use super::haproxy::{SERVER, listen, read};

#[test]
fn servers_version_becomes_send_proxy_under_nat() {
    for (defaults, own, version) in [
        ("", "send-proxy", Some("v1")),
        ("", "send-proxy-v2", Some("v2")),
        ("send-proxy-v2", "", Some("v2")),
        ("send-proxy-v2", "send-proxy", Some("v2")),
        ("send-proxy-v2", "no-send-proxy", Some("v2")),
        ("send-proxy-v2", "no-send-proxy-v2 send-proxy", Some("v1")),
        ("send-proxy", "no-send-proxy", None),
        ("send-proxy-v2-ssl-cn", "no-send-proxy-v2-ssl", None),
        ("proxy-v2-options crc32c", "send-proxy", Some("v1")),
    ] {
        let outcome = listen(&format!("default-server {defaults};{SERVER} {own}"));
        let sent = outcome.services("send_proxy");
        assert_eq!(sent[0].as_str().filter(|it| *it != "off"), version, "{defaults}, {own}");
        assert_eq!((outcome.services("forward"), &*outcome.said), (json!(["nat"]), ""));
    }
}

#[test]
fn servers_that_disagree_lose_the_port_unless_one_is_a_backup_or_disabled() {
    let with = |other| listen(&format!("{SERVER} send-proxy; server b 198.18.0.12 check {other}"));
    for other in ["", "send-proxy-v2"] {
        let outcome = with(other);
        outcome.says("a:4: left out: port 80: the PROXY header is the same for a whole service");
        assert_eq!(outcome.services("port"), json!([]));
    }
    let outcome = with("backup");
    assert_eq!(outcome.says("left out: this backup is not listed").backends("name"), json!(["a"]));
    assert!(with("disabled").whole);
}

#[test]
fn missing_tlv_is_left_out_unless_it_described_tls_that_was_never_ended() {
    for (options, whole) in [
        ("send-proxy-v2-ssl", true),
        ("send-proxy-v2 proxy-v2-options ssl,authority", true),
        ("send-proxy-v2 proxy-v2-options ssl,unique-id", false),
        ("send-proxy-v2 proxy-v2-options crc32c proxy-v2-options ssl", false),
        ("send-proxy-v2 set-proxy-v2-tlv-fmt(0xe0) a", false),
    ] {
        let outcome = listen(&format!("option httpchk GET /;{SERVER} {options}"));
        outcome.says(if whole { "adds no TLS fields" } else { "no TLV" });
        let kept = (outcome.services("send_proxy"), outcome.services("check.type"));
        assert_eq!((outcome.whole, kept), (whole, (json!(["v2"]), json!(["http"]))), "{options}");
    }
}

#[test]
fn check_is_kept_where_it_has_the_same_header_and_reported_where_not() {
    let (gains, loses) = ("note: the check sends the PROXY header", "left out: a check sends");
    for (rule, options, kind, said) in [
        ("", "send-proxy", "http", ""),
        ("", "send-proxy check-send-proxy", "http", ""),
        ("", "send-proxy port 1936", "http", ""),
        ("", "send-proxy port 80 check-send-proxy", "http", ""),
        ("http-check connect send-proxy", "send-proxy", "http", ""),
        ("http-check connect port 1936", "send-proxy check-send-proxy", "http", ""),
        ("", "send-proxy port 80", "http", gains),
        ("", "send-proxy addr 198.18.0.11", "http", gains),
        ("http-check connect", "send-proxy", "http", gains),
        ("", "send-proxy port 1936 check-send-proxy", "tcp", loses),
        ("http-check connect default port 1936", "send-proxy", "tcp", loses),
        ("http-check connect send-proxy", "", "tcp", loses),
    ] {
        let outcome =
            listen(&format!("option httpchk GET / HTTP/1.1 a.lab.test;{rule};{SERVER} {options}"));
        assert_eq!(outcome.says(said).services("check.type"), json!([kind]), "{rule}, {options}");
        assert_eq!(outcome.said.is_empty(), said.is_empty(), "{}", outcome.said);
    }
    let bare = listen(&format!("option tcp-check; tcp-check connect port 81 send-proxy;{SERVER}"));
    assert!(bare.says("only connects").whole);
    assert_eq!(bare.services("check.port"), json!([81]));
}

#[test]
fn tracked_check_that_needs_the_header_is_reported() {
    let outcome = read(&format!(
        "listen a; bind :80; option httpchk GET /;{SERVER} send-proxy;\
         listen b; bind :81; server b 198.18.0.11:81 send-proxy track a/a"
    ));
    outcome.says("a:7: left out: a check sends the PROXY header only");
    assert_eq!(outcome.services("check.type"), json!(["http", "tcp"]));
}
