//! Real API servers on etcd, behind the VIP.

use std::process::Command;
use std::thread;
use std::time::Duration;

use lb_tests::cluster::{Credentials, api_server, etcd, program};
use lb_tests::{Daemon, Family, Host, Outcome, Signal, Site, wait_until, wait_until_within};

const SLOW_START: Duration = Duration::from_secs(120);
const GRACEFUL: [&str; 1] = ["--shutdown-delay-duration=6s"];

fn kubectl(client: &Host, arguments: &str) -> Command {
    let mut kubectl = client.command(program("kubectl"));
    kubectl.env("HOME", client.dir()).env("KUBECONFIG", client.dir().join("kubeconfig"));
    kubectl.env("NO_PROXY", "*").env("no_proxy", "*");
    kubectl.args(arguments.split_whitespace());
    kubectl
}

#[test]
fn api_servers_restart_in_turn_and_no_call_fails() {
    let site = Site::without_backends();
    let store = site.neighbour("etcd", 10);
    let masters = [1, 2, 3].map(|number| site.neighbour(&format!("master{number}"), 10 + number));
    let credentials = Credentials::new(&[]);
    credentials.admin_kubeconfig(&site.client, "kubeconfig", Site::vip(Family::V4));
    let _etcd = etcd(&store);
    let mut servers =
        masters.each_ref().map(|master| api_server(master, &store, &credentials, &GRACEFUL));
    let daemon = Daemon::start(
        &site.balancer,
        "interface: eth0
services:
  - name: api
    vips: [198.18.0.100]
    port: 6443
    balance: roundrobin
    check: {type: https, path: /readyz, interval: 500ms, rise: 2, fall: 2}
    backends: [198.18.0.11, 198.18.0.12, 198.18.0.13]",
    );
    let all_ready =
        || wait_until_within(SLOW_START, "every API server is ready", || daemon.status().all_up());
    all_ready();
    let call = |arguments: &str| Outcome::of(&mut kubectl(&site.client, arguments)).success();

    // It has one at hand, so this test also shows that an API server takes the receiver's manifest.
    call(&format!("apply -f {}/../packaging/container/receiver.yaml", env!("CARGO_MANIFEST_DIR")));

    // A raw watch is never reopened, so it shows whether its one connection lives.
    let path = "get --raw /api/v1/namespaces/kube-system/configmaps?watch=true";
    let watch = site.client.spawn(&mut kubectl(&site.client, path));
    let watch_sees = |name: &str| {
        call(&format!("create configmap {name} --namespace kube-system"));
        wait_until(&format!("the watch reports {name}"), || watch.log().contains(name));
    };
    watch_sees("at-the-start");
    let status = daemon.wait_status("only the watch is open", |status| status.flows("api") == 1);
    let watched = status.backends("api").iter().position(|backend| backend["flows"] == 1).unwrap();

    let calls = thread::scope(|scope| {
        let upgrade = scope.spawn(|| {
            for turn in 1..=3 {
                let number = (watched + turn) % 3;
                servers[number].signal(Signal::SIGTERM);
                daemon.wait_state("api", &masters[number].v4().to_string(), "down");
                wait_until_within(SLOW_START, "the server exits", || !servers[number].is_running());
                servers[number] = api_server(&masters[number], &store, &credentials, &GRACEFUL);
                all_ready();
                if number != watched {
                    watch_sees(&format!("after-restart-{turn}"));
                }
            }
        });
        let mut calls = 0;
        while !upgrade.is_finished() {
            assert!(call("get namespaces").contains("kube-system"));
            calls += 1;
        }
        calls
    });
    assert!(calls >= 10, "only {calls} calls were made");
    // Neither kubectl's retries nor Fairlead's were needed to hide a refusal.
    let status = daemon.status();
    assert_eq!(
        (status.counter("redispatched"), status.service("api")["refused"].as_u64()),
        (0, Some(0))
    );
}
