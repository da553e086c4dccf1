//! The REST API under `/api/v1`, which the command line uses too.
//!
//! To add an operation, add a row to [`OPERATIONS`] and write its handler.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::LazyLock;

use hyper::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::access::Access;
use super::input::{JsonBody, Query, parameter};
use super::operation::Permission::{Admin, Read};
use super::operation::{Answer, Call, Json, Operation};
use super::reply::Rejection;
use super::{NodeSets, openapi};
use crate::command::{BackendChange, Refusal, Request};
use lb_config::values::{self, Problem, quote};
use lb_core::diagnostic::nearest;
use lb_core::limits::MAX_WEIGHT;
use lb_core::model::Protocol;
use lb_core::status::{
    BackendStatus, FlowFilter, FlowList, ServiceStatus, Status, Trace, TraceQuery,
};

const MAX_FLOWS: usize = 1_000_000;
const DEFAULT_FLOWS: usize = 1000;
const FLOW_STATES: [&str; 4] = ["half_open", "established", "closing", "closed"];

/// Each row has the method, the path, the permission, the operation's id, a summary and a handler.
macro_rules! operations {
    ($($method:ident $path:literal, $permission:ident, $id:ident: $summary:literal => $handler:expr;)+) => {
        vec![$(
            Operation::new((Method::$method, $path), $permission, stringify!($id), $summary, $handler)
        ),+]
    };
}

pub static OPERATIONS: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    operations! {
        GET "/status", Read, getStatus:
            "The whole state" => get_status;
        GET "/services/{service}", Read, getService:
            "One service" => get_service;
        GET "/services/{service}/backends/{backend}", Read, getBackend:
            "One backend, or each address of a subnet or host name" => get_backend;
        PUT "/services/{service}/backends/{backend}", Admin, addBackend:
            "Add a backend, or bring back one that was removed" => add_backend;
        PATCH "/services/{service}/backends/{backend}", Admin, setBackend:
            "Change the weight, or force the backend up" => set_backend;
        DELETE "/services/{service}/backends/{backend}", Admin, removeBackend:
            "Remove a backend" => |call, ()| change(call, BackendChange::Remove);
        POST "/services/{service}/backends/{backend}/drain", Admin, drainBackend:
            "Send it no new connections" => |call, ()| change(call, BackendChange::Drain);
        POST "/services/{service}/backends/{backend}/disable", Admin, disableBackend:
            "Take it out for maintenance" => |call, ()| change(call, BackendChange::Disable);
        POST "/services/{service}/backends/{backend}/enable", Admin, enableBackend:
            "Undo drain or disable" => |call, ()| change(call, BackendChange::Enable);
        POST "/services/{service}/backends/{backend}/reset", Admin, resetBackend:
            "Return it to what the file says" => |call, ()| change(call, BackendChange::Reset);
        // Admin, because it names clients and walks the whole conntrack table.
        GET "/flows", Admin, listFlows:
            "List connections" => list_flows;
        GET "/trace", Read, trace:
            "Say where a connection would go" => trace;
        POST "/reload", Admin, reload:
            "Apply the configuration file again" => reload;
        GET "/access", Read, getAccess:
            "Whether this client may make changes" => get_access;
        GET "/openapi.json", Read, getOpenApi:
            "This document" => get_openapi;
    }
});

const PATH_PARAMETERS: &[(&str, &str)] = &[
    ("service", "A service's name, with each slash as %2F."),
    ("backend", "A configured name, NAME@ADDRESS, or an address that only one backend has."),
];

pub static OPENAPI: LazyLock<Map<String, Value>> =
    LazyLock::new(|| openapi::document(&OPERATIONS, PATH_PARAMETERS));

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Add")]
pub struct AddBody {
    /// An address, a subnet or a host name; the backend's name by default.
    pub address: Option<String>,
    #[schemars(range(min = 1))]
    pub port: Option<u16>,
    #[schemars(range(max = MAX_WEIGHT))]
    pub weight: Option<u16>,
    #[schemars(range(min = 1, max = u32::MAX))]
    pub maxconn: Option<u32>,
    pub backup: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Set", extend("minProperties" = 1))]
pub struct SetBody {
    #[schemars(range(max = MAX_WEIGHT))]
    pub weight: Option<u16>,
    pub force_up: Option<bool>,
}

/// The status entries that one backend name stands for.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Backends {
    pub backends: Vec<BackendStatus>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reloaded {
    pub warnings: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct FlowParameters {
    /// A service's name.
    service: Option<String>,
    /// A backend's name or address.
    backend: Option<String>,
    /// An address or a network.
    client: Option<String>,
    /// An address.
    vip: Option<String>,
    /// The connection's state.
    #[schemars(extend("enum" = FLOW_STATES))]
    state: Option<String>,
    /// The most to list.
    #[schemars(with = "Option<u32>", range(max = MAX_FLOWS), extend("default" = DEFAULT_FLOWS))]
    limit: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct TraceParameters {
    /// An address, with or without a port.
    #[schemars(required)]
    client: Option<String>,
    /// An address and a port.
    #[schemars(required)]
    vip: Option<String>,
    /// tcp by default.
    #[schemars(with = "Option<Protocol>")]
    protocol: Option<String>,
    /// What the client would send by SNI or as the Host, under `forward: proxy`.
    server_name: Option<String>,
}

async fn get_status(call: Call, (): ()) -> Answer<Status> {
    call.part_of_status(|status| Ok(Cow::Borrowed(status))).await
}

async fn get_service(call: Call, (): ()) -> Answer<ServiceStatus> {
    let service = call.name("service");
    call.part_of_status(move |status| find_service(status, &service).map(Cow::Borrowed)).await
}

async fn get_backend(call: Call, (): ()) -> Answer<Backends> {
    let (service, backend) = (call.name("service"), call.name("backend"));
    call.part_of_status(move |status| {
        let serving = NodeSets::of(status).serving(find_service(status, &service)?);
        let found = find_backends(serving, &backend);
        if found.backends.is_empty() {
            let message = format!("service {} has no backend {}", quote(&service), quote(&backend));
            return Err(Rejection::not_found(message));
        }
        Ok(Cow::Owned(found))
    })
    .await
}

async fn add_backend(call: Call, JsonBody(body): JsonBody<AddBody>) -> Answer<Backends> {
    let AddBody { address, port, weight, maxconn, backup } = body;
    change(call, BackendChange::Add { address, port, weight, maxconn, backup }).await
}

async fn set_backend(call: Call, JsonBody(body): JsonBody<SetBody>) -> Answer<Backends> {
    change(call, BackendChange::Set { weight: body.weight, force_up: body.force_up }).await
}

/// Answers with the backend's status after the change.
async fn change(call: Call, change: BackendChange) -> Answer<Backends> {
    let (service, backend) = (call.name("service"), call.name("backend"));
    let request = |reply| Request::Backend {
        service: service.clone(),
        backend: backend.clone(),
        change,
        reply,
    };
    let outcome = call.shared.controller.call(request).await;
    call.shared.invalidate_snapshot().await;
    if let Err(Refusal::NotFound(_)) = outcome {
        // If it is the service that is unknown, this suggests a similar name.
        find_service(&*call.shared.status(call.client).await?, &service)?;
    }
    outcome?;
    call.part_of_status(move |status| {
        Ok(Cow::Owned(find_backends(find_service(status, &service)?, &backend)))
    })
    .await
}

async fn list_flows(call: Call, Query(query): Query<FlowParameters>) -> Answer<FlowList> {
    let state = |text: &str| {
        let word = text.to_ascii_lowercase().replace('-', "_");
        FLOW_STATES.contains(&word.as_str()).then_some(word).ok_or_else(|| {
            let help = format!("use {}", FLOW_STATES.join(", "));
            Problem::new(format!("{} is not a state", quote(text)), help)
        })
    };
    let filter = FlowFilter {
        service: query.service,
        backend: query.backend,
        client: parameter("client", query.client, values::network)?,
        vip: parameter("vip", query.vip, values::address)?,
        state: parameter("state", query.state, state)?,
        limit: parameter("limit", query.limit, |text| values::number(text, 0..=MAX_FLOWS))?
            .unwrap_or(DEFAULT_FLOWS),
    };
    if let Some(service) = &filter.service {
        find_service(&*call.shared.status(call.client).await?, service)?;
    }
    call.long_list(call.shared.controller.call(|reply| Request::Flows(filter, reply))).await
}

async fn trace(call: Call, Query(query): Query<TraceParameters>) -> Answer<Trace> {
    /// Used when the client's port is not given.
    const ANY_PORT: u16 = 49152;
    let client = parameter("client", query.client, |text| {
        text.parse().or_else(|_| {
            values::address(text.trim_matches(['[', ']'])).map(|ip| SocketAddr::new(ip, ANY_PORT))
        })
    })?;
    let vip = parameter("vip", query.vip, |text| {
        let help = "write 198.18.0.100:6443 or [2001:db8::100]:6443";
        text.parse::<SocketAddr>().map_err(|_| {
            Problem::new(format!("{} is not an address and a port", quote(text)), help)
        })
    })?;
    let (client, vip) =
        client.zip(vip).ok_or_else(|| Rejection::invalid("both `client` and `vip` are needed"))?;
    if client.is_ipv4() != vip.is_ipv4() {
        return Err(Rejection::invalid("the client and the VIP must both be IPv4 or both be IPv6"));
    }
    let protocol = parameter("protocol", query.protocol, values::choice)?.unwrap_or(Protocol::Tcp);
    let server_name = parameter("server_name", query.server_name, values::server_name)?;
    let query = TraceQuery { server_name, protocol, client, vip };
    Json::small(&call.shared.controller.call(|reply| Request::Trace(query, reply)).await?)
}

async fn reload(call: Call, (): ()) -> Answer<Reloaded> {
    let outcome = call.shared.controller.call(Request::Reload).await;
    call.shared.invalidate_snapshot().await;
    Json::small(&Reloaded { warnings: outcome? })
}

async fn get_access(call: Call, (): ()) -> Answer<Access> {
    Json::small(&call.access)
}

async fn get_openapi(_: Call, (): ()) -> Answer<Map<String, Value>> {
    Json::small(&*OPENAPI)
}

fn find_service<'a>(status: &'a Status, name: &str) -> Result<&'a ServiceStatus, Rejection> {
    status.services.iter().find(|service| service.name == name).ok_or_else(|| {
        let similar = nearest(name, status.services.iter().map(|service| service.name.as_str()));
        let hint = similar.map_or("`fairlead status` lists them".into(), |name| {
            format!("did you mean {}?", quote(name))
        });
        Rejection::not_found(format!("there is no service {}; {hint}", quote(name)))
    })
}

/// By name, or failing that by address.
fn find_backends(service: &ServiceStatus, wanted: &str) -> Backends {
    let matching = |test: &dyn Fn(&BackendStatus) -> bool| {
        service.backends.iter().filter(|b| test(b)).cloned().collect::<Vec<_>>()
    };
    let named = matching(&|backend| {
        backend.name == wanted || backend.name.split('@').next() == Some(wanted)
    });
    match wanted.parse() {
        Ok(address) if named.is_empty() => {
            Backends { backends: matching(&|backend| backend.address == Some(address)) }
        }
        _ => Backends { backends: named },
    }
}
