//! The proxy's part of `flows` and `trace`.

use std::sync::atomic::Ordering::Relaxed;

use lb_common::counters::Reason;
use lb_core::flow::FlowKey;
use lb_core::model::Forward;
use lb_core::status::{FlowFilter, FlowList, FlowStatus, Trace, TraceQuery};

use super::backend::ProxyBackend;
use super::service::NameTable;
use super::shared::SharedProxy;
use super::worker::ProxyWorker;

/// It waits for the workers.
pub fn add_flows(shared: &SharedProxy, filter: FlowFilter, list: &mut FlowList) {
    let limit = filter.limit;
    for part in shared.ask_all(move |worker| flows_of(worker, &filter)) {
        list.total += part.total;
        list.flows.extend(part.flows);
    }
    list.flows.truncate(limit);
}

fn flows_of(worker: &ProxyWorker, filter: &FlowFilter) -> FlowList {
    let mut list = FlowList { flows: Vec::new(), total: 0 };
    for (_, connection) in &worker.connections {
        let Some((end, place)) = &connection.backend else { continue };
        let (key, settings) = (connection.key, place.settings());
        if !(filter.has_state(connection.state())
            && filter.has_ends(&key)
            && filter.has_service(&settings.service)
            && filter.has_backend(&settings.name, place.destination.address))
        {
            continue;
        }
        list.total += 1;
        if list.flows.len() < filter.limit {
            list.flows.push(FlowStatus {
                service: settings.service.clone(),
                protocol: key.protocol,
                client: key.client,
                vip: key.vip,
                backend: settings.name.clone(),
                backend_address: place.address_for(key.vip),
                nat_source: end.socket.local_addr().ok().and_then(|own| own.as_socket()),
                state: connection.state().into(),
                age_seconds: (worker.now - connection.began).as_secs(),
                idle_seconds: (worker.now - connection.last_active).as_secs(),
                synced: false,
            });
        }
    }
    list
}

/// It waits for the workers.
pub fn trace(shared: &SharedProxy, names: &NameTable, query: &TraceQuery) -> Trace {
    let key = FlowKey { protocol: query.protocol, client: query.client, vip: query.vip };
    let outcome = |verdict: &str, reason: &str, service: Option<&String>| Trace {
        verdict: verdict.into(),
        reason: reason.into(),
        service: service.cloned(),
        backend: None,
        backend_address: None,
        forward: Some(Forward::Proxy),
        existing: false,
        interface: None,
        next_hop_mac: None,
    };
    let forward = |reason: &str, backend: &ProxyBackend, existing| {
        let settings = backend.settings();
        Trace {
            backend: Some(settings.name.clone()),
            backend_address: Some(backend.address_for(key.vip)),
            existing,
            ..outcome("forward", reason, Some(&settings.service))
        }
    };
    let open = shared.ask_all(move |worker| {
        let (_, connection) = worker.connections.iter().find(|(_, it)| it.key == key)?;
        connection.backend.as_ref().map(|(_, place)| (*place).clone())
    });
    if let Some(backend) = open.into_iter().flatten().next() {
        return forward("the proxy holds this connection", &backend, true);
    }
    let Some(service) = names.find(query.server_name.as_deref()) else {
        let reason = match query.server_name {
            Some(_) => "no service of this port has that name, and none takes the rest",
            None => "every service of this port needs a server name",
        };
        return outcome("refuse", reason, None);
    };
    let state = service.state();
    let name = Some(&state.service.name);
    match state.pool.choose(&key, service.turn.load(Relaxed), &[]) {
        _ if !shared.allows(&state.service, &key) => {
            let verdict = if names.goes_by_name() { "refuse" } else { "drop" };
            outcome(verdict, Reason::Denied.meaning(), name)
        }
        Some(member) => forward(
            &format!("chosen by `balance: {}`", state.service.balance),
            &member.backend,
            false,
        ),
        None if state.pool.members.is_empty() => {
            outcome("refuse", Reason::NoBackend.meaning(), name)
        }
        None => outcome("forward", "every backend is at maxconn, so it waits in a queue", name),
    }
}
