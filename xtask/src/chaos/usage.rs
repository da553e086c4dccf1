//! What a daemon holds, to compare before and after.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use lb_tests::Daemon;
use lb_tests::bpf::Map;

/// What the allocator keeps of the memory that loading programs takes.
const RSS_ALLOWANCE_KIB: u64 = 16 << 10;

pub struct Usage {
    host: String,
    rss_kib: u64,
    descriptors: usize,
    flow_entries: u64,
    /// Words of the flow index and NAT cells that hold a flow, read from the maps themselves.
    used_words: usize,
    backend_ids: usize,
}

/// The entries of a pinned array, as words. A look-up past its end fails.
fn entries(daemon: &Daemon, name: &str) -> Result<impl Iterator<Item = Vec<u64>>> {
    let pin = daemon.host.pin_dir().join(name);
    let map = Map::pinned(&pin).with_context(|| format!("cannot open {}", pin.display()))?;
    Ok((0..).map_while(move |index| map.words(index).ok()))
}

impl Usage {
    pub fn of(daemon: &Daemon) -> Result<Self> {
        let proc = format!("/proc/{}", daemon.process.pid());
        // Checks in flight come and go, so the least of several counts is what it keeps.
        let mut descriptors = usize::MAX;
        for _ in 0..50 {
            descriptors = descriptors.min(fs::read_dir(format!("{proc}/fd"))?.count());
            thread::sleep(Duration::from_millis(5));
        }
        let status = fs::read_to_string(format!("{proc}/status"))?;
        let rss = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        let words = entries(daemon, "flow_index")?.flatten().filter(|&word| word != 0);
        let cells =
            entries(daemon, "nat_cells")?.flat_map(|pair| [pair[0] as i32, (pair[0] >> 32) as i32]);
        // A cell with its top bit set is only a note that the host has used a port.
        let cells = cells.filter(|&cell| cell > 0);
        let in_use = |record: &Vec<u64>| record.iter().any(|&word| word != 0);
        Ok(Self {
            host: daemon.host.name().into(),
            rss_kib: rss.context("the kernel reports no VmRSS")?.trim().parse()?,
            descriptors,
            flow_entries: daemon.status()["flow_table"]["entries"]
                .as_u64()
                .context("no entries")?,
            used_words: words.count() + cells.count(),
            backend_ids: entries(daemon, "backends_v2")?.filter(in_use).count(),
        })
    }

    /// Each measure's name, its value, and by how much it may rise.
    fn measures(&self) -> [(&'static str, u64, u64); 5] {
        [
            ("resident memory, in KiB", self.rss_kib, RSS_ALLOWANCE_KIB),
            ("descriptors", self.descriptors as u64, 0),
            ("flow table entries", self.flow_entries, 0),
            ("index words and NAT cells in use", self.used_words as u64, 0),
            ("backend ids in use", self.backend_ids as u64, 0),
        ]
    }

    pub fn compare(start: &Self, end: &Self) -> Result<()> {
        for ((name, before, allowance), (_, after, _)) in
            start.measures().iter().zip(end.measures())
        {
            ensure!(
                after <= before + allowance,
                "{}: {name} grew from {before} to {after}",
                end.host
            );
        }
        Ok(())
    }
}

pub fn report(start: &[Usage], end: &[Usage]) {
    let titles = ["First balancer, which is restarted", "Second balancer, which never is"];
    for ((title, start), end) in titles.iter().zip(start).zip(end) {
        println!("{title:46}{:>7}{:>7}", "start", "end");
        for ((name, before, _), (_, after, _)) in start.measures().iter().zip(end.measures()) {
            println!("  {name:44}{before:>7}{after:>7}");
        }
    }
}
