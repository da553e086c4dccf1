//! The daemon whose program the tables are run through.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, LazyLock};

use lb_common::counters::Reason;
use lb_tests::bpf::{Map, Program};
use lb_tests::{Daemon, Site, address, in_guest};

use super::{BACKEND_PORT, COUNTED, EMPTY, PRIVATE, TCP, UDP};
use crate::cases::Case;

pub struct Stage {
    pub program: Program,
    counters: Map,
    /// Each has a VIP of its own.
    cases: Vec<Case>,
    next_port: AtomicU16,
    pub daemon: Daemon,
    pub site: Site,
}

impl Stage {
    /// An emulated machine takes seconds to start a daemon, so there one serves every case, and
    /// the tests run in turn.
    pub fn serving(case: Case) -> Arc<Self> {
        static SHARED: LazyLock<Arc<Stage>> = LazyLock::new(|| {
            let names = "nat_v4 nat_v6 dsr_v4 dsr_v6 ipip_v4 ipip_v6 ipip_4in6 ipip_6in4 \
                         gue_v4 gue_v6 gue_4in6 gue_6in4";
            Stage::start(names.split(' ').map(Case::named).collect())
        });
        if in_guest() { Arc::clone(&SHARED) } else { Self::start(vec![case]) }
    }

    fn start(cases: Vec<Case>) -> Arc<Self> {
        let mut site = Site::without_backends();
        site.add_backend(1);
        let mut config =
            "interface: eth0\nmax_flows: 65536\ndefaults: {check: {type: none}}\nservices:\n"
                .to_owned();
        for (number, &case) in cases.iter().enumerate() {
            let pool = format!("backends: {}", site.pool(case.backends));
            let port =
                if case.is_nat() { format!("backend_port: {BACKEND_PORT}") } else { String::new() };
            let services = [
                ("tcp", format!("port: {TCP}, {pool}, {port}")),
                ("udp", format!("port: {UDP}, protocol: udp, {pool}, {port}")),
                ("counted", format!("port: {COUNTED}, {pool}, {port}")),
                ("empty", format!("port: {EMPTY}")),
                ("empty-udp", format!("port: {EMPTY}, protocol: udp")),
                (
                    "private",
                    format!("port: {PRIVATE}, {pool}, allow: [198.18.0.0/24, '2001:db8::/64']"),
                ),
            ];
            let (mode, vip) = (case.mode, vip_among(&cases, case));
            for (name, keys) in services {
                config += &format!(
                    "  - {{name: {name}{number}, forward: {mode}, vips: '{vip}', {keys}}}\n"
                );
            }
        }
        let daemon = Daemon::start(&site.balancer, &config);
        daemon.wait_serving();
        let counters = Map::pinned(&site.balancer.pin_dir().join("counters")).unwrap();
        let program = daemon.xdp_entry();
        Arc::new(Self { program, counters, cases, next_port: 40_000.into(), daemon, site })
    }

    pub fn vip(&self, case: Case) -> IpAddr {
        vip_among(&self.cases, case)
    }

    /// The open connections to the port `COUNTED`.
    pub fn open_connections(&self, case: Case) -> u64 {
        self.daemon.status().flows(&format!("counted{}", position(&self.cases, case)))
    }

    pub fn unused_port(&self) -> u16 {
        self.next_port.fetch_add(1, Ordering::Relaxed)
    }

    /// What `work` returns, and each drop reason as often as its count rose meanwhile.
    pub fn counting_drops<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<&'static str>) {
        let count = |reason: &Reason| self.counters.words(reason.index()).unwrap().iter().sum();
        let before: Vec<u64> = Reason::ALL.iter().map(count).collect();
        let result = work();
        let rise = |(reason, before): (&Reason, u64)| {
            vec![reason.name(); (count(reason) - before) as usize]
        };
        (result, Reason::ALL.iter().zip(before).flat_map(rise).collect())
    }
}

fn position(cases: &[Case], case: Case) -> u8 {
    cases.iter().position(|it| *it == case).expect("the stage has the case") as u8
}

fn vip_among(cases: &[Case], case: Case) -> IpAddr {
    address(case.vip, 0, 100 + position(cases, case))
}
