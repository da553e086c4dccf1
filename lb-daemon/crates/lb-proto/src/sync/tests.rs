//! The bytes on the wire, which every later release must still read.

use std::net::SocketAddr;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::auth::{Reject, Seal, Side, agree, hello};
use super::packet::{Listing, Record};
use lb_core::flow::{Flow, FlowKey};
use lb_core::model::Protocol;

const KEY: &str = "at-least-sixteen-characters";

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// A NAT flow from a client port, with its age and idle time in seconds.
fn flow(port: u16, age: u64, idle: u64) -> Flow {
    Flow {
        key: FlowKey {
            protocol: Protocol::Tcp,
            client: ([198, 18, 1, 20], port).into(),
            vip: at("198.18.0.100:6443"),
        },
        backend: at("198.18.0.11:6443"),
        nat_source: Some(at("198.18.0.100:61000")),
        last_hop: [2, 0, 0, 0, 0, 1],
        vlan: 7,
        interface: 1,
        age: Duration::from_secs(age),
        idle: Duration::from_secs(idle),
        closing: false,
    }
}

fn bytes(hex: &str) -> Vec<u8> {
    let hex = hex.replace(' ', "");
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn golden() -> Vec<(Record, Vec<u8>)> {
    let nat = flow(40000, 60, 2);
    let key = FlowKey {
        protocol: Protocol::Udp,
        client: at("[2001:db8::20]:1"),
        vip: at("[2001:db8::100]:53"),
    };
    let direct = Flow { key, nat_source: None, closing: true, ..nat };
    let ago = Duration::from_millis(5);
    let listing = Listing { complete: true, informed: true, held: [nat.key.vip.ip()].into() };
    let nat_key = "06 04c6120114 9c40 04c6120064 192b";
    let direct_key =
        "11 0620010db8000000000000000000000020 0001 0620010db8000000000000000000000100 0035";
    let tail = "020000000001 0007 01 0000003c 000007d0";
    vec![
        (
            Record::Opened(nat),
            bytes(&format!("01 002f {nat_key} 04 04c612000b192b 04c6120064ee48 {tail}")),
        ),
        (Record::GivenUp(nat.key), bytes(&format!("02 000f {nat_key}"))),
        (Record::Closed { key: nat.key, ago }, bytes(&format!("03 0013 {nat_key} 00000005"))),
        (Record::Begin(listing), bytes("04 0008 03 0001 04c6120064")),
        (
            Record::Listed { flow: direct, copy: true },
            bytes(&format!("05 0040 {direct_key} 03 04c612000b192b {tail}")),
        ),
        (Record::End, bytes("06 0000")),
    ]
}

/// The publisher's sending seal and the subscriber's receiving one.
fn seals(key: &str, subscriber_nonce: u8) -> (Seal, Seal) {
    let (subscriber, publisher) = (hello([1; 8], [subscriber_nonce; 16]), hello([3; 8], [4; 16]));
    let sending = agree(KEY, Side::Publisher, &publisher, &subscriber).unwrap().0;
    (sending, agree(key, Side::Subscriber, &subscriber, &publisher).unwrap().1)
}

#[test]
fn version_1_records_keep_their_bytes() {
    for (record, expected) in golden() {
        let mut encoded = Vec::new();
        record.encode(&mut encoded);
        assert_eq!(encoded, expected, "{record:?}");
        assert_eq!(Record::decode_all(&expected), Some(vec![record]));
    }
}

#[test]
fn version_1_hello_and_frame_keep_their_bytes() {
    assert_eq!(
        hello([1; 8], [2; 16])[..],
        bytes("464c5359 01 01 0101010101010101 02020202020202020202020202020202")
    );
    let tag = "75a6d7b50b28859b0e013a1bb95f7cf6d227467fd41b6bdd126c890647fd501c";
    assert_eq!(seals(KEY, 2).0.close(&[6, 0, 0]), bytes(&format!("00000003 060000 {tag}")));
}

#[test]
fn additions_of_a_later_release_are_skipped() {
    assert_eq!(Record::decode_all(&bytes("63 0002 abcd 06 0001 ff")), Some(vec![Record::End]));
    let (ours, mut later) = (hello([1; 8], [2; 16]), hello([3; 8], [4; 16]));
    later[5] = 2;
    assert!(agree(KEY, Side::Subscriber, &ours, &later).is_ok());
    later[4] = 2;
    assert_eq!(agree(KEY, Side::Subscriber, &ours, &later).err(), Some(Reject::Version));
}

#[test]
fn frame_is_good_once_in_its_place_on_its_connection_under_its_key() {
    let (mut sending, mut receiving) = seals(KEY, 2);
    let (first, second) = (sending.close(b"one"), sending.close(b"two"));
    assert_eq!(receiving.open(&first[4..]), Ok(&b"one"[..]));
    let reflected =
        agree(KEY, Side::Publisher, &hello([3; 8], [4; 16]), &hello([1; 8], [2; 16])).unwrap().1;
    for (what, mut seal, frame) in [
        ("replayed", receiving, &first),
        ("out of order", seals(KEY, 2).1, &second),
        ("on a new connection", seals(KEY, 9).1, &first),
        ("under another key", seals("another-key-of-some-length", 2).1, &first),
        ("sent back", reflected, &first),
    ] {
        assert_eq!(seal.open(&frame[4..]), Err(Reject::Authentication), "{what}");
    }
    assert_eq!(Seal::remainder([0, 2, 0, 1]), Err(Reject::Malformed));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn damaged_records_are_refused_or_decode_to_what_encodes_alike(damage in vec((0..170usize, any::<u8>()), 0..4), length in 0..400usize) {
        let mut payload: Vec<_> = golden().into_iter().flat_map(|(_, bytes)| bytes).collect();
        damage.into_iter().for_each(|(at, value)| payload[at] = value);
        payload.truncate(length);
        if let Some(records) = Record::decode_all(&payload) {
            let mut again = Vec::new();
            records.iter().for_each(|record| record.encode(&mut again));
            prop_assert_eq!(Record::decode_all(&again), Some(records));
        }
    }

    #[test]
    fn any_changed_bit_fails_authentication(bit in 0..35 * 8usize) {
        let (mut sending, mut receiving) = seals(KEY, 2);
        let mut frame = sending.close(b"one");
        frame[4 + bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(receiving.open(&frame[4..]), Err(Reject::Authentication));
    }
}
