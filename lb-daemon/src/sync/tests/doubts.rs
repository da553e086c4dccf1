//! Whose clients are asked whether they are still there.

use std::time::{Duration, Instant};

use super::flow;
use crate::sync::doubts::Doubts;

#[test]
fn only_flows_that_began_as_the_peer_fell_silent_are_suspected() {
    let (mut doubts, start) = (Doubts::default(), Instant::now());
    let mut hear = |joining, ms| {
        let now = start + Duration::from_millis(ms);
        doubts.heard(joining, now);
        [0, 60, 600].map(|age| doubts.suspects(&flow(1, age, 0), false, now))
    };
    assert_eq!([hear(true, 0), hear(true, 100), hear(false, 350)], [[false; 3]; 3], "a start");
    assert_eq!(hear(false, 1500), [true, false, false], "a pause");
    assert_eq!([1900, 2300, 2700].map(|ms| hear(false, ms))[2], [false; 3], "it has passed");
    assert_eq!(hear(true, 62_700), [false, true, false], "a minute away");
    assert_eq!(hear(true, 65_000), [false, true, false], "a slow listing");
}

#[test]
fn master_suspects_a_new_flow_from_its_peer_and_asks_twice() {
    let (mut doubts, start, new) = (Doubts::default(), Instant::now(), flow(1, 0, 0));
    doubts.heard(false, start);
    assert_eq!([true, false].map(|master| doubts.suspects(&new, master, start)), [true, false]);
    doubts.add(new.key, start);
    let asked =
        [0, 250, 500, 2500, 9000].map(|ms| doubts.take_due(start + Duration::from_millis(ms)));
    assert_eq!(asked, [None, Some(new.key), None, Some(new.key), None]);
}
