//! Prepare and commit, and the repair of the admin socket.

use std::os::unix::net::{UnixListener, UnixStream};

use socket2::{Domain, Socket, Type};

use super::*;

fn listen_on(address: &str, port: u16) -> String {
    format!("http: {{listen: '{address}:{port}'}}")
}

fn accepts(address: &str, port: u16) -> bool {
    TcpStream::connect((address, port)).is_ok()
}

fn status_over(socket: &Path) -> String {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(b"GET /api/v1/status HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()[9..12].into()
}

#[test]
fn listener_moves_on_reload_and_stays_as_it_was_on_failure() {
    let mut admin = TestServer::new("admin_from: 127.0.0.1");
    let taken = TcpListener::bind(("127.0.0.2", admin.port)).unwrap();
    let moved = listen_on("127.0.0.2", admin.port);
    assert!(
        format!("{:#}", admin.configure(&moved).unwrap_err()).contains("Address already in use")
    );
    assert_eq!(admin.status_of("POST /api/v1/reload", &[]), 200);
    drop(taken);
    admin.configure(&moved).unwrap();
    assert!(accepts("127.0.0.2", admin.port));
    assert!(!accepts("127.0.0.1", admin.port));
}

#[test]
fn prepared_change_that_is_dropped_leaves_no_trace() {
    let admin = TestServer::new("admin_from: 127.0.0.1");
    for address in ["127.0.0.2", "0.0.0.0"] {
        let prepared = admin.prepare(&listen_on(address, admin.port)).unwrap();
        assert_eq!(admin.status_of("POST /api/v1/reload", &[]), 200, "{address}");
        drop(prepared);
        assert_eq!(admin.status_of("POST /api/v1/reload", &[]), 200, "{address}");
        TcpListener::bind(("127.0.0.2", admin.port)).unwrap();
    }
}

#[test]
fn listener_moves_between_a_wildcard_and_a_specific_address() {
    let mut admin = TestServer::new("");
    let moves = [
        ("0.0.0.0", true),
        ("127.0.0.1", false),
        ("[::]", true),
        ("0.0.0.0", true),
        ("[::]", true),
        ("127.0.0.1", false),
    ];
    for (address, is_wildcard) in moves {
        admin.configure(&listen_on(address, admin.port)).unwrap();
        assert_eq!(admin.status_of("GET /healthz", &[]), 200, "{address}");
        assert_eq!(accepts("127.0.0.2", admin.port), is_wildcard, "{address}");
    }
}

#[test]
fn wildcard_is_refused_while_another_program_listens_on_the_port() {
    let admin = TestServer::new("");
    // As HAProxy does, it offers to share the port.
    let other = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    other.set_reuse_port(true).unwrap();
    other.bind(&SocketAddr::from(([127, 0, 0, 2], admin.port)).into()).unwrap();
    other.listen(1).unwrap();
    for address in ["0.0.0.0", "[::]"] {
        let error = admin.prepare(&listen_on(address, admin.port)).err().unwrap();
        assert!(format!("{error:#}").contains("Address already in use"), "{error:#}");
    }
    assert_eq!(admin.status_of("GET /healthz", &[]), 200);
}

#[test]
fn port_taken_between_prepare_and_commit_is_bound_once_it_is_free() {
    let mut admin = TestServer::new("");
    let prepared = admin.prepare(&listen_on("0.0.0.0", admin.port)).unwrap();
    let taken = TcpListener::bind(("127.0.0.2", admin.port)).unwrap();
    admin.server.commit(prepared);
    assert!(admin.server.failures[0].contains("Address already in use"));
    drop(taken);
    admin.server.repair();
    assert_eq!(admin.status_of("GET /healthz", &[]), 200);
}

#[test]
fn removed_socket_comes_back_with_its_directory() {
    let mut admin = TestServer::new("");
    let socket = admin.server.socket_path.clone();
    std::fs::remove_dir_all(socket.parent().unwrap()).unwrap();
    admin.server.repair();
    assert_eq!(status_over(&socket), "200");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    drop(admin.server);
    assert!(!socket.exists());
}

#[test]
fn socket_of_another_program_at_our_path_is_left_alone() {
    let mut admin = TestServer::new("");
    let socket = admin.server.socket_path.clone();
    std::fs::remove_file(&socket).unwrap();
    let _other = UnixListener::bind(&socket).unwrap();
    admin.server.repair();
    assert!(admin.server.failures[0].contains("another daemon is running"));
    drop(admin.server);
    assert!(socket.exists());
}
