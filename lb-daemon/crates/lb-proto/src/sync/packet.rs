//! What a node says about its flows. `docs/sync.md` gives the layout.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use lb_core::flow::{Flow, FlowKey};
use lb_core::model::Protocol;

const OPENED: u8 = 1;
const GIVEN_UP: u8 = 2;
const CLOSED: u8 = 3;
const BEGIN: u8 = 4;
const LISTED: u8 = 5;
const END: u8 = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// A packet of this flow has just reached the sender.
    Opened(Flow),
    /// The sender expired or cut a flow, which may live on elsewhere.
    GivenUp(FlowKey),
    /// The client or the backend ended a flow, `ago`.
    Closed {
        key: FlowKey,
        ago: Duration,
    },
    Begin(Listing),
    Listed {
        flow: Flow,
        copy: bool,
    },
    End,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// Every flow follows, copies included. Otherwise it is a refresh of the sender's own.
    pub complete: bool,
    /// The sender has taken in the receiver's flows, so one that it does not list has closed.
    pub informed: bool,
    /// The VIPs that the sender answers for.
    pub held: BTreeSet<IpAddr>,
}

impl Record {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let mut writer = Writer(out);
        match self {
            Self::Opened(flow) => writer.begin(OPENED).flow(flow, false),
            Self::GivenUp(key) => writer.begin(GIVEN_UP).key(key),
            Self::Closed { key, ago } => writer.begin(CLOSED).key(key).millis(*ago),
            Self::Begin(Listing { complete, informed, held }) => {
                writer.begin(BEGIN).bytes(&[u8::from(*complete) | u8::from(*informed) << 1]);
                held.iter().fold(writer.bytes(&(held.len() as u16).to_be_bytes()), |writer, vip| {
                    writer.ip(*vip)
                })
            }
            Self::Listed { flow, copy } => writer.begin(LISTED).flow(flow, *copy),
            Self::End => writer.begin(END),
        };
        let length = (out.len() - start - 3) as u16;
        out[start + 1..start + 3].copy_from_slice(&length.to_be_bytes());
    }

    /// Skips records of unknown kinds and bytes past the known fields, which later versions may add.
    pub fn decode_all(payload: &[u8]) -> Option<Vec<Self>> {
        let (mut rest, mut records) = (Reader(payload), Vec::new());
        while !rest.0.is_empty() {
            let [kind, high, low] = rest.take()?;
            let (body, after) = rest.0.split_at_checked(u16::from_be_bytes([high, low]).into())?;
            rest.0 = after;
            let mut body = Reader(body);
            records.push(match kind {
                OPENED => Self::Opened(body.flow()?.0),
                GIVEN_UP => Self::GivenUp(body.key()?),
                CLOSED => Self::Closed { key: body.key()?, ago: body.millis()? },
                BEGIN => {
                    let [flags, high, low] = body.take()?;
                    let held = (0..u16::from_be_bytes([high, low]))
                        .map(|_| body.ip())
                        .collect::<Option<_>>()?;
                    Self::Begin(Listing {
                        complete: flags & 1 != 0,
                        informed: flags & 2 != 0,
                        held,
                    })
                }
                LISTED => body.flow().map(|(flow, copy)| Self::Listed { flow, copy })?,
                END => Self::End,
                _ => continue,
            });
        }
        Some(records)
    }
}

const CLOSING: u8 = 1;
const COPY: u8 = 2;
const NAT: u8 = 4;

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    /// Leaves room for the length.
    fn begin(&mut self, kind: u8) -> &mut Self {
        self.bytes(&[kind, 0, 0])
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn millis(&mut self, time: Duration) -> &mut Self {
        self.bytes(&u32::try_from(time.as_millis()).unwrap_or(u32::MAX).to_be_bytes())
    }

    fn ip(&mut self, address: IpAddr) -> &mut Self {
        match address {
            IpAddr::V4(address) => self.bytes(&[4]).bytes(&address.octets()),
            IpAddr::V6(address) => self.bytes(&[6]).bytes(&address.octets()),
        }
    }

    fn endpoint(&mut self, endpoint: SocketAddr) -> &mut Self {
        self.ip(endpoint.ip()).bytes(&endpoint.port().to_be_bytes())
    }

    fn key(&mut self, key: &FlowKey) -> &mut Self {
        self.bytes(&[if key.protocol == Protocol::Tcp { 6 } else { 17 }])
            .endpoint(key.client)
            .endpoint(key.vip)
    }

    fn flow(&mut self, flow: &Flow, copy: bool) -> &mut Self {
        let flags = u8::from(flow.closing) * CLOSING
            + u8::from(copy) * COPY
            + u8::from(flow.nat_source.is_some()) * NAT;
        self.key(&flow.key).bytes(&[flags]).endpoint(flow.backend);
        if let Some(source) = flow.nat_source {
            self.endpoint(source);
        }
        let age = u32::try_from(flow.age.as_secs()).unwrap_or(u32::MAX);
        self.bytes(&flow.last_hop).bytes(&flow.vlan.to_be_bytes()).bytes(&[flow.interface]);
        self.bytes(&age.to_be_bytes()).millis(flow.idle)
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*taken)
    }

    fn millis(&mut self) -> Option<Duration> {
        Some(Duration::from_millis(u32::from_be_bytes(self.take()?).into()))
    }

    fn ip(&mut self) -> Option<IpAddr> {
        match self.take()? {
            [4] => self.take::<4>().map(IpAddr::from),
            [6] => self.take::<16>().map(IpAddr::from),
            _ => None,
        }
    }

    fn endpoint(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.ip()?, u16::from_be_bytes(self.take()?)))
    }

    fn key(&mut self) -> Option<FlowKey> {
        let protocol = match self.take()? {
            [6] => Protocol::Tcp,
            [17] => Protocol::Udp,
            _ => return None,
        };
        let (client, vip) = (self.endpoint()?, self.endpoint()?);
        (client.is_ipv4() == vip.is_ipv4()).then_some(FlowKey { protocol, client, vip })
    }

    fn flow(&mut self) -> Option<(Flow, bool)> {
        let (key, [flags]) = (self.key()?, self.take()?);
        let flow = Flow {
            key,
            backend: self.endpoint()?,
            nat_source: if flags & NAT == 0 { None } else { Some(self.endpoint()?) },
            last_hop: self.take()?,
            vlan: u16::from_be_bytes(self.take()?),
            interface: u8::from_be_bytes(self.take()?),
            age: Duration::from_secs(u32::from_be_bytes(self.take()?).into()),
            idle: self.millis()?,
            closing: flags & CLOSING != 0,
        };
        Some((flow, flags & COPY != 0))
    }
}
