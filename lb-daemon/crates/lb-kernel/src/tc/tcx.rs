//! The tcx programs on one side of an interface.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Order, Side};
use crate::sys::{self, TcxEntry, TcxPosition, program_name};

// Our programs are known by their maps, since on some kernels they have no name.
fn is_balancers(program: u32) -> bool {
    sys::map_of_program(program, "packet_context").is_some()
}

fn is_receivers(program: u32) -> bool {
    sys::map_of_program(program, "rx_context").is_some()
}

pub fn describe(program: u32) -> String {
    format!("the tcx program {}", program_name(program).unwrap_or(program.to_string()))
}

pub struct Chain {
    ifindex: u32,
    side: Side,
    /// In the order in which they run.
    entries: Vec<TcxEntry>,
}

impl Chain {
    /// `None` on a kernel that has no tcx.
    pub fn read(ifindex: u32, side: Side) -> io::Result<Option<Self>> {
        match sys::tcx_entries(ifindex, side == Side::Ingress) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            entries => Ok(Some(Self { ifindex, side, entries: entries? })),
        }
    }

    /// The id and the link of the receiver's program.
    pub fn receiver(&self) -> Option<(u32, io::Result<OwnedFd>)> {
        let mut linked = self.entries.iter().filter(|it| it.link != 0);
        let entry = linked.find(|it| is_receivers(it.program))?;
        Some((entry.program, sys::open_link(entry.link)))
    }

    /// The first programs, as far as they may run before one of this order.
    fn rightly_ahead(&self, order: Order) -> impl Iterator<Item = &TcxEntry> {
        self.entries.iter().take_while(move |it| match order {
            Order::First => false,
            Order::AfterBalancer => is_balancers(it.program),
            Order::Last => true,
        })
    }

    /// The id of a program that runs before the classic filters, and should not.
    pub fn intruder_of_filters(&self, order: Order) -> Option<u32> {
        self.entries.get(self.rightly_ahead(order).count()).map(|it| it.program)
    }

    /// The id of a program that runs before `link`, and should not.
    pub fn intruder(&self, order: Order, link: BorrowedFd<'_>) -> Option<u32> {
        let id = sys::id(link).ok()?;
        let ours = self.entries.iter().position(|it| it.link == id)?;
        self.entries[..ours].get(self.rightly_ahead(order).count()).map(|it| it.program)
    }

    /// Makes `link` one with `program`, and names a program that stays ahead of it.
    ///
    /// A link cannot move, and no hook takes a program twice. So to get ahead with no gap needs
    /// another load of the program.
    pub fn ensure(
        &self,
        order: Order,
        program: BorrowedFd<'_>,
        link: &mut Option<Arc<OwnedFd>>,
        may_make_link: bool,
    ) -> Result<Option<String>> {
        let id = sys::id(program).context("cannot read a BPF program's id")?;
        if let Some(held) = link.as_ref().filter(|it| sys::is_attached(it.as_fd(), self.ifindex)) {
            let intruder = self.intruder(order, held.as_fd());
            let is_there = self.entries.iter().any(|it| it.program == id);
            if intruder.is_none() || is_there || !may_make_link {
                sys::replace_program(held.as_fd(), program)
                    .context("cannot replace a tcx program")?;
                return Ok(intruder.map(describe));
            }
        }
        let position = match order {
            Order::Last => TcxPosition::Last,
            _ => (self.rightly_ahead(order).last())
                .map_or(TcxPosition::First, |it| TcxPosition::After(it.program)),
        };
        let new = sys::attach_tcx(program, self.ifindex, self.side == Side::Ingress, position);
        if let Some(old) = link.replace(new.context("cannot add a tcx link")?.into()) {
            let _ = sys::detach(old.as_fd());
        }
        Ok(None)
    }
}
