//! From backends and their health to pools.

use lb_common::backend::BackendFlags;
use lb_common::hash;
use lb_common::pool::RING_SIZE;
use lb_core::backends::service_hash;
use lb_core::maglev::{self, Preference};
use lb_core::model::BackendState;

use super::*;

fn names(rig: &Rig) -> Vec<&str> {
    rig.endpoints().iter().map(|endpoint| endpoint.name.as_str()).collect()
}

#[test]
fn subnet_leaves_out_our_own_excluded_and_explicit_addresses() {
    let rig = Rig::serving(web(
        "backends: [198.18.0.0/29, {name: boot, address: 198.18.0.4}], exclude: [198.18.0.1, 198.18.0.6]",
    ));
    assert_eq!(names(&rig), ["198.18.0.0/29@198.18.0.3", "198.18.0.0/29@198.18.0.5", "boot"]);
}

#[test]
fn name_keeps_its_last_answer_and_its_endpoints_their_health() {
    let mut rig = Rig::serving(web("backends: [master.lab.test]"));
    assert_eq!(names(&rig), ["master.lab.test"]);
    rig.table().name_resolved("master.lab.test", Ok(vec![ip("198.18.0.11")]));
    rig.settle();
    rig.pass_all();
    rig.table().name_resolved("master.lab.test", Err("no answer".into()));
    rig.settle();
    assert_eq!(names(&rig), ["master.lab.test@198.18.0.11"]);
    assert_eq!(rig.pool(), ["198.18.0.11"]);
}

#[test]
fn direct_backend_is_up_only_with_a_passing_check_and_a_working_path() {
    use BackendState::{Down, Unknown, Up};
    let mut rig = Rig::start(web("forward: ipip, backends: [198.18.0.11]"), FakeMaps::default());
    let mut states = vec![rig.endpoints()[0].state];
    rig.set_check("198.18.0.11", true);
    states.push(rig.endpoints()[0].state);
    for works in [true, false, true] {
        rig.set_paths(works);
        states.push(rig.endpoints()[0].state);
    }
    rig.set_check("198.18.0.11", false);
    states.push(rig.endpoints()[0].state);
    assert_eq!(states, [Unknown, Unknown, Up, Down, Up, Down]);
}

#[test]
fn backup_that_gets_another_check_stays_a_backup_until_that_has_passed() {
    let second = |keys| format!("backends: [198.18.0.11, {{address: 198.18.0.12{keys}}}]");
    let mut rig = Rig::serving(web(&second(", backup: true")));
    rig.reload(web(&format!("check: {{port: 81}}, {}", second(""))));
    assert_eq!(rig.pool(), ["198.18.0.11"]);
    rig.set_check("198.18.0.12", true);
    assert_eq!(rig.pool(), ["198.18.0.11", "198.18.0.12"]);

    let mut rig = Rig::serving(web(&second(", backup: true")));
    rig.reload(web(&second("")));
    assert_eq!(rig.pool(), ["198.18.0.11", "198.18.0.12"]);
}

#[test]
fn shared_new_check_starts_up_if_any_of_its_backends_was() {
    let both = |a, b| {
        let service = |name, port, check| {
            format!("name: {name}, port: {port}, check: {{port: {check}}}, backends: [198.18.0.11]")
        };
        file("", &[service("a", 79, a), service("b", 80, b)])
    };
    let mut rig = Rig::serving(both(1, 2));
    let first = *rig.checks.keys().next().unwrap();
    rig.table().check_changed(first, false);
    rig.settle();
    assert_eq!((rig.backends_at(at(79)).unwrap().len(), rig.pool().len()), (0, 1));
    rig.reload(both(3, 3));
    assert_eq!((rig.pool().len(), rig.checks.len()), (1, 1));
}

#[test]
fn slow_start_applies_to_a_return_and_not_to_the_first_check() {
    let mut rig = Rig::serving(web("slowstart: 16s, weight: 1, backends: [198.18.0.11]"));
    let weight = |rig: &Rig| rig.maps.with(|maps| maps.backend_entries().next().unwrap().weight);
    assert_eq!(weight(&rig), 16);
    rig.set_check("198.18.0.11", false);
    rig.set_check("198.18.0.11", true);
    let weights = [0, 8, 8, 9].map(|seconds| {
        rig.wait(seconds);
        weight(&rig)
    });
    assert_eq!(weights, [1, 8, 16, 16]);
}

#[test]
fn service_hash_is_that_of_every_release() {
    assert_eq!(service_hash(&web("backends: []").services[0]), 4430819611678249859);
}

#[test]
fn backups_serve_only_when_no_other_does() {
    let backends = "backends: [198.18.0.11, {address: 198.18.0.13, backup: true}, {address: 198.18.0.12, backup: true}]";
    let serving = |keys: &str, failing: &[&str]| {
        let mut rig = Rig::serving(web(&format!("{backends}{keys}")));
        failing.iter().for_each(|backend| rig.set_check(backend, false));
        rig.pool()
    };
    assert_eq!(serving("", &[]), ["198.18.0.11"]);
    assert_eq!(serving("", &["198.18.0.11"]), ["198.18.0.13"]);
    assert_eq!(serving("", &["198.18.0.11", "198.18.0.13"]), ["198.18.0.12"]);
    assert_eq!(serving(", all_backups: true", &["198.18.0.11"]), ["198.18.0.12", "198.18.0.13"]);
}

#[test]
fn nat_keeps_each_family_apart_and_a_tunnel_does_not() {
    let pools = |forward| {
        let rig = Rig::serving(web(&format!(
            "forward: {forward}, vips: [{VIP}, '2001:db8::100'], backends: [198.18.0.11, '2001:db8::11']"
        )));
        [rig.pool(), rig.backends_at("[2001:db8::100]:80".parse().unwrap()).unwrap()]
    };
    assert_eq!(pools("nat"), [["198.18.0.11"], ["2001:db8::11"]]);
    assert_eq!(pools("ipip"), [["198.18.0.11", "2001:db8::11"]; 2]);
}

#[test]
fn connections_of_a_failed_backend_are_killed_on_request_and_always_for_udp() {
    let check = "backends: [198.18.0.11], check: {type: tcp, port: 80}";
    // The other services forward alike, so the fast path may read their entries instead.
    let killing = |keys: &str| {
        let services = [(1, ""), (2, keys), (3, "")]
            .map(|(port, keys)| format!("name: s{port}, port: {port}, {check}, {keys}"));
        let mut rig = Rig::serving(file("", &services));
        rig.set_check("198.18.0.11", false);
        let kills = BackendFlags::KILL_CONNECTIONS;
        rig.maps.with(|maps| maps.backend_entries().filter(|it| it.flags.contains(kills)).count())
    };
    assert_eq!(["on_down: keep", "on_down: reset", "protocol: udp"].map(killing), [0, 1, 1]);
}

#[test]
fn services_share_an_entry_only_if_they_forward_alike_and_never_kill() {
    let shares = |first: &str, second: &str| {
        let service = |port, keys: &str| {
            let backends =
                if keys.starts_with("backends") { "" } else { "backends: [198.18.0.11]," };
            format!(
                "name: s{port}, port: {port}, check: {{type: tcp, port: 80}}, {backends} {keys}"
            )
        };
        let rig = Rig::serving(file("", &[service(1, first), service(2, second)]));
        rig.maps
            .with(|maps| maps.backend_entries().map(|it| it.service).collect::<BTreeSet<_>>().len())
            == 1
    };
    assert!(shares("", "weight: 7, maxconn: 9"));
    for keys in [
        "forward: dsr",
        "backend_port: 8080",
        "backends: [198.18.0.12]",
        "on_down: reset",
        "protocol: udp",
    ] {
        assert!(!shares("", keys) && !shares(keys, ""), "{keys}");
    }
}

#[test]
fn vip_gate_counts_any_or_all_of_the_services_with_a_say() {
    let backends = "backends: [198.18.0.11, 198.18.0.12]";
    let services = [
        format!("name: one, port: 1, min_backends: 1, {backends}"),
        format!("name: two, port: 2, min_backends: 2, {backends}"),
        "name: mute, port: 3, backends: []".into(),
    ];
    let withdrawals = |gate| {
        let mut rig = Rig::serving(file(&format!("vip_gate: {gate}"), &services));
        ["198.18.0.99", "198.18.0.11", "198.18.0.12"].map(|failing| {
            rig.set_check(failing, false);
            rig.is_withdrawn(VIP)
        })
    };
    assert_eq!(withdrawals("any"), [false, false, true]);
    assert_eq!(withdrawals("all"), [false, true, true]);
}

#[test]
fn packed_maglev_table_gives_the_released_choice_for_every_width() {
    for count in [1, 2, 3, 5, 16, 17, 256, 257] {
        let backend = |n: u32| (ip(&format!("198.19.{}.{}", n / 200, 1 + n % 200)), 1 + n % 3);
        let backends: Vec<_> = (0..count).map(backend).collect();
        let listed = backends
            .iter()
            .map(|(address, weight)| format!("{{address: {address}, weight: {weight}}}"));
        let listed = listed.collect::<Vec<_>>().join(", ");
        let rig = Rig::serving(web(&format!("balance: hash, backends: [{listed}]")));

        let size = RING_SIZE as usize;
        let preference =
            |&(address, weight): &(_, u32)| Preference::new(address, None, 16 * weight, size);
        let mut table = vec![0; size];
        maglev::fill(&mut table, &backends.iter().map(preference).collect::<Vec<_>>());
        rig.maps.with(|maps| {
            for hash in (0..=u32::MAX).step_by(1_000_003).chain([u32::MAX]) {
                let (due, _) = backends[usize::from(table[hash::scale(hash, RING_SIZE) as usize])];
                assert_eq!(maps.hashed(at(80), hash).unwrap().address, due, "{count} backends");
            }
        });
    }
}

#[test]
fn port_ranges_lead_to_their_services_and_no_other_port_does() {
    let ranges =
        [(1, 1), (80, 80), (255, 256), (300, 1300), (1301, 1535), (2048, 4095), (65535, 65535)];
    let service = |(n, (first, last)): (usize, &(u16, u16))| {
        format!(
            "name: s{n}, port: {first}-{last}, check: {{type: none}}, backends: [198.19.0.{}]",
            n + 1
        )
    };
    let top = "http: {listen: 'off'}";
    let rig = Rig::serving(file(top, &ranges.iter().enumerate().map(service).collect::<Vec<_>>()));
    for port in 0..=u16::MAX {
        let due = ranges.iter().position(|&(first, last)| (first..=last).contains(&port));
        assert_eq!(rig.backends_at(at(port)), due.map(|n| vec![format!("198.19.0.{}", n + 1)]));
    }
}

#[test]
fn services_with_the_same_backends_share_their_checks_and_one_maglev_table() {
    let service = |port| {
        format!(
            "name: s{port}, port: {port}, balance: hash, backend_port: 8080, backends: [198.18.0.11, 198.18.0.12, 198.18.0.13]"
        )
    };
    let mut rig = Rig::serving(file("", &(1..=100).map(service).collect::<Vec<_>>()));
    assert_eq!(rig.checks.len(), 3);
    // One table of 2 bits a slot is 257 lines.
    assert!(rig.maps.with(|maps| maps.lines_written) < 2 * 257 + 2 * 100);
    rig.set_check("198.18.0.12", false);
    assert!(
        (1..=100).all(|port| rig.backends_at(at(port)).unwrap() == ["198.18.0.11", "198.18.0.13"])
    );
}
