//! The REST API under `/api/v1`, which the command line uses too.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Shared;
use super::access::{Access, Client};
use super::listen::READ_TIMEOUT;
use super::reply::{self, Rejection, Response};
use crate::command::{self, BackendChange};
use lb_config::values::{self, Problem, quote};
use lb_core::diagnostic::nearest;
use lb_core::limits::MAX_REQUEST_BYTES;
use lb_core::model::Protocol;
use lb_core::status::{BackendStatus, ServiceStatus, Status};
use lb_core::status::{FlowFilter, TraceQuery};

const MAX_FLOWS: usize = 1_000_000;
const FLOW_STATES: [&str; 4] = ["half_open", "established", "closing", "closed"];

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AddBody {
    pub address: Option<String>,
    pub port: Option<u16>,
    pub weight: Option<u16>,
    pub maxconn: Option<u32>,
    pub backup: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SetBody {
    pub weight: Option<u16>,
    pub force_up: Option<bool>,
}

/// The status entries that one backend name stands for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backends {
    pub backends: Vec<BackendStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub warnings: Vec<String>,
}

pub struct Call<'a> {
    pub shared: &'a Shared,
    pub client: Client,
    pub access: Access,
}

impl Call<'_> {
    pub async fn answer(
        &self,
        path: &[&str],
        request: Request<Incoming>,
    ) -> Result<Response, Rejection> {
        let (head, body) = request.into_parts();
        let method = if head.method == "HEAD" { "GET" } else { head.method.as_str() };
        let query = head.uri.query().unwrap_or_default();
        let only = |allowed| {
            if method == allowed { Ok(()) } else { Err(Rejection::wrong_method(allowed)) }
        };
        match *path {
            ["openapi.json"] => {
                only("GET").map(|()| reply::ok(reply::JSON, include_str!("openapi.json")))
            }
            ["access"] => only("GET").and_then(|()| reply::json(&self.access)),
            ["status"] => {
                only("GET")?;
                reply::json(&self.status().await?)
            }
            ["services", service] => {
                only("GET")?;
                reply::json(find_service(&*self.status().await?, service)?)
            }
            ["flows"] => {
                // This names clients, and walks the whole flow table.
                only("GET").and(self.access.require_change())?;
                self.flows(query).await
            }
            ["trace"] => {
                only("GET")?;
                let query = trace_query(query)?;
                reply::json(
                    &self
                        .shared
                        .controller
                        .ask(|reply| command::Request::Trace(query, reply))
                        .await?,
                )
            }
            ["reload"] => {
                only("POST").and(self.access.require_change())?;
                let warnings = self.shared.controller.ask(command::Request::Reload).await?;
                self.shared.forget_status().await;
                reply::json(&Reloaded { warnings })
            }
            ["services", service, "backends", backend] => {
                self.backend(method, service, backend, body).await
            }
            ["services", service, "backends", backend, action] => {
                let change = match action {
                    "drain" => BackendChange::Drain,
                    "disable" => BackendChange::Disable,
                    "enable" => BackendChange::Enable,
                    "reset" => BackendChange::Reset,
                    _ => {
                        return Err(Rejection::not_found(
                            "the actions are drain, disable, enable and reset",
                        ));
                    }
                };
                only("POST").and(self.access.require_change())?;
                self.change(service, backend, change).await
            }
            _ => Err(Rejection::not_found(
                "no such path; /api/v1/openapi.json lists them. Write a slash in a name as %2F",
            )),
        }
    }

    async fn status(&self) -> Result<Arc<Status>, Rejection> {
        Ok(match self.client {
            Client::Root => self.shared.fresh_status().await?,
            Client::Network(_) => self.shared.recent_status().await?,
        })
    }

    async fn backend(
        &self,
        method: &str,
        service: &str,
        backend: &str,
        body: Incoming,
    ) -> Result<Response, Rejection> {
        if method == "GET" {
            let found = find_backends(find_service(&*self.status().await?, service)?, backend);
            if found.backends.is_empty() {
                return Err(Rejection::not_found(format!(
                    "service {} has no backend {}",
                    quote(service),
                    quote(backend)
                )));
            }
            return reply::json(&found);
        }
        let permitted = self.access.require_change();
        let change = match method {
            "PUT" => {
                permitted?;
                let AddBody { address, port, weight, maxconn, backup } = read_json(body).await?;
                BackendChange::Add { address, port, weight, maxconn, backup }
            }
            "PATCH" => {
                permitted?;
                let SetBody { weight, force_up } = read_json(body).await?;
                BackendChange::Set { weight, force_up }
            }
            "DELETE" => permitted.map(|()| BackendChange::Remove)?,
            _ => return Err(Rejection::wrong_method("GET, PUT, PATCH, DELETE")),
        };
        self.change(service, backend, change).await
    }

    async fn change(
        &self,
        service: &str,
        backend: &str,
        change: BackendChange,
    ) -> Result<Response, Rejection> {
        find_service(&*self.shared.fresh_status().await?, service)?;
        let request = |reply| command::Request::Backend {
            service: service.into(),
            backend: backend.into(),
            change,
            reply,
        };
        self.shared.controller.ask(request).await?;
        self.shared.forget_status().await;
        reply::json(&find_backends(
            find_service(&*self.shared.fresh_status().await?, service)?,
            backend,
        ))
    }

    async fn flows(&self, query: &str) -> Result<Response, Rejection> {
        let query = Query::new(query, &["service", "backend", "client", "vip", "state", "limit"])?;
        let state = |text: &str| {
            let word = text.to_ascii_lowercase().replace('-', "_");
            let unknown = || {
                Problem::new(
                    format!("{} is not a state", quote(text)),
                    format!("use {}", FLOW_STATES.join(", ")),
                )
            };
            FLOW_STATES.contains(&word.as_str()).then_some(word).ok_or_else(unknown)
        };
        let filter = FlowFilter {
            service: query.get("service", |text| Ok(text.to_owned()))?,
            backend: query.get("backend", |text| Ok(text.to_owned()))?,
            client: query.get("client", values::network)?,
            vip: query.get("vip", values::address)?,
            state: query.get("state", state)?,
            limit: query.get("limit", |text| values::number(text, 0..=MAX_FLOWS))?.unwrap_or(1000),
        };
        if let Some(service) = &filter.service {
            find_service(&*self.status().await?, service)?;
        }
        reply::json(
            &self.shared.controller.ask(|reply| command::Request::Flows(filter, reply)).await?,
        )
    }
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

fn trace_query(query: &str) -> Result<TraceQuery, Rejection> {
    /// Stands in when the client's port is not given.
    const ANY_PORT: u16 = 49152;
    let query = Query::new(query, &["client", "vip", "protocol"])?;
    let client = query.get("client", |text| {
        text.parse().or_else(|_| {
            values::address(text.trim_matches(['[', ']'])).map(|ip| SocketAddr::new(ip, ANY_PORT))
        })
    })?;
    let vip = query.get("vip", |text| {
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
    Ok(TraceQuery {
        protocol: query.get("protocol", values::choice)?.unwrap_or(Protocol::Tcp),
        client,
        vip,
    })
}

struct Query(BTreeMap<String, String>);

impl Query {
    fn new(query: &str, known: &[&str]) -> Result<Self, Rejection> {
        let mut pairs = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
            if !known.contains(&name.as_str()) {
                return Err(Rejection::invalid(format!(
                    "unknown parameter {}: use {}",
                    quote(&name),
                    known.join(", ")
                )));
            }
            if pairs.insert(name.clone(), value).is_some() {
                return Err(Rejection::invalid(format!(
                    "parameter {} is given twice",
                    quote(&name)
                )));
            }
        }
        Ok(Self(pairs))
    }

    fn get<T>(
        &self,
        name: &str,
        parser: impl Fn(&str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Rejection> {
        let parsed = self.0.get(name).map(|text| parser(text)).transpose();
        parsed.map_err(|problem| Rejection::invalid(format!("{name}: {}", String::from(problem))))
    }
}

async fn read_json<T: DeserializeOwned + Default>(body: Incoming) -> Result<T, Rejection> {
    let bytes =
        match tokio::time::timeout(READ_TIMEOUT, Limited::new(body, MAX_REQUEST_BYTES).collect())
            .await
        {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(error)) if error.is::<http_body_util::LengthLimitError>() => {
                return Err(Rejection::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the body is over {MAX_REQUEST_BYTES} bytes"),
                ));
            }
            Ok(Err(error)) => {
                return Err(Rejection::invalid(format!("cannot read the body: {error}")));
            }
            Err(_) => {
                return Err(Rejection::new(
                    StatusCode::REQUEST_TIMEOUT,
                    "the body came too slowly",
                ));
            }
        };
    match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] => Ok(T::default()),
        text @ [b'{', ..] => serde_json::from_slice(text)
            .map_err(|error| Rejection::invalid(format!("the body is wrong: {error}"))),
        _ => Err(Rejection::invalid("the body must be a JSON object")),
    }
}
