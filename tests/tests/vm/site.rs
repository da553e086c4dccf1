//! A site that is quick to emulate: one backend, and one daemon that has every mode.

use std::fs;
use std::process::Command;

use lb_tests::{Daemon, Family, Host, Outcome, Site, in_guest, pattern, wait_for};

/// Each mode, and the port that has it on both VIPs.
pub const MODES: [(&str, u16); 4] = [("nat", 80), ("dsr", 443), ("ipip", 6443), ("gue", 22623)];
/// What every configuration says, but for its interface and services.
pub const COMMON: &str =
    "max_flows: 4096\ndefaults: {check: {rise: 1, interval: 5s, timeout: 60s}}";

#[track_caller]
fn require_guest() {
    assert!(in_guest(), "this test changes the whole machine: run it with `cargo xtask vm`");
}

#[track_caller]
pub fn new() -> Site {
    require_guest();
    let mut site = Site::without_backends();
    site.add_backend(1);
    site
}

/// Runs a command line on the guest itself, outside any lab.
#[track_caller]
pub fn try_on_guest(line: &str) -> Outcome {
    require_guest();
    let mut words = line.split_whitespace();
    Outcome::of(Command::new(words.next().expect("a program")).args(words))
}

#[track_caller]
pub fn on_guest(line: &str) -> String {
    try_on_guest(line).success()
}

/// A service for each of [`MODES`], named after it.
pub fn config(site: &Site, interface: &str) -> String {
    let (backend, vips) = (&site.backends[0].host, Family::BOTH.map(Site::vip));
    let service = |(mode, port)| {
        format!(
            "  - {{name: {mode}, forward: {mode}, port: {port}, vips: ['{}', '{}'], \
             backends: ['{}', '{}']}}\n",
            vips[0],
            vips[1],
            backend.v4(),
            backend.v6()
        )
    };
    format!("interface: {interface}\n{COMMON}\nservices:\n{}", MODES.map(service).concat())
}

/// The first numbers of the kernel's release.
pub fn linux() -> [u32; 3] {
    let release = on_guest("uname -r");
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap());
    std::array::from_fn(|_| numbers.next().unwrap())
}

/// Replaces the balancer's cable by the guest's two cards of this driver, which QEMU has joined.
/// Each is named `card`.
pub fn plug_in_cards(site: &Site, driver: &str) {
    on_guest(&format!("modprobe {driver}"));
    // They come back from an earlier test's namespaces a while after it.
    let names: [_; 2] = wait_for("both cards are free", || {
        let is_card = |it: &fs::DirEntry| {
            fs::read_link(it.path().join("device/driver")).is_ok_and(|it| it.ends_with(driver))
        };
        let cards = fs::read_dir("/sys/class/net").ok()?.flatten().filter(is_card);
        cards.flat_map(|it| it.file_name().into_string()).collect::<Vec<_>>().try_into().ok()
    });
    for (name, host) in names.iter().zip([&site.balancer, site.lan.switch()]) {
        on_guest(&format!("ip link set {name} name {driver}"));
        on_guest(&format!("ip link set {driver} netns {}", host.namespace()));
        host.ip(&format!("link set {driver} name card\nlink set card up"));
    }
    site.lan.switch().ip("link set card master br0");
    site.lan.cut(&site.balancer);
}

/// Moves the addresses and default routes of the balancer's `eth0` to another device.
pub fn move_addresses(site: &Site, device: &str) {
    let (v4, v6) = (site.balancer.v4(), site.balancer.v6());
    site.balancer.ip(&format!(
        "address flush dev eth0\nlink set {device} up\n\
         address add {v4}/24 dev {device}\naddress add {v6}/64 dev {device} nodad"
    ));
    site.balancer.default_via(&site.router.interface(0));
}

#[track_caller]
pub fn assert_xdp_is(daemon: &Daemon, mode: &str) {
    assert_eq!(daemon.status()["interfaces"][0]["xdp"], mode, "{}", daemon.log());
}

/// Full-size packets go both ways intact, in every mode and family.
#[track_caller]
pub fn assert_every_mode_forwards(client: &Host) {
    assert_echoes(client, 16 << 10);
}

/// The same, with enough data for the largest merged packets.
#[track_caller]
pub fn assert_bulk_passes(client: &Host) {
    assert_echoes(client, 1 << 20);
}

#[track_caller]
fn assert_echoes(client: &Host, bytes: usize) {
    let data = pattern(bytes);
    for (mode, port) in MODES {
        for family in Family::BOTH {
            let exchange = client
                .connect((Site::vip(family), port))
                .and_then(|mut connection| Ok((connection.ask()?, connection.echo(&data)?)));
            let (answer, echoed) =
                exchange.unwrap_or_else(|error| panic!("{mode} over {family:?}: {error}"));
            assert!(echoed == data, "{mode} over {family:?} changed the data");
            assert_eq!(answer.peer.ip() == client.address(family), mode != "nat", "{answer:?}");
        }
    }
}
