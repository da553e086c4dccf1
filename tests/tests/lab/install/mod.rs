//! Fairlead as users get it. `cargo xtask test` first installs and packages the last commit.

mod image;

use std::fs;
use std::path::{Path, PathBuf};

use lb_tests::Family::V4;
use lb_tests::{Daemon, Host, Signal, Site, binary};

fn installed(path: &str) -> PathBuf {
    let path = binary().with_file_name("../installed").join(path);
    assert!(path.exists(), "{} is missing: run this through `cargo xtask test`", path.display());
    path
}

fn package(extension: &str) -> String {
    let mut files = fs::read_dir(installed("package")).unwrap().map(|entry| entry.unwrap().path());
    files
        .find(|path| path.extension().is_some_and(|found| found == extension))
        .unwrap()
        .display()
        .to_string()
}

/// Runs dpkg on a root directory of the host's own, and returns that directory.
fn dpkg(host: &Host, action: &str) -> PathBuf {
    let root = host.dir().join("root");
    fs::create_dir_all(root.join("var/lib/dpkg")).unwrap();
    host.run(&format!(
        "dpkg --root={} --log=/dev/null --force-depends --force-script-chrootless {action}",
        root.display()
    ));
    root
}

fn serving(site: &Site, program: &Path, keys: &str) -> Daemon {
    let mut daemon = Daemon::spawn(&site.balancer, &site.config(V4, keys), program, &[]);
    daemon.wait_ready();
    daemon.wait_serving();
    assert_eq!(site.client.spread((Site::vip(V4), 80), 60).len(), 3);
    daemon
}

/// A script that runs the packaged binary with only the capabilities that a unit keeps.
fn confined(host: &Host, root: &Path, unit: &str) -> PathBuf {
    let text = fs::read_to_string(root.join("usr/lib/systemd/system").join(unit)).unwrap();
    let kept = text.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let kept = kept.to_lowercase().replace("cap_", ",+").replace(' ', "");
    let program = root.join("usr/bin/fairlead");
    let script = host.write(
        "script",
        format!(
            "#!/bin/sh\nexec setpriv --no-new-privs --bounding-set -all{kept} {} \"$@\"\n",
            program.display()
        ),
    );
    // Copied by another process, since a file that one of our threads had open cannot always be run.
    let runnable = host.dir().join("confined");
    host.run(&format!("install {} {}", script.display(), runnable.display()));
    runnable
}

#[test]
fn binary_from_cargo_install_forwards_outside_the_checkout() {
    let site = Site::new();
    let program = site.balancer.dir().join("fairlead");
    site.balancer.run(&format!(
        "install {} {}",
        installed("bin/fairlead").display(),
        program.display()
    ));
    assert!(serving(&site, &program, "").stop().success());
}

#[test]
fn deb_forwards_with_the_units_capabilities_and_an_upgrade_drops_no_connection() {
    for mode in ["nat", "gue"] {
        let site = Site::new();
        let (install, keys) = (format!("--install {}", package("deb")), format!("forward: {mode}"));
        let root = dpkg(&site.balancer, &install);
        for backend in site.backends.iter().filter(|_| mode != "nat") {
            backend.host.write("fairlead.yaml", site.config(V4, &keys));
            let mut receiver = backend.host.fairlead_command(&confined(
                &backend.host,
                &root,
                "fairlead-receiver.service",
            ));
            lb_tests::Outcome::of(receiver.args(["receiver", "up", "-c", "fairlead.yaml"]))
                .success();
        }
        let mut daemon =
            serving(&site, &confined(&site.balancer, &root, "fairlead.service"), &keys);
        let mut held = site.client.hold((Site::vip(V4), 80), 50);
        dpkg(&site.balancer, &install);
        // The unit's RestartKillSignal.
        daemon.restart(Signal::SIGUSR2);
        assert_eq!(held.survivors(), 50);
        assert!(daemon.stop().success());
        assert!(!site.balancer.run("ip link show eth0").contains("xdp"));
        dpkg(&site.balancer, "--remove fairlead");
        assert!(!root.join("usr/bin/fairlead").exists());
    }
}

#[test]
fn both_packages_hold_the_units_manuals_completions_and_examples() {
    let host = &Site::without_backends().balancer;
    let listings = [
        host.run(&format!("dpkg-deb --contents {}", package("deb"))),
        host.run(&format!("rpm --dbpath {} -qlp {}", host.dir().display(), package("rpm"))),
    ];
    let files = [
        "/usr/bin/fairlead",
        "/fairlead.service",
        "/fairlead-receiver.service",
        "/man1/fairlead.1.gz",
        "/fairlead-backend-drain.1.gz",
        "/completions/fairlead",
        "/_fairlead",
        "/fairlead.fish",
        "/fairlead.schema.json",
        "/examples/openshift.yaml",
        "/alerts.yaml",
    ];
    for listing in listings {
        assert!(
            files.iter().all(|file| listing.lines().any(|line| line.ends_with(file))),
            "{listing}"
        );
    }
    let root = dpkg(host, &format!("--install {}", package("deb")));
    for unit in ["fairlead.service", "fairlead-receiver.service"] {
        let text = fs::read_to_string(root.join("usr/lib/systemd/system").join(unit)).unwrap();
        let copy =
            host.write(unit, text.replace("=/usr/bin/", &format!("={}/usr/bin/", root.display())));
        let outcome = host.try_run(&format!("systemd-analyze verify --man=no {}", copy.display()));
        assert!(outcome.succeeded() && !outcome.stderr.contains(unit), "{outcome:?}");
    }
}
