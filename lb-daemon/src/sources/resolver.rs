//! Keeps backends' host names resolved, through the host's own resolver.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::runtime::worker::Worker;
use lb_config::values;

const REFRESH: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub struct Resolution {
    pub name: String,
    /// In ascending order, and never empty.
    pub result: Result<Vec<IpAddr>, String>,
}

type Lookup = Arc<dyn Fn(&str) -> std::io::Result<Vec<IpAddr>> + Send + Sync>;

pub struct Resolver {
    worker: Worker,
    tasks: HashMap<String, AbortHandle>,
    resolutions: mpsc::UnboundedSender<Resolution>,
    lookup: Lookup,
    refresh: Duration,
}

impl Resolver {
    pub fn start() -> (Self, mpsc::UnboundedReceiver<Resolution>) {
        Self::with(
            Arc::new(|name| Ok((name, 0).to_socket_addrs()?.map(|found| found.ip()).collect())),
            REFRESH,
        )
    }

    fn with(lookup: Lookup, refresh: Duration) -> (Self, mpsc::UnboundedReceiver<Resolution>) {
        let (resolutions, receiver) = mpsc::unbounded_channel();
        (
            Self {
                worker: Worker::start("resolver"),
                tasks: HashMap::new(),
                resolutions,
                lookup,
                refresh,
            },
            receiver,
        )
    }

    /// A name's first result is always sent; after that, only changes.
    pub fn watch(&mut self, name: String) {
        let (lookup, resolutions) = (self.lookup.clone(), self.resolutions.clone());
        let task = follow(name.clone(), lookup, self.refresh, resolutions);
        self.tasks.insert(name, self.worker.runtime.spawn(task).abort_handle());
    }

    pub fn forget(&mut self, name: &str) {
        self.tasks.remove(name).inspect(AbortHandle::abort);
    }
}

async fn follow(
    name: String,
    lookup: Lookup,
    refresh: Duration,
    resolutions: mpsc::UnboundedSender<Resolution>,
) {
    let mut last = None;
    loop {
        let (asked, lookup) = (name.clone(), lookup.clone());
        // Each look-up blocks a thread of its own, so a slow name delays no other.
        if let Ok(result) =
            tokio::task::spawn_blocking(move || usable(&asked, lookup(&asked))).await
            && last.replace(result.clone()).as_ref() != Some(&result)
            && resolutions.send(Resolution { name: name.clone(), result }).is_err()
        {
            return;
        }
        tokio::time::sleep(refresh).await;
    }
}

fn usable(name: &str, answer: std::io::Result<Vec<IpAddr>>) -> Result<Vec<IpAddr>, String> {
    let found = answer.map_err(|error| {
        let error = error.to_string();
        format!(
            "{name} does not resolve: {}",
            error.trim_start_matches("failed to lookup address information: ")
        )
    })?;
    let routable =
        |address: &IpAddr| address.is_loopback() || values::routable(&address.to_string()).is_ok();
    let addresses: BTreeSet<_> = found.iter().map(IpAddr::to_canonical).filter(routable).collect();
    match found.first() {
        _ if !addresses.is_empty() => Ok(addresses.into_iter().collect()),
        Some(address) => Err(format!("{name} resolves to {address}, which cannot be a backend")),
        None => Err(format!("{name} has no address")),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    fn addresses(texts: &[&str]) -> Vec<IpAddr> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    async fn next(receiver: &mut mpsc::UnboundedReceiver<Resolution>) -> Resolution {
        tokio::time::timeout(Duration::from_secs(20), receiver.recv()).await.unwrap().unwrap()
    }

    #[tokio::test]
    async fn only_changes_are_sent_and_order_is_no_change() {
        let answers = [
            vec!["198.18.0.2", "198.18.0.1"],
            vec!["198.18.0.1", "198.18.0.2"],
            vec!["198.18.0.3"],
        ];
        let answers = Mutex::new(answers.into_iter());
        let lookup = move |_: &str| {
            let answer = answers.lock().unwrap().next();
            answer.map(|answer| addresses(&answer)).ok_or(std::io::Error::other("no such name"))
        };
        let (mut resolver, mut receiver) =
            Resolver::with(Arc::new(lookup), Duration::from_millis(1));
        resolver.watch("node".into());
        assert_eq!(next(&mut receiver).await.result, Ok(addresses(&["198.18.0.1", "198.18.0.2"])));
        assert_eq!(next(&mut receiver).await.result, Ok(addresses(&["198.18.0.3"])));
        assert_eq!(
            next(&mut receiver).await.result,
            Err("node does not resolve: no such name".into())
        );
    }

    #[tokio::test]
    async fn stuck_name_delays_no_other() {
        let (_release, stuck) = std::sync::mpsc::channel::<()>();
        let stuck = Mutex::new(stuck);
        let lookup = move |name: &str| {
            if name == "a-stuck" {
                let _ = stuck.lock().unwrap().recv();
            }
            Ok(addresses(&["198.18.0.1"]))
        };
        let (mut resolver, mut receiver) = Resolver::with(Arc::new(lookup), REFRESH);
        resolver.watch("a-stuck".into());
        resolver.watch("b-quick".into());
        assert_eq!(next(&mut receiver).await.name, "b-quick");
    }

    #[tokio::test]
    async fn hosts_file_is_read() {
        let (mut resolver, mut receiver) = Resolver::start();
        resolver.watch("localhost".into());
        assert!(next(&mut receiver).await.result.unwrap().contains(&[127, 0, 0, 1].into()));
    }
}
