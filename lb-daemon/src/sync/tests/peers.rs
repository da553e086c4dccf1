//! Two nodes over loopback, each with a table in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{at, flow};
use crate::sync::hub::{Hub, Link, Peer};
use crate::sync::subscriber::Subscriber;
use crate::sync::{Flow, FlowKey, FlowStore, Service, publisher};
use lb_core::model::{self, Secret};
use lb_proto::sync::merge::{Holders, Past, adds};
use lb_proto::sync::outbox::{LIMIT, Outbox};

const LOCAL: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const KEY: &str = "at-least-sixteen-characters";
const OURS: bool = false;
const COPY: bool = true;

#[derive(Default)]
struct Table {
    flows: Mutex<BTreeMap<FlowKey, (Flow, bool)>>,
    closed: Mutex<BTreeMap<FlowKey, Flow>>,
    lacks_the_service: AtomicBool,
}

impl FlowStore for Table {
    fn scan(&self, visit: &mut dyn FnMut(Flow, bool)) -> io::Result<()> {
        let flows = self.flows.lock().unwrap().clone();
        flows.into_values().for_each(|(flow, copy)| visit(flow, copy));
        Ok(())
    }

    fn get(&self, key: &FlowKey) -> io::Result<Option<(Flow, bool)>> {
        Ok(self.flows.lock().unwrap().get(key).copied())
    }

    fn ending(&self, key: &FlowKey) -> io::Result<Option<(Flow, bool)>> {
        let closed = self.closed.lock().unwrap().get(key).map(|flow| (*flow, true));
        Ok(closed.or(self.get(key)?.filter(|(flow, copy)| flow.closing && !copy)))
    }

    fn ask_client(&self, _: &FlowKey) {}

    fn upsert(&self, flow: &Flow) -> io::Result<()> {
        if self.lacks_the_service.load(Ordering::Relaxed) {
            return Err(io::ErrorKind::NotFound.into());
        }
        self.flows.lock().unwrap().insert(flow.key, (*flow, COPY));
        Ok(())
    }

    fn remove(&self, key: &FlowKey, even_if_ours: bool) -> io::Result<()> {
        let mut flows = self.flows.lock().unwrap();
        if flows.get(key).is_some_and(|(_, copy)| *copy || even_if_ours) {
            flows.remove(key);
        }
        Ok(())
    }
}

struct Node {
    table: Arc<Table>,
    hub: Arc<Hub>,
    address: SocketAddr,
}

impl Node {
    async fn new(holds_vip: bool, flows: impl IntoIterator<Item = (Flow, bool)>) -> Self {
        let flows = Mutex::new(flows.into_iter().map(|entry| (entry.0.key, entry)).collect());
        let table = Arc::new(Table { flows, ..Table::default() });
        let held =
            watch::channel(holds_vip.then_some(flow(0, 0, 0).key.vip.ip()).into_iter().collect()).1;
        let listener = TcpListener::bind((LOCAL, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let hub = Arc::new(Hub::new(table.clone(), held, u64::from(address.port()).to_be_bytes()));
        hub.lock().peers.insert(LOCAL, Peer::new());
        tokio::spawn(publisher::serve(hub.clone(), listener, Secret::new(KEY)));
        Self { table, hub, address }
    }

    fn follow(&self, other: &Self, key: &str) -> JoinHandle<()> {
        tokio::spawn(Subscriber::run(
            self.hub.clone(),
            other.address,
            Secret::new(key),
            self.ports().is_empty(),
        ))
    }

    fn put(&self, flow: Flow) {
        self.table.flows.lock().unwrap().insert(flow.key, (flow, OURS));
    }

    fn open(&self, flow: Flow) {
        self.put(flow);
        self.hub.opened(flow);
    }

    fn close(&self, port: u16) {
        self.table.remove(&flow(port, 0, 0).key, true).unwrap();
        self.hub.closed(flow(port, 0, 0).key);
    }

    fn get(&self, port: u16) -> Option<(Flow, bool)> {
        self.table.get(&flow(port, 0, 0).key).unwrap()
    }

    fn ports(&self) -> Vec<u16> {
        self.table.flows.lock().unwrap().keys().map(|key| key.client.port()).collect()
    }

    fn link(&self) -> Link {
        self.hub.lock().peers[&LOCAL].link.clone()
    }
}

async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "never saw that {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

async fn join(a: &Node, b: &Node) {
    a.follow(b, KEY);
    b.follow(a, KEY);
    until("both are synced", || a.link() == Link::Synced && b.link() == Link::Synced).await;
}

#[tokio::test]
async fn joining_node_gets_every_flow_and_then_the_changes() {
    let a = Node::new(true, (1..=3000).map(|port| (flow(port, 100, 50), port % 2 == 0))).await;
    let b = Node::new(false, []).await;
    join(&a, &b).await;
    assert_eq!((b.ports().len(), b.get(7)), (3000, Some((flow(7, 100, 50), COPY))));
    a.close(7);
    a.open(flow(4000, 0, 0));
    until("the changes arrive", || b.get(7).is_none() && b.get(4000).is_some()).await;
    assert_eq!((a.ports().len(), a.get(9).unwrap().1), (3000, OURS));
}

#[tokio::test]
async fn flows_that_close_during_a_listing_stay_closed() {
    let a = Node::new(true, (1..=20_000).map(|port| (flow(port, 100, 50), OURS))).await;
    let b = Node::new(false, []).await;
    b.follow(&a, KEY);
    until("the listing has begun", || b.get(1).is_some()).await;
    (19_001..=20_000).for_each(|port| a.close(port));
    until("only open flows remain", || b.link() == Link::Synced && b.ports().len() == 19_000).await;
}

#[tokio::test]
async fn rebooted_master_takes_its_flows_back_and_drops_none() {
    let (rebooted, survivor) =
        (Node::new(true, []).await, Node::new(false, [(flow(1, 900, 800), COPY)]).await);
    join(&rebooted, &survivor).await;
    rebooted.open(flow(2, 0, 0));
    until("later news arrives", || survivor.get(2).is_some()).await;
    assert_eq!((rebooted.ports(), survivor.ports()), (vec![1, 2], vec![1, 2]));
}

#[tokio::test]
async fn returning_node_neither_revives_closed_flows_nor_harms_live_ones() {
    // Under ECMP: 1 moved and closed, 2 moved and lives, 3 is idle, and the stale node gave up 4.
    let stale =
        Node::new(true, [1, 2, 3, 4].map(|port| (Flow { vlan: 9, ..flow(port, 900, 600) }, OURS)))
            .await;
    let live = Node::new(
        true,
        [
            (flow(1, 900, 0), OURS),
            (flow(2, 900, 0), OURS),
            (flow(3, 900, 600), COPY),
            (flow(4, 900, 0), OURS),
        ],
    )
    .await;
    live.close(1);
    stale.table.remove(&flow(4, 0, 0).key, true).unwrap();
    stale.hub.dropped(flow(4, 0, 0).key);
    join(&stale, &live).await;
    until("the stale node has caught up", || {
        stale.get(1).is_none() && stale.get(2) == Some((flow(2, 900, 0), COPY))
    })
    .await;
    assert_eq!(live.ports(), [2, 3, 4]);
    assert_eq!([live.get(2), live.get(4)], [2, 4].map(|port| Some((flow(port, 900, 0), OURS))));
}

#[tokio::test]
async fn flow_whose_packets_come_here_outlives_a_peers_giving_up_but_not_its_close() {
    let flows = |idle| [(flow(1, 900, 5), OURS), (flow(2, 900, idle), OURS)];
    let (a, b) = (Node::new(true, flows(1)).await, Node::new(true, flows(0)).await);
    b.follow(&a, KEY);
    until("it has joined", || b.link() == Link::Synced).await;
    for port in [2, 1] {
        a.table.remove(&flow(port, 0, 0).key, true).unwrap();
        a.hub.dropped(flow(port, 0, 0).key);
    }
    until("only the busy flow remains", || b.ports() == [2]).await;
    a.close(2);
    until("it goes too", || b.ports().is_empty()).await;
}

#[tokio::test]
async fn end_that_only_one_node_saw_reaches_both() {
    let closing = |port, age| Flow { closing: true, ..flow(port, age, 1) };
    // Its daemon was dead when 1 closed and 2 began to. A later connection has taken 3's ports.
    let returned = Node::new(false, [(closing(2, 900), OURS), (closing(3, 900), OURS)]).await;
    returned.table.closed.lock().unwrap().insert(flow(1, 0, 0).key, closing(1, 900));
    let flows = [(flow(1, 900, 1), COPY), (flow(2, 900, 1), COPY), (flow(3, 5, 0), OURS)];
    let survivor = Node::new(true, flows).await;
    join(&returned, &survivor).await;
    until("the survivor knows", || {
        survivor.get(1).is_none() && survivor.get(2).is_some_and(|(flow, _)| flow.closing)
    })
    .await;
    assert_eq!((returned.get(1), survivor.get(3)), (None, Some((flow(3, 5, 0), OURS))));
}

#[tokio::test]
async fn lost_events_are_made_good() {
    let (a, b) = (Node::new(true, [(flow(1, 100, 50), OURS)]).await, Node::new(false, []).await);
    join(&a, &b).await;
    a.table.remove(&flow(1, 0, 0).key, true).unwrap();
    a.put(flow(2, 100, 50));
    a.hub.peer(LOCAL, Peer::relist);
    until("the tables agree", || b.ports() == [2]).await;
}

#[tokio::test]
async fn copies_are_refreshed_while_packets_arrive() {
    let (a, b) = (Node::new(true, [(flow(1, 100, 50), OURS)]).await, Node::new(false, []).await);
    a.hub.lock().refresh_every = Duration::from_millis(200);
    b.follow(&a, KEY);
    until("it has joined", || b.link() == Link::Synced).await;
    a.put(flow(1, 100, 0));
    until("the copy is fresh", || b.get(1) == Some((flow(1, 100, 0), COPY))).await;
}

#[tokio::test]
async fn wrong_key_is_named_and_gets_no_flows() {
    let (a, b) = (Node::new(true, [(flow(1, 1, 1), OURS)]).await, Node::new(false, []).await);
    b.follow(&a, "another-key-of-some-length");
    until("both have counted it", || {
        [&a, &b]
            .iter()
            .all(|node| node.hub.lock().peers[&LOCAL].rejected.contains_key("authentication"))
    })
    .await;
    assert!(matches!(b.link(), Link::Down(reason) if reason.contains("`key`")));
    assert_eq!((b.ports(), a.hub.lock().peers[&LOCAL].sent), (vec![], 0));
}

#[tokio::test]
async fn silent_connections_do_not_keep_a_peer_out() {
    let (a, b) = (Node::new(true, [(flow(1, 1, 1), OURS)]).await, Node::new(false, []).await);
    let mut silent = Vec::new();
    for _ in 0..50 {
        let stranger = TcpSocket::new_v4().unwrap();
        stranger.bind(at("127.0.0.9:0")).unwrap();
        silent.extend([
            stranger.connect(a.address).await.unwrap(),
            TcpStream::connect(a.address).await.unwrap(),
        ]);
    }
    b.follow(&a, KEY);
    until("the peer has joined", || b.ports() == [1]).await;
    assert_eq!(b.hub.lock().peers[&LOCAL].rejected, BTreeMap::new());
}

#[tokio::test]
async fn node_that_lacks_a_service_says_so_and_does_not_cost_its_peer_any_flow() {
    let (a, b) = (Node::new(true, [(flow(1, 100, 50), COPY)]).await, Node::new(true, []).await);
    b.table.lacks_the_service.store(true, Ordering::Relaxed);
    join(&a, &b).await;
    b.open(flow(2, 0, 0));
    until("later news arrives", || a.get(2).is_some()).await;
    assert_eq!(a.ports(), [1, 2]);
    assert_eq!(
        b.hub.lock().peers[&LOCAL].status(LOCAL).unwrap().reason,
        "some of its flows are for a service that this node does not have"
    );
}

#[tokio::test]
async fn own_address_is_no_peer_and_a_busy_port_changes_nothing() {
    let service = Service::start(Arc::new(Table::default()), watch::channel(BTreeSet::new()).1);
    let busy = std::net::TcpListener::bind((LOCAL, 0)).unwrap();
    let settings = model::Sync {
        peers: vec![LOCAL],
        port: busy.local_addr().unwrap().port(),
        key: Secret::new(KEY),
    };
    let error = service.configure(Some(settings.clone())).unwrap_err();
    assert!(error.to_string().starts_with("cannot listen for sync on TCP port"));
    assert!(!*service.ready().borrow());
    drop(busy);
    service.configure(Some(settings)).unwrap();
    until("it is ready", || *service.ready().borrow()).await;
    assert_eq!(service.report(), []);
    service.stop().await;
}

#[test]
fn master_takes_from_a_former_master_only_what_began_while_they_were_apart() {
    let (holders, past) =
        (Holders { we: true, peer: false }, Past::SyncedAgo(Duration::from_secs(60)));
    assert!(adds(&flow(1, 30, 5), OURS, holders, past, None));
    assert!(!adds(&flow(1, 300, 70), OURS, holders, past, None));
}

#[test]
fn outbox_is_bounded_and_asks_for_a_listing_when_it_overflows() {
    let now = Instant::now();
    let mut outbox = Outbox::new(now);
    outbox.attach(now);
    outbox.wants_listing = false;
    (0..3 * LIMIT).for_each(|_| outbox.opened(flow(1, 0, 0), now));
    assert_eq!((outbox.take(usize::MAX).len(), outbox.wants_listing), (2 * LIMIT, true));
}

#[test]
fn absent_peer_is_told_only_of_the_closes_of_flows_that_it_knew() {
    let left = Instant::now();
    let (mut outbox, later) = (Outbox::new(left), left + Duration::from_secs(600));
    for flow in [flow(1, 900, 0), flow(2, 0, 0)] {
        outbox.opened(flow, later);
        outbox.closed(flow.key, later);
    }
    outbox.tidy(later + Duration::from_secs(600));
    outbox.attach(later + Duration::from_secs(600));
    assert!(
        matches!(outbox.take(9)[..], [lb_proto::sync::packet::Record::Closed { key, .. }] if key.client.port() == 1)
    );
}
