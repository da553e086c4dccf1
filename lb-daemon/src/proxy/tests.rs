use std::fs::File;
use std::io::{ErrorKind, Read, Seek, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lb_core::backends::Destination;
use lb_core::flow::FlowKey;
use lb_core::model::{Balance, Forward, Protocol, SendProxy};

use super::backend::ProxyBackend;
use super::balance::{Member, ProxyPool};
use super::handover::{Handover, send_descriptors};

fn pool(balance: Balance, weights: &[u16]) -> ProxyPool {
    let member = |(number, &weight)| {
        let (forward, address) = (Forward::Proxy, [198, 18, 0, number].into());
        let to = Destination { forward, address, port: None, send_proxy: None };
        Member { backend: Arc::new(ProxyBackend::new(to)), weight, maxconn: u32::MAX }
    };
    ProxyPool::new(balance, (11..).zip(weights).map(member).collect())
}

/// The position of the backend of each of so many clients.
fn choices(pool: &ProxyPool, clients: u32) -> Vec<usize> {
    let choose = |number: u32| {
        let client = ((0xc613_0000 + number).to_be_bytes(), 4000).into();
        let key = FlowKey { protocol: Protocol::Tcp, client, vip: ([198, 18, 0, 100], 80).into() };
        let chosen = pool.choose(&key, number.into(), &[]).unwrap();
        pool.members.iter().position(|member| std::ptr::eq(member, chosen)).unwrap()
    };
    (0..clients).map(choose).collect()
}

#[test]
fn hashes_follow_the_weights_and_a_lost_backend_moves_no_other_client() {
    for balance in [Balance::Hash, Balance::Source] {
        let before = choices(&pool(balance, &[100, 300, 100]), 20_000);
        for (position, due) in [4000, 12_000, 4000].into_iter().enumerate() {
            let got = before.iter().filter(|&&it| it == position).count();
            assert!(got.abs_diff(due) < 300, "{balance} gave {got}, not {due}");
        }
        let after = choices(&pool(balance, &[100, 300]), 20_000);
        assert!(before.into_iter().zip(after).all(|(old, new)| old == new || old == 2));
    }
}

#[test]
fn every_release_gives_a_client_the_same_backend() {
    assert_eq!(
        choices(&pool(Balance::Source, &[100, 200, 100]), 12),
        [1, 1, 1, 0, 1, 1, 2, 2, 2, 2, 1, 1]
    );
    assert_eq!(
        choices(&pool(Balance::Hash, &[100, 200, 100]), 12),
        [1, 2, 0, 2, 0, 1, 1, 1, 1, 1, 1, 0]
    );
}

const VERSION_1: &str = concat!(
    r#"{"version":1,"listeners":["198.18.0.100:443"],"backends":[{"address":"127.0.0.1","port":8443,"#,
    r#""send_proxy":"v2","settings":{"service":"two","service_hash":9,"name":"local","is_up":true,"#,
    r#""idle_timeout":{"secs":60,"nanos":0},"log_connections":true,"kill_connections":false},"#,
    r#""connections":7,"redispatches":1,"bytes":[10,20]}],"connections":[{"client":"198.18.1.20:4000","#,
    r#""vip":"198.18.0.100:443","backend":0,"age":{"secs":5,"nanos":0},"idle":{"secs":1,"nanos":0},"#,
    r#""unsent_bytes":[2,4]}]}"#,
    "\nupdown"
);

/// A bundle with these contents, and the far ends of its one connection.
fn bundle(contents: &str) -> (OwnedFd, [TcpStream; 2]) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents.as_bytes()).and_then(|()| file.rewind()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let far = [(); 2].map(|()| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let near = [(); 2].map(|()| listener.accept().unwrap().0);
    let descriptors: [BorrowedFd<'_>; 4] =
        [file.as_fd(), listener.as_fd(), near[0].as_fd(), near[1].as_fd()];
    let (sender, bundle) = UnixDatagram::pair().unwrap();
    send_descriptors(sender.as_fd(), &descriptors).unwrap();
    (bundle.into(), far)
}

#[test]
fn bundle_of_version_1_opens_whole_and_resets_its_connections_if_nobody_takes_it() {
    let ((bundle, mut far), now) = (bundle(VERSION_1), Instant::now());
    let handover = Handover::unpack(bundle, now).unwrap();
    let (connection, unsent) = &handover.connections[0];
    let (_, place) = connection.backend.as_ref().unwrap();
    assert_eq!(*unsent, [b"up".to_vec(), b"down".to_vec()]);
    assert_eq!((place.open(), place.destination.send_proxy), (1, Some(SendProxy::V2)));
    assert_eq!(now - connection.began, Duration::from_secs(5));

    let again = handover.pack(now).unwrap();
    let descriptors = lb_kernel::receive_descriptors(again.as_fd()).unwrap();
    let contents = File::from(descriptors[0].try_clone().unwrap());
    assert_eq!(std::io::read_to_string(contents).unwrap(), VERSION_1);
    drop((handover, descriptors));
    for end in &mut far {
        assert_eq!(end.read(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset));
    }
}

#[test]
fn bundle_that_cannot_be_read_names_the_cause() {
    for (contents, cause) in [
        (r#"{"version":2}"#.into(), "version 2"),
        (VERSION_1.replace("updown", "up"), "cut short"),
        (VERSION_1.replace(r#""backend":0"#, r#""backend":1"#), "missing"),
    ] {
        let error = Handover::unpack(bundle(&contents).0, Instant::now()).err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
