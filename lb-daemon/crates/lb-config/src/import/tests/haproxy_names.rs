//! Routing by SNI and by Host.

use proptest::prelude::*;
use serde_json::json;

use super::haproxy::read;
use super::*;

/// `rules` start on line 5. Backends a, b and c have one server each, of the same name.
#[track_caller]
fn frontend(mode: &str, port: u16, rules: &str) -> Outcome {
    read(&format!(
        "frontend f; bind :{port}; mode {mode}; tcp-request inspect-delay 5s;{rules};\
         backend a; server a 198.18.0.11; backend b; server b 198.18.0.12; backend c; server c 198.18.0.13"
    ))
}

#[track_caller]
fn by_sni(rules: &str) -> Outcome {
    frontend("tcp", 443, &rules.replace("SNI", "req.ssl_sni"))
}

#[test]
fn fixture_becomes_proxy_services_that_share_their_ports() {
    let outcome = import(&[HAPROXY_NAMES], &flags(&["198.18.0.100"]));
    assert!(outcome.whole, "{}", outcome.said);
    let routes = [
        "*.apps.one.lab.test > one-a",
        "*.apps.two.lab.test two.lab.test > two-a",
        "> local",
        "*.apps.one.lab.test > one-a",
        "*.apps.two.lab.test > two-a",
    ];
    assert_eq!(outcome.routes(), routes);
    assert_eq!(outcome.services("forward"), json!(vec!["proxy"; 5]));
    assert_eq!(outcome.services("name")[0], "https-one-https");
    assert_eq!(outcome.services("send_proxy")[0], "v2");
    outcome.says("port 80: the Host of a connection's first request").says("survive a failover");
    assert!(!outcome.said.contains("tcp-request"), "{}", outcome.said);
}

#[test]
fn each_pattern_gives_its_names_and_says_what_differs() {
    for (pattern, names, said) in [
        ("-i A.lab.test b.lab.test", "a.lab.test b.lab.test", ""),
        ("-m str -- a.lab.test", "a.lab.test", ""),
        ("-m end .lab.test", "*.lab.test", ""),
        ("-m end lab.test", "lab.test *.lab.test", "such as xlab.test"),
        ("-m dom .lab.test", "lab.test *.lab.test", "such as lab.test.example"),
        (r"-m reg ^a\.lab\.test$", "a.lab.test", ""),
        (r"-m reg ^a.lab.test$", "a.lab.test", "another character"),
        (r"-m reg ^.*\.lab\.test$", "*.lab.test", ""),
        (r"-m reg \.lab\.test$", "*.lab.test", ""),
        (r"-m reg ^(.+\.)?lab\.test$", "lab.test *.lab.test", ""),
        (r"-m reg ^(www\.)?lab\.test$", "www.lab.test lab.test", ""),
        (r"-m reg -i ^[^\.]+\.lab\.test$", "*.lab.test", "deeper names such as a.b.lab.test"),
    ] {
        let outcome = by_sni(&format!("use_backend a if {{ SNI {pattern} }}"));
        assert_eq!(outcome.says(said).routes(), [format!("{names} > a")], "{pattern}");
        assert_eq!(
            (outcome.whole, outcome.said.contains("a:5:")),
            (true, !said.is_empty()),
            "{pattern}"
        );
    }
}

#[test]
fn shadowed_rule_takes_nothing_and_is_reported() {
    let outcome = by_sni(
        "use_backend a if { SNI -m end .lab.test }; use_backend b if { SNI api.lab.test lab.test };\
         use_backend c if { SNI -m end .apps.lab.test }",
    );
    assert_eq!(outcome.routes(), ["*.lab.test > a", "lab.test > b"]);
    outcome
        .says("a:6: note: the rule at a:5 takes api.lab.test first")
        .says("a:7: note: the rule at a:5");
}

#[test]
fn exception_to_a_wildcard_keeps_the_default_backend() {
    for rules in [
        "use_backend c if { SNI api.lab.test }; use_backend a if { SNI -m end .lab.test }",
        "use_backend a if { SNI -m end .lab.test } !{ SNI api.lab.test }",
    ] {
        for (mode, port, fetch) in [("tcp", 443, "req.ssl_sni"), ("http", 80, "hdr(host)")] {
            let rules = rules.replace("SNI -m end .", "SNI -m dom .").replace("SNI", fetch);
            let mut routes = frontend(mode, port, &format!("{rules}; default_backend c")).routes();
            routes.sort();
            assert_eq!(routes, ["> c", "api.lab.test > c", "lab.test *.lab.test > a"], "{rules}");
        }
    }
}

#[test]
fn wildcard_that_takes_another_rules_names_is_left_out() {
    let outcome = by_sni(
        r"use_backend a if { SNI -m reg ^[^.]+\.lab\.test$ }; use_backend b if { SNI -m end .lab.test }",
    );
    assert!(!outcome.says("a:5: left out: *.lab.test also takes deeper names").whole);
}

#[test]
fn port_stays_on_nat_where_no_name_decides() {
    let outcome = by_sni("use_backend a if { SNI a.lab.test }; default_backend a");
    assert_eq!(outcome.services("forward"), json!(["nat"]));
    assert!(
        by_sni("tcp-request content accept if { SNI -m end lab.test }; default_backend a").whole
    );
    let outcome =
        by_sni("use_backend a if { dst_port 443 } { SNI a.lab.test }; default_backend b; bind :80");
    assert_eq!(outcome.services("forward"), json!(["proxy", "proxy", "nat"]));
}

#[test]
fn host_is_matched_without_its_port() {
    for (port, acl, names) in [
        (80, "hdr(Host) -i a.lab.test a.lab.test:80", "a.lab.test"),
        (8080, "hdr(host) a.lab.test:8080", "a.lab.test"),
        (8080, "hdr(host) a.lab.test", "a.lab.test"),
        (80, "hdr(host) a.lab.test:8080", "a.lab.test"),
        (80, "hdr_end(host) .lab.test", "*.lab.test"),
        (80, "hdr_dom(host) lab.test", "lab.test *.lab.test"),
        (80, "req.hdr(host),host_only -m end .lab.test", "*.lab.test"),
        (80, "hdr(host),regsub(:[0-9]+$,),lower a.lab.test", "a.lab.test"),
        (80, r"hdr_reg(host) ^a\.lab\.test(:[0-9]+)?$", "a.lab.test"),
    ] {
        let outcome = frontend("http", port, &format!("acl ours {acl}; use_backend a if ours"));
        assert_eq!(outcome.says("first request").routes(), [format!("{names} > a")], "{acl}");
    }
    let rules = "use_backend a if { hdr(host) a.lab.test:81 }; use_backend b if { hdr(host) a.lab.test:82 }";
    let outcome = frontend("http", 81, &format!("{rules}; bind :82"));
    assert_eq!(outcome.routes(), ["a.lab.test > a", "a.lab.test > b"]);
    assert_eq!(frontend("http", 82, rules).says("apart by the port").routes(), ["a.lab.test > b"]);
}

#[test]
fn rule_on_sni_and_the_client_becomes_that_names_allow() {
    let outcome = by_sni(
        "tcp-request content reject if { SNI admin.lab.test } !{ src 198.18.0.0/24 }; default_backend a",
    );
    assert_eq!(outcome.routes(), ["admin.lab.test > a", "> a"]);
    assert_eq!(outcome.services("allow"), json!([["198.18.0.0/24"], ["0.0.0.0/0", "::/0"]]));
    let loose = by_sni(
        "tcp-request content reject if { SNI -m end admin.lab.test } !{ src 198.18.0.0/24 }; default_backend a",
    );
    assert!(!loose.says("a:5: left out: names such as xadmin.lab.test").whole);
}

#[test]
fn missing_inspect_delay_is_noted() {
    read("frontend f; bind :443; use_backend a if { req.ssl_sni a.lab.test }; backend a; server a 198.18.0.11")
        .says("a:3: note: without `tcp-request inspect-delay`");
}

#[test]
fn use_server_gives_a_service_with_the_other_servers_as_backups() {
    let outcome = read(
        "listen f; bind :443; tcp-request inspect-delay 5s;\
         use-server www if { req.ssl_sni www.lab.test }; server www 198.18.0.11 weight 0 send-proxy;\
         use-server mail if { req.ssl_sni mail.lab.test }; server mail 198.18.0.12:465 weight 0 check;\
         server rest 198.18.0.13 check",
    );
    assert_eq!(outcome.routes(), ["www.lab.test > www", "mail.lab.test > mail", "> rest"]);
    let pools = outcome.services("backends");
    let backups: Vec<_> = (0..3).map(|index| column(&pools[index], "backup")).collect();
    assert_eq!(json!(backups), json!([[false], [false, true], [false]]));
    assert_eq!((outcome.whole, outcome.services("backends.0.weight")), (true, json!([1, 1, 1])));
}

#[test]
fn what_names_cannot_express_loses_the_whole_port() {
    for (mode, rule, cause) in [
        ("tcp", "use_backend b if { SNI -m beg api. }", "req.ssl_sni -m beg"),
        ("tcp", "use_backend b if { SNI -f /etc/names }", "req.ssl_sni -f"),
        ("tcp", "use_backend b if { SNI -m end -- -api.lab.test }", "-api.lab.test"),
        ("tcp", "use_backend b if { SNI -m dom api }", "matching \"api\""),
        ("tcp", "use_backend b if { SNI -m reg ^api[0-9]\\.lab\\.test$ }", "matching"),
        ("tcp", "use_backend b if { SNI -m reg ^api\\.lab\\.test }", "matching"),
        ("tcp", "use_backend b if { SNI API.lab.test }", "matching"),
        ("tcp", "use_backend b if { SNI,upper B.LAB.TEST }", "converter"),
        ("tcp", "use_backend b if { SNI b.lab.test } { src 198.18.0.0/24 }", "by src"),
        ("tcp", "use_backend b if { req.ssl_hello_type 1 }", "req.ssl_hello_type"),
        ("tcp", "use_backend b if !{ SNI b.lab.test }", "b.lab.test is refused"),
        ("tcp", "use_backend b if { hdr(host) b.lab.test }", "on SNI and on the Host differ"),
        ("tcp", "use_backend %[SNI,map(/etc/names)]", "built from the request"),
        (
            "tcp",
            "use_backend d if { SNI b.lab.test }; backend d; server d 198.18.0.14 ssl",
            "start TLS",
        ),
        ("tcp", "use_backend d if { SNI b.lab.test }; backend d; server d 198.18.0.100", "own VIP"),
        ("http", "use_backend b if { SNI b.lab.test }", "in HTTP mode"),
        ("http", "use_backend b if { hdr(host) b.lab.test } { path_beg /b }", "path_beg"),
        ("http", "use_backend b if { hdr_beg(host) b. }", "hdr_beg"),
        (
            "http",
            "http-request deny if { hdr(host) a.lab.test } !{ src 198.18.0.1 }",
            "Host of each request",
        ),
        (
            "http",
            "use_backend d if { hdr(host) b.lab.test }; backend d; mode http; stats enable",
            "page of its own",
        ),
    ] {
        let fetch = if mode == "tcp" { "SNI" } else { "hdr(host)" };
        let rules = format!("use_backend a if {{ {fetch} a.lab.test }};{rule}");
        let outcome = frontend(mode, 443, &rules.replace("SNI", "req.ssl_sni"));
        outcome.says("left out: port 443: ").says(cause);
        assert_eq!(outcome.services("port"), json!([]), "{rule}");
    }
}

const DOMAINS: [&str; 5] = ["lab.test", "a.lab.test", "b.lab.test", "a.a.lab.test", "b.a.lab.test"];

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn most_specific_name_goes_where_the_first_rule_sent_it(
        rules in prop::collection::vec((0..DOMAINS.len(), any::<bool>(), "[abc]"), 1..7),
        default in prop::option::of("[abc]"),
    ) {
        let line = |(domain, is_wildcard, backend): &(usize, bool, String)| {
            let method = if *is_wildcard { "-m end ." } else { "" };
            format!("use_backend {backend} if {{ SNI {method}{} }};", DOMAINS[*domain])
        };
        let lines: String = rules.iter().map(line).chain(default.iter().map(|it| format!("default_backend {it}"))).collect();
        let services = crate::parse(&by_sni(&lines).text, "result").unwrap().config.services;
        for name in DOMAINS.iter().flat_map(|it| [it.to_string(), format!("z.{it}"), format!("z.z.{it}")]) {
            let first = rules.iter().find(|(domain, is_wildcard, _)| match is_wildcard {
                true => name.ends_with(&format!(".{}", DOMAINS[*domain])),
                false => name == DOMAINS[*domain],
            });
            let rank = |listed: &String| match listed.strip_prefix('*') {
                Some(end) => name.ends_with(end).then_some(end.len()),
                None => (*listed == name).then_some(usize::MAX),
            };
            let ranked = services.iter().filter_map(|it| {
                let rank = it.server_names.iter().filter_map(rank).max();
                Some((rank.or(it.server_names.is_empty().then_some(0))?, &it.backends[0].name))
            });
            let expected = first.map(|(.., backend)| backend).or(default.as_ref());
            prop_assert_eq!(ranked.max().map(|(_, backend)| backend), expected, "{}", name);
        }
    }
}
