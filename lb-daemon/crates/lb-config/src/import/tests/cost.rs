//! Work follows the size of the files, or ends at a limit.

use std::net::Ipv4Addr;

use super::*;

/// In `item`, `N` counts from 1 and `IP` is an address. No two addresses are neighbours.
fn repeated(count: u32, item: &str) -> String {
    let address = |number| Ipv4Addr::from_bits(0xc612_0100 + 2 * number).to_string();
    (1..=count)
        .map(|n| item.replace("IP", &address(n)).replace('N', &n.to_string()) + "\n")
        .collect()
}

/// The steps taken, and the first error.
fn work(file: &str) -> (usize, String) {
    let (inputs, options) = ([Input::new("a", file.as_bytes()).unwrap()], flags(&["198.18.0.100"]));
    let report = crate::import::build(&inputs, &options).report;
    (report.steps(), report.errors.first().map(|error| error.message.clone()).unwrap_or_default())
}

#[test]
fn twice_the_lines_take_twice_the_steps() {
    let web = "listen a\nbind :80\nserver a 198.18.0.11\n";
    let shapes = [
        (format!("{web}tcp-request connection reject unless ours\n"), "acl ours src IP"),
        (web.into(), "tcp-request connection reject if { src IP }"),
        (format!("{web}use-server a if {{ dst_port 80 }}\n"), "server sN 127.0.0.1:N send-proxy"),
        (web.into(), "bind IP:80"),
        (web.into(), "bind 198.18.0.101:N"),
        (web.into(), "server sN IP check inter N"),
        (String::new(), "listen a\nbind :N\nserver a IP"),
        (
            String::new(),
            "vrrp_instance a {\ninterface eN\nvirtual_router_id 1\nvirtual_ipaddress { IP }\n}",
        ),
    ];
    for (start, item) in shapes {
        let [few, many] =
            [500, 1000].map(|count| work(&(start.clone() + &repeated(count, item))).0);
        assert!(few > 0 && many < few * 21 / 10, "{item}: {few} and {many}");
    }
}

#[test]
fn thousands_of_names_stay_within_the_limit() {
    let rules = repeated(1000, "use_backend b if { req.ssl_sni nN.lab.test }");
    let haproxy = format!("frontend f\nbind :443\n{rules}backend b\nserver b 198.18.0.11");
    let names = repeated(20_000, "nN.lab.test 198.18.0.11:443;");
    let nginx = format!(
        "stream {{ map $ssl_preread_server_name $to {{ {names} }}\nserver {{ listen 443; ssl_preread on; proxy_pass $to; }} }}"
    );
    assert_eq!([work(&haproxy).1, work(&nginx).1], ["", ""]);
}

#[test]
fn file_that_multiplies_out_is_refused_at_a_limit() {
    let backend = format!("backend b\n{}", repeated(4000, "server sN IP"));
    let rules = repeated(2000, "tcp-request connection reject if { src IP } { dst_port N }");
    let cases = [
        (
            repeated(2000, "frontend fN\nbind :N\ndefault_backend b") + &backend,
            "limit of 30000 backends",
        ),
        (
            format!("listen a\nserver a 198.18.0.11\n{}", repeated(11_000, "bind 198.18.0.101:N")),
            "limit of 10000 services",
        ),
        (format!("listen a\nbind :1-9999\nserver a 198.18.0.11\n{rules}"), "too much work"),
        (
            repeated(
                1100,
                "---\nkind: AddressPool\nspec: {protocol: layer2}\nmetadata: {name: pN}",
            ),
            "limit of 1024 pools",
        ),
        (
            format!(
                "kind: ConfigMap\ndata:\n  cidr-global: {}",
                repeated(5000, "IP/32,").replace('\n', "") + "198.18.0.1/32"
            ),
            "limit of 4096 ranges",
        ),
        (
            format!(
                "listen a\nbind :443\nserver a 198.18.0.11\n{}",
                repeated(9000, "use_backend a if { req.ssl_sni nN.lab.test }")
            ),
            "too much work",
        ),
        (
            format!(
                "stream {{ map $ssl_preread_server_name $to {{ {} }}\nserver {{ {} ssl_preread on; proxy_pass $to; }} }}",
                repeated(1000, "nN.lab.test 198.18.0.11:443;"),
                repeated(101, "listen IP:443;")
            ),
            "limit of 100000 server names",
        ),
        (format!("global\n{}", "daemon\n".repeat(250_000)), "limit of 250000 lines"),
        (
            format!(
                "baseDomain: a.test\nmetadata: {{name: a}}\napiVIPs:\n{}",
                repeated(5000, "- IP")
            ),
            "limit of 4096 values of `apiVIPs`",
        ),
        (
            format!(
                "virtual_server_group g {{\n{}}}\nvirtual_server group g {{\n}}",
                repeated(9000, "198.18.0.0/19 N")
            ),
            "too much work",
        ),
    ];
    for (file, limit) in cases {
        let (_, error) = work(&file);
        assert!(error.contains(limit), "{limit}: {error}");
    }
}
