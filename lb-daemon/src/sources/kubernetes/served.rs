//! For the receiver: the addresses that the cluster's Services have.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use kube::Api;
use lb_core::model::Kubernetes;
use tokio::sync::watch;

use super::client::connect;
use super::convert;
use super::informer::Informer;

const RETRY: Duration = Duration::from_secs(5);

/// `None` until the Services have been listed. It follows them for as long as the receiver lives,
/// and keeps the last set while the API is away.
pub fn served_addresses(kubernetes: &Kubernetes) -> watch::Receiver<Option<BTreeSet<IpAddr>>> {
    let ((sender, receiver), kubernetes) = (watch::channel(None), kubernetes.clone());
    tokio::spawn(async move {
        let mut said = String::new();
        loop {
            let failure = tokio::select! {
                () = sender.closed() => return,
                failure = follow(&kubernetes, &sender) => failure,
            };
            if failure != said {
                tracing::info!("not following addresses outside the pools for now: {failure}");
                said = failure;
            }
            tokio::time::sleep(RETRY).await;
        }
    });
    receiver
}

async fn follow(kubernetes: &Kubernetes, out: &watch::Sender<Option<BTreeSet<IpAddr>>>) -> String {
    let mut services = Informer::new(convert::service);
    match connect(kubernetes).await {
        Ok((client, _)) => services.start(Api::all(client), None),
        Err(error) => return format!("{error:#}"),
    }
    loop {
        if let Err(failure) = services.changed().await {
            return failure;
        }
        let ours =
            services.objects.values().filter(|it| it.wants_balancer(kubernetes.class.as_ref()));
        let addresses = ours.flat_map(|service| service.ingress.iter().copied()).collect();
        out.send_if_modified(|known| known.replace(addresses) != *known);
    }
}
