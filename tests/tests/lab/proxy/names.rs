//! Several clusters on one address.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use lb_tests::{Connection, Opening, Site};

use super::{PROXY, assert_reset};

/// On ports 80 and 443, `b1` and `b2` are two clusters, and `b3` takes the rest.
pub fn clusters(site: &Site, last: &str) -> String {
    let service = |name, backend: usize, keys| {
        let address = site.backends[backend].host.v4();
        [80, 443]
            .map(|port| format!("name: {name}-{port}, port: {port}, backends: [{address}], {keys}"))
    };
    let services = [
        service("one", 0, "server_names: [api.lab.test, '*.apps.lab.test']"),
        service("two", 1, "server_names: [exact.apps.lab.test, '*.two.apps.lab.test']"),
        service("rest", 2, last),
    ];
    PROXY.services(site, &services.as_flattened().iter().map(String::as_str).collect::<Vec<_>>())
}

pub fn request_for(name: &str) -> Vec<u8> {
    format!("GET / HTTP/1.1\r\nHost: {name}\r\n\r\n").into_bytes()
}

pub fn send(site: &Site, port: u16, start: &[u8]) -> Connection {
    let connection = site.client.connect(PROXY.at(port)).unwrap();
    connection.socket().write_all(start).unwrap();
    connection
}

#[test]
fn curl_and_openssl_reach_the_right_cluster_by_name() {
    let site = Site::new();
    let daemon = site.start(&format!("xdp: native\n{}", clusters(&site, "")));
    let vip = PROXY.web().ip();
    for (name, backend) in [
        ("api.lab.test", "b1"),
        ("API.Lab.test.", "b1"),
        ("a.b.c.apps.lab.test", "b1"),
        ("two.apps.lab.test", "b1"),
        ("exact.apps.lab.test", "b2"),
        ("console.two.apps.lab.test", "b2"),
        ("apps.lab.test", "b3"),
        ("xapi.lab.test", "b3"),
    ] {
        for scheme in ["http", "https"] {
            let answer = site
                .client
                .run(&format!("curl -sSk --noproxy * --connect-to ::{vip}: {scheme}://{name}/"));
            assert!(answer.starts_with(backend), "{scheme}://{name} got {answer}");
        }
        let trace =
            daemon.document(&format!("trace {} {vip}:443 --server-name {name}", site.client.v4()));
        assert_eq!(trace["backend_address"], format!("198.18.0.1{}:443", &backend[1..]));
    }
    let request = site.client.write("request", "GET / HTTP/1.0\r\n\r\n");
    for (arguments, backend) in [
        ("-servername exact.apps.lab.test", "b2 "),
        // The hello then spans several records.
        (
            &*format!(
                "-servername api.lab.test -max_send_frag 512 -alpn {},http/1.1",
                vec!["x".repeat(200); 9].join(",")
            ),
            "b1 ",
        ),
        ("-servername api.lab.test -tls1_2", "b1 "),
        ("-noservername", "b3 "),
    ] {
        let mut command = site.client.command("openssl");
        command.args(format!("s_client -quiet -connect {vip}:443 {arguments}").split(' '));
        let output = command.stdin(std::fs::File::open(&request).unwrap()).output().unwrap();
        let answer = String::from_utf8_lossy(&output.stdout);
        assert!(answer.contains(backend), "{arguments:.40} got {answer:?}");
    }
}

#[test]
fn name_may_arrive_a_byte_at_a_time() {
    /// Each byte is a segment, and the proxy has time to read it alone.
    struct Slow<'a>(&'a std::net::TcpStream);
    impl Write for Slow<'_> {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            thread::sleep(Duration::from_micros(200));
            self.0.write(&bytes[..1])
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let site = Site::new();
    let _daemon = site.start(&clusters(&site, ""));
    let mut plain = send(&site, 80, b"");
    Slow(plain.socket()).write_all(&request_for("exact.apps.lab.test:80")).unwrap();
    assert_eq!(plain.hear().unwrap().backend, "b2");

    let secure = send(&site, 443, b"");
    let socket = secure.socket().try_clone().unwrap();
    let mut secure = secure.tls_with_hello(|hello| Slow(&socket).write_all(hello)).unwrap();
    assert_eq!(secure.ask().unwrap().backend, "b1");
}

#[test]
fn client_with_no_name_gets_the_default_service_or_a_reset() {
    let site = Site::new();
    site.backends[2].serve_opening(25, Opening { needs_header: false, speaks_first: true });
    let daemon = site.start(
        &clusters(&site, "")
            .replace("rest-443, port: 443", "rest-443, port: 443, backend_port: 25"),
    );
    let began = Instant::now();
    let (mut silent, mut slow) = (send(&site, 443, b""), send(&site, 443, &[22, 3, 1, 2, 0, 1]));
    let late =
        format!("GET / HTTP/1.1\r\nX: {}\r\nHost: api.lab.test\r\n\r\n", "x".repeat(17 << 10));
    for start in [b"SSH-2.0-lab\r\n", late.as_bytes()] {
        assert_eq!(send(&site, 443, start).hear().unwrap().backend, "b3");
    }
    for connection in [&mut silent, &mut slow] {
        assert_eq!(connection.hear().unwrap().backend, "b3");
        assert!(began.elapsed() >= Duration::from_secs(5));
    }

    daemon.reload(&clusters(&site, "server_names: other.lab.test"));
    assert_reset(&send(&site, 80, &request_for("unknown.lab.test")));
    assert_eq!(daemon.status().dropped("unknown_name"), 1);
}

#[test]
fn each_service_of_a_port_has_its_own_allow_list() {
    let site = Site::new();
    let config = clusters(&site, "allow: [198.18.9.0/24]");
    let daemon =
        site.start(&config.replace("name: two-80,", "name: two-80, allow: [198.18.9.0/24],"));
    assert_eq!(send(&site, 80, &request_for("api.lab.test")).hear().unwrap().backend, "b1");
    for (name, service) in [("exact.apps.lab.test", "two-80"), ("other", "rest-80")] {
        assert_reset(&send(&site, 80, &request_for(name)));
        assert_eq!(daemon.status().service(service)["denied"], 1);
    }
    assert_eq!(site.balancer.ask(PROXY.web()).unwrap().backend, "b3");

    // A service that has its port to itself is silent to strangers, as in the other modes.
    daemon.reload(&PROXY.config(&site, "allow: [198.18.9.0/24]"));
    let attempt = site.client.connect_within(PROXY.web(), lb_tests::Host::GLANCE);
    assert_eq!(crate::cases::failure(attempt), Some(std::io::ErrorKind::TimedOut));
}

#[test]
fn imported_haproxy_file_routes_by_name() {
    let site = Site::new();
    site.balancer.write(
        "haproxy.cfg",
        "defaults\n mode tcp
         frontend tls\n bind 198.18.0.100:443\n tcp-request inspect-delay 5s
           use_backend two if { req.ssl_sni -m end .two.lab.test }\n default_backend one
         backend one\n server b1 198.18.0.11:443
         backend two\n server b2 198.18.0.12:443\n",
    );
    let _daemon =
        site.start(&site.balancer.fairlead("import haproxy.cfg --interface eth0").success());
    for (name, backend) in [("api.one.lab.test", "b1"), ("api.two.lab.test", "b2")] {
        let answer = site
            .client
            .run(&format!("curl -sSk --noproxy * --connect-to ::198.18.0.100: https://{name}/"));
        assert!(answer.starts_with(backend), "{name} got {answer}");
    }
}
