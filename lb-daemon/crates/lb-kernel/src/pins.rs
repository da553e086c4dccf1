//! The pin directory: the maps that outlive a daemon, and the lock on them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::maps::{Array, IterableMap};
use bytemuck::{Pod, Zeroable};
use lb_common::address::{ADDRESS_SLOTS, Addr};
use lb_common::backend::{BACKEND_IDS, BackendEntry, BackendLoad, TRAFFIC_BLOCKS};
use lb_common::conntrack::{Bucket, ConntrackEntry, FLOWS_PER_BUCKET, ReverseNatEntry, WAYS};
use lb_common::counters::COUNTER_SLOTS;
use lb_common::{LAYOUT_VERSION, Meta};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::traffic::{self, TrafficMaps};
use crate::sys::{self, Map};

const META: &str = "meta";
pub const PROGRAM: &str = "xdp";
pub const EVENTS: &str = "events";
pub const LINK_PREFIX: &str = "link_";
const EVENT_BYTES: u32 = 1 << 20;

pub struct Pins {
    dir: PathBuf,
    pub meta: Meta,
    /// Whether an earlier daemon left them.
    pub adopted: bool,
    lock: File,
    /// Everything that should be pinned, so that a deleted pin can be made again.
    held: BTreeMap<String, Held>,
}

struct Held {
    object: OwnedFd,
    /// Tells its pin from another of that name. `None` until it has been pinned.
    pin: Option<FileId>,
}

type FileId = (u64, u64);

fn file_id(path: &Path) -> Option<FileId> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// Makes the directory if it is missing.
fn lock(dir: &Path) -> Result<File> {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    ensure!(
        statfs(existing).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC),
        "{} is not on a BPF filesystem\n  help: run `mount -t bpf bpf /sys/fs/bpf`, or give another --pin-dir",
        dir.display()
    );
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
    let lock = created
        .and_then(|()| File::open(dir))
        .with_context(|| format!("cannot open {} (Fairlead needs root)", dir.display()))?;
    if lock.try_lock().is_err() {
        bail!("another daemon is already running with the pins in {}", dir.display());
    }
    Ok(lock)
}

/// The pinned maps that the daemon reads or writes.
pub struct StateMaps {
    pub index: Map<u32, Bucket>,
    pub records: Map<u32, ConntrackEntry>,
    pub addresses: Map<u32, Addr>,
    pub backends: Map<u32, BackendEntry>,
    pub loads: Map<u32, BackendLoad>,
    pub traffic: TrafficMaps,
    pub counters: Map<u32, u64>,
}

pub fn buckets_for(max_flows: u32) -> u32 {
    max_flows.div_ceil(FLOWS_PER_BUCKET).next_power_of_two()
}

pub fn random<T: Pod>() -> T {
    use ring::rand::SecureRandom;
    let mut value = T::zeroed();
    ring::rand::SystemRandom::new()
        .fill(bytemuck::bytes_of_mut(&mut value))
        .expect("Linux has getrandom");
    value
}

impl Pins {
    pub fn open(dir: &Path, max_flows: u32) -> Result<Self> {
        let lock = lock(dir)?;
        let namespace =
            fs::metadata("/proc/self/ns/net").context("cannot read /proc/self/ns/net")?.ino();
        let mut pins = Self {
            dir: dir.to_owned(),
            meta: Meta::zeroed(),
            adopted: false,
            lock,
            held: BTreeMap::new(),
        };
        let advice = format!(
            "\n  help: stop the daemon that made them with SIGTERM, or delete {}, which drops open connections",
            dir.display()
        );
        pins.adopted = pins.path(META).exists();
        if pins.adopted {
            pins.meta = pins.read_meta(namespace).map_err(|error| {
                anyhow!("cannot adopt the pins in {}: {error:#}{advice}", dir.display())
            })?;
            pins.discard_if_incomplete()?;
        } else {
            // `meta` is pinned first, so maps without it are not ours to read.
            ensure!(
                !pins.sizes().iter().any(|(name, _)| pins.path(name).exists()),
                "the pins in {} have no layout version{advice}",
                dir.display()
            );
            pins.meta = Meta {
                version: LAYOUT_VERSION,
                buckets: buckets_for(max_flows),
                secret: random(),
                namespace,
                ..Meta::zeroed()
            };
            pins.create_meta().context("cannot create a BPF map (Fairlead needs root, or CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN and CAP_NET_RAW)")?;
        }
        Ok(pins)
    }

    /// These maps refer to one another, so a new one among old ones would be misread.
    fn discard_if_incomplete(&self) -> Result<()> {
        const LINKED: [&str; 6] =
            ["flow_index", "flow_records", "nat_cells", "addresses", "backends", "loads"];
        let is_missing = |name: &&str| !self.path(name).exists();
        let mut discarded = Vec::new();
        if let Some(missing) = LINKED.into_iter().find(is_missing) {
            tracing::warn!(
                "{} is missing, so starting with no flows",
                self.path(missing).display()
            );
            discarded.extend(LINKED);
        }
        if !discarded.is_empty() || traffic::PINS.iter().any(is_missing) {
            discarded.extend(traffic::PINS);
        }
        discarded.into_iter().try_for_each(|name| self.unpin(name)).context("cannot remove a pin")
    }

    fn create_meta(&self) -> Result<()> {
        let mut map: Array<_, [u8; size_of::<Meta>()]> = Array::create(1, 0)?;
        map.set(0, bytemuck::cast::<_, [u8; size_of::<Meta>()]>(self.meta), 0)?;
        Ok(map.map().pin(self.path(META))?)
    }

    fn read_meta(&self, namespace: u64) -> Result<Meta> {
        let meta: Meta =
            self.map::<u32, Meta>(META).context("their layout is another release's")?.get(&0)?;
        ensure!(
            meta.version == LAYOUT_VERSION,
            "they have layout version {}, and this release reads {LAYOUT_VERSION}",
            meta.version
        );
        ensure!(meta.namespace == namespace, "they belong to another network namespace");
        ensure!(
            meta.buckets.is_power_of_two() && meta.buckets <= 1 << 24,
            "their layout has a flow table of no valid size"
        );
        Ok(meta)
    }

    pub fn store_meta(&self) -> Result<()> {
        Ok(self.map(META)?.set(&0_u32, &self.meta)?)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The name and number of entries of every pinned map that the programs use.
    pub fn sizes(&self) -> [(&'static str, u32); 11] {
        let buckets = self.meta.buckets;
        [
            ("flow_index", buckets),
            ("flow_records", buckets * WAYS),
            ("nat_cells", ReverseNatEntry::count(buckets) / 2),
            ("addresses", ADDRESS_SLOTS),
            ("backends", BACKEND_IDS),
            ("loads", BACKEND_IDS),
            ("traffic_in", TRAFFIC_BLOCKS),
            ("traffic_out", TRAFFIC_BLOCKS),
            ("traffic_spent", BACKEND_IDS),
            ("counters", COUNTER_SLOTS),
            (EVENTS, EVENT_BYTES),
        ]
    }

    fn map<K: Pod, V: Pod>(&self, name: &str) -> Result<Map<K, V>> {
        let map = sys::open_pin(&self.path(name)).and_then(Map::new);
        let map = map.with_context(|| {
            format!("the pinned map {} has another layout", self.path(name).display())
        })?;
        let expected =
            self.sizes().into_iter().find(|&(known, _)| known == name).map_or(1, |(_, size)| size);
        ensure!(
            map.entries() == expected,
            "the pinned map {} has another layout: {} entries, not {expected}",
            self.path(name).display(),
            map.entries()
        );
        Ok(map)
    }

    /// aya reuses a pinned map without a look at it, so each is checked here before any program runs.
    pub fn maps(&self) -> Result<StateMaps> {
        self.map::<u32, u64>("nat_cells")?;
        Ok(StateMaps {
            index: self.map("flow_index")?,
            records: self.map("flow_records")?,
            addresses: self.map("addresses")?,
            backends: self.map("backends")?,
            loads: self.map("loads")?,
            traffic: TrafficMaps {
                counted: [self.map("traffic_in")?, self.map("traffic_out")?],
                spent: self.map("traffic_spent")?,
            },
            counters: self.map("counters")?,
        })
    }

    /// Takes hold of the maps and links that are pinned now.
    pub fn hold_all(&mut self) -> Result<()> {
        let maps = self.sizes().map(|(name, _)| name).into_iter().chain([META]).map(String::from);
        let links = self.names().into_iter().filter(|name| name.starts_with(LINK_PREFIX));
        for name in maps.chain(links) {
            let path = self.path(&name);
            let object =
                sys::open_pin(&path).with_context(|| format!("cannot open {}", path.display()))?;
            self.held.insert(name, Held { object, pin: file_id(&path) });
        }
        Ok(())
    }

    /// Has [`Self::restore`] keep `object` pinned as `name`.
    pub fn hold(&mut self, name: &str, object: BorrowedFd<'_>) -> std::io::Result<()> {
        self.held.insert(name.into(), Held { object: object.try_clone_to_owned()?, pin: None });
        Ok(())
    }

    pub fn release(&mut self, name: &str) {
        self.held.remove(name);
        // What is released is a detached link, whose pin does no harm.
        let _ = self.unpin(name);
    }

    fn astray(&self) -> impl Iterator<Item = &String> {
        let astray = |(name, held): &(&String, &Held)| {
            held.pin.is_none() || held.pin != file_id(&self.path(name))
        };
        self.held.iter().filter(astray).map(|(name, _)| name)
    }

    pub fn are_intact(&self) -> bool {
        self.astray().next().is_none()
    }

    /// Pins whatever is held and is not pinned, with no moment at which a name is missing.
    pub fn restore(&mut self) -> Result<()> {
        let mut names: Vec<_> = self.astray().cloned().collect();
        if names.is_empty() {
            return Ok(());
        }
        names.sort_by_key(|name| name != META);
        if self.lock.metadata().ok().map(|dir| (dir.dev(), dir.ino())) != file_id(&self.dir) {
            self.lock = lock(&self.dir)?;
        }
        for name in names {
            let (new, path) = (self.path("new"), self.path(&name));
            let Some(held) = self.held.get_mut(&name) else { continue };
            let _ = fs::remove_file(&new);
            let pinned = sys::pin(held.object.as_fd(), &new).and_then(|()| {
                let pin = file_id(&new);
                fs::rename(&new, &path).map(|()| pin)
            });
            let pin = pinned.with_context(|| format!("cannot pin {}", path.display()))?;
            if std::mem::replace(&mut held.pin, pin).is_some() {
                tracing::warn!("{} was deleted or replaced, and is pinned again", path.display());
            }
        }
        Ok(())
    }

    fn unpin(&self, name: &str) -> std::io::Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// Removes our pins, and the directory if nothing else is in it.
    pub fn remove(&self) -> std::io::Result<()> {
        for name in self.sizes().map(|(name, _)| name).into_iter().chain([PROGRAM, "new", META]) {
            self.unpin(name)?;
        }
        let _ = fs::remove_dir(&self.dir);
        Ok(())
    }
}
