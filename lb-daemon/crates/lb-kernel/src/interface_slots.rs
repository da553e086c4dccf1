//! A conntrack entry names its interface by slot, so an interface keeps its slot while it is listed.

use lb_common::service::MAX_INTERFACES;

use crate::maps::InterfaceNames;

/// The slot of each of `listed`, and the names to store. Layout 1 stored none, and its slots were
/// positions in the list, which is what empty names give.
pub fn assign(stored: &InterfaceNames, listed: &[String]) -> (Vec<u8>, InterfaceNames) {
    let pad =
        |name: &String| std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0));
    let listed: Vec<_> = listed.iter().take(MAX_INTERFACES).map(pad).collect();
    let mut names =
        stored.map(|name| if listed.contains(&name) { name } else { Default::default() });
    let place = |name| {
        let find = |wanted| names.iter().position(|&known| known == wanted);
        let slot = find(name).or(find(Default::default())).unwrap_or(0);
        names[slot] = name;
        slot as u8
    };
    (listed.into_iter().map(place).collect(), names)
}

pub fn names(stored: &InterfaceNames) -> Vec<String> {
    stored.iter().map(|name| String::from_utf8_lossy(name).trim_end_matches('\0').into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_keeps_its_slot_whatever_happens_to_the_others() {
        let mut names = InterfaceNames::default();
        let mut slots_of = |listed: &[&str]| {
            let slots;
            (slots, names) =
                assign(&names, &listed.iter().map(|&it| it.into()).collect::<Vec<_>>());
            slots
        };
        assert_eq!(slots_of(&["eth0", "eth1"]), [0, 1]);
        assert_eq!(slots_of(&["eth2", "eth1", "eth0"]), [2, 1, 0]);
        assert_eq!(slots_of(&["eth1"]), [1]);
        assert_eq!(slots_of(&["bond0", "eth1"]), [0, 1]);
    }
}
