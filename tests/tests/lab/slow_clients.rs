//! HTTP clients that ask for large responses and do not read them.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use lb_tests::Family::V4;
use lb_tests::{Daemon, Site, wait_until_within};

const BACKENDS: usize = 15_000;
const PATIENCE: Duration = Duration::from_secs(120);

fn memory_mib(daemon: &Daemon, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    let mut words = status.split_whitespace().skip_while(|word| *word != field);
    words.nth(1).unwrap().parse::<u64>().unwrap() / 1024
}

fn request(site: &Site, path: &str) -> TcpStream {
    let mut stream = site.balancer.enter(|| TcpStream::connect("127.0.0.1:8404")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    stream
}

#[test]
fn clients_that_do_not_read_cost_bounded_memory_and_others_are_served() {
    let site = Site::new();
    let service = |number: usize| {
        let backends = (0..BACKENDS / 5)
            .map(|at| format!("198.19.{}.{}", number * 16 + at / 250, at % 250 + 1));
        format!(
            "  - {{name: s{number}, vips: {}, port: {}, check: {{type: none}}, backends: [{}]}}\n",
            Site::vip(V4),
            8000 + number,
            backends.collect::<Vec<_>>().join(", ")
        )
    };
    let services: String = (0..5).map(service).collect();
    let daemon = Daemon::start(&site.balancer, &format!("interface: eth0\nservices:\n{services}"));
    let before = memory_mib(&daemon, "VmRSS:");

    // Each wave waits for its first bytes, so that the next wave gets another snapshot.
    let mut stalled = Vec::new();
    for _ in 0..4 {
        let paths = ["/metrics"; 30].into_iter().chain(["/api/v1/status", "/stats;csv"]);
        let mut wave: Vec<_> = paths.map(|path| request(&site, path)).collect();
        for stream in &mut wave {
            let mut start = [0; 12];
            stream.read_exact(&mut start).unwrap();
            assert_eq!(&start, b"HTTP/1.1 200");
        }
        stalled.append(&mut wave);
    }

    let scrape = io::read_to_string(request(&site, "/metrics")).unwrap();
    assert_eq!(scrape.matches("\nfairlead_backend_up{").count(), BACKENDS);
    assert_eq!(daemon.status().backends("s4").len(), BACKENDS / 5);
    let growth = memory_mib(&daemon, "VmHWM:") - before;
    println!("from {before} MiB, memory grew by {growth} MiB at its peak");
    assert!(growth < 200, "memory grew by {growth} MiB");

    wait_until_within(PATIENCE, "the daemon closes the stalled connections", || {
        site.balancer.run("ss -Htn state established sport = :8404").is_empty()
    });
}
