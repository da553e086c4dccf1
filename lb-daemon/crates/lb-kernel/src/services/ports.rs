//! From a port to a frontend.

use std::collections::HashMap;

use lb_common::heap::PORT_PAGE;
use lb_common::service::ServicePorts;
use lb_core::model::PortRange;

/// The words of a port table, as [`lb_common::heap::frontend_at`] reads them. The ranges are in
/// order, and each comes with its frontend.
pub fn port_table(listeners: &[(PortRange, u16)]) -> Vec<u16> {
    const PAGE: usize = PORT_PAGE as usize;
    let mut words = vec![0; PAGE];
    // The pages that one range fills are all alike, so it has one of them.
    let mut full_pages = HashMap::new();
    for &(ports, frontend) in listeners {
        let (first, last) = (usize::from(ports.first), usize::from(ports.last));
        for high in first / PAGE..=last / PAGE {
            let lows = first.max(high * PAGE) % PAGE..=last.min(high * PAGE + PAGE - 1) % PAGE;
            let next = (words.len() / PAGE) as u16;
            if lows == (0..=PAGE - 1) {
                words[high] = *full_pages.entry(frontend).or_insert(next);
            } else if words[high] == 0 {
                words[high] = next;
            }
            let start = usize::from(words[high]) * PAGE;
            words.resize(words.len().max(start + PAGE), 0);
            words[start..][lows].fill(frontend);
        }
    }
    words
}

/// Returns whether any port was missing.
pub fn add_ports(ports: &mut ServicePorts, range: PortRange) -> bool {
    let (first, last) = (usize::from(range.first), usize::from(range.last));
    let mut added = false;
    for word in first / 64..=last / 64 {
        let (low, high) = (first.max(word * 64) % 64, last.min(word * 64 + 63) % 64);
        let bits = u64::MAX >> (63 - (high - low)) << low;
        added |= ports.0[word] & bits != bits;
        ports.0[word] |= bits;
    }
    added
}
