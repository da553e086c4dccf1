//! The first bytes of a client of the proxy.

use crate::Target;
use lb_proto::server_name::{Search, find};

pub const CLIENT_HELLO: Target = Target { name: "client-hello", run: first_bytes, seeds: hellos };
pub const HOST: Target = Target { name: "host", run: first_bytes, seeds: requests };

fn hellos() -> Vec<Vec<u8>> {
    let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let name = vector(&vector(&[&[0][..], &vector(b"api.lab.test")].concat()));
    let extensions = vector(&[&[0, 43][..], &vector(&[2, 3, 4]), &[0, 0], &name].concat());
    let body = [&[3, 3][..], &[7; 32], &[1, 9], &vector(&[0x13, 1]), &[1, 0], &extensions].concat();
    let message = [&[1, 0][..], &vector(&body)].concat();
    let record = |part: &[u8]| [&[22, 3, 1][..], &vector(part)].concat();
    [1, 9, 999].map(|length| message.chunks(length).flat_map(record).collect()).into()
}

fn requests() -> Vec<Vec<u8>> {
    crate::texts(&[
        "GET / HTTP/1.1\r\nHost: web.lab.test:8080\r\n\r\n",
        "POST /a?b HTTP/1.0\nAccept: */*\nhost:[2001:db8::1]\n\nbody",
    ])
}

/// A verdict must not depend on where the segments end.
fn first_bytes(bytes: &[u8]) -> bool {
    let whole = find(bytes);
    for count in (0..bytes.len()).step_by(1 + bytes.len() / 64) {
        let early = find(&bytes[..count]);
        assert!(early == Search::Incomplete || early == whole, "{early:?}, and then {whole:?}");
    }
    matches!(whole, Search::Found(_))
}
