//! Keeps a tc program on each interface that is not listed, since a VIP's packets can also reach the
//! host from a container's bridge, a second NIC or a VPN.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use super::{Links, Target};
use crate::pins::Pins;
use crate::sys;
use crate::tc::{Order, Side, TcHook};

/// It does not vie for the first place on interfaces that other software owns.
const HOOK: TcHook = TcHook { name: "fairlead_local", side: Side::Ingress, order: Order::Last };

/// By interface index: the id of the program there, or why it could not be attached.
pub struct UnlistedHooks(BTreeMap<u32, Result<u32, String>>);

impl UnlistedHooks {
    pub fn adopt(pins: &Pins, links: &Links) -> Self {
        // A filter leaves no pin, so any link may have one.
        Self(HOOK.pinned(pins).chain(links.keys().copied()).map(|it| (it, Ok(0))).collect())
    }

    /// The interfaces on which clients are not balanced, each with the cause.
    pub fn failures(&self, links: &Links) -> BTreeMap<String, String> {
        let failed = self.0.iter().filter_map(|(ifindex, outcome)| {
            Some((links.get(ifindex)?.name.clone(), outcome.clone().err()?))
        });
        failed.collect()
    }

    /// `recheck` also looks at those that seem right, and tries again those that failed.
    pub async fn ensure(
        &mut self,
        target: &mut Target<'_>,
        program: BorrowedFd<'_>,
        listed: &[String],
        recheck: bool,
    ) {
        let (id, links) = (sys::id(program).unwrap_or(0), target.links);
        let wanted = links.values().filter(|link| link.is_unlisted_way_in(links, listed));
        let wanted: Vec<_> = wanted.map(|link| link.index).collect();
        let stale = self.0.keys().filter(|it| wanted.binary_search(it).is_err());
        for ifindex in stale.copied().collect::<Vec<_>>() {
            self.detach(target, ifindex).await;
        }
        for ifindex in wanted {
            let known = self.0.get(&ifindex);
            if recheck || known.is_none_or(|it| it.as_ref().is_ok_and(|&there| there != id)) {
                let outcome =
                    HOOK.ensure_pinned(target.pins, target.handle, ifindex, program).await;
                self.0.insert(ifindex, outcome.map(|_| id).map_err(|it| format!("{it:#}")));
            }
        }
    }

    /// A failure means that the interface has gone, and the hook with it.
    async fn detach(&mut self, target: &mut Target<'_>, ifindex: u32) {
        self.0.remove(&ifindex);
        if !HOOK.release_link(target.pins, ifindex) && target.links.contains_key(&ifindex) {
            let _ = HOOK.remove_filter(target.handle, ifindex).await;
        }
    }

    pub async fn remove_all(&mut self, target: &mut Target<'_>) {
        for ifindex in self.0.keys().copied().collect::<Vec<_>>() {
            self.detach(target, ifindex).await;
        }
    }
}
