//! The server on loopback, against upstreams of its own.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};

use super::{Server, host};
use lb_core::model::Config;

const RECORDS: &str = "{api: 198.18.0.11, '*.apps': 198.18.0.101, x.y.apps: 198.18.0.102, \
    Node: [198.18.0.11, '2001:db8::11'], a.rack: 198.18.0.12}";

fn configuration(listen: &str, keys: &str) -> Config {
    let text =
        format!("dns: {{listen: [{listen}], domain: Lab.Test., records: {RECORDS}, {keys}}}");
    lb_config::parse(&text, "test").unwrap().config
}

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let mut query = Message::new(77, MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind)).to_vec().unwrap()
}

fn summary(bytes: &[u8]) -> String {
    let reply = Message::from_vec(bytes).unwrap();
    let data: Vec<_> = reply.answers.iter().map(|record| record.data.to_string()).collect();
    match reply.metadata.response_code {
        ResponseCode::NoError => data.join(" "),
        code => format!("{code:?}"),
    }
}

#[test]
fn host_resolvers_are_read_less_ourselves() {
    let found = lb_proto::dns::resolv_conf::nameservers(
        "# x\nsearch a\nnameserver 198.18.0.2 ; us\nnameserver\t2001:db8::53\nnameserver x\n",
    );
    assert_eq!(
        found,
        ["198.18.0.2:53", "[2001:db8::53]:53"].map(|text| text.parse::<SocketAddr>().unwrap())
    );
    let (wildcard, own) = (["[::]:53".parse().unwrap()], [found[0].ip()]);
    assert!(
        host::is_ourselves(found[0], &wildcard, &own)
            && !host::is_ourselves(found[1], &wildcard, &own)
    );
}

#[test]
fn faults_in_the_section_are_refused_by_name() {
    let cases = [
        ("listen: 198.18.0.2, records: {api.a.test: 198.18.0.1}", "write \"api\""),
        ("listen: 198.18.0.2, records: {'a.*': 198.18.0.1}", "not a DNS name"),
        ("listen: 198.18.0.2, records: {a: 198.18.0.1, A: 198.18.0.2}", "given twice"),
        ("listen: 198.18.0.2, records: {a: }", "no address"),
        ("listen: 198.18.0.2, upstreams: 198.18.0.2", "is this server"),
        ("listen: [0.0.0.0, 198.18.0.2]", "overlap"),
    ];
    for (keys, part) in cases {
        let errors =
            lb_config::parse(&format!("dns: {{domain: a.test, {keys}}}"), "test").unwrap_err();
        assert!(errors.to_string().contains(part), "{errors}");
    }
}

/// Answers every query with `code`, or never.
fn upstream(code: Option<ResponseCode>) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let Some(code) = code else { continue };
            let mut reply = Message::from_vec(&buffer[..length]).unwrap().into_response();
            reply.metadata.response_code = code;
            let data = RData::A(std::net::Ipv4Addr::new(198, 19, 0, 1).into());
            reply.add_answer(Record::from_rdata(reply.queries[0].name.clone(), 5, data));
            socket.send_to(&reply.to_vec().unwrap(), from).unwrap();
        }
    });
    address
}

/// A connected socket takes an answer only from the address that it asked.
fn ask(server: &str, name: &str) -> std::io::Result<String> {
    let (socket, mut buffer) = (UdpSocket::bind("127.0.0.1:0")?, [0; 512]);
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    socket.connect(server)?;
    socket.send(&query(name, RecordType::A))?;
    let length = socket.recv(&mut buffer)?;
    assert_eq!(buffer[..2], [0, 77]);
    Ok(summary(&buffer[..length]))
}

fn free_address(host: &str) -> String {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

#[tokio::test]
async fn forwarding_passes_over_silent_and_failing_upstreams() {
    let (server, address) = (Server::start().unwrap(), free_address("127.0.0.56"));
    let [silent, failing, good] =
        [None, Some(ResponseCode::Refused), Some(ResponseCode::NoError)].map(upstream);
    let cases = [
        (format!("upstreams: ['{silent}', '{failing}', '{good}']"), "198.19.0.1"),
        (format!("upstreams: ['{failing}']"), "ServFail"),
        (format!("upstreams: ['{good}'], allow: 198.18.0.0/24"), "Refused"),
        ("upstreams: []".into(), "Refused"),
    ];
    for (keys, answer) in cases {
        server.configure(&configuration(&format!("'{address}'"), &keys)).await.unwrap();
        assert_eq!(ask(&address, "a.test.").unwrap(), answer, "{keys}");
    }
}

#[tokio::test]
async fn failed_change_leaves_the_old_listener_and_a_good_one_moves_it() {
    let server = Server::start().unwrap();
    let (old, new) = (free_address("127.0.0.57"), free_address("127.0.0.55"));
    let on = |address: &str| configuration(&format!("'{address}'"), "upstreams: []");
    server.configure(&on(&old)).await.unwrap();
    let holder = TcpListener::bind(&new).unwrap();
    let error = server.configure(&on(&new)).await.unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot serve DNS on {new}")), "{error}");
    assert_eq!(ask(&old, "api.lab.test.").unwrap(), "198.18.0.11");
    drop(holder);
    server.configure(&on(&new)).await.unwrap();
    assert_eq!(ask(&new, "api.lab.test.").unwrap(), "198.18.0.11");
    assert!(ask(&old, "api.lab.test.").is_err());
}
