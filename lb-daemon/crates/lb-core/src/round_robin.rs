//! One cycle of weighted round robin.

/// Positions in `weights`, each as often as its weight says and evenly spaced; at most `limit`,
/// which must be well above their number.
pub fn cycle(weights: &[u32], limit: usize) -> Vec<usize> {
    let divisor = weights.iter().copied().fold(0, greatest_common_divisor).max(1);
    let mut turns: Vec<u64> = weights.iter().map(|&weight| u64::from(weight / divisor)).collect();
    let total: u64 = turns.iter().sum();
    if total > limit as u64 {
        // Rounding up costs each backend at most one more turn.
        let room = limit.saturating_sub(weights.len()) as u64;
        turns.iter_mut().for_each(|count| *count = (*count * room).div_ceil(total));
    }
    let mut cycle: Vec<_> = turns
        .iter()
        .enumerate()
        .flat_map(|(position, &count)| {
            (0..count).map(move |turn| (((2 * turn + 1) << 32) / count, position))
        })
        .collect();
    cycle.sort_unstable();
    cycle.into_iter().map(|(_, position)| position).collect()
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_weights_take_turns() {
        assert_eq!(cycle(&[1600; 3], 100), [0, 1, 2]);
    }

    #[test]
    fn a_heavy_backends_turns_are_spread_out() {
        assert_eq!(cycle(&[100, 200, 300], 100), [2, 1, 0, 2, 1, 2]);
    }

    #[test]
    fn a_long_cycle_is_scaled_and_leaves_nobody_out() {
        let weights: Vec<u32> = (1..=1000).collect();
        let cycle = cycle(&weights, 16384);
        let turns = |position| cycle.iter().filter(|&&turn| turn == position).count();
        assert!(cycle.len() <= 16384);
        assert_eq!((turns(0), turns(499), turns(999)), (1, 16, 31));
    }
}
