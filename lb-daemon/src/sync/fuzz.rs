//! What a sync peer sends.

use std::time::Duration;

use super::{Flow, FlowKey};
use crate::fuzz::Target;
use lb_core::model::Protocol;
use lb_proto::sync::auth::{HELLO_LENGTH, Hello, Seal, Side, agree, hello};
use lb_proto::sync::packet::{Listing, Record};

const KEY: &str = "at-least-sixteen-characters";

pub const RECORDS: Target =
    Target { name: "sync_records", run: records, seeds: || vec![encode(&sample())] };
pub const FRAMES: Target = Target { name: "sync_frames", run: frames, seeds: || vec![genuine()] };

fn sample() -> [Record; 6] {
    let [client, vip, backend] =
        ["[2001:db8::20]:1", "[2001:db8::100]:2", "198.18.0.11:3"].map(|it| it.parse().unwrap());
    let (key, age) = (FlowKey { protocol: Protocol::Tcp, client, vip }, Duration::from_secs(9));
    let flow = Flow {
        key,
        backend,
        nat_source: Some(vip),
        last_hop: [2; 6],
        vlan: 7,
        interface: 1,
        age,
        idle: age,
        closing: false,
    };
    [
        Record::Begin(Listing { held: [vip.ip()].into(), ..Listing::default() }),
        Record::Listed { flow, copy: true },
        Record::End,
        Record::Opened(flow),
        Record::GivenUp(key),
        Record::Closed { key, ago: age },
    ]
}

fn encode(records: &[Record]) -> Vec<u8> {
    let mut bytes = Vec::new();
    records.iter().for_each(|record| record.encode(&mut bytes));
    bytes
}

fn records(bytes: &[u8]) -> bool {
    let Some(records) = Record::decode_all(bytes) else { return false };
    assert_eq!(Record::decode_all(&encode(&records)), Some(records));
    true
}

fn our_hello() -> Hello {
    hello([1; 8], [2; 16])
}

/// A hello and two frames from a peer that has the key.
fn genuine() -> Vec<u8> {
    let theirs = hello([3; 8], [4; 16]);
    let (mut seal, _) = agree(KEY, Side::Publisher, &theirs, &our_hello()).unwrap();
    [theirs.into(), seal.close(&[]), seal.close(&encode(&sample()))].concat()
}

fn frames(bytes: &[u8]) -> bool {
    let proved = || {
        let (theirs, mut rest) = bytes.split_first_chunk::<HELLO_LENGTH>()?;
        let (_, mut seal) = agree(KEY, Side::Subscriber, &our_hello(), theirs).ok()?;
        let next = || {
            let (length, after) = rest.split_first_chunk()?;
            let (frame, after) = after.split_at_checked(Seal::remainder(*length).ok()?)?;
            seal.open(frame).ok()?;
            rest = after;
            Some(bytes.len() - after.len())
        };
        std::iter::from_fn(next).last()
    };
    proved().inspect(|end| assert!(genuine().starts_with(&bytes[..*end]), "a forgery")).is_some()
}
