//! The state directory that a release left.

use std::fs;

use lb_tests::{Signal, Site, binary, releases, wait_until};

use super::{encodings, pool, start_release};
use crate::cases::Case;

#[test]
fn run_time_changes_and_resolved_names_of_the_release_are_read() {
    for release in releases() {
        let (mut site, case) = (Site::new(), Case::NAT);
        site.balancer.write("hosts", "198.18.0.11 b1.lab.test\n198.18.0.14 b4.lab.test\n");
        let api = "name: 'äpi/\"1\"', port: 6443, backends: [b1.lab.test, 198.18.0.12/31]";
        let config =
            format!("max_flows: 4096\n{}", case.services(&site, &["name: web, port: 80", api]));
        site.add_backend(4);
        let mut daemon = start_release(&release, &site, case, &config);
        for change in [
            "add web b4 --address b4.lab.test --port 443 --weight 7 --maxconn 9 --backup",
            "remove web b1",
            "disable web b2",
            "set web b3 --weight 0 --force-up",
            "drain äpi/\"1\" 198.18.0.12/31",
            "enable äpi/\"1\" 198.18.0.13",
        ] {
            daemon.cli(&format!("backend {change}")).success();
        }
        let pools = |status: &_| ["web", "äpi/\"1\""].map(|service| pool(status, service));
        let released = pools(&daemon.wait_state("web", "198.18.0.14", "up"));
        let paths = ["overrides.json", "names.json"].map(|it| site.balancer.state_dir().join(it));
        wait_until("both names are saved", || {
            fs::read_to_string(&paths[1]).is_ok_and(|it| it.matches(".lab.test").count() == 2)
        });
        daemon.stop();
        let written = paths.each_ref().map(|path| fs::read_to_string(path).unwrap());

        // No name resolves any more, and no pin is left, so the two files are all there is.
        site.balancer.write("hosts", "");
        let saved_as = |form: &str| {
            written.each_ref().map(|text| {
                encodings(text).into_iter().find(|(name, _)| name.starts_with(form)).unwrap().1
            })
        };
        for form in [r#"UTF-8 "" "\n""#, r#"UTF-8 "\u{feff}""#, r#"UTF-16LE "\u{feff}""#] {
            for (path, bytes) in paths.iter().zip(saved_as(form)) {
                fs::write(path, bytes).unwrap();
            }
            daemon.restart_with(&binary(), Signal::SIGTERM);
            let what = format!("files in {form} give {}", serde_json::json!(released));
            daemon.wait_status(&what, |status| pools(status) == released);
            assert!(!daemon.log().contains("damaged"), "{}", daemon.log());
            daemon.stop();
        }
    }
}
