//! When a port needs `forward: proxy` for its backends' sake.

use serde_json::json;

use super::haproxy::{SERVER, listen, read};
use super::*;

#[track_caller]
fn nginx(servers: &str) -> Outcome {
    import(&[&format!("stream {{\n{servers}\n}}")], &flags(&["198.18.0.100"]))
}

#[test]
fn backend_on_loopback_or_of_the_other_family_is_proxied() {
    for address in ["127.0.0.1:8080", "localhost:8080", "[::1]:8080", "[2001:db8::11]:8080"] {
        let from_nginx = nginx(&format!("server {{ listen 80; proxy_pass {address}; }}"));
        for outcome in [listen(&format!("server a {address}")), from_nginx] {
            outcome.says("note: port 80 uses `forward: proxy` to reach");
            assert_eq!((outcome.whole, outcome.services("forward")), (true, json!(["proxy"])));
        }
    }
    let outcome = listen(&format!("{SERVER}; server sorry 127.0.0.1:8080 check backup"));
    assert_eq!(outcome.backends("backup"), json!([false, true]));
    nginx("server { listen 53 udp; proxy_pass 127.0.0.1:5353; }").says("left out: port 53: ");
}

#[test]
fn only_the_vips_that_nat_cannot_serve_are_proxied() {
    let outcome = listen(&format!(
        "bind [2001:db8::100]:80; tcp-request connection reject unless {{ src 198.18.0.0/24 2001:db8::/64 }};{SERVER}"
    ));
    assert_eq!(outcome.services("name"), json!(["web", "web-ipv6"]));
    assert_eq!(outcome.services("forward"), json!(["nat", "proxy"]));
    assert_eq!(outcome.services("vips"), json!([["198.18.0.100"], ["2001:db8::100"]]));
    assert_eq!(outcome.services("allow"), json!([["198.18.0.0/24"], ["2001:db8::/64"]]));
}

#[test]
fn chain_to_the_old_proxys_own_listener_says_that_it_must_stay() {
    for bind in ["127.0.0.1:8443 ssl crt /etc/a.pem accept-proxy", "127.0.0.1:8443", ":8443"] {
        let outcome = listen(&format!(
            "server tls 127.0.0.1:8443 send-proxy-v2; listen inner; bind {bind};{SERVER}"
        ));
        outcome.says("left out: server \"tls\" is HAProxy's own listener at a:5");
        assert_eq!(outcome.services("forward")[0], "proxy");
    }
    nginx("server { listen 443; proxy_pass localhost:8443; }\nserver { listen 8443; proxy_pass 198.18.0.11:443; }")
        .says("is nginx's own listener at a:3");
}

#[test]
fn port_that_the_proxy_cannot_bind_is_left_out() {
    let local = "server a 127.0.0.1:8080";
    read(&format!("listen a; bind :30000-39999;{local}"))
        .says("left out: port 30000-39999: it needs `forward: proxy`");
    let outcome = read(&format!(
        "listen a; bind 198.18.0.100:9000;{local}; listen stats; mode http; bind :9000; stats enable"
    ));
    outcome.says("a:1: left out: port 9000: it needs `forward: proxy`, and `http.listen` listens");
    assert_eq!(outcome.services("port"), json!([]));
}
