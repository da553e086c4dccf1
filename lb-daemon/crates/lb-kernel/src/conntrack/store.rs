//! The flow table as sync uses it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use lb_common::address::{mac, mac_bytes};
use lb_common::backend::BackendFlags;
use lb_common::command::{CommandFlags, CommandOutcome, Operation};
use lb_common::conntrack::{
    ConnectionState, IndexEntry, IndexFlags, LOCAL_INTERFACE, Progress, TICK_NANOS, age_of,
    seconds_of,
};

use super::table::{self, Entry, Inner, Table};
use crate::record::{self, Loopback};
use lb_core::backends::{BackendKey, service_key};
use lb_core::desired::terms::Terms;
use lb_core::flow::{Flow, FlowKey, FlowStore};
use lb_core::model::{Forward, Service};

impl Entry {
    pub fn key(&self) -> FlowKey {
        FlowKey { protocol: self.protocol, client: self.client, vip: self.vip }
    }

    fn flow(&self) -> Flow {
        Flow {
            key: self.key(),
            backend: self.backend,
            nat_source: self.nat_source,
            last_hop: mac_bytes(self.record.last_hop),
            vlan: (self.record.last_hop >> 48) as u16,
            interface: self.record.interface,
            age: self.age(),
            idle: Duration::from_secs(seconds_of(self.word.age())),
            closing: self.word.state() != ConnectionState::Established,
        }
    }

    /// `None` for a flow that no other balancer could carry on.
    pub fn shared(&self) -> Option<(Flow, bool)> {
        (self.word.state().is_shared() && self.record.interface != LOCAL_INTERFACE)
            .then(|| (self.flow(), self.word.has(IndexFlags::REPLICA)))
    }
}

fn not_found(what: &str) -> io::Error {
    io::Error::new(ErrorKind::NotFound, what)
}

impl Table {
    fn find(&self, key: &FlowKey) -> io::Result<Option<Entry>> {
        let inner = self.lock();
        let mut command = table::command(Operation::Get, key.protocol, key.client, key.vip);
        let found = inner.run(&mut command)? == CommandOutcome::Existing;
        Ok(found.then(|| inner.entry(command.index_entry, command.entry)).flatten())
    }

    /// The id of a flow's backend. One that is not listed here gets an id that takes nothing new.
    fn backend_for(&self, inner: &mut Inner, service: &Service, flow: &Flow) -> io::Result<u16> {
        let key = |port| BackendKey {
            service: service_key(service),
            forward: service.forward,
            address: flow.backend.ip(),
            port,
        };
        let own_port = key(Some(flow.backend.port()));
        let keys = if flow.backend.port() == flow.key.vip.port() {
            [key(None), own_port]
        } else {
            [own_port; 2]
        };
        if let Some(&id) = keys.iter().find_map(|key| inner.ledger.ids.get(key)) {
            return Ok(id);
        }
        let record = record::encode(
            &keys[0],
            &Terms::idle(service),
            None,
            0,
            Loopback { ifindex: 0, handover_mac: 0 },
        );
        let id = inner
            .ledger
            .write(keys[0], record, &self.maps, &self.writes)
            .map_err(io::Error::other)?;
        self.needs_ways.notify_one();
        Ok(id)
    }
}

impl FlowStore for Table {
    fn scan(&self, visit: &mut dyn FnMut(Flow, bool)) -> io::Result<()> {
        self.each(
            |word| word.state().is_shared(),
            |entry| {
                if let Some((flow, copy)) = entry.shared() {
                    visit(flow, copy);
                }
            },
        )
    }

    fn get(&self, key: &FlowKey) -> io::Result<Option<(Flow, bool)>> {
        Ok(self.find(key)?.and_then(|entry| entry.shared()))
    }

    fn ending(&self, key: &FlowKey) -> io::Result<Option<(Flow, bool)>> {
        let is_ending = |entry: &Entry| {
            !entry.word.has(IndexFlags::REPLICA)
                && !matches!(
                    entry.word.state(),
                    ConnectionState::HalfOpen | ConnectionState::Established
                )
        };
        let ending = self.find(key)?.filter(is_ending);
        Ok(ending.map(|entry| (entry.flow(), entry.word.state() == ConnectionState::Closed)))
    }

    fn upsert(&self, flow: &Flow) -> io::Result<()> {
        let mut inner = self.lock();
        let config = inner
            .loaded
            .as_ref()
            .map(|(_, config)| config.clone())
            .ok_or_else(|| not_found("no service is loaded"))?;
        let service = config
            .service_at(flow.key.protocol, flow.key.vip)
            .ok_or_else(|| not_found("no such service"))?;
        let mut command =
            table::command(Operation::Upsert, flow.key.protocol, flow.key.client, flow.key.vip);
        let record = &mut command.entry;
        let same_family =
            |address: std::net::SocketAddr| address.is_ipv4() == flow.key.vip.is_ipv4();
        match flow.nat_source {
            Some(source) if same_family(source) && same_family(flow.backend) => {
                let slot = inner
                    .ledger
                    .slots
                    .get(&source.ip())
                    .ok_or_else(|| not_found("its NAT source is not one of ours"))?;
                (record.nat_source, record.nat_port) = (*slot, source.port().to_be());
            }
            None if service.forward != Forward::Nat => {}
            _ => return Err(not_found("the service forwards in another way here")),
        }
        // Position 0 stands in for an interface that only the peer has, until a packet comes.
        record.interface =
            if usize::from(flow.interface) < config.interfaces.len() { flow.interface } else { 0 };
        record.last_hop = mac(flow.last_hop) | u64::from(flow.vlan) << 48;
        record.started =
            table::ticks().wrapping_sub((flow.age.as_nanos() / u128::from(TICK_NANOS)) as u32);
        record.progress = Progress::Answered as u8;
        let state =
            if flow.closing { ConnectionState::FinWait } else { ConnectionState::Established };
        let flags = if flow.nat_source.is_some() { IndexFlags::NAT } else { IndexFlags::empty() };
        let backend = self.backend_for(&mut inner, service, flow)?;
        // The sweep would remove it unannounced, and the peer would take its absence for a close.
        if inner.ledger.backends[&backend].record.flags.contains(BackendFlags::KILL_CONNECTIONS) {
            return Err(io::Error::other("their backend has failed its checks on this node"));
        }
        command.index_entry =
            IndexEntry::new(0, backend.into(), state, flags).with_age(age_of(flow.idle.as_secs()));
        match inner.run(&mut command)? {
            CommandOutcome::Done => Ok(()),
            CommandOutcome::NotOurs => Err(not_found("no such service")),
            _ => Err(io::Error::other(command.refusal().meaning())),
        }
    }

    fn probe_client(&self, key: &FlowKey) {
        if let Ok(Some(entry)) = self.find(key)
            && entry.word.state().is_open()
        {
            self.nudger.nudge(key.vip, key.client, entry.record.ack_probe_number());
        }
    }

    fn remove(&self, key: &FlowKey, even_if_ours: bool) -> io::Result<()> {
        let mut command = table::command(Operation::Remove, key.protocol, key.client, key.vip);
        command.flags =
            if even_if_ours { CommandFlags::EVEN_IF_OURS } else { CommandFlags::empty() };
        self.lock().run(&mut command).map(drop)
    }
}
