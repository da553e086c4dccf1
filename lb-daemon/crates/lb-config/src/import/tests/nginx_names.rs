//! `ssl_preread` with a `map`, and the PROXY header.

use serde_json::json;

use super::*;

/// Upstreams a and b have one server each, a.lab.test and b.lab.test.
#[track_caller]
fn read(map: &str, server: &str) -> Outcome {
    let file = format!(
        "stream {{\nmap $ssl_preread_server_name $to {{ {map} }}\nserver {{ listen 443; {server} }}\n\
         upstream a {{ server a.lab.test:443; }} upstream b {{ server b.lab.test:443; }} }}"
    );
    import(&[&file], &flags(&["198.18.0.100"]))
}

const BY_NAME: &str = "ssl_preread on; proxy_pass $to;";

#[test]
fn fixture_becomes_proxy_services_that_share_their_port() {
    let outcome = import(&[NGINX_NAMES], &flags(&["198.18.0.100"]));
    let routes = [
        "one.lab.test *.one.lab.test > 198.18.0.21",
        "*.apps.two.lab.test > 2001:db8::21",
        "api.two.lab.test api-int.two.lab.test > 198.18.1.11",
        "> 127.0.0.1",
    ];
    assert_eq!(outcome.routes(), routes);
    assert_eq!(outcome.services("name"), json!(["one", "two", "api.two.lab.test", "tcp-443"]));
    assert_eq!((outcome.whole, outcome.services("send_proxy")), (true, json!(vec!["v1"; 4])));
}

#[test]
fn names_win_over_regular_expressions_and_those_count_in_order() {
    let cases: [(&str, &[&str]); 6] = [
        (r"~\.lab\.test$ a; X.lab.test b;", &["*.lab.test > a", "x.lab.test > b"]),
        (r"~\.lab\.test$ a; ~^x\.lab\.test$ b;", &["*.lab.test > a"]),
        (r"hostnames; ~^x\.lab\.test$ b; *.lab.test a;", &["*.lab.test > a"]),
        (r#""~*^.+\\.LAB\.test$" a; volatile; default b;"#, &["*.lab.test > a", "> b"]),
        ("*.lab.test a; x.lab.test b;", &["x.lab.test > b"]),
        ("x.lab.test a; '' b; default b;", &["x.lab.test > a", "> b"]),
    ];
    for (map, routes) in cases {
        let outcome = read(map, BY_NAME);
        let expected: Vec<_> = routes.iter().map(|route| format!("{route}.lab.test")).collect();
        assert_eq!((outcome.whole, outcome.routes()), (true, expected), "{map}");
    }
    let outcome = read("x.lab.test 198.18.0.11;", "ssl_preread on; proxy_pass ${to}:8443;");
    assert_eq!(outcome.services("backend_port"), json!([8443]));
}

#[test]
fn port_stays_on_nat_where_no_name_decides() {
    for server in [BY_NAME, "ssl_preread on; proxy_protocol on; proxy_pass a;"] {
        let outcome = read("x.lab.test a; default a;", server);
        assert_eq!((outcome.whole, outcome.services("forward")), (true, json!(["nat"])));
    }
}

#[test]
fn what_names_cannot_express_loses_the_whole_port() {
    for (map, server, cause) in [
        ("hostnames; mail.* b;", BY_NAME, "neither a name nor all of a domain"),
        ("~^api b;", BY_NAME, "neither a name"),
        ("default $ssl_preread_server_name:443;", BY_NAME, "from a variable"),
        ("'' b;", BY_NAME, "no name"),
        ("y.lab.test ''; default b;", BY_NAME, "y.lab.test is refused"),
        ("default gone;", BY_NAME, "no upstream"),
        ("default unix:/run/a.sock;", BY_NAME, "Unix socket"),
        ("", "proxy_pass $to;", "without `ssl_preread on`"),
        ("", "ssl_preread on; proxy_pass $ssl_preread_server_name:443;", "by a variable"),
    ] {
        let outcome = read(&format!("x.lab.test a; {map}"), server);
        outcome.says("left out: port 443: ").says(cause);
        assert_eq!(outcome.services("port"), json!([]), "{map}");
    }
}

#[test]
fn udp_gets_neither_the_header_nor_names() {
    for server in [BY_NAME, "proxy_protocol on; proxy_pass a;"] {
        let outcome = read("x.lab.test a;", &format!("listen 443 udp; {server}"));
        assert_eq!(outcome.says("for TCP only").services("protocol"), json!(["tcp"]));
    }
}
