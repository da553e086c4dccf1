//! Other tools' files.

use crate::{Target, texts};
use lb_config::Files;
use lb_config::import::{self, Input, Options};

macro_rules! target {
    ($name:literal, $fixture:literal $(, $small:expr)*) => {
        Target {
            name: $name,
            run: import,
            seeds: || texts(&[include_str!(concat!("../../../lb-daemon/tests/fixtures/", $fixture)) $(, $small)*]),
        }
    };
}

const HAPROXY_NAMES: &str = include_str!("../../../lb-daemon/tests/fixtures/haproxy-names.cfg");
const NGINX_NAMES: &str = include_str!("../../../lb-daemon/tests/fixtures/nginx-names.conf");

/// The fixture's several services make it slow, so this has a short seed too.
pub const HAPROXY: Target = target!(
    "haproxy",
    "haproxy.cfg",
    "listen a\nbind :80\nserver s 198.18.0.11 check\n",
    HAPROXY_NAMES
);
pub const KEEPALIVED: Target = target!("keepalived", "keepalived.conf");
pub const IPVS: Target = target!(
    "ipvs",
    "keepalived-ipvs.conf",
    "-A -t 198.18.0.100:80 -s rr\n-a -t 198.18.0.100:80 -r 198.18.0.11:80 -g -w 2\n"
);
pub const NGINX: Target = target!("nginx", "nginx.conf", NGINX_NAMES);
pub const ROUTED_LB: Target = target!("routed_lb", "routed-lb.yml");
pub const INSTALL_CONFIG: Target = target!("install_config", "install-config.yaml");
pub const METALLB: Target = target!("metallb", "metallb.yaml");
pub const METALLB_CONFIG: Target = target!("metallb_config", "metallb-config.yaml");
pub const KUBE_VIP: Target = target!("kube_vip", "kube-vip.yaml");

fn import(bytes: &[u8]) -> bool {
    let Ok(input) = Input::new("a", bytes) else { return false };
    let inputs = [input];
    [None, Some((None, [198, 18, 0, 100].into()))].into_iter().any(|vip| {
        let options = Options {
            vips: vip.into_iter().collect(),
            interfaces: vec!["eth0".into()],
            // The input must not choose files to read.
            files: Files::Skip,
            ..Options::default()
        };
        match import::run(&inputs, &options) {
            Ok(imported) => {
                lb_config::parse(&imported.text, "result")
                    .unwrap_or_else(|errors| panic!("{errors}"));
                true
            }
            Err(errors) => {
                super::config::assert_helpful(&errors);
                assert!(errors.0.iter().all(|error| error.file.starts_with('a')), "{errors}");
                false
            }
        }
    })
}
