//! A host's tc programs, and those of other software beside them.

use std::fs;

use aya::programs::{SchedClassifier, TcAttachType};

use crate::bpf::{Attachment, accept_all, detach_link};
use crate::host::Host;

impl Host {
    /// The names of the programs on `DEVICE ingress` or `DEVICE egress`, in the order in which they
    /// run. A filter with no name is `other`.
    #[track_caller]
    pub fn tc_programs(&self, hook: &str) -> Vec<String> {
        let (device, side) = hook.split_once(' ').expect("a device and a side");
        let side = if side == "ingress" { TcAttachType::Ingress } else { TcAttachType::Egress };
        let links = self.enter(|| SchedClassifier::query_tcx(device, side)).unwrap_or_default().1;
        let links = links.iter().map(|it| it.name_as_str().unwrap_or_default().to_owned());
        let filters = self.run(&format!("tc filter show dev {hook}"));
        let filters = filters.lines().filter(|line| line.contains(" handle ")).map(|line| {
            line.split_whitespace().find(|word| word.starts_with("fairlead")).unwrap_or("other")
        });
        links.chain(filters.map(str::to_owned)).collect()
    }

    /// Takes the daemon's tc programs off a device, be they links or filters.
    pub fn remove_tc_programs(&self, device: &str) {
        let suffix = format!("_{}", self.ifindex(device));
        for pin in fs::read_dir(self.pin_dir()).expect("list the pins").flatten() {
            let name = pin.file_name().into_string().unwrap_or_default();
            if name.starts_with("tcx_") && name.ends_with(&suffix) {
                detach_link(&pin.path()).expect("detach a link");
            }
        }
        self.clear_filters(device);
    }

    /// Removes every classic filter, as Cilium does when it restarts.
    pub fn clear_filters(&self, device: &str) {
        for side in ["ingress", "egress"] {
            self.try_run(&format!("tc filter del dev {device} {side}"));
        }
    }

    /// Ends both chains of classic filters at priority 1, as Cilium does.
    #[track_caller]
    pub fn add_accepting_filters(&self, device: &str) {
        self.try_run(&format!("tc qdisc add dev {device} clsact"));
        for side in ["ingress", "egress"] {
            let filter =
                format!("filter replace dev {device} {side} prio 1 handle 1 bpf da bytecode");
            let mut tc = self.command("tc");
            crate::Outcome::of(tc.args(filter.split(' ')).arg("1,6 0 0 0")).success();
        }
    }

    /// Ends both tcx chains at their heads. `None` on a kernel with no tcx.
    pub fn add_accepting_links(&self, device: &str) -> Option<[Attachment; 2]> {
        let program = accept_all().expect("load a tc program");
        match [true, false].map(|ingress| program.attach_tcx_first(self, device, ingress)) {
            [Err(error), _] if error.raw_os_error() == Some(libc::EINVAL) => None,
            links => Some(links.map(|link| link.expect("add a tcx link"))),
        }
    }
}
