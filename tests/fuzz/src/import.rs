//! Other tools' files.

use crate::{Target, texts};
use lb_config::import::{self, Input, Options};

macro_rules! target {
    ($name:literal, $fixture:literal $(, $small:literal)?) => {
        Target {
            name: $name,
            run: import,
            seeds: || texts(&[include_str!(concat!("../../../lb-daemon/tests/fixtures/", $fixture)) $(, $small)?]),
        }
    };
}

/// The fixture's several services make it slow, so this has a short seed too.
pub const HAPROXY: Target =
    target!("haproxy", "haproxy.cfg", "listen a\nbind :80\nserver s 198.18.0.11 check\n");
pub const KEEPALIVED: Target = target!("keepalived", "keepalived.conf");
pub const ROUTED_LB: Target = target!("routed_lb", "routed-lb.yml");
pub const INSTALL_CONFIG: Target = target!("install_config", "install-config.yaml");

fn import(bytes: &[u8]) -> bool {
    // The input must not choose files to read.
    let Some(input) = Input::new("a", bytes).ok().filter(|it| !it.text.contains("ca-file")) else {
        return false;
    };
    let inputs = [input];
    [None, Some((None, [198, 18, 0, 100].into()))].into_iter().any(|vip| {
        let options = Options {
            vips: vip.into_iter().collect(),
            interfaces: vec!["eth0".into()],
            name: None,
        };
        match import::run(&inputs, &options) {
            Ok(imported) => {
                lb_config::parse(&imported.text, "result")
                    .unwrap_or_else(|errors| panic!("{errors}"));
                true
            }
            Err(errors) => {
                super::config::assert_helpful(&errors);
                assert!(errors.0.iter().all(|error| error.file == "a"), "{errors}");
                false
            }
        }
    })
}
