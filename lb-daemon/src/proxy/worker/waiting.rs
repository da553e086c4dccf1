//! A worker's clients that wait for a name, a place in a queue or a backend's answer.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lb_core::flow::FlowKey;
use lb_core::limits::MAX_WAITING_CLIENTS;

use super::{BACKEND, ProxyWorker, watch};
use crate::proxy::connection::{Connection, End, Ending};
use crate::proxy::opening::{Context, Opening};
use crate::proxy::service::NameTable;
use crate::proxy::shared::Refusal;

impl ProxyWorker {
    /// `start` is what has been read from the client. It must be in this worker's load.
    pub fn open(&mut self, key: FlowKey, client: End, names: Arc<NameTable>, start: Vec<u8>) {
        let is_full = Arc::strong_count(&self.shared.unnamed) > MAX_WAITING_CLIENTS;
        let opening = Opening::new(&self.shared, names, start, self.now);
        let (number, mut connection) = (opening.number, Connection::new(key, client, self.now));
        connection.opening = Some(opening);
        if is_full {
            // So clients that say nothing cannot keep others out.
            let is_naming = |&index: &usize| {
                self.connections[index].opening.as_ref().is_some_and(|it| it.is_naming())
            };
            if let Some(oldest) = self.opening.values().copied().find(is_naming) {
                self.shared.count(Refusal::TooManyWaiting);
                self.close(oldest, Ending::Refused);
            }
        }
        self.opening.insert(number, self.connections.vacant_key());
        self.insert(connection);
    }

    /// Takes it as far as it can go, and says whether it is there and has its backend.
    pub(super) fn finish_opening(&mut self, index: usize) -> bool {
        let Some(connection) = self.connections.get_mut(index) else { return false };
        let Some(mut opening) = connection.opening.take() else { return true };
        let (shared, buffers, now) = (&*self.shared, &mut self.buffers, self.now);
        let watch = &|socket: BorrowedFd<'_>| watch(&self.epoll, socket, index, BACKEND);
        let was_queued = opening.queue().is_some();
        let outcome = opening.advance(connection, &mut Context { shared, buffers, watch, now });
        match opening.queue() {
            Some(service) if !self.queues.iter().any(|it| Arc::ptr_eq(it, service)) => {
                self.queues.push(service.clone());
                shared.workers()[self.position].has_queued.store(true, Relaxed);
            }
            Some(_) => {}
            None => self.has_made_room |= was_queued,
        }
        if outcome != Ok(true) {
            connection.opening = Some(opening);
            if let Err(ending) = outcome {
                self.close(index, ending);
            }
            return false;
        }
        self.opening.remove(&opening.number);
        connection.last_active = now;
        if let Some((peers, flow)) = shared.peers.get().zip(connection.flow(now)) {
            peers.opened(flow);
        }
        true
    }

    /// Lets the first in each queue go on, for as long as that one is this worker's and finds room.
    pub(super) fn serve_queues(&mut self) {
        for service in self.queues.clone() {
            let (first, mut tried) = (|| service.queue().first().copied(), None);
            while let Some(number) = first().filter(|&it| tried.replace(it) != Some(it))
                && let Some(&index) = self.opening.get(&number)
            {
                self.advance(index);
            }
        }
        self.queues.retain(|service| !service.queue().is_empty());
        self.handle().has_queued.store(!self.queues.is_empty(), Relaxed);
    }
}
