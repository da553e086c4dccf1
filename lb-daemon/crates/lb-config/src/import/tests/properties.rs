use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

const FIXTURES: [&str; 12] = [
    HAPROXY,
    HAPROXY_NAMES,
    NGINX_NAMES,
    KEEPALIVED,
    ROUTED_LB,
    INSTALL_CONFIG,
    NGINX,
    IPVS,
    IPVSADM,
    METALLB,
    METALLB_CONFIG,
    KUBE_VIP,
];
const SPARE_WORDS: &str = "\n \n \n { } ! \" ' \\ $ @ - : , 0 65535 65536 é ::: *:1-9 :+1 if unless src \
    0.0.0.0/0 dst_port use_backend tcp-request connection reject http-check expect rstatus ^( send \
    connect no option track cookie stick monitor fail acl from [] {} ~ null disabled timeout";

/// Replaces, drops and repeats words, mostly with words that the format knows.
fn damage(text: &str, edits: &[(Index, Index, u8)]) -> String {
    let mut words: Vec<_> = text.split_inclusive([' ', '\n']).map(String::from).collect();
    let spare: Vec<_> = SPARE_WORDS.split(' ').chain(text.split_whitespace()).collect();
    for (place, word, kind) in edits {
        let (at, word) = (place.index(words.len()), format!("{} ", word.get(&spare)));
        match kind {
            0 => words[at] = word,
            1 => words[at].clear(),
            2 => words.truncate(at + 1),
            _ => words.insert(at, word),
        }
    }
    words.concat()
}

/// HAProxy's escapes can write any ASCII character.
fn escape(text: &str) -> String {
    let escape = |c: char| if c.is_ascii() { format!("\\x{:02x}", c as u8) } else { c.into() };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_file_gives_a_valid_result_or_an_error_in_that_file(
        fixture in 0..FIXTURES.len(),
        edits in prop::collection::vec((any::<Index>(), any::<Index>(), 0..5_u8), 1..4),
    ) {
        let text = damage(FIXTURES[fixture], &edits);
        if let Err(errors) = attempt(&[&text], &flags(&["198.18.0.100"])) {
            prop_assert!(errors.0.iter().all(|error| error.file == "a" || error.file.starts_with("a[")), "{errors}\n{text}");
        }
    }

    #[test]
    fn arbitrary_line_never_panics(fixture in 0..FIXTURES.len(), line in "[ -~\t\né]{0,40}") {
        let outcome = attempt(&[format!("{}{line}", FIXTURES[fixture])], &flags(&["198.18.0.100"]));
        prop_assert!(outcome.is_ok() || outcome.is_err_and(|errors| !errors.0.is_empty()));
    }

    #[test]
    fn imported_text_stays_text(text in "[ -~\t\n\r\u{1b}\u{85}é\u{2028}\u{202e}\u{ffff}]{0,20}x") {
        let word = escape(&text);
        let file = format!(
            "listen {word}\nbind :80\noption httpchk GET /\nhttp-check expect string {word}\n\
             server {word} 198.18.0.11 check\nlisten b\nbind :81\nmode http\nbalance uri\nserver a 198.18.0.11"
        );
        let input = Input::new(&text, file.as_bytes()).unwrap();
        let imported = crate::import::run(&[input], &flags(&["198.18.0.100"])).unwrap();
        let config = crate::parse(&imported.text, "result").unwrap().config;
        prop_assert_eq!(config.services.len(), 1);
        prop_assert_eq!(config.services[0].check.expect_body.as_ref(), Some(&text));
        prop_assert!(!imported.text.replace('\n', "").contains(lb_core::diagnostic::is_unprintable));
    }
}
