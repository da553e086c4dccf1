//! Reading the datapath for `status`, `flows` and `trace`.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;

use lb_common::backend::{BackendFlags, BackendLoad, Traffic};
use lb_common::command::{CommandFlags, CommandOutcome, Operation};
use lb_common::conntrack::{ConnectionState, IndexEntry, IndexFlags, seconds_of};
use lb_common::counters::{COUNTER_SLOTS, Counter, Reason};

use super::table::{self, Table};
use crate::record;
use lb_core::backends::BackendKey;
use lb_core::model::Forward;
use lb_core::status::{FlowFilter, FlowList, TraceQuery};
use lb_core::status::{FlowStatus, FlowTableStatus, Trace};
use lb_core::topology::{Host, mac_text};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub load: BackendLoad,
    pub traffic_in: Traffic,
    pub traffic_out: Traffic,
    pub weight: u16,
}

#[derive(Default)]
pub struct Readings {
    pub backends: HashMap<BackendKey, Usage>,
    pub flow_table: FlowTableStatus,
    pub drops: BTreeMap<String, u64>,
    pub counters: BTreeMap<String, u64>,
}

fn state_name(state: ConnectionState) -> &'static str {
    match state {
        ConnectionState::HalfOpen => "half_open",
        ConnectionState::Established => "established",
        ConnectionState::ClientClosed
        | ConnectionState::BackendClosed
        | ConnectionState::FinWait => "closing",
        _ => "closed",
    }
}

impl Table {
    pub fn readings(&self) -> io::Result<Readings> {
        let known: Vec<_> = self
            .lock()
            .ledger
            .backends
            .iter()
            .map(|(&id, entry)| (usize::from(id), entry.key, entry.record.weight))
            .collect();
        let count = known.last().map_or(0, |&(id, ..)| id as u32 + 1);
        let (loads, traffic) = (self.maps.loads.range(0, count)?, self.maps.traffic.read(count)?);
        let cpus = self.maps.counters.copies();
        let mut readings = Readings::default();
        for (id, key, weight) in known {
            let [traffic_in, traffic_out] = traffic[id];
            let usage = Usage { load: loads[id], traffic_in, traffic_out, weight };
            readings.flow_table.entries += u64::from(usage.load.entries());
            readings.backends.insert(key, usage);
        }
        readings.flow_table.capacity = self.maps.records.entries().into();
        let counts = self.maps.counters.range(0, COUNTER_SLOTS)?;
        let total = |name: &str, index: u32| {
            (name.to_owned(), counts[index as usize * cpus..][..cpus].iter().sum())
        };
        readings.drops =
            Reason::ALL.iter().map(|reason| total(reason.name(), reason.index())).collect();
        readings.counters =
            Counter::ALL.iter().map(|counter| total(counter.name(), counter.index())).collect();
        readings.counters.insert("map_writes".into(), self.writes.total());
        Ok(readings)
    }

    pub fn list(&self, filter: &FlowFilter) -> io::Result<FlowList> {
        let mut list = FlowList { flows: Vec::new(), total: 0 };
        let in_state = |word: IndexEntry| {
            filter.state.as_deref().is_none_or(|state| state == state_name(word.state()))
        };
        self.each(in_state, |entry| {
            if filter.client.is_some_and(|net| !net.contains(&entry.client.ip()))
                || filter.vip.is_some_and(|vip| vip != entry.vip.ip())
            {
                return;
            }
            let (service, backend) = self.lock().names(&entry);
            let is_backend = |wanted: &String| {
                *wanted == backend
                    || backend.rsplit_once('@').is_some_and(|(name, _)| name == wanted)
                    || wanted.parse() == Ok(entry.backend.ip())
            };
            if filter.service.as_ref().is_some_and(|wanted| *wanted != service)
                || !filter.backend.as_ref().is_none_or(is_backend)
            {
                return;
            }
            list.total += 1;
            if list.flows.len() < filter.limit {
                list.flows.push(FlowStatus {
                    service,
                    protocol: entry.protocol,
                    client: entry.client,
                    vip: entry.vip,
                    backend,
                    backend_address: entry.backend,
                    nat_source: entry.nat_source,
                    state: state_name(entry.word.state()).into(),
                    age_seconds: entry.age().as_secs(),
                    // The first sweep may come at once after a packet.
                    idle_seconds: seconds_of(entry.word.age()).min(entry.age().as_secs()),
                    synced: entry.word.has(IndexFlags::REPLICA),
                });
            }
        })?;
        Ok(list)
    }

    pub fn trace(&self, query: TraceQuery, host: &Host) -> io::Result<Trace> {
        let inner = self.lock();
        let service = inner
            .loaded
            .as_ref()
            .and_then(|(_, config)| config.service_at(query.protocol, query.vip));
        let client = query.client.ip();
        let local =
            host.own_addresses().contains(&client) || inner.ledger.slots.contains_key(&client);
        let mut command = table::command(Operation::Trace, query.protocol, query.client, query.vip);
        command.flags = if local { CommandFlags::LOCAL_CLIENT } else { CommandFlags::empty() };
        let outcome = inner.run(&mut command)?;
        let mut trace = Trace {
            verdict: "pass".into(),
            reason: "no service has this address, port and protocol, so the host gets it".into(),
            service: service.map(|service| service.name.clone()),
            backend: None,
            backend_address: None,
            forward: None,
            existing: outcome == CommandOutcome::Existing,
            interface: None,
            next_hop_mac: None,
        };
        if outcome == CommandOutcome::Refused {
            let reason = command.refusal();
            trace.verdict = if reason == Reason::NoBackend { "refuse" } else { "drop" }.into();
            trace.reason = reason.meaning().into();
        } else if let Some(backend) =
            inner.ledger.backends.get(&(command.index_entry.backend() as u16))
        {
            let exit = record::way_of(&backend.record).and_then(|way| way.exit);
            let translated = local || backend.record.flags.contains(BackendFlags::LOCAL);
            (trace.verdict, trace.reason) = match service {
                _ if backend.record.next_hop.ifindex == 0 => {
                    ("drop".into(), Reason::NoNextHop.meaning().into())
                }
                Some(service) if !trace.existing => {
                    ("forward".into(), format!("chosen by `balance: {}`", service.balance))
                }
                _ => ("forward".into(), "the flow table holds this connection".into()),
            };
            trace.backend = Some(
                backend
                    .names
                    .as_ref()
                    .map_or_else(|| backend.key.address.to_string(), |(_, name)| name.clone()),
            );
            trace.backend_address = Some(SocketAddr::new(
                backend.key.address,
                backend.key.port.unwrap_or(query.vip.port()),
            ));
            trace.forward = Some(if translated { Forward::Nat } else { backend.key.forward });
            trace.interface =
                host.links.get(&backend.record.next_hop.ifindex).map(|link| link.name.clone());
            trace.next_hop_mac = exit.and_then(|exit| exit.next_mac).map(mac_text);
        }
        Ok(trace)
    }
}
