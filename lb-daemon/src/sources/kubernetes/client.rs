//! Connecting to the API, and putting its failures into words.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client};
use lb_core::model::Kubernetes;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For any request but a list or a watch.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads the kubeconfig or the service account anew. It sends nothing yet. Also returns
/// the server's URL.
pub async fn connect(kubernetes: &Kubernetes) -> Result<(Client, String)> {
    let mut config = match &kubernetes.kubeconfig {
        Some(path) => {
            let unreadable = || format!("cannot use the kubeconfig {}", path.display());
            let file = Kubeconfig::read_from(path).with_context(unreadable)?;
            let options = KubeConfigOptions::default();
            kube::Config::from_custom_kubeconfig(file, &options).await.with_context(unreadable)?
        }
        None => kube::Config::incluster()
            .context("this is not a pod with a service account, so give `kubernetes.kubeconfig`")?,
    };
    // The daemon retries by itself, and says meanwhile what is wrong.
    (config.connect_timeout, config.default_retry) = (Some(CONNECT_TIMEOUT), false);
    let url = config.cluster_url.to_string();
    Ok((Client::try_from(config).context("cannot use the cluster's credentials")?, url))
}

/// The API server's own words if it has refused, or else the root cause.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut cause = error;
    while let Some(source) = cause.source() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            let is_namespace = status.is_forbidden() && status.message.contains("\"leases\"");
            let hint = if is_namespace {
                "; is the kubeconfig context's namespace Fairlead's?"
            } else {
                ""
            };
            return format!("the API server says: {}{hint}", status.message);
        }
        cause = source;
    }
    format!("cannot reach the API server: {cause}")
}

pub enum RequestError {
    /// The object has changed, has gone or exists already, as the watch will show.
    Outdated,
    Failed(String),
}

pub async fn send<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, RequestError> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) if is_outdated(&status) => Err(RequestError::Outdated),
        Ok(Err(error)) => Err(RequestError::Failed(describe(&error))),
        Err(_) => Err(RequestError::Failed("the API server does not answer".into())),
    }
}

fn is_outdated(status: &kube::core::Status) -> bool {
    let lacks_namespace = status.details.as_ref().is_some_and(|it| it.kind == "namespaces");
    status.code == 409 || status.code == 404 && !lacks_namespace
}

/// Tries each kind of list that the daemon needs, and says where it is connected.
pub async fn probe(kubernetes: &Kubernetes) -> Result<String> {
    let ((client, url), one) = (connect(kubernetes).await?, ListParams::default().limit(1));
    let lists = async {
        Api::<Service>::all(client.clone()).list(&one).await?;
        Api::<Node>::all(client.clone()).list(&one).await?;
        Api::<EndpointSlice>::all(client.clone()).list(&one).await?;
        Api::<Lease>::default_namespaced(client.clone()).list(&one).await
    };
    match send(lists).await {
        Err(RequestError::Failed(cause)) => anyhow::bail!("{cause} ({url})"),
        Err(RequestError::Outdated) => anyhow::bail!("the server is not a Kubernetes API server"),
        Ok(_) => Ok(format!(
            "the API server answers, and Fairlead's Leases are in namespace {}",
            client.default_namespace()
        )),
    }
}
