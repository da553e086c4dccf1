//! Beside an agent whose tc programs accept every packet, as Cilium's do.

use lb_tests::{Daemon, Host, Site, wait_until, wait_until_within};

use crate::cases::{Case, assert_megabyte_echoes, cases, used};

/// The balancer is itself the backend `b4`.
fn site_with_local_backend() -> Site {
    let mut site = Site::new();
    site.serve_on(&site.balancer.clone());
    site
}

#[track_caller]
fn assert_all_four_serve(site: &Site, case: Case) {
    let spread = site.client.spread(case.web(), 8);
    assert_eq!((used(&spread), spread.contains_key("balancer")), ([true; 3], true), "{spread:?}");
    assert_megabyte_echoes(&site.balancer, case.web());
}

fn hosts(site: &Site) -> impl Iterator<Item = &Host> {
    site.backends.iter().map(|it| &it.host)
}

fn start(site: &Site, case: Case, xdp: &str) -> Daemon {
    site.start(&format!("xdp: {xdp}\n{}", case.config(site, "balance: roundrobin")))
}

cases!(filter_at_priority_one_hides_nothing: nat_v4 dsr_v4 ipip_v6);
fn filter_at_priority_one_hides_nothing(case: Case) {
    for xdp in ["native", "off"] {
        let site = site_with_local_backend();
        hosts(&site).for_each(|host| host.add_accepting_filters("eth0"));
        let mut daemon = start(&site, case, xdp);
        assert_all_four_serve(&site, case);

        for host in hosts(&site) {
            host.clear_filters("eth0");
            host.add_accepting_filters("eth0");
        }
        assert_all_four_serve(&site, case);
        assert!(daemon.stop().success());
        site.balancer.receiver_down();
        assert_eq!(site.balancer.tc_programs("eth0 ingress"), ["other"]);
    }
}

#[test]
fn balancer_gets_ahead_of_a_later_link_and_stays_ahead_of_the_receiver() {
    let (site, case) = (site_with_local_backend(), Case::DSR);
    let daemon = start(&site, case, "off");
    let order = || site.balancer.tc_programs("eth0 ingress");
    assert_eq!(order(), ["fairlead_in", "fairlead_rx_in"]);

    let _links = site.balancer.add_accepting_links("eth0").expect("this test needs Linux 6.6");
    wait_until("the balancer is first", || {
        order() == ["fairlead_in", "lab_accept", "fairlead_rx_in"]
    });
    let status = site.balancer.fairlead("receiver status");
    assert!(
        status.code == Some(1) && status.stdout.contains("lab_accept runs before"),
        "{status:?}"
    );
    site.balancer.receiver_up(&case.config(&site, ""));
    assert_eq!(order(), ["fairlead_in", "fairlead_rx_in", "lab_accept"]);
    daemon.wait_serving();
    assert_all_four_serve(&site, case);

    // The second time it waits, lest two programs that both insist load in turn for ever.
    let _more = site.balancer.add_accepting_links("eth0");
    wait_until_within(lb_tests::PATIENCE * 2, "it is first again", || order()[0] == "fairlead_in");
}
