//! Who is let in, and the limits on what they send.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;
use lb_core::limits::MAX_REQUEST_BYTES;

const DRAIN: &str = "POST /api/v1/services/api/backends/a/drain";
const STATUS: &str = "GET /api/v1/status";

#[test]
fn changes_need_the_token_or_a_listed_client() {
    let closed = TestServer::new("");
    assert_eq!(
        [closed.status_of(DRAIN, &["Authorization: Bearer "]), closed.status_of(STATUS, &[])],
        [403, 200]
    );
    let admin = TestServer::new("token: right, admin_from: 127.0.0.9");
    for header in [
        "A: b",
        "Authorization: Bearer wrong",
        "Authorization: Basic right",
        "X-Forwarded-For: 127.0.0.9",
    ] {
        assert_eq!(admin.status_of(DRAIN, &[header]), 401, "{header}");
    }
    assert!(closed.changes.try_recv().is_err() && admin.changes.try_recv().is_err());
    assert_eq!(admin.status_of(DRAIN, &["Authorization: bearer right"]), 200);
    assert_eq!(TestServer::new("admin_from: 127.0.0.0/8").status_of(DRAIN, &[]), 200);
}

#[test]
fn other_sites_pages_can_neither_change_nor_read() {
    let admin = TestServer::new("admin_from: 127.0.0.1");
    let foreign = [
        "Origin: http://other.test",
        "Origin: null",
        "Origin: http://127.0.0.1:1",
        "Sec-Fetch-Site: same-site",
    ];
    for header in foreign {
        assert_eq!(
            [admin.status_of(DRAIN, &[header]), admin.status_of(STATUS, &[header])],
            [403; 2],
            "{header}"
        );
    }
    let link = ["Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document"];
    assert_eq!([admin.status_of("GET /stats", &link), admin.status_of(DRAIN, &link)], [200, 403]);
    assert_eq!(admin.status_of(&DRAIN.replace("POST", "GET"), &[]), 405);
    assert!(admin.changes.try_recv().is_err());

    let (status, response) =
        admin.send(DRAIN, &[&format!("Origin: http://127.0.0.1:{}", admin.port)], "");
    assert_eq!(status, 200);
    assert!(
        response.contains("frame-ancestors 'none'") && !response.contains("access-control-allow")
    );
}

#[test]
fn name_that_an_outsider_could_point_here_is_refused() {
    let admin = TestServer::new("token: right, admin_from: 127.0.0.1, hosts: LB.lab.test");
    for path in [STATUS, DRAIN, "GET /metrics", "GET /stats;csv"] {
        assert_eq!(
            admin.status_of(path, &["Host: rebound.test", "Origin: http://rebound.test"]),
            403,
            "{path}"
        );
    }
    for host in ["lb.lab.test:8404", "localhost", "lb1:8404", "[2001:db8::2]:8404"] {
        assert_eq!(admin.status_of(STATUS, &[&format!("Host: {host}")]), 200, "{host}");
    }
    assert_eq!(admin.status_of(STATUS, &["Host: any.test", "Authorization: Bearer right"]), 200);
    assert_eq!(admin.status_of("GET /healthz", &["Host: any.test"]), 200);
}

#[test]
fn oversize_requests_are_refused() {
    let admin = TestServer::new("admin_from: 127.0.0.1");
    let head = |size| admin.status_of(STATUS, &[&format!("A: {}", "x".repeat(size))]);
    let body = |size| admin.send("PUT /api/v1/services/api/backends/a", &[], &" ".repeat(size)).0;
    assert_eq!([MAX_REQUEST_BYTES - 100, MAX_REQUEST_BYTES].map(head), [200, 431]);
    assert_eq!([MAX_REQUEST_BYTES, MAX_REQUEST_BYTES + 1].map(body), [200, 413]);
}

#[test]
fn idle_connections_lock_no_one_out_and_are_closed() {
    let admin = TestServer::new("");
    let mut idle: Vec<_> =
        (0..200).map(|_| TcpStream::connect(("127.0.0.1", admin.port)).unwrap()).collect();
    assert_eq!(admin.status_of("GET /healthz", &[]), 200);
    let newest = idle.last_mut().unwrap();
    newest.set_read_timeout(Some(6 * input::READ_TIMEOUT)).unwrap();
    assert!(newest.read_to_end(&mut Vec::new()).is_ok());
}

#[test]
fn any_path_gets_an_answer_and_changes_nothing_without_permission() {
    let admin = TestServer::new("");
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let lines = "(GET|PUT|POST|PATCH|DELETE) /(api/v1/(services/api/backends/|trace\\?client=|flows\\?)?)?(%[0-9a-fz]{0,2}|[a/.;&=:1]|/drain){0,8}";
    let outcome = TestRunner::new(config).run(&lines, |line| {
        prop_assert!(admin.status_of(&line, &[]) < 500 && admin.changes.try_recv().is_err());
        Ok(())
    });
    outcome.unwrap();
}
