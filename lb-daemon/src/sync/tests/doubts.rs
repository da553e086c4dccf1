//! Whose clients are asked whether they are still there.

use std::collections::BTreeSet;

use super::flow;
use crate::sync::Flow;
use crate::sync::doubts::Suspects;
use lb_core::model::Protocol;

fn asked(flows: impl IntoIterator<Item = Flow>, holds_vip: bool) -> Vec<u16> {
    let held = BTreeSet::from_iter(holds_vip.then_some(flow(0, 0, 0).key.vip.ip()));
    let mut suspects = Suspects::default();
    flows.into_iter().for_each(|flow| suspects.consider(&flow, &held));
    suspects.into_keys().iter().map(|key| key.client.port()).collect()
}

#[test]
fn only_the_vips_holder_asks_and_only_about_quiet_tcp_flows() {
    let mut udp = flow(4, 60, 5);
    udp.key.protocol = Protocol::Udp;
    let flows = [flow(1, 60, 1), flow(2, 60, 30), flow(3, 60, 5), udp];
    assert_eq!(asked(flows, true), [3, 2]);
    assert_eq!(asked(flows, false), [0; 0]);
}

#[test]
fn of_too_many_the_last_active_are_asked() {
    let flows = (2..10_000).rev().map(|port| flow(port, 20_000, port.into()));
    assert_eq!(asked(flows, true), Vec::from_iter(2..4098));
}
