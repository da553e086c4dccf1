//! The commands that need no daemon and no privileges.

use std::process::Command;

/// The exit status, standard output and standard error, with `config` as `f.yaml`.
fn fairlead(arguments: &str, config: &str) -> (i32, String, String) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("f.yaml"), config).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_fairlead"));
    command
        .current_dir(&directory)
        .env("FAIRLEAD_SOCKET", "absent.sock")
        .args(arguments.split_whitespace());
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

const TWO_VIPS: &str = "interface: eth0\nservices: [{name: api, vips: [198.18.0.100, 198.18.0.101], port: 6443}]\n\
    vrrp: [{id: 51, vips: 198.18.0.100}]";

#[test]
fn check_says_where_each_vip_lives_and_keeps_warnings_out_of_its_result() {
    let (code, result, notes) = fairlead("check -c f.yaml", TWO_VIPS);
    assert_eq!(code, 0);
    assert!(
        result.contains("198.18.0.100  on the master of VRRP group 51 (eth0)  api (6443/tcp, nat)"),
        "{result}"
    );
    assert!(result.contains("198.18.0.101  on interface eth0"), "{result}");
    assert!(
        notes.starts_with("warning: service \"api\": VIP 198.18.0.101 is in no VRRP group"),
        "{notes}"
    );
    let json: serde_json::Value =
        serde_json::from_str(&fairlead("check -c f.yaml --json", TWO_VIPS).1).unwrap();
    assert_eq!(json["vrrp"][0]["priority"], 100);
}

#[test]
fn check_says_where_each_pool_lives_and_lints_it() {
    let file = "vrrp: {id: 51, vips: 198.18.0.200}\nbgp: {external: true}\nkubernetes:\n  pools:\n\
        \x20 - {name: near, addresses: 198.18.0.200/29, vrrp: 51}\n\
        \x20 - {name: far, addresses: '2001:db8::/64', auto_assign: false, namespaces: shop}";
    let (code, result, notes) = fairlead("check -c f.yaml", file);
    let words = result.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "near 198.18.0.200/29 8 on the master of VRRP group 51 (interface found at start) any Service",
        "far 2001:db8::/64 2^64 routed: on lo, for the host's BGP daemon Services that ask in shop",
        "is valid: 0 services, 1 VIP, 2 pools, 1 warning",
    ] {
        assert!(code == 0 && words.contains(part), "{result}{notes}");
    }
    assert!(notes.starts_with("warning: pool \"near\": 198.18.0.200 is a VIP"), "{notes}");
}

#[test]
fn refusal_exits_with_1_and_wrong_usage_with_2() {
    let cases = [
        (
            "check -c f.yaml",
            1,
            "error: unknown key \"interfce\"\n  --> f.yaml: interfce (line 1)\n  help: did you mean `interface`?",
        ),
        ("check -c absent.yaml", 1, "error: cannot read the configuration: No such file"),
        ("status", 1, "error: no daemon is running at absent.sock"),
        ("status --watch", 1, "error: no daemon is running at absent.sock"),
        ("backend set api a", 2, "error: the following required arguments were not provided"),
        ("backend drain api a --wait --timeout 5", 2, "error: invalid value '5'"),
    ];
    for (arguments, expected_code, start) in cases {
        let (code, result, notes) = fairlead(arguments, "interfce: eth0");
        assert_eq!((code, result.as_str()), (expected_code, ""), "{arguments}");
        assert!(notes.starts_with(start), "{arguments}: {notes}");
    }
}
