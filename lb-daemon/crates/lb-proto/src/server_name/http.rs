//! The Host of an HTTP/1 request (RFC 9112, section 3.2).

use httparse::{EMPTY_HEADER, Request, Status};

use super::Search;

/// As HAProxy's `tune.http.maxhdr`.
const MAX_HEADERS: usize = 101;

pub fn find(start: &[u8]) -> Search {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    // Whatever its outcome, it has filled in the headers so far.
    let outcome = Request::new(&mut headers).parse(start);
    match headers.iter().find(|header| header.name.eq_ignore_ascii_case("host")) {
        Some(host) => Search::of_name(without_port(host.value)),
        None if outcome == Ok(Status::Partial) => Search::Incomplete,
        None => Search::Absent,
    }
}

fn without_port(host: &[u8]) -> &[u8] {
    match host.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(last) if host[last] == b':' => &host[..last],
        _ => host,
    }
}
