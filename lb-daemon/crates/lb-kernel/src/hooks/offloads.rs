//! Turns off the offloads of a card that forwarding cannot work with, and on again afterwards.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use lb_core::topology::Link;

use crate::drivers::Nic;
use crate::pins::Pins;
use crate::sys::ethtool::{self, LRO, VLAN_STRIPPING};
use crate::sys::{Map, MapShape};

/// More than the ports of every listed bond.
const MAX_NICS: u32 = 256;
const NAMES: [(u32, &str); 2] = [(LRO, "lro"), (VLAN_STRIPPING, "rxvlan")];

/// By interface index, the flags that Fairlead has turned off. It is pinned, so that the daemon
/// that stops at last can restore them.
pub struct Offloads(Map<u32, u32>);

impl Offloads {
    pub fn open(pins: &mut Pins) -> Result<Self> {
        pins.map("offloads", MapShape::hash(MAX_NICS)).map(Self)
    }

    /// A card may refuse, so the caller reads its offloads again.
    pub fn turn_off(&self, nic: &Nic, flags: u32) -> Result<()> {
        let Nic { index, name, .. } = nic;
        let are_on = ethtool::flags(name).unwrap_or(0) & flags;
        for (flag, word) in NAMES.into_iter().filter(|(flag, _)| are_on & flag != 0) {
            let recorded = self.0.get(index).unwrap_or(0) | flag;
            self.0.set(index, &recorded).context("cannot write to a BPF map")?;
            let _ = ethtool::set_flag(name, flag, false);
            if ethtool::flags(name).is_ok_and(|now| now & flag == 0) {
                tracing::info!("{name}: turned {word} off until Fairlead stops");
            }
        }
        Ok(())
    }

    /// Turns on again all that is not `needed` off.
    pub fn restore(&self, needed: &BTreeMap<u32, u32>, links: &BTreeMap<u32, Link>) -> Result<()> {
        for index in self.0.keys().collect::<Vec<_>>() {
            let recorded = self.0.get(&index).context("cannot read a BPF map")?;
            let kept = recorded & needed.get(&index).copied().unwrap_or(0);
            for (flag, word) in NAMES.into_iter().filter(|(flag, _)| recorded & !kept & flag != 0) {
                if let Some(Link { name, .. }) = links.get(&index)
                    && let Err(error) = ethtool::set_flag(name, flag, true)
                {
                    tracing::warn!("{name}: cannot turn {word} on again: {error}");
                }
            }
            let written = if kept == 0 { self.0.delete(&index) } else { self.0.set(&index, &kept) };
            written.context("cannot write to a BPF map")?;
        }
        Ok(())
    }
}
