//! The system services that RHEL and RHCOS run beside Fairlead.

use std::fs;
use std::thread;
use std::time::Duration;

use lb_tests::{Family, Host, Outcome, Site, wait_until};

use crate::site::{self, assert_bulk_passes, assert_every_mode_forwards, assert_xdp_is, on_guest};

const VRRP: &str = "vrrp: [{id: 51, interval: 4s, vips: [198.18.0.100, '2001:db8::100']}]\n";

/// Stops a unit when it is dropped.
struct Unit(&'static str);

impl Unit {
    fn start(name: &'static str) -> Self {
        on_guest(&format!("systemctl start {name}"));
        Self(name)
    }

    fn start_on(host: &Host, name: &'static str) -> Self {
        let dir = format!("/run/systemd/system/{name}.service.d");
        let text = format!("[Service]\nNetworkNamespacePath=/run/netns/{}\n", host.namespace());
        fs::create_dir_all(&dir).and_then(|()| fs::write(dir + "/lab.conf", text)).unwrap();
        on_guest("systemctl daemon-reload");
        Self::start(name)
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        site::try_on_guest(&format!("systemctl stop {}", self.0));
    }
}

fn site_with_default_offloads() -> Site {
    let site = site::new();
    site.use_default_offloads();
    site
}

/// As on RHCOS. The switch runs on the guest itself, and lends the host its internal port.
fn put_in_ovs_bridge(site: &Site, host: &Host, bridge: &str) {
    let own = host.interface(0);
    host.ip(&format!("link set eth0 down\nlink set eth0 name to-{bridge} netns 1"));
    on_guest(&format!("ip link set to-{bridge} address 02:ff:00:00:00:{:02x} up", own.mac[5]));
    on_guest(&format!("ovs-vsctl add-br {bridge} -- add-port {bridge} to-{bridge}"));
    on_guest(&format!("ip link set {bridge} netns {}", host.namespace()));
    host.ip(&format!(
        "link set {bridge} up\naddress add {}/24 dev {bridge}\naddress add {}/64 dev {bridge} nodad",
        own.v4, own.v6
    ));
    host.default_via(&site.router.interface(0));
}

#[test]
fn balancer_and_receiver_work_on_ovs_bridges() {
    let (site, _ovs) = (site_with_default_offloads(), Unit::start("openvswitch-switch"));
    let backend = &site.backends[0].host;
    put_in_ovs_bridge(&site, &site.balancer, "br-lb");
    put_in_ovs_bridge(&site, backend, "br-ex");
    let config = site::config(&site, "br-lb");
    backend.write("receiver.yaml", &config);
    assert!(backend.fairlead("receiver up -c receiver.yaml").success().contains("up on br-ex"));
    let daemon = lb_tests::Daemon::start(&site.balancer, &config);
    daemon.wait_serving();
    assert_xdp_is(&daemon, "tc");
    assert_bulk_passes(&site.client);
    assert_eq!(daemon.status().dropped("too_big"), 0);
}

#[test]
fn firewalld_needs_a_rule_for_vrrp_and_none_for_the_services() {
    let site = site_with_default_offloads();
    let _firewalld = Unit::start_on(&site.balancer, "firewalld");
    wait_until("it has its rules", || site.balancer.run("nft list ruleset").contains("reject"));
    let daemon = site.start(&(site::config(&site, "eth0") + VRRP));
    assert_bulk_passes(&site.client);
    for family in Family::BOTH {
        site.balancer.ask((Site::vip(family), 80)).unwrap();
    }

    const RULE: &str = "--add-protocol=vrrp";
    assert!(daemon.cli("doctor").stdout.contains(RULE));
    on_guest(&format!("firewall-cmd --permanent {RULE}"));
    site.client
        .hold((Site::vip(Family::V4), 80), 2)
        .busy_during(|| on_guest("firewall-cmd --reload"));
    let doctor = daemon.cli("doctor");
    assert!(doctor.succeeded() && !doctor.stdout.contains(RULE), "{doctor:?}");
    assert_every_mode_forwards(&site.client);
}

#[test]
fn network_manager_hears_nothing_of_a_steady_vip_and_cannot_take_it_away() {
    let (site, _bus) = (site_with_default_offloads(), Unit::start("dbus"));
    let host = &site.balancer;
    host.ip("address flush dev eth0");
    // Where /sys is writable it waits for udev, which the guests do not run.
    let script = "mount -o remount,bind,ro /sys && exec NetworkManager --debug \
                  --log-level=debug --log-domains=platform";
    let manager = host.spawn(host.command("sh").args(["-c", script]));
    wait_until("it runs", || site::try_on_guest("nmcli general").succeeded());
    on_guest(
        "nmcli connection add save no type ethernet con-name lan ifname eth0 ipv4.method manual \
         ipv4.addresses 198.18.0.2/24 ipv4.gateway 198.18.0.1 ipv6.method manual \
         ipv6.addresses 2001:db8::2/64 ipv6.gateway 2001:db8::1",
    );
    on_guest("nmcli connection up lan");
    let daemon = site.start(&(site::config(&site, "eth0") + VRRP));
    assert_bulk_passes(&site.client);

    let heard = || manager.log().lines().filter(|it| it.contains("198.18.0.100")).count();
    assert!(heard() > 0, "its log does not show addresses");
    wait_until("five seconds pass in which it hears nothing of the VIP", || {
        let before = heard();
        thread::sleep(Duration::from_secs(5));
        heard() == before
    });

    let mut held = site.client.hold((Site::vip(Family::V4), 80), 2);
    for change in ["device reapply eth0", "connection up lan"] {
        Outcome::of(host.command("nmcli").args(change.split(' '))).success();
        wait_until("the VIPs are there", || {
            Family::BOTH.iter().all(|&family| host.has_address(Site::vip(family)))
        });
        daemon.wait_serving();
        assert_eq!(held.survivors(), 2, "after {change}");
    }
    assert_every_mode_forwards(&site.client);
}
