//! What the admin API can ask of the controller, which owns all state, and what the
//! controller publishes without being asked.

use std::collections::HashMap;

use tokio::sync::{mpsc, oneshot};

use lb_core::model::Service;
use lb_core::status::{FlowFilter, FlowList, Status, Trace, TraceQuery};

pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

pub enum Request {
    Status(Reply<Status>),
    Flows(FlowFilter, Reply<FlowList>),
    Trace(TraceQuery, Reply<Trace>),
    /// Answers with the new file's warnings.
    Reload(Reply<Vec<String>>),
    Backend {
        service: String,
        backend: String,
        change: BackendChange,
        reply: Reply<()>,
    },
}

/// Why a request was not carried out, in words for the operator.
#[derive(Clone, Debug)]
pub enum Refusal {
    NotFound(String),
    Invalid(String),
    Conflict(String),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum BackendChange {
    Add {
        /// An address, a subnet or a host name; `None` takes the backend's name.
        address: Option<String>,
        port: Option<u16>,
        weight: Option<u16>,
        maxconn: Option<u32>,
        backup: bool,
    },
    Remove,
    Drain,
    Disable,
    Enable,
    Set {
        weight: Option<u16>,
        force_up: Option<bool>,
    },
    Reset,
}

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Request>);

impl Handle {
    pub fn channel() -> (Self, mpsc::Receiver<Request>) {
        let (requests, receiver) = mpsc::channel(64);
        (Self(requests), receiver)
    }

    pub async fn call<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Refusal> {
        let stopping = || Refusal::Failed("the daemon is stopping".into());
        let (reply, answer) = oneshot::channel();
        self.0.send(request(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}

/// All that `/healthz` and the monitor ports need, so that a probe never costs a status snapshot.
#[derive(Debug, Default)]
pub struct Summary {
    /// Whether the program is attached to every interface.
    pub attached: bool,
    /// By name, the services that have a `monitor_port`.
    monitored: HashMap<String, MonitoredService>,
}

#[derive(Debug)]
struct MonitoredService {
    port: u16,
    healthy: bool,
}

impl Summary {
    /// `up` and `min_backends` are as in the service's status.
    pub fn set_service(&mut self, service: &Service, up: u32, min_backends: u32) {
        let healthy = up >= min_backends.max(1);
        match service.monitor_port {
            Some(port) => {
                self.monitored.insert(service.name.clone(), MonitoredService { port, healthy })
            }
            None => self.monitored.remove(&service.name),
        };
    }

    /// Forgets the services whose names `keep` refuses.
    pub fn retain_services(&mut self, keep: impl Fn(&str) -> bool) {
        self.monitored.retain(|name, _| keep(name));
    }

    /// `None` unless `port` is the `monitor_port` of a service with this name.
    pub fn is_healthy(&self, name: &str, port: u16) -> Option<bool> {
        let service = self.monitored.get(name).filter(|service| service.port == port)?;
        Some(service.healthy)
    }
}
