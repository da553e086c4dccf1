//! Attaches the receiver's programs, and pins their tcx links so that they outlast the process.
//!
//! The links are found again by their programs' maps, so any later run can replace or remove them,
//! whatever it sees of the BPF filesystem. With none to pin in, or no right to open those maps, the
//! programs are classic filters.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rtnetlink::Handle;

use super::program::Loaded;
use super::{EGRESS, INGRESS};
use crate::pins::is_on_bpf_filesystem;
use crate::sys;

pub struct LinkPins {
    dir: PathBuf,
    has_links: bool,
}

impl LinkPins {
    pub fn beside(pin_dir: &Path) -> Self {
        let mut name = pin_dir.file_name().unwrap_or_default().to_owned();
        name.push("_receiver");
        Self { dir: pin_dir.with_file_name(name), has_links: false }
    }

    /// Whether the last [`Self::attach`] used tcx.
    pub fn has_links(&self) -> bool {
        self.has_links
    }

    /// Returns a warning for each of other software's programs that stays ahead.
    pub async fn attach(
        &mut self,
        handle: &Handle,
        ifindex: u32,
        loaded: &Loaded,
    ) -> Result<Vec<String>> {
        let mut parents = self.dir.ancestors().filter(|dir| dir.exists());
        let is_writable = |dir| nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK).is_ok();
        let can_pin = sys::may_open_by_id()
            && is_on_bpf_filesystem(&self.dir)
            && parents.next().is_some_and(is_writable);
        let mut warnings = Vec::new();
        // The replies' program goes first, so that no reply leaves with the node's address.
        for (hook, program) in [(EGRESS, &loaded.egress), (INGRESS, &loaded.ingress)] {
            let mut link = hook.find(handle, ifindex).await?.and_then(|it| it.1).map(Arc::new);
            let placed = hook.ensure(handle, ifindex, program.as_fd(), &mut link, can_pin).await;
            self.has_links = link.is_some();
            if let Some(link) = link.filter(|_| can_pin) {
                self.pin(&link).with_context(|| format!("cannot pin in {}", self.dir.display()))?;
            }
            warnings.extend(placed?);
        }
        self.sweep();
        Ok(warnings)
    }

    /// Returns whether there was anything to detach.
    pub async fn detach(&self, handle: &Handle, ifindex: u32) -> Result<bool> {
        let mut was_there = false;
        for hook in [INGRESS, EGRESS] {
            if let Some((_, Some(link))) = hook.find(handle, ifindex).await? {
                sys::detach(link.as_fd()).context("cannot detach a tcx link")?;
                was_there = true;
            }
            was_there |= hook.remove_filter(handle, ifindex).await?;
        }
        self.sweep();
        Ok(was_there)
    }

    fn pin(&self, link: &OwnedFd) -> std::io::Result<()> {
        let path = self.dir.join(format!("link_{}", sys::id(link.as_fd())?));
        if path.exists() {
            return Ok(());
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        sys::pin(link.as_fd(), &path)
    }

    /// Removes the pins of links that have been detached, and the directory if that empties it.
    fn sweep(&self) {
        for pin in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            if sys::open_pin(&pin.path()).is_ok_and(|link| sys::is_attached(link.as_fd(), 0)) {
                let _ = fs::remove_file(pin.path());
            }
        }
        let _ = fs::remove_dir(&self.dir);
    }
}
