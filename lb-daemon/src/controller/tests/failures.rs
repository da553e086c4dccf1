//! Writes that fail.

use proptest::prelude::*;

use super::*;

#[test]
fn an_error_belongs_to_its_service_and_the_others_go_on() {
    let services = |last| {
        let service = |name, port, net| {
            format!(
                "name: {name}, port: {port}, check: {{type: none}}, backends: [198.18.{net}.{last}]"
            )
        };
        file("", &[service("web", 80, 0), service("api", 81, 1)])
    };
    let mut rig = Rig::serving(services(11));
    let errors = |rig: &Rig| {
        let ids = rig.reconciler.table.services().map(|(id, _)| id);
        ids.map(|id| rig.reconciler.error_of(id).is_some()).collect::<Vec<_>>()
    };
    rig.maps.fail_when(|backend| backend == Some(ip("198.18.0.12")));
    rig.reload(services(12));
    assert_eq!(errors(&rig), [true, false]);
    assert_eq!(
        rig.reconciler.problems(),
        ["service \"web\": cannot write to a BPF map: out of memory"]
    );
    assert_eq!(
        [80, 81].map(|port| rig.backends_at(at(port)).unwrap()),
        [["198.18.0.11"], ["198.18.1.12"]]
    );

    rig.maps.fail_when(|_| false);
    rig.wait(1);
    assert_eq!((errors(&rig), rig.pool()), (vec![false; 2], vec!["198.18.0.12".into()]));
}

#[test]
fn new_vip_is_not_announced_until_the_maps_have_it() {
    let services = [
        "name: web, port: 80, backends: []",
        "name: api, port: 80, vips: 198.18.0.101, backends: []",
    ];
    let mut rig = Rig::serving(file("", &services[..1]));
    rig.maps.fail_when(|_| true);
    rig.reload(file("", &services));
    assert_eq!(VIPS.map(|vip| rig.is_withdrawn(vip)), [false, true]);
    rig.maps.fail_when(|_| false);
    rig.wait(1);
    assert_eq!(VIPS.map(|vip| rig.is_withdrawn(vip)), [false, false]);
}

const PORTS: [u16; 3] = [80, 81, 443];
const VIPS: [&str; 2] = [VIP, "198.18.0.101"];

/// For each port, the keys of a service or none. Names go with ports by chance, so they move.
fn files() -> impl Strategy<Value = Config> {
    let keys = (
        prop::sample::subsequence(VIPS.to_vec(), 1..=2),
        prop::sample::select(vec!["nat", "dsr", "gue"]),
        prop::sample::select(vec!["hash", "roundrobin", "leastconn"]),
        prop::sample::select(vec!["on_down: keep", "on_down: reset", "allow: [198.18.1.0/24]"]),
        prop::sample::subsequence(vec!["198.18.0.11", "198.18.0.12", "198.18.0.13"], 0..=2),
    );
    let keys = keys.prop_map(|(vips, forward, balance, more, backends)| {
        format!(
            "vips: {vips:?}, forward: {forward}, balance: {balance}, {more}, backends: {backends:?}"
        )
    });
    let services = prop::array::uniform3(prop::option::weighted(0.8, keys));
    let top = prop::sample::select(vec!["", "nat_sources: [198.18.0.200]"]);
    (services, Just(vec!["a", "b", "c"]).prop_shuffle(), top).prop_map(|(keys, names, top)| {
        let service = |at: usize| {
            Some(format!("name: {}, port: {}, {}", names[at], PORTS[at], keys[at].as_ref()?))
        };
        let steady = "name: steady, port: 22, backends: [198.18.0.11]".into();
        file(top, &(0..PORTS.len()).filter_map(service).chain([steady]).collect::<Vec<_>>())
    })
}

/// All that a new connection could tell, and what the maps have room for.
fn appearance(rig: &Rig) -> impl PartialEq + std::fmt::Debug + use<> {
    rig.maps.with(|maps| {
        let pools =
            VIPS.map(|vip| PORTS.map(|port| maps.serving(Protocol::Tcp, (ip(vip), port).into())));
        (pools, maps.addresses(), maps.backend_entries().count(), maps.allow_prefixes.len())
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn maps_end_as_a_fresh_start_would_make_them_whichever_writes_fail(
        first in files(),
        steps in prop::collection::vec((files(), any::<bool>(), 0..3_u32), 1..5),
        failures in prop::collection::vec(prop::bool::weighted(0.15), 60),
    ) {
        let mut rig = Rig::serving(first);
        rig.maps.observe(|maps| assert_eq!(maps.serving(Protocol::Tcp, at(22)).unwrap().len(), 1));
        let mut failures = failures.into_iter().cycle();
        rig.maps.fail_when(move |_| failures.next() == Some(true));
        for (config, has_verdict, seconds) in &steps {
            rig.reload(config.clone());
            if *has_verdict {
                rig.pass_all();
            }
            rig.wait(*seconds);
        }
        rig.maps.fail_when(|_| false);
        rig.pass_all();
        rig.wait(8);
        prop_assert!(rig.reconciler.problems().is_empty());
        prop_assert_eq!(appearance(&rig), appearance(&Rig::serving(steps[steps.len() - 1].0.clone())));
    }
}
