//! Seeded, so that a failure repeats.

use std::net::IpAddr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use lb_core::model::Forward;

const SPLICES: &[&str] = &[
    "",
    " ",
    "\n",
    "\t",
    ":",
    "-",
    "[",
    "]",
    "{",
    "}",
    ",",
    "#",
    "&a ",
    "*a",
    "<<: ",
    "'",
    "\"",
    "~",
    "0",
    "9999999999",
    "/0",
    "::",
    ".",
    "é",
    "\0",
    "\u{feff}",
    "!",
    "|",
    "---\n",
    "off",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_file_is_refused_with_help_or_means_something_stable(
        edits in prop::collection::vec((any::<Index>(), 0..6_usize, select(SPLICES)), 1..4),
    ) {
        let mut text: Vec<char> = FULL.chars().collect();
        for (place, length, splice) in edits {
            let start = place.index(text.len());
            text.splice(start..(start + length).min(text.len()), splice.chars());
        }
        match parse(&text.into_iter().collect::<String>(), "f") {
            Ok(loaded) => {
                let json = to_json(&loaded.config);
                prop_assert_eq!(to_json(&good(&json.to_string().replace(HIDDEN, "sixteen-characters-or-more"))), json);
            }
            Err(errors) => prop_assert!(errors.0.iter().all(|e| !e.help.is_empty() && e.to_string().lines().count() == 3)),
        }
    }

    #[test]
    fn any_bytes_are_read_or_refused(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
        let refusal = file::decode(&bytes).map(|text| parse(&text, "f").err());
        prop_assert!(refusal.is_err() || refusal.is_ok_and(|errors| errors.is_none_or(|errors| !errors.0.is_empty())));
    }

    #[test]
    fn duration_reads_back_as_shown(milliseconds in 0..1_000_000_000_u64) {
        let time = Duration::from_millis(milliseconds);
        prop_assert_eq!(values::duration(&values::show_duration(time), Duration::ZERO..=Duration::MAX).unwrap(), time);
    }

    #[test]
    fn accepted_values_are_within_their_range(text in "[-+0-9.smhé ]{0,24}") {
        let range = Duration::from_secs(1)..=Duration::from_secs(60);
        prop_assert!(values::duration(&text, range.clone()).ok().is_none_or(|time| range.contains(&time)));
        prop_assert!(values::ports(&text).ok().is_none_or(|ports| 0 < ports.first && ports.first <= ports.last));
    }

    #[test]
    fn location_reads_back_as_shown(text in "[0-9a-fxé.:/-]{0,12}") {
        if let Ok(location) = parse_location(&text, Forward::Nat) {
            prop_assert_eq!(parse_location(&values::show_location(&location), Forward::Nat), Ok(location));
        }
    }

    #[test]
    fn address_is_never_taken_for_a_host_name(address: IpAddr) {
        prop_assert!(parse_location(&address.to_string(), Forward::Nat).ok().is_none_or(|found| found == Location::Address(address)));
    }
}
