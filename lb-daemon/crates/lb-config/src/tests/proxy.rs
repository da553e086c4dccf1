//! `send_proxy`, `server_names` and `forward: proxy`.

use super::*;

fn file(services: &[&str], rest: &str) -> String {
    let services: String = services.iter().map(|keys| format!("  - {{{keys}}}\n")).collect();
    format!(
        "interface: eth0\ndefaults: {{vips: 198.18.0.100, port: 443, forward: proxy}}\n{rest}\nservices:\n{services}"
    )
}

#[test]
fn services_share_a_port_by_name() {
    let services = [
        "name: a, server_names: [API.lab.test., '*.apps.lab.test'], backends: [127.0.0.1, '2001:db8::11']",
        "name: b, server_names: apps.lab.test, backends: localhost, send_proxy: v2",
        "name: c",
        "name: d, server_names: api.lab.test, port: 80",
    ];
    let loaded = parse(&file(&services, ""), "f").unwrap();
    assert_eq!(loaded.warnings, []);
    assert_eq!(loaded.config.services[0].server_names, ["api.lab.test", "*.apps.lab.test"]);
}

#[test]
fn each_mistake_is_named() {
    let named = "name: a, server_names: a.test";
    for (services, fault) in [
        (&["name: a", "name: b"][..], "give one `server_names`"),
        (&[named, "name: b, server_names: [b.test, A.test]"], "both take a.test on port 443"),
        (&[named, "name: b, forward: nat"], "give both `forward: proxy`"),
        (&[named, "name: b, port: 440-449, check: {port: 1}"], "the same `port`"),
        (&["name: a, forward: nat, server_names: a.test"], "cannot choose by name"),
        (&["name: a, protocol: udp, check: {type: none}"], "`forward: proxy` is for TCP only"),
        (
            &["name: a, forward: nat, protocol: udp, send_proxy: v1, check: {type: none}"],
            "TCP only",
        ),
        (&["name: a, forward: dsr, send_proxy: v2"], "cannot send the PROXY header"),
        (&["name: a, send_proxy: true"], "v1, v2"),
        (&["name: a, proxy_protocol: v2"], "did you mean `send_proxy`?"),
        (&["name: a, accept_proxy: true"], "reads no PROXY header"),
        (&["name: a, sni: a.test"], "did you mean `server_names`?"),
        (&["name: a, server_names: [*.a.test]"], "quote any value that starts with `*`"),
        (&["name: a, forward: nat, backends: 127.0.0.1"], "or `forward: proxy`"),
        (&["name: a, backends: 198.18.0.100"], "own VIP and port"),
        (&["name: a, monitor_port: 443"], "both listen on port 443"),
        (&["name: a, port: 1000-5096, check: {port: 1}"], "limit of 4096"),
        (&["name: a, server_names: 'a*.test'"], "whole first label"),
        (&["name: a, server_names: .apps.test"], "write \"*.apps.test\""),
        (&["name: a, server_names: 'a.test:443'"], "no port"),
        (&["name: a, server_names: '*'"], "without `server_names`"),
        (&["name: a, server_names: bücher.test"], "xn--"),
    ] {
        let errors = errors(&file(services, ""));
        assert!(errors.len() == 1 && errors[0].to_string().contains(fault), "{fault}: {errors:?}");
    }
}

#[test]
fn check_says_once_that_a_failover_resets_proxied_connections() {
    let services =
        ["name: a", "name: b, port: 80", "name: c, port: 81, forward: nat, send_proxy: v1"];
    let warnings =
        parse(&file(&services, "vrrp: {id: 1, vips: 198.18.0.100}"), "f").unwrap().warnings;
    let messages: Vec<_> = warnings.iter().map(|warning| warning.message.as_str()).collect();
    assert_eq!(
        messages,
        ["service \"a\" and 1 more: a failover resets the connections of `forward: proxy`"]
    );
}

#[test]
fn address_as_a_name_gets_a_warning() {
    let loaded = parse(&file(&["name: a, server_names: 198.18.0.100"], ""), "f").unwrap();
    assert!(loaded.warnings[0].message.contains("only the Host of plain HTTP"));
}
