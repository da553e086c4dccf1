//! Calls the daemon's API through its admin socket.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::runtime::{Builder, Runtime};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Client {
    socket: PathBuf,
    runtime: Runtime,
}

impl Client {
    pub fn new(socket: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            socket: socket.into(),
            runtime: Builder::new_current_thread().enable_all().build()?,
        })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.send("GET", path, None)
    }

    /// `path` follows `/api/v1/`.
    pub fn send<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<Value>,
    ) -> anyhow::Result<T> {
        let body = Full::new(Bytes::from(body.map(|body| body.to_string()).unwrap_or_default()));
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{path}"))
            .header(header::HOST, "localhost");
        let exchange = self.exchange(request.body(body)?);
        let answer = self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, exchange).await });
        let bytes = answer
            .map_err(|_| anyhow!("the daemon did not answer within {}s", TIMEOUT.as_secs()))??;
        serde_json::from_slice(&bytes)
            .context("cannot read the daemon's answer; is it another version of Fairlead?")
    }

    async fn exchange(&self, request: Request<Full<Bytes>>) -> anyhow::Result<Bytes> {
        let socket = self.socket.display();
        let stream = UnixStream::connect(&self.socket).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                anyhow!("no daemon is running at {socket}\n  help: start it with `fairlead run`, or pass its --socket; one that crashed has left its program forwarding")
            }
            ErrorKind::PermissionDenied => anyhow!("permission denied on {socket}\n  help: run this as root"),
            _ => anyhow!("cannot connect to {socket}: {error}"),
        })?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let disconnected = "the daemon broke off before it had answered";
        let (head, body) = sender.send_request(request).await.context(disconnected)?.into_parts();
        let bytes = body.collect().await.context(disconnected)?.to_bytes();
        if !head.status.is_success() {
            let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            bail!("{}", answer["error"].as_str().unwrap_or(&head.status.to_string()));
        }
        Ok(bytes)
    }
}
