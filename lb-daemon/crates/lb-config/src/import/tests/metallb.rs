use serde_json::json;

use super::*;

fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: metallb.io/v1beta1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

fn pool(name: &str, addresses: &str, more: &str) -> String {
    resource("IPAddressPool", name, &format!("addresses: [{addresses}], {more}"))
}

fn layer2(pool_fields: &str, advertisement: &str) -> String {
    pool("a", "198.18.0.200/29", pool_fields) + &resource("L2Advertisement", "a", advertisement)
}

fn peer(address: &str, more: &str) -> String {
    let spec = format!("myASN: 64512, peerASN: 64513, peerAddress: {address}, {more}");
    resource("BGPPeer", address, &spec)
}

fn routed(peer_fields: &str, advertisement: &str) -> String {
    pool("a", "198.19.0.0/28", "")
        + &peer("198.18.0.1", peer_fields)
        + &resource("BGPAdvertisement", "a", advertisement)
}

#[track_caller]
fn plain(file: &str) -> Outcome {
    import(&[file], &Options::default())
}

#[test]
fn layer2_pools_follow_a_group_and_bgp_pools_are_routed() {
    let outcome = plain(METALLB);
    assert!(outcome.whole, "{}", outcome.said);
    assert_eq!(outcome.pools("name"), json!(["shop", "office", "public"]));
    assert_eq!(outcome.pools("vrrp"), json!([null, 51, null]));
    assert_eq!(outcome.pools("auto_assign"), json!([true, true, false]));
    assert_eq!(outcome.pools("namespaces"), json!([["billing", "shop"], [], []]));
    let addresses = json!([
        ["198.19.8.16/28"],
        ["198.18.0.200-198.18.0.220", "2001:db8::200/120"],
        ["198.19.0.1-198.19.0.254", "198.19.1.1-198.19.1.254"],
    ]);
    assert_eq!(outcome.pools("addresses"), addresses);
    assert_eq!(column(&outcome.json["vrrp"], "vips"), json!([[]]));
    assert_eq!(outcome.json["vrrp"][0]["interval"], "100ms");
    assert!(!outcome.text.contains("\ninterface:"), "{}", outcome.text);
}

#[test]
fn peers_become_one_speaker() {
    let outcome = plain(METALLB);
    let bgp = &outcome.json["bgp"];
    let keys = ["asn", "hold_time", "graceful_restart", "local_pref", "communities"];
    let expected = json!([64512, "1m", "off", 150, ["64512:7", "64512:100"]]);
    assert_eq!(json!(keys.map(|key| &bgp[key])), expected);
    let neighbors = |key| column(&bgp["neighbors"], key);
    assert_eq!(neighbors("asn"), json!([64513, "internal"]));
    assert_eq!(neighbors("port"), json!([179, 1179]));
    assert_eq!(neighbors("bfd"), json!([{"interval": "150ms", "multiplier": 4}, false]));
    assert!(outcome.text.contains("password: example") && !outcome.said.contains("example"));
}

#[test]
fn list_from_kubectl_and_several_files_give_the_same() {
    let documents: Vec<_> = METALLB.split("---\n").collect();
    let printed = |text: &&str| {
        let mut object: Value = serde_yaml::from_str(text).unwrap();
        object["metadata"]["annotations"] = json!({"last-applied": object.to_string()});
        object["status"] = json!({"assignedIPv4": 1});
        object
    };
    let items: Vec<_> = documents.iter().map(printed).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    let expected = plain(METALLB).json;
    for text in [list.to_string(), format!("{list:#}"), serde_yaml::to_string(&list).unwrap()] {
        assert_eq!(plain(&text).json, expected, "{text}");
    }
    let (secret, rest) = documents.split_last().unwrap();
    let files = [secret, "apiVersion: v1\nitems: []\nkind: List\n", &rest.join("---\n")];
    assert_eq!(import(&files, &Options::default()).json, expected);
}

#[test]
fn fields_that_kubectl_prints_unset_are_passed_over() {
    let unset = "passwordSecret: {}, holdTime: 0s, keepaliveTime: 0s, peerPort: 0, nodeSelectors: [{}], disableMP: false";
    let outcome = plain(&routed(unset, "aggregationLength: 32, aggregationLengthV6: 128"));
    assert_eq!((outcome.said.as_str(), outcome.json), ("", plain(&routed("", "")).json));
}

#[test]
fn old_config_is_read_in_its_config_map_bare_or_in_the_charts_values() {
    let outcome = plain(METALLB_CONFIG);
    assert!(outcome.whole, "{}", outcome.said);
    assert_eq!(outcome.pools("vrrp"), json!([51, null]));
    assert_eq!(outcome.pools("auto_assign"), json!([true, false]));
    assert_eq!(outcome.pools("addresses")[1], json!(["198.19.0.1-198.19.0.254"]));
    let keys = ["router_id", "hold_time", "local_pref", "communities"];
    let expected = json!(["198.18.0.2", "30s", 150, ["64512:100"]]);
    assert_eq!(json!(keys.map(|key| &outcome.json["bgp"][key])), expected);
    assert_eq!(outcome.json["bgp"]["neighbors"][0]["bfd"]["multiplier"], 4);
    assert!(outcome.text.contains("password: \"0123\""), "{}", outcome.text);
    let (_, bare) = METALLB_CONFIG.split_once("|\n").unwrap();
    assert_eq!(plain(bare).json, outcome.json);
    assert_eq!(plain(&format!("speaker: {{}}\nconfigInline:\n{bare}")).json, outcome.json);
}

#[test]
fn address_pool_holds_its_own_advertisement() {
    let spec = "protocol: bgp, addresses: [198.19.0.0/28], bgpAdvertisements: [{localPref: 7}]";
    let file = resource("AddressPool", "a", spec)
        + &resource("AddressPool", "b", "protocol: layer2, addresses: [198.18.0.200/29]")
        + &peer("198.18.0.1", "");
    let outcome = plain(&file);
    assert_eq!((outcome.whole, outcome.pools("vrrp")), (true, json!([null, 51])));
    assert_eq!(outcome.json["bgp"]["local_pref"], 7);
}

#[test]
fn pools_are_in_the_order_that_metallb_tries_them() {
    let file = pool("general", "198.18.1.0/28", "")
        + &pool("unranked", "198.18.2.0/28", "serviceAllocation: {namespaces: [a]}")
        + &pool("second", "198.18.3.0/28", "serviceAllocation: {priority: 20}")
        + &pool("first", "198.18.4.0/28", "serviceAllocation: {priority: 3}")
        + &resource("L2Advertisement", "all", "");
    assert_eq!(plain(&file).pools("name"), json!(["first", "second", "unranked", "general"]));
}

#[test]
fn namespace_selectors_are_matched_against_the_namespaces_given() {
    let namespaces: String = [("a", "team: x"), ("b", "team: y"), ("c", "")]
        .map(|(name, labels)| {
            format!("---\napiVersion: v1\nkind: Namespace\nmetadata: {{name: {name}, labels: {{{labels}}}}}\n")
        })
        .concat();
    let cases = [
        ("matchLabels: {team: x}", json!(["a"])),
        ("matchExpressions: [{key: team, operator: In, values: [x, y]}]", json!(["a", "b"])),
        ("matchExpressions: [{key: team, operator: NotIn, values: [x]}]", json!(["b", "c"])),
        ("matchExpressions: [{key: team, operator: Exists}]", json!(["a", "b"])),
        ("matchExpressions: [{key: team, operator: DoesNotExist}]", json!(["c"])),
    ];
    for (selector, expected) in cases {
        let file =
            layer2(&format!("serviceAllocation: {{namespaceSelectors: [{{{selector}}}]}}"), "");
        let outcome = import(&[&file, &namespaces], &Options::default());
        assert_eq!(
            (outcome.whole, &outcome.pools("namespaces")[0]),
            (true, &expected),
            "{selector}"
        );
        assert_eq!(plain(&file).pools("auto_assign"), json!([false]));
    }
}

#[test]
fn what_traffic_depends_on_is_reported_as_left_out() {
    let labels = "[{matchLabels: {rack: a}}]";
    let second = pool("b", "198.19.1.0/28", "");
    let for_second =
        |spec| resource("BGPAdvertisement", "b", &format!("ipAddressPools: [b], {spec}"));
    let cases = [
        (pool("a", "198.18.0.200/29", ""), "MetalLB does not announce it"),
        (routed("", "ipAddressPools: [a]") + &second, "but Fairlead will, by BGP"),
        (second.clone() + &for_second(""), "give the BGPPeers too"),
        (routed("", "") + &resource("L2Advertisement", "a", ""), "both ARP and BGP"),
        (layer2("", "ipAddressPools: [a, b]"), "no pool named \"b\""),
        (layer2("", "interfaces: [eth0, eth1]"), "several interfaces"),
        (layer2("", &format!("nodeSelectors: {labels}")), "only on those nodes"),
        (layer2("", &format!("serviceSelectors: {labels}")), "every Service"),
        (
            layer2(&format!("serviceAllocation: {{serviceSelectors: {labels}}}"), ""),
            "fairlead/pool",
        ),
        (layer2("autoassign: false", ""), "\"autoassign\" is not known"),
        (layer2("", "") + &resource("L2Advertisment", "b", ""), "not known as a kind"),
        (layer2("", "") + &pool("b", "198.18.0.192/28", ""), "cannot overlap"),
        (
            layer2("", "") + &pool("b", "198.18.1.0-198.19.255.255", "avoidBuggyIPs: true"),
            "first 256",
        ),
        (routed("", "aggregationLength: 24"), "host route"),
        (routed("", "communities: ['large:1:2:3']"), "no large communities"),
        (routed("", "communities: [campus]"), "no given Community"),
        (routed("", "") + &second + &for_second("communities: ['1:2']"), "only some pools"),
        (routed("", "") + &second + &for_second("localPref: 200"), "every route has 100"),
        (routed("", "peers: [198.18.0.1]") + &peer("198.18.0.2", ""), "every neighbour"),
        (routed("", "") + &peer("198.18.0.2", "localASN: 1"), "knows us as AS 1"),
        (routed("", "") + &peer("198.18.0.1", "peerPort: 1"), "given again"),
        (routed("", "") + &peer("198.18.0.2", "vrf: red"), "`vrf`"),
        (routed("", "") + &resource("BGPPeer", "b", "interface: eth1"), "needs an address"),
        (routed(&format!("nodeSelectors: {labels}"), ""), "its own file"),
        (routed("sourceAddress: 198.18.0.9", ""), "`sourceAddress`"),
        (routed("passwordSecret: {name: s}", ""), "Secret \"s\" is not given"),
        (routed("bfdProfile: p", ""), "profile \"p\" is not given"),
        (routed("bfdProfile: p, ebgpMultiHop: true", ""), "single-hop"),
    ];
    for (file, part) in cases {
        let said = plain(&file).said;
        let left_out: Vec<_> = said.lines().filter(|line| line.contains(": left out: ")).collect();
        assert!(matches!(left_out[..], [only] if only.contains(part)), "{file}\n{said}");
    }
}

#[test]
fn harmless_differences_are_noted() {
    let profile = |spec| routed("bfdProfile: p", "") + &resource("BFDProfile", "p", spec);
    let cases = [
        (layer2("", "").replace("200/29", "201/29"), "all of 198.18.0.200/29"),
        (layer2("", "preferredNodeSelectors: [{weight: 1}]"), "`priority`"),
        (layer2("", "") + &peer("198.18.0.1", ""), "no pool is routed"),
        (layer2("", "") + "---\nkind: DaemonSet\n", "\"DaemonSet\" are not read"),
        (routed("holdTime: 30s, keepaliveTime: 1s", ""), "a third"),
        (routed("connectTime: 5s", ""), "`connectTime`"),
        (routed("holdTime: 30s", "") + &peer("198.18.0.2", ""), "the shortest"),
        (routed("enableGracefulRestart: true", "") + &peer("198.18.0.2", ""), "off for all"),
        (routed("routerID: 198.18.0.9", "") + &peer("198.18.0.2", ""), "router ids differ"),
        (profile("receiveInterval: 500"), "the longer"),
        (profile("echoMode: true"), "no echo"),
    ];
    for (file, part) in cases {
        assert!(plain(&file).says(part).whole, "{file}");
    }
}

#[test]
fn damaged_resources_are_refused_at_their_line() {
    let cases = [
        (pool("a", "198.18.0.200-220", ""), "(line 5)"),
        (pool("a", "", ""), "`addresses` is missing"),
        (pool("a", "'{{ .Values.range }}'", ""), "template"),
        (layer2("", "").replace("---\n", ""), "`---`"),
        (layer2("", "").repeat(2), "two pools are named"),
        (routed("holdTime: 1s", ""), "no hold time of 1s"),
        (routed(&format!("password: {}", "x".repeat(81)), ""), "80 bytes"),
        (METALLB.replace("ZXhhbXBsZQ==", "plain!"), "base64"),
        ("apiVersion: v1\nitems: []\nkind: List\n".into(), "no address pool"),
    ];
    for (file, part) in cases {
        assert_refused(&[&file], &Options::default(), &[part, "--> a"]);
    }
}

#[test]
fn pools_join_keepaliveds_group_beside_haproxys_services() {
    let alone = import(&[HAPROXY, KEEPALIVED], &Options::default());
    let file = layer2("", "");
    let outcome = import(&[HAPROXY, KEEPALIVED, &file], &Options::default());
    for key in ["interface", "services", "vrrp"] {
        assert_eq!(outcome.json[key], alone.json[key], "{key}");
    }
    assert_eq!(outcome.says("keepalived's group").pools("vrrp")[0], alone.json["vrrp"][0]["id"]);
    assert!(!outcome.text.contains("\ndefaults:"), "a cluster's Services would take them");

    let options = Options { vrrp_id: Some(9), kubeconfig: Some("/k".into()), ..Options::default() };
    let outcome = import(&[HAPROXY, KEEPALIVED, &file], &options);
    assert_eq!(outcome.pools("vrrp"), json!([9]));
    assert_eq!(outcome.json["kubernetes"]["kubeconfig"], "/k");
}

#[test]
fn vip_that_bgp_would_route_is_reported() {
    let outcome = import(&[HAPROXY, &routed("", "")], &flags(&["198.18.0.100"]));
    outcome.says("left out: VIP 198.18.0.100 is in no VRRP group");
}

#[test]
fn each_advertised_interface_gets_a_group() {
    let file = layer2("", "ipAddressPools: [a], interfaces: [eth1]")
        + &pool("b", "198.18.1.0/28", "")
        + &resource("L2Advertisement", "b", "ipAddressPools: [b]");
    assert_refused(&[&file], &Options::default(), &["--interface"]);
    let outcome = import(&[&file], &flags(&[]));
    assert_eq!(outcome.pools("vrrp"), json!([51, 52]));
    assert_eq!(column(&outcome.json["vrrp"], "interface"), json!(["eth1", "eth0"]));
    assert_eq!(outcome.json["interface"], json!(["eth0", "eth1"]));
}

#[test]
fn services_give_the_class_and_show_what_cannot_be_kept() {
    let service = |namespace: &str, spec: &str| {
        format!(
            "---\napiVersion: v1\nkind: Service\nmetadata: {{name: s, namespace: {namespace}}}\nspec: {{{spec}}}\n\
             status: {{loadBalancer: {{ingress: [{{ip: 198.18.0.200}}]}}}}\n"
        )
    };
    let with = |services: String| import(&[&layer2("", ""), &services], &Options::default());
    let classed = service("a", "loadBalancerClass: lab.test/lb");
    let outcome = with(classed.clone());
    assert!(outcome.whole && outcome.json["kubernetes"]["class"] == "lab.test/lb");
    with(classed + &service("b", "")).says("left out: Service \"a/s\" has class");
    with(service("a", "") + &service("b", "")).says("left out: Service \"b/s\" shares");
    let keyed = "name: s, annotations: {metallb.io/allow-shared-ip: k}";
    assert!(with((service("a", "") + &service("b", "")).replace("name: s", keyed)).whole);
    with(service("a", "ports: [{protocol: SCTP}]")).says("left out: Service \"a/s\" has an SCTP");
}
