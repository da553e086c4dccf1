//! The XDP links. tc balances whatever XDP does not, so one can come and go with no packet lost.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use lb_core::topology::{Link, XdpMode};

use crate::drivers::DeviceStack;
use crate::pins::{LINK_PREFIX, Pins};
use crate::sys;

/// By interface index.
pub struct XdpLinks {
    attached: BTreeMap<u32, (Arc<OwnedFd>, XdpMode)>,
    refused: BTreeMap<u32, (Attempt, String)>,
}

/// All that a driver's answer depends on. It is not asked twice, as asking may reset the card.
type Attempt = (XdpMode, u32, Vec<u32>);

fn attempt(mode: XdpMode, stack: &DeviceStack) -> Attempt {
    (mode, stack.mtu, stack.nics.iter().map(|nic| nic.index).collect())
}

fn pin_name(ifindex: u32) -> String {
    format!("{LINK_PREFIX}{ifindex}")
}

impl XdpLinks {
    pub fn adopt(pins: &Pins, links: &BTreeMap<u32, Link>) -> Self {
        let adopt = |ifindex| {
            let seen = links.get(&ifindex).and_then(|link| link.xdp);
            let mode = seen.map_or(XdpMode::Native, |(mode, _)| mode);
            Some((ifindex, (pins.held(&pin_name(ifindex))?, mode)))
        };
        let attached = pins.indexes_after(LINK_PREFIX).filter_map(adopt).collect();
        Self { attached, refused: BTreeMap::new() }
    }

    pub fn interfaces(&self) -> impl Iterator<Item = u32> {
        self.attached.keys().copied()
    }

    pub fn are_attached(&self) -> bool {
        self.attached.iter().all(|(&ifindex, (link, _))| sys::is_attached(link.as_fd(), ifindex))
    }

    /// What the driver said, if it has refused this already.
    pub fn refusal(&self, ifindex: u32, mode: XdpMode, stack: &DeviceStack) -> Option<String> {
        let (earlier, refusal) = self.refused.get(&ifindex)?;
        (*earlier == attempt(mode, stack)).then(|| refusal.clone())
    }

    /// Attaches `program` in this mode, unless it is there. Returns why the interface refuses it.
    pub fn ensure(
        &mut self,
        pins: &mut Pins,
        link: &Link,
        stack: &DeviceStack,
        mode: XdpMode,
        program: BorrowedFd<'_>,
    ) -> Result<Option<String>> {
        let name = &link.name;
        match self.attached.get(&link.index) {
            Some((held, _)) if !sys::is_attached(held.as_fd(), link.index) => {
                tracing::warn!("{name}: something else detached the XDP program");
            }
            Some((held, running)) if *running == mode => {
                let replaced = sys::replace_program(held.as_fd(), program);
                replaced.with_context(|| format!("cannot replace the XDP program on {name}"))?;
                return Ok(None);
            }
            _ => {}
        }
        self.detach(pins, link.index);
        match sys::attach_xdp(program, link.index, mode == XdpMode::Native) {
            Ok(new) => {
                let new = Arc::new(new);
                self.refused.remove(&link.index);
                pins.hold(&pin_name(link.index), new.clone());
                self.attached.insert(link.index, (new, mode));
                Ok(None)
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST)) => {
                Ok(Some("it already has another XDP program, which Fairlead never replaces".into()))
            }
            Err(error) => {
                let refusal = describe_refusal(&error, stack);
                self.refused.insert(link.index, (attempt(mode, stack), refusal.clone()));
                Ok(Some(refusal))
            }
        }
    }

    pub fn detach(&mut self, pins: &mut Pins, ifindex: u32) {
        if let Some((link, _)) = self.attached.remove(&ifindex) {
            // Closing alone detaches a moment later, and only if nobody else holds the link.
            let _ = sys::detach(link.as_fd());
            pins.release(&pin_name(ifindex));
        }
    }
}

/// The kernel gives only an error number for a link.
fn describe_refusal(error: &std::io::Error, stack: &DeviceStack) -> String {
    match stack.nics.iter().find_map(|nic| Some((&nic.driver, nic.limit_below(stack.mtu)?))) {
        Some((driver, limit)) => format!("{driver} refused XDP, probably for an MTU above {limit}"),
        None if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            "its driver has no native XDP, or none with its present settings".into()
        }
        None => format!("its driver refused XDP: {error}"),
    }
}
