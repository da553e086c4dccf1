use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{advance, sleep};

use super::{Node, OURS, flow};
use crate::sync::stale_flows;

#[tokio::test(start_paused = true)]
async fn probes_that_fall_due_in_a_freeze_wait_until_the_vips_are_certain_again() {
    let node = Node::unconfigured(true, [(flow(1000, 60, 60), OURS)]).await;
    let probes = || node.table.probes.load(Ordering::Relaxed);
    tokio::spawn(stale_flows::run(node.shared.clone()));
    sleep(Duration::from_secs(5)).await;
    assert_eq!(probes(), 1);

    advance(Duration::from_secs(1)).await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(probes(), 1);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(probes(), 3);
}
