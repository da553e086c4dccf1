//! The daemon converges on its own from whatever befalls its host.

mod failing_writes;
mod netlink;
mod network;
mod owned;
mod programs;
mod resources;

use std::time::Duration;

use lb_tests::{Connections, Daemon, Process, Site, Status, wait_until, wait_until_within};

use crate::cases::{Case, used};

/// Well under the 30 s after which the daemon reads everything anew, so that this cannot be what
/// repairs a fault that should be noticed at once.
const PROMPTLY: Duration = Duration::from_secs(15);

/// A balancer with open connections. Round robin, so that a lost flow would go astray.
struct Running {
    daemon: Daemon,
    held: Connections,
    case: Case,
    site: Site,
}

impl Running {
    fn new(case: Case) -> Self {
        Self::on(Site::new(), case, "")
    }

    /// `rest` is added to the file.
    fn on(site: Site, case: Case, rest: &str) -> Self {
        let daemon = site.start(&(config(case, &site) + rest));
        Self { held: site.client.hold(case.web(), 9), daemon, case, site }
    }

    /// Waits until new connections reach every backend, and checks that no old one has broken.
    #[track_caller]
    fn assert_recovers(&mut self, fault: &str) {
        wait_until_within(PROMPTLY, &format!("all is well after {fault}"), || {
            let status = self.daemon.status();
            status.all_up()
                && has_no_problems(&status)
                && self.site.client.connect_within(self.case.web(), Duration::from_secs(1)).is_ok()
        });
        assert_eq!(used(&self.site.client.spread(self.case.web(), 12)), [true; 3], "{fault}");
        assert_eq!(self.held.survivors(), self.held.count(), "{fault}");
    }
}

fn config(case: Case, site: &Site) -> String {
    format!("max_flows: 4096\n{}", case.config(site, "balance: roundrobin"))
}

/// The same with one more service.
fn config_with_api(case: Case, site: &Site) -> String {
    config(case, site) + "  - {name: api, port: 6443}\n"
}

fn has_no_problems(status: &Status) -> bool {
    status["problems"] == serde_json::json!([])
}

/// Has strace make a system call of one of the daemon's threads fail, until the result is stopped.
/// `rule` is as for its `--inject`.
fn inject(daemon: &Daemon, thread: &str, call: &str, rule: &str) -> Process {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", daemon.process.pid())).unwrap();
    let is_named = |task: &std::fs::DirEntry| match thread {
        "main" => task.file_name() == daemon.process.pid().to_string().as_str(),
        _ => std::fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == thread),
    };
    let task = tasks.flatten().find(is_named).expect("the daemon has the thread");
    let mut strace = daemon.host.command("strace");
    strace.args([format!("--trace={call}"), format!("--inject={call}:{rule}")]);
    let strace = daemon.host.spawn(strace.arg("-p").arg(task.file_name()));
    wait_until("strace is attached", || strace.log().contains("attached"));
    strace
}
