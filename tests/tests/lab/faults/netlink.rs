//! Netlink messages that are lost, and netlink sockets that fail.

use lb_tests::{Signal, wait_until, wait_until_within};

use super::{PROMPTLY, Running, inject};
use crate::cases::Case;

#[test]
fn changes_whose_messages_were_lost_are_found() {
    let mut run = Running::new(Case::NAT);
    let (host, vip) = (run.site.balancer.clone(), Case::NAT.web().ip());
    run.daemon.signal(Signal::SIGSTOP);
    // Messages that the daemon ignores, so that only the overrun can alert it.
    let filler = |n| format!("route add local 198.19.{}.{} dev lo table local\n", n / 256, n % 256);
    host.ip(&(0..3000).map(filler).collect::<String>());
    let drops = || -> u64 {
        let table = host.run("cat /proc/net/netlink");
        table.lines().filter_map(|line| line.split_whitespace().nth(8)?.parse::<u64>().ok()).sum()
    };
    let before = drops();
    host.ip(&format!("route add blackhole 198.18.0.11\naddress del {vip}/32 dev eth0"));
    host.remove_tc_programs("eth0");
    assert!(drops() > before, "the sockets' queues were not full");

    run.daemon.signal(Signal::SIGCONT);
    wait_until_within(PROMPTLY, "all three changes are noticed", || {
        run.daemon.status().backend("web", "b1")["reason"] == "this host has no route to it"
            && host.has_address(vip)
            && host.tc_programs("eth0 ingress") == ["fairlead_in"]
    });
    host.ip("route del blackhole 198.18.0.11");
    run.assert_recovers("lost messages");
}

#[test]
fn failed_sockets_are_replaced() {
    let mut run = Running::new(Case::NAT);
    let (host, vip) = (run.site.balancer.clone(), Case::NAT.web().ip());
    let mut mtu = 1500;
    for thread in ["netlink", "vip-manager"] {
        for call in ["sendto", "recvfrom"] {
            let mut strace = inject(&run.daemon, thread, call, "error=ENOMEM");
            host.ip(&format!("address del {vip}/32 dev eth0"));
            mtu -= 1;
            host.ip(&format!("link set eth0 mtu {mtu}"));
            wait_until(&format!("{call} has failed"), || strace.log().contains("INJECTED"));
            strace.stop(Signal::SIGINT);
            wait_until_within(PROMPTLY, &format!("{thread} is over its failed {call}"), || {
                host.has_address(vip) && run.daemon.status()["interfaces"][0]["mtu"] == mtu
            });
        }
    }
    run.assert_recovers("failed sockets");
    assert!(!run.daemon.log().contains("is down"), "{}", run.daemon.log());
}
