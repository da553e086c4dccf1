//! The DNS server: the cluster's own names, and forwarding for the clients that may have it.

mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod listen;
mod responder;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use listen::{Listener, Sockets};
use responder::Responder;
use tokio::sync::Mutex;

use crate::runtime::worker::Worker;
use lb_core::model::{Config, Dns};

/// Serves until it is dropped.
pub struct Server {
    worker: Worker,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    listeners: Vec<Listener>,
    responder: Arc<Responder>,
}

impl Server {
    /// Starts its thread. It listens nowhere until it is configured.
    pub fn start() -> anyhow::Result<Self> {
        let worker = Worker::try_start("dns").context("cannot start the DNS server")?;
        Ok(Self { worker, state: Arc::default() })
    }

    /// Binds, keeps or drops listeners, and replaces the records. On failure nothing changes.
    pub async fn configure(&self, config: &Config) -> anyhow::Result<()> {
        let (state, dns, vips) = (self.state.clone(), config.dns.clone(), config.vips());
        let change = async move {
            let mut state = state.lock().await;
            state.listen_on(dns.as_ref().map_or(&[], |dns| &dns.listen)).await?;
            state.responder.configure(dns, vips);
            Ok(())
        };
        self.worker.runtime.spawn(change).await.context("the DNS server has stopped")?
    }
}

impl State {
    async fn listen_on(&mut self, wanted: &[SocketAddr]) -> anyhow::Result<()> {
        let held: Vec<_> = self.listeners.iter().map(|listener| listener.address).collect();
        let clashes = |address, others: &[SocketAddr]| {
            others.iter().any(|other| Dns::overlap(address, *other))
        };
        let new = wanted.iter().copied().filter(|address| !held.contains(address));
        let (blocked, free): (Vec<_>, Vec<_>) = new.partition(|address| clashes(*address, &held));
        let mut bound = bind_all(&free)?;

        // A wildcard and one of its addresses cannot be bound at once, so the old one goes first.
        let displaced = self.close(|address| clashes(address, &blocked)).await;
        match bind_all(&blocked) {
            Ok(more) => bound.extend(more),
            Err(error) => {
                self.serve(bind_all(&displaced).with_context(|| format!("{error:#}"))?);
                return Err(error);
            }
        }
        self.close(|address| !wanted.contains(&address)).await;
        self.serve(bound);
        Ok(())
    }

    fn serve(&mut self, bound: Vec<Sockets>) {
        self.listeners.extend(bound.into_iter().map(|sockets| sockets.serve(&self.responder)));
    }

    async fn close(&mut self, chosen: impl Fn(SocketAddr) -> bool) -> Vec<SocketAddr> {
        let going: Vec<_> = self.listeners.extract_if(.., |each| chosen(each.address)).collect();
        let addresses = going.iter().map(|listener| listener.address).collect();
        for listener in going {
            listener.close().await;
        }
        addresses
    }
}

fn bind_all(addresses: &[SocketAddr]) -> anyhow::Result<Vec<Sockets>> {
    let bind = |address: &SocketAddr| {
        Sockets::bind(*address).map_err(|error| {
            let help = match error.kind() {
                std::io::ErrorKind::AddrInUse => {
                    "; `ss -lnptu` shows what holds the port: stop it, or list single addresses in dns.listen"
                }
                std::io::ErrorKind::PermissionDenied => "; this needs CAP_NET_BIND_SERVICE",
                _ => "",
            };
            anyhow::anyhow!("cannot serve DNS on {address}: {error}{help}")
        })
    };
    addresses.iter().map(bind).collect()
}
