//! What the admin API can ask of the controller, which owns all state.

use tokio::sync::{mpsc, oneshot};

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
#[derive(Debug)]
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

    pub async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Refusal> {
        let stopping = || Refusal::Failed("the daemon is stopping".into());
        let (reply, answer) = oneshot::channel();
        self.0.send(request(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}
