//! What is known of NIC drivers, and whether XDP is safe on an interface.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result};
use lb_core::topology::Link;
use nix::sys::utsname::uname;

use crate::sys::ethtool::{self, LRO, VLAN_STRIPPING};

/// A driver that has native XDP.
struct Driver {
    name: &'static str,
    /// The largest MTU whose frames it gives to XDP in one buffer.
    one_buffer_mtu: u32,
    /// Whether XDP can redirect frames both from it and to it.
    redirects: bool,
}

const fn driver(name: &'static str, one_buffer_mtu: u32) -> Driver {
    Driver { name, one_buffer_mtu, redirects: true }
}

const INTEL_MTU: u32 = 3046;
/// A page, less the headroom and the kernel's own record. Drivers differ by a few bytes.
const PAGE_MTU: u32 = 3494;

const DRIVERS: [Driver; 20] = [
    driver("atlantic", PAGE_MTU),
    driver("bnxt_en", 3502),
    driver("ena", 3498),
    Driver { redirects: false, ..driver("gve", 1774) },
    Driver { redirects: false, ..driver("hv_netvsc", PAGE_MTU) },
    driver("i40e", INTEL_MTU),
    driver("ice", INTEL_MTU),
    driver("igb", INTEL_MTU),
    driver("igc", 1500),
    driver("ixgbe", INTEL_MTU),
    Driver { redirects: false, ..driver("ixgbevf", INTEL_MTU) },
    Driver { redirects: false, ..driver("mana", PAGE_MTU) },
    Driver { redirects: false, ..driver("mlx4_en", PAGE_MTU) },
    driver("mlx5_core", 3498),
    Driver { redirects: false, ..driver("nfp", PAGE_MTU) },
    driver("qede", PAGE_MTU),
    driver("sfc", PAGE_MTU),
    driver("veth", PAGE_MTU),
    driver("virtio_net", PAGE_MTU),
    driver("vmxnet3", 3494),
];

/// Before, it sent a frame from where XDP had found its start (4678adf94da4), or at the length of
/// its buffer (CVE-2025-37799).
fn is_vmxnet3_fixed(linux: [u32; 3]) -> bool {
    ([6, 12, 26]..[6, 13, 0]).contains(&linux) || linux >= [6, 14, 5]
}

/// A device that receives an interface's frames: the interface itself, or a port of its bond.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nic {
    pub index: u32,
    pub name: String,
    pub driver: String,
    pub has_lro: bool,
    pub strips_vlans: bool,
    pub has_checksum_offload: bool,
}

impl Nic {
    fn read(link: &Link) -> io::Result<Self> {
        let flags = or_default(ethtool::flags(&link.name))?;
        let driver = or_default(ethtool::driver(&link.name).map(Some))?.or(link.kind.clone());
        Ok(Self {
            index: link.index,
            name: link.name.clone(),
            driver: driver.unwrap_or_else(|| "unknown".into()),
            has_lro: flags & LRO != 0,
            strips_vlans: flags & VLAN_STRIPPING != 0,
            has_checksum_offload: or_default(ethtool::has_checksum_offload(&link.name))?,
        })
    }

    fn known(&self) -> Option<&'static Driver> {
        DRIVERS.iter().find(|it| it.name == self.driver)
    }

    pub fn is_known_to_have_xdp(&self) -> bool {
        self.known().is_some()
    }

    fn redirects(&self) -> bool {
        self.known().is_some_and(|it| it.redirects)
    }

    /// The largest MTU whose frames fit one buffer, if `mtu` is above it.
    pub fn limit_below(&self, mtu: u32) -> Option<u32> {
        self.known().map(|it| it.one_buffer_mtu).filter(|&limit| limit < mtu)
    }
}

/// A listed interface, with what lies below it and on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceStack {
    /// `None` for a card.
    pub kind: Option<String>,
    pub mtu: u32,
    pub nics: Vec<Nic>,
    /// Whether VLAN devices have it as their parent.
    pub has_vlans: bool,
    /// The first numbers of the kernel's release.
    pub linux: [u32; 3],
}

impl DeviceStack {
    pub fn read(link: &Link, links: &BTreeMap<u32, Link>) -> Result<Self> {
        let release = uname()?.release().to_string_lossy().into_owned();
        let mut numbers =
            release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
        let nics: io::Result<_> = lowest_devices(link, links).into_iter().map(Nic::read).collect();
        Ok(Self {
            kind: link.kind.clone(),
            mtu: link.mtu,
            nics: nics.with_context(|| format!("cannot read the offloads of {}", link.name))?,
            has_vlans: links.values().any(|it| it.vlan.is_some_and(|(on, _)| on == link.index)),
            linux: std::array::from_fn(|_| numbers.next().unwrap_or(0)),
        })
    }

    fn is_bond(&self) -> bool {
        self.kind.as_deref() == Some("bond")
    }

    /// Why native XDP is missing here, or would lose or corrupt packets whatever is turned off.
    pub fn native_hazard(&self) -> Option<String> {
        match self.kind.as_deref() {
            // With XDP on it, a bond refuses any port that has none.
            Some("bond") if self.nics.is_empty() => Some("the bond has no port yet".into()),
            None | Some("bond" | "veth") => self.nics.iter().find_map(|nic| self.hazard_of(nic)),
            Some("tun") => Some("a tap device carries unfinished checksums".into()),
            Some(kind) => Some(format!("a device of type {kind} has no native XDP")),
        }
    }

    fn hazard_of(&self, nic: &Nic) -> Option<String> {
        let Nic { name, driver, .. } = nic;
        let limit = nic.limit_below(self.mtu);
        Some(match (driver.as_str(), limit) {
            ("veth", _) if nic.has_checksum_offload => {
                format!("{name} is a veth with checksum offload, which XDP cannot finish")
            }
            ("veth", _) if self.has_vlans => format!("the veth {name} hides VLAN tags from XDP"),
            ("vmxnet3", _) if !is_vmxnet3_fixed(self.linux) => {
                "this kernel's vmxnet3 has no native XDP, or may corrupt its frames".into()
            }
            ("mlx5_core", Some(limit)) => {
                format!("above MTU {limit}, {driver} puts the headers where XDP cannot read them")
            }
            // A bond sends by redirecting to the port that its hash picks.
            _ if self.is_bond() && !nic.redirects() => {
                format!("XDP cannot redirect to the bond's port {name}, whose driver is {driver}")
            }
            (_, Some(limit)) if self.is_bond() => {
                format!("above MTU {limit}, XDP may lose the frames that it redirects to {name}")
            }
            _ if self.has_vlans && !nic.is_known_to_have_xdp() => {
                format!("{driver} is not known to have native XDP")
            }
            _ => return None,
        })
    }

    /// Why generic XDP would lose packets. The kernel spares it only what its own device would merge.
    pub fn generic_hazard(&self) -> Option<String> {
        let is_prepared_veth =
            self.kind.as_deref() == Some("veth") && self.native_hazard().is_none();
        (self.kind.is_some() && !is_prepared_veth)
            .then(|| "it drops merged packets, and corrupts unfinished checksums".into())
    }

    /// Why XDP would take a VLAN's frames for untagged ones.
    pub fn hidden_tags(&self, is_generic: bool) -> Option<String> {
        let stripper = self.nics.iter().find(|nic| nic.strips_vlans);
        match stripper {
            _ if !self.has_vlans => None,
            _ if is_generic && self.is_bond() => {
                Some("a bond hides VLAN tags from generic XDP".into())
            }
            nic => nic.map(|nic| format!("{} strips VLAN tags before XDP sees them", nic.name)),
        }
    }

    pub fn redirects(&self) -> bool {
        self.nics.iter().all(Nic::redirects)
    }
}

/// For a question that the device does not know.
fn or_default<T: Default>(answer: io::Result<T>) -> io::Result<T> {
    match answer {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(T::default()),
        answer => answer,
    }
}

/// Looks through VLAN devices and bonds. The kernel itself prepares the ports of a bridge.
fn lowest_devices<'a>(link: &'a Link, links: &'a BTreeMap<u32, Link>) -> Vec<&'a Link> {
    // A parent in another namespace has an index that means nothing here, so bound the depth.
    let parents = std::iter::successors(Some(link), |it| links.get(&it.vlan?.0));
    let base = parents.take(3).last().unwrap_or(link);
    match base.kind.as_deref() {
        Some("bond" | "team") => {
            links.values().filter(|port| port.port_of == Some(base.index)).collect()
        }
        _ => vec![base],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(driver: &str, mtu: u32) -> DeviceStack {
        let nic = Nic { name: "eno1".into(), driver: driver.into(), ..Nic::default() };
        DeviceStack { mtu, nics: vec![nic], linux: [6, 12, 26], ..DeviceStack::default() }
    }

    fn bond(driver: &str, mtu: u32) -> DeviceStack {
        DeviceStack { kind: Some("bond".into()), ..card(driver, mtu) }
    }

    #[test]
    fn native_xdp_is_tried_unless_it_is_known_to_be_missing_or_unsafe() {
        let on_rhel = |stack| DeviceStack { linux: [5, 14, 0], ..stack };
        let with_vlans = |stack| DeviceStack { has_vlans: true, ..stack };
        let ovs = DeviceStack { kind: Some("openvswitch".into()), ..card("openvswitch", 1500) };
        for (stack, expected) in [
            (on_rhel(card("ice", 9000)), None),
            (card("a_new_driver", 1500), None),
            (card("vmxnet3", 1500), None),
            (card("mlx5_core", 3498), None),
            (with_vlans(bond("i40e", 3046)), None),
            (on_rhel(card("vmxnet3", 1500)), Some("may corrupt")),
            (on_rhel(bond("vmxnet3", 1500)), Some("may corrupt")),
            (DeviceStack { linux: [6, 14, 0], ..card("vmxnet3", 1500) }, Some("may corrupt")),
            (DeviceStack { nics: Vec::new(), ..bond("ice", 1500) }, Some("no port")),
            (card("mlx5_core", 3499), Some("above MTU 3498")),
            (bond("i40e", 3047), Some("above MTU 3046")),
            (bond("tg3", 1500), Some("port eno1")),
            (bond("mlx4_en", 1500), Some("port eno1")),
            (with_vlans(card("e1000e", 1500)), Some("not known")),
            (ovs, Some("openvswitch has no native XDP")),
        ] {
            let hazard = stack.native_hazard();
            let matches = hazard.as_ref().zip(expected).map(|(said, part)| said.contains(part));
            assert!(matches.unwrap_or(hazard.as_deref() == expected), "{stack:?}: {hazard:?}");
        }
    }

    #[test]
    fn stripped_tags_matter_only_under_a_vlan_device() {
        let mut stack = bond("ice", 1500);
        stack.nics[0].strips_vlans = true;
        assert_eq!(stack.hidden_tags(false), None);
        stack.has_vlans = true;
        assert!(stack.hidden_tags(false).is_some_and(|it| it.contains("eno1 strips")));
        stack.nics[0].strips_vlans = false;
        assert_eq!(stack.hidden_tags(false), None);
        assert!(stack.hidden_tags(true).is_some());
    }
}
