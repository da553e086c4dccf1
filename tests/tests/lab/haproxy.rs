//! A real HAProxy and Fairlead, given the same pool and the same events.

use std::net::SocketAddr;

use lb_tests::{Daemon, Host, Process, Site, wait_until};

use crate::cases::{Case, counts};

struct Pair {
    _haproxy: Process,
    rival: Host,
    daemon: Daemon,
    site: Site,
}

impl Pair {
    /// Each server's options are in HAProxy's words, such as `weight 20` or `backup`.
    fn new(balance: &str, servers: [&str; 3], all_backups: bool) -> Self {
        let site = Site::new();
        let rival = site.neighbour("haproxy", 3);
        let mut section = format!(
            "listen web\n bind :80\n balance {balance}\n option httpchk GET /readyz\n timeout check 5s\n \
             default-server check port 1936 inter 200ms rise 1 fall 1 weight 100\n"
        );
        section += if all_backups { " option allbackups\n" } else { "" };
        for (backend, options) in site.backends.iter().zip(servers) {
            section += &format!(" server {} {}:80 {options}\n", backend.name(), backend.host.v4());
        }
        let keys =
            servers.map(|it| it.replace("weight", "weight:").replace("backup", "backup: true"));
        let pool = Case::NAT.pool(&site, &keys.each_ref().map(String::as_str));
        let keys = format!("balance: {balance}, all_backups: {all_backups}, {pool}");
        let daemon = site.start(&Case::NAT.config(&site, &keys));
        Self { _haproxy: rival.haproxy(&section), rival, daemon, site }
    }

    /// HAProxy's address, then Fairlead's.
    fn fronts(&self) -> [SocketAddr; 2] {
        [(self.rival.v4(), 80).into(), Case::NAT.web()]
    }

    /// A column of a server's line in HAProxy's statistics.
    fn statistic(&self, server: &str, column: usize) -> String {
        let table = self.rival.ask_haproxy("show stat");
        let line = table.lines().find(|line| line.starts_with(&format!("web,{server},")));
        line.and_then(|line| line.split(',').nth(column)).unwrap_or_default().to_owned()
    }

    fn set_ready(&self, backend: usize, ready: bool) {
        const STATUS: usize = 17;
        let (name, state) = (self.site.backends[backend].name(), if ready { "up" } else { "down" });
        self.site.backends[backend].set_ready(ready);
        self.daemon.wait_state("web", name, state);
        wait_until("HAProxy agrees", || self.statistic(name, STATUS).eq_ignore_ascii_case(state));
    }

    #[track_caller]
    fn assert_spread(&self, expected: [usize; 3]) {
        let spread = |front| counts(&self.site.client.spread(front, expected.iter().sum()));
        let [haproxy, fairlead] = self.fronts().map(spread);
        assert_eq!(fairlead, expected);
        // HAProxy may be one request out for a turn after its pool has changed.
        let close = haproxy.iter().zip(fairlead).all(|(a, b)| a.abs_diff(b) <= usize::from(b > 0));
        assert!(close, "HAProxy gave {haproxy:?}, and Fairlead {fairlead:?}");
    }
}

#[test]
fn roundrobin_spreads_alike() {
    let pair = Pair::new("roundrobin", [""; 3], false);
    pair.assert_spread([20, 20, 20]);
    pair.set_ready(1, false);
    pair.assert_spread([30, 0, 30]);
    pair.set_ready(1, true);
    pair.assert_spread([20, 20, 20]);
}

#[test]
fn weights_spread_alike() {
    let pair = Pair::new("roundrobin", ["weight 1", "weight 2", "weight 3"], false);
    pair.assert_spread([20, 40, 60]);
    pair.set_ready(2, false);
    pair.assert_spread([20, 40, 0]);
}

#[test]
fn leastconn_spreads_alike() {
    const OPEN: usize = 4;
    let pair = Pair::new("leastconn", ["weight 10", "weight 10", "weight 20"], false);
    let hold = |count| pair.fronts().map(|front| pair.site.client.hold(front, count));
    let mut first = hold(40);
    assert_eq!(first.each_ref().map(|held| counts(&held.spread())), [[10, 10, 20]; 2]);

    first.iter_mut().for_each(|held| drop(held.take("b1")));
    pair.daemon.wait_flows("web", 30);
    wait_until("HAProxy has seen them close", || pair.statistic("b1", OPEN) == "0");
    let second = hold(14);
    assert_eq!(second.each_ref().map(|held| counts(&held.spread())), [[11, 1, 2]; 2]);

    pair.set_ready(2, false);
    assert_eq!(hold(10).each_ref().map(|held| counts(&held.spread())), [[5, 5, 0]; 2]);
}

#[test]
fn backups_take_over_alike() {
    for (all_backups, without_b1) in [(false, [0, 20, 0]), (true, [0, 10, 10])] {
        let pair = Pair::new("roundrobin", ["", "backup", "backup"], all_backups);
        pair.assert_spread([20, 0, 0]);
        pair.set_ready(0, false);
        pair.assert_spread(without_b1);
        pair.set_ready(1, false);
        pair.assert_spread([0, 0, 20]);
        pair.set_ready(0, true);
        pair.assert_spread([20, 0, 0]);
    }
}
