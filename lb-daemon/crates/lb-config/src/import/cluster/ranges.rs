//! A pool's addresses, read as MetalLB and kube-vip read them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::import::report::{Place, Report};
use crate::values::{self, quote};
use lb_core::model::AddressRange;

/// As many as a /16 gives.
const MOST_PIECES: u32 = 256;

/// Both take a network with host bits for the whole network.
pub fn read(text: &str, place: &Place, report: &mut Report) -> Option<AddressRange> {
    let network = text.parse::<IpNet>().ok().filter(|net| *net != net.trunc());
    let whole = network.map(|net| net.trunc().to_string());
    if let Some(whole) = &whole {
        report.note(place, format!("{} stands for all of {whole}", quote(text)));
    }
    report.take(place, values::address_range(whole.as_deref().unwrap_or(text)))
}

fn step(address: IpAddr, by: i8) -> IpAddr {
    match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().saturating_add_signed(by.into())).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().saturating_add_signed(by.into())).into(),
    }
}

/// In ascending order, with those that overlap or touch joined.
pub fn merged(mut ranges: Vec<AddressRange>) -> Vec<AddressRange> {
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let joins = next.first <= step(kept.last, 1);
        if joins {
            kept.last = kept.last.max(next.last);
        }
        joins
    });
    ranges
}

/// Both lists are in ascending order.
pub fn without(ranges: &[AddressRange], holes: &[AddressRange]) -> Vec<AddressRange> {
    let mut rest = Vec::new();
    for &AddressRange { mut first, last } in ranges {
        let start = holes.partition_point(|hole| hole.last < first);
        for hole in holes[start..].iter().take_while(|hole| hole.first <= last) {
            if first < hole.first {
                rest.push(AddressRange { first, last: step(hole.first, -1) });
            }
            first = step(hole.last, 1);
        }
        rest.extend((first <= last).then_some(AddressRange { first, last }));
    }
    rest
}

/// Drops the first and last address of each IPv4 network that has more than two.
pub fn without_network_ends(ranges: &[AddressRange]) -> Vec<AddressRange> {
    let inner = |network: IpNet| match AddressRange::from(network) {
        range if range.first.is_ipv6() || range.size() <= 2 => range,
        AddressRange { first, last } => {
            AddressRange { first: step(first, 1), last: step(last, -1) }
        }
    };
    ranges.iter().flat_map(AddressRange::networks).map(inner).collect()
}

/// Drops the IPv4 addresses that end in .0 or .255.
pub fn without_0_and_255(
    ranges: &[AddressRange],
    place: &Place,
    report: &mut Report,
) -> Vec<AddressRange> {
    let mut rest = Vec::new();
    for range in ranges {
        let (IpAddr::V4(first), IpAddr::V4(last)) = (range.first, range.last) else {
            rest.push(*range);
            continue;
        };
        let (first, last) = (first.to_bits(), last.to_bits());
        let blocks = first >> 8..=(last >> 8).min((first >> 8) + MOST_PIECES - 1);
        if !report.spend(place, 100 * blocks.clone().count()) {
            break;
        }
        if *blocks.end() < last >> 8 {
            let text = format!(
                "{range} is cut to its first {MOST_PIECES} /24s, since each needs a range of its own to avoid .0 and .255"
            );
            report.leave_out(place, text);
        }
        let address = |bits| IpAddr::from(Ipv4Addr::from_bits(bits));
        let pieces = blocks.map(|block| AddressRange {
            first: address(first.max(block << 8 | 1)),
            last: address(last.min(block << 8 | 254)),
        });
        rest.extend(pieces.filter(|piece| piece.first <= piece.last));
    }
    if rest.is_empty() && !ranges.is_empty() {
        report.note(place, "every address here ends in .0 or .255, so the pool gives out none");
    }
    rest
}
