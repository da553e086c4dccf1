//! Reconciliation while the kernel refuses BPF calls, which strace makes it seem to do.

use lb_tests::{Daemon, Process, Signal, Site, wait_until};

use crate::cases::{Case, cases, used};

const SEEDS: [u64; 3] = [1, 2, 3];
const EVENTS: usize = 8;

/// Fails every `step`th BPF call of the controller's thread, from the `first`.
fn sabotage(site: &Site, daemon: &Daemon, first: u64, step: u64) -> Process {
    let mut strace = site.balancer.command("strace");
    strace.args(["-e", "trace=bpf", "-e", &format!("inject=bpf:error=ENOMEM:when={first}+{step}")]);
    let strace = site.balancer.spawn(strace.arg("-p").arg(daemon.status()["pid"].to_string()));
    wait_until("strace is attached", || strace.log().contains("attached"));
    strace
}

cases!(kernel_converges_on_the_plan_whichever_calls_fail: nat_v4 dsr_v6);
fn kernel_converges_on_the_plan_whichever_calls_fail(case: Case) {
    let (site, daemon) = case.start("balance: roundrobin");
    let mut held = site.client.hold(case.web(), 30);
    let mut ready = [true; 3];
    for seed in SEEDS {
        let mut state = seed;
        let mut below = |bound: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % bound
        };
        let mut strace = sabotage(&site, &daemon, 1 + below(3), 2 + below(3));
        for _ in 0..EVENTS {
            let number = below(3) as usize;
            if ready[number] && ready.iter().filter(|&&ready| ready).count() == 1 {
                // Another port needs a new program, which cannot load now.
                let other = case.services(&site, &["name: web, port: 80", "name: api, port: 6443"]);
                daemon.write_config(&other);
                assert!(!daemon.cli("reload").succeeded(), "seed {seed}");
                continue;
            }
            ready[number] ^= true;
            let line =
                format!("web/b{} is {}", number + 1, if ready[number] { "up" } else { "down" });
            let before = daemon.log().matches(&line).count();
            site.backends[number].set_ready(ready[number]);
            wait_until(&line, || daemon.log().matches(&line).count() > before);
            assert_eq!(held.survivors(), 30, "seed {seed}");
        }
        assert!(strace.log().contains("INJECTED"), "seed {seed}");
        strace.stop(Signal::SIGINT);

        let status = daemon.wait_status("nothing is left to retry", |status| {
            status["problems"] == serde_json::json!([])
        });
        assert_eq!(status["services"].as_array().map(Vec::len), Some(1), "seed {seed}");
        assert_eq!(used(&site.client.spread(case.web(), 12)), ready, "seed {seed}");
        daemon.wait_flows("web", 30);
    }
    assert!(daemon.log().contains("cannot write to a BPF map"));
}
