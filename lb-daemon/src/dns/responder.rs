//! What every listener shares: the records, who may have names forwarded, and to where.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use tracing::warn;

use super::forward::Forwarder;
use super::host;
use lb_core::model::Dns;
use lb_proto::dns::packet::{self, Step, Transport};
use lb_proto::dns::zone::Zone;

/// How stale the host's networks and resolvers may be.
const REFRESH: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Responder {
    view: Mutex<Option<View>>,
    pub forwarder: Forwarder,
}

struct View {
    dns: Dns,
    vips: Vec<IpAddr>,
    zone: Zone,
    allow: Vec<IpNet>,
    upstreams: Vec<SocketAddr>,
    read_at: Instant,
}

impl Responder {
    pub fn configure(&self, dns: Option<Dns>, vips: Vec<IpAddr>) {
        let view = dns.map(|dns| {
            let (zone, read_at) = (Zone::new(&dns), Instant::now());
            let mut view = View { dns, vips, zone, allow: vec![], upstreams: vec![], read_at };
            view.refresh();
            if view.upstreams.is_empty() && view.dns.upstreams.is_none() {
                warn!("DNS forwards nothing: the host has no other resolver; set dns.upstreams");
            }
            view
        });
        *self.view.lock().unwrap_or_else(PoisonError::into_inner) = view;
    }

    /// The next step, and the upstreams to take it with.
    pub fn handle(
        &self,
        bytes: &[u8],
        client: IpAddr,
        transport: Transport,
    ) -> (Step, Arc<[SocketAddr]>) {
        let mut view = self.view.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(view) = view.as_mut() else { return (Step::Ignore, Arc::default()) };
        if view.read_at.elapsed() > REFRESH {
            view.refresh();
        }
        let client = client.to_canonical();
        let allowed = view.allow.iter().any(|network| network.contains(&client));
        // An upstream that asks us would only pass its own question back.
        let usable = |upstream: &SocketAddr| upstream.ip() != client || client.is_loopback();
        let upstreams: Arc<[_]> = view.upstreams.iter().copied().filter(usable).collect();
        (packet::handle(&view.zone, bytes, transport, allowed && !upstreams.is_empty()), upstreams)
    }
}

impl View {
    fn refresh(&mut self) {
        self.read_at = Instant::now();
        // Short of descriptors, the last reading is better than none.
        let Ok(networks) = host::addresses() else { return };
        let own: Vec<_> = networks.iter().map(IpNet::addr).chain(self.vips.clone()).collect();
        self.upstreams = self.dns.upstreams.clone().unwrap_or_else(host::resolvers);
        self.upstreams.retain(|upstream| !host::is_ourselves(*upstream, &self.dns.listen, &own));
        let attached = || networks.into_iter().filter(|net| net.prefix_len() > 0).collect();
        self.allow = self.dns.allow.clone().unwrap_or_else(attached);
    }
}
