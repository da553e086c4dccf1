use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::Search::{self, Absent, Found, Incomplete};
use super::find;

/// One record, from a real client. An address as the name sends no SNI.
fn hello(name: &'static str) -> Vec<u8> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, which a test can spare")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let mut client = ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
    let mut bytes = Vec::new();
    client.write_tls(&mut bytes).unwrap();
    bytes
}

fn in_records_of(length: usize, hello: &[u8]) -> Vec<u8> {
    let record = |part: &[u8]| [&hello[..3], &(part.len() as u16).to_be_bytes(), part].concat();
    hello[5..].chunks(length).flat_map(record).collect()
}

/// The verdict, which must come once and stay as the bytes arrive one at a time.
#[track_caller]
fn verdict(bytes: &[u8]) -> Search {
    let mut verdicts: Vec<_> = (0..=bytes.len()).map(|count| find(&bytes[..count])).collect();
    verdicts.dedup();
    assert!(verdicts.len() <= 2, "{verdicts:?}");
    verdicts.pop().unwrap()
}

#[test]
fn hello_gives_its_name_however_it_is_split() {
    for length in [1, 2, 7, 100, 16384] {
        let named = in_records_of(length, &hello("API.Two.lab.test"));
        assert_eq!(verdict(&named), Found("api.two.lab.test".into()));
        assert_eq!(verdict(&in_records_of(length, &hello("198.18.0.100"))), Absent);
    }
}

#[test]
fn hello_of_an_old_client_has_no_extensions() {
    let body = [&[3, 1][..], &[7; 32], &[0, 0, 2, 0, 0x2f, 1, 0]].concat();
    assert_eq!(verdict(&[&[22, 3, 1, 0, 45, 1, 0, 0, 41][..], &body].concat()), Absent);
}

#[test]
fn other_records_end_the_search() {
    let unfinished = &in_records_of(20, &hello("api.lab.test"))[..25];
    assert_eq!(verdict(unfinished), Incomplete);
    assert_eq!(verdict(&[unfinished, &[21, 3, 3, 0, 2, 2, 40]].concat()), Absent);
    assert_eq!(verdict(&[22, 3, 3, 0, 9, 2]), Absent);
    assert_eq!(verdict(&[22, 0]), Absent);
}

#[test]
fn request_gives_its_host_without_case_port_or_final_dot() {
    for (head, name) in [
        ("GET / HTTP/1.1\r\nHost: Web.lab.test\r\n", "web.lab.test"),
        (
            "POST /x HTTP/1.0\nAccept: */*\nhOST:\tweb.lab.test.:8080 \n\nHost: body\n",
            "web.lab.test",
        ),
        ("\r\nGET / HTTP/1.1\r\nX-Host: no\r\nHost: a1\r\nHost: second\r\n\r\n", "a1"),
        ("GET / HTTP/1.1\r\nHost: [2001:db8::1]:80\r\n\r\n", "[2001:db8::1]"),
    ] {
        assert_eq!(verdict(head.as_bytes()), Found(name.into()), "{head:?}");
    }
}

#[test]
fn other_protocols_have_no_name() {
    for start in [
        &b"GET / HTTP/1.0\r\n\r\nHost: body\r\n"[..],
        b"GET / HTTP/1.1\r\nHost:\r\n",
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"PRI * HTTP/2.0\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
    ] {
        assert_eq!(verdict(start), Absent, "{}", start.escape_ascii());
    }
}
