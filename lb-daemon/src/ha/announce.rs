//! Gratuitous ARP and unsolicited neighbour advertisements.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use lb_proto::checksum;

/// The pauses after each announcement. The last repeats, well within a switch's ageing time.
const PAUSES_MS: [u64; 6] = [50, 200, 750, 1000, 3000, 30_000];
/// The announcements of a takeover, which the former master's last advert must not interrupt.
const BURST: usize = 3;
/// The most that are sent in a millisecond, so that thousands of VIPs do not overflow a queue.
const PACE: usize = 64;

/// Where an address is announced. Any change starts its announcements afresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub link: u32,
    pub mac: [u8; 6],
    /// Rises when another node may have announced the address.
    pub round: u64,
}

struct Entry {
    claim: Claim,
    sent: usize,
    due: Instant,
}

#[derive(Default)]
pub struct Schedule {
    entries: BTreeMap<IpAddr, Entry>,
}

impl Schedule {
    /// After a partition, announcing again waits for `settle`. Traffic meanwhile stays with the
    /// other master, which has flows that we have yet to learn.
    pub fn set(
        &mut self,
        claims: impl Iterator<Item = (IpAddr, Claim)>,
        settle: Duration,
        now: Instant,
    ) {
        let mut old = std::mem::take(&mut self.entries);
        for (address, claim) in claims {
            let entry = match old.remove(&address) {
                Some(entry) if (entry.claim.link, entry.claim.mac) != (claim.link, claim.mac) => {
                    None
                }
                Some(entry) if entry.claim != claim && entry.sent >= BURST => {
                    Some(Entry { claim, sent: 0, due: now + settle })
                }
                kept => kept.map(|entry| Entry { claim, ..entry }),
            };
            self.entries.insert(address, entry.unwrap_or(Entry { claim, sent: 0, due: now }));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.entries.values().map(|entry| entry.due).min()
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<(IpAddr, Claim)> {
        let due = self.entries.iter_mut().filter(|(_, entry)| entry.due <= now);
        due.take(PACE)
            .map(|(address, entry)| {
                entry.due = now + Duration::from_millis(PAUSES_MS[entry.sent]);
                entry.sent = (entry.sent + 1).min(PAUSES_MS.len() - 1);
                (*address, entry.claim)
            })
            .collect()
    }
}

/// Keeps its socket, because closing a packet socket takes the kernel many milliseconds.
pub struct Sender(OwnedFd);

impl Sender {
    pub fn open() -> io::Result<Self> {
        Ok(Self(Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?.into()))
    }

    pub fn send(&self, address: IpAddr, claim: Claim) -> io::Result<()> {
        let frame = match address {
            IpAddr::V4(address) => gratuitous_arp(address, claim.mac),
            IpAddr::V6(address) => neighbor_advertisement(address, claim.mac),
        };
        lb_kernel::send_frame(&self.0, claim.link, &frame)
    }
}

/// A request for our own address (RFC 5227, section 3).
fn gratuitous_arp(address: Ipv4Addr, mac: [u8; 6]) -> Vec<u8> {
    const ETHERTYPE_AND_HEADER: [u8; 10] = [0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4, 0, 1];
    let address = address.octets();
    [&[0xff; 6][..], &mac, &ETHERTYPE_AND_HEADER, &mac, &address, &[0; 6], &address].concat()
}

/// To all nodes, with the override flag (RFC 4861, section 7.2.6).
fn neighbor_advertisement(address: Ipv6Addr, mac: [u8; 6]) -> Vec<u8> {
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    const ICMPV6: u8 = 58;
    let mut message =
        [&[136, 0, 0, 0, 0x20, 0, 0, 0][..], &address.octets(), &[2, 1], &mac].concat();
    let sum = checksum::with_pseudo_header(address.into(), ALL_NODES.into(), ICMPV6, &message);
    message[2..4].copy_from_slice(&sum.to_be_bytes());
    let header = [0x86, 0xdd, 0x60, 0, 0, 0, 0, message.len() as u8, ICMPV6, 255];
    [&[0x33, 0x33, 0, 0, 0, 1][..], &mac, &header, &address.octets(), &ALL_NODES.octets(), &message]
        .concat()
}

#[test]
fn address_is_announced_at_once_then_ever_less_often_and_afresh_when_contested() {
    let (address, start) = (IpAddr::from([198, 18, 0, 100]), Instant::now());
    let claim = Claim { link: 2, mac: [2; 6], round: 0 };
    let (mut schedule, settle) = (Schedule::default(), Duration::from_secs(3));
    let (mut times, mut now) = (Vec::new(), start);
    for _ in 0..8 {
        schedule.set([(address, claim)].into_iter(), settle, now);
        now = schedule.deadline().unwrap();
        assert_eq!(schedule.take_due(now), [(address, claim)]);
        times.push((now - start).as_millis());
    }
    assert_eq!(times, [0, 50, 250, 1000, 2000, 5000, 35_000, 65_000]);
    schedule.set([(address, Claim { round: 1, ..claim })].into_iter(), settle, now);
    assert_eq!(schedule.deadline(), Some(now + settle));
}
