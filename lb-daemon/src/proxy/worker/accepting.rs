//! A worker's listening ports, and which worker gets a new client.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lb_core::flow::FlowKey;
use lb_core::limits::MAX_WAITING_CLIENTS;
use lb_core::model::Protocol;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use socket2::Socket;

use super::{LISTENER, ProxyWorker};
use crate::proxy::connection::End;
use crate::proxy::service::NameTable;
use crate::proxy::shared::Refusal;

pub struct Port {
    pub address: SocketAddr,
    pub socket: Arc<Socket>,
    pub names: Arc<NameTable>,
}

impl ProxyWorker {
    /// Takes in the clients that wait at any port but these, since its close would reset them.
    pub fn accept_backlog_outside(&mut self, ports: &[Port]) {
        for (index, port) in self.ports.clone().iter().enumerate() {
            if ports.binary_search_by_key(&port.address, |it| it.address).is_err() {
                self.accept(index, MAX_WAITING_CLIENTS);
            }
        }
    }

    pub fn set_ports(&mut self, ports: Arc<[Port]>) {
        for port in self.ports.iter() {
            let _ = self.epoll.delete(&*port.socket);
        }
        self.ports = ports;
        for (index, port) in self.ports.iter().enumerate() {
            let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLEXCLUSIVE;
            let event = EpollEvent::new(flags, (index as u64) << 2 | LISTENER);
            if let Err(error) = self.epoll.add(&*port.socket, event) {
                tracing::error!("a thread of the proxy cannot serve {}: {error}", port.address);
            }
        }
    }

    pub(super) fn accept(&mut self, index: usize, most: usize) {
        let ports = self.ports.clone();
        let Some(port) = ports.get(index) else { return };
        for _ in 0..most {
            let (socket, client) =
                match port.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                    Ok(accepted) => accepted,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                    // Out of descriptors or memory, most likely, and the event would come again at once.
                    Err(_) => return std::thread::sleep(Duration::from_millis(1)),
                };
            let Some(client) = client.as_socket() else { continue };
            let key = FlowKey { protocol: Protocol::Tcp, client, vip: port.address };
            self.assign(key, End::new(socket, Vec::new()), port.names.clone());
        }
    }

    /// The kernel wakes the same thread for most clients, so that one passes some on.
    fn assign(&mut self, key: FlowKey, client: End, names: Arc<NameTable>) {
        if self.shared.load() >= self.shared.capacity.load(Relaxed) {
            self.shared.count(Refusal::ProxyFull);
            return client.abort();
        }
        let own = self.handle().load.load(Relaxed);
        let loads = self.shared.workers().iter().map(|worker| (worker.load.load(Relaxed), worker));
        match loads.min_by_key(|&(load, _)| load).filter(|(load, _)| own > load + load / 4) {
            Some((_, other)) => {
                other.hand_over(move |worker| worker.open(key, client, names, Vec::new()));
            }
            None => {
                self.handle().load.fetch_add(1, Relaxed);
                self.open(key, client, names, Vec::new());
            }
        }
    }
}
