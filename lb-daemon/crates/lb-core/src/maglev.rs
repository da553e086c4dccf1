//! Weighted Maglev hashing (Eisenbud et al., NSDI 2016).
//!
//! Balancers of different releases must build the same table, so this never changes its results.

use std::net::IpAddr;

use lb_common::hash;

/// A backend's order of preference for the slots.
#[derive(Clone, Copy, Debug)]
pub struct Preference {
    offset: usize,
    skip: usize,
    weight: u32,
}

impl Preference {
    pub fn new(address: IpAddr, port: Option<u16>, weight: u32, size: usize) -> Self {
        let (first, second) = hash::backend(&address.into(), port.unwrap_or(0));
        let size = size as u64;
        Self { offset: (first % size) as usize, skip: (second % (size - 1) + 1) as usize, weight }
    }
}

/// Gives each slot of `table`, whose length is a prime, the position of a backend. Backends take
/// turns in the order given, as often as their weights say; at least one must have a weight.
pub fn fill(table: &mut [u16], backends: &[Preference]) {
    let size = table.len();
    let heaviest = backends.iter().map(|backend| backend.weight).max().unwrap_or(0);
    assert!(heaviest > 0 && backends.len() < usize::from(u16::MAX));
    let mut taken = vec![false; size];
    let mut turns: Vec<_> = backends.iter().map(|backend| (backend.offset, 0)).collect();
    let mut left = size;
    loop {
        for (position, (backend, (slot, credit))) in backends.iter().zip(&mut turns).enumerate() {
            *credit += backend.weight;
            if *credit < heaviest {
                continue;
            }
            *credit -= heaviest;
            while taken[*slot] {
                *slot += backend.skip;
                if *slot >= size {
                    *slot -= size;
                }
            }
            (taken[*slot], table[*slot]) = (true, position as u16);
            left -= 1;
            if left == 0 {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddr};

    use lb_common::address::Tuple;

    use super::*;

    const SIZE: usize = lb_common::pool::RING_SIZE as usize;

    fn address(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(0xc612_0000 + number).into()
    }

    /// The owner of each slot, by its number.
    fn owners(backends: &[(u32, u32)]) -> Vec<u32> {
        let preferences: Vec<_> = backends
            .iter()
            .map(|&(number, weight)| Preference::new(address(number), None, weight, SIZE))
            .collect();
        let mut table = vec![0; SIZE];
        fill(&mut table, &preferences);
        table.into_iter().map(|position| backends[usize::from(position)].0).collect()
    }

    fn equal(numbers: impl Iterator<Item = u32>) -> Vec<(u32, u32)> {
        numbers.map(|number| (number, 100)).collect()
    }

    fn shares(table: &[u32], backends: usize) -> Vec<usize> {
        let mut shares = vec![0; backends];
        table.iter().for_each(|&owner| shares[owner as usize] += 1);
        shares
    }

    #[test]
    fn the_papers_example_is_reproduced() {
        let [first, second, third] =
            [(3, 4), (0, 2), (3, 1)].map(|(offset, skip)| Preference { offset, skip, weight: 1 });
        let mut table = [0; 7];
        fill(&mut table, &[first, second, third]);
        assert_eq!(table.map(|position| position + 1), [2, 1, 2, 1, 3, 3, 1]);
        fill(&mut table, &[first, third]);
        assert_eq!(table.map(|position| [1, 3][usize::from(position)]), [1, 1, 1, 1, 3, 3, 3]);
    }

    #[test]
    fn equal_backends_differ_by_at_most_one_slot() {
        for count in [1, 3, 10, 1000] {
            for share in shares(&owners(&equal(0..count as u32)), count) {
                assert!(
                    share == SIZE / count || share == SIZE.div_ceil(count),
                    "{share} of {count}"
                );
            }
        }
    }

    #[test]
    fn shares_follow_weights() {
        let weights = [1, 10, 100, 256];
        let table = owners(&(0..).zip(weights).collect::<Vec<_>>());
        for (share, weight) in shares(&table, 4).into_iter().zip(weights) {
            let due = SIZE * weight as usize / weights.iter().sum::<u32>() as usize;
            assert!(share.abs_diff(due) <= 2, "weight {weight} has {share} slots, not {due}");
        }
    }

    #[test]
    fn removing_backends_moves_few_slots_of_the_others() {
        let before = owners(&equal(0..1000));
        for (removed, percent) in [(1, 0.55), (10, 2.4), (30, 2.8)] {
            // The mean of several choices, as any one may be lucky.
            let moved = |first: u32| {
                let gone = first..first + removed;
                let after = owners(&equal((0..1000).filter(|number| !gone.contains(number))));
                before
                    .iter()
                    .zip(after)
                    .filter(|(old, new)| !gone.contains(old) && *old != new)
                    .count()
            };
            let mean =
                (0..8).map(|trial| moved(trial * 111)).sum::<usize>() as f64 / 8.0 / SIZE as f64
                    * 100.0;
            assert!((mean / percent - 1.0).abs() < 0.2, "removing {removed} moved {mean}%");
        }
    }

    #[test]
    fn hashes_and_tables_are_those_of_every_release() {
        let tuple = |client: &str, vip: &str| {
            let parse = |text: &str| text.parse::<SocketAddr>().unwrap();
            Tuple::new(lb_common::TCP, parse(client), parse(vip))
        };
        let v4 = tuple("198.18.7.9:40000", "198.18.0.100:6443");
        let v6 = tuple("[2001:db8:7::9]:40000", "[2001:db8::100]:6443");
        let table = owners(&[(11, 100), (12, 100), (13, 50)]);
        let results = [
            hash::balance(&v4, true),
            hash::balance(&v6, false),
            hash::source(&v4.source),
            hash::source(&v6.source),
            hash::reverse_nat(&v4, true),
            table.iter().fold(0_u32, |digest, &owner| digest.wrapping_mul(31).wrapping_add(owner)),
        ];
        assert_eq!(
            results,
            [1457984680, 3167213587, 2662335639, 3176664087, 1457984680, 3816651784]
        );
    }
}
