//! Puts a program on a tc hook, ahead of other software's, which may end the chain as Cilium's does.
//!
//! A tcx link runs before every classic filter, and is safe from software that clears those. A
//! kernel before Linux 6.6 has only the filters.

mod filter;
mod tcx;

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use rtnetlink::Handle;

use crate::pins::{Pins, TCX_PREFIX};
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ingress,
    Egress,
}

/// Where a program belongs among those on its hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The balancer's.
    First,
    /// The receiver's, which must see only what the balancer has left.
    AfterBalancer,
    Last,
}

fn runs_before(other: String) -> String {
    format!("{other} runs before Fairlead's, and may keep packets from it")
}

/// One of our places on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcHook {
    /// Of its classic filter.
    pub name: &'static str,
    pub side: Side,
    pub order: Order,
}

impl TcHook {
    /// Puts `program` in this place, by the tcx link in `link` or a new one if the caller `can_pin`
    /// it. Returns a warning if other software's program stays ahead.
    pub async fn ensure(
        self,
        handle: &Handle,
        ifindex: u32,
        program: BorrowedFd<'_>,
        link: &mut Option<Arc<OwnedFd>>,
        can_pin: bool,
    ) -> Result<Option<String>> {
        let chain = tcx::Chain::read(ifindex, self.side).context("cannot list tcx programs")?;
        let ahead = match chain.filter(|_| can_pin || link.is_some()) {
            Some(chain) => {
                let ahead = chain.ensure(self.order, program, link, can_pin)?;
                // An earlier release, or a run that could not pin, may have left one.
                if self.order != Order::Last {
                    self.remove_filter(handle, ifindex).await?;
                }
                ahead
            }
            None => filter::ensure(self, handle, ifindex, program).await?,
        };
        Ok(ahead.map(runs_before))
    }

    /// What may keep packets from the program that [`Self::find`] gives.
    pub async fn obstacle(self, handle: &Handle, ifindex: u32) -> Result<Option<String>> {
        let chain = tcx::Chain::read(ifindex, self.side).context("cannot list tcx programs")?;
        let ahead = match self.find(handle, ifindex).await? {
            None => return Ok(Some(format!("the program {} has been removed", self.name))),
            Some((_, Some(link))) => {
                chain.and_then(|it| it.intruder(self.order, link.as_fd())).map(tcx::describe)
            }
            Some((_, None)) => match chain.and_then(|it| it.intruder_of_filters(self.order)) {
                Some(program) => Some(tcx::describe(program)),
                None => filter::intruder(self, handle, ifindex).await?,
            },
        };
        Ok(ahead.map(runs_before))
    }

    /// Removes the filter, and the qdisc if that leaves it empty. Returns whether there was one.
    pub async fn remove_filter(self, handle: &Handle, ifindex: u32) -> Result<bool> {
        filter::remove(self, handle, ifindex).await
    }

    /// For the receiver: the id of its program here, and its link unless it is a filter's. Finding a
    /// link needs `CAP_SYS_ADMIN`.
    pub async fn find(
        self,
        handle: &Handle,
        ifindex: u32,
    ) -> Result<Option<(u32, Option<OwnedFd>)>> {
        let chain = match tcx::Chain::read(ifindex, self.side) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
            chain => chain.context("cannot list tcx programs")?,
        };
        match chain.and_then(|chain| chain.receiver()) {
            Some((_, Err(error))) if error.kind() == ErrorKind::NotFound => Ok(None),
            Some((program, link)) => Ok(Some((program, Some(link.context("cannot open a link")?)))),
            None => Ok(filter::program(self, handle, ifindex).await?.map(|id| (id, None))),
        }
    }
}

/// For the balancer, which knows its links by their pins.
impl TcHook {
    fn pin_prefix(self) -> String {
        let place = match (self.order, self.side) {
            (Order::Last, _) => "",
            (_, Side::Ingress) => "in_",
            (_, Side::Egress) => "out_",
        };
        format!("{TCX_PREFIX}{place}")
    }

    fn pin_name(self, ifindex: u32) -> String {
        format!("{}{ifindex}", self.pin_prefix())
    }

    /// The indexes of the interfaces on which it has a pinned link.
    pub fn pinned(self, pins: &Pins) -> impl Iterator<Item = u32> + use<> {
        pins.indexes_after(&self.pin_prefix())
    }

    pub async fn ensure_pinned(
        self,
        pins: &mut Pins,
        handle: &Handle,
        ifindex: u32,
        program: BorrowedFd<'_>,
    ) -> Result<Option<String>> {
        let before = pins.held(&self.pin_name(ifindex));
        let mut link = before.clone();
        let outcome = self.ensure(handle, ifindex, program, &mut link, true).await;
        if let Some(link) = link.filter(|it| !before.is_some_and(|old| Arc::ptr_eq(&old, it))) {
            pins.hold(&self.pin_name(ifindex), link);
        }
        outcome
    }

    /// Returns whether there was one.
    pub fn release_link(self, pins: &mut Pins, ifindex: u32) -> bool {
        let Some(link) = pins.held(&self.pin_name(ifindex)) else { return false };
        let _ = sys::detach(link.as_fd());
        pins.release(&self.pin_name(ifindex));
        true
    }

    pub fn is_detached(self, pins: &Pins, ifindex: u32) -> bool {
        pins.held(&self.pin_name(ifindex)).is_some_and(|it| !sys::is_attached(it.as_fd(), ifindex))
    }

    /// Whether it is known to have neither a link nor a filter.
    pub async fn is_missing(self, pins: &Pins, handle: &Handle, ifindex: u32) -> bool {
        let has_link =
            pins.held(&self.pin_name(ifindex)).is_some() && !self.is_detached(pins, ifindex);
        !has_link && filter::program(self, handle, ifindex).await.is_ok_and(|it| it.is_none())
    }

    pub fn is_overtaken(self, pins: &Pins, ifindex: u32) -> bool {
        pins.held(&self.pin_name(ifindex)).is_some_and(|link| {
            let chain = tcx::Chain::read(ifindex, self.side).ok().flatten();
            chain.is_some_and(|chain| chain.intruder(self.order, link.as_fd()).is_some())
        })
    }
}
