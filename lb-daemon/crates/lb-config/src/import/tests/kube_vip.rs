use serde_json::json;

use super::*;

#[track_caller]
fn with_data(data: &str) -> Outcome {
    import(&[&format!("kind: ConfigMap\ndata: {{{data}}}\n")], &Options::default())
}

#[test]
fn namespaces_pools_come_before_the_global_one() {
    let outcome = import(&[KUBE_VIP], &Options::default());
    assert!(outcome.says("ARP is assumed").whole);
    assert_eq!(outcome.pools("namespaces"), json!([["shop"], ["billing"], []]));
    assert_eq!(outcome.pools("vrrp"), json!([51, 51, 51]));
    let addresses = json!([
        ["198.18.0.248-198.18.0.254"],
        ["198.18.0.230-198.18.0.239"],
        ["198.18.0.200-198.18.0.220", "2001:db8::200-2001:db8::220"],
    ]);
    assert_eq!(outcome.pools("addresses"), addresses);
}

#[test]
fn global_network_hides_a_namespaces_range() {
    let outcome = with_data("cidr-global: 198.18.0.200/29, range-a: 198.18.0.8-198.18.0.9");
    assert_eq!(outcome.says("uses `cidr-global` instead").pools("name"), json!(["global"]));
}

#[test]
fn networks_lose_their_ends_only_when_asked() {
    let pools = "cidr-global: '198.18.0.210/29,198.18.0.4/31'";
    let addresses = |data: &str| with_data(data).pools("addresses")[0].clone();
    assert_eq!(addresses(pools), json!(["198.18.0.4/31", "198.18.0.208/29"]));
    assert_eq!(
        addresses(&format!("{pools}, skip-end-ips-in-cidr: 'true'")),
        json!(["198.18.0.4/31", "198.18.0.209-198.18.0.214"])
    );
}

#[test]
fn overlapping_pools_are_joined_or_cut() {
    let outcome =
        with_data("cidr-global: 198.18.0.64/27, cidr-a: 198.18.0.72/29, cidr-b: 198.18.0.72/29");
    assert_eq!(outcome.says("cannot overlap").pools("namespaces"), json!([["a", "b"], []]));
    assert_eq!(outcome.pools("addresses")[1], json!(["198.18.0.64/29", "198.18.0.80/28"]));
}

#[test]
fn other_settings_are_carried_over_or_reported() {
    let with = |setting| with_data(&format!("cidr-global: 198.18.0.200/29, {setting}"));
    assert_eq!(with("interface-global: eth3").json["vrrp"][0]["interface"], "eth3");
    let cases = [
        ("search-order: desc", "note: `search-order`"),
        ("allow-share-a: 'true'", "note: `allow-share-a`"),
        ("allow-share-global: 'true'", "left out: with \"allow-share-global\""),
        ("cidr-a: 0.0.0.0/32", "left out: addresses by DHCP"),
        ("cdir-a: 198.18.0.8/29", "left out: \"cdir-a\" is not known"),
    ];
    for (setting, part) in cases {
        with(setting).says(part);
    }
}
