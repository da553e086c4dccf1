use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

use super::TARGETS;

const CASES: u32 = 500;

type Edit = (u8, Index, Index, u8);

fn damage(mut bytes: Vec<u8>, edits: &[Edit]) -> Vec<u8> {
    for (kind, place, other, byte) in edits {
        let [at, from] = [place, other].map(|index| index.index(bytes.len() + 1));
        let span = |start: usize, length: usize| start..(start + length).min(bytes.len());
        let length = usize::from(byte % 32);
        let (old, new) = match kind {
            0 => (span(at, 1), vec![*byte]),
            1 => (span(at, 1), bytes[span(from, 1)].to_vec()),
            2 => (span(at, 0), bytes[span(from, length)].to_vec()),
            3 => (span(at, length), Vec::new()),
            4 => (span(at, bytes.len()), Vec::new()),
            _ => (span(at, 0), vec![b'9'; length]),
        };
        bytes.splice(old, new);
    }
    bytes
}

#[test]
fn every_parser_keeps_its_promises_on_damaged_input() {
    for target in TARGETS {
        let (name, seeds) = (target.name, (target.seeds)());
        for seed in &seeds {
            assert!((target.run)(seed), "{name} refuses its seed {}", seed.escape_ascii());
        }
        let config = ProptestConfig {
            cases: CASES,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let edits = vec((0..6_u8, any::<Index>(), any::<Index>(), any::<u8>()), 1..4);
        let inputs = (select(seeds), edits).prop_map(|(seed, edits)| damage(seed, &edits));
        let accepted = Cell::new(0);
        let outcome = TestRunner::new(config).run(&inputs, |bytes| {
            accepted.set(accepted.get() + u32::from((target.run)(&bytes)));
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{name}: {failure}"));
        assert!((1..CASES).contains(&accepted.get()), "{name} accepted {}", accepted.get());
    }
}
