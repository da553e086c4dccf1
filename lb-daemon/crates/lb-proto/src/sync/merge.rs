//! Whom to believe when two tables disagree. Only durations are compared, never two clocks.

use std::time::Duration;

use lb_core::flow::Flow;

/// The table's times are in whole seconds, and a listing takes a moment to arrive.
const SLACK: Duration = Duration::from_secs(2);

/// Who answers for a flow's VIP. Under VRRP one node does, and under ECMP all.
#[derive(Clone, Copy, Debug)]
pub struct Holders {
    pub we: bool,
    pub peer: bool,
}

/// What this node knew before the present connection to a peer.
#[derive(Clone, Copy, Debug)]
pub enum Past {
    /// The table was empty when the daemon started, or has since lost or refused open flows.
    Blank,
    /// The table is from a previous daemon.
    Inherited,
    /// We had all the peer's flows this long ago.
    SyncedAgo(Duration),
}

/// Whether a listed flow that the table lacks is news, and not one that has closed here.
pub fn adds(
    flow: &Flow,
    copy: bool,
    holders: Holders,
    past: Past,
    closed_ago: Option<Duration>,
) -> bool {
    if closed_ago.is_some_and(|ago| flow.idle + SLACK >= ago) {
        return false;
    }
    if !holders.we || holders.peer && !copy {
        return true;
    }
    // The traffic comes here and the peer is not serving this flow, so only what we missed is news.
    match past {
        Past::Blank => true,
        Past::Inherited => !copy,
        Past::SyncedAgo(ago) => flow.age <= ago + SLACK,
    }
}

/// Whether `ending` is the end of `flow`, and not of an earlier connection with its ports.
pub fn is_end_of(ending: &Flow, flow: &Flow) -> bool {
    (ending.backend, ending.nat_source) == (flow.backend, flow.nat_source)
        && flow.age + SLACK >= ending.age
}

/// Whether a listed flow replaces the table's entry. A connection that has begun to close never
/// opens again; otherwise the one that saw a packet last wins.
pub fn replaces(
    flow: &Flow,
    copy: bool,
    (local, local_copy): (Flow, bool),
    holders: Holders,
) -> bool {
    match (flow.closing, local.closing) {
        (true, false) if is_end_of(flow, &local) => return true,
        (false, true) if is_end_of(&local, flow) => return false,
        _ => {}
    }
    if local_copy {
        return flow.idle < local.idle || !copy && flow.idle < local.idle + SLACK;
    }
    let agrees = (flow.backend, flow.nat_source) == (local.backend, local.nat_source);
    // A node that does not have the VIP may redirect our connection only to a newer one.
    let entitled = agrees || !holders.we || flow.age + SLACK < local.idle;
    entitled && flow.idle + SLACK < local.idle
}

/// Whether a peer's close ends the table's entry, which may be a later connection's.
pub fn ends(local: &Flow, copy: bool, ago: Duration) -> bool {
    // A copy that came late seems younger than it is. If it is of a later connection, the listing
    // that follows brings it back.
    let is_that_old = copy || local.age >= ago;
    // The peer may have seen only the client's FIN, and the rest of the reply may be passing here.
    let still_sending = local.closing && local.idle + SLACK / 2 < ago;
    is_that_old && !still_sending
}

/// Whether a peer's giving up ends a flow that we also count as ours, as both may after a partition.
pub fn yields(local: &Flow, we_hold: bool) -> bool {
    !we_hold || local.idle >= SLACK
}

/// Whether an entry has closed, given that an informed listing begun `elapsed` ago left it out.
pub fn is_stale(local: &Flow, copy: bool, holders: Holders, elapsed: Duration) -> bool {
    let settled = if copy { local.age } else { local.idle } >= elapsed + SLACK;
    holders.peer && (copy || !holders.we) && settled
}
